local bench = require "bench.bench"

local FEW, MANY = 1000, 100000

local function filled(count)
  local cache = bench.new_cache()
  assert(bench.run("texts", cache, 1, count, 1).compiles == count)
  return function()
    local result = bench.run("texts", cache, 1, count, count / FEW)
    return assert(result.compiles == 0) and result.seconds / FEW
  end
end

local function run()
  local many, few, ratio = bench.paired(41, filled(MANY), filled(FEW))
  bench.time("a hit among " .. FEW, few)
  bench.time("a hit among " .. MANY, many)
  bench.figure("many / few", ratio, "<= 1.5")
end

return { title = ("%d hits in a new process, by the size of the cache"):format(FEW), run = run }
