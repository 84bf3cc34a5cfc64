-- A `file`'s folder is searched for its own quoted includes, and for no other header's.
local disk = require "support.disk"
local gpu = require "support.gpu"
local halide = require "support.halide"
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local F = { f = "int (void)" }

--- The library and the source each mean their own config.h.
local function write_headers(folder)
  box:write("include/lib/lib.h", '#include "config.h"\n#define HAS(name) __has_include(name)\n')
  box:write("include/lib/asks.h", '#include "deep.h"')
  box:write("include/lib/deep.h", '#define IS_NEAR __has_include("near.h")')
  box:write("include/config.h", "#define LIB 1\n")
  box:write(folder .. "/config.h", "#define OWN 20\n")
  box:write(folder .. "/near.h", "")
  box:write(folder .. "/../up.h", "#define OWN 20\n")
end

-- Each leaves OWN defined as 20.
local NAMED = {
  ["a comment"] = '// This includes "config.h".\n/*\n#include "config.h"\n*/\n#define OWN 20',
  ["a quoted name"] = '#include "config.h"',
  ["a name in the folder above"] = '#include "../up.h"',
  ["a broken line"] = '/* "a */ # /* b\n */ inc\\\nlude \\\n"con\\\nfig.h" // c',
  ["__has_include"] = '#if __has_include("near.h") && !__has_include("far.h")\n#define OWN 20\n#endif',
}
local COMPUTED = {
  ["a library's macro"] = "#include <lib/asks.h>\n#if IS_NEAR\n#define OWN 20\n#endif",
  ["a macro"] = '#define NAME "config.h"\n#include NAME',
  ["a stringised macro"] = "#define QUOTE(name) #name\n#include QUOTE(../up.h)",
  ["a library's question"] = '#if HAS("near.h")\n#define OWN 20\n#endif',
  ["a macro that asks"] = '#define NEAR __has_include("near.h")\n#if NEAR\n#define OWN 20\n#endif',
}

for _, compiler in ipairs { "gcc", "clang" } do
  describe("with " .. compiler .. ", a library's header is not shadowed after", function()
    for _, cases in ipairs { NAMED, COMPUTED } do
      for what, text in pairs(cases) do
        it(what, function()
          write_headers "a, b=c/src"
          local source = "#include <lib/lib.h>\n"
            .. text
            .. "\nint f(void) { return LIB + OWN + LINE * 100; }"
          local file = box:write("a, b=c/src/k.c", (source:gsub("LINE", "__LINE__")))
          local future = kiln.submit(
            "c",
            { file = file, compiler = compiler, include_dirs = { "include" }, functions = F }
          )
          box:write("a, b=c/src/k.c", "#error it was read at submit")
          local _, breaks = source:gsub("\n", "")
          assert.equal(21 + (breaks + 1) * 100, future:wait():load().f())
          assert.is_nil(future:wait().log:find "unused%-command%-line")
        end)
      end
    end
  end)
end

describe("a file's folder", function()
  it("is searched for a header that is there only in precompiled form", function()
    box:write("include/n.h", "#define N 1\n")
    local header = box:write("other.h", "#define N 2\n")
    local file = box:write("src/k.c", '#include "n.h"\nint f(void) { return N; }')
    process.run { "gcc", "-fPIC", header, "-o", box:path "src/n.h.gch" }
    for compiler, value in pairs { gcc = 2, clang = 1 } do
      local request = { file = file, compiler = compiler, defaults = false, functions = F }
      request.include_dirs = { "include" }
      assert.equal(value, kiln.load("c", request).f())
    end
  end)

  for what, text in pairs { named = '#include "n.h"', computed = '#define H "n.h"\n#include H' } do
    it("is searched again for a header that is " .. what, function()
      local request = { include_dirs = { "include" }, functions = F, flags = { "-g" } }
      request.objects = { kiln.submit("c", { source = "int ten = 10;", output = "object" }) }
      request.file =
        box:write("src/k.c", text .. "\nextern int ten; int f(void) { return ten + N; }")
      for i, header in ipairs { "include/n.h", "src/n.h", "src/n.h" } do
        box:write(header, "#define N " .. i)
        local artifact = kiln.build("c", request)
        assert.equal(10 + i, artifact:load().f())
        assert.is_nil(disk.read(artifact:path()):find(box.cache, 1, true))
      end
      box:write("src/other.h", "")
      assert.equal("cached", kiln.build("c", request).outcome)
      assert.equal(3, #disk.list(box:path "src"))
    end)
  end

  it("is entered for a source that is linked with files from `libs` or `flags`", function()
    local archive = kiln.build("c", { source = "int ten = 10;", output = "static" })
    box:write("src/n.h", "extern int ten;")
    local file = box:write("src/k.c", '#define H "n.h"\n#include H\nint f(void) { return ten; }')
    for _, request in ipairs {
      { libs = { archive } },
      { libs = { archive:path() } },
      { flags = { archive:path() } },
    } do
      request.file = file
      request.functions = F
      assert.equal(10, kiln.load("c", request).f())
    end
  end)

  it("is left for the compiler that PATH now gives", function()
    box:write("src/n.h", "")
    local file = box:write("src/k.c", '#define H "n.h"\n#include H\nint f(void) { return N + 0; }')
    local path = os.getenv "PATH"
    for i = 1, 2 do
      process.run {
        "chmod",
        "+x",
        box:write(i .. "=/mycc", "#!/bin/sh\nexec gcc -DN=" .. i .. ' "$@"'),
      }
      box:setenv("PATH", box:path(i .. "=") .. ":" .. path)
      for _, compiler in ipairs { "mycc", i .. "=/mycc" } do
        assert.equal(i, kiln.load("c", { file = file, compiler = compiler, functions = F }).f())
      end
    end
  end)

  it("does not hide that the compiler is missing", function()
    local file = box:write("src/k.c", '#define H "n.h"\n#include H')
    assert.equal(
      "toolchain",
      box.failure(kiln.build, "c", { file = file, compiler = "no-cc" }).kind
    )
  end)

  for what, request in pairs {
    defines = { defines = { NEAR = '__has_include("near.h")' } },
    ["-D"] = { flags = { "-D", 'NEAR=__has_include("near.h")' } },
    ["-include"] = { flags = { "-include", "asks.h" } },
  } do
    it("is searched for a condition's macro that comes from " .. what, function()
      box:write("src/near.h", "")
      box:write("asks.h", '#define NEAR __has_include("near.h")')
      request.file = box:write("src/k.c", "int f(void) {\n#if NEAR\nreturn 1;\n#endif\nreturn 0; }")
      request.functions = F
      assert.equal(1, kiln.load("c", request).f())
    end)
  end

  it("is not entered for a condition whose macros ask for nothing", function()
    local text = "#include <stdio.h>\n#include <math.h>\n#if EOF < 0\n#error\n#endif"
    local failure = box.failure(kiln.build, "c", { file = box:write("src/k.c", text) })
    assert.matches(" k%.c ", box.commands(failure))
  end)

  it("may have a quote in its name", function()
    box:write('a"b/n.h', "#define N 3")
    local file = box:write('a"b/k.c', '#include "n.h"\nint f(void) { return N; }')
    assert.equal(3, kiln.load("c", { file = file, functions = F }).f())
  end)

  it("is not written into a raw string", function()
    box:write("src/n.h", "#define N 100")
    local text = 'int n = 1\'0; auto& s = R"x(\n#include "n.h"\n)x";\n#include "n.h"\n'
    local file = box:write("src/k.cpp", text .. 'extern "C" int f() { return N + sizeof s; }')
    assert.equal(117, kiln.load("cpp", { file = file, functions = F }).f())
  end)
end)

describe("the staged source", function()
  it("is not what an include finds", function()
    box:write("include/kernel.c", "#define N 3\n")
    for _, text in ipairs { '#include "./kernel.c"', "#include NAME" } do
      local request =
        { include_dirs = { "include" }, defines = { NAME = '"kernel.c"' }, functions = F }
      request.source = text .. "\nint f(void) { return N; }"
      assert.equal(3, kiln.load("c", request).f())
    end
  end)

  it("keeps its name whatever its comments say", function()
    local source = '// include "kernel.c"\nint f(void) { return sizeof __FILE__; }'
    assert.equal(#"kernel.c" + 1, kiln.load("c", { source = source, functions = F }).f())
  end)
end)

local CHECKED = "#include <lib/lib.h>\n%s\n#if LIB + OWN != 21\n#error\n#endif\n%s void k(void) {}"

local INCLUSIONS = { NAMED["a quoted name"], COMPUTED["a macro"], COMPUTED["a stringised macro"] }

for compiler, backend in pairs { nvrtc = "cuda", nvcc = "cuda", hipcc = "rocm" } do
  needing(backend)(compiler .. " does not shadow a library's header", function()
    write_headers "src"
    for _, inclusion in ipairs(INCLUSIONS) do
      local file = box:write("src/k.cu", CHECKED:format(inclusion, "__global__"))
      for _, outcome in ipairs { "compiled", "cached" } do
        local artifact =
          gpu.builder(backend, compiler) { file = file, include_dirs = { "include" } }
        assert.equal(outcome, artifact.outcome)
      end
    end
  end)
end

needing "cuda"("a file that is compiled where it is must stay as it was submitted", function()
  write_headers "src"
  box:setenv("KILN_JOBS", 1)
  local wait = { "sh", "-c", 'until [ -e "$0" ]; do sleep 0.05; done; : >out', box:path "go" }
  local busy = kiln.submit("command", { steps = { wait }, outputs = { "out" } })
  local file = box:write("src/k.cu", COMPUTED["a macro"] .. "\n" .. gpu.KERNEL)
  local future = kiln.submit("cuda", { file = file, arch = "sm_90" })
  box:write("src/k.cu", gpu.KERNEL)
  box:write("go", "")
  busy:wait()
  assert.matches("has changed since it was submitted", select(2, future:try()).message)
end)

needing "opencl"("OpenCL does not shadow a library's header", function()
  box:setenv("POCL_CACHE_DIR", box:path "pocl")
  box:setenv("OCL_ICD_VENDORS", "/etc/OpenCL/vendors/pocl.icd")
  write_headers "src"
  local script =
    'print(kiln.build("opencl", { file = "src/k.cl", include_dirs = { "include" } }).outcome)'
  for _, inclusion in ipairs { COMPUTED["a library's macro"], unpack(INCLUSIONS) } do
    box:write("src/k.cl", CHECKED:format(inclusion, "kernel"))
    assert.equal("compiled", box:run(script))
  end
end)

needing(halide.ALL[1].name)("Halide does not shadow a library's header", function()
  box:setenv("KILN_PYTHON", halide.ALL[1].python)
  write_headers "src"
  local text = CHECKED:format(COMPUTED["a macro"], "static") .. "\n" .. halide.CPP
  local request = { file = box:write("src/k.cpp", text), include_dirs = { "include" } }
  assert.equal("compiled", kiln.build("halide", request).outcome)
end)
