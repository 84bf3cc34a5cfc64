local bench = require "bench.bench"

local FEW, MANY = 3000, 30000
local MEASURES = { "a refused miss", "kiln.explain", "artifact:explain", "kiln explain KEY" }

--- A cache of kernels of one backend, and a measure of what explaining costs in it.
local function fill(count)
  local cache = bench.new_cache()
  bench.run("explain", cache, count)
  return function()
    return bench.run("explain", cache)
  end
end

local function run()
  local few, many = bench.fields(5, fill(FEW)), bench.fields(5, fill(MANY))
  for _, name in ipairs(MEASURES) do
    bench.time(("%s among %d"):format(name, FEW), few[name])
    bench.time(("%s among %d"):format(name, MANY), many[name])
    bench.figure("many / few, " .. name, many[name] / few[name], "<= 1.5")
  end
end

return { title = ("explanations among %d kernels against %d"):format(MANY, FEW), run = run }
