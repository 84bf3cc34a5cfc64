-- Checks the names and counts inside a package's request. The engine checks only the request's own
-- options, and does not look into their tables.
local kiln = require "kiln"

local M = {}

local COUNT_MAX = 2 ^ 53 - 1

--- Lists the keys of a table in order, and raises an error unless all of them are names.
---@param given table
---@param what string the option's name, for the error
---@return string[]
function M.names(given, what)
  for name in pairs(given) do
    if type(name) ~= "string" or not name:find "^%Z+$" then
      kiln.fail("usage", "package: '%s' goes by name, as in { NAME = ... }", what)
    end
  end
  return kiln.util.sorted_keys(given)
end

--- Checks a whole number, or a list of them, and gives it as a new list.
---@param given number|table
---@param what string how the error names the value
---@return integer[]
function M.counts(given, what)
  local list = type(given) == "table" and given or { given }
  for i, count in pairs(list) do
    local is_list_item = type(i) == "number" and (i == 1 or list[i - 1])
    if not (is_list_item and kiln.util.ranges.is_integer(count, 0, COUNT_MAX)) then
      kiln.fail("usage", "package: %s must be a whole number, or a list of them", what)
    end
  end
  return { unpack(list) }
end

return M
