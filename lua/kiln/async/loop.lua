-- The event loop. It has no thread of its own, and runs only while someone waits for a future or
-- polls one, or when a host's loop steps it. Each iteration runs the queued actions, and then waits
-- for a timer or a source.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"

local M = {}

--- Something outside Lua that futures depend on, such as the connection to a runner.
---@class kiln.Source
---@field is_busy fun(self: kiln.Source): boolean Says whether any future depends on it now.
---@field descriptor fun(self: kiln.Source): integer Is readable when a busy source has news.
---@field poll fun(self: kiln.Source): boolean Handles any news, and says whether there was some.

-- A signal that comes just before a wait, or to another thread, does not end the wait.
local WAIT_MAX_SECONDS = 1

-- These two lists hold each action followed by its argument, which saves a closure for each.
local queue = {} ---@type any[] is run from `head` to `tail`
local deferred = {} ---@type any[] joins the queue after the next poll
local head, tail = 1, 0

local idle_actions = {} ---@type fun()[]
local timers = {} ---@type table<{ deadline: number, action: fun(), is_cosmetic: boolean? }, true>
local sources = {} ---@type kiln.Source[]

local wakers = {} ---@type fun()[]

--- Adds a function that has a host's loop call `step` soon.
---@param waker fun() is called, perhaps often, whenever there may be new work
function M.on_work(waker)
  table.insert(wakers, waker)
end

--- Tells the host's loop that there may be new work. This must follow any code that runs tasks,
--- since they may have set timers or made sources busy.
function M.wake()
  for i = 1, #wakers do
    wakers[i]()
  end
end

--- Queues the call `action(argument)`.
---@param action fun(argument: any)
---@param argument any
function M.soon(action, argument)
  queue[tail + 1] = action
  queue[tail + 2] = argument
  tail = tail + 2
  if wakers[1] then M.wake() end
end

--- Calls `action(argument)` after the next poll, so that an action that keeps repeating itself
--- starves nothing.
---@param action fun(argument: any)
---@param argument any
function M.later(action, argument)
  table.insert(deferred, action)
  table.insert(deferred, argument)
end

--- Calls `action` once the queue is empty, so that it can batch what the queued actions asked for.
---@param action fun()
function M.when_idle(action)
  table.insert(idle_actions, action)
end

--- Says whether an action that was given to `when_idle` has yet to be called.
---@param action fun()
---@return boolean
function M.is_queued_for_idle(action)
  for i = 1, #idle_actions do
    if idle_actions[i] == action then return true end
  end
  return false
end

--- Calls `action` after a delay.
---@param seconds number
---@param action fun()
---@param is_cosmetic? boolean whether it finishes no future, and so is no reason to go on waiting
---@return fun() cancel
function M.after(seconds, action, is_cosmetic)
  local timer = { deadline = core.now() + seconds, action = action, is_cosmetic = is_cosmetic }
  timers[timer] = true
  return function()
    timers[timer] = nil
  end
end

---@param source kiln.Source
function M.add_source(source)
  table.insert(sources, source)
end

--- An action leaves the queue before it runs, so it may run the loop itself, or raise an error.
--- An interrupt between any two of these statements leaves at worst an empty place in the queue.
local function run_queued()
  local wakes_host = wakers[1] and (head <= tail or idle_actions[1])
  while head <= tail or idle_actions[1] do
    if head > tail then
      table.remove(idle_actions, 1)()
    else
      local action, argument = queue[head], queue[head + 1]
      queue[head] = nil
      queue[head + 1] = nil
      head = head + 2
      if action then action(argument) end
    end
  end
  head = 1
  tail = 0
  if wakes_host then M.wake() end
end

local function queue_deferred()
  for i = 1, #deferred, 2 do
    M.soon(deferred[i], deferred[i + 1])
    deferred[i] = nil
    deferred[i + 1] = nil
  end
end

--- Queues the timers that are due.
---@return number seconds until the earliest deadline, which is not above 0 if a timer was due
local function queue_due_timers()
  local now = core.now()
  local soonest = math.huge
  for timer in pairs(timers) do
    soonest = math.min(soonest, timer.deadline - now)
    if timer.deadline <= now then
      timers[timer] = nil
      M.soon(timer.action, timer)
    end
  end
  return soonest
end

---@return integer[]
local function busy_descriptors()
  local descriptors = {}
  for _, source in ipairs(sources) do
    if source:is_busy() then table.insert(descriptors, source:descriptor()) end
  end
  return descriptors
end

---@return boolean had_news
local function poll_sources()
  local had_news = false
  for _, source in ipairs(sources) do
    if source:is_busy() and source:poll() then had_news = true end
  end
  if had_news then M.wake() end -- A source may have a new descriptor.
  return had_news
end

--- Handles the sources' news, and waits for some if there is none. Sources are polled before the
--- wait, since one may have buffered news that its descriptor no longer shows.
---@param seconds number the longest wait
local function await_news(seconds)
  if poll_sources() or seconds <= 0 then return end
  core.wait_readable(busy_descriptors(), math.min(seconds, WAIT_MAX_SECONDS))
  poll_sources()
end

--- Says whether nothing is left that could finish a future.
---@return boolean
function M.is_idle()
  for _, source in ipairs(sources) do
    if source:is_busy() then return false end
  end
  for timer in pairs(timers) do
    if not timer.is_cosmetic then return false end
  end
  return head > tail and not deferred[1] and not idle_actions[1]
end

--- Says whether the loop has nothing to do, now or later, unless it is given something.
---@return boolean
function M.is_empty()
  return not next(timers) and M.is_idle()
end

--- Raises an error if a wait for an unfinished future could never end.
function M.check_for_deadlock()
  if not M.is_idle() then return end
  errors.raise("cycle", "this wait cannot end: the tasks that it needs are waiting on each other")
end

--- Runs one iteration without waiting, for a host that does the waiting itself.
---@return number seconds until the next iteration is due
---@return integer ... the descriptors that make it due sooner when they are readable
function M.step()
  run_queued()
  queue_due_timers()
  poll_sources()
  queue_deferred()
  run_queued()
  local seconds = queue_due_timers()
  if deferred[1] or head <= tail then seconds = 0 end
  return seconds, unpack(busy_descriptors())
end

--- Runs the loop until `is_done(argument)` is true.
---@param is_done fun(argument: any): boolean
---@param argument any
---@param seconds? number a timeout; with none, a wait that can never end is an error
function M.run_until(is_done, argument, seconds)
  local deadline = seconds and core.now() + seconds or math.huge
  run_queued()
  while not is_done(argument) do
    if not seconds then M.check_for_deadlock() end
    local timeout = math.min(deadline - core.now(), queue_due_timers())
    await_news(deferred[1] and 0 or timeout)
    queue_deferred()
    run_queued()
    if core.now() >= deadline then break end
  end
end

return M
