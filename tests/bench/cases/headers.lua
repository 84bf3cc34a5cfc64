local bench = require "bench.bench"

local COUNT = 40

local function run()
  local kiln, bare = bench.medians(3, function()
    return bench.run("batch", bench.new_cache(), "heavy", COUNT).seconds
  end, function()
    return bench.bare("heavy", COUNT)
  end)
  bench.time("kiln", kiln)
  bench.time("g++ under xargs -P", bare)
  bench.figure("g++ / kiln", bare / kiln, ">= 2.5")
end

return { title = COUNT .. " cold kernels that share heavy standard headers", run = run }
