-- A candidate family is one item of a spec's `candidates`: an implementation with a space of
-- parameters. It is a kiln.jit kernel, a template, a request to a backend, or a plain function.
-- For each of these four kinds, this file says how to check the item, how to build one candidate
-- for a trial, and how to call the winner afterwards.
local backends = require "kiln.engine.backends"
local codegen = require "kiln.base.codegen"
local dispatch = require "kiln.kernel.jit.dispatch"
local engine = require "kiln.engine"
local errors = require "kiln.base.errors"
local fields = require "kiln.tune.fields"
local grouping = require "kiln.engine.grouping"
local kernels = require "kiln.kernel.jit"
local parameters = require "kiln.tune.parameters"
local pickle = require "kiln.pickle"
local plain = require "kiln.base.plain"
local problems = require "kiln.tune.problems"
local shapes = require "kiln.tune.shapes"

local M = {}

local COMMON_FIELDS = { name = "string", space = "table", parameters = "table", where = "function" }

--- A candidate has its family in the field `entrant`, which keeps that name because it is public.
---@class kiln.CandidateFamily
---@field kind kiln.FamilyKind
---@field name string
---@field given table a copy of the item of `candidates`
---@field axes kiln.Axis[] the parameters that vary
---@field parameters table<string, any> the parameters that are fixed
---@field where? function tells whether a point of the space is a candidate
---@field device? string the kind of device that it runs on, if not the CPU

--- All that a trial process needs to run one candidate: either `kernel` or `call` is set. Stored
--- timings are found by a digest of this table, so the names of its fields must not change.
---@class kiln.TrialEntry
---@field kernel? kiln.JitKernel
---@field grid? number[]
---@field keywords? table<string, any> the kernel's arguments, apart from memory
---@field renamed? table<string, string> the argument that a parameter takes, where the names differ
---@field call? function
---@field backend? string set if `call` takes what this backend loads for `request`
---@field request? table
---@field parameters? table<string, any>
---@field digest? string the digest of the artifact, by which the trial knows that it has the same

--- What a candidate is built for.
---@class kiln.TuneTarget
---@field problem kiln.Problem the types and sizes of the session's arguments
---@field mocks table<string, any> the arguments by name, with no memory behind their tensors
---@field device? kiln.Device
---@field lacks_grid? boolean set if the candidate is only built, so that its grid is not evaluated

---@class kiln.FamilyKind
---@field fields table<string, string> the types of the fields that only this kind has
---@field is_open? boolean whether unknown fields are passed on, rather than being errors
---@field identify fun(given: table): string?, string?
---Checks an item, and returns its default name and its kind of device.
---@field build fun(candidate: kiln.Candidate, target: kiln.TuneTarget): kiln.TrialEntry, any
---Builds a candidate. The second result identifies its code, so that an edit is noticed.
---@field bind fun(candidate: kiln.Candidate, problem: kiln.Problem): fun(named: table): any
---Makes the function that runs the winner on arguments by name.

local KINDS = {} -- Each value is a kiln.FamilyKind.

--- Lists the value of each of a kernel's parameters, in order.
---@param entry kiln.TrialEntry one with a kernel
---@param named table<string, any> the problem's arguments
---@return any[]
function M.values_for(entry, named)
  local state = kernels.state_of(entry.kernel)
  local renamed = entry.renamed or {}
  local chosen = plain.copy(entry.keywords or {})
  for name in pairs(state.definition.positions) do
    if type(chosen[name]) == "nil" then chosen[name] = named[renamed[name] or name] end
  end
  return kernels.values_of(state, chosen)
end

--- Compiles the variant of a kernel that a candidate stands for, and completes its entry.
---@param candidate kiln.Candidate
---@param target kiln.TuneTarget
---@param entry kiln.TrialEntry with a kernel and its keywords
---@param grid any
---@return kiln.TrialEntry
---@return any code
local function build_kernel(candidate, target, entry, grid)
  local state = kernels.state_of(entry.kernel)
  local values = M.values_for(entry, target.mocks)
  entry.grid = target.lacks_grid and {} or dispatch.sizes(state, grid, values)
  local artifact, variant = kernels.compile(state, values, target.device)
  local settings = {}
  for _, field in ipairs(state.definition.backend.jit.fields or {}) do
    settings[field] = variant.request[field]
  end
  candidate.artifact = artifact
  candidate.keyed_code =
    pickle.digest { artifact.key, candidate.parameters, entry.keywords, settings }
  entry.digest = artifact.digest
  return entry, { artifact.digest, candidate.parameters, entry.keywords, settings }
end

KINDS.kernel = { fields = { kernel = "table", grid = "number or table or function" } }

function KINDS.kernel.identify(given)
  local definition = kernels.state_of(given.kernel).definition
  if not given.grid then
    errors.raise("usage", "the candidate %s needs a 'grid'", definition.name)
  end
  return definition.name, definition.target.device
end

function KINDS.kernel.build(candidate, target)
  local given = candidate.entrant.given
  local entry = { kernel = given.kernel, keywords = candidate.parameters }
  return build_kernel(candidate, target, entry, given.grid)
end

-- The call of a winning kernel is generated, so that it has no loop and the JIT compiles it into
-- its caller. Each of the values ends in a comma, which the last `nil` absorbs.
local CALL_BY_NAME = [[
local run, launcher, on_stream, fixed, complete, check = ...
return function(a)
  if $is_incomplete then a = complete(a) else check(a) end
  local variant = run(a.stream and on_stream(a.stream) or launcher, $values nil)
  return variant
end]]

function KINDS.kernel.bind(candidate, problem)
  local state = kernels.state_of(candidate.entrant.given.kernel)
  local grid = candidate.entrant.given.grid
  local mocks = problems.mocks(problem)
  local absence_checks = { "false" }
  local values = {}
  for i, parameter in ipairs(state.definition.parameters) do
    local is_fixed = candidate.parameters[parameter.name] ~= nil
    values[i] = ("%s[%q],"):format(is_fixed and "fixed" or "a", parameter.name)
    if not is_fixed and type(mocks[parameter.name]) ~= "nil" then
      table.insert(absence_checks, ('type(a[%q]) == "nil"'):format(parameter.name))
    end
  end
  local function on_stream(stream)
    local placed = type(grid) == "table" and plain.copy(grid) or { grid }
    placed.stream = stream
    return { grid = placed }
  end
  local function complete(named)
    return shapes.complete_and_check(problem, named)
  end
  local chunk = codegen.compile("dispatch", CALL_BY_NAME, {
    is_incomplete = table.concat(absence_checks, " or "),
    values = table.concat(values, " "),
  })
  local check = shapes.checker(problem)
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

--- Describes one of a problem's arguments as a template's `arguments` would.
---@param argument kiln.Argument
---@param value any its mock
---@return table? layout nil for a value that no kernel takes, such as a string
local function template_layout(argument, value)
  local declared = argument.declared
  if declared then
    local strides = shapes.required_strides(argument)
    return { type = argument.type, shape = declared.shape or argument.shape, strides = strides }
  end
  if argument.type then return { type = argument.type } end
  if type(value) == "boolean" then return { type = "i1" } end
  if type(value) ~= "number" then return nil end
  return { type = value % 1 == 0 and "i64" or "fp32" }
end

---@param candidate kiln.Candidate
---@param problem kiln.Problem
---@param mocks table<string, any>
---@return kiln.Instance
local function instantiate(candidate, problem, mocks)
  local spec = plain.copy(candidate.entrant.given)
  spec.template, spec.name, spec.space, spec.where = nil, nil, nil, nil
  spec.parameters = candidate.parameters
  spec.arguments = {}
  for _, argument in ipairs(problem.arguments) do
    spec.arguments[argument.name] = template_layout(argument, mocks[argument.name])
  end
  return candidate.entrant.given.template:instantiate(spec)
end

function KINDS.template.build(candidate, target)
  local instance = instantiate(candidate, target.problem, target.mocks)
  local grid, keywords = instance:bind(target.mocks)
  -- A trial has its own memory, so each mock tensor is replaced by the name of its argument.
  local renamed = {}
  for name, mock in pairs(target.mocks) do
    for keyword, value in pairs(keywords) do
      if rawequal(value, mock) and shapes.is_memory(mock) then
        renamed[keyword] = name
        keywords[keyword] = nil
      end
    end
  end
  local entry = { kernel = instance.kernel, keywords = keywords, renamed = renamed }
  return build_kernel(candidate, target, entry, grid)
end

function KINDS.template.bind(candidate, problem)
  local instance = instantiate(candidate, problem, problems.mocks(problem))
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
    grid = "number or table",
  },
}

function KINDS.backend.identify(given)
  if not (given.request and given.call) then
    errors.raise("usage", "a candidate with a 'backend' needs a 'request' and a 'call'")
  end
  local backend = backends.get(given.backend)
  local name = type(given.request) == "table" and given.request.name or backend.name
  local device = given.device
  if not device and backend.driver then device = backend.name end
  if given.device == "host" then device = nil end
  return name, device
end

--- Makes a candidate's request. A `request` that is a table gets the parameters as `defines`.
---@param candidate kiln.Candidate
---@param mocks table<string, any>
---@return table
local function request_for(candidate, mocks)
  local given = candidate.entrant.given.request
  if type(given) == "function" then return given(plain.copy(candidate.parameters), mocks) end
  local request = plain.copy(given)
  if next(candidate.parameters) then request.defines = plain.copy(given.defines or {}) end
  for name, value in pairs(candidate.parameters) do
    if type(value) == "boolean" then value = value and 1 or 0 end
    if type(value) == "cdata" then value = parameters.show(value) end
    request.defines[name] = value
  end
  return request
end

function KINDS.backend.build(candidate, target)
  local given = candidate.entrant.given
  local request = request_for(candidate, target.mocks)
  local submitted = grouping.by_default(backends.get(given.backend), request)
  candidate.artifact = engine.submit(given.backend, submitted):wait()
  candidate.keyed_code = pickle.digest { candidate.artifact.key, given.call, candidate.parameters }
  local entry = {
    backend = given.backend,
    request = request,
    call = given.call,
    parameters = candidate.parameters,
    digest = candidate.artifact.digest,
  }
  local code = plain.copy(entry)
  entry.grid = given.grid
  return entry, code
end

function KINDS.backend.bind(candidate, problem)
  local call = candidate.entrant.given.call
  local grid = candidate.entrant.given.grid
  local loaded = candidate.artifact:load()
  return function(named)
    return call(loaded, shapes.complete_and_check(problem, named), candidate.parameters, grid)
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
    return call(shapes.complete_and_check(problem, named), candidate.parameters)
  end
end

--- The order matters, because a template has a `backend` too, and a backend's item has a `call`.
---@param given any
---@return kiln.FamilyKind
local function kind_of(given)
  local is_plain = type(given) == "table" and not plain.is_object(given)
  for _, field in ipairs { "kernel", "template", "backend", "call" } do
    if is_plain and given[field] then return KINDS[field] end
  end
  local message = "a candidate is a function, or a table with a 'kernel' and its 'grid', "
    .. "a 'template', a 'backend' or a 'call'"
  return errors.raise("usage", message)
end

---@param given table
---@param kind kiln.FamilyKind
local function check_fields(given, kind)
  local known = plain.copy(COMMON_FIELDS)
  for field, types in pairs(kind.fields) do
    known[field] = types
  end
  local checked = {}
  for field, value in pairs(given) do
    -- A field that is false counts as absent.
    if value and (known[field] or not kind.is_open) then checked[field] = value end
  end
  fields.check("a candidate", checked, known)
end

--- Checks an item of `candidates`, and returns the family that it describes.
---@param given any
---@param default_name string for an item that has no name of its own, such as a function
---@return kiln.CandidateFamily
function M.read(given, default_name)
  if type(given) == "function" then given = { call = given } end
  local kind = kind_of(given)
  check_fields(given, kind)
  local own_name, device = kind.identify(given)
  local name = given.name or own_name or default_name
  return {
    kind = kind,
    name = name,
    given = plain.copy(given),
    axes = parameters.axes(name, given.space or {}),
    parameters = plain.copy(given.parameters or {}),
    where = given.where,
    device = device,
  }
end

--- Builds a candidate, and sets its `entry` and `code`. Raises an error if it does not build.
---@param candidate kiln.Candidate
---@param target kiln.TuneTarget
function M.build(candidate, target)
  local entry, code = candidate.entrant.kind.build(candidate, target)
  candidate.code = pickle.digest(code)
  candidate.entry = entry
end

return M
