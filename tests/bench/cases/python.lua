local bench = require "bench.bench"
local json = require "dkjson"
local process = require "support.process"
local stand_in = require "support.stand_in"
local toolchains = require "support.toolchains"

local LOADS = 200
local KINDS = {
  { "integers", "two integers" },
  { "arrays", "two NumPy arrays" },
  { "addresses", "the same; ctypes has addresses" },
  { "tensors", "two PyTorch tensors" },
}

--- Runs one of programs/, and returns what it prints.
local function run_program(python, name, env, ...)
  env.KILN_CACHE_DIR = env.KILN_CACHE_DIR or bench.new_cache()
  local argv = { python, "-B", ("%s/programs/%s.py"):format(bench.here, name), ... }
  return json.decode(process.run(argv, { env = env, seconds = 300 })) --[[@as any]]
end

local function compare_calls(python)
  local figures = run_program(python, "python_call", {})
  for _, kind in ipairs(KINDS) do
    local own, peer = unpack(figures[kind[1]])
    bench.time("kiln, " .. kind[2], own)
    bench.time("ctypes", peer)
    bench.figure("kiln / ctypes", own / peer, "<= 1")
  end
end

local function compare_dispatch()
  local figures = run_program(os.getenv "KILN_TEST_TOOLS" .. "/numba/bin/python", "python_jit", {})
  bench.time("a loaded function, two NumPy arrays", figures.loaded)
  bench.time("kiln.jit", figures.jit)
  bench.time("kiln.jit, tuned", figures.tuned)
  bench.time("Numba", figures.numba)
  bench.figure("kiln.jit / loaded", figures.jit / figures.loaded, "<= 5")
  bench.figure("tuned / loaded", figures.tuned / figures.loaded, "<= 5")
  bench.figure("kiln.jit / Numba", figures.jit / figures.numba)
end

local function compare_launches()
  local python = toolchains.python "triton"
  if not (python and stand_in.include_folder "cuda") then
    return print "  launches are skipped: they need Triton and CUDA's toolkit (./dev setup all)"
  end
  local folder = bench.folder
  local driver = stand_in.build("cuda", folder .. "/libcuda.so.1", "-O2", "-DGPU_QUIET")
  local figures = run_program(python, "python_launch", {
    KILN_CUDA_DRIVER = driver,
    LD_LIBRARY_PATH = folder,
    TRITON_LIBCUDA_PATH = folder,
    TRITON_CACHE_DIR = bench.new_cache(),
  }, folder)
  bench.time("over a driver that does nothing: Triton", figures.triton)
  bench.time("kiln.jit, the same kernel", figures.jit)
  bench.time("a loaded kernel's launch", figures.loaded)
  bench.figure("Triton / kiln.jit", figures.triton / figures.jit, ">= 5")
  bench.figure("Triton / a loaded kernel", figures.triton / figures.loaded, ">= 5")
end

local function compare_loads(python)
  local env = {}
  local paths = run_program(python, "python_load", env, LOADS, "paths")
  local function measure(...)
    local arguments = { ... }
    return function()
      return run_program(python, "python_load", env, LOADS, unpack(arguments))
    end
  end
  local own, peer, ratio = bench.paired(31, measure "kiln", measure("ctypes", unpack(paths)))
  local stat, _, stat_ratio = bench.paired(11, measure "stat", measure("ctypes", unpack(paths)))
  bench.time(LOADS .. " cached kernels, one at a time", own)
  bench.time("ctypes.CDLL", peer)
  bench.time("stat on their inputs, once for each request", stat)
  bench.figure("kiln / ctypes", ratio, "<= 3")
  bench.figure("its floor: (ctypes + stat) / ctypes", 1 + stat_ratio)
end

local function run()
  local python = os.getenv "KILN_BENCH_PYTHON"
  compare_calls(python)
  compare_dispatch()
  compare_launches()
  compare_loads(python)
end

return { title = "calls, launches and loads from Python", run = run }
