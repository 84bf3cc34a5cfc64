-- C and C++ where steps cannot be watched: a hit rests on the plan's check.
local disk = require "support.disk"
local kiln = require "kiln"
local literals = require "kiln.plugins.lib.cc.checks.literals"
local probe = require "support.probe"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

it("under another tracer, a probed header is seen, and nothing else costs a hit", function()
  local script = [[
    local source = '#if __has_include(<b.h>)\n#define VALUE 2\n#else\n#define VALUE 1\n#endif'
    print(require("support.probe").kernel(source, { include_dirs = { "." } })())]]
  probe.notices(
    function()
      return box:run(script, { wrapper = probe.TRACED })
    end,
    1,
    function()
      box:write("b.h", "")
    end,
    2
  )
end)

for _, compiler in ipairs { "gcc", "clang" } do
  describe("unwatched " .. compiler, function()
    before_each(function()
      box:setenv("KILN_WATCH", 0)
    end)

    local function kernel(source, ...)
      return probe.kernel(source, { compiler = compiler, flags = { ... } })
    end

    local function calling_part(...)
      return kernel("int part(void);\n#define VALUE part()", ...)
    end

    for name, request in pairs {
      ["debug information"] = { flags = { "-g" } },
      ["link-time optimisation"] = { flags = { "-flto" }, output = "object" },
      ["every warning as an error"] = {
        flags = { "-Wall", "-Wextra", "-pedantic-errors", "-Werror" },
      },
      ["the gold linker"] = { flags = { "-fuse-ld=gold" } },
      ["an executable"] = { output = "executable" },
      ["OpenMP"] = { openmp = true },
    } do
      it("hits with " .. name, function()
        request.compiler, request.source =
          compiler, "#include <stdio.h>\nint main(void) { return 0; }\n"
        assert.equal("compiled", kiln.build("c", request).outcome)
        assert.equal("cached", kiln.build("c", request).outcome)
      end)
    end

    it("sees a header shadowed by a deep name", function()
      probe.define(box:path "late/a/b/c/d/e/f.h", 1)
      probe.notices(kernel("#include <a/b/c/d/e/f.h>", "-Iearly", "-Ilate"), 1, function()
        probe.define(box:path "early/a/b/c/d/e/f.h", 2)
      end, 2)
    end)

    it("sees a shared library appear beside an archive", function()
      local name = "part" .. compiler
      probe.library(box:path("lib" .. name .. ".a"), "int part(void) { return 1; }")
      probe.notices(calling_part("-L.", "-Wl,-rpath,.", "-l" .. name), 1, function()
        probe.library(box:path("lib" .. name .. ".so"), "int part(void) { return 2; }")
      end, 2)
    end)

    it("sees a change to a member of a thin archive", function()
      local function member(value)
        local source = box:write("sub/part.c", ("int part(void) { return %d; }"):format(value))
        process.run { "gcc", "-c", "-fPIC", source, "-o", box:path "sub/part.o" }
      end
      member(1)
      process.run { "ar", "rcsT", "libpart.a", "sub/part.o" }
      probe.notices(calling_part("-L.", "-lpart"), 1, function()
        member(2)
      end, 2)
    end)

    it("sees a change to the linker that the driver starts", function()
      local function linker(value)
        local object = box:path(value .. ".o")
        process.run {
          "gcc",
          "-c",
          box:write("part.c", ("int part(void) { return %d; }"):format(value)),
          "-o",
          object,
        }
        probe.wrapper(box:path "tools/ld", "/usr/bin/ld", object)
      end
      linker(1)
      probe.notices(calling_part "-Btools/", 1, function()
        linker(2)
      end, 2)
    end)

    it("sees a change to a library of the compiler's", function()
      disk.make_folder(box:path "libs")
      process.run { "cp", "-L", process.run { "gcc", "-print-file-name=libz.so.1" }, "libs" }
      box:setenv("LD_LIBRARY_PATH", box:path "libs")
      probe.notices(kernel "#define VALUE 1", 1, function()
        disk.write(box:path "libs/libz.so.1", disk.read(box:path "libs/libz.so.1") .. "padding")
      end, 1)
    end)

    it("sees a flag that a wrapper takes from a file", function()
      box:write("options", "-O0")
      probe.wrapper(box:path "cc", compiler, "$(cat " .. box:path "options" .. ")")
      local source = "static int f(int n) { return __builtin_constant_p(n); }\n#define VALUE f(1)"
      probe.notices(probe.kernel(source, { compiler = "./cc" }), 0, function()
        box:write("options", "-O2")
      end, 1)
    end)

    it("builds each time what includes a file in assembly, however that is spelt", function()
      local format = '__asm__(".data\\nbyte: .INC" "\\x62in \\"%s\\"\\n.text");\n'
        .. '__attribute__((visibility("hidden"))) extern char byte;\n#define VALUE byte'
      local build = kernel(format:format(box:path "data"))
      for _, byte in ipairs { 65, 66 } do
        box:write("data", string.char(byte))
        assert.equal(byte .. " compiled", build())
      end
    end)

    it("builds each time what has a second source", function()
      for value = 1, 2 do
        box:write("part.c", '#include "a.h"\nint part(void) { return VALUE; }')
        probe.define(box:path "a.h", value)
        assert.equal(value .. " compiled", calling_part "part.c"())
      end
    end)

    it("gives the time of each request", function()
      local build = kernel "#define VALUE __TIME__[6] * 10 + __TIME__[7]"
      local first = build():match "%d+"
      process.sleep(1.1)
      assert.not_equal(first, build():match "%d+")
    end)

    it("does not keep a build during which a probed header came", function()
      local gate = probe.gate():shut()
      local wrapper =
        '#!/bin/sh\n%s "$@" || exit\ncase "$*" in *" -E "*|*-###*|*random-seed*) ;; *) %s;; esac\n'
      box:write("cc", wrapper:format(compiler, gate.command))
      local request = {
        compiler = "./cc",
        include_dirs = { "." },
        source = "#if __has_include(<b.h>)\nint b;\n#endif",
      }
      local future = kiln.submit("c", request)
      gate:await(future)
      box:write("b.h", "")
      gate:open()
      assert.matches("changed during the build", future:wait().not_kept)
    end)
  end)
end

it("an unwatched entry is checked for a caller that may not build", function()
  box:setenv("KILN_WATCH", 0)
  local request = { source = "#if __has_include(<b.h>)\nint b;\n#endif", include_dirs = { "." } }
  kiln.build("c", request)
  box:setenv("KILN_COMPILE", "never")
  assert.equal("cached", kiln.build("c", request).outcome)
  assert.same({}, kiln.explain("c", request))
  box:write("b.h", "")
  assert.equal("miss", box.failure(kiln.build, "c", request).kind)
  assert.matches("its preprocessed text", kiln.explain("c", request)[1])
end)

it("an unwatched entry is explained as a hit wherever it would be one", function()
  local build = 'print(kiln.build("c", { source = "int a;" }).outcome)'
  local explain = 'print(kiln.explain("c", { source = "int a;" })[1] or "a hit")'
  assert.equal("compiled", box:run(build, { wrapper = probe.TRACED }))
  assert.equal("a hit", box:run(explain, { wrapper = probe.TRACED }))
  assert.equal("a hit", box:run(explain, { env = { KILN_COMPILE = "never" } }))
  assert.matches("built untraced", box:run(explain))
  assert.equal("compiled", box:run(build))
end)

it("unwatched clang builds each time what names a library in a pragma", function()
  box:setenv("KILN_WATCH", 0)
  local request = { compiler = "clang", source = '#pragma comment(lib, "m")\nint n;' }
  assert.matches("a library that a pragma names", kiln.build("c", request).not_kept)
end)

it("unwatched gcc sees a precompiled header appear", function()
  box:setenv("KILN_WATCH", 0)
  probe.define(box:path "a.h", 1)
  local request = { include_dirs = { "." }, defaults = false, isa = "x86-64" }
  probe.notices(probe.kernel("#include <a.h>", request), 1, function()
    process.run {
      "gcc",
      "-fPIC",
      "-march=x86-64",
      probe.define(box:path "other.h", 2),
      "-o",
      "a.h.gch",
    }
  end, 2)
end)

describe("the string literals of a text", function()
  for text, expected in pairs {
    ['f("a" "b", L"c");'] = "abc",
    ['"a"\n# 3 "file.h" 1\n"b"'] = "ab",
    ["'\"' + 1'000 + \"a\" + '\\'' + \"b\""] = "ab",
    ['"\\056\\x69n\\u0063" "\\"\\\\"'] = '.inc"\\',
    ['u8R"x(a")\\n)x" "b"'] = 'a")\\nb',
    ['#pragma it\'s\n"a"'] = "a",
  } do
    it((text:gsub("\n", " ")), function()
      assert.equal(expected, literals.joined(text))
    end)
  end
end)
