-- Kernels that each link in a copy of some code do not share its statics.
local kiln = require "kiln"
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
