local bench = require "bench.bench"
local kernels = require "bench.kernels"

local COUNT = 40

--- The bare compiler takes long, so each family gets one run of it, between kiln's two.
local function compare(family, grouped_goal, apart_goal)
  local apart = bench.run("batch", bench.new_cache(), family, COUNT)
  local bare = bench.bare(family, COUNT)
  local grouped = bench.run("batch", bench.new_cache(), family, COUNT, "group")
  bench.time(family .. ": g++ under xargs -P", bare)
  bench.time(family .. ": kiln, not grouped", apart.seconds)
  bench.time(("%s: kiln, %d grouped"):format(family, grouped.grouped), grouped.seconds)
  bench.figure(family .. ": g++ / kiln, not grouped", bare / apart.seconds, apart_goal)
  bench.figure(family .. ": g++ / kiln, grouped", bare / grouped.seconds, grouped_goal)
end

local function run()
  for _, family in ipairs(kernels.HEADER_SETS) do
    compare(family, ">= 6", ">= 2")
  end
  compare "mixed"
end

return { title = COUNT .. " cold kernels that share standard headers, for several sets", run = run }
