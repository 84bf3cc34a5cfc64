local bench = require "bench.bench"

local function run()
  local nothing = bench.run("alone", bench.new_cache(), 500)
  bench.time("a plan whose one step is true", nothing.kiln.median)
  bench.time("running true", nothing.bare.median)
  local own = nothing.kiln.median - nothing.bare.median
  bench.figure("the engine's own cost, in ms", own * 1e3, "<= 2")

  local tcc = bench.run("alone", bench.new_cache(), 200, "c", "tcc")
  bench.time("a small kernel, with tcc", tcc.kiln.median)
  bench.time("bare tcc", tcc.bare.median)
end

return { title = "the cheapest cache misses", run = run }
