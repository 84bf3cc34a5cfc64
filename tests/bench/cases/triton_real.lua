local bench = require "bench.bench"
local disk = require "support.disk"
local process = require "support.process"
local toolchains = require "support.toolchains"

local ROUNDS = 3
local SWEEPS = { "chunk_fwd_kernel_h", "fused_recurrent_hgrn_fwd_kernel" }

--- Runs one way of compiling in a new process, with both kinds of cache in the folder `cache`.
local function measure(way, work, cache)
  local python = toolchains.python "kernels"
  local argv = { python, "-B", "-W", "ignore", bench.here .. "/programs/triton_real.py", way, work }
  local env = {
    KILN_CACHE_DIR = cache .. "/kiln",
    KILN_IDLE = "0.1",
    TRITON_CACHE_DIR = cache .. "/triton",
    PYTHONPATH = ("@/build/python:@/tests/python"):gsub("@", disk.root),
  }
  local printed = process.run(argv, { env = env, seconds = 1200 })
  local seconds, compiles, hits = printed:match "(%S+) (%d+) (%d+)%s*$"
  return tonumber(seconds), tonumber(compiles), tonumber(hits)
end

--- Returns a measurement that starts from empty caches, and notes their folder in `caches`.
local function cold(way, work, caches)
  return function()
    caches[way] = bench.new_cache()
    local seconds, compiles = measure(way, work, caches[way])
    assert((compiles > 0) == (way == "kiln"))
    caches.count = way == "kiln" and compiles or caches.count
    return seconds
  end
end

local function cached(way, work, caches)
  return function()
    local seconds, compiles, hits = measure(way, work, caches[way])
    assert(compiles == 0 and hits == (way == "kiln" and caches.count or 0))
    return seconds
  end
end

local function compare_sweep(name)
  local work = "sweep:" .. name
  local caches = {}
  local ours, serial, threaded = bench.medians(
    ROUNDS,
    cold("kiln", work, caches),
    cold("triton", work, caches),
    cold("async", work, caches)
  )
  print(("  %s, %d configurations"):format(name, caches.count))
  bench.time("cold: kiln", ours)
  bench.time("cold: Triton", serial)
  bench.time("cold: AsyncCompileMode", threaded)
  bench.figure("cold: Triton / kiln", serial / ours, ">= 1.5")
  bench.figure("cold: AsyncCompileMode / kiln", threaded / ours, ">= 1")
  local hit, peer =
    bench.medians(ROUNDS, cached("kiln", work, caches), cached("triton", work, caches))
  bench.time("cached: kiln", hit)
  bench.time("cached: Triton", peer)
  bench.figure("cached: Triton / kiln", peer / hit, ">= 3")
end

local function compare_one_at_a_time()
  local caches = {}
  local ours, theirs =
    bench.medians(ROUNDS, cold("kiln", "each", caches), cold("triton", "each", caches))
  print(("  %d kernels, one at a time"):format(caches.count))
  bench.time("kiln", ours)
  bench.time("Triton", theirs)
  bench.figure("kiln / Triton", ours / theirs, "<= 1.15")
end

local function run()
  if not toolchains.python "kernels" then
    return print "  skipped: needs liger-kernel and fla-core (./dev setup all)"
  end
  for _, name in ipairs(SWEEPS) do
    compare_sweep(name)
  end
  compare_one_at_a_time()
end

return { title = "Kernels of liger-kernel and fla-core, under kiln.triton.install()", run = run }
