local bench = require "bench.bench"

local LOADS = 200
local KINDS = {
  { "integers", "two integers" },
  { "arrays", "two NumPy arrays" },
  { "addresses", "the same; ctypes has addresses" },
  { "tensors", "two PyTorch tensors" },
}

local function compare_calls(python)
  local figures = bench.python(python, "python_call", {})
  for _, kind in ipairs(KINDS) do
    local own, peer = unpack(figures[kind[1]])
    bench.time("kiln, " .. kind[2], own)
    bench.time("ctypes", peer)
    bench.figure("kiln / ctypes", own / peer, "<= 1")
  end
end

local function compare_dispatch()
  local figures = bench.python(os.getenv "KILN_TEST_TOOLS" .. "/numba/bin/python", "python_jit", {})
  bench.time("a loaded function, two NumPy arrays", figures.loaded)
  bench.time("kiln.jit", figures.jit)
  bench.time("kiln.jit, tuned", figures.tuned)
  bench.time("Numba", figures.numba)
  bench.figure("kiln.jit / loaded", figures.jit / figures.loaded, "<= 5")
  bench.figure("tuned / loaded", figures.tuned / figures.loaded, "<= 5")
  bench.figure("kiln.jit / Numba", figures.jit / figures.numba)
end

local function compare_loads(python)
  local env = {}
  local paths = bench.python(python, "python_load", env, LOADS, "paths")
  local function measure(...)
    local arguments = { ... }
    return function()
      return bench.python(python, "python_load", env, LOADS, unpack(arguments))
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
  compare_loads(python)
end

return { title = "calls and loads from Python", run = run }
