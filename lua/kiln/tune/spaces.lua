-- Parameter spaces: the candidates in one, and which of them lie next to each other.
local errors = require "kiln.base.errors"
local plain = require "kiln.base.plain"

local M = {}

local POINTS_MAX, CANDIDATES_MAX = 1e7, 1e5

---@class kiln.Candidate
---@field name string
---@field parameters table<string, any>
---@field entrant kiln.Entrant
---@field point integer[] the place of each value in its parameter's list
---@field order integer its place among all, as they were listed
---@field entry? kiln.TrialEntry once it is built
---@field code? string a digest of what it runs; none if it did not build
---@field artifact? kiln.Artifact
---@field verdict? kiln.Verdict

---@class kiln.Axis
---@field name string
---@field values any[]

---@param value any
---@return string
function M.show(value)
  return type(value) == "number" and plain.digits(value) or tostring(value)
end

---@param subject string
---@param name string
---@param values any[]
local function check_values(subject, name, values)
  local seen = {}
  for _, value in ipairs(values) do
    if not (type(value) == "number" or type(value) == "string" or type(value) == "boolean") then
      errors.raise("usage", "%s: the values of %s are numbers, strings and booleans", subject, name)
    end
    local text = M.show(value)
    if seen[text] then
      errors.raise("usage", "%s: %s has the value %s twice", subject, name, text)
    end
    seen[text] = true
  end
end

---@param subject string
---@param space table<string, any[]>
---@return kiln.Axis[]
function M.axes(subject, space)
  local axes, points = {}, 1
  for i, name in ipairs(plain.sorted_keys(space)) do
    local values = space[name]
    if type(name) ~= "string" or type(values) ~= "table" or type(values[1]) == "nil" then
      errors.raise("usage", "%s: 'space' is like { BLOCK = { 16, 32 } }; see '%s'", subject, name)
    end
    check_values(subject, name, values)
    axes[i], points = { name = name, values = plain.copy(values) }, points * #values
  end
  if points > POINTS_MAX then
    errors.raise(
      "limit",
      "%s: a space has at most %d points, not %.0f",
      subject,
      POINTS_MAX,
      points
    )
  end
  return axes
end

--- Moves to the next point, the last axis fastest. Returns false after the last.
---@param axes kiln.Axis[]
---@param point integer[]
---@return boolean
local function advance(axes, point)
  for i = #axes, 1, -1 do
    point[i] = point[i] % #axes[i].values + 1
    if point[i] > 1 then return true end
  end
  return false
end

--- Adds an entrant's candidates to a list.
---@param list kiln.Candidate[]
---@param entrant kiln.Entrant
---@param arguments table<string, any>
function M.enumerate(list, entrant, arguments)
  local axes, point = entrant.axes, {}
  for i = 1, #axes do
    point[i] = 1
  end
  repeat
    local parameters = plain.copy(entrant.parameters)
    for i, axis in ipairs(axes) do
      parameters[axis.name] = axis.values[point[i]]
    end
    if not entrant.where or entrant.where(parameters, arguments) then
      local words = { entrant.name }
      for i, axis in ipairs(axes) do
        words[i + 1] = axis.name .. "=" .. M.show(parameters[axis.name])
      end
      local name, order = table.concat(words, " "), #list + 1
      list[order] = {
        name = name,
        parameters = parameters,
        entrant = entrant,
        point = { unpack(point) },
        order = order,
      }
    end
    if #list > CANDIDATES_MAX then
      errors.raise(
        "limit",
        "a contest has at most %d candidates: narrow it with `where`",
        CANDIDATES_MAX
      )
    end
  until not advance(axes, point)
end

--- Gives a function from a candidate, and a step along each axis, to the nearest one that way.
---@param candidates kiln.Candidate[]
---@return fun(from: kiln.Candidate, steps: table<integer, integer>): kiln.Candidate?
function M.navigator(candidates)
  local by_point = {}
  for _, candidate in ipairs(candidates) do
    by_point[candidate.entrant] = by_point[candidate.entrant] or {}
    by_point[candidate.entrant][table.concat(candidate.point, " ")] = candidate
  end
  return function(from, steps)
    local point, others = { unpack(from.point) }, by_point[from.entrant]
    repeat
      for axis, step in pairs(steps) do
        point[axis] = point[axis] + step
        if point[axis] < 1 or point[axis] > #from.entrant.axes[axis].values then return nil end
      end
    until others[table.concat(point, " ")]
    return others[table.concat(point, " ")]
  end
end

return M
