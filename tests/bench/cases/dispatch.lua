local bench = require "bench.bench"

local function run()
  local cache = bench.new_cache()
  local figures = bench.fields(7, function()
    return bench.run("dispatch", cache)
  end)
  bench.time("a raw FFI call", figures.raw)
  bench.time("kiln.jit", figures.jit)
  bench.figure("kiln.jit / raw", figures.jit / figures.raw, "<= 10")
  bench.time("kiln.jit, with one size", figures.steady)
  bench.time("the same, tuned on that size", figures.tuned)
  bench.figure("tuned / kiln.jit", figures.tuned / figures.steady, "<= 2")
  bench.figure("bytes allocated for each call", figures.bytes, "<= 0.01")
end

return { title = "calling a known variant with five arguments", run = run }
