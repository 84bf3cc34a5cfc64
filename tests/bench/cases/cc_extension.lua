-- PyTorch's load_inline, for an extension that the cache has not seen, once another has led kiln-cc
-- to precompile torch/extension.h.
local bench = require "bench.bench"
local cc = require "support.cc"
local disk = require "support.disk"
local process = require "support.process"

local METHODS = { "cos", "exp", "tanh" }

--- Returns the seconds that an extension takes, and the digest of its object.
local function build(method, env)
  local folder = bench.folder .. "/" .. method
  disk.remove(folder)
  disk.make_folder(folder)
  local script = bench.here .. "/inductor/extension.py"
  local argv = { os.getenv "KILN_BENCH_PYTHON", "-B", script, "add_" .. method, method, folder }
  local seconds, digest = process.run(argv, { env = env, seconds = 600 }):match "(%S+) (%x+)$"
  return tonumber(seconds), digest
end

local function run()
  local link = bench.folder .. "/c++"
  process.run { "ln", "-s", cc.program, link }
  local bare = { CXX = "c++", TORCH_NO_COMPILER_WRAPPER = "1" }
  local cached = { CXX = link, TORCH_NO_COMPILER_WRAPPER = "1", KILN_CACHE_DIR = bench.new_cache() }
  bench.time("the first, kiln-cc", (build("sin", cached)))
  local start = process.now()
  cc.await_headers(bench.folder)
  bench.time("the header, in the background", process.now() - start)
  local round = 0
  local second = bench.fields(#METHODS, function()
    round = round + 1
    local theirs, their_object = build(METHODS[round], bare)
    local ours, our_object = build(METHODS[round], cached)
    assert(our_object == their_object, "the objects differ")
    return { bare = theirs, own = ours, ratio = theirs / ours }
  end)
  bench.time("another, bare", second.bare)
  bench.time("another, kiln-cc", second.own)
  bench.figure("bare / kiln-cc", second.ratio, ">= 3")
end

return { title = "a second load_inline extension, with and without kiln-cc", run = run }
