-- The parameters of a candidate family form a grid, with one axis for each parameter in its
-- `space`. This file checks a `space`, and converts among the ways to say which point is meant: by
-- its coordinates, its values, its candidate's name, or its index. Indexes count from 1 as an
-- odometer does, with the last axis changing fastest.
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"

local M = {}

local POINTS_MAX = 1e7 -- This bounds one family's space, before `where` narrows it.
local VALUE_TYPES = { number = true, string = true, boolean = true }

---@class kiln.Axis
---@field name string
---@field values any[]

--- Returns a parameter's value as data that can be stored. An FFI number becomes a Lua number, or
--- text if it is a 64-bit integer.
---@param value any
---@return any
function M.as_plain(value)
  if type(value) ~= "cdata" then return value end
  return not ranges.is_int64(value) and tonumber(value) or tostring(value)
end

--- Formats a parameter's value, giving a number all the digits that it needs. A whole FFI float has
--- a decimal point, because a kernel does not take it for an integer.
---@param value any
---@return string
function M.show(value)
  local simple = M.as_plain(value)
  if type(simple) ~= "number" then return tostring(simple) end
  local is_float = type(value) == "cdata"
    and (ffi.istype("double", value) or ffi.istype("float", value))
  return (plain.digits(simple):gsub("^%-?%d+$", is_float and "%0.0" or "%0"))
end

--- Values must differ as text, because candidates are known by names that contain them.
---@param subject string
---@param name string
---@param values any[]
local function check_values(subject, name, values)
  local seen = {}
  for _, value in ipairs(values) do
    if not (VALUE_TYPES[type(value)] or type(value) == "cdata" and tonumber(value)) then
      errors.raise("usage", "%s: the values of %s are numbers, strings and booleans", subject, name)
    end
    local text = M.show(value)
    if seen[text] then
      errors.raise("usage", "%s: %s has the value %s twice", subject, name, text)
    end
    seen[text] = true
  end
end

---@param axes kiln.Axis[]
---@return integer count how many points the grid has
function M.size(axes)
  local count = 1
  for _, axis in ipairs(axes) do
    count = count * #axis.values
  end
  return count
end

--- Checks a `space`, and returns its axes in the order of their names.
---@param subject string what an error calls the space's owner
---@param space table<string, any[]>
---@return kiln.Axis[]
function M.axes(subject, space)
  local axes = {}
  for i, name in ipairs(plain.sorted_keys(space)) do
    local values = space[name]
    if type(name) ~= "string" or type(values) ~= "table" or type(values[1]) == "nil" then
      errors.raise("usage", "%s: 'space' is like { BLOCK = { 16, 32 } }; see '%s'", subject, name)
    end
    check_values(subject, name, values)
    axes[i] = { name = name, values = plain.copy(values) }
  end
  local points = M.size(axes)
  if points > POINTS_MAX then
    local format = "%s: a space has at most %d points, not %.0f"
    errors.raise("limit", format, subject, POINTS_MAX, points)
  end
  return axes
end

---@param axes kiln.Axis[]
---@param index integer
---@return integer[] point for each axis, the index of the point's value
function M.point_at(axes, index)
  local point = {}
  local rest = index - 1
  for i = #axes, 1, -1 do
    local length = #axes[i].values
    point[i] = rest % length + 1
    rest = math.floor(rest / length)
  end
  return point
end

--- Returns the parameters at a point, both the fixed and the varying ones.
---@param family kiln.CandidateFamily
---@param index integer
---@return table<string, any>
function M.values_at(family, index)
  local values = plain.copy(family.parameters)
  local rest = index - 1
  for i = #family.axes, 1, -1 do
    local axis = family.axes[i]
    values[axis.name] = axis.values[rest % #axis.values + 1]
    rest = math.floor(rest / #axis.values)
  end
  return values
end

---@param axis kiln.Axis
---@param value any
---@return string text what a candidate's name says of the value
local function name_part(axis, value)
  return " " .. axis.name .. "=" .. M.show(value)
end

---@param family kiln.CandidateFamily
---@param values table<string, any> the candidate's parameters
---@return string
function M.candidate_name(family, values)
  local parts = { family.name }
  for i, axis in ipairs(family.axes) do
    parts[i + 1] = name_part(axis, values[axis.name])
  end
  return table.concat(parts)
end

--- Finds the point whose candidate has a name. One value's text may be the start of another's, so
--- each that fits is tried.
---@param family kiln.CandidateFamily
---@param name string
---@return integer? index
function M.index_named(family, name)
  local function match(rest, depth, before)
    local axis = family.axes[depth]
    if not axis then return rest == "" and before + 1 or nil end
    for i, value in ipairs(axis.values) do
      local part = name_part(axis, value)
      local index = rest:sub(1, #part) == part
        and match(rest:sub(#part + 1), depth + 1, before * #axis.values + i - 1)
      if index then return index end
    end
    return nil
  end
  if name:sub(1, #family.name) ~= family.name then return nil end
  return match(name:sub(#family.name + 1), 1, 0)
end

--- Makes the sequence of the indexes of the points that lie in a direction, up to the grid's edge.
---@param axes kiln.Axis[]
---@param from integer[] the point to start after
---@param direction table<integer, integer> maps the index of an axis to 1 or -1
---@return kiln.PointSequence
function M.ray(axes, from, direction)
  local steps = 0
  return function()
    steps = steps + 1
    local before = 0
    for i, axis in ipairs(axes) do
      local coordinate = from[i] + steps * (direction[i] or 0)
      if coordinate < 1 or coordinate > #axis.values then return nil end
      before = before * #axis.values + coordinate - 1
    end
    return before + 1
  end
end

return M
