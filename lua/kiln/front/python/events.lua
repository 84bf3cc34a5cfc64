-- Keeps events and the progress bar where Python can fetch them. Lua cannot call a listener itself:
-- the call would need the GIL while it held the engine's lock, and a fork holds the GIL while it
-- waits for that lock. So Python reads `has_events` and `bar` through their addresses, with no
-- lock, during every wait and after every call.
local events = require "kiln.base.events"
local ffi = require "ffi"
local progress = require "kiln.async.progress"
local values = require "kiln.front.embed.values"

local M = {}

local BAR_BYTES = 128

M.has_events = ffi.new "bool[1]"
--- The text of the progress bar, which is empty when there is none.
M.bar = ffi.new("char[?]", BAR_BYTES)

local queued = {} ---@type { listener: integer, details: table }[]
local removers = {} ---@type table<integer, fun()>

--- A failure's error is given as its texts, from which Python makes an exception.
---@param details table
---@return table
local function describe_failure(details)
  return {
    key = details.key,
    backend = details.backend,
    name = details.name,
    seconds = details.seconds,
    error = { values.failure_texts(details.error) },
  }
end

--- Queues each event of a kind for one of Python's listeners.
---@param listener integer the number that Python has given the listener
---@param event kiln.Event
function M.listen(listener, event)
  removers[listener] = events.on(event, function(details)
    if event == "failure" then details = describe_failure(details) end
    table.insert(queued, { listener = listener, details = details })
    M.has_events[0] = true
  end)
end

---@param listener integer
function M.unlisten(listener)
  removers[listener]()
  removers[listener] = nil
end

--- Returns the queued events, oldest first, and empties the queue.
---@return table[]
function M.take()
  local taken = queued
  queued = {}
  M.has_events[0] = false
  return taken
end

--- Makes `bar` the place where progress is drawn.
function M.show_progress()
  progress.display = {
    host_waits = true,
    is_watched = function()
      return true
    end,
    draw = function(text)
      ffi.copy(M.bar, text:sub(1, BAR_BYTES - 1))
    end,
  }
end

return M
