local bench = require "bench.bench"
local json = require "dkjson"

---@param builder "kiln"|"inductor"
---@return fun(): number
local function builds(builder)
  local cache = bench.new_cache()
  return function()
    return json.decode(bench.python("builds.py", builder, cache):match "[^\n]*$").seconds
  end
end

local function run()
  local own, peer = builds "kiln", builds "inductor"
  local cold, peer_cold = own(), peer()
  local warm, peer_warm = bench.medians(3, own, peer)
  bench.time("kiln, cold", cold)
  bench.time("Inductor, cold", peer_cold)
  bench.time("kiln, warm", warm)
  bench.time("Inductor, warm", peer_warm)
  bench.figure("Inductor / kiln, cold", peer_cold / cold, ">= 1.2")
  bench.figure("Inductor / kiln, warm", peer_warm / warm, ">= 5")
end

return { title = "torch.compile's time in C++ builds, with and without kiln.torch", run = run }
