-- Dynamic scopes: what a piece of code, and every task that it starts, runs under.
local core = require "kiln.base.core"
local lines = require "kiln.base.lines"
local plain = require "kiln.base.plain"

local M = {}

---@class kiln.Made
---@field future kiln.Future
---@field backend kiln.Backend
---@field request kiln.Request
---@field given? table a copy of what the caller wrote, before it was checked and planned
---@field patch? table

--- A copy of a host's environment.
---@class kiln.Variables
---@field text string all variables, each ended by a NUL
---@field by_name table<string, string>

---@class kiln.Scope
---@field patch? table<string, any> settings that are patched
---@field used? kiln.Made[] where a memo collects the requests made
---@field stages? kiln.Artifact[] with a bundle, what the plan that is running has built
---@field on_read? fun(path: string) in a recording, told of each file that a plan reads
---@field on_absence? fun(path: string) and of each that it seeks and does not find
---@field variables? kiln.Variables in a host, its environment when it asked for this work

local MAIN = {}
local scopes = setmetatable({ [MAIN] = {} }, { __mode = "k" }) ---@type table<any, kiln.Scope>
local innermost = MAIN ---@type any the task whose own coroutines have no scope but its

---@return kiln.Scope
function M.current()
  return scopes[coroutine.running() or MAIN] or scopes[innermost]
end

--- Returns the environment that the running code must use: in a host its scope's, and otherwise
--- the process's.
---@param scope? kiln.Scope the current scope, if the caller has it at hand
---@return string variables each ended by a NUL
function M.environment(scope)
  local variables = (scope or M.current()).variables
  return variables and variables.text or core.environment()
end

--- Replaces the scope that new work starts in. Tasks that have started keep theirs.
---@param scope kiln.Scope
function M.set_outermost(scope)
  scopes[MAIN] = scope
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
  innermost, scopes[thread] = thread, scope or scopes[thread]
  return leave(outer, coroutine.resume(thread, ...))
end

--- Lets go of the scope of a coroutine that has no more to do in it.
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

--- Calls `body(...)` in the current scope with one field changed. An error has to be caught to
--- change it back, so a string is given its traceback first.
---@param field string
---@param value any
---@param body function
---@return any ...
function M.with(field, value, body, ...)
  local thread, current = coroutine.running() or MAIN, M.current()
  local outer, scope = scopes[thread], plain.copy(current)
  scopes[thread], scope[field] = scope, value
  return restore(thread, outer, xpcall(body, lines.traceback, ...))
end

return M
