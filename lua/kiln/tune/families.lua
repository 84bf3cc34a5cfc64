-- Entrants: the items of `candidates`. Each is a kiln.jit kernel, a template, a request to a
-- backend or a plain function, with a space of parameters.
local backends = require "kiln.engine.backends"
local dispatch = require "kiln.kernel.jit.dispatch"
local engine = require "kiln.engine"
local errors = require "kiln.base.errors"
local fields = require "kiln.tune.fields"
local kernels = require "kiln.kernel.jit"
local layouts = require "kiln.tune.layouts"
local parcels = require "kiln.pickle"
local plain = require "kiln.base.plain"
local problems = require "kiln.tune.problems"
local spaces = require "kiln.tune.spaces"

local M = {}

local COMMON = { name = "string", space = "table", parameters = "table", where = "function" }

---@class kiln.Entrant
---@field kind kiln.EntrantKind
---@field name string
---@field given table
---@field axes kiln.Axis[]
---@field parameters table<string, any> those that are fixed
---@field where? function
---@field device? string the kind that it runs on, if not the host

--- All that a trial needs to run a candidate: a kernel, or else a function.
---@class kiln.TrialEntry
---@field kernel? kiln.JitKernel
---@field grid? number[]
---@field keywords? table<string, any> the kernel's arguments, but for memory
---@field renamed? table<string, string> its parameters' arguments, if not their namesakes
---@field call? function
---@field backend? string if the function takes what this loads
---@field request? table
---@field parameters? table<string, any>
---@field digest? string of its artifact

--- What a candidate is built for.
---@class kiln.Venue
---@field problem kiln.Problem
---@field mocks table<string, any>
---@field device? kiln.Device
---@field lacks_grid? boolean whether the problem is not that which the grids are for

---@class kiln.EntrantKind
---@field fields table<string, string>
---@field is_open? boolean whether other fields are passed on
---@field identify fun(given: table): string?, string? its name and its kind of device
---@field build fun(candidate: kiln.Candidate, venue: kiln.Venue): kiln.TrialEntry, any
---Gives also what the candidate's code consists of.
---@field bind fun(candidate: kiln.Candidate, problem: kiln.Problem): fun(named: table): any

local KINDS = {} -- Each is a kiln.EntrantKind.

--- A value for each of a kernel's parameters.
---@param entry kiln.TrialEntry
---@param named table<string, any>
---@return any[]
function M.values_for(entry, named)
  local state, chosen = kernels.state_of(entry.kernel), plain.copy(entry.keywords or {})
  for name in pairs(state.definition.positions) do
    if type(chosen[name]) == "nil" then
      chosen[name] = named[(entry.renamed or {})[name] or name]
    end
  end
  return kernels.values_of(state, chosen)
end

---@param candidate kiln.Candidate
---@param venue kiln.Venue
---@param entry kiln.TrialEntry with a kernel and its keywords
---@param grid any
---@return kiln.TrialEntry
---@return any
local function build_kernel(candidate, venue, entry, grid)
  local state = kernels.state_of(entry.kernel)
  local values = M.values_for(entry, venue.mocks)
  entry.grid = not venue.lacks_grid and dispatch.sizes(state, grid, values) or {}
  local artifact, variant = kernels.compile(state, values, venue.device)
  local settings = {}
  for _, field in ipairs(state.definition.backend.jit.fields or {}) do
    settings[field] = variant.request[field]
  end
  candidate.artifact, entry.digest = artifact, artifact.digest
  return entry, { artifact.digest, candidate.parameters, entry.keywords, settings }
end

-- As in kiln.jit.dispatch, it is text so that the JIT compiles it into its caller.
local CALL_BY_NAME = [[
local run, launcher, on_stream, fixed, complete, check = ...
return function(a)
  if %s then a = complete(a) else check(a) end
  local variant = run(a.stream and on_stream(a.stream) or launcher, %s nil)
  return variant
end]]

KINDS.kernel = { fields = { kernel = "table", grid = "number or table or function" } }

function KINDS.kernel.identify(given)
  local definition = kernels.state_of(given.kernel).definition
  if not given.grid then
    errors.raise("usage", "the candidate %s needs a 'grid'", definition.name)
  end
  return definition.name, definition.target.device
end

function KINDS.kernel.build(candidate, venue)
  local given = candidate.entrant.given
  local entry = { kernel = given.kernel, keywords = candidate.parameters }
  return build_kernel(candidate, venue, entry, given.grid)
end

function KINDS.kernel.bind(candidate, problem)
  local state, grid = kernels.state_of(candidate.entrant.given.kernel), candidate.entrant.given.grid
  local mocks, missing, values = problems.mocks(problem), { "false" }, {}
  for i, parameter in ipairs(state.definition.parameters) do
    local is_fixed = candidate.parameters[parameter.name] ~= nil
    values[i] = ("%s[%q],"):format(is_fixed and "fixed" or "a", parameter.name)
    if not is_fixed and type(mocks[parameter.name]) ~= "nil" then
      missing[#missing + 1] = ('type(a[%q]) == "nil"'):format(parameter.name)
    end
  end
  local function on_stream(stream)
    local placed = type(grid) == "table" and plain.copy(grid) or { grid }
    placed.stream = stream
    return { grid = placed }
  end
  local text = CALL_BY_NAME:format(table.concat(missing, " or "), table.concat(values, " "))
  local chunk = assert(loadstring(text, "=dispatch"))
  local function complete(named)
    return layouts.admit(problem, named)
  end
  local check = layouts.checker(problem)
  return chunk(state.run, { grid = grid }, on_stream, candidate.parameters, complete, check)
end

KINDS.template = { fields = { template = "table", backend = "string" }, is_open = true }

function KINDS.template.identify(given)
  if not require("kiln.kernel.template").is_template(given.template) then
    errors.raise("usage", "a candidate's 'template' must come from kiln.template")
  end
  local request = setmetatable(plain.copy(given), { __index = given.template.defaults })
  local support = backends.get(request.backend).jit
  return given.template.name, support and support.target and support.target(request).device
end

---@param argument kiln.Argument
---@param value any
---@return table? none for what no kernel takes, such as a string
local function template_layout(argument, value)
  local declared = argument.declared
  if declared then
    local strides = declared.strides or not argument.is_dense and argument.strides or nil
    return { type = argument.type, shape = declared.shape or argument.shape, strides = strides }
  end
  if argument.type then return { type = argument.type } end
  if type(value) == "boolean" then return { type = "i1" } end
  if type(value) ~= "number" then return nil end
  return { type = value % 1 == 0 and "i64" or "fp32" }
end

---@param candidate kiln.Candidate
---@param venue { problem: kiln.Problem, mocks: table<string, any> }
---@return kiln.Instance
local function instantiate(candidate, venue)
  local spec = plain.copy(candidate.entrant.given)
  spec.template, spec.name, spec.space, spec.where = nil, nil, nil, nil
  spec.parameters, spec.arguments = candidate.parameters, {}
  for _, argument in ipairs(venue.problem.arguments) do
    spec.arguments[argument.name] = template_layout(argument, venue.mocks[argument.name])
  end
  return candidate.entrant.given.template:instantiate(spec)
end

function KINDS.template.build(candidate, venue)
  local instance = instantiate(candidate, venue)
  local grid, keywords = instance:bind(venue.mocks)
  local entry = { kernel = instance.kernel, keywords = keywords, renamed = {} }
  for name, mock in pairs(venue.mocks) do
    for keyword, value in pairs(keywords) do
      if rawequal(value, mock) and layouts.is_memory(mock) then
        entry.renamed[keyword], keywords[keyword] = name, nil
      end
    end
  end
  return build_kernel(candidate, venue, entry, grid)
end

function KINDS.template.bind(candidate, problem)
  local instance = instantiate(candidate, { problem = problem, mocks = problems.mocks(problem) })
  return function(named)
    return instance(named)
  end
end

KINDS.backend = {
  fields = {
    backend = "string",
    request = "table or function",
    call = "function",
    device = "string",
  },
}

function KINDS.backend.identify(given)
  if not (given.request and given.call) then
    errors.raise("usage", "a candidate with a 'backend' needs a 'request' and a 'call'")
  end
  local backend = backends.get(given.backend)
  return type(given.request) == "table" and given.request.name or backend.name,
    given.device ~= "host" and (given.device or backend.driver and backend.name) or nil
end

---@param candidate kiln.Candidate
---@param mocks table<string, any>
---@return table
local function request_for(candidate, mocks)
  local given = candidate.entrant.given.request
  if type(given) == "function" then return given(plain.copy(candidate.parameters), mocks) end
  local request = plain.copy(given)
  for name, value in pairs(candidate.parameters) do
    request.defines = plain.copy(request.defines or {})
    request.defines[name] = type(value) == "boolean" and (value and 1 or 0) or value
  end
  return request
end

function KINDS.backend.build(candidate, venue)
  local given, request = candidate.entrant.given, request_for(candidate, venue.mocks)
  candidate.artifact = engine.submit(given.backend, request):wait()
  local entry = { backend = given.backend, request = request, call = given.call }
  entry.parameters, entry.digest = candidate.parameters, candidate.artifact.digest
  return entry, entry
end

function KINDS.backend.bind(candidate, problem)
  local call, loaded = candidate.entrant.given.call, candidate.artifact:load()
  return function(named)
    return call(loaded, layouts.admit(problem, named), candidate.parameters)
  end
end

KINDS.call = { fields = { call = "function", device = "string" } }

function KINDS.call.identify(given)
  return nil, given.device ~= "host" and given.device or nil
end

function KINDS.call.build(candidate)
  local entry = { call = candidate.entrant.given.call, parameters = candidate.parameters }
  return entry, entry
end

function KINDS.call.bind(candidate, problem)
  local call = candidate.entrant.given.call
  return function(named)
    return call(layouts.admit(problem, named), candidate.parameters)
  end
end

---@param given any
---@return kiln.EntrantKind
local function kind_of(given)
  local is_plain = type(given) == "table" and not plain.is_object(given)
  for _, field in ipairs { "kernel", "template", "backend", "call" } do
    if is_plain and given[field] then return KINDS[field] end
  end
  local format = "a candidate is a function, or a table with a 'kernel' and its 'grid', "
    .. "a 'template', a 'backend' or a 'call'"
  return errors.raise("usage", format)
end

---@param given any
---@param default_name string
---@return kiln.Entrant
function M.read(given, default_name)
  given = type(given) == "function" and { call = given } or given
  local kind, known, checked = kind_of(given), plain.copy(COMMON), {}
  for field, types in pairs(kind.fields) do
    known[field] = types
  end
  for field, value in pairs(given) do
    checked[field] = (known[field] or not kind.is_open) and value or nil
  end
  fields.check("a candidate", checked, known)
  local name, device = kind.identify(given)
  name = given.name or name or default_name
  return {
    kind = kind,
    name = name,
    given = plain.copy(given),
    axes = spaces.axes(name, given.space or {}),
    parameters = plain.copy(given.parameters or {}),
    where = given.where,
    device = device,
  }
end

--- Compiles a candidate, and notes what it consists of. Raises an error if it does not build.
---@param candidate kiln.Candidate
---@param venue kiln.Venue
function M.build(candidate, venue)
  local entry, parts = candidate.entrant.kind.build(candidate, venue)
  candidate.entry, candidate.code = entry, parcels.digest(parts)
end

return M
