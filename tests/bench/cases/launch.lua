local bench = require "bench.bench"
local json = require "dkjson"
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

local function on_gpu()
  local raw, launch, raw_load, load = measure(ON_GPU)
  bench.time("cuLaunchKernel from C", raw)
  bench.time("kiln, a launch", launch)
  bench.figure("kiln / C", launch / raw, "<= 1.1")
  bench.time("cuModuleLoadData from C", raw_load)
  bench.time("kiln, a cached load", load)
  bench.figure("kiln / C", load / raw_load, "<= 1.5")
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
  return (bench.has_gpu() and on_gpu or on_stand_in)()
end

return { title = "launching and loading a CUDA kernel", run = run, gpu = true }
