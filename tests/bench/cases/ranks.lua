local bench = require "bench.bench"
local json = require "dkjson"
local process = require "support.process"

local COUNT, RANKS = 100, 8

local function together(ranks)
  local cache, started, compiles, start = bench.new_cache(), {}, 0, process.now()
  for rank = 1, ranks do
    started[rank] = bench.start("batch", cache, { "tiny", COUNT })
  end
  for _, rank in ipairs(started) do
    compiles = compiles + json.decode(rank:output()).compiles
  end
  assert(compiles == COUNT, compiles .. " compiles")
  return process.now() - start
end

local function run()
  local all, one, ratio = bench.paired(11, function()
    return together(RANKS)
  end, function()
    return together(1)
  end)
  bench.time("one process", one)
  bench.time(RANKS .. " processes", all)
  bench.figure(RANKS .. " / one", ratio, "<= 1.25")
end

return {
  title = ("%d processes that want the same %d cold kernels"):format(RANKS, COUNT),
  run = run,
}
