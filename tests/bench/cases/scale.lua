local bench = require "bench.bench"

local FEW, MANY = 200, 2000

--- Seconds a cold kernel, the most memory used, and a measure of a cached one with dlopen aside.
local function fill(count)
  local cache = bench.new_cache()
  local cold = bench.run("batch", cache, "tiny", count, "weigh")
  return cold.seconds / count,
    cold.memory,
    function()
      return (bench.run("batch", cache, "tiny", count).seconds - bench.floor(cold.paths)) / count
    end
end

local function run()
  local few_cold, _, few = fill(FEW)
  local many_cold, memory, many = fill(MANY)
  local many_warm, few_warm, ratio = bench.paired(41, many, few)
  bench.time("a cold kernel among " .. FEW, few_cold)
  bench.time("a cold kernel among " .. MANY, many_cold)
  bench.time("a cached kernel among " .. FEW .. ", dlopen aside", few_warm)
  bench.time("a cached kernel among " .. MANY .. ", dlopen aside", many_warm)
  bench.figure("many / few, cold", many_cold / few_cold, "<= 1.5")
  bench.figure("many / few, cached", ratio, "<= 1.5")
  bench.figure("MB resident, host and runner, kernels aside", memory / 2 ^ 20, "<= 30")
end

return { title = MANY .. " kernels against " .. FEW, run = run }
