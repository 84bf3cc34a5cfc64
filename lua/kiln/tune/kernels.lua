-- kernel:tune: a kiln.jit kernel that chooses some of its constants by trial, for each key.
local classes = require "kiln.kernel.jit.classes"
local definitions = require "kiln.kernel.jit.definitions"
local dispatch = require "kiln.kernel.jit.dispatch"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local fields = require "kiln.tune.fields"
local kernels = require "kiln.kernel.jit"
local layouts = require "kiln.tune.layouts"
local plain = require "kiln.base.plain"
local problems = require "kiln.tune.problems"
local rules = require "kiln.tune.spec"
local spaces = require "kiln.tune.spaces"
local tune = require "kiln.tune"

local M = {}

--- Its other fields are a contest's, but for `candidates`.
---@class kiln.TunedSpec
---@field space table<string, any[]>
---@field key? string[]
---@field where? function
---@field [string] any

---@class kiln.Tuned
---@field kernel kiln.JitKernel
---@field state kiln.JitState
---@field spec kiln.TunedSpec
---@field roles ("chosen"|"value"|"type")[] what each parameter has to do with the choice
---@field tree table
---@field results kiln.Tuning[]

-- As in kiln.jit.dispatch, choices stand in a tree; and the JIT shares the work of finding each
-- argument's class between the two. A choice has a value at each chosen parameter's position.
local CALL = [[
local tuned, choose, slow, of_argument, of_constant, NONE = ...
local kernel = tuned.state
local parameters, launch, type = kernel.definition.parameters, kernel.run, type
local p1, p2, p3 = unpack(parameters)
local function run(launcher, $all)
  $defaults
  local place = kernel.host or slow.locate(kernel, launcher.grid)
  local node = tuned.tree[place] or NONE
  $descend
  local choice = node.choice
  if not choice $given then choice = choose(tuned, place, launcher.grid, { $all }) end
  local variant = launch(launcher, $chosen)
  return variant
end
]]

---@param tuned kiln.Tuned
---@param place kiln.JitPlace
---@param values any[]
---@return table leaf
---@return string topic
local function descend(tuned, place, values)
  local node, words = tuned.tree, {}
  local function enter(key)
    node[key] = node[key] or {}
    node = node[key]
  end
  enter(place)
  for i, parameter in ipairs(tuned.state.definition.parameters) do
    local role, value = tuned.roles[i], values[i]
    if role == "chosen" and type(value) ~= "nil" then
      errors.raise("usage", "%s chooses '%s' itself", parameter.kernel, parameter.name)
    elseif role ~= "chosen" then
      local key = role == "value" and classes.of_constant(parameter, value)
      if role == "type" then key = classes.of_argument(parameter, value, place).type end
      enter(key)
      local text = role == "type" and key
        or type(value) == "cdata" and not tostring(value):find "LL$" and tonumber(value)
        or value
      words[#words + 1] = value ~= definitions.UNSET and parameter.name .. "=" .. spaces.show(text)
        or nil
    end
  end
  return node, table.concat(words, " ")
end

---@param tuned kiln.Tuned
---@param values any[]
---@return table<string, table>
local function descriptors_of(tuned, values)
  local named, declared = {}, plain.deep_copy(tuned.spec.arguments or {})
  for i, parameter in ipairs(tuned.state.definition.parameters) do
    local name, value = parameter.name, values[i]
    if tuned.roles[i] ~= "chosen" and value ~= definitions.UNSET then named[name] = value end
    if parameter.family and layouts.is_memory(value) then
      declared[name] = declared[name] or {}
      declared[name].type = parameter.family.dtype.name
    end
  end
  return problems.of_call(named, declared)
end

---@param tuned kiln.Tuned
---@param grid any
---@param device? kiln.Device
---@return kiln.Rules
local function rules_for(tuned, grid, device)
  local spec = plain.copy(tuned.spec) ---@type table
  spec.candidates =
    { { kernel = tuned.kernel, grid = grid, space = spec.space, where = spec.where } }
  spec.name, spec.devices = spec.name or tuned.state.definition.name, spec.devices or { device }
  spec.space, spec.where, spec.key = nil, nil, nil
  return rules.read(spec)
end

--- A call that changes nothing has nothing to verify, and so settles nothing for other processes.
---@param challenge kiln.Challenge
---@return kiln.Tuning?
---@return table<string, any> parameters
local function settle(challenge)
  local ok, result = pcall(tune.settle, challenge) ---@type boolean, any
  if ok then return result, result.winner.parameters end
  local idle = errors.is_error(result) and result.changes_nothing --[[@as kiln.Candidate?]]
  if not (idle and idle.entrant ~= challenge.rules.referee) then error(result, 0) end
  events.warn("%s", result.message)
  return nil, idle.parameters
end

---@param tuned kiln.Tuned
---@param place kiln.JitPlace
---@param grid any
---@param values any[]
---@return any[]
local function choose(tuned, place, grid, values)
  local leaf, topic = descend(tuned, place, values)
  local problem, fillings = problems.read(descriptors_of(tuned, values))
  local challenge =
    { problem = problem, fillings = fillings, topic = topic, pointers_on = place.device }
  challenge.rules = rules_for(tuned, grid, place.device)
  local result, parameters = settle(challenge)
  leaf.choice, tuned.results[#tuned.results + 1] = {}, result
  for name, value in pairs(parameters) do
    leaf.choice[tuned.state.definition.positions[name]] = value
  end
  return leaf.choice
end

---@param definition kiln.JitDefinition
---@param spec kiln.TunedSpec
---@return string[]
local function roles_of(definition, spec)
  local roles = {}
  for i, parameter in ipairs(definition.parameters) do
    roles[i] = parameter.constant and "value" or "type"
  end
  for name in pairs(spec.arguments or {}) do
    definitions.position_of(definition, name)
  end
  for _, name in ipairs(spec.key or {}) do
    roles[definitions.position_of(definition, name)] = "value"
  end
  for _, axis in ipairs(spaces.axes(definition.name, spec.space or {})) do
    roles[definitions.position_of(definition, axis.name)] = "chosen"
  end
  return roles
end

local STEPS = {
  value = "node = node[of_constant(parameters[@], a@)] or NONE",
  type = "node = node[of_argument(parameters[@], a@, place).type] or NONE",
}

---@param tuned kiln.Tuned
---@return table<string, string>
local function parts_of(tuned)
  local parameters, roles, each = tuned.state.definition.parameters, tuned.roles, dispatch.each
  return {
    defaults = each(#roles, function(i)
      return roles[i] ~= "chosen" and dispatch.defaulting(parameters[i]) or ""
    end),
    descend = each(#roles, function(i)
      return STEPS[roles[i]] or ""
    end),
    given = each(#roles, function(i)
      return roles[i] == "chosen" and 'or type(a@) ~= "nil"' or ""
    end, " "),
    chosen = each(#roles, function(i)
      return roles[i] == "chosen" and "choice[@]" or "a@"
    end, ", "),
  }
end

---@param kernel kiln.JitKernel
---@param spec kiln.TunedSpec
---@return kiln.JitKernel
function M.define(kernel, spec)
  local known, state = plain.copy(rules.FIELDS), kernels.state_of(kernel)
  known.candidates, known.space, known.key, known.where = nil, "table", "table", "function"
  fields.check("a tuned kernel", spec, known)
  if not next(spec.space or {}) then errors.raise("usage", "a tuned kernel needs a 'space'") end
  local tuned =
    { kernel = kernel, state = state, spec = plain.deep_copy(spec), tree = {}, results = {} }
  tuned.roles = roles_of(state.definition, spec)
  rules_for(tuned, 1)
  local chunk = dispatch.generate(CALL, state.definition, parts_of(tuned))
  local call = chunk(tuned, choose, kernels.slow, classes.of_argument, classes.of_constant, {})
  local object = kernels.indexable(state.definition.name, call, {
    results = function()
      return plain.copy(tuned.results)
    end,
  })
  getmetatable(object).tuned = tuned -- A memo that captures it rests on this.
  return object
end

return M
