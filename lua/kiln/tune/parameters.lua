-- The parameters of a candidate family form a grid, with one axis for each parameter in its
-- `space`. This file checks a `space`, lists the candidates at its points, and steps between
-- neighbours.
local errors = require "kiln.base.errors"
local plain = require "kiln.base.plain"

local M = {}

local POINTS_MAX = 1e7 -- This bounds one family's space, before `where` narrows it.
local CANDIDATES_MAX = 1e5 -- This bounds all families together, after `where`.
local VALUE_TYPES = { number = true, string = true, boolean = true }

--- One point of a family's space. A search strategy may read the first four fields.
---@class kiln.Candidate
---@field name string such as "square BLOCK=16"
---@field parameters table<string, any> both the fixed and the varying ones
---@field entrant kiln.CandidateFamily its family
---@field point integer[] for each axis, the index of the candidate's value
---@field order integer its position among all candidates, as they were listed
---@field entry? kiln.TrialEntry set once it is built
---@field code? string a digest of what it runs, set once it is built
---@field keyed_code? string the same, but of its artifact's key in place of that artifact's bytes
---@field artifact? kiln.Artifact
---@field result? kiln.TrialResult

---@class kiln.Axis
---@field name string
---@field values any[]

--- Formats a parameter's value, giving a number all the digits that it needs.
---@param value any
---@return string
function M.show(value)
  return type(value) == "number" and plain.digits(value) or tostring(value)
end

--- Values must differ as text, because candidates are known by names that contain them.
---@param subject string
---@param name string
---@param values any[]
local function check_values(subject, name, values)
  local seen = {}
  for _, value in ipairs(values) do
    if not VALUE_TYPES[type(value)] then
      errors.raise("usage", "%s: the values of %s are numbers, strings and booleans", subject, name)
    end
    local text = M.show(value)
    if seen[text] then
      errors.raise("usage", "%s: %s has the value %s twice", subject, name, text)
    end
    seen[text] = true
  end
end

--- Checks a `space`, and returns its axes in the order of their names.
---@param subject string what an error calls the space's owner
---@param space table<string, any[]>
---@return kiln.Axis[]
function M.axes(subject, space)
  local axes = {}
  local points = 1
  for i, name in ipairs(plain.sorted_keys(space)) do
    local values = space[name]
    if type(name) ~= "string" or type(values) ~= "table" or type(values[1]) == "nil" then
      errors.raise("usage", "%s: 'space' is like { BLOCK = { 16, 32 } }; see '%s'", subject, name)
    end
    check_values(subject, name, values)
    axes[i] = { name = name, values = plain.copy(values) }
    points = points * #values
  end
  if points > POINTS_MAX then
    local format = "%s: a space has at most %d points, not %.0f"
    errors.raise("limit", format, subject, POINTS_MAX, points)
  end
  return axes
end

--- Moves a point on to the next, as an odometer does: the last axis changes fastest.
---@param axes kiln.Axis[]
---@param point integer[]
---@return boolean has_wrapped whether the point was the last, and is now the first again
local function advance(axes, point)
  for i = #axes, 1, -1 do
    point[i] = point[i] % #axes[i].values + 1
    if point[i] > 1 then return false end
  end
  return true
end

---@param family kiln.CandidateFamily
---@param values table<string, any> the candidate's parameters
---@return string
local function candidate_name(family, values)
  local words = { family.name }
  for _, axis in ipairs(family.axes) do
    table.insert(words, axis.name .. "=" .. M.show(values[axis.name]))
  end
  return table.concat(words, " ")
end

--- Appends a family's candidates to a list.
---@param list kiln.Candidate[]
---@param family kiln.CandidateFamily
---@param arguments table<string, any> what the family's `where` is given as the arguments
function M.enumerate(list, family, arguments)
  local point = {}
  for i = 1, #family.axes do
    point[i] = 1
  end
  repeat
    local values = plain.copy(family.parameters)
    for i, axis in ipairs(family.axes) do
      values[axis.name] = axis.values[point[i]]
    end
    if not family.where or family.where(values, arguments) then
      table.insert(list, {
        name = candidate_name(family, values),
        parameters = values,
        entrant = family,
        point = { unpack(point) },
        order = #list + 1,
      })
    end
    if #list > CANDIDATES_MAX then
      local format = "a tuning session has at most %d candidates: narrow it with `where`"
      errors.raise("limit", format, CANDIDATES_MAX)
    end
    local has_wrapped = advance(family.axes, point)
  until has_wrapped
end

--- Makes a function that finds the next candidate in a direction, passing over the points that are
--- not candidates. A direction maps the index of an axis to 1 or -1.
---@param candidates kiln.Candidate[]
---@return fun(from: kiln.Candidate, direction: table<integer, integer>): kiln.Candidate?
function M.navigator(candidates)
  local by_family = {}
  for _, candidate in ipairs(candidates) do
    by_family[candidate.entrant] = by_family[candidate.entrant] or {}
    by_family[candidate.entrant][table.concat(candidate.point, " ")] = candidate
  end
  return function(from, direction)
    local by_point = by_family[from.entrant]
    local point = { unpack(from.point) }
    while true do
      for axis, step in pairs(direction) do
        point[axis] = point[axis] + step
        if point[axis] < 1 or point[axis] > #from.entrant.axes[axis].values then return nil end
      end
      local found = by_point[table.concat(point, " ")]
      if found then return found end
    end
  end
end

return M
