-- Writes a list of JSON values to a file as a process runs. Each value overwrites the closing
-- brackets and writes them again, so the file is always valid JSON and a crash loses nothing.
local core = require "kiln.base.core"
local events = require "kiln.base.events"

local M = {}

---@class kiln.JsonList
---@field path string
---@field package file file*? nil if the file cannot be written
---@field package closing string
---@field package separator string what precedes the next value
local List = {}
List.__index = List

--- Returns the path that a setting names, where %p stands for the process id.
---@param setting string
---@return string
function M.path(setting)
  return (setting:gsub("%%p", core.pid()))
end

---@param reason string?
function List:give_up(reason)
  events.warn("cannot write %s: %s", self.path, reason)
  if self.file then self.file:close() end
  self.file = nil
end

---@param text string
function List:write(text)
  local ok, reason = self.file:write(text, self.closing)
  if ok then
    ok, reason = self.file:flush()
  end
  if not ok then self:give_up(reason) end
end

--- Adds a value to the list.
---@param text string the value as JSON
function List:append(text)
  if not self.file then return end
  self.file:seek("end", -#self.closing)
  self:write(self.separator .. text)
  self.separator = ",\n"
end

--- Replaces a file by an empty list. A file that cannot be written gives a warning, and no error.
---@param path string
---@param opening string the text before the list's first value
---@param closing string the text after its last
---@return kiln.JsonList
function M.create(path, opening, closing)
  local file, reason = io.open(path, "wb")
  local fields = { path = path, file = file, closing = "\n" .. closing .. "\n", separator = "\n" }
  local list = setmetatable(fields, List) --[[@as kiln.JsonList]]
  if file then
    list:write(opening)
  else
    list:give_up(tostring(reason):match "[^:]*$":sub(2))
  end
  return list
end

return M
