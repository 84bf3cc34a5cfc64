-- Futures, and the ways to wait for them. What makes them finish is in kiln.loop.
local errors = require "kiln.errors"
local loop = require "kiln.loop"
local plain = require "kiln.plain"
local progress = require "kiln.progress"

local M = {}

---@alias kiln.Subscriber { notify: fun(self: any, future: kiln.Future) }

---@class kiln.Future
---@field package state? "done"|"failed"
---@field package value any the result, or the error
---@field package subscribers? kiln.Subscriber[]
---@field starter? kiln.Future the task that started it
---@field on_cancel? fun(future: kiln.Future)
local Future = { is_future = true }
Future.__index = Future

---@return kiln.Future
function M.new()
  return setmetatable({}, Future)
end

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

--- Finishes a future, unless it has finished.
---@param future kiln.Future
---@param ok boolean
---@param value any
function M.settle(future, ok, value)
  if future.state then return end
  local subscribers = future.subscribers
  future.state, future.value = ok and "done" or "failed", value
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
  future.subscribers, subscribers[#subscribers + 1] = subscribers, subscriber
end

---@param future kiln.Future
---@return boolean
local function is_settled(future)
  return future.state ~= nil
end

--- How each task's coroutine waits. Any other code blocks, and turns the loop meanwhile.
---@type table<thread, { await: fun(self: any, future: kiln.Future, seconds?: number): boolean }>
M.waiters = setmetatable({}, { __mode = "kv" })

---@param future kiln.Future
---@param seconds? number
local function suspend(future, seconds)
  local waiter = M.waiters[coroutine.running() or false]
  if waiter and waiter:await(future, seconds) then return end
  loop.run_until(is_settled, future, seconds)
end

--- Whether it has finished, after doing whatever can be done without waiting.
---@return boolean
function Future:ready()
  if not self.state then loop.run_until(is_settled, self, 0) end
  return self.state ~= nil
end

--- The result, or nil and an error. If `seconds` pass first, the work goes on.
---@param seconds? number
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

--- The result. Raises the error if there is one.
---@param seconds? number
---@return any
function Future:wait(seconds)
  local value, failure = self:try(seconds)
  if self.state ~= "done" then error(failure, 0) end
  return value
end

--- Fails it as cancelled. Its job stops unless another request wants the same.
function Future:cancel()
  if self.state then return end
  M.settle(self, false, errors.new("cancelled", "cancelled"))
  if self.on_cancel then self:on_cancel() end
end

---@param value any
---@param results table
---@param key any
---@param failures { key: any, error: any }[]
---@param path table<table, true> the tables that lead here
local function gather(value, results, key, failures, path)
  if M.is_future(value) then
    results[key] = value:try()
    if value.state == "failed" then failures[#failures + 1] = { key = key, error = value.value } end
  elseif type(value) == "table" and not plain.is_object(value) and not path[value] then
    results[key], path[value] = {}, true
    for inner, item in pairs(value) do
      gather(item, results[key], inner, failures, path)
    end
    path[value] = nil
  else
    results[key] = value
  end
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

---@param futures table
---@return fun()? stop
local function show_progress(futures)
  return progress.start(function()
    local all, done = futures_in(futures, {}, {}), 0
    for _, future in ipairs(all) do
      done = done + (future.state and 1 or 0)
    end
    return done, #all
  end)
end

--- The same shape of table, with results in place of futures. If any fail, it raises the first
--- error once all have finished, with `results` and `errors` added.
---@param futures table
---@return any
function M.wait(futures)
  if type(futures) ~= "table" then errors.raise("usage", "kiln.wait takes a table of futures") end
  local root, failures = {}, {}
  local stop_bar = show_progress(futures)
  local ok, failure = pcall(gather, futures, root, 1, failures, {})
  if stop_bar then stop_bar() end
  if not ok then error(failure, 0) end
  if #failures == 0 then return root[1] end
  local first = failures[1].error
  first = errors.is_error(first) and plain.copy(first) or errors.new("usage", tostring(first))
  first.results, first.errors = root[1], {}
  for _, each in ipairs(failures) do
    first.errors[each.key] = each.error
  end
  error(first)
end

--- Iterates over a table of futures in the order that they finish, giving each key and future.
---@param futures table<any, kiln.Future>
---@return fun(): any, kiln.Future?
function M.completed(futures)
  if type(futures) ~= "table" or M.is_future(futures) then
    errors.raise("usage", "kiln.completed takes a table of futures")
  end
  local finished, total, given, news = {}, 0, 0, M.new()
  for key, future in pairs(futures) do
    if not M.is_future(future) then errors.raise("usage", "'%s' is not a future", key) end
    total = total + 1
    M.subscribe(future, {
      notify = function()
        finished[#finished + 1] = { key, future }
        M.settle(news, true, nil)
      end,
    })
  end
  return function()
    if given == total then return nil end
    if given == #finished then
      news = M.new()
      news:wait()
    end
    given = given + 1
    return finished[given][1], finished[given][2]
  end
end

return M
