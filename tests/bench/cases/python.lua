local bench = require "bench.bench"
local json = require "dkjson"
local process = require "support.process"

local KINDS = {
  { "integers", "two integers" },
  { "arrays", "two NumPy arrays" },
  { "addresses", "the same; ctypes has addresses" },
  { "tensors", "two PyTorch tensors" },
}

local function run()
  local argv = { os.getenv "KILN_BENCH_PYTHON", "-B", bench.here .. "/programs/python_call.py" }
  local options = { env = { KILN_CACHE_DIR = bench.new_cache() }, seconds = 300 }
  local figures = json.decode(process.run(argv, options)) --[[@as table]]
  for _, kind in ipairs(KINDS) do
    local own, peer = unpack(figures[kind[1]])
    bench.time("kiln, " .. kind[2], own)
    bench.time("ctypes", peer)
    bench.figure("kiln / ctypes", own / peer, "<= 1")
  end
  bench.time("a kiln.jit kernel, through the engine", figures.jit)
end

return { title = "one call from Python", run = run }
