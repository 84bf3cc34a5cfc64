-- These tests build packages, and use them from programs that have no kiln.
local disk = require "support.disk"
local json = require "dkjson"
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)
local process = require "support.process"
local stand_in = require "support.stand_in"

local box = require "support.sandbox"(before_each, after_each)

local PRELUDE = [[
#include "demo.h"
#include <stdio.h>
#include <string.h>
]]
local OPEN = [[
int main(int count, char **words) {
  const char *failure = demo_open(count > 1 ? words[1] : NULL);
  puts(failure ? failure : (const char *)demo_constant("word")->data);
  return failure != NULL;
}]]
local STRICT = { "-Wall", "-Wextra", "-Werror", "-pedantic" }

--- Compiles a program against the package in out/.
local function program(text, ...)
  local source, out = box:write("main.c", PRELUDE .. text), box:path "out"
  local words = { "-I", out, "-L", out, "-ldemo", "-Wl,-rpath," .. out, "-o", "main", ... }
  process.run { "gcc", source, unpack(words) }
  return box:path "main"
end

local function build(request)
  request.name = request.name or "demo"
  local artifact = kiln.build("package", request)
  artifact:save "out"
  return artifact
end

local function constant(place, bytes)
  return { constants = { word = { bytes = bytes .. "\0", place = place } } }
end

local function returning(expression)
  local source = ("int f(void) { return %s; }"):format(expression)
  return { backend = "c", source = source, functions = { f = "int ()" } }
end

describe("a package", function()
  it("can be described in JSON, whose decoder gives each table a metatable", function()
    local kernel = returning "ANSWER"
    kernel.flags = { "-DANSWER=7" }
    build(json.decode(json.encode { kernels = { f = kernel } }))
    assert.equal(7, box:spawn({ program "int main(void) { return demo_f(); }" }):wait().status)
  end)

  local NASTY = "\"\\\n\r??/ ??= */ /* %s %1 @name@ ${x} $<y> ; \255\254 \0017 '"
  -- Both C kernels define `f` and `shared`, and both C++ ones `count`, each in its own way.
  local MANIFEST = ([[
local nasty = %q
local function counter(step)
  return { backend = "cpp", defines = { STEP = step }, functions = { next = "int ()" }, source = [=[
    inline int count() { static int n; return n += STEP; }
    extern "C" int next() { try { throw count(); } catch (int n) { return n; } }]=] }
end
return {
  name = "demo",
  output = "OUTPUT",
  declarations = "typedef struct { int a, b; } pair;",
  kernels = {
    f = { backend = "c", file = "f.c", include_dirs = "inc", functions = { f = "int (int)" } },
    ["a b*/"] = { backend = "c", functions = { f = "int f(const pair *restrict p)", text = "const char *()" },
      defines = { TEXT = '"a; b ${c} $<d> \\\\ \'"' }, source = [=[
      int shared = 2;
      int f(const int *p) { return p[0] + p[1] + shared; }
      const char *text(void) { return TEXT; }]=] },
    ones = counter(1),
    tens = counter(10),
  },
  constants = {
    [nasty] = { bytes = "abc" },
    empty = { bytes = "" },
    state = { bytes = "\1\0\0\0", type = "int", place = "writable" },
    ["layer.0"] = { file = 'w "1".bin', type = "u8", shape = { 2, 3 } },
    far = { bytes = "x", place = "beside" },
    farther = { file = 'w "1".bin', place = "beside" },
  },
  metadata = { [nasty] = nasty .. "\0!", version = "7" },
}]]):format(NASTY)
  local USER = [[
int main(int count, char **words) {
  const kiln_package *all = demo_contents();
  const kiln_package_constant *layer = demo_constant("layer.0"), *state = demo_constant("state");
  pair both = {3, 4};
  const char *failure = demo_open(count > 1 ? words[1] : NULL);
  if (failure) return puts(failure), 1;
  demo_ones_next();
  demo_tens_next();
  printf("%d %d %d %d %s|", demo_f(9), demo_a_b__f(&both), demo_ones_next(), demo_tens_next(),
         demo_a_b__text());
  *(int *)state->writable += 1;
  printf("%s %d %d %d %d|", layer->type, (int)layer->rank, (int)layer->shape[1], !layer->writable,
         *(const int *)state->data);
  for (size_t i = 0; i < all->constant_count; i++) {
    const kiln_package_constant *each = demo_constant(all->constants[i].name);
    printf("%.*s %d,", (int)each->size, (const char *)each->data, (int)((uintptr_t)each->data % 64));
  }
  printf("|%d %s %d %s %s %d|", all->format, demo_metadata("version"), !demo_metadata("none"),
         all->origins[2].kernel, all->origins[2].backend, (int)strlen(all->origins[2].key));
  fputs(all->metadata[0].name, stdout);
  fwrite(all->metadata[0].value, 1, all->metadata[0].size, stdout);
  demo_close();
  return demo_constant("far")->data != NULL;
}]]
  local EXPECTED = "1113 9 2 20 a; b ${c} $<d> \\ '|u8 2 3 1 2|abc 0, 0,x 0,weight 0,weight 0,\2 0,"
    .. ("|1 7 1 ones cpp 32|%s%s\0!"):format(NASTY, NASTY)

  --- Packages the manifest as Windows saves it, and leaves nothing of kiln or the sources.
  local function package_alone(output)
    local text = MANIFEST:gsub("OUTPUT", output):gsub("\n", "\r\n")
    box:write("from/demo.lua", "\239\187\191" .. text)
    box:write('from/w "1".bin', "weight")
    box:write("from/near.h", "#include <math.h>\n#define NEAR 100")
    box:write("from/inc/deep/a.h", '#include "../b.h"')
    box:write("from/inc/b.h", "int shared = 1010;")
    local source = "int f(int x) { return (int)sqrt(x) + NEAR + shared; }"
    box:write("from/f.c", '#include "near.h"\n#include <deep/a.h>\n' .. source)
    local ran = box:kiln("package", "from/demo.lua", "-o", "out", "--json")
    assert.equal("compiled", (json.decode(ran.stdout) or error(ran.stderr)).outcome)
    disk.remove(box:path "from")
    process.eventually(function()
      return pcall(disk.remove, box.cache)
    end)
  end

  it("is a shared library, for C and C++", function()
    package_alone "shared"
    assert.equal(EXPECTED, process.run { program(USER, "-std=c99", unpack(STRICT)) })
    process.run { "g++", "main.c", "-Iout", "out/libdemo.so", "-o", "main", unpack(STRICT) }
    assert.equal(EXPECTED, process.run({ "./main" }, { env = { LD_LIBRARY_PATH = "out" } }))
    for symbol in process.run({ "nm", "-Dj", "--defined-only", "out/libdemo.so" }):gmatch "%S+" do
      assert.matches("^demo_", symbol)
    end
  end)

  it("is a static library", function()
    package_alone "static"
    local main = program(USER, "-lstdc++", "-lm")
    assert.equal(EXPECTED, process.run { main, "out" })
    os.rename("out/demo.constants", "demo.constants")
    assert.equal(EXPECTED, process.run({ main }, { cwd = "/" }))
  end)

  it("is sources, which a CMake project takes in", function()
    package_alone "source"
    os.rename("out", "moved, here")
    box:write("main.c", PRELUDE .. USER)
    box:write(
      "CMakeLists.txt",
      [[cmake_minimum_required(VERSION 3.16)
      project(user C)
      add_subdirectory("moved, here")
      add_executable(main main.c)
      target_link_libraries(main demo)]]
    )
    process.run { "cmake", "-B", "built" }
    process.run { "cmake", "--build", "built" }
    assert.equal(EXPECTED, process.run { "built/main", "moved, here" })
  end)

  it("follows its files, and hits while they are unchanged", function()
    local request = { kernels = { f = returning "N" }, constants = {} }
    request.kernels.f.flags = { "-include", box:write("n.h", "#define N 1") }
    request.constants.a = { file = box:write("a", "a") }
    request.constants.b = { file = box:write("b", "b"), place = "mapped" }
    build(request)
    local main = program [[int main(void) {
      demo_open(NULL);
      printf("%d%.1s%.1s", demo_f(), (char *)demo_constant("a")->data, (char *)demo_constant("b")->data);
    }]]
    assert.same({ "cached", "1ab" }, { build(request).outcome, process.run { main } })
    for _, edit in ipairs {
      { "a", "A", "1Ab" },
      { "b", "B", "1AB" },
      { "n.h", "#define N 2", "2AB" },
    } do
      box:write(edit[1], edit[2])
      assert.same({ "compiled", edit[3] }, { build(request).outcome, process.run { main } })
    end
  end)

  it("rejects a file of constants that is missing, cut short or another build's", function()
    kiln
      .build("package", { name = "demo", constants = constant("beside", "old").constants })
      :save "old"
    build(constant("beside", "new"))
    local main = program(OPEN)
    assert.equal("new", process.run { main })
    assert.matches("has the constants of another build", box:spawn({ main, "old" }):wait().stdout)
    box:write("out/demo.constants", disk.read("out/demo.constants"):sub(1, -2))
    assert.matches("cut short", box:spawn({ main }):wait().stdout)
    os.remove "out/demo.constants"
    assert.matches("cannot open .*/out/demo.constants", box:spawn({ main }):wait().stdout)
  end)

  for _, command in ipairs {
    { "strip" },
    { "strip", "--strip-unneeded", "-R", ".comment" },
    { "llvm-strip" },
    { "eu-strip", "-f", "debug" },
    { "objcopy", "--strip-debug", "--add-gnu-debuglink=main" },
    { "install", "-s", "libdemo.so" },
    { "patchelf", "--set-rpath", ("/long"):rep(500) },
  } do
    it(
      "keeps the constants that it maps from itself through "
        .. table.concat(command, " "):sub(1, 30),
      function()
        local request = constant("mapped", "within")
        request.constants.first = { bytes = ("x"):rep(200000), place = "mapped" }
        -- With this model, large arrays go in sections after .bss.
        request.kernels =
          { f = returning "1; } int large[100000] = {1}, zeros[100000]; int g() { return 0" }
        request.kernels.f.flags = kiln.cpu.arch == "x86_64" and { "-mcmodel=medium" } or nil
        build(request)
        local main = program(OPEN)
        assert.equal("within", process.run { main })
        process.run { "chmod", "u+w", "out/libdemo.so" }
        process.run { "cp", "out/libdemo.so", "." }
        local argv = { unpack(command) }
        table.insert(argv, "out/libdemo.so")
        local ran = box:spawn(argv):wait()
        assert.same({ 0, "" }, { ran.status, ran.stderr })
        assert.are_not.equal(disk.read "libdemo.so", disk.read "out/libdemo.so")
        assert.equal("within", process.run { main })
      end
    )
  end

  it("says if the constants that it maps from itself have been cut short", function()
    build(constant("mapped", ("x"):rep(200000)))
    local main, whole = program(OPEN), disk.read "out/libdemo.so"
    for _, lost in ipairs { 40, 100000 } do
      os.remove "out/libdemo.so"
      box:write("out/libdemo.so", whole:sub(1, -lost))
      assert.matches("libdemo.so does not end with constants", box:spawn({ main }):wait().stdout)
    end
  end)

  it("takes thousands of constants", function()
    local request = constant("beside", "last")
    for i = 1, 3000 do
      request.constants["layer." .. i] = { file = "a b", place = "beside" }
    end
    box:write("a b", "weight")
    build(request)
    assert.equal("last", process.run { program(OPEN) })
  end)

  it("runs on any CPU unless asked otherwise, and then says what an older one lacks", function()
    if kiln.cpu.arch ~= "x86_64" then return pending "needs x86-64" end
    local request = constant("linked", "fine")
    request.kernels = { a = returning "1", b = returning "2" }
    build(request)
    local main = program(OPEN)
    local function on(cpu)
      return box:spawn({ "qemu-x86_64", "-cpu", cpu, main }):wait().stdout
    end
    assert.equal("fine\n", on "Opteron_G1")
    request.kernels.b.isa = "avx2"
    build(request)
    assert.equal("fine\n", on "Haswell")
    assert.matches("the kernel 'b' needs .*, which this CPU lacks", on "Nehalem")
    request.kernels.b.isa, request.kernels.b.flags = nil, "-mavx512f"
    build(request)
    assert.matches("needs AVX512F", on "Haswell")
    request.kernels.b.isa, request.kernels.b.flags = "native", nil
    build(request)
    assert.equal("fine", process.run { main })
    assert.matches("this CPU lacks", on "Opteron_G1")
  end)
end)

describe("a package's GPU images", function()
  local PICK = [[
int main(int count, char **words) {
  for (int i = 1; i < count; i++) {
    const kiln_package_image *image = demo_image("k", NULL, words[i]);
    printf("%s ", image ? image->arch : "none");
  }
}]]
  local function gpu(backend, arch)
    return {
      backend = backend,
      arch = arch,
      source = "__global__ void fill(float *x, int n) { x[n] = 1; } __global__ void idle() {}",
      functions = { fill = "void (float *, int)", idle = "void ()" },
      launch = { block = { 32, 2 }, shared = 128 },
    }
  end

  needing "cuda"("are picked by NVIDIA's rules, and load", function()
    build { kernels = { k = gpu("cuda", { "sm_80", "sm_86", "compute_89", "sm_90a", "sm_100f" }) } }
    local devices = { "sm_75", "sm_80", "sm_87", "sm_89", "sm_90", "sm_103", "sm_120", "gfx90a" }
    local picked = "none sm_80 none sm_86 sm_90a sm_100f compute_89 none "
    assert.equal(picked, process.run { program(PICK), unpack(devices) })
    local driver = stand_in.build("cuda", box:path "driver.so")
    local text = [[#include <cuda.h>
    const char *gpu_calls(void);
    int main(void) {
      CUcontext context; CUmodule module; CUfunction function;
      cuInit(0), cuDevicePrimaryCtxRetain(&context, 0), cuCtxPushCurrent(context);
      const kiln_package_image *right = demo_image("k", "fill", "sm_90");
      printf("%d ", cuModuleLoadData(&module, demo_image("k", "idle", "sm_86")->data) != 0);
      printf("%d ", cuModuleLoadData(&module, right->data));
      printf("%d ", cuModuleGetFunction(&function, module, right->symbol));
      printf("%s %u %u %u %u %d", right->symbol, right->block[0], right->block[1], right->block[2],
             right->shared, (int)right->parameter_sizes[1]);
    }]]
    local main = program(text, "-I", stand_in.include_folder "cuda", driver)
    assert.equal("1 0 0 _Z4fillPfi 32 2 1 128 4", process.run { main })
  end)

  needing "rocm"("are picked by AMD's rules", function()
    build { kernels = { k = gpu("rocm", { "gfx90a:xnack-", "gfx908" }) }, output = "static" }
    local devices = { "gfx90a:sramecc+:xnack-", "gfx90a:xnack+", "gfx908:xnack-", "gfx90", "sm_90" }
    assert.equal(
      "gfx90a:xnack- none gfx908 none none ",
      process.run { program(PICK), unpack(devices) }
    )
  end)

  needing "triton"("have what Triton says that a launch needs", function()
    box:setenv("KILN_PYTHON", require("support.toolchains").python "triton")
    local kernel = { backend = "triton", kernel = "clear", arch = { "sm_90" }, num_warps = 2 }
    kernel.source = "@triton.jit\ndef clear(x, n):\n    tl.store(x + tl.arange(0, 64), n)"
    kernel.signature = { x = "*i32", n = "i32" }
    build { kernels = { k = kernel } }
    local printed = process.run {
      program [[int main(void) {
      const kiln_package_image *it = demo_image("k", "clear", "sm_90");
      printf("%s %.3s %u %d %s\n%s", it->arch, (char *)it->data + 1, it->block[0],
             (int)it->parameter_count, it->signature, it->details);
    }]],
    }
    assert.matches("^sm_90a ELF 64 4 void %(.*%)\n", printed)
    assert.equal(2, json.decode(printed:match "\n(.*)").num_warps)
  end)
end)

describe("kiln package", function()
  local function run(word, ...)
    local text = "return { name = 'demo', declarations = 'enum { %s };' }"
    return box:kiln("package", box:write("demo.lua", text:format(word)), "-o", "out", ...)
  end

  it("replaces only what it wrote itself", function()
    box:write("out/notes", "mine")
    box:write("out/demo.h", "mine")
    assert.matches("out/demo.h is not as kiln package left it", run("FIRST").stderr)
    assert.same({ "mine", false }, { disk.read "out/demo.h", disk.exists "out/libdemo.so" })
    assert.equal(0, run("FIRST", "--force").status)
    assert.equal(0, run("SECOND").status)
    assert.matches("SECOND", disk.read "out/demo.h")
    box:write("out/demo.h", "edited")
    assert.equal(2, run("SECOND").status)
    assert.same({ "edited", "mine" }, { disk.read "out/demo.h", disk.read "out/notes" })
  end)

  it("warns that an earlier shared library would be linked in place of a static one", function()
    assert.equal("", run("FIRST").stderr)
    box:write("demo.lua", "return { name = 'demo', output = 'static' }")
    assert.matches("libdemo.so is there too", box:kiln("package", "demo.lua", "-o", "out").stderr)
  end)

  it("rejects sources whose header has endless names, and carries one that has two", function()
    local function submit(header)
      box:write("inc/n.h", "#ifndef N\n#define N 1\n" .. header .. "#endif\n")
      local kernel = {
        backend = "c",
        source = "#include <n.h>\nint f(void) { return N; }",
        include_dirs = { "inc" },
        functions = { f = "int ()" },
      }
      return pcall(
        kiln.build,
        "package",
        { name = "p", output = "source", kernels = { f = kernel } }
      )
    end
    box:write("inc/n.h", "")
    process.run { "ln", "-s", ".", "inc/a" }
    process.run { "ln", "-s", ".", "inc/b" }
    assert(submit "#include <a/n.h>\n")
    local _, failure = submit '#include "a/n.h"\n#include "b/n.h"\n'
    assert.matches("n.h: it includes itself by a cycle of links", tostring(failure))
  end)

  it("leaves no header of earlier sources to shadow a later one", function()
    box:write(
      "demo.lua",
      [[return { name = "demo", output = "source", kernels = {
        f = { backend = "c", file = "f.c", include_dirs = "inc", functions = { f = "int ()" } } } }]]
    )
    box:write("f.c", '#include "n.h"\nint f(void) { return N; }')
    box:write("inc/n.h", "#define N 2")
    box:write("n.h", "#define N 1")
    local function copies()
      assert.equal(0, box:kiln("package", "demo.lua", "-o", "out").status)
      return process.run { "find", "out", "-name", "n.h", "-exec", "cat", "{}", "+" }
    end
    assert.equal("#define N 1", copies())
    os.remove "n.h"
    assert.equal("#define N 2", copies())
  end)

  local F = "backend = 'c', source = 'int f(void) { return 0; }'"
  local GOOD = "{ " .. F .. ", functions = { f = 'int ()' } }"
  for _, case in ipairs {
    { "kernals = {}", "did you mean 'kernels'" },
    { "name = 'a-b'", "'name' begins its C names" },
    { "kernels = { " .. GOOD .. " }", "'kernels' goes by name" },
    { "kernels = { k = { backend = 'cdua' } }", "did you mean 'cuda'" },
    { "kernels = { k = { bakend = 'c' } }", "'k' needs a 'backend'" },
    {
      "kernels = { k = { " .. F .. ", fuctions = {} } }",
      "'k' has no .* did you mean 'functions'",
    },
    { "kernels = { k = { " .. F .. ", functions = { g = 'int ()' } } }", "does not define 'g'" },
    {
      "kernels = { k = { " .. F .. ", functions = { f = 'int (); int x' } } }",
      "a signature like",
    },
    { ("kernels = { ['a.b'] = %s, ['a-b'] = %s }"):format(GOOD, GOOD), "both define demo_a_b_f" },
    { "kernels = { k = { backend = 'triton' } }", "'k' needs 'arch'" },
    { "constants = { c = { bytes = '', palce = '' } }", "did you mean 'place'" },
    { "constants = { c = { bytes = '', place = 'maped' } }", "did you mean 'mapped'" },
    { "constants = { c = { file = 'nowhere' } }", "'c': cannot read .*nowhere" },
    { "constants = { c = { bytes = 'abcd', type = 'fp32', shape = 2 } }", "has 4 bytes, but" },
    { "output = 'static', constants = { c = { bytes = '', place = 'mapped' } }", "only a shared" },
    { "constants = { c = { bytes = '', type = 'fp23' } }", "'c': there is no type 'fp23'" },
    {
      "kernels = { k = { " .. F .. ", functions = { f = 'pair ()' } } }",
      "`declarations` must have",
    },
    { "metadata = { n = {} }", "'n' must be a string" },
    { "=", "demo.lua:1: unexpected symbol" },
  } do
    it("says: " .. case[2], function()
      box:write("demo.lua", ("return { name = 'demo', %s }"):format(case[1]))
      local ran = box:kiln("package", "demo.lua", "-o", "out")
      assert.matches(case[2], ran.stderr)
      assert.same({ 2, false }, { ran.status, disk.exists "out" })
    end)
  end
end)
