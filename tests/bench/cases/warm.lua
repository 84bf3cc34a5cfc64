local bench = require "bench.bench"

local COUNT = 200

local function run()
  local cache, peer_cache = bench.new_cache(), bench.new_cache()
  local paths = bench.run("batch", cache, "tiny", COUNT).paths
  local function with_kiln()
    local result = bench.run("batch", cache, "tiny", COUNT)
    return assert(result.compiles == 0) and result.seconds
  end
  local function with_dlopen()
    return bench.floor(paths)
  end
  bench.inductor("tiny", COUNT, peer_cache)
  local kiln, floor, ratio = bench.paired(101, with_kiln, with_dlopen)
  -- Whatever follows Inductor finds the CPU's caches cold, so kiln's turn is several runs.
  local inductor, _, speed_up = bench.paired(5, function()
    return bench.inductor("tiny", COUNT, peer_cache)
  end, function()
    return bench.medians(9, with_kiln)
  end)
  bench.time("kiln", kiln)
  bench.time("dlopen + dlsym", floor)
  bench.time("Inductor", inductor)
  bench.figure("kiln / floor", ratio, "<= 2")
  bench.figure("Inductor / kiln", speed_up, ">= 10")
end

return { title = COUNT .. " cached kernels in a new process: submit, wait, load, call", run = run }
