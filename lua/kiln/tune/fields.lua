-- Checks the tables that describe a contest.
local errors = require "kiln.base.errors"

local M = {}

--- Raises an error unless each field is known, and of one of the types listed for it.
---@param subject string
---@param given any
---@param types table<string, string> such as "table or function"
function M.check(subject, given, types)
  if type(given) ~= "table" then
    errors.raise("usage", "%s must be a table, not a %s", subject, type(given))
  end
  for field, value in pairs(given) do
    local expected = types[field]
    if not expected then
      errors.unknown(subject .. " has no field", field, types)
    elseif expected ~= "any" and not expected:find(type(value), 1, true) then
      errors.raise(
        "usage",
        "%s: '%s' must be a %s, not a %s",
        subject,
        field,
        expected,
        type(value)
      )
    elseif expected ~= "any" and type(value) == "number" and (value < 0 or value ~= value) then
      errors.raise("usage", "%s: '%s' cannot be %s", subject, field, value)
    end
  end
end

return M
