local bench = require "bench.bench"

local FEW, MANY = 200, 2000

--- Seconds a kernel, cold and then warm with dlopen aside; and the most memory used.
local function measure(count)
  local cache = bench.new_cache()
  local cold = bench.run("batch", cache, "tiny", count)
  local warm, floor = bench.medians(11, function()
    return bench.run("batch", cache, "tiny", count).seconds
  end, function()
    return bench.floor(cold.paths)
  end)
  return cold.seconds / count, (warm - floor) / count, cold.memory
end

local function run()
  local few_cold, few_warm = measure(FEW)
  local many_cold, many_warm, memory = measure(MANY)
  bench.time("a cold kernel among " .. FEW, few_cold)
  bench.time("a cold kernel among " .. MANY, many_cold)
  bench.time("a cached kernel among " .. FEW .. ", dlopen aside", few_warm)
  bench.time("a cached kernel among " .. MANY .. ", dlopen aside", many_warm)
  bench.figure("many / few, cold", many_cold / few_cold, "<= 1.5")
  bench.figure("many / few, cached", many_warm / few_warm, "<= 1.5")
  bench.figure("MB resident, host and runner, kernels aside", memory / 2 ^ 20, "<= 30")
end

return { title = MANY .. " kernels against " .. FEW, run = run }
