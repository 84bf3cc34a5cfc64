-- Guards: conditions on named integers, as data.
--
--   { n = { min = 1, max = 1024, multiple_of = 16 }, m = { equals = "n" }, k = 3 }
local errors = require "kiln.base.errors"

local M = {}

---@alias kiln.Sizes table<string, integer>
---@alias kiln.Guard table<string, integer|table<string, integer|string>>

--- A bound is a number, or the name of another integer.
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

---@param value any
---@return boolean
local function is_integer(value)
  return type(value) == "number" and value % 1 == 0 and math.abs(value) <= 2 ^ 53
end

---@param sizes any
function M.check_sizes(sizes)
  if type(sizes) ~= "table" then errors.raise("usage", "a memo's sizes are a table of integers") end
  for name, value in pairs(sizes) do
    if type(name) ~= "string" or not is_integer(value) then
      errors.raise("usage", "a memo's sizes are named integers, and '%s' is %s", name, value)
    end
  end
end

---@param guard kiln.Guard
---@param sizes kiln.Sizes
---@return boolean
function M.holds(guard, sizes)
  for name, conditions in pairs(guard) do
    if type(conditions) ~= "table" then
      if sizes[name] ~= conditions then return false end
    else
      for test, bound in pairs(conditions) do
        if
          not TESTS[test](sizes[name], sizes[bound] or bound --[[@as integer]])
        then
          return false
        end
      end
    end
  end
  return true
end

--- Whether some conditions from outside have the form of those in a guard.
---@param conditions any
---@return boolean
function M.are_tests(conditions)
  for test, bound in pairs(type(conditions) == "table" and conditions or {}) do
    if not (TESTS[test] and (is_integer(bound) or type(bound) == "string")) then return false end
  end
  return type(conditions) == "table"
end

---@param name any
---@param conditions any
---@param sizes kiln.Sizes
---@return string?
local function find_mistake(name, conditions, sizes)
  if not sizes[name] then
    return ("there is no size '%s'; %s"):format(name, errors.suggest(name, sizes))
  end
  for test, bound in pairs(type(conditions) == "table" and conditions or { equals = conditions }) do
    if not TESTS[test] then
      return ("there is no test '%s'; %s"):format(test, errors.suggest(test, TESTS))
    end
    if not (is_integer(bound) or (sizes[bound] and type(conditions) == "table")) then
      return ("%s of %s must be an integer or a size's name, not %s"):format(test, name, bound)
    end
  end
  return nil
end

--- Raises an error unless `guard` is well formed, and true of the sizes that it was made for.
---@param guard any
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
