-- kernel:tune wraps a kiln.jit kernel so that autotuning chooses some of its constants. Calls that
-- have the same tuning key share one choice. The key is made of the device, the types of the
-- arguments, the other constants, and the values of the arguments that the spec lists in `key`.
-- The first call with a new key tunes, and later calls find the choice in a tree.
local classes = require "kiln.kernel.jit.classes"
local codegen = require "kiln.base.codegen"
local definitions = require "kiln.kernel.jit.definitions"
local dispatch = require "kiln.kernel.jit.dispatch"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local fields = require "kiln.tune.fields"
local kernels = require "kiln.kernel.jit"
local parameters = require "kiln.tune.parameters"
local plain = require "kiln.base.plain"
local problems = require "kiln.tune.problems"
local shapes = require "kiln.tune.shapes"
local specs = require "kiln.tune.spec"
local tune = require "kiln.tune"

local M = {}

--- What kernel:tune is given. It may also have any field of a kiln.TuneSpec but `candidates`.
---@class kiln.TunedSpec
---@field space table<string, any[]> the values to try, for each constant that is to be chosen
---@field key? string[] the arguments whose values call for a choice of their own
---@field where? function tells whether a point of the space is a candidate
---@field [string] any

--- A parameter is chosen by tuning, or else its value or only its type is part of the tuning key.
---@alias kiln.TuningRole "chosen"|"value"|"type"

---@class kiln.Tuned
---@field kernel kiln.JitKernel
---@field state kiln.JitState
---@field spec kiln.TunedSpec
---@field roles kiln.TuningRole[] for each of the kernel's parameters
---@field tree table has a level for the device and for each parameter that is not chosen. A leaf's
---`choice` has the value of each chosen parameter, at that parameter's position.
---@field results kiln.Tuning[]

-- The call is generated, as in kiln.kernel.jit.dispatch. The JIT then compiles both into the
-- caller, and classifies each argument only once for the two.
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

local DESCEND = {
  value = "node = node[of_constant(parameters[@], a@)] or NONE",
  type = "node = node[of_argument(parameters[@], a@, place).type] or NONE",
}

--- Makes the parts that fill in CALL.
---@param tuned kiln.Tuned
---@return table<string, string>
local function call_parts(tuned)
  local roles = tuned.roles
  return {
    defaults = codegen.each(#roles, function(i)
      if roles[i] == "chosen" then return nil end
      return dispatch.defaulting(tuned.state.definition.parameters[i])
    end),
    descend = codegen.each(#roles, function(i)
      return DESCEND[roles[i]]
    end),
    -- A call that passes a chosen parameter takes the slow path, which raises an error.
    given = codegen.each(#roles, function(i)
      return roles[i] == "chosen" and 'or type(a@) ~= "nil"' or nil
    end, " "),
    chosen = codegen.each(#roles, function(i)
      return roles[i] == "chosen" and "choice[@]" or "a@"
    end, ", "),
  }
end

--- Finds a call's leaf in the tree, and makes it if it is new.
---@param tuned kiln.Tuned
---@param place kiln.JitPlace
---@param values any[] the call's arguments
---@return table leaf
---@return string tuning_key such as "x=*fp32 n=1000"; it is part of the stored winner's key
local function find_leaf(tuned, place, values)
  local node = tuned.tree
  local function enter(key)
    node[key] = node[key] or {}
    node = node[key]
  end
  enter(place)
  local words = {}
  for i, parameter in ipairs(tuned.state.definition.parameters) do
    local role, value = tuned.roles[i], values[i]
    local text
    if role == "value" then
      enter(classes.of_constant(parameter, value))
      text = plain.show(value)
    elseif role == "type" then
      local type_name = classes.of_argument(parameter, value, place).type
      enter(type_name)
      text = plain.show(type_name)
    elseif type(value) ~= "nil" then
      errors.raise("usage", "%s chooses '%s' itself", parameter.kernel, parameter.name)
    end
    if text and value ~= definitions.UNSET then
      table.insert(words, parameter.name .. "=" .. text)
    end
  end
  return node, table.concat(words, " ")
end

--- Describes a call's arguments for problems.read. Where the kernel declares a pointer's element
--- type, that type is used.
---@param tuned kiln.Tuned
---@param values any[]
---@return table<string, table>
local function descriptors_of(tuned, values)
  local named = {}
  local declared = plain.deep_copy(tuned.spec.arguments or {})
  for i, parameter in ipairs(tuned.state.definition.parameters) do
    local name, value = parameter.name, values[i]
    if tuned.roles[i] ~= "chosen" and value ~= definitions.UNSET then named[name] = value end
    if parameter.family and shapes.is_memory(value) then
      declared[name] = declared[name] or {}
      declared[name].type = parameter.family.dtype.name
    end
  end
  return problems.of_call(named, declared)
end

--- Makes the spec of a tuning session whose only family is the kernel.
---@param tuned kiln.Tuned
---@param grid any
---@param device? kiln.Device
---@return kiln.CheckedSpec
local function session_spec(tuned, grid, device)
  local spec = plain.copy(tuned.spec) ---@type table
  local family = { kernel = tuned.kernel, grid = grid, space = spec.space, where = spec.where }
  spec.candidates = { family }
  spec.name = spec.name or tuned.state.definition.name
  spec.devices = spec.devices or { device }
  spec.space, spec.where, spec.key = nil, nil, nil
  return specs.read(spec)
end

--- Tunes for a call. If the call changes none of its arguments, no candidate can be verified. The
--- first candidate is then used with a warning, and no winner is stored.
---@param spec kiln.CheckedSpec
---@param descriptors table<string, table> the call's arguments, from `problems.of_call`
---@param tuning_key string
---@param device? kiln.Device
---@return kiln.Tuning?
---@return { name: string, parameters: table<string, any> } chosen
function M.tune_or_warn(spec, descriptors, tuning_key, device)
  local problem, initializers = problems.read(descriptors)
  local request = {
    spec = spec,
    problem = problem,
    initializers = initializers,
    tuning_key = tuning_key,
    pointers_on = device,
  }
  local ok, result = pcall(tune.resolve, request) ---@type boolean, any
  if ok then return result, result.winner end
  local idle = errors.is_error(result) and result.changes_nothing --[[@as kiln.Candidate?]]
  if not idle or idle.entrant == spec.reference_family then error(result, 0) end
  events.warn("%s", result.message)
  return nil, idle
end

--- The slow path of a call: makes the choice for its tuning key, and puts that in the tree.
---@param tuned kiln.Tuned
---@param place kiln.JitPlace
---@param grid any
---@param values any[]
---@return any[] choice
local function choose(tuned, place, grid, values)
  local leaf, tuning_key = find_leaf(tuned, place, values)
  local spec = session_spec(tuned, grid, place.device)
  local tuning, chosen =
    M.tune_or_warn(spec, descriptors_of(tuned, values), tuning_key, place.device)
  if place.device then require("kiln.kernel.device.callers").rejoin() end
  -- Another task may have chosen meanwhile. A choice never changes, since a launch that is under
  -- way, and any route that a host has kept, must agree with it.
  if leaf.choice then return leaf.choice end
  if tuning then table.insert(tuned.results, tuning) end
  leaf.choice = {}
  for name, value in pairs(chosen.parameters) do
    leaf.choice[tuned.state.definition.positions[name]] = value
  end
  return leaf.choice
end

--- Returns the choice for a call that has been made.
---@param tuned kiln.Tuned
---@param grid any what the kernel was indexed with
---@param arguments table<string, any> the call's arguments, by name
---@return table<string, any> chosen the values of the chosen parameters, by name
function M.chosen(tuned, grid, arguments)
  local state = tuned.state
  local values = kernels.values_of(state, arguments)
  for i, role in ipairs(tuned.roles) do
    if role == "chosen" then values[i] = nil end
  end
  local leaf = find_leaf(tuned, state.host or kernels.slow.locate(state, grid), values)
  return dispatch.by_name(state.definition, leaf.choice)
end

--- Gives each parameter its role. Raises an error if the spec names a parameter that does not
--- exist.
---@param definition kiln.JitDefinition
---@param spec kiln.TunedSpec
---@return kiln.TuningRole[]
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
  for _, axis in ipairs(parameters.axes(definition.name, spec.space or {})) do
    roles[definitions.position_of(definition, axis.name)] = "chosen"
  end
  return roles
end

local FIELDS = plain.copy(specs.FIELDS)
FIELDS.candidates = nil
FIELDS.space = "table"
FIELDS.key = "table"
FIELDS.where = "function"

--- Implements kernel:tune.
---@param kernel kiln.JitKernel
---@param spec kiln.TunedSpec
---@return kiln.JitKernel
function M.define(kernel, spec)
  local state = kernels.state_of(kernel)
  fields.check("a tuned kernel", spec, FIELDS)
  if not next(spec.space or {}) then errors.raise("usage", "a tuned kernel needs a 'space'") end
  local tuned = {
    kernel = kernel,
    state = state,
    spec = plain.deep_copy(spec),
    roles = roles_of(state.definition, spec),
    tree = {},
    results = {},
  }
  session_spec(tuned, 1) -- This reports a mistake in the spec now, rather than at the first call.
  local chunk = dispatch.generate(CALL, state.definition, call_parts(tuned))
  local call = chunk(tuned, choose, kernels.slow, classes.of_argument, classes.of_constant, {})
  local object = kernels.indexable(state.definition.name, call, {
    results = function()
      return plain.copy(tuned.results)
    end,
  })
  getmetatable(object).tuned = tuned -- kiln.memo takes the digest of a tuned kernel from this.
  return object
end

return M
