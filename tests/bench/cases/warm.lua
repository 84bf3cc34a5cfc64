local bench = require "bench.bench"

local COUNT = 200

local function run()
  local cache, peer_cache = bench.new_cache(), bench.new_cache()
  local paths = bench.run("batch", cache, "tiny", COUNT).paths
  bench.inductor("tiny", COUNT, peer_cache)
  local kiln, floor = bench.medians(21, function()
    local result = bench.run("batch", cache, "tiny", COUNT)
    return assert(result.compiles == 0) and result.seconds
  end, function()
    return bench.floor(paths)
  end)
  local inductor = bench.medians(3, function()
    return bench.inductor("tiny", COUNT, peer_cache)
  end)
  bench.time("kiln", kiln)
  bench.time("dlopen + dlsym", floor)
  bench.time("Inductor", inductor)
  bench.figure("kiln / floor", kiln / floor, "<= 2.5")
  bench.figure("Inductor / kiln", inductor / kiln, ">= 10")
end

return { title = COUNT .. " cached kernels in a new process: submit, wait, load, call", run = run }
