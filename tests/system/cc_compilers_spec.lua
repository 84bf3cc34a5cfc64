-- kiln-cc knows which variables the usual compilers read, and takes nothing else for one of them.
local cc = require "support.cc"
local compilers = require "kiln.plugins.compilers.variables"
local disk = require "support.disk"
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)
local nvcc = require("support.toolchains").nvcc

local box = require "support.sandbox"(before_each, after_each)

-- plugins/compilers/variables.lua says why these change no result.
local HARMLESS = " PATH TMPDIR TMP TEMP TEMPDIR MAKE MAKEFLAGS HOME XDG_CACHE_HOME "

before_each(function()
  box:write("a.c", "int main(void) { return 0; }\n")
  box:write("warns.c", "int main(void) { int unused; return 0; }\n")
  box:write("a.cu", "__global__ void kernel() {}\nint main() {}\n")
end)

local function shell(script, env)
  return box:spawn({ "sh", "-ec", script }, { env = env }):output()
end

local function words(command)
  local argv = {}
  for word in command:gmatch "%S+" do
    table.insert(argv, word)
  end
  return argv
end

--- Runs a command through kiln-cc once in each environment, and says how the runs were counted.
local function run(command, ...)
  local environments = { ... }
  return cc.outcome(box, function()
    for _, env in ipairs(environments) do
      os.remove "out"
      cc.run(box, words(command), { env = env }):output()
    end
  end)
end

local function in_two_jobs(command)
  return run(command, { JOB_ID = 1 }, { JOB_ID = 2 })
end

describe("the list of variables", function()
  local function assert_listed(script, expected)
    local source = debug.getinfo(cc.run, "S").source:match "^@(.*/)" .. "getenv.c"
    local log = ('-DLOG="%s"'):format(box:path "log")
    box
      :spawn({ "gcc", "-shared", "-fPIC", "-D_GNU_SOURCE", log, source, "-o", "getenv.so" })
      :output()
    shell("export LD_PRELOAD=$PWD/getenv.so; " .. script)
    local names = disk.read(box:path "log")
    assert.truthy(names:find(expected, 1, true))
    local unlisted = {}
    local invocation = { folder = "/a", variables = { PWD = "/link" } }
    for name in names:gmatch "[^\n]+" do
      local is_harmless = HARMLESS:find(" " .. name .. " ", 1, true)
      if not (is_harmless or compilers.variable(name, invocation)) then unlisted[name] = true end
    end
    assert.same({}, unlisted)
  end

  it("has all that gcc, the linkers and the archivers read", function()
    assert_listed(
      [[gcc -g -Wall -MD -fdiagnostics-color warns.c; g++ -x c++ -std=c++20 -O2 -flto a.c
      gcc -fuse-ld=gold a.c; gcc -c a.c; ar rc a.a a.o; ranlib a.a; gcc-ar rcs b.a a.o; strip a.out
      if command -v gfortran; then echo end >a.f90; gfortran a.f90; fi]],
      "SUNPRO_DEPENDENCIES"
    )
  end)

  it("has all that clang and lld read", function()
    assert_listed(
      [[clang -g -Wall -MD -fcolor-diagnostics warns.c; clang++ -x c++ -c a.c
      if command -v ld.lld; then clang -flto=thin -fuse-ld=lld a.c; fi
      if command -v llvm-ar; then llvm-ar rcs a.a a.o; fi]],
      "CCC_OVERRIDE_OPTIONS"
    )
  end)

  needing "cuda"("has all that nvcc reads", function()
    assert_listed(nvcc .. " -rdc=true a.cu", "NVCC_APPEND_FLAGS")
  end)
end)

describe("a run of the usual compilers", function()
  local function job(id)
    disk.make_folder(box:path("tmp" .. id))
    return {
      SLURM_JOB_ID = id,
      TERM = "xterm-" .. id,
      LC_TERMINAL = id,
      CONDA_PREFIX = "/conda/" .. id,
      VSCODE_PID = id,
      MAKEFLAGS = "-j" .. id,
      TMPDIR = box:path("tmp" .. id),
      PATH = os.getenv "PATH" .. ":/nowhere/" .. id,
      PWD = id == 1 and box.folder,
    }
  end

  for _, command in ipairs {
    "gcc -Wall warns.c -o out",
    "clang -Wall warns.c -o out",
    "gcc -flto -fuse-ld=gold a.c -o out",
    "ar rcs out a.c",
  } do
    it("hits in another job: " .. command, function()
      assert.equal("miss, hit", run(command, job(1), job(2)))
    end)
  end

  needing "cuda"("hits in another job: nvcc, unless its shell could expand an argument", function()
    assert.equal("miss, hit", run(nvcc .. " -c a.cu -o out", job(1), job(2)))
    box:write("options", "-DID=$JOB_ID")
    assert.equal("miss, miss", in_two_jobs(nvcc .. " -E -optf options a.cu -o out"))
  end)

  it("misses when a variable that they read changes", function()
    box:write("one/v.h", "int v = 1;")
    box:write("two/v.h", "int v = 2;")
    box:write("v.c", "#include <v.h>\n")
    assert.equal("miss, miss", run("gcc -E v.c -o out", { CPATH = "one" }, { CPATH = "two" }))
    assert.truthy(disk.read("out"):find "v = 2")
  end)

  it("hits in another job with gcc's own specs in a file, as conda-forge has them", function()
    shell "gcc -dumpspecs >specs"
    assert.equal("miss, hit", in_two_jobs "gcc -B. a.c -o out")
  end)

  it("keeps the members that a static library already has", function()
    assert.equal("miss", run("ar rc out a.c", {}))
    shell "rm out; ar rc out warns.c"
    cc.run(box, words "ar rc out a.c"):output()
    assert.equal("warns.c\na.c", shell "ar t out")
  end)

  it("misses on a terminal of another name, if it printed", function()
    local function on_terminal(name)
      local command = ("script -qec '%s gcc -Wall -c warns.c' /dev/null"):format(cc.program)
      return shell(command, { TERM = name, GCC_COLORS = false })
    end
    assert.truthy(on_terminal("xterm"):find("\27[", 1, true))
    assert.falsy(on_terminal("dumb"):find("\27[", 1, true))
  end)

  it("misses when PWD spells the folder otherwise", function()
    shell "ln -s . link"
    local linked = { PWD = box:path "link" }
    assert.equal("miss, miss", run("gcc -g -c a.c -o out", { PWD = box.folder }, linked))
    assert.truthy(disk.read("out"):find(linked.PWD, 1, true))
  end)
end)

describe("any other run is keyed on every variable:", function()
  local EXECS_GCC = [[
    #include <unistd.h>
    int main(int argc, char **argv) { argv[0] = "%s"; return execv(argv[0], argv); }]]

  for title, case in pairs {
    ["a script named gcc"] = {
      "bin/gcc -c a.c -o out",
      [[printf '#!/bin/sh\nexec gcc "$@"\n' >bin/gcc; chmod +x bin/gcc]],
    },
    ["a program named gcc"] = { "bin/gcc -c a.c -o out", "gcc wrapper.c -o bin/gcc" },
    ["a shell"] = { "sh script", "echo gcc -c a.c -o out >script" },
    ["a compiler's plugin"] = {
      "gcc -fplugin=./p.so a.c -o out",
      "echo 'int plugin_is_GPL_compatible; int plugin_init() { return 0; }' | gcc -shared -xc - -op.so",
    },
    ["a linker's plugin"] = {
      "gcc a.c -Wl,@options -o out",
      "echo 'int onload() { return 0; }' | gcc -shared -xc - -op.so; echo -plugin ./p.so >options",
    },
    ["a spec file with getenv"] = {
      "gcc -specs=mine -c a.c -o out",
      [[printf '*cpp:\n+ -DID=%%:getenv(JOB_ID 0)\n' >mine]],
    },
    ["-march=native in a nested response file"] = {
      "gcc @outer -c a.c -o out",
      "echo @inner >outer; echo -march=native >inner",
    },
    ["a verbose driver"] = { "gcc -v -c a.c -o out", "" },
  } do
    it(title, function()
      box:write("wrapper.c", EXECS_GCC:format(kiln.which "gcc"))
      shell("mkdir bin; " .. case[2])
      assert.equal("miss, miss", in_two_jobs(case[1]))
      assert.equal("hit", run(case[1], { JOB_ID = 2 }))
    end)
  end
end)

describe("a result that depends on a clock", function()
  for command, reason in pairs {
    ["clang -x c-header a.c -o out"] = "hold file times",
    ["ar rcU out a.c"] = "holds file times",
    ["ar rcUT out a.c"] = "holds file times",
    ["gcc -ftime-report -c a.c -o out"] = "measures",
    ["gcc -Wl,--build-id=uuid a.c -o out"] = "new for each link",
  } do
    it("is not cached: " .. command, function()
      assert.matches("^uncached: .*" .. reason, run(command, {}))
    end)
  end

  it("is cached once the times are left out", function()
    local command = "clang -x c-header -Xclang -fno-pch-timestamp a.c -o out"
    assert.equal("miss, hit", in_two_jobs(command))
  end)
end)
