-- Kernels that each link in a copy of some code do not share its statics.
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local STREAMS = [[
#include <sstream>
#include <stdexcept>
extern "C" int f() { std::ostringstream text; text << %d << 1.5; return text.str().size(); }
extern "C" int g() { throw std::runtime_error("thrown"); }]]
local FUNCTIONS = { f = "int (void)", g = "int (void)" }

describe("kernels with their own libstdc++ work side by side, given", function()
  local archive = process.run { "g++", "-print-file-name=libstdc++.a" }
  for what, request in pairs {
    ["the flag"] = { flags = { "-static-libstdc++" } },
    ["the flag with the compiler"] = { compiler = { "clang++", "-static-libstdc++" } },
    ["its path"] = { libs = { archive } },
    ["its file's name"] = { flags = { "-l:libstdc++.a" } },
    ["the linker's flag"] = { flags = { "-Wl,-Bstatic", "-lstdc++", "-Wl,-Bdynamic" } },
  } do
    it(what, function()
      local libraries = {}
      for i = 1, 2 do
        request.source, request.functions = STREAMS:format(10 + i), FUNCTIONS
        libraries[i] = kiln.load("cpp", request)
      end
      for _, library in ipairs(libraries) do
        assert.equal(5, library.f())
        assert.matches("thrown", box.failure(library.g).message)
        kiln.close(library)
      end
    end)
  end
end)

describe("a kernel is rejected if it would share statics that a wrapper linked in:", function()
  local function wrapper(words)
    local path = box:write("wrapper", ('#!/bin/sh\nexec g++ "$@" %s'):format(words))
    process.run { "chmod", "+x", path }
    return path
  end

  -- A library with unique symbols is never unloaded, so these run in a process of their own.
  local SCRIPT = [[
    for i = 1, 3 do
      local flags = i == 3 and { arg[3] } or nil
      local request = { compiler = arg[1], source = arg[2]:format(10 + i), flags = flags }
      request.functions = { f = "int (void)" }
      local ok, library = pcall(kiln.load, "cpp", request)
      print(ok and library.f() or library)
    end]]

  it("libstdc++", function()
    local arguments = { wrapper "-static-libstdc++", STREAMS, "-static-libstdc++" }
    local printed = box:run(SCRIPT, { arguments = arguments })
    assert.matches(
      "^" .. ("[^\n]*would be shared with another library.*\n"):rep(2) .. "5$",
      printed
    )
  end)

  it("an object's thread-local variable", function()
    box:write("n.cpp", "inline thread_local int n; int next() { return ++n; }")
    process.run { "g++", "-std=c++17", "-fPIC", "-c", "n.cpp" }
    process.run { "ar", "rc", "n.a", "n.o" }
    local source = 'int next(); extern "C" int f() { return next(); } // %d'
    local arguments = { wrapper(box:path "n.a"), source, box:path "n.a" }
    local printed = box:run(SCRIPT, { arguments = arguments })
    assert.matches("^1\n[^\n]*static 'n' would be shared.*\n1$", printed)
  end)
end)

needing "cuda"("nvcc's libraries have their own statics from an object", function()
  box:write("n.cpp", "inline int nvcc_calls; int next() { return ++nvcc_calls; }")
  process.run { "g++", "-std=c++17", "-fPIC", "-c", "n.cpp" }
  for i = 1, 2 do
    local library = kiln.load("cuda", {
      source = 'int next(); extern "C" int f() { return next(); } // ' .. i,
      objects = { "n.o" },
      output = "shared",
      arch = "sm_90",
      functions = { f = "int (void)" },
    })
    assert.equal(1, library.f())
  end
end)

describe("kernels have their own statics, and keep their functions, from", function()
  for what, request in pairs {
    ["an archive's path"] = { libs = { "lib/libcount.a" } },
    ["an archive's name"] = { libs = { "count" }, lib_dirs = { "lib" } },
    ["an archive for the linker"] = {
      flags = { "-Wl,--whole-archive,lib/libcount.a,--no-whole-archive" },
    },
    ["an object"] = { objects = { "lib/count.o" } },
  } do
    it(what, function()
      box:write(
        "lib/count.cpp",
        "inline int total; inline int &calls() { static thread_local int n; return n; }"
          .. 'extern "C" int g() { return ++calls() * 10 + ++total; }'
      )
      process.run { "g++", "-std=c++17", "-fPIC", "-c", "lib/count.cpp", "-o", "lib/count.o" }
      process.run { "ar", "rc", "lib/libcount.a", "lib/count.o" }
      for i = 1, 2 do
        request.source, request.functions =
          "int g(void); int f(void) { return g(); } // " .. i, FUNCTIONS
        local library = kiln.load("c", request)
        assert.same({ 11, 22 }, { library.f(), library.g() })
      end
    end)
  end
end)
