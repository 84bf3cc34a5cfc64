-- Remembers what includes.lua has found in long texts. Scanning a real project's files takes many
-- times longer than all else in their cache hits, so each text is scanned once for all processes.
-- A scan is stored under its text's hash, and so is never stale.
--
-- A stored scan has a line for each thing found, whose first letter says what the rest is:
--   n  a quoted name's position, a space and the name
--   h  a header's name
--   t  a macro that a condition expands
--   f  a field of kiln.Directives that is true
local kiln = require "kiln"

local M = {}

local FORMAT = "directives 1 " -- The number must change whenever the scanner or the lines do.

---@param directives kiln.Directives
---@return string
local function encode(directives)
  local lines = {}
  for _, quoted in ipairs(directives.names) do
    table.insert(lines, ("n%d "):format(quoted.from) .. quoted.name)
  end
  for _, name in ipairs(directives.headers) do
    table.insert(lines, "h" .. name)
  end
  for name in pairs(directives.tested) do
    table.insert(lines, "t" .. name)
  end
  for field, value in pairs(directives) do
    if value == true then table.insert(lines, "f" .. field) end
  end
  return table.concat(lines, "\n")
end

---@param stored string
---@return kiln.Directives
local function decode(stored)
  local directives = { names = {}, headers = {}, tested = {}, has_computed_include = false }
  for letter, rest in stored:gmatch "(%a)([^\n]*)" do
    if letter == "n" then
      local from, name = rest:match "^(%d+) (.*)$"
      table.insert(directives.names, { from = tonumber(from), name = name })
    elseif letter == "h" then
      table.insert(directives.headers, rest)
    elseif letter == "t" then
      directives.tested[rest] = true
    else
      directives[rest] = true
    end
  end
  return directives
end

local RECENT_BYTES_MAX = 2 ^ 20 -- `recent` keeps a text in memory for one more collection.
local recent = setmetatable({}, { __mode = "v" }) ---@type table<string, kiln.Directives> by text

--- Gives a text's directives, which the caller must not change.
---@param text string
---@param scan fun(text: string): kiln.Directives is called if they are not remembered
---@return kiln.Directives
function M.recall(text, scan)
  local directives = recent[text]
  if directives then return directives end
  local name = FORMAT .. kiln.hash(text)
  local stored = kiln.store.get(name)
  directives = stored and decode(stored) or scan(text)
  if not stored then kiln.store.put(name, encode(directives)) end
  if #text < RECENT_BYTES_MAX then recent[text] = directives end
  return directives
end

return M
