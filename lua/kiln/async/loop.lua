-- The event loop. It turns only while someone waits or polls.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"

local M = {}

--- Something outside Lua that work waits on.
---@class kiln.Source
---@field is_busy fun(self: kiln.Source): boolean
---@field descriptor fun(self: kiln.Source): integer readable when there is news, while it is busy
---@field poll fun(self: kiln.Source, seconds: number) handles what has come, waiting if nothing has

local SHARED_SLICE = 0.002 -- how long one source may block while another is busy too

local queue, head, tail = {}, 1, 0
local when_idle, timers, put_off = {}, {}, {}
local sources = {} ---@type kiln.Source[]

--- Calls `action(subject)` in the loop's next turn.
---@param action fun(subject: any)
---@param subject any
function M.soon(action, subject)
  queue[tail + 1], queue[tail + 2], tail = action, subject, tail + 2
end

--- Calls `action(subject)` after the next poll, so that what repeats itself starves nothing.
---@param action fun(subject: any)
---@param subject any
function M.later(action, subject)
  put_off[#put_off + 1] = action
  put_off[#put_off + 1] = subject
end

local function queue_put_off()
  for i = 1, #put_off, 2 do
    M.soon(put_off[i], put_off[i + 1])
    put_off[i], put_off[i + 1] = nil, nil
  end
end

--- Calls `action` once all that can run has, so that what it starts is batched.
---@param action fun()
function M.when_idle(action)
  when_idle[#when_idle + 1] = action
end

--- Calls `action` after a time. Returns a function that calls it off.
---@param seconds number
---@param action fun()
---@param is_cosmetic? boolean it will finish no future, so it is no reason to go on waiting
---@return fun()
function M.after(seconds, action, is_cosmetic)
  local timer = { deadline = core.now() + seconds, action = action, is_cosmetic = is_cosmetic }
  timers[timer] = true
  return function()
    timers[timer] = nil
  end
end

---@param source kiln.Source
function M.add_source(source)
  sources[#sources + 1] = source
end

local function run_queued()
  while head <= tail or when_idle[1] do
    if head > tail then
      table.remove(when_idle, 1)()
    else
      local action, subject = queue[head], queue[head + 1]
      queue[head], queue[head + 1], head = nil, nil, head + 2
      action(subject)
    end
  end
  head, tail = 1, 0
end

--- Queues the timers that are due, and returns the time until the next.
---@return number
local function check_timers()
  local now, soonest = core.now(), math.huge
  for timer in pairs(timers) do
    soonest = math.min(soonest, timer.deadline - now)
    if timer.deadline <= now then
      timers[timer] = nil
      M.soon(timer.action, timer)
    end
  end
  return soonest
end

---@param seconds number
local function poll(seconds)
  local busy = {}
  for _, source in ipairs(sources) do
    if source:is_busy() then busy[#busy + 1] = source end
  end
  for _, source in ipairs(busy) do
    source:poll(#busy > 1 and math.min(seconds, SHARED_SLICE) or seconds)
  end
  if #busy > 0 then return end
  if seconds > 0 then core.sleep(math.min(seconds, 60)) end
end

---@return boolean
local function is_stuck()
  for _, source in ipairs(sources) do
    if source:is_busy() then return false end
  end
  for timer in pairs(timers) do
    if not timer.is_cosmetic then return false end
  end
  return not put_off[1]
end

--- For a host that does the waiting: does what is due. Gives the seconds until more is, and the
--- descriptors that would bring it sooner.
---@return number
---@return integer ...
function M.step()
  run_queued()
  check_timers()
  poll(0)
  queue_put_off()
  run_queued()
  local descriptors, patience = {}, check_timers()
  for _, source in ipairs(sources) do
    descriptors[#descriptors + 1] = source:is_busy() and source:descriptor() or nil
  end
  return (put_off[1] or head <= tail) and 0 or patience, unpack(descriptors)
end

--- Turns the loop until `is_done(subject)`, or for at most `seconds`.
---@param is_done fun(subject: any): boolean
---@param subject any
---@param seconds? number
function M.run_until(is_done, subject, seconds)
  local deadline = seconds and core.now() + seconds or math.huge
  run_queued()
  while not is_done(subject) do
    if not seconds and is_stuck() then
      errors.raise(
        "cycle",
        "this wait cannot end: the tasks that it needs are waiting on each other"
      )
    end
    local patience = math.min(deadline - core.now(), check_timers())
    poll(put_off[1] and 0 or math.max(0, patience))
    queue_put_off()
    run_queued()
    if core.now() >= deadline then return end
  end
end

return M
