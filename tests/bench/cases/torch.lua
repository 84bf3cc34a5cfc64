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
  local own, peer
  local peer_cold, cold, cold_ratio = bench.paired(3, function()
    own, peer = builds "kiln", builds "inductor"
    return peer()
  end, function()
    return own()
  end)
  local peer_warm, warm, warm_ratio = bench.paired(5, peer, own)
  bench.time("kiln, cold", cold)
  bench.time("Inductor, cold", peer_cold)
  bench.time("kiln, warm", warm)
  bench.time("Inductor, warm", peer_warm)
  bench.figure("Inductor / kiln, cold", cold_ratio, ">= 1.2")
  bench.figure("Inductor / kiln, warm", warm_ratio, ">= 5")
end

return { title = "torch.compile's time in C++ builds, with and without kiln.torch", run = run }
