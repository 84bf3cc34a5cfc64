-- Times no-op tasks beside bare coroutines, and memo hits on keys that this process has not seen.
local kiln = require "kiln"
local now = require "bench.programs.clock"

local TASKS, MEMOS = 10000, 1000

local function nothing() end

local function timed(action)
  collectgarbage()
  local start = now()
  action()
  return now() - start
end

local function tile()
  return { rows = 8, columns = 32 }, { n = { multiple_of = 16 } }
end

local result = {}
result.memo = timed(function()
  for i = 1, MEMOS do
    assert(kiln.memo({ "tile", i }, { n = 64 }, tile).rows == 8)
  end
end) / MEMOS
result.coroutines = timed(function()
  for _ = 1, TASKS do
    coroutine.resume(coroutine.create(nothing))
  end
end)
result.tasks = timed(function()
  local futures = {}
  for i = 1, TASKS do
    futures[i] = kiln.task(nothing)
  end
  kiln.wait(futures)
end)
print(require("dkjson").encode(result))
