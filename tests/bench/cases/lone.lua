local bench = require "bench.bench"

local COUNT = 40

-- The totals include the runner's start, and the builds before the driver has been probed.
local function run()
  for _, tools in ipairs { { "c", "gcc" }, { "cpp", "g++" }, { "c", "clang" } } do
    local backend, compiler = unpack(tools)
    local times = bench.run("alone", bench.new_cache(), COUNT, backend, compiler)
    bench.time("kiln, with " .. compiler, times.kiln.total)
    bench.time("bare " .. compiler, times.bare.total)
    bench.figure("kiln / " .. compiler, times.kiln.total / times.bare.total, "<= 1.2")
  end
end

return { title = COUNT .. " cold small kernels with loops, one at a time", run = run }
