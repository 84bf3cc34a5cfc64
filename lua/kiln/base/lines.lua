-- Makes tracebacks through generated Lua readable. A line number in generated code means nothing to
-- the user, so a generator registers a line map, much like a source map, and messages are rewritten
-- to name the place in the user's own source.
local M = {}

--- Pairs of a generated line and the place that it and the following lines came from, in order.
---@alias kiln.LineMap { [1]: integer, [2]: string }[]

-- `records` holds each chunk's map weakly, and `owned` keeps it for as long as an owner lives.
local records = setmetatable({}, { __mode = "v" }) ---@type table<string, { map: kiln.LineMap }>
local owned = setmetatable({}, { __mode = "k" }) ---@type table<table|function, table<table, true>>

--- Registers the line map of a chunk.
---@param chunk string the name that the chunk was loaded under, without its leading "="
---@param map kiln.LineMap where the chunk's lines came from
---@param owner? table|function the map is kept while this is reachable; by default, for ever
function M.map(chunk, map, owner)
  local record = records[chunk] or {}
  record.map = map
  records[chunk] = record
  owner = owner or M
  owned[owner] = owned[owner] or {}
  owned[owner][record] = true
end

---@param chunk string
---@param line string
---@return string?
local function place_of(chunk, line)
  local record = records[chunk]
  local place
  for _, item in ipairs(record and record.map or {}) do
    local first_line, origin = unpack(item)
    if first_line <= tonumber(line) then place = origin end
  end
  return place and ("%s (generated line %s)"):format(place, line)
end

--- Returns a message in which each CHUNK:LINE that has a line map is replaced by its origin.
---@param message string an error message or a traceback
---@return string
function M.translate(message)
  return next(records) and message:gsub("([%w_.-]+):(%d+)", place_of) or message
end

--- Finds the line of a script at which a long string begins. Returns nil unless the script has the
--- text exactly once.
---@param script string? the script's path
---@param text string the long string's content
---@return integer?
function M.find(script, text)
  local whole = (script and require("kiln.base.files").read(script) or ""):gsub("\r\n", "\n")
  local at = whole:find(text, 1, true)
  if not at or whole:find(text, at + 1, true) then return nil end
  local _, newlines = whole:sub(1, at - 1):gsub("\n", "")
  return newlines + 1
end

-- The last result of `traceback`, and the coroutine that it describes, which may be the host's and
-- so is held weakly.
local last_traced ---@type string?
local last = setmetatable({}, { __mode = "v" }) ---@type { thread: thread|false|nil }

--- Whether an error was caught and raised again, and already shows this coroutine's stack.
---@param message any
---@return boolean
function M.is_traced(message)
  return message ~= nil and message == last_traced and last.thread == (coroutine.running() or false)
end

--- A message handler for xpcall. It adds a traceback to a string, as debug.traceback does, and
--- applies the line maps. An error that is not a string is returned as it is.
---@param message any the error
---@return any
function M.traceback(message)
  if (message ~= nil and type(message) ~= "string") or M.is_traced(message) then return message end
  last_traced = M.translate(debug.traceback(message or "", 2))
  last.thread = coroutine.running() or false
  return last_traced
end

return M
