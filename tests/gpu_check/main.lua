-- Runs every test and benchmark that needs a GPU within a time limit, and writes one report.
--
-- A part is a test file, a benchmark, or a command that describes the machine. Each runs in its own
-- process group and has a share of the time, so one that crashes or hangs costs only itself. The
-- tests run side by side, and then each benchmark runs alone.
package.path = arg[0]:gsub("gpu_check/main%.lua$", "?.lua;") .. package.path
local disk = require "support.disk"
local kiln = require "kiln"
local posix = require "support.posix"
local process = require "support.process"
local report = require "gpu_check.report"
local runner = require "support.suites"
local stand_in = require "support.stand_in"
local toolchains = require "support.toolchains"

local SECONDS = 460 -- This leaves enough of eight minutes to unpack the archive and to clear up.
local TESTS_SHARE = 0.5
local ROUNDS_SECONDS = 8
local FIND_PACKAGES = [[
import importlib.util, sys
print(sys.executable)
print(*filter(importlib.util.find_spec, ["torch", "triton", "cupy"]))]]

local function parse_arguments()
  local parser =
    require "argparse"("run", "Runs kiln's tests and benchmarks on this machine's GPU.")
  parser:argument("words", "Run only the parts whose names hold one of these."):args "*"
  parser:option("--report", "The file to write.", "kiln-gpu-check.txt")
  parser:option("--python", "The Python that has PyTorch, Triton and CuPy.", "python3")
  parser:option("--seconds", "The time limit.", tostring(SECONDS)):convert(tonumber)
  parser:flag("--mock", "Use the mock driver, which runs no kernel, in place of a GPU.")
  return parser:parse()
end

local options = parse_arguments()
local start, scratch = process.now(), disk.temporary_folder()
local check = { is_mock = options.mock, probes = {}, tests = {}, benchmarks = {} }
local setenv = posix.stdlib.setenv

local function prepend(variable, folder)
  local others = os.getenv(variable) or ""
  setenv(variable, others == "" and folder or folder .. ":" .. others)
end

--- No part may use the machine's caches or settings, or leave a file behind.
local function isolate()
  for name in pairs(posix.stdlib.getenv()) do
    if name:find "^KILN_" then setenv(name, nil) end
  end
  for name in
    ([[TMPDIR KILN_CACHE_DIR XDG_CONFIG_HOME CUDA_CACHE_PATH CUPY_CACHE_DIR TRITON_CACHE_DIR
      TORCHINDUCTOR_CACHE_DIR]]):gmatch "%S+"
  do
    setenv(name, disk.make_folder(scratch .. "/" .. name:lower()))
  end
  setenv("KILN_TEST_GPU", options.mock and "mock" or "real")
  setenv("KILN_BENCH_SECONDS", tostring(ROUNDS_SECONDS))
  setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
  setenv("PYTHONUNBUFFERED", "1")
  prepend("PYTHONPATH", disk.tree .. "/python")
end

--- Has the machine's one Python stand for each of the environments that ./dev would make.
local function find_python()
  local found, printed = pcall(
    process.run,
    { options.python, "-c", FIND_PACKAGES },
    { seconds = 20 }
  )
  local python, packages = (found and printed or ""):match "([^\n]*)\n([^\n]*)$"
  setenv("KILN_TEST_PYTHON", python or options.python)
  setenv("KILN_TEST_PACKAGES", packages or "")
  return python or options.python
end

--- The mock takes the driver's own name, so kiln finds it as it would find the driver.
local function install_mock()
  assert(stand_in.include_folder "cuda", "the mock driver needs cuda.h: set CUDA_HOME")
  local folder = disk.make_folder(scratch .. "/mock")
  stand_in.build("cuda", folder .. "/libcuda.so.1", "-O2", "-DGPU_QUIET")
  prepend("LD_LIBRARY_PATH", folder)
  setenv("TRITON_LIBCUDA_PATH", folder)
end

local function add(list, name, argv, env)
  table.insert(list, { name = name, argv = argv, env = env, cwd = scratch, is_group = true })
end

local function add_probes(python)
  local here = disk.root .. "/tests/gpu_check/"
  add(check.probes, "The system", { "sh", here .. "machine.sh", toolchains.nvcc or "nvcc" })
  add(check.probes, "Python", { python, "-B", here .. "versions.py" })
  add(check.probes, "kiln doctor", { disk.kiln, "doctor", "c", "cpp", "cuda", "triton" }, {
    KILN_PYTHON = python,
  })
end

--- Without PyTorch, a file of Python tests cannot be imported.
local function add_python_tests(name, path)
  local python = toolchains.python "torch"
  if not python then return add(check.tests, name, { "echo", "ok 1 - # SKIP needs PyTorch" }) end
  local argv = runner.pytest(python, path, scratch .. "/" .. #check.tests, "-m", "gpu")
  add(check.tests, name, argv)
end

--- A test needs a GPU if it has busted's tag or pytest's marker.
local function add_tests()
  for _, path in ipairs(runner.files()) do
    local name = runner.name_of(path)
    local text = runner.is_wanted(name, options.words) and disk.read(path) or ""
    if text:find "pytest%.mark%.gpu" then
      add_python_tests(name, path)
    elseif text:find "#gpu" then
      add(check.tests, name, runner.busted(name, disk.tree, "--tags=gpu", "--verbose"))
    end
  end
end

local function add_benchmarks()
  for _, path in ipairs(disk.list(disk.root .. "/tests/bench/cases")) do
    local case = path:match "([^/]*)%.lua$"
    local name = "bench/" .. case
    if runner.is_wanted(name, options.words) and disk.read(path):find "%f[%w_]gpu = true" then
      add(check.benchmarks, name, { disk.kiln, "run", disk.root .. "/tests/bench/run.lua", case })
    end
  end
end

local function save()
  check.seconds = process.now() - start
  disk.write(options.report, report.text(check))
end

--- Runs parts until a deadline. Most end early, so each may take up to twice its even share of the
--- time that is left, and the last ones may take it all.
local function run(parts, lanes, deadline)
  local function limit(index)
    local turns = math.ceil((#parts - index + 1) / lanes)
    return (deadline - process.now()) * 2 / (turns + 1)
  end
  runner.run(parts, lanes, limit, function(part)
    print(report.line(check, part))
    save()
  end)
end

io.stdout:setvbuf "line"
if not options.report:find "^/" then
  options.report = posix.unistd.getcwd() .. "/" .. options.report
end
isolate()
if options.mock then install_mock() end
add_probes(find_python())
add_tests()
add_benchmarks()
save()

local first = { unpack(check.probes) }
for _, test in ipairs(check.tests) do
  table.insert(first, test)
end
local tests_seconds = options.seconds * (check.benchmarks[1] and TESTS_SHARE or 1)
run(first, kiln.config.jobs, start + tests_seconds)
run(check.benchmarks, 1, start + options.seconds)

pcall(disk.remove, scratch)
local verdict, is_good = report.verdict(check)
print(("%s\nThe report is in %s"):format(verdict, options.report))
os.exit(is_good and 0 or 1)
