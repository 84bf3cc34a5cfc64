-- Events, and warnings.
local errors = require "kiln.base.errors"

local M = {}

---@alias kiln.Event "hit"|"miss"|"compile"|"failure"|"load"|"memo"|"warning"

---@type table<string, function[]>
local listeners =
  { hit = {}, miss = {}, compile = {}, failure = {}, load = {}, memo = {}, warning = {} }
local warned = {}

--- Calls `listener` with a table that describes each such event. Returns a function that stops it.
---@param event kiln.Event
---@param listener fun(details: table)
---@return fun()
function M.on(event, listener)
  if not listeners[event] then errors.unknown("there is no event", event, listeners) end
  if type(listener) ~= "function" then errors.raise("usage", "kiln.on needs a function to call") end
  table.insert(listeners[event], listener)
  return function()
    local others = {}
    for _, each in ipairs(listeners[event]) do
      if each ~= listener then others[#others + 1] = each end
    end
    listeners[event] = others
  end
end

--- A listener's mistake must not fail the build that it was told of.
---@param event kiln.Event
---@param details table
function M.emit(event, details)
  local list = listeners[event]
  for i = 1, #list do
    local ok, failure = pcall(list[i], details)
    if not ok then errors.pass_interrupt(failure) end
    if not ok and event ~= "warning" then M.warn("a %s listener failed: %s", event, failure) end
  end
end

--- Gives a warning, unless one has been given for the same cause. It goes to standard error unless
--- someone listens for warnings.
---@param cause string
---@param format string
function M.warn_of(cause, format, ...)
  if warned[cause] then return end
  warned[cause] = true
  local message = format:format(...)
  if #listeners.warning == 0 then io.stderr:write("kiln: ", message, "\n") end
  M.emit("warning", { message = message })
end

--- Gives a warning, unless the very same has been given.
---@param format string
function M.warn(format, ...)
  local message = format:format(...)
  M.warn_of(message, "%s", message)
end

return M
