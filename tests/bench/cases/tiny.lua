local bench = require "bench.bench"

local COUNT = 100

local function run()
  local kiln, bare, ratio = bench.paired(11, function()
    return bench.run("batch", bench.new_cache(), "tiny", COUNT).seconds
  end, function()
    return bench.bare("tiny", COUNT)
  end)
  bench.time("kiln", kiln)
  bench.time("g++ under xargs -P", bare)
  bench.figure("kiln / g++", ratio, "<= 1")
end

return { title = COUNT .. " cold one-line kernels", run = run }
