local bench = require "bench.bench"
local json = require "dkjson"

local MODELS = { "distilgpt2", "resnet18" }
local ROUNDS = 3

local function compare_warm(kernels, cache, peer_cache)
  local function with_kiln()
    local report = bench.run("real", cache, kernels, "group")
    return assert(report.compiles == 0) and report.seconds
  end
  -- As in `warm`, kiln's turn is several runs.
  local peer_warm, warm, ratio = bench.paired(1, function()
    return bench.inductor("real", kernels, peer_cache)
  end, function()
    return bench.medians(3, with_kiln)
  end)
  bench.time("kiln, warm", warm)
  bench.time("Inductor, warm", peer_warm)
  bench.figure("Inductor / kiln, warm", ratio, ">= 10")
end

local function compare_speeds(kernels, grouped, alone)
  local lists = { json.encode(grouped.paths), json.encode(alone.paths) }
  local speeds = bench.run("real_speed", bench.new_cache(), kernels, unpack(lists))
  bench.figure("run time, grouped / alone", speeds.ratio, "<= 1.02")
  bench.figure("the same, for the worst kernel", speeds.worst)
end

local function compare(model)
  local kernels = bench.recording(model)
  local cache, peer_cache, grouped
  local peer_cold, cold, ratio = bench.paired(ROUNDS, function()
    peer_cache = bench.new_cache()
    return bench.inductor("real", kernels, peer_cache)
  end, function()
    cache = bench.new_cache()
    grouped = bench.run("real", cache, kernels, "group")
    return grouped.seconds
  end)
  local alone = bench.run("real", bench.new_cache(), kernels)
  print("  " .. model)
  bench.figure("kernels", grouped.kernels)
  bench.figure("built in groups", grouped.grouped)
  bench.figure("called, and equal to PyTorch's bit for bit", grouped.checked, ">= 4")
  bench.time("Inductor, cold", peer_cold)
  bench.time("kiln, cold", cold)
  bench.time("kiln, cold and not grouped", alone.seconds)
  bench.figure("Inductor / kiln, cold", ratio, ">= 2.5")
  compare_speeds(kernels, grouped, alone)
  compare_warm(kernels, cache, peer_cache)
end

local function run()
  for _, model in ipairs(MODELS) do
    compare(model)
  end
end

return { title = "torch.compile's kernels for two pretrained models", run = run }
