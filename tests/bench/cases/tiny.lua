local bench = require "bench.bench"

local COUNT = 100

local function compare(label, family, rounds, goal)
  local members
  local bare, grouped, apart = bench.medians(rounds, function()
    return bench.bare(family, COUNT)
  end, function()
    local report = bench.run("batch", bench.new_cache(), family, COUNT, "group")
    members = report.grouped
    return report.seconds
  end, function()
    return bench.run("batch", bench.new_cache(), family, COUNT).seconds
  end)
  bench.time(label .. ": g++ under xargs -P", bare)
  bench.time(label .. ": kiln, not grouped", apart)
  bench.time(("%s: kiln, %d grouped"):format(label, members), grouped)
  bench.figure(label .. ": g++ / kiln, not grouped", bare / apart, goal and ">= 1")
  bench.figure(label .. ": g++ / kiln, grouped", bare / grouped, goal)
end

local function run()
  compare("one line", "tiny", 3, ">= 3")
  compare("with loops", "loops", 1)
end

return { title = COUNT .. " cold small kernels", run = run }
