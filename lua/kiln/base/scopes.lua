-- A scope holds state that applies to a piece of code and to every task that it starts, such as the
-- settings that kiln.config.patch has changed. Tasks take turns, so a global variable would leak
-- from one to another; each coroutine has its own scope instead. A scope is never changed in place.
local core = require "kiln.base.core"
local lines = require "kiln.base.lines"
local plain = require "kiln.base.plain"

local M = {}

--- A request that a memo's function has made.
---@class kiln.Made
---@field future kiln.Future
---@field backend kiln.Backend
---@field request kiln.Request
---@field given? table a copy of what the caller wrote, before it was checked and planned
---@field patch? table the settings that were patched

--- A copy of a host's environment.
---@class kiln.Variables
---@field text string all variables, each ended by a NUL
---@field by_name table<string, string>

---@class kiln.Scope
---@field patch? table<string, any> settings that are patched
---@field used? kiln.Made[] where a memo collects the requests made
---@field stages? kiln.Artifact[] with a bundle, collects what the running plan has built
---@field only_if_cached? boolean whether the request that is being planned has that option
---@field on_read? fun(path: string) in a recording, is told of each file that a plan reads
---@field on_absence? fun(path: string) is told of each file that a plan does not find
---@field variables? kiln.Variables in a host, its environment when it asked for this work
---@field gpus? table<any, kiln.GpuNote> by driver, the device that this work is for

local MAIN = {} -- This stands for the main coroutine, which Lua 5.1 cannot name.
local scopes = setmetatable({ [MAIN] = {} }, { __mode = "k" }) ---@type table<any, kiln.Scope>

-- This is the coroutine of the task that is running. Coroutines that a user makes share its scope.
local innermost = MAIN ---@type any

--- The functions that tasks are made of. A host with coroutines of its own kind replaces them.
---@class kiln.Coroutines
---@field create fun(body: function): thread
---@field resume fun(thread: thread, ...): boolean, ...
---@field status fun(thread: thread): string
---@field running fun(): any Returns what stands for the running coroutine, or nil for the main one.
local coroutines = {
  create = coroutine.create,
  resume = coroutine.resume,
  status = coroutine.status,
  running = coroutine.running,
}
M.coroutines = coroutines

---@return kiln.Scope
function M.current()
  return scopes[coroutines.running() or MAIN] or scopes[innermost]
end

--- Returns the scope of the running task. It lacks what a user's own coroutine has changed, but
--- unlike `current` it is compiled, so a launch can afford it.
---@return kiln.Scope
function M.of_task()
  return scopes[innermost]
end
jit.on(M.of_task)

--- Changes one field of the running task's scope, until the task or a `with` around this call ends.
--- Outside a task it does nothing.
---@param field string a field of kiln.Scope
---@param value any
function M.set(field, value)
  if innermost == MAIN then return end
  scopes[innermost] = plain.copy(scopes[innermost])
  scopes[innermost][field] = value
end

--- Returns a new scope with only what a scope knows of its caller's environment and devices.
---@param scope kiln.Scope
---@return kiln.Scope
function M.detached(scope)
  return { variables = scope.variables, gpus = scope.gpus }
end

--- Returns the environment that the running code must use: in a host its scope's, and otherwise
--- the process's.
---@param scope? kiln.Scope the current scope, if the caller has it at hand
---@return string variables each ended by a NUL
function M.environment(scope)
  local variables = (scope or M.current()).variables
  return variables and variables.text or core.environment()
end

--- Changes one field of the scope that new work starts in. Tasks that have started keep theirs.
---@param field string a field of kiln.Scope
---@param value any
function M.set_outermost(field, value)
  scopes[MAIN] = plain.copy(scopes[MAIN])
  scopes[MAIN][field] = value
end

---@param outer any
---@return any ...
local function leave(outer, ...)
  innermost = outer
  return ...
end

--- Resumes a task's coroutine, in `scope` if one is given.
---@param thread thread
---@param scope kiln.Scope?
---@return any ...
function M.resume(thread, scope, ...)
  local outer = innermost
  innermost = thread
  if scope then scopes[thread] = scope end
  return leave(outer, coroutines.resume(thread, ...))
end

--- Lets go of the scope of a coroutine that has ended.
---@param thread thread
function M.forget(thread)
  scopes[thread] = nil
end

---@param thread any
---@param outer kiln.Scope?
---@param ok boolean
---@return any ...
local function restore(thread, outer, ok, ...)
  scopes[thread] = outer
  if not ok then error(..., 0) end
  return ...
end

--- Calls `body(...)` in a copy of the current scope that has one field changed. An error must be
--- caught to restore the scope, so it is given its traceback before the stack is unwound.
---@param field string a field of kiln.Scope
---@param value any
---@param body function
---@return any ...
function M.with(field, value, body, ...)
  local thread = coroutines.running() or MAIN
  local outer = scopes[thread]
  local scope = plain.copy(M.current())
  scope[field] = value
  scopes[thread] = scope
  return restore(thread, outer, xpcall(body, lines.traceback, ...))
end

return M
