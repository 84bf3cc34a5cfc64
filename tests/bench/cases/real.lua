local bench = require "bench.bench"

local function run()
  local kernels, cache, peer_cache, last = bench.folder .. "/kernels", nil, nil, nil
  bench.python("record.py", kernels)
  local cold, peer_cold = bench.medians(3, function()
    cache = bench.new_cache()
    return bench.run("real", cache, kernels).seconds
  end, function()
    peer_cache = bench.new_cache()
    return bench.inductor("real", kernels, peer_cache)
  end)
  local function with_kiln()
    last = bench.run("real", cache, kernels)
    return assert(last.compiles == 0) and last.seconds
  end
  -- As in `warm`, kiln's turn is several runs.
  local peer_warm, warm, warm_ratio = bench.paired(7, function()
    return bench.inductor("real", kernels, peer_cache)
  end, function()
    return bench.medians(5, with_kiln)
  end)
  bench.figure("kernels", last.kernels)
  bench.figure("called, and equal to PyTorch's bit for bit", last.checked, ">= 4")
  bench.time("kiln, cold", cold)
  bench.time("Inductor, cold", peer_cold)
  bench.time("kiln, warm", warm)
  bench.time("Inductor, warm", peer_warm)
  bench.figure("Inductor / kiln, cold", peer_cold / cold, ">= 1")
  bench.figure("Inductor / kiln, warm", warm_ratio, ">= 10")
end

return {
  title = "torch.compile's kernels for a transformer layer and a convolutional net",
  run = run,
}
