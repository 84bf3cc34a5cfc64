-- These tests check the options of the c and cpp backends.
local disk = require "support.disk"
local ffi = require "ffi"
local kiln = require "kiln"
local posix = require "support.posix"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local F = { f = "int (void)" }

--- What `int f(void) { return EXPRESSION; }` gives, after `before`.
local function value(expression, request, before)
  request = request or {}
  request.source = ("%s\nint f(void) { return %s; }"):format(before or "", expression)
  request.functions = F
  return kiln.load("c", request).f()
end

local function shared_library(path, number)
  disk.make_folder(path:match "^(.*)/")
  local source = box:write("dependency.c", ("int g(void) { return %d; }"):format(number))
  process.run { "gcc", "-shared", "-fPIC", source, "-o", path }
end

for _, compiler in ipairs { "gcc", "clang" } do
  describe("with " .. compiler, function()
    before_each(function()
      box:setenv("CC", compiler)
      box:setenv("CXX", compiler == "gcc" and "g++" or "clang++")
    end)

    it("builds quietly with the compiler that the environment names", function()
      assert.equal(
        compiler == "clang" and 1 or 0,
        value("CLANG", nil, "#ifdef __clang__\n#define CLANG 1\n#else\n#define CLANG 0\n#endif")
      )
      for _, output in ipairs { "shared", "object", "executable" } do
        local request =
          { source = "int main() {}", output = output, flags = { "-Wall", "-Werror" } }
        assert.equal("", kiln.build("cpp", request).log)
      end
    end)

    it("links with the linker and the libraries that the flags ask for", function()
      local artifact = kiln.build("c", { source = "int n;", flags = { "-fuse-ld=gold" } })
      assert.is_truthy(disk.read(artifact:path()):find "gold%-version")
      local source = 'int puts(const char *); static int g(void) { return puts("x"); }'
      for _, flag in ipairs { "-nostdlib", "-nodefaultlibs" } do
        assert.matches(
          "undefined.*puts",
          box.failure(value, "g()", { flags = { flag } }, source).message
        )
      end
    end)

    it("links a kernel to the libraries that it needs, however it looks", function()
      for _, source in ipairs {
        "#include <cmath>\n#include <string.h>\nF { return strlen(s) + cbrt(s[0] - 33); }",
        "F { int n = 0; while (*s) n += *s++ == 'a'; return 6 + n; }",
        "F { static int n = s[0]; return n - 90; }",
      } do
        local artifact = kiln.build("cpp", {
          source = source:gsub("F", 'extern "C" int f(const char *s)'),
          functions = { f = "int (const char *)" },
        })
        assert.equal(7, artifact:load().f "abc")
      end
    end)

    it("links as usual where a flag could hide that a library is missing", function()
      for _, flags in ipairs { { "-Wl,--warn-unresolved-symbols" }, { "-z", "undefs" } } do
        local library = kiln.load("c", {
          source = 'int f(void) { return __builtin_cpu_supports("sse2") > 0; }',
          flags = flags,
          functions = { f = "int (void)" },
        })
        assert.equal(1, library.f())
      end
    end)

    it("optimises by default, and puts flags after that or in its place", function()
      local probe = "#ifdef __OPTIMIZE__\n#define FAST 1\n#else\n#define FAST 0\n#endif"
      assert.equal(1, value("FAST", {}, probe))
      assert.equal(0, value("FAST", { flags = { "-O0" } }, probe))
      assert.equal(0, value("FAST", { defaults = false }, probe))
    end)

    it("keeps floating point exact", function()
      local source = "double f(double a, double b, double c) { return a * b + c; }"
      local library =
        kiln.load("c", { source = source, functions = { f = "double (double, double, double)" } })
      assert.equal(0, library.f(1 + 2 ^ -30, 1 - 2 ^ -30, -1))
    end)

    it("links what a small kernel turns out to need", function()
      local source = "double cbrt(double); double f(double x) { return cbrt(x); }"
      assert.near(
        3,
        kiln.load("c", { source = source, functions = { f = "double (double)" } }).f(27),
        1e-12
      )
    end)

    it("links objects built with different flags into one library", function()
      local function object(name, level)
        local source =
          "#ifdef __OPTIMIZE__\nint %s(void) { return 10; }\n#else\nint %s(void) { return 1; }\n#endif"
        return kiln.submit(
          "c",
          { source = source:format(name, name), flags = { level }, output = "object" }
        )
      end
      local saved = object("c", "-O2"):wait():save "saved"
      local objects = { object("a", "-O0"), object("b", "-O3"):wait(), saved:sub(#box.folder + 2) }
      assert.equal(
        21,
        value("a() + b() + c()", { objects = objects }, "int a(void), b(void), c(void);")
      )
      local linked = kiln.load("c", { objects = objects, functions = { b = "int (void)" } })
      assert.equal(10, linked.b())
    end)

    it("builds an executable", function()
      local source = '#include <iostream>\nint main() { std::cout << "hello"; }'
      local artifact = kiln.build("cpp", { source = source, output = "executable" })
      assert.equal("hello", process.run { artifact:path() })
      assert.matches("executable cannot be loaded", box.failure(artifact.load, artifact).message)
    end)

    it("runs OpenMP, and survives closing the only kernel that used it", function()
      assert.equal(
        "3\n3\n3",
        box:run [=[
        local source = [[
          int f(void) {
            int threads = 0;
            #pragma omp parallel num_threads(3) reduction(+ : threads)
            threads++;
            return threads;
          }]]
        for _ = 1, 3 do
          local library = kiln.load("c", { source = source, openmp = true, functions = { f = "int ()" } })
          print(library.f())
          kiln.close(library)
          process.sleep(0.02)
        end]=]
      )
    end)

    it("runs OpenMP on both sides of a fork", function()
      box:setenv("OMP_NUM_THREADS", 3)
      local printed = box:run [=[
        local posix, source = require "support.posix", [[
          int f(void) {
            int threads = 0;
            #pragma omp parallel reduction(+ : threads)
            threads++;
            return threads;
          }]]
        local f = kiln.load("c", { source = source, openmp = true, functions = { f = "int ()" } }).f
        local before, child = f(), posix.unistd.fork()
        if child == 0 then
          posix.unistd.alarm(60)
          posix.unistd._exit(f() > 0 and 0 or 1)
        end
        print(before, select(3, posix.sys.wait.wait(child)), f())]=]
      assert.equal("3\t0\t3", printed)
    end)

    it("leaves no scratch or cache path in the output, even with debug information", function()
      box:setenv("KILN_KEEP_SOURCES", "false")
      local request = { source = "const char *f(void) { return __FILE__; }", flags = { "-g" } }
      local first = kiln.build("c", request)
      box:setenv("KILN_CACHE_DIR", box:path "another")
      local second = kiln.build("c", request)
      assert.same({ "compiled", first.digest }, { second.outcome, second.digest })
      assert.is_nil(disk.read(first:path()):find(box.folder, 1, true))
    end)

    it("vectorises unless the ISA is scalar", function()
      if kiln.cpu.arch ~= "x86_64" then return pending "optional: x86" end
      local source = "void f(int *restrict a, int n) { for (int i = 0; i < n; i++) a[i] += i; }"
      local function code(isa)
        return process.run {
          "objdump",
          "-d",
          kiln.build("c", { source = source, isa = isa, output = "object" }):path(),
        }
      end
      assert.is_nil(code("scalar"):find "mm%d")
      assert.is_truthy(code("x86-64"):find "xmm" and not code("x86-64"):find "ymm")
      assert.matches("ymm", code "avx2")
    end)
  end)
end

describe("a request's", function()
  it("defines are a map or a list", function()
    local defines = { "A=1", "B", C = 100, D = "(2 + 2)", E = true, F = false }
    assert.equal(107, value("A + B + C + D + E", { defines = defines }, "#ifdef F\n#error\n#endif"))
    assert.equal(1, value("THIRD == 1.0 / 3", { defines = { THIRD = 1 / 3 } }))
  end)

  it("relative paths, in flags and response files too, are from the folder at submit", function()
    for i, name in ipairs { "a", "b", "c", "d" } do
      box:write(
        ("one/%s/%s.h"):format(name, name),
        ("#define %s %d\n"):format(name:upper(), 10 ^ i)
      )
    end
    box:write("one/more flags", '\239\187\191-isystem "c"\r\n@nested\r\n')
    box:write("one/nested", "-include d/d.h -Wl,--version-script=exports")
    box:write("one/exports", "{ global: f; local: *; };")
    posix.unistd.chdir "one"
    local future = kiln.submit("c", {
      source = "#include <a.h>\n#include <b.h>\n#include <c.h>\nint f(void) { return A + B + C + D; } void g(void) {}",
      include_dirs = { "a" },
      flags = { "-Ib", "@more flags" },
      functions = F,
    })
    posix.unistd.chdir "/"
    local library = future:wait():load()
    assert.equal(11110, library.f())
    assert.matches("no function 'g'", box.failure(kiln.address, library, "g").message)
  end)

  it("file is read at submit, finds headers beside it, and is named in errors", function()
    box:write("src/near.h", "#define NEAR 5\n")
    local futures = {}
    for i = 1, 3 do
      box:write("src/k.c", ('#include "near.h"\nint f(void) { return NEAR + %d; }'):format(i))
      futures[i] = kiln.submit("c", { file = "src/k.c", functions = F })
    end
    for i, artifact in ipairs(kiln.wait(futures)) do
      assert.equal(5 + i, artifact:load().f())
    end
    box:write("src/k.c", "\nint f(void) { return oops; }")
    assert.matches(
      box:path "src/k.c:2:",
      box.failure(kiln.build, "c", { file = "src/k.c" }).message,
      1,
      true
    )
  end)

  it("source may have a byte-order mark and CRLF, but not be UTF-16", function()
    local text =
      "\239\187\191#include <stddef.h>\r\n#define TWO \\\r\n 2\r\nint f(void) { return TWO * __LINE__; }\r\n"
    assert.equal(8, kiln.load("c", { source = text, functions = F }).f())
    assert.equal(8, kiln.load("c", { file = box:write("k.c", text), functions = F }).f())
    local failure = box.failure(kiln.build, "c", { file = box:write("k.c", "\255\254i\0n\0t\0") })
    assert.matches("k.c is UTF-16: save it as UTF-8", failure.message, 1, true)
  end)

  it("libs are names, paths or artifacts, and are found again when loading", function()
    shared_library(box:path "lib, with comma/libnamed.so", 1)
    shared_library(box:path "elsewhere/libpath.so", 2)
    local built = kiln.submit("c", { source = "int g(void) { return 3; }" })
    assert.equal(
      1,
      value("g()", { lib_dirs = { "lib, with comma" }, libs = { "named" } }, "int g(void);")
    )
    assert.equal(2, value("g()", { libs = { "elsewhere/libpath.so" } }, "int g(void);"))
    assert.equal(3, value("g()", { libs = { built } }, "int g(void);"))
  end)

  it("table may be changed and submitted again", function()
    local request =
      { source = "int f(void) { return N; }", defines = {}, flags = {}, functions = F }
    local futures = {}
    for i = 1, 4 do
      request.defines.N = i <= 2 and i or nil
      request.flags[1] = i > 2 and "-DN=" .. i or nil
      futures[i] = kiln.submit("c", request)
    end
    for i, artifact in ipairs(kiln.wait(futures)) do
      assert.equal(i, artifact:load().f())
    end
  end)

  it("tables may come from a JSON decoder", function()
    local text = '{ "flags": ["-DA=1", ["-DB=2"]], "libs": [], "defines": { "C": 3 } }'
    assert.equal(6, value("A + B + C", (require("dkjson").decode(text))))
  end)

  it("quoted includes never find what kiln staged", function()
    box:write("src/kernel.c", "#define A 1\n")
    box:write("src/prefix.h", "#define B 2\n")
    for i = 1, 3 do
      local text =
        '#include <stddef.h>\n#include "kernel.c"\n#include "prefix.h"\nint f(void) { return A + B + %d; }'
      assert.equal(
        3 + i,
        kiln.load("c", { file = box:write("src/main.c", text:format(i)), functions = F }).f()
      )
    end
  end)

  it("flags' values are paths only where they can be, and a wrapper's are too", function()
    disk.make_folder(box:path "all")
    box:write("a.h", "#define A 4\n")
    box:write("wrap.sh", 'exec gcc "$@"')
    local flags = { "-fno-sanitize-recover=all", "-includea.h" }
    assert.equal(4, value("A", { flags = flags, compiler = { "sh", "./wrap.sh" } }))
    assert.matches(
      "-x has no effect",
      box.failure(value, "1", { flags = { "-x", "c++" } }).message,
      1,
      true
    )
  end)

  it("sanitizer, if the host lacks its runtime, is an error and not the host's end", function()
    assert.matches(
      "LD_PRELOAD",
      box.failure(value, "1", { flags = { "-fsanitize=undefined,address" } }).message
    )
  end)

  it("functions are not in the key", function()
    local first = kiln.build("c", { source = "int f(void) { return 1; }", name = "a" })
    local second =
      kiln.build("c", { source = "int f(void) { return 1; }", name = "a", functions = F })
    assert.same({ first.key, "cached", "a" }, { second.key, second.outcome, second.name })
  end)
end)

describe("an ISA", function()
  local function with_cpu(changes, action)
    local saved = {}
    for field, fake in pairs(changes) do
      saved[field], kiln.cpu[field] = kiln.cpu[field], fake
    end
    finally(function()
      for field, real in pairs(saved) do
        kiln.cpu[field] = real
      end
    end)
    action()
  end

  it("that is forced builds anywhere, but loads only where it can run", function()
    if kiln.cpu.arch ~= "x86_64" then return pending "optional: x86" end
    local macros = { avx2 = "AVX2", avx512 = "AVX512F", vnni = "AVX512VNNI", amx = "AMX_TILE" }
    macros["x86-64-v2"] = "SSE4_2"
    with_cpu({ features = {} }, function()
      for isa, macro in pairs(macros) do
        local artifact = kiln.build("c", { source = "int n = __" .. macro .. "__;", isa = isa })
        assert.matches("this CPU cannot run isa", box.failure(artifact.load, artifact).message)
      end
    end)
  end)

  it("is picked from a list by what the CPU has, and is otherwise scalar", function()
    local function key(isa)
      return kiln.build("c", { source = "int n;", isa = isa }).key
    end
    local base = kiln.cpu.arch == "x86_64" and "x86-64" or "neon"
    with_cpu({ features = { asimd = true } }, function()
      assert.equal(key(base), key { "amx", "sve", base, "scalar" })
      assert.equal(key "scalar", key { "amx", "sve" })
    end)
  end)

  it("keys the CPU when it is native, and not when it is named", function()
    local requests = {
      { source = "int n;" },
      { source = "int n;", isa = kiln.cpu.arch == "x86_64" and "x86-64" or "neon" },
    }
    requests[3] =
      { source = "int n;", isa = requests[2].isa, compiler = { "gcc", "-mtune=native" } }
    kiln.wait {
      kiln.submit("c", requests[1]),
      kiln.submit("c", requests[2]),
      kiln.submit("c", requests[3]),
    }
    with_cpu({ signature = "another" }, function()
      assert.equal("compiled", kiln.build("c", requests[1]).outcome)
      assert.equal("cached", kiln.build("c", requests[2]).outcome)
      assert.equal("compiled", kiln.build("c", requests[3]).outcome)
    end)
  end)

  for isa, body in pairs {
    neon = "#include <arm_neon.h>\nint main(void) { return vaddvq_s32(vdupq_n_s32(3)) - 12; }",
    sve = "#include <arm_sve.h>\nint main(void) { return svaddv(svptrue_pat_b32(SV_VL4), svdup_s32(3)) - 12; }",
  } do
    it(isa .. " runs, under emulation", function()
      if not kiln.which "qemu-aarch64" then return pending "optional: needs qemu-aarch64" end
      local request = { source = body, isa = isa, output = "executable", flags = { "-static" } }
      request.compiler = "aarch64-linux-gnu-gcc"
      assert.equal(
        0,
        process
          .start({ "qemu-aarch64", "-cpu", "max", kiln.build("c", request):path() })
          :wait().status
      )
    end)
  end
end)

describe("a kernel", function()
  it("works on the caller's memory", function()
    local source =
      'extern "C" void twice(float *x, long n) { for (long i = 0; i < n; i++) x[i] *= 2; }'
    local values = ffi.new("float[3]", 1, 2, 3)
    kiln
      .load("cpp", { source = source, functions = { twice = "void (float *, long)" } })
      .twice(values, 3)
    assert.same({ 2, 4, 6 }, { values[0], values[1], values[2] })
  end)
end)
