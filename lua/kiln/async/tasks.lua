-- Tasks: coroutines in which waiting for a future yields.
local errors = require "kiln.base.errors"
local futures = require "kiln.async.futures"
local lines = require "kiln.base.lines"
local loop = require "kiln.async.loop"
local scopes = require "kiln.base.scopes"

local M = {}

M.resumed = 0 -- how often any task has gone on after a wait

local DEPTH_MAX, SPARES_MAX = 100, 16
local ENDED = {} -- what a coroutine yields when a task's body has returned
local can_yield = rawget(coroutine, "isyieldable") -- LuaJIT has this from Lua 5.3.

---@class kiln.Task: kiln.Future
---@field thread? thread
---@field depth integer how many tasks it was started within
---@field scope kiln.Scope
---@field awaited? kiln.Future
---@field sequel? function what it goes on with, in place of the body that has returned
---@field subject? any for the sequel
---@field batches? table<kiln.Batch, true> what it is waiting for as a whole
local Task = futures.subclass()
Task.depth = 1

local running = futures.waiters --[[@as table<thread, kiln.Task>]]
local spares = {} ---@type thread[]

--- A coroutine serves one task after another, as growing a new stack costs more than a cache hit.
---@param body function
local function serve(body, ...)
  return serve(coroutine.yield(ENDED, xpcall(body, lines.traceback, ...)))
end

local resume

---@param task kiln.Task
---@param thread thread
---@param alive boolean
---@param signal any
---@param ok boolean
---@param result any
local function after_resume(task, thread, alive, signal, ok, result)
  if not alive then return futures.settle(task, false, signal) end
  if signal ~= ENDED then
    if not task.awaited then loop.later(resume, task) end -- It yielded by itself.
    return
  end
  running[thread], task.thread = nil, nil
  scopes.forget(thread)
  if #spares < SPARES_MAX then spares[#spares + 1] = thread end
  if not (ok and task.sequel) then futures.settle(task, ok, result) end
  if not ok then errors.pass_interrupt(result) end
end

---@param task kiln.Task
local function run(task, ...)
  local count = #spares
  local thread = spares[count] or coroutine.create(serve)
  spares[count] = nil
  running[thread], task.thread = task, thread
  after_resume(task, thread, scopes.resume(thread, task.scope, ...))
end

---@param task kiln.Task
function resume(task)
  local thread, sequel, subject = task.thread, task.sequel, task.subject
  task.sequel, task.subject = nil, nil
  M.resumed = M.resumed + 1
  if thread then return after_resume(task, thread, scopes.resume(thread)) end
  if sequel then run(task, sequel, subject) end
end

--- Called when a future that this task has waited for finishes.
---@param future kiln.Future
function Task:notify(future)
  if self.awaited ~= future then return end
  self.awaited = nil
  loop.soon(resume, self)
end

--- The task stops where it is, and so does what it started and is waiting for.
function Task:on_cancel()
  local awaited = self.awaited
  self.thread, self.awaited, self.sequel, self.subject = nil, nil, nil, nil
  if awaited and awaited.starter == self then awaited:cancel() end
  futures.abandon_batches(self)
end

--- Returns false where it cannot yield, as in a sort's comparison.
---@param future kiln.Future
---@param seconds? number
---@return boolean
function Task:await(future, seconds)
  local link = future --[[@as kiln.Task?]]
  while link do
    if link == self then errors.raise("cycle", "tasks are waiting for each other in a cycle") end
    link = link.awaited --[[@as kiln.Task?]]
  end
  if not can_yield() then return false end
  local call_off = seconds and loop.after(seconds, function()
    self:notify(future)
  end)
  self.awaited = future
  futures.subscribe(future, self)
  coroutine.yield()
  if call_off then call_off() end
  return true
end

--- A spare coroutine still holds what its last task was given, which keeps that from collection.
function M.drop_spares()
  spares = {}
end

--- The task that is running, if any.
---@return kiln.Task?
function M.current()
  return running[coroutine.running() or false]
end

--- For a task's body to return: once `future` has finished, the task goes on as `sequel(subject)`.
--- Until then it needs no coroutine.
---@param future kiln.Future
---@param sequel function
---@param subject any
function M.continue_after(future, sequel, subject)
  local task = M.current() --[[@as kiln.Task]]
  task.awaited, task.sequel, task.subject = future, sequel, subject
  futures.subscribe(future, task)
end

---@param scope kiln.Scope
---@param body function
---@return kiln.Future
function M.start_in(scope, body, ...)
  local starter = M.current()
  -- The nils make room for what a task comes to hold, which saves growing the table.
  local task = setmetatable({
    scope = scope,
    starter = starter,
    thread = nil,
    awaited = nil,
    sequel = nil,
    subject = nil,
    state = nil,
    value = nil,
  }, Task) --[[@as kiln.Task]]
  if starter then task.depth = starter.depth + 1 end
  if starter and task.depth > DEPTH_MAX then
    errors.raise("limit", "requests and tasks are nested more than %d deep", DEPTH_MAX)
  end
  run(task, body, ...)
  return task
end

--- Runs `body(...)` until it first waits, and returns a future of its result.
---@param body function
---@return kiln.Future
function M.start(body, ...)
  if type(body) ~= "function" then errors.raise("usage", "kiln.task needs a function to run") end
  return M.start_in(scopes.current(), body, ...)
end

return M
