local bench = require "bench.bench"

local FEW, MANY = 200, 2000
local MEASURES = { "a checked miss", "a checked hit", "a declared miss", "a declared hit" }

local function measure(count)
  return function()
    return bench.run("unwatched", bench.new_cache(), count)
  end
end

local function run()
  local few, many = bench.fields(3, measure(FEW)), bench.fields(3, measure(MANY))
  for _, name in ipairs(MEASURES) do
    bench.time(("%s, %d"):format(name, FEW), few[name])
    bench.time(("%s, %d"):format(name, MANY), many[name])
    bench.figure("many / few, " .. name, many[name] / few[name], "<= 13")
  end
  bench.figure("many / few, size of the index", many.bytes / few.bytes, "<= 13")
  bench.figure(
    "a checked hit / a watched miss, " .. FEW,
    few["a checked hit"] / few["a watched miss"]
  )
end

return { title = ("unwatched entries with %d headers against %d"):format(MANY, FEW), run = run }
