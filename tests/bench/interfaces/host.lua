-- host.lua INPUT: times one of operations.lua, and prints its seconds and the peak of memory.
local json = require "dkjson"
local now = require "bench.programs.clock"
local read = require "bench.programs.read"

local BATCHES, BATCH_SECONDS = 5, 0.01

--- Returns a function that makes the call many times. The loop is generated, because LuaJIT would
--- not compile `unpack` away. Its numbers change, or else LuaJIT would check them only once.
local function loop_of(action, arguments)
  local names, passed = { "action" }, {}
  for i, argument in ipairs(arguments) do
    names[i + 1] = "a" .. i
    passed[i] = type(argument) == "number" and "2 * i + 1" or "a" .. i
  end
  local code = "local %s = ... return function(count) for i = 1, count do action(%s) end end"
  local chunk = code:format(table.concat(names, ", "), table.concat(passed, ", "))
  return assert(loadstring(chunk))(action, unpack(arguments))
end

local function time(loop, count)
  local start = now()
  loop(count)
  return now() - start
end

local function quickest(loop)
  local count, best = 1, math.huge
  loop(1)
  while time(loop, count) < BATCH_SECONDS do
    count = count * 2
  end
  for _ = 1, BATCHES do
    best = math.min(best, time(loop, count) / count)
  end
  return best
end

local input = json.decode(read(arg[1]))
local text = input.text and require("kiln").files.read(input.text) -- io would keep a second copy.
local loop = loop_of(require("bench.interfaces.operations")[input.operation](input, text))
local seconds = input.once and time(loop, 1) or quickest(loop)
print(
  json.encode { seconds = seconds, peak = read("/proc/self/status"):match "VmHWM:%s*(%d+)" * 1024 }
)
