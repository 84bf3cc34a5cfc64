local bench = require "bench.bench"

local COUNT = 200

local function run()
  local cache, peer_cache, pair = bench.new_cache(), bench.new_cache(), {}
  local paths = bench.run("batch", cache, "tiny", COUNT).paths
  local function with_kiln()
    local result = bench.run("batch", cache, "tiny", COUNT)
    return assert(result.compiles == 0) and result.seconds
  end
  local function with_dlopen()
    return bench.floor(paths)
  end
  bench.inductor("tiny", COUNT, peer_cache)
  -- The short runs alternate, as whichever follows Inductor finds the CPU's caches cold.
  local inductor, kiln, floor = bench.medians(5, function()
    return bench.inductor("tiny", COUNT, peer_cache)
  end, function()
    pair = { bench.medians(9, with_kiln, with_dlopen) }
    return pair[1]
  end, function()
    return pair[2]
  end)
  bench.time("kiln", kiln)
  bench.time("dlopen + dlsym", floor)
  bench.time("Inductor", inductor)
  bench.figure("kiln / floor", kiln / floor, "<= 2")
  bench.figure("Inductor / kiln", inductor / kiln, ">= 10")
end

return { title = COUNT .. " cached kernels in a new process: submit, wait, load, call", run = run }
