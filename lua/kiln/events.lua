-- Events, and the counters that follow from them.
local errors = require "kiln.errors"

local M = {}

---@type table<string, function[]>
local listeners = { hit = {}, compile = {}, failure = {}, warning = {} }
local counters = { hits = 0, compiles = 0, failures = 0 }
local warned = {}

--- Calls `listener` with a table that describes each such event. Returns a function that stops it.
---@param event "hit"|"compile"|"failure"|"warning"
---@param listener fun(details: table)
---@return fun()
function M.on(event, listener)
  local list = listeners[event]
  if not list then
    errors.raise("usage", "there is no event '%s'; %s", event, errors.suggest(event, listeners))
  end
  if type(listener) ~= "function" then errors.raise("usage", "kiln.on needs a function to call") end
  list[#list + 1] = listener
  return function()
    local others = {}
    for _, each in ipairs(listeners[event]) do
      if each ~= listener then others[#others + 1] = each end
    end
    listeners[event] = others
  end
end

--- Says something once. It goes to standard error unless someone listens for warnings.
---@param format string
function M.warn(format, ...)
  local message = format:format(...)
  if warned[message] then return end
  warned[message] = true
  if #listeners.warning == 0 then io.stderr:write("kiln: ", message, "\n") end
  M.emit("warning", { message = message })
end

--- A listener's mistake must not fail the build that it was told of.
---@param event string
---@param details table
function M.emit(event, details)
  for _, listener in ipairs(listeners[event]) do
    local ok, failure = pcall(listener, details)
    if not ok then errors.pass_interrupt(failure) end
    if not ok and event ~= "warning" then M.warn("a %s listener failed: %s", event, failure) end
  end
end

---@param event "hit"|"compile"|"failure"
---@param details table
function M.count(event, details)
  counters[event .. "s"] = counters[event .. "s"] + 1
  M.emit(event, details)
end

--- What this process has asked for so far.
---@return { hits: integer, compiles: integer, failures: integer }
function M.stats()
  return { hits = counters.hits, compiles = counters.compiles, failures = counters.failures }
end

return M
