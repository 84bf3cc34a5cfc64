local bench = require "bench.bench"

local function run()
  local cache = bench.new_cache()
  local figures = bench.fields(5, function()
    return bench.run("call", cache)
  end)
  bench.time("a bare FFI pointer", figures.raw)
  bench.time("kiln", figures.plain)
  bench.time("kiln, a library that can throw", figures.guarded)
  bench.figure("kiln / bare", figures.plain / figures.raw, "<= 1.2")
end

return { title = "one call in a hot loop", run = run }
