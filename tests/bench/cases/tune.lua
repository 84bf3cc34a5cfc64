local bench = require "bench.bench"
local toolchains = require "support.toolchains"

local SIZE, ROUNDS, NEAR = 512, 3, 1.15
local PROGRAMS = bench.here .. "/programs/"

--- Every winner, and whatever any run of either tuner has seen to be near the best, is timed again.
local function new_judge(source, size)
  local finalists, winners, times = {}, {}, nil
  local function note(label, report)
    for name, seconds in pairs(report.times) do
      finalists[name] = finalists[name] or seconds <= NEAR * report.times[report.winner] or nil
    end
    winners[label] = winners[label] or {}
    table.insert(winners[label], report.winner)
    return report.seconds
  end
  local function quality(label)
    local names = require("kiln.base.plain").sorted_keys(finalists)
    times = times or bench.run("tune_judge", bench.new_cache(), source, size, unpack(names))
    local best, ratios = math.huge, {}
    for _, seconds in pairs(times) do
      best = math.min(best, seconds)
    end
    for i, name in ipairs(winners[label]) do
      ratios[i] = times[name] / best
    end
    return bench.median(ratios)
  end
  return note, quality
end

local function compare(size)
  local source, cache = PROGRAMS .. "tiled.c", nil
  local note, quality = new_judge(source, size)
  local function ours(strategy)
    return function()
      cache = bench.new_cache()
      return note(strategy, bench.run("tune", cache, source, size, strategy))
    end
  end
  local function theirs(strategy)
    local python = toolchains.python "kernel-tuner"
    return function()
      return note(strategy, bench.python(python, "tune_peer", {}, source, size, strategy))
    end
  end
  local descent, genetic = bench.medians(1, ours "descent", theirs "genetic_algorithm")
  local exhaustive, brute = bench.medians(ROUNDS, ours "exhaustive", theirs "brute_force")
  local again = bench.run("tune", cache, source, size, "exhaustive")
  bench.time("kiln, exhaustive", exhaustive)
  bench.time("Kernel Tuner, brute force", brute)
  bench.figure("Kernel Tuner / kiln", brute / exhaustive, ">= 5")
  bench.figure("kiln's winner / the best", quality "exhaustive", "<= 1.05")
  bench.time("kiln, descent", descent)
  bench.time("Kernel Tuner, genetic", genetic)
  bench.figure("Kernel Tuner / kiln", genetic / descent, ">= 3")
  bench.figure("kiln's winner / the best", quality "descent", "<= 1.05")
  bench.figure("Kernel Tuner's winner / the best", quality "genetic_algorithm")
  bench.time("kiln, a repeat", again.seconds)
  bench.figure("its compiles and trials", again.compiles + again.trials, "<= 0")
end

local function run()
  compare(SIZE)
end

return { title = "64 variants of a matrix multiply, against Kernel Tuner", run = run }
