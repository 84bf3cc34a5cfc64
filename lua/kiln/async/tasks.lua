-- A task is a function that runs in a coroutine of its own, and is also the future of its result.
-- When a task waits for a future, its coroutine yields, so many tasks can wait side by side.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local futures = require "kiln.async.futures"
local lines = require "kiln.base.lines"
local loop = require "kiln.async.loop"
local scopes = require "kiln.base.scopes"

local M = {}

--- Counts how often any task has been resumed, so that code can tell whether others ran meanwhile.
M.resumed = 0

local DEPTH_MAX = 100

local coroutines = scopes.coroutines

---@class kiln.Task: kiln.Future
---@field thread? thread its coroutine, until it has finished or been cancelled
---@field depth integer how many tasks it was started within, itself included
---@field awaited? kiln.Future what it is waiting for
---@field batches? table<kiln.Batch, true> the sets of futures that it is waiting for as a whole
---@field cleanups? table<function, kiln.Scope> what is started, in which scope, if it is cancelled
local Task = futures.subclass()
Task.depth = 1

local task_of = futures.waiters --[[@as table<thread, kiln.Task>]]

--- Returns the task that is running, if any.
---@return kiln.Task?
function M.current()
  return task_of[coroutine.running() or false]
end

--- Every task's coroutine runs this, so that an error gets the traceback of the task's own stack.
---@param body function
---@return boolean ok
---@return any result
local function protect(body, ...)
  return xpcall(body, lines.traceback, ...)
end

local resume

--- Takes what `coroutine.resume` returned, and finishes the task if its body has ended.
---@param task kiln.Task
---@param thread thread
---@param was_resumed boolean
---@param ok any whether the body succeeded; or the error, if the coroutine itself failed
---@param result any
local function after_resume(task, thread, was_resumed, ok, result)
  if not was_resumed then return futures.settle(task, false, ok) end
  if coroutines.status(thread) ~= "dead" then
    -- A body that calls coroutine.yield by itself lets other work run.
    if not task.awaited then loop.later(resume, task) end
    return
  end
  task.thread = nil
  task.awaited = nil -- An interrupt may have ended the body just as it began to wait.
  task_of[thread] = nil
  scopes.forget(thread)
  futures.settle(task, ok, result)
  if not ok then errors.pass_interrupt(result) end
end

---@param task kiln.Task
function resume(task)
  M.resumed = M.resumed + 1
  local thread = task.thread
  if thread then after_resume(task, thread, scopes.resume(thread)) end
end

--- Suspends the task until a future finishes. This must be called from the task's own coroutine.
---@param future kiln.Future
---@param seconds? number a timeout
---@return boolean has_waited false where yielding is impossible, as in a sort's comparison
function Task:await(future, seconds)
  local link = future --[[@as kiln.Task?]]
  while link do
    if link == self then errors.raise("cycle", "tasks are waiting for each other in a cycle") end
    link = link.awaited --[[@as kiln.Task?]]
  end
  if not core.can_yield() then return false end
  local cancel_timer = seconds and loop.after(seconds, function()
    self:notify(future)
  end)
  self.awaited = future
  futures.subscribe(future, self)
  coroutine.yield()
  if cancel_timer then cancel_timer() end
  return true
end

--- Wakes the task, unless it has stopped waiting for this future.
---@param future kiln.Future
function Task:notify(future)
  if self.awaited ~= future then return end
  self.awaited = nil
  loop.soon(resume, self)
end

--- A cancelled task is never resumed. What it started and is waiting for is cancelled too.
function Task:on_cancel()
  local awaited = self.awaited
  self.thread = nil
  self.awaited = nil
  if awaited and awaited.starter == self then awaited:cancel() end
  futures.abandon_batches(self)
  for cleanup, scope in pairs(self.cleanups or {}) do
    M.start_in(scope, cleanup)
  end
end

--- A cancelled task does not unwind, so not even `pcall` lets it clean up. This calls `body`, and
--- then `cleanup` however that ends: if the running task is cancelled, in a task of its own.
---@param cleanup fun()
---@param body function
---@return any result the first result of `body(...)`
function M.with_cleanup(cleanup, body, ...)
  local task = M.current() or {} ---@type table
  task.cleanups = task.cleanups or {}
  task.cleanups[cleanup] = scopes.current()
  local ok, result = pcall(body, ...)
  task.cleanups[cleanup] = nil
  cleanup()
  if not ok then error(result, 0) end
  return result
end

---@param starter kiln.Task?
---@param scope kiln.Scope
---@param body function
---@return kiln.Future
local function start(starter, scope, body, ...)
  local thread = coroutines.create(protect)
  local task = setmetatable({ thread = thread, starter = starter }, Task) --[[@as kiln.Task]]
  if starter then task.depth = starter.depth + 1 end
  if task.depth > DEPTH_MAX then
    errors.raise("limit", "requests and tasks are nested more than %d deep", DEPTH_MAX)
  end
  task_of[thread] = task
  after_resume(task, thread, scopes.resume(thread, scope, body, ...))
  if not starter then loop.wake() end
  return task
end

--- Runs `body(...)` in a scope until it first waits.
---@param scope kiln.Scope
---@param body function
---@return kiln.Future future of the body's first result
function M.start_in(scope, body, ...)
  return start(M.current(), scope, body, ...)
end

--- Starts a task, which runs at once until it first waits.
---@param body function what the task does
---@param ... any the arguments for `body`
---@return kiln.Future future of the body's first result
function M.start(body, ...)
  if type(body) ~= "function" then errors.raise("usage", "kiln.task needs a function to run") end
  return M.start_in(scopes.current(), body, ...)
end

---@alias kiln.DoneCallback fun(result: any, failure: any)

---@param callback kiln.DoneCallback
---@param result any
---@param failure any
local function call_back(callback, result, failure)
  local ok, mistake = xpcall(callback, lines.traceback, result, failure)
  if ok then return end
  errors.pass_interrupt(mistake)
  events.warn("a future's callback failed: %s", mistake)
end

--- Calls a finished future's callback, from a task. A host replaces this, to call it from wherever
--- the host's own API may be used.
M.deliver = call_back

---@param future kiln.Future
local function finish(future)
  futures.settle(future, true, nil)
end

---@param future kiln.Future
---@param callback kiln.DoneCallback
local function deliver_when_done(future, callback)
  local has_returned = futures.new()
  loop.soon(finish, has_returned)
  has_returned:wait()
  M.deliver(callback, future:try())
end

--- Has a function called once when a future has finished, and never before this call returns. The
--- function belongs to no task, patch or memo of the caller's, since it may outlive them all.
---@param future kiln.Future
---@param callback kiln.DoneCallback gets what `future:try()` returns
local function on_done(future, callback)
  if type(callback) ~= "function" then
    errors.raise("usage", "future:on_done needs a function to call")
  end
  start(nil, scopes.detached(scopes.current()), deliver_when_done, future, callback)
end

futures.methods.on_done = on_done
Task.on_done = on_done

return M
