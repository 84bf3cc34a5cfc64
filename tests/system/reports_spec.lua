-- Warm workers where ptrace is forbidden: a hit rests on what the worker has reported.
local disk = require "support.disk"
local halide = require "support.halide"
local json = require "dkjson"
local kiln = require "kiln"
local probe = require "support.probe"
local process = require "support.process"
local profiles = require "support.profiles"
local toolchains = require "support.toolchains"

local box = require "support.sandbox"(before_each, after_each)
local needing = toolchains.needing(it, pending)

local PYTHON = process.run { "python3", "-c", "import sys; print(sys.executable)" }

local function without_ptrace()
  return { wrapper = profiles.refusing(box, "EPERM", "ptrace") }
end

--- Returns a request whose worker runs the statements `warm`, and whose job prints the expression
--- `job`. Both may use BOX, and modules in the folders `first` and `second`.
local function request_of(warm, job)
  local script = box:write(
    "script.py",
    ([[
import ctypes, glob, os, pathlib, subprocess
import kiln_reports
BOX = %q
%s
def job():
    print(%s)
]]):format(box.folder, warm, job)
  )
  local python = require "kiln.plugins.lib.python"
  return {
    worker = python.worker(script),
    steps = { { warm = true, stdout = "out" } },
    outputs = { "out" },
    env = { "LD_LIBRARY_PATH", PYTHONPATH = box:path "first:" .. box:path "second" },
  }
end

local function builder(request)
  return function()
    return probe.report(kiln.submit("command", request))
  end
end

--- Returns a function that builds a request in a new process, and reports as probe.report does.
local function builder_in(options, backend, request, value)
  local script = ([[
    local artifact = kiln.build(%q, require("dkjson").decode(%q))
    print(%s .. " " .. artifact.outcome)]]):format(backend, json.encode(request), value)
  return function()
    return box:run(script, options)
  end
end

local function writing(name, text)
  return function()
    box:write(name, text)
  end
end

before_each(function()
  box:setenv("KILN_PYTHON", PYTHON)
end)

describe("a worker in Python", function()
  before_each(function()
    box:setenv("KILN_WATCH", 0)
  end)

  local function library(name, value)
    return function()
      os.remove(box:path(name))
      probe.library(box:path(name), ("int value(void) { return %d; }"):format(value))
    end
  end
  local function program(name, value)
    return function()
      local source = box:write(name .. ".c", ("int main(void) { return %d; }"):format(value))
      process.run { "gcc", source, "-o", box:path(name) }
    end
  end

  -- Each case has an expression that gives 1 after the first action, and 2 after the second.
  local IMPORT = "__import__('part').value"
  local ONE = writing("second/part.py", "value = 1")
  for _, case in ipairs {
    { "an edited module", IMPORT, ONE, writing("second/part.py", "value = 2") },
    { "a module in front", IMPORT, ONE, writing("first/part.py", "value = 2") },
    { "a package in front", IMPORT, ONE, writing("second/part/__init__.py", "value = 2") },
    {
      "a removed module",
      IMPORT,
      function()
        box:write("first/part.py", "value = 1")
        box:write("second/part.py", "value = 2")
      end,
      function()
        os.remove "first/part.py"
      end,
    },
    {
      "an edited module that has bytecode",
      IMPORT,
      function()
        ONE()
        process.run { PYTHON, "-m", "compileall", "second" }
      end,
      writing("second/part.py", "value = 1 + 1"),
    },
    {
      "a package's version",
      "__import__('importlib.metadata').metadata.version('part')",
      writing("second/part-1.dist-info/METADATA", "Name: part\nVersion: 1"),
      writing("first/part-2.dist-info/METADATA", "Name: part\nVersion: 2"),
    },
    { "a data file", "open(BOX + '/data').read()", writing("data", "1"), writing("data", "2") },
    {
      "a file opened from a folder's descriptor",
      "os.read(os.open('data', os.O_RDONLY, dir_fd=os.open(BOX, os.O_RDONLY)), 1).decode()",
      writing("data", "1"),
      writing("data", "2"),
    },
    { "a size", "os.path.getsize(BOX + '/data')", writing("data", "a"), writing("data", "ab") },
    {
      "a file that was sought",
      "1 + pathlib.Path(BOX, 'a/b').exists()",
      writing("a/other", ""),
      writing("a/b", ""),
    },
    {
      "a file that a pattern with no wildcard sought",
      "1 + len(list(pathlib.Path(BOX).glob('a/b')))",
      writing("a/other", ""),
      writing("a/b", ""),
    },
    { "a listing", "len(glob.glob(BOX + '/a/*'))", writing("a/1", ""), writing("a/2", "") },
    {
      "a link",
      "open(BOX + '/link').read()",
      function()
        box:write("2", "2")
        probe.link(box:write("1", "1"), box:path "link")
      end,
      function()
        probe.link("2", box:path "link")
      end,
    },
    {
      "a trusted library",
      "ctypes.CDLL(BOX + '/libpart.so').value()",
      library("libpart.so", 1),
      library("libpart.so", 2),
    },
    {
      "a library in front of one that another needs",
      "ctypes.CDLL(BOX + '/libuser.so').use()",
      function()
        box:setenv("LD_LIBRARY_PATH", box:path "first:" .. box:path "second")
        library("second/libpart.so", 1)()
        local source = "int value(void); int use(void) { return value(); }"
        probe.library(box:path "libuser.so", source, "-Lsecond", "-lpart")
      end,
      library("first/libpart.so", 2),
    },
    {
      "a trusted program in front",
      "subprocess.run(['tool']).returncode",
      function()
        box:setenv("PATH", ("%s/a:%s/b:%s"):format(box.folder, box.folder, os.getenv "PATH"))
        program("b/tool", 1)()
      end,
      program("a/tool", 2),
    },
    {
      "a change of PATH",
      "subprocess.run(['tool']).returncode",
      function()
        program("a/tool", 1)()
        program("b/tool", 2)()
        box:setenv("PATH", box:path "a:" .. os.getenv "PATH")
      end,
      function()
        box:setenv("PATH", box:path "b:" .. os.getenv "PATH")
      end,
    },
    {
      "a file that a trusted program is said to read",
      "kiln_reports.uses(BOX + '/a') or subprocess.check_output(['cat', 'a/b'], cwd=BOX).decode()",
      writing("a/b", "1"),
      writing("a/b", "2"),
    },
    {
      "a file among a trusted program's arguments",
      "subprocess.check_output(['cat', BOX + '/data']).decode()",
      writing("data", "1"),
      writing("data", "2"),
    },
  } do
    local name, expression, prepare, change = unpack(case)
    local TRUST = "kiln_reports.trust(__name__, programs=('tool', 'cat'))\n"
    it("notices " .. name .. " in a job", function()
      prepare()
      probe.notices(builder(request_of(TRUST, expression)), 1, change, 2)
    end)

    it("is replaced after " .. name .. " that it used as it started", function()
      prepare()
      probe.notices(builder(request_of(TRUST .. "value = " .. expression, "value")), 1, change, 2)
    end)
  end

  it("notices a .pth file and a folder that one names", function()
    process.run { PYTHON, "-m", "venv", "--without-pip", "venv" }
    box:setenv("KILN_PYTHON", box:path "venv/bin/python")
    local site = disk.list(box:path "venv/lib")[1] .. "/site-packages"
    for value, folder in ipairs { "one", "two" } do
      box:write(folder .. "/part.py", "value = " .. value)
    end
    disk.write(site .. "/a.pth", box:path "one")
    local build = builder(request_of("", IMPORT))
    probe.notices(build, 1, function()
      disk.write(site .. "/a.pth", box:path "later\n" .. box:path "two")
    end, 2)
    box:write("later/part.py", "value = 3")
    assert.equal("3 compiled", build())
  end)

  it("keeps one job's inputs from another's", function()
    box:write("a", "1")
    box:write("b", "1")
    local function build(name)
      local request = request_of("", "open(BOX + '/' + open('name').read()).read()")
      request.files = { name = name }
      return request
    end
    local a, b = build "a", build "b"
    assert.same({ "1 compiled", "1 compiled" }, { builder(a)(), builder(b)() })
    box:write("a", "2")
    assert.same({ "2 compiled", "1 cached" }, { builder(a)(), builder(b)() })
  end)

  for expression, reason in pairs {
    ["subprocess.run(['true'])"] = "ran /.*/true, whose inputs it cannot see",
    ["subprocess.run([BOX + '/tool'])"] = "ran the script .*/tool",
    ["os.system('')"] = "ran a shell command",
    ["os.fork() or os._exit(0)"] = "started a process",
    ["multiprocessing.util.spawnv_passfds(b'/bin/true', ['true'], [])"] = "started a process",
    ["ctypes.CDLL('libm.so.6')"] = "loaded the library libm.so.6",
    ["__import__('native')"] = "loaded the native module native",
    ["os._exit(0)"] = "ended a job without a report",
    ["open(BOX + '/a').read(), open(BOX + '/a', 'w').close()"] = "/a changed during the build",
    ["os.path.exists(BOX + '/a'), os.remove(BOX + '/a')"] = "/a changed during the build",
    ["os.path.exists(BOX + '/b'), os.mkdir(BOX + '/b')"] = "/b changed during the build",
    ["os.listdir(BOX + '/first'), os.mkdir(BOX + '/first/b')"] = "/first changed during the build",
  } do
    it("does not cache " .. expression, function()
      box:write("a", "")
      box:write("tool", "#!/bin/sh\n")
      disk.make_folder(box:path "first")
      if expression:find "native" then
        local source = [[void *PyModuleDef_Init(void *);
          void *PyInit_native(void) {
            static void *definition[13] = { (void *)1, [5] = "native" };
            return PyModuleDef_Init(definition);
          }]]
        probe.library(box:path "second/native.so", source)
      end
      local warm = "import multiprocessing.util; kiln_reports.trust(programs=('tool',))"
      local request = request_of(warm, expression)
      assert.matches(reason, kiln.build("command", request).not_kept)
    end)
  end

  it("is not cached behind a wrapper, which may choose another Python", function()
    box:setenv("KILN_PYTHON", probe.wrapper(box:path "python", PYTHON))
    assert.matches("started by .*/python", kiln.build("command", request_of("", "1")).not_kept)
  end)

  it("is cached behind pyenv's shim, and notices the choice of another version", function()
    local shim = '#!/bin/sh\nexport PYENV_ROOT=%s\nCHOICE=$(cat $PYENV_ROOT/version) exec %s "$@"'
    box:setenv(
      "KILN_PYTHON",
      box:write("pyenv/shims/python", shim:format(box:path "pyenv", PYTHON))
    )
    box:write("pyenv/version", "1")
    probe.notices(
      builder(request_of("", "os.environ['CHOICE']")),
      1,
      writing("pyenv/version", "2"),
      2
    )
  end)

  it("is not cached on its plan's check alone, if a wrapper keeps it from reporting", function()
    local wrapper = ('#!/bin/sh\nunset KILN_WORKER_REPORT\nexec %s "$@"'):format(PYTHON)
    local function request()
      local plain = request_of("", "open(BOX + '/data').read()")
      plain.check = { steps = { { "true", stdout = "checked" } }, outputs = { "checked" } }
      return plain
    end
    box:write("data", "1")
    probe.notices(builder(request()), 1, writing("data", "2"), 2)
    box:setenv("KILN_PYTHON", box:write("python", wrapper))
    assert.matches("its worker made no report", kiln.build("command", request()).not_kept)
  end)

  it("is not cached if a step that failed before its fallback left no report", function()
    local python = require "kiln.plugins.lib.python"
    local script = box:write("script.py", "def job(path):\n    print(open(path).read())\n")
    local function step(name, is_fallback)
      return { box:path(name), warm = true, stdout = "out", fallback = is_fallback }
    end
    kiln.backend {
      name = "either",
      plan = function()
        local worker = python.worker(script)
        local function shortcut()
          return { steps = { step "early", step("late", true) } }
        end
        return { worker = worker, steps = { step "late" }, outputs = { "out" }, shortcut = shortcut }
      end,
    }
    box:write("late", "1")
    assert.matches("without a report", kiln.build("either", {}).not_kept)
  end)

  it("is trusted to declare what it cannot see, since watch is false", function()
    local request = request_of("", "subprocess.check_output(['cat', BOX + '/a']).decode()")
    request.inputs = { box:write("a", "1") }
    probe.notices(builder(request), 1, writing("a", "2"), 2)
  end)
end)

describe("an entry that rests on a report", function()
  --- Returns a request for a worker in Lua that reads the file `in`, and whose reports are given.
  local function reporting(own, jobs)
    local script = [[
      local function report(text)
        local file = io.open(os.getenv "HOME" .. "/" .. (os.getenv "KILN_WORKER_REPORT" or "x"), "w")
        file:write((text:gsub(" ", "\0")))
        file:close()
      end
      report %q
      require("kiln").serve(function() io.write(io.open(%q):read "*a") report %q end)]]
    box:write("in", "1")
    local worker = box:write("worker.lua", script:format(own, box:path "in", jobs))
    local text = [[{ worker = { kiln.program, "run", %q }, outputs = { "out" },
      steps = { { warm = true, stdout = "out" } } }]]
    return text:format(worker)
  end

  local function whole()
    return reporting("end ", "found " .. box:path "in" .. " end ")
  end

  local function build(request, options, env)
    local script = 'print(require("support.probe").report(kiln.submit("command", %s)))'
    return box:run(script:format(request), { wrapper = options and options.wrapper, env = env })
  end

  it("serves where tracing is impossible or off, and never where it works", function()
    local request = whole()
    local explain = ('print(kiln.explain("command", %s)[1] or "a hit")'):format(request)
    local NEVER = { KILN_COMPILE = "never" }
    assert.equal("1 compiled", build(request, without_ptrace()))
    assert.equal("1 cached", build(request, without_ptrace()))
    assert.equal("1 cached", build(request, without_ptrace(), NEVER))
    assert.equal("1 cached", build(request, nil, { KILN_WATCH = 0 }))
    assert.equal("a hit", box:run(explain, without_ptrace()))
    assert.matches("serves only where tracing is impossible", box:run(explain))
    assert.equal("miss error", build(request, nil, NEVER))
    box:write("in", "2")
    assert.matches("/in changed", box:run(explain, without_ptrace()))
    assert.equal("2 compiled", build(request, without_ptrace()))
    assert.equal("2 compiled", build(request))
  end)

  it("does not serve inside a traced step, whose entry would lack its true inputs", function()
    local request = whole()
    assert.equal("1 compiled", build(request, without_ptrace()))
    local script = ('print(require("kiln").build("command", %s).outcome)'):format(request)
    local inner = box:write("inner.lua", 'kiln = require "kiln" ' .. script)
    local command = "KILN_CACHE_DIR=%s %s run %s"
    assert.matches("^compiled", probe.script(command:format(box.cache, disk.kiln, inner))())
  end)

  for reason, reports in pairs {
    ["its worker asked"] = { "unknown asked end ", "end " },
    ["no end"] = { "end ", "found / " },
    ["malformed record 'found in'"] = { "end ", "found in end " },
    ["malformed record 'read /'"] = { "read / end ", "end " },
  } do
    it("is not made if the reason is: " .. reason, function()
      local script = ('print(kiln.build("command", %s).not_kept)'):format(
        reporting(unpack(reports))
      )
      assert.matches(reason, box:run(script, without_ptrace()))
    end)
  end

  it("is not made from a partial report and declared inputs", function()
    local request = reporting("unknown asked end ", "end "):gsub("^{", '{ inputs = { "in" },')
    assert.equal("1 compiled", build(request, nil, { KILN_WATCH = 0 }))
    assert.equal("1 cached", build(request, nil, { KILN_WATCH = 0 }))
    for _ = 1, 2 do
      assert.equal("1 compiled", build(request, without_ptrace()))
    end
  end)

  it("is not made if another step has no report", function()
    local request = whole():gsub("steps = { ", '%0{ "true" }, ')
    for _ = 1, 2 do
      assert.equal("1 compiled", build(request, without_ptrace()))
    end
  end)
end)

describe("with ptrace forbidden", function()
  --- Checks that a backend's request is cached, and notices an edit of a module that it imports.
  local function notices_edit(backend, source, request)
    request.file = box:write("kernel.py", "from part import VALUE\n" .. source)
    box:write("part.py", "VALUE = 1")
    local build = builder_in(without_ptrace(), backend, request, "artifact.digest")
    local digest = build():match "^(%x+) compiled$"
    assert.equal(digest .. " cached", build())
    box:write("part.py", "VALUE = 2")
    assert.not_equal(digest, assert(build():match "^(%x+) compiled$"))
  end

  local TRITON = "C = tl.constexpr(VALUE)\n@triton.jit\ndef k(x):\n    tl.store(x, C)\n"

  needing "triton"("Triton is cached, and notices an edit", function()
    box:setenv("KILN_PYTHON", toolchains.python "triton")
    notices_edit("triton", TRITON, { kernel = "k", signature = { x = "*i32" }, arch = "sm_90" })
  end)

  needing "halide"("a Halide generator in Python is cached, and notices an edit", function()
    box:setenv("KILN_PYTHON", toolchains.python "halide")
    notices_edit("halide", halide.python "output[x, y] = input[x, y] * VALUE", {})
  end)

  needing "kernels"("kiln.triton's kernels are cached", function()
    local script = box:write(
      "host.py",
      [[
import kiln.triton, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
@triton.jit
def k(x):
    tl.store(x, 1)
kiln.triton.install()
source = triton.compiler.ASTSource(k, {"x": "*i32"})
print(kiln.triton.artifact_of(triton.compile(source, GPUTarget("cuda", 90, 32))).outcome)]]
    )
    local argv = profiles.under(without_ptrace().wrapper, toolchains.python "kernels", "-B", script)
    local env = { PYTHONPATH = disk.root .. "/build/python", KILN_PYTHON = false }
    env.TRITON_CACHE_DIR = box:path "triton"
    for _, outcome in ipairs { "compiled", "cached" } do
      assert.equal(outcome, box:spawn(argv, { env = env }):output())
    end
  end)
end)

-- A compiler's native code and programs read files that Python cannot see, and its script has to
-- declare those. This finds any that a new version of a compiler has come to read.
describe("a report has each file that tracing sees, outside the system's folders,", function()
  local function files_of(backend, request)
    local origin = require("kiln.engine.artifacts").origin(kiln.build(backend, request))
    local store, record = origin.source.store, origin.source.record
    assert.not_equal("none", store:describe(record).dependency_source)
    local files = {}
    for _, each in ipairs(require("kiln.base.core").decode(store:dependencies(record, nil, true))) do
      local path, kind = unpack(each)
      local is_systems = path:find "^/etc/" or path:find "/locale/" or path:find "/gconv/"
      is_systems = is_systems or path:find "/ssl/" or path:find "/zoneinfo/"
      if kind == "f" and not is_systems then files[path] = true end
    end
    return files
  end

  local function triton(arch)
    local source = "from triton.language.extra import libdevice\n"
      .. "@triton.jit\ndef k(x):\n    tl.store(x, libdevice.j0(tl.load(x)))\n"
    return { source = source, kernel = "k", signature = { x = "*fp32" }, arch = arch }
  end

  for _, case in ipairs {
    { "triton", triton "sm_90" },
    { "triton", triton "gfx942" },
    { "cutedsl" },
    { "nvgemm" },
    { "pallas" },
  } do
    local backend, request = unpack(case)
    needing(backend)(("for %s %s"):format(backend, request and request.arch or ""), function()
      box:setenv("KILN_PYTHON", toolchains.python(backend))
      request = request or require("kiln.engine.backends").get(backend).examples.good
      local reported = kiln.config.patch({ watch = false }, files_of, backend, request)
      local unreported = {}
      for path in pairs(files_of(backend, request)) do
        if not reported[path] then table.insert(unreported, path) end
      end
      assert.same({}, unreported)
    end)
  end
end)
