-- Side outputs: what steps write besides their outputs, and what they seek by relative paths.
local bundles = require "support.bundles"
local disk = require "support.disk"
local kiln = require "kiln"
local posix = require "support.posix"
local probe = require "support.probe"
local process = require "support.process"
local needing = require("support.toolchains").needing(it, pending)

local box = require "support.sandbox"(before_each, after_each)

local function enter(name)
  posix.unistd.chdir(disk.make_folder(box:path(name)))
end

local function request_for(script)
  return { steps = { { "sh", "-c", script } }, outputs = { "out" }, side_outputs = true }
end

local function run(script)
  probe.age()
  return kiln.build("command", request_for(script))
end

describe("a plan with side outputs", function()
  it("puts them in each caller's folder, and keeps them out of its outputs", function()
    local script = "echo 1 >out; echo 2 >note; mkdir d; echo 3 >d/x; chmod +x d/x; : >gone; rm gone"
    for folder, outcome in ("a compiled b cached"):gmatch "(%a) (%a+)" do
      enter(folder)
      local artifact = run(script)
      local paths = { box:path(folder .. "/d/x"), box:path(folder .. "/note") }
      assert.same({ outcome, paths }, { artifact.outcome, artifact.side_outputs })
      assert.same({ "program", "2\n" }, { kiln.files.kind "d/x", disk.read "note" })
      assert.same({ "./d", "./note" }, disk.list ".")
      artifact:save "saved"
      assert.same({ { "out" }, { "saved/out" } }, { artifact:outputs(), disk.list "saved" })
    end
  end)

  it("restores a file that it wrote by an absolute path, though it looked first", function()
    local path = disk.make_folder(box:path "reports") .. "/map"
    local script = ("test -d %s; echo map >%s; : >out"):format(path, path)
    assert.equal("compiled", run(script).outcome)
    os.remove(path)
    assert.same({ "cached", "map\n" }, { run(script).outcome, disk.read(path) })
  end)

  it("leaves the caller's files as the bare steps would", function()
    for name, script in pairs {
      touched = "touch touched",
      tested = "test -f tested || echo default >tested",
      read = "cat read >copy 2>/dev/null; cat copy >read; rm copy",
      far = "touch " .. box:path "far",
    } do
      for _, content in ipairs { "first", "second" } do
        box:write(name, content)
        run(script .. "; : >out")
        assert.equal(content, disk.read(name), name)
      end
    end
  end)

  it("names a file behind a link as the steps did", function()
    local script = "test -d logs && echo 1 >logs/a; : >out"
    disk.make_folder(box:path "logs")
    local side = disk.read(run(script):path():gsub("out$", "kiln-side") .. "")
    assert.is_nil((side:find(box.folder, 1, true)))
    os.remove "logs/a"
    assert.same({ "cached", "1\n" }, { run(script).outcome, disk.read "logs/a" })
  end)

  it("appends what it appended", function()
    local far = box:write("far", "old\n")
    box:write("near", "old\n")
    local script = ("echo new >>near; echo new >>%s; : >out"):format(far)
    assert.same({ "compiled", "cached" }, { run(script).outcome, run(script).outcome })
    assert.same({ "old\nnew\nnew\n", "old\nnew\nnew\n" }, { disk.read "near", disk.read(far) })
  end)

  it("finds the caller's files, and notices when they change or appear", function()
    local script = "cat one ../up/two sub/three >out 2>/dev/null; true"
    enter "here"
    assert.equal("", run(script):read())
    box:write("here/one", "1")
    box:write("up/two", "2")
    assert.equal("12", run(script):read())
    assert.same({}, kiln.explain("command", request_for(script)))
    box:write("up/two", "II")
    box:write("here/sub/three", "3")
    assert.not_same({}, kiln.explain("command", request_for(script)))
    assert.equal("1II3", run(script):read())
    assert.equal("cached", run(script).outcome)
    enter "other/here"
    assert.equal("", run(script):read())
  end)

  it("writes into the caller's folders, and fails where there are none", function()
    local script = "set -e; echo 1 >logs/a; echo 2 >../../b; : >out"
    enter "x/y"
    assert.equal("compile", box.failure(run, script).kind)
    disk.make_folder(box:path "x/y/logs")
    run(script)
    assert.same({ "1\n", "2\n" }, { disk.read "logs/a", disk.read(box:path "b") })
  end)

  it("never takes the caller's file for its output", function()
    box:write("out", "mine")
    assert.equal("compile", box.failure(run, "cat out").kind)
    assert.equal("mine", disk.read "out")
  end)

  it("keeps those of a failure", function()
    for _ = 1, 2 do
      assert.equal("compile", box.failure(run, "echo why >log; exit 1").kind)
      assert.equal("why\n", disk.read "log")
      os.remove "log"
    end
  end)

  it("warns of one that cannot be written", function()
    disk.make_folder(box:path "note")
    assert.is_nil(run("echo 1 >note; : >out").side_outputs)
    assert.matches("side output .*/note could not be written: Is a directory", box.warnings[1])
  end)

  it("is not kept if another build wrote the same file meanwhile", function()
    box:setenv("KILN_JOBS", 2)
    local function submit(word, other)
      local script = "echo %s >$0/same; : >$0/%s; until [ -e $0/%s ]; do sleep 0.02; done; : >out"
      local request = request_for(script:format(word, word, other))
      table.insert(request.steps[1], box.folder)
      request.noise = { "a", "b" }
      return kiln.submit("command", request)
    end
    for _, artifact in ipairs(kiln.wait { submit("a", "b"), submit("b", "a") }) do
      assert.matches("same was written by another build", artifact.not_kept)
    end
  end)

  it("is not kept if a cache hit restored the same file meanwhile", function()
    local restorer = ("echo hit >%s; : >out"):format(box:path "same")
    run(restorer)
    local script = "echo 1 >$0/same; : >$0/a; until [ -e $0/b ]; do sleep 0.02; done; : >out"
    local request = request_for(script)
    table.insert(request.steps[1], box.folder)
    request.noise = { "a", "b" }
    local writer = kiln.submit("command", request)
    process.eventually(function()
      return writer:ready() or disk.exists "a"
    end)
    assert.equal("cached", run(restorer).outcome)
    box:write("b", "")
    assert.matches("same was written by another build", writer:wait().not_kept)
  end)

  local BUILD = [[
    local steps = { { "sh", "-c", "echo 1 >out; echo 2 >note" } }
    local artifact = kiln.build("command", { steps = steps, outputs = { "out" }, side_outputs = true })
    artifact:save "saved"
    print(artifact.outcome, io.open("note"):read(), #kiln.files.list "saved") ]]

  it("gets them from a remote cache", function()
    local env = { KILN_REMOTE = "file://" .. disk.make_folder(box:path "remote") }
    assert.equal("compiled\t2\t1", box:run(BUILD, { env = env }))
    env.KILN_CACHE_DIR = box:path "second"
    local cwd = disk.make_folder(box:path "there")
    assert.equal("remote\t2\t1", box:run(BUILD, { env = env, cwd = cwd }))
  end)

  it("gets them from a bundle", function()
    disk.make_folder(box:path "build")
    bundles.record(box, BUILD):output()
    local env = { KILN_BUNDLE = box:path "app.tar", KILN_COMPILE = "never" }
    local cwd = disk.make_folder(box:path "there")
    assert.equal("bundled\t2\t1", box:run(BUILD, { env = env, cwd = cwd }))
  end)
end)

local SOURCE = "int f(int x) { int local = 0; while (x--) local += x % 3 ? x : 1; return local; }\n"

local function names_in(folder)
  local names = kiln.files.list(folder)
  table.sort(names)
  return names
end

for _, compiler in ipairs { "gcc", "clang" } do
  local function build(flags, more)
    local request = more or {}
    request.file = not request.source and box:path "src/k.c" or nil
    request.compiler = compiler
    request.flags = flags
    probe.age()
    return kiln.build("c", request)
  end

  describe("with " .. compiler, function()
    before_each(function()
      box:write("src/k.c", SOURCE)
    end)

    for _, flags in ipairs {
      { "-g", "-gsplit-dwarf", "-fstack-usage", "--coverage", "-MMD", "-Wl,-Map,k.map" },
      { "-save-temps", "-fsave-optimization-record", "-Wl,-Map=k.map", "-MD", "-MF", "deps" },
    } do
      it(table.concat(flags, " ") .. " leave what the bare compiler does, on a hit too", function()
        enter "bare"
        process.run { compiler, "-shared", "-fPIC", "../src/k.c", "-o", "k.so", unpack(flags) }
        os.remove "k.so"
        local expected = names_in "."
        enter "first"
        assert.same({ "compiled", expected }, { build(flags).outcome, names_in "." })
        assert.equal("cached", build(flags).outcome)
        disk.remove(box:path "first")
        enter(flags[2] == "-gsplit-dwarf" and "first" or "second") -- The library names its .dwo's folder.
        assert.same({ "cached", expected }, { build(flags).outcome, names_in "." })
        assert.same({}, box.warnings)
      end)
    end

    it("a depfile names the real source, and a map may have an absolute path", function()
      local map = disk.make_folder(box:path "maps") .. "/k.map"
      local flags = { "-MMD", "-MF", "maps/k.d", "-Wl,-Map=" .. map }
      build(flags)
      assert.equal("cached", build(flags).outcome)
      os.remove(map)
      assert.same({ "cached", true }, { build(flags).outcome, disk.exists(map) })
      local rule = disk.read("maps/k.d"):gsub("%s*\\\n", "")
      assert.equal(("k.so: %s\n"):format(box:path "src/k.c"), rule)
      build({ "-MMD" }, { source = SOURCE })
      assert.equal("kernel.so:\n", disk.read "kernel.d")
    end)

    it("a source whose include is a macro has the same side outputs", function()
      box:write("src/h.h", "")
      box:write("src/k.c", '#define H "h.h"\n#include H\n' .. SOURCE)
      enter "here"
      assert.equal("compiled", build({ "-MMD", "-MF", "deps", "--coverage" }).outcome)
      local names = table.concat(names_in ".", " ")
      assert.is_true(names == "deps k.so-k.gcno" or names == "deps k.gcno", names) -- as in clang 14
      assert.matches("^k.so:[%s\\]+/%S+/src/k.c[%s\\]+/%S+/src/h.h\n$", disk.read "deps")
    end)

    it("a static library's object is no side output", function()
      enter "here"
      build({ "-fstack-usage" }, { output = "static" })
      assert.same({ "k.su" }, names_in ".")
    end)

    it("a flag finds its file, but an include does not find the caller's", function()
      box:write("inc/v.h", "#define V 1\n")
      box:write("v.h", "#define V 2\n")
      box:write("kept", "f\n")
      local request =
        { source = '#include "v.h"\nint f(void) { return V; }', functions = { f = "int (void)" } }
      local flags = { "-Iinc", "-Wl,--retain-symbols-file=kept" }
      assert.equal(1, build(flags, request):load().f())
      assert.equal("cached", build(flags, request).outcome)
      box:write("kept", "g\n")
      assert.equal("compiled", build(flags, request).outcome)
      box:setenv("KILN_WATCH", "false")
      box:write("kept", "h\n")
      assert.equal("compiled", build(flags, request).outcome)
      assert.equal("cached", build(flags, request).outcome)
      box:write("kept", "i\n")
      assert.equal("compiled", build(flags, request).outcome)
    end)
  end)
end

describe("several kernels", function()
  local SCRIPT = [[
    for _, name in ipairs { "a", "b" } do
      local request = { file = name .. ".c", flags = { unpack(arg) }, functions = { f = "int (int)" } }
      local artifact = kiln.build("c", request)
      artifact:load().f(5)
      io.write(artifact.outcome, artifact.log, " ")
    end ]]
  local function run_with(...)
    probe.age()
    return box:run(SCRIPT, { arguments = { ... } })
  end

  before_each(function()
    box:write("a.c", SOURCE)
    box:write("b.c", "int f(int x) {\n  if (x > 9)\n    return 1;\n  return 2;\n}\n")
  end)

  it("have their own coverage", function()
    run_with("--coverage", "-O0")
    local report = process.run { "gcov", "-t", "a.so-a.gcda", "b.so-b.gcda" }
    assert.matches("%d:%s+1:int f%(int x%) { int local", report)
    assert.matches("#####:%s+3:%s+return 1;", report)
  end)

  for _, place in ipairs { "", "=profiles" } do
    it("are guided by their own latest profiles with -fprofile-use" .. place, function()
      local use = "-fprofile-use" .. place
      assert.matches("profile count data file not found", run_with(use))
      run_with("-fprofile-generate" .. place)
      assert.matches("^compiled compiled ?$", run_with(use))
      assert.matches("^cached cached ?$", run_with(use))
      run_with("-fprofile-generate" .. place)
      assert.matches("^compiled compiled ?$", run_with(use))
    end)
  end
end)

it("a remote cache serves a request whose first round fails, with no compiling", function()
  box:write("kept", "f\n")
  local script = [[
    local compiler = { "gcc", "-Wl,--retain-symbols-file=kept" }
    print(kiln.build("c", { source = "int f;", compiler = compiler }).outcome) ]]
  local env = { KILN_REMOTE = "file://" .. disk.make_folder(box:path "remote") }
  probe.age()
  assert.equal("compiled", box:run(script, { env = env }))
  env.KILN_CACHE_DIR = box:path "second"
  env.KILN_COMPILE = "never"
  assert.equal("remote", box:run(script, { env = env }))
end)

it("gdb finds split debug information", function()
  local request = { file = box:write("k.c", SOURCE), flags = { "-g", "-O0", "-gsplit-dwarf" } }
  local library = kiln.build("c", request):save "out"
  local gdb = { "gdb", "-batch", "-cd=/", "-ex", "info scope f", kiln.files.absolute(library) }
  assert.matches("Symbol local", process.run(gdb))
end)

needing "cuda"("nvcc's temporaries and depfile are kept", function()
  local request = {
    source = "__global__ void f() {}",
    compiler = "nvcc",
    arch = "sm_90",
    flags = { "--keep", "--keep-dir", "kept", "-MMD" },
  }
  for folder, outcome in ("a compiled a cached"):gmatch "(%a) (%a+)" do
    disk.remove(box:path(folder))
    enter(folder)
    disk.make_folder(box:path(folder .. "/kept"))
    assert.equal(outcome, kiln.build("cuda", request).outcome)
    assert.same({ "kept", "kernel.d" }, names_in ".")
    assert.matches("%.entry", disk.read "kept/kernel.ptx")
  end
end)

it(
  "a side output replaces neither the request's file nor an object that was not asked for",
  function()
    box:write("u.i", "int u;")
    kiln.build("c", { file = "u.i", output = "object", flags = "-save-temps" })
    box:write("k.o", "mine")
    local request = { file = box:write("k.c", "int k;"), output = "static", archiver = "false" }
    request.flags = "-fstack-usage"
    assert.equal("compile", box.failure(kiln.build, "c", request).kind)
    assert.same({ "int u;", "mine" }, { disk.read "u.i", disk.read "k.o" })
  end
)

it("a depfile may be called link.d, and names no header that is in no folder", function()
  box:write("link.c", '#include "a.h"')
  kiln.build("c", { file = "link.c", headers = { ["a.h"] = "int a;" }, flags = "-MMD" })
  assert.matches("^link.so:[%s\\]+%S*link.c[%s\\]*$", disk.read "link.d")
end)

it("assembly that gets no depfile builds with a flag that asks for one", function()
  local request = { file = box:write("k.s", ".byte 1\n"), output = "object", flags = "-MMD" }
  assert.is_nil(kiln.build("c", request).side_outputs)
end)
