local bench = require "bench.bench"
local gpu = require "support.gpu"
local stand_in = require "support.stand_in"
local toolchains = require "support.toolchains"

local LAUNCHES = 1e5

local function compare_with_triton(python, driver, env)
  env.TRITON_CACHE_DIR = bench.new_cache()
  local figures = bench.python(python, "python_launch", env, bench.folder, driver)
  bench.time("Triton", figures.triton)
  bench.time("kiln.jit, the same kernel", figures.jit)
  bench.time("a loaded kernel's launch", figures.loaded)
  local goal = driver == "mock" and ">= 5" or nil -- A real driver's own time is on both sides.
  bench.figure("Triton / kiln.jit", figures.triton / figures.jit, goal)
  bench.figure("Triton / a loaded kernel", figures.triton / figures.loaded, goal)
end

--- The second run of each side finds the cache that its first has filled. NVRTC's own is off.
local function compare_with_cupy(python)
  for _, side in ipairs { "CuPy", "kiln" } do
    local env = { CUPY_CACHE_DIR = bench.new_cache(), CUDA_CACHE_DISABLE = 1 }
    local cold = bench.python(python, "cupy_launch", env, side, 1)
    local cached = bench.python(python, "cupy_launch", env, side, LAUNCHES)
    bench.time(side .. ", a cold CUDA kernel", cold.load)
    bench.time(side .. ", a cached one", cached.load)
    bench.time(side .. ", a launch on CuPy's array", cached.launch)
  end
end

local function on_gpu()
  local python = toolchains.python "pypi-torch" or toolchains.python "triton"
  compare_with_triton(python, "gpu", {})
  local with_cupy = toolchains.python "cupy"
  if not with_cupy then return print "  CuPy is skipped: ./dev gpu-check uses the machine's own" end
  compare_with_cupy(with_cupy)
end

local function on_stand_in()
  print "  there is no GPU: these are the launchers' own costs, over a driver that does nothing"
  local folder = bench.folder
  local driver = stand_in.build("cuda", folder .. "/libcuda.so.1", "-O2", "-DGPU_QUIET")
  local env = { KILN_CUDA_DRIVER = driver, LD_LIBRARY_PATH = folder, TRITON_LIBCUDA_PATH = folder }
  compare_with_triton(toolchains.python "triton", "mock", env)
end

local function run()
  if not (toolchains.python "triton" and stand_in.include_folder "cuda") then
    return print "  skipped: needs Triton and CUDA's toolkit (./dev setup all)"
  end
  if gpu.is_mock then return print "  skipped: needs PyTorch with a GPU" end
  return (bench.has_gpu() and on_gpu or on_stand_in)()
end

return { title = "launches from Python, against Triton and CuPy", run = run, gpu = true }
