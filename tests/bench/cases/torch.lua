local bench = require "bench.bench"
local json = require "dkjson"

---@param builder "kiln"|"inductor"
---@return fun(): number, number
local function builds(builder)
  local cache = bench.new_cache()
  return function()
    local report = json.decode(bench.python("builds.py", builder, cache):match "[^\n]*$")
    return report.seconds, report.whole
  end
end

local function compare(own, peer)
  local theirs, their_whole = peer()
  local ours, our_whole = own()
  return { own = ours, peer = theirs, ratio = theirs / ours, whole = their_whole / our_whole }
end

local function run()
  local own, peer
  local cold = bench.fields(3, function()
    own, peer = builds "kiln", builds "inductor"
    return compare(own, peer)
  end)
  local warm = bench.fields(5, function()
    return compare(own, peer)
  end)
  bench.time("kiln, cold", cold.own)
  bench.time("Inductor, cold", cold.peer)
  bench.time("kiln, warm", warm.own)
  bench.time("Inductor, warm", warm.peer)
  bench.figure("Inductor / kiln, cold", cold.ratio, ">= 1.2")
  bench.figure("the same, for all of torch.compile", cold.whole)
  bench.figure("Inductor / kiln, warm", warm.ratio, ">= 5")
  bench.figure("the same, for all of torch.compile", warm.whole)
end

return { title = "torch.compile's time in C++ builds, with and without kiln.torch", run = run }
