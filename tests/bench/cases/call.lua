local bench = require "bench.bench"

local function run()
  local cache, last = bench.new_cache(), nil
  local raw, plain, guarded = bench.medians(5, function()
    last = bench.run("call", cache)
    return last.raw
  end, function()
    return last.plain
  end, function()
    return last.guarded
  end)
  bench.time("a bare FFI pointer", raw)
  bench.time("kiln", plain)
  bench.time("kiln, a library that can throw", guarded)
  bench.figure("kiln / bare", plain / raw)
end

return { title = "one call in a hot loop", run = run }
