-- A guard says for which sizes a memo's value may be reused. It is plain data and not a function,
-- so that it can be stored with the value and tested in another process. This is an example:
--
--   { n = { min = 1, max = 1024, multiple_of = 16 }, m = { equals = "n" }, k = 3 }
--
-- Each size has a table of tests, or a number that it must equal. Any other size may have any
-- value.
local errors = require "kiln.base.errors"
local ranges = require "kiln.base.ranges"

local M = {}

local is_integer = ranges.is_integer

---@alias kiln.Sizes table<string, integer>
---@alias kiln.Guard table<string, integer|table<string, integer|string>>

--- In a guard, a test's bound is a number or the name of another size.
---@type table<string, fun(value: integer, bound: integer): boolean>
local TESTS = {
  min = function(value, bound)
    return value >= bound
  end,
  max = function(value, bound)
    return value <= bound
  end,
  multiple_of = function(value, bound)
    return value == 0 or value % bound == 0
  end,
  equals = function(value, bound)
    return value == bound
  end,
}

--- Raises an error unless `sizes` is a table of integers by name.
---@param sizes any
function M.check_sizes(sizes)
  if type(sizes) ~= "table" then errors.raise("usage", "a memo's sizes are a table of integers") end
  for name, value in pairs(sizes) do
    if type(name) ~= "string" or not is_integer(value) then
      errors.raise("usage", "a memo's sizes are named integers, and '%s' is %s", name, value)
    end
  end
end

--- Whether some sizes satisfy a guard.
---@param guard kiln.Guard
---@param sizes kiln.Sizes
---@return boolean
function M.holds(guard, sizes)
  for name, conditions in pairs(guard) do
    if type(conditions) ~= "table" then
      if sizes[name] ~= conditions then return false end
    else
      for test, bound in pairs(conditions) do
        local limit = sizes[bound] or bound --[[@as integer]]
        if not TESTS[test](sizes[name], limit) then return false end
      end
    end
  end
  return true
end

--- Whether a value is a well-formed table of tests.
---@param conditions any untrusted data, such as a bundle holds
---@return boolean
function M.are_tests(conditions)
  if type(conditions) ~= "table" then return false end
  for test, bound in pairs(conditions) do
    if not (TESTS[test] and (is_integer(bound) or type(bound) == "string")) then return false end
  end
  return true
end

--- Returns what is wrong with the conditions on one size, or nil if they are well formed.
---@param name any
---@param conditions any
---@param sizes kiln.Sizes
---@return string?
local function find_mistake(name, conditions, sizes)
  if not sizes[name] then
    return ("there is no size '%s'; %s"):format(name, errors.suggest(name, sizes))
  end
  local has_tests = type(conditions) == "table"
  for test, bound in pairs(has_tests and conditions or { equals = conditions }) do
    if not TESTS[test] then
      return ("there is no test '%s'; %s"):format(test, errors.suggest(test, TESTS))
    end
    if not (is_integer(bound) or has_tests and sizes[bound]) then
      return ("%s of %s must be an integer or a size's name, not %s"):format(test, name, bound)
    end
  end
  return nil
end

--- Raises an error unless `guard` is well formed and its own sizes satisfy it.
---@param guard any what a computation returned as its guard
---@param sizes kiln.Sizes
function M.check(guard, sizes)
  if type(guard) ~= "table" then
    errors.raise("usage", "a guard is a table, not a %s", type(guard))
  end
  for name, conditions in pairs(guard) do
    local mistake = find_mistake(name, conditions, sizes)
    if mistake then errors.raise("usage", "bad guard: %s", mistake) end
    if not M.holds({ [name] = conditions }, sizes) then
      errors.raise("usage", "the guard on %s does not hold for its value, %d", name, sizes[name])
    end
  end
end

return M
