-- Line maps, which lead from generated Lua back to what generated it.
local M = {}

---@alias kiln.LineMap { [1]: integer, [2]: string }[] from this line on, this place; in order

-- A chunk's record lasts while any of its owners does.
local records = setmetatable({}, { __mode = "v" }) ---@type table<string, { map: kiln.LineMap }>
local owned = setmetatable({}, { __mode = "k" }) ---@type table<table|function, table<table, true>>

--- Has tracebacks name other places for the lines of a chunk loaded as "=" .. `chunk`.
---@param chunk string
---@param map kiln.LineMap
---@param owner? table|function the map is kept while this is reachable; by default, for good
function M.map(chunk, map, owner)
  local record, keeper = records[chunk] or {}, owner or M
  record.map, records[chunk] = map, record
  owned[keeper] = owned[keeper] or {}
  owned[keeper][record] = true
end

---@param chunk string
---@param line string
---@return string?
local function place_of(chunk, line)
  local record, place = records[chunk], nil
  for _, item in ipairs(record and record.map or {}) do
    if item[1] <= tonumber(line) then place = item[2] end
  end
  return place and ("%s (generated line %s)"):format(place, line)
end

--- A message, with each mapped place in it replaced.
---@param message string
---@return string
function M.translate(message)
  return next(records) and message:gsub("([%w_.-]+):(%d+)", place_of) or message
end

--- The line of a script at which a long string's text begins, if it is there just once.
---@param script string?
---@param text string
---@return integer?
function M.find(script, text)
  local whole = (script and require("kiln.base.files").read(script) or ""):gsub("\r\n", "\n")
  local at = whole:find(text, 1, true)
  if not at or whole:find(text, at + 1, true) then return nil end
  return select(2, whole:sub(1, at - 1):gsub("\n", "")) + 1
end

local last_traced, last_thread ---@type string?, thread?

--- Whether an error was caught and raised again, and already shows this coroutine's stack.
---@param message any
---@return boolean
function M.is_traced(message)
  return message ~= nil and message == last_traced and coroutine.running() == last_thread
end

--- Like debug.traceback, for xpcall, but with line maps applied. Other errors pass unchanged.
---@param message any
---@return any
function M.traceback(message)
  if (message ~= nil and type(message) ~= "string") or M.is_traced(message) then return message end
  last_traced, last_thread = M.translate(debug.traceback(message or "", 2)), coroutine.running()
  return last_traced
end

return M
