local bench = require "bench.bench"

local function run()
  local cache = bench.new_cache()
  local figures = bench.fields(5, function()
    return bench.run("again", cache)
  end)
  bench.time("kiln.load", figures.asking)
  bench.time(("stat on its %d inputs"):format(figures.inputs), figures.bare)
  bench.time("stat on those that exist", figures.present)
  -- kiln skips most absent paths, as their folders vouch for them, so the floor does too.
  bench.figure("kiln / stat on those that exist", figures.asking / figures.present, "<= 1.3")
end

return { title = "asking again for a loaded kernel that has <vector> and <cmath>", run = run }
