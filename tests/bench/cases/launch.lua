local bench = require "bench.bench"
local json = require "dkjson"
local kiln = require "kiln"
local process = require "support.process"
local stand_in = require "support.stand_in"

local ON_GPU, ON_STAND_IN = 1e5, 1e7 -- launches

--- The medians of a launch from C and through kiln, and of a load likewise.
local function measure(launches, env)
  local cache, last = bench.new_cache(), {}
  local function field(name)
    return function()
      return last[name]
    end
  end
  return bench.medians(5, function()
    last = json.decode(bench.start("launch", cache, { launches }, env):output(1200))
    return last.raw
  end, field "kiln", field "raw_load", field "load")
end

local function cupy()
  local python = kiln.which "python3"
  if not python or process.start({ python, "-c", "import cupy" }):wait().status ~= 0 then
    return print "  python3 cannot import CuPy"
  end
  local argv = { python, "-B", bench.here .. "/programs/cupy_launch.py", ON_GPU }
  local options = { env = { CUPY_CACHE_DIR = bench.new_cache() }, seconds = 1200 }
  process.run(argv, options) -- This fills its cache.
  local figures = json.decode(process.run(argv, options))
  bench.time("CuPy, a launch", figures.launch)
  bench.time("CuPy, a cached load", figures.load)
end

local function on_gpu()
  local raw, launch, raw_load, load = measure(ON_GPU)
  bench.time("cuLaunchKernel from C", raw)
  bench.time("kiln, a launch", launch)
  bench.figure("kiln / C", launch / raw, "<= 1.1")
  bench.time("cuModuleLoadData from C", raw_load)
  bench.time("kiln, a cached load", load)
  bench.figure("kiln / C", load / raw_load, "<= 1.5")
  cupy()
end

local function on_stand_in()
  print "  there is no GPU: these are kiln's own costs, over a driver that does nothing"
  local driver = stand_in.build("cuda", bench.folder .. "/driver.so", "-O2", "-DGPU_QUIET")
  local raw, launch, raw_load, load = measure(ON_STAND_IN, { KILN_CUDA_DRIVER = driver })
  bench.time("a launch", launch - raw)
  bench.time("a cached load", load - raw_load)
end

local function run()
  if not stand_in.include_folder "cuda" then return print "  there is no CUDA toolkit" end
  local found, devices = pcall(kiln.device.list, "cuda")
  return (found and devices[1] and on_gpu or on_stand_in)()
end

return { title = "launching and loading a CUDA kernel", run = run }
