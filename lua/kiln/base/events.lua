-- Tells listeners what the engine does: each cache hit, miss, compile and so on. The counters, the
-- Chrome trace and users' own code all listen here, so the engine need not know of them. A warning
-- is an event too, and is given only once.
local errors = require "kiln.base.errors"

local M = {}

---@alias kiln.Event "hit"|"miss"|"compile"|"failure"|"load"|"memo"|"warning"|"verbose"

---@type table<string, function[]>
local listeners = {
  hit = {},
  miss = {},
  compile = {},
  failure = {},
  load = {},
  memo = {},
  warning = {},
  verbose = {},
}
local warned = {} ---@type table<string, true> by cause

--- Adds a listener for an event.
---@param event kiln.Event the event's name, such as "miss"
---@param listener fun(details: table) is called each time, with a table that describes the event
---@return fun() stop removes the listener
function M.on(event, listener)
  if not listeners[event] then errors.unknown("there is no event", event, listeners) end
  if type(listener) ~= "function" then errors.raise("usage", "kiln.on needs a function to call") end
  table.insert(listeners[event], listener)
  return function()
    -- The list is replaced and not edited, because `emit` may be going through it.
    local others = {}
    for _, each in ipairs(listeners[event]) do
      if each ~= listener then others[#others + 1] = each end
    end
    listeners[event] = others
  end
end

---@param event kiln.Event
---@return boolean
function M.has_listeners(event)
  return listeners[event][1] ~= nil
end

--- Calls an event's listeners. An error in a listener becomes a warning, and does not fail the
--- build that the event describes.
---@param event kiln.Event
---@param details table
function M.emit(event, details)
  local list = listeners[event]
  for i = 1, #list do
    local ok, failure = pcall(list[i], details)
    if not ok then
      errors.pass_interrupt(failure)
      if event ~= "warning" then M.warn("a %s listener failed: %s", event, failure) end
    end
  end
end

---@param text string
local function write_line(text)
  io.stderr:write(text, "\n")
end

--- Shows a warning to the user. A host that has a screen of its own replaces this.
M.show_warning = write_line

--- Gives a warning, unless one has been given for the same cause. The warning is shown to the user
--- if nothing listens for warnings.
---@param cause string identifies the problem, whose message may vary
---@param format string as for `string.format`
function M.warn_of(cause, format, ...)
  if warned[cause] then return end
  warned[cause] = true
  local message = format:format(...)
  if not M.has_listeners "warning" then M.show_warning("kiln: " .. message) end
  M.emit("warning", { message = message })
end

--- Gives a warning, unless the same message has been given before.
---@param format string as for `string.format`
---@param ... any the values to format
function M.warn(format, ...)
  local message = format:format(...)
  M.warn_of(message, "%s", message)
end

return M
