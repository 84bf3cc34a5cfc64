-- Checks the tables that tuning is given. They follow the usual rules for fields, and in addition
-- their numbers are counts, sizes, times or tolerances, none of which can be negative.
local errors = require "kiln.base.errors"

local M = {}

--- Raises a usage error for a field that is unknown, of the wrong type, negative or NaN.
---@param subject string what the message calls the table
---@param given any the table to check
---@param known table<string, string> each field's types; a field of type "any" may be negative
function M.check(subject, given, known)
  errors.check_fields(subject, given, known)
  for field, value in pairs(given) do
    if known[field] ~= "any" and type(value) == "number" and (value < 0 or value ~= value) then
      errors.raise("usage", "%s: '%s' cannot be %s", subject, field, value)
    end
  end
end

return M
