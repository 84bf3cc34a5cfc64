-- Tasks: coroutines in which waiting for a future yields.
local errors = require "kiln.errors"
local futures = require "kiln.futures"
local loop = require "kiln.loop"

local M = {}

local DEPTH_MAX = 100
local can_yield = rawget(coroutine, "isyieldable") -- LuaJIT has this from Lua 5.3.

---@class kiln.Task: kiln.Future
---@field thread? thread
---@field depth integer how many tasks it was started within
---@field awaited? kiln.Future
---@field await function

local running = futures.waiters --[[@as table<thread, kiln.Task>]]
local origins = setmetatable({}, { __mode = "kv" }) ---@type table<kiln.Future, kiln.Task>

---@param task kiln.Task
---@param ok boolean
---@param result any
local function after_resume(task, ok, result)
  local thread = task.thread
  if not thread or coroutine.status(thread) ~= "dead" then
    if thread and not task.awaited then loop.soon(M.resume, task) end -- It yielded by itself.
    return
  end
  if not ok and type(result) == "string" then result = debug.traceback(thread, result) end
  running[thread], task.thread = nil, nil
  futures.settle(task, ok, result)
end

---@param task kiln.Task
function M.resume(task)
  if task.thread then after_resume(task, coroutine.resume(task.thread)) end
end

--- The task stops where it is, and so does what it started and is waiting for.
---@param task kiln.Task
local function abandon(task)
  local awaited = task.awaited
  task.thread, task.awaited = nil, nil
  if awaited and origins[awaited] == task then awaited:cancel() end
end

---@param task kiln.Task
---@param future kiln.Future
local function refuse_cycle(task, future)
  local link = future --[[@as kiln.Task?]]
  while link do
    if link == task then
      errors.raise("cycle", "a task is waiting for itself, or for one that is")
    end
    link = link.awaited --[[@as kiln.Task?]]
  end
end

--- Returns false where it cannot yield, as in a sort's comparison.
---@param task kiln.Task
---@param future kiln.Future
---@param seconds? number
---@return boolean
local function await(task, future, seconds)
  refuse_cycle(task, future)
  if not can_yield() then return false end
  local function wake()
    if task.awaited ~= future then return end
    task.awaited = nil
    loop.soon(M.resume, task)
  end
  local call_off = seconds and loop.after(seconds, wake)
  task.awaited = future
  futures.when_settled(future, wake)
  coroutine.yield()
  if call_off then call_off() end
  return true
end

--- The task that is running, if any.
---@return kiln.Task?
function M.current()
  return running[coroutine.running() or false]
end

--- Makes a future end with the running task, if that is cancelled while waiting for it.
---@generic T: kiln.Future
---@param future T
---@return T
function M.adopt(future)
  origins[future] = M.current()
  return future
end

--- Runs `body(...)` until it first waits, and returns a future of its result.
---@param body function
---@return kiln.Future
function M.start(body, ...)
  if type(body) ~= "function" then errors.raise("usage", "kiln.task needs a function to run") end
  local parent, thread = M.current(), coroutine.create(body)
  local task = futures.new() --[[@as kiln.Task]]
  task.thread, task.await, task.on_cancel = thread, await, abandon
  task.depth = parent and parent.depth + 1 or 1
  if task.depth > DEPTH_MAX then
    errors.raise("limit", "requests and tasks are nested more than %d deep", DEPTH_MAX)
  end
  running[thread], origins[task] = task, parent
  after_resume(task, coroutine.resume(thread, ...))
  return task
end

return M
