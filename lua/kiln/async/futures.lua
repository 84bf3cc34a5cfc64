-- A future stands for a result that may not be ready yet. This file has the ways to wait for one or
-- for many. Inside a task, waiting yields to other tasks; anywhere else, it runs the event loop.
local errors = require "kiln.base.errors"
local loop = require "kiln.async.loop"
local plain = require "kiln.base.plain"
local progress = require "kiln.async.progress"

local M = {}

---@alias kiln.Subscriber { notify: fun(self: any, future: kiln.Future) }

---@class kiln.Future
---@field package state? "done"|"failed"
---@field package value any the result, or the error
---@field package subscribers? kiln.Subscriber[]
---@field starter? kiln.Future the task that started it, whose cancellation cancels it too
---@field on_cancel? fun(future: kiln.Future) stops the work behind it
---@field on_done fun(self: kiln.Future, callback: kiln.DoneCallback) is added by kiln.async.tasks
local Future = { is_future = true }
Future.__index = Future
M.methods = Future

---@return kiln.Future
function M.new()
  return setmetatable({}, Future)
end

--- Returns a metatable for another kind of future, with all of a future's methods.
---@return table
function M.subclass()
  local class = plain.copy(Future)
  class.__index = class
  return class
end

---@param value any
---@return boolean
function M.is_future(value)
  local class = getmetatable(value)
  return type(class) == "table" and rawget(class, "is_future") == true
end

--- Finishes a future and notifies its subscribers, unless it has finished already.
---@param future kiln.Future
---@param ok boolean whether it succeeded
---@param value any the result, or the error
function M.settle(future, ok, value)
  if future.state then return end
  local subscribers = future.subscribers
  future.state = ok and "done" or "failed"
  future.value = value
  if future.starter then future.starter = nil end
  if not subscribers then return end
  future.subscribers = nil
  for i = 1, #subscribers do
    subscribers[i]:notify(future)
  end
end

--- Notifies a subscriber when a future finishes, or now if it has.
---@param future kiln.Future
---@param subscriber kiln.Subscriber
function M.subscribe(future, subscriber)
  if future.state then return subscriber:notify(future) end
  local subscribers = future.subscribers or {}
  subscribers[#subscribers + 1] = subscriber
  future.subscribers = subscribers
end

---@param future kiln.Future
---@return boolean
local function is_settled(future)
  return future.state ~= nil
end

--- Maps each task's coroutine to the task, which can suspend it. kiln.async.tasks fills this in.
---@type table<thread, { await: fun(self: any, future: kiln.Future, seconds?: number): boolean }>
M.waiters = setmetatable({}, { __mode = "kv" })

--- How the coroutines of a host that schedules its own, such as nginx, wait for a future.
---@class kiln.HostWaiter
---@field can_suspend fun(): boolean Says whether the running code may yield to the host.
---@field suspend fun(future: kiln.Future, seconds?: number)

M.host = nil ---@type kiln.HostWaiter?

---@param future kiln.Future
---@param seconds? number
local function suspend(future, seconds)
  local waiter = M.waiters[coroutine.running() or false]
  if waiter and waiter:await(future, seconds) then return end
  if M.host and M.host.can_suspend() then return M.host.suspend(future, seconds) end
  progress.during(loop.run_until, is_settled, future, seconds)
end

--- Does whatever can be done without waiting, and says whether the future has finished.
---@return boolean
function Future:ready()
  if not self.state then loop.run_until(is_settled, self, 0) end
  return self.state ~= nil
end

--- Waits, and returns the result, or nil and the error.
---@param seconds? number a timeout; the work goes on after it
---@return any
---@return kiln.Error?
function Future:try(seconds)
  if seconds ~= nil and (type(seconds) ~= "number" or seconds ~= seconds) then
    errors.raise("usage", "the time to wait must be a number of seconds, not '%s'", seconds)
  end
  if not self.state then suspend(self, seconds) end
  if self.state == "done" then return self.value end
  if self.state then return nil, self.value end
  return nil, errors.new("timeout", "not finished after waiting %g s", seconds)
end

--- Waits, and returns the result or raises the error.
---@param seconds? number a timeout; the work goes on after it
---@return any
function Future:wait(seconds)
  local value, failure = self:try(seconds)
  if self.state ~= "done" then error(failure, 0) end
  return value
end

--- Fails the future as cancelled. Its job stops, unless another request wants the same job.
function Future:cancel()
  if self.state then return end
  M.settle(self, false, errors.new("cancelled", "cancelled"))
  if self.on_cancel then self:on_cancel() end
end

--- Waits for every future in a value, at any depth of tables.
---@param value any
---@param failed kiln.Future[] collects the futures that fail
---@param path table<table, true> the tables that lead here, so that a cycle is not followed
---@return any results
---@return any errors in the same shape; nil if there are none
local function gather(value, failed, path)
  if M.is_future(value) then
    local result, failure = value:try()
    if value.state == "failed" then failed[#failed + 1] = value end
    return result, failure
  end
  if type(value) ~= "table" or plain.is_object(value) or path[value] then return value end
  local results = {}
  local failures
  path[value] = true
  for key, item in pairs(value) do
    local result, failure = gather(item, failed, path)
    results[key] = result
    if failure ~= nil then
      failures = failures or {}
      failures[key] = failure
    end
  end
  path[value] = nil
  return results, failures
end

--- Outside a task, the waits for all the futures share one progress bar.
---@param futures table
---@param failed kiln.Future[]
---@return any results
---@return any errors
local function gather_as_one_wait(futures, failed)
  if M.waiters[coroutine.running() or false] then return gather(futures, failed, {}) end
  return progress.during(gather, futures, failed, {})
end

---@param value any
---@param found kiln.Future[]
---@param seen table<table, true>
---@return kiln.Future[]
local function futures_in(value, found, seen)
  if M.is_future(value) then
    found[#found + 1] = value
  elseif type(value) == "table" and not plain.is_object(value) and not seen[value] then
    seen[value] = true
    for _, item in pairs(value) do
      futures_in(item, found, seen)
    end
  end
  return found
end

--- Returns a future's result if it has one by now. Unlike `try`, this never runs the loop.
---@param future kiln.Future
---@return any
function M.result(future)
  return future.state == "done" and future.value or nil
end

--- Tells whether one of the futures in a table has failed with a certain error.
---@param futures table
---@param failure any
---@return boolean
function M.has_failed_with(futures, failure)
  for _, future in ipairs(futures_in(futures, {}, {})) do
    if future.state == "failed" and future.value == failure then return true end
  end
  return false
end

--- Shows a future's work in the progress bar, until it finishes.
---@param future kiln.Future
---@param label string what the bar calls the work
function M.show_progress(future, label)
  local subscriber = progress.add(label)
  if subscriber then M.subscribe(future, subscriber) end
end

--- A batch is a table of futures that are waited for together. A task awaits one at a time, so it
--- records the batch in order that cancelling the task can cancel them all.
---@class kiln.Batch
---@field futures table
---@field task? kiln.Task

---@param futures table
---@return kiln.Batch
local function open_batch(futures)
  local task = M.waiters[coroutine.running() or false] --[[@as kiln.Task?]]
  local batch = { futures = futures, task = task }
  if task then
    task.batches = task.batches or {}
    task.batches[batch] = true
  end
  return batch
end

---@param batch kiln.Batch
local function close_batch(batch)
  if batch.task then batch.task.batches[batch] = nil end
end

--- Cancels the futures that a cancelled task had started and was waiting for in a batch.
---@param task kiln.Task
function M.abandon_batches(task)
  for batch in pairs(task.batches or {}) do
    close_batch(batch)
    for _, future in ipairs(futures_in(batch.futures, {}, {})) do
      if future.starter == task then future:cancel() end
    end
  end
end

--- Returns a new error for whatever a future failed with, so that fields can be added to it.
---@param failure any
---@return kiln.Error
local function as_error(failure)
  if errors.is_error(failure) then return plain.copy(failure) end
  local text = tostring(failure)
  if type(failure) == "table" and text:find "^table: " then
    text = type(failure.message) == "string" and failure.message
      or "a task raised a table, which is this error's cause"
  end
  local wrapped = errors.new("task", text)
  wrapped.cause = failure
  return wrapped
end

--- Waits for all the futures in a table. If any fail, it raises the first error once all have
--- finished, with the others' messages and the fields `results` and `errors` added.
---@param futures table futures at any depth, beside any other values
---@return any results a table of the same shape, with results in place of the futures
function M.wait(futures)
  if type(futures) ~= "table" then errors.raise("usage", "kiln.wait takes a table of futures") end
  local batch = open_batch(futures)
  local failed = {}
  local ok, results, failures = pcall(gather_as_one_wait, futures, failed)
  close_batch(batch)
  if not ok then error(results, 0) end
  if not failed[1] then return results end
  local all = {}
  for i, future in ipairs(failed) do
    all[i] = as_error(future.value)
  end
  local first = errors.join(all)
  first.results = results
  first.errors = failures
  error(first)
end

--- Iterates over a table of futures in the order that they finish, giving each key and future.
---@param futures table<any, kiln.Future> a list or a map, with no nesting
---@return fun(): any, kiln.Future?
function M.completed(futures)
  if type(futures) ~= "table" or M.is_future(futures) then
    errors.raise("usage", "kiln.completed takes a table of futures")
  end
  local finished = {} -- This gains a key and its future whenever one finishes.
  local total, given = 0, 0
  local next_finish = M.new()
  for key, future in pairs(futures) do
    if not M.is_future(future) then errors.raise("usage", "'%s' is not a future", key) end
    total = total + 1
    M.subscribe(future, {
      notify = function()
        finished[#finished + 1] = { key = key, future = future }
        M.settle(next_finish, true, nil)
      end,
    })
  end
  local batch = open_batch(futures)
  return function()
    if given == total then return close_batch(batch) end
    if given == #finished then
      next_finish = M.new()
      next_finish:wait()
    end
    given = given + 1
    return finished[given].key, finished[given].future
  end
end

return M
