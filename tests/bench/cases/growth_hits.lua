local bench = require "bench.bench"

--- The cost of ten times as many, against the usual count.
local function growth(work, count)
  local function measure(size)
    local cache = bench.new_cache()
    return function()
      return bench.run("growth_hits", cache, work, size).seconds
    end
  end
  local many, few, ratio = bench.paired(7, measure(10 * count), measure(count))
  bench.time(("%s, %d"):format(work, count), few)
  bench.time(("%s, %d"):format(work, 10 * count), many)
  return ratio
end

local function run()
  -- The dynamic loader compares each new library with all that are loaded.
  local libraries, floor = growth("libraries", 100), growth("dlopen", 100)
  bench.figure("many / few, libraries", libraries)
  bench.figure("the same, against dlopen's own", libraries / floor, "<= 1.3")
  bench.figure("many / few, outputs", growth("outputs", 500), "<= 13")
end

return { title = "loading libraries and reading outputs, at ten times the size", run = run }
