-- Checks the tables within a package's request, which the engine does not look into.
local kiln = require "kiln"

local M = {}

--- The names in a table, in order.
---@param given table
---@param what string
---@return string[]
function M.names(given, what)
  local names = {}
  for name in pairs(given) do
    if type(name) ~= "string" or not name:find "^%Z+$" then
      kiln.fail("usage", "package: '%s' goes by name, as in { NAME = ... }", what)
    end
    names[#names + 1] = name
  end
  table.sort(names)
  return names
end

---@param given any
---@param types table<string, string> the Lua types that each field may have, or "any"
---@param what string
function M.check(given, types, what)
  if type(given) ~= "table" then
    kiln.fail("usage", "package: %s must be a table, not a %s", what, type(given))
  end
  for field, value in pairs(given) do
    local wanted = types[field]
    if not wanted then
      kiln.fail(
        "usage",
        "package: %s has no field '%s'; %s",
        what,
        field,
        kiln.suggest(field, types)
      )
    elseif wanted ~= "any" and not wanted:find(type(value)) then
      kiln.fail(
        "usage",
        "package: %s: '%s' must be a %s, not a %s",
        what,
        field,
        wanted,
        type(value)
      )
    end
  end
end

--- A whole number, or a list of them, as a list.
---@param given number|table
---@param what string
---@return integer[]
function M.counts(given, what)
  local list = type(given) == "table" and given or { given }
  for i, count in pairs(list) do
    local is_count = type(count) == "number" and count >= 0 and count % 1 == 0 and count < 2 ^ 53
    if not is_count or type(i) ~= "number" or i ~= 1 and not list[i - 1] then
      kiln.fail("usage", "package: %s must be a whole number, or a list of them", what)
    end
  end
  return { unpack(list) }
end

return M
