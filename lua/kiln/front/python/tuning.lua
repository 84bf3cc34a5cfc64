-- The Lua half of autotuning from Python. The other half is core/python/kiln/_tuning.py.
--
-- Tuning calls a spec's functions with Lua's objects, and Python's functions want dictionaries and
-- arrays. So in place of each function, Python sends an *adapter*:
--
--   { ["\0role"] = the field that it is for, given = the user's function, run = what converts }
--
-- This file makes a Lua function of each adapter, which calls `run` with plain data and has the
-- digest of `given`.
local kiln = require "kiln"

local buffers = require "kiln.tune.buffers"
local callables = require "kiln.front.python.callables"
local callbacks = require "kiln.tune.callbacks"
local core = require "kiln.base.core"
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local kernels = require "kiln.kernel.jit"
local launches = require "kiln.front.python.launches"
local plain = require "kiln.base.plain"
local problems = require "kiln.tune.problems"
local reducers = require "kiln.pickle.reducers"
local shapes = require "kiln.tune.shapes"
local specs = require "kiln.tune.spec"

local M = {}

--- Describes arguments by name as plain data.
---@param named table<string, any>
---@return table arguments has the `scalars`, and the type and layout of each of the `tensors`
local function describe(named)
  local scalars, tensors = {}, {}
  for name, value in pairs(named) do
    if type(value) == "table" and value.what == "tensor" then
      local dtype = dtypes.get(value.type)
      tensors[name] = {
        type = dtype.name,
        code = dtype.dlpack_code,
        size = dtype.size,
        shape = value.shape,
        strides = value.strides,
        read_only = value.read_only,
      }
    else
      scalars[name] = value
    end
  end
  return { scalars = scalars, tensors = tensors }
end

--- Each of these takes an adapter's `run`, and makes the function that tuning calls.
local ROLES = {} ---@type table<string, fun(run: function): function>

ROLES.fill = callbacks.register

function ROLES.grid(run)
  return function(named)
    return run(describe(named))
  end
end

function ROLES.request(run)
  return function(parameters, arguments)
    return run(parameters, describe(arguments))
  end
end

function ROLES.where(run)
  return callbacks.register(function(indexes, arguments)
    return run(indexes, describe(arguments))
  end)
end

function ROLES.reference(run)
  return callbacks.register(function(problem, paths)
    local described = describe(problems.mocks(problem))
    for _, argument in ipairs(problem.arguments) do
      local tensor = described.tensors[argument.name]
      if tensor then
        tensor.path = paths[argument.block]
        tensor.offset = buffers.RED_ZONE + argument.at
      end
    end
    run(described)
  end)
end

--- A search that a Python strategy is making. Python calls `perform`, each time in a new task,
--- and knows a candidate by its name.
---@class kiln.PythonSearch
---@field search? kiln.Search nil once the search is over
---@field by_name table<string, kiln.Candidate> the candidates that Python has been given
---@field families table<kiln.CandidateFamily, integer> the numbers of their families, from 0
---@field family_count integer
---@field failure? any what has ended the search, such as its budget
local PythonSearch = {}
PythonSearch.__index = PythonSearch

--- Describes candidates for Python, which works out their parameters from their indexes. There may
--- be very many, so each field is a list. Only the families that are new to Python are described.
---@param candidates kiln.Candidate[]
---@return table
function PythonSearch:give(candidates)
  local given = { names = {}, families = {}, indexes = {}, new_families = {} }
  for i, candidate in ipairs(candidates) do
    local family = candidate.entrant
    if not self.families[family] then
      self.families[family] = self.family_count
      self.family_count = self.family_count + 1
      local described = { name = family.name, axes = family.axes, parameters = family.parameters }
      table.insert(given.new_families, described)
    end
    given.names[i] = candidate.name
    given.families[i] = self.families[family]
    given.indexes[i] = candidate.index
    self.by_name[candidate.name] = candidate
  end
  return given
end

--- Each of these takes the search, and carries out one of its operations.
local OPERATIONS = {} ---@type table<string, function>

---@param self kiln.PythonSearch
function OPERATIONS.candidates(self)
  return self:give(self.search.candidates)
end

---@param self kiln.PythonSearch
function OPERATIONS.draw(self, stream, count)
  return self:give(self.search[stream](count))
end

---@param self kiln.PythonSearch
function OPERATIONS.near(self, relation, name, parameter)
  return self:give(self.search[relation](self.by_name[name], parameter))
end

---@param self kiln.PythonSearch
function OPERATIONS.measure(self, names)
  local candidates = {}
  for i, name in ipairs(names) do
    candidates[i] = self.by_name[name]
  end
  return self.search.measure(candidates)
end

--- An error of Lua's, such as a spent budget, ends the strategy. It is kept here until then, so
--- that it loses none of its fields.
---@param operation string
---@return any result false if the strategy must end
function PythonSearch:perform(operation, ...)
  if not self.search then errors.raise("usage", "this search is over") end
  local ok, result = pcall(OPERATIONS[operation], self, ...) ---@type boolean, any
  if ok then return result end
  if errors.is_error(result) and result.kind == "python" then error(result, 0) end
  self.failure = self.failure or result
  return false
end

function ROLES.strategy(run)
  return function(search)
    local state = { search = search, by_name = {}, families = {}, family_count = 0 } ---@type table
    local ok, failure =
      pcall(run, setmetatable(state, PythonSearch), search.is_large, search.random())
    state.search = nil
    if not ok then error(failure, 0) end
    if state.failure then error(state.failure, 0) end
  end
end

local originals = setmetatable({}, { __mode = "k" }) ---@type table<function, function>

--- Replaces each adapter in a spec by a function, in place.
---@param value any
---@return any
local function adapt(value)
  if type(value) ~= "table" or plain.is_object(value) then return value end
  local role = value["\0role"]
  if not role then
    for key, item in pairs(value) do
      value[key] = adapt(item)
    end
    return value
  end
  local adapted = ROLES[role](value.run)
  local given = value.given
  originals[adapted] = given
  reducers.add_foreign(adapted, function()
    return callables.digest(given)
  end)
  return adapted
end

M.adapt = adapt

--- A kernel takes a whole number for an integer, even if its argument is declared to be a float.
---@param descriptor table
local function keep_float(descriptor)
  local dtype = dtypes.find(descriptor.type)
  local is_whole = type(descriptor.value) == "number" and descriptor.value % 1 == 0
  if is_whole and dtype and dtype.class == "float" and dtype.is_native then
    if dtype.holds(descriptor.value) then descriptor.value = ffi.new(dtype.c, descriptor.value) end
  end
end

--- Calls a function that runs a session, and returns its results.
---@param take_rows fun(rows: kiln.Row[]) is called before the error, if every candidate has failed
---@param run function
---@return any
---@return any
local function with_rows(take_rows, run, ...)
  local ok, result, other = pcall(run, ...) ---@type boolean, any, any
  if ok then return result, other end
  if errors.is_error(result) and result.rows then take_rows(result.rows) end
  error(result, 0)
end

--- Implements kiln.tune.
---@param spec table
---@param take_rows fun(rows: kiln.Row[]) as for `with_rows`
---@return kiln.Tuning
function M.tune(spec, take_rows)
  for _, descriptor in pairs(spec.arguments) do
    keep_float(descriptor)
  end
  return (with_rows(take_rows, kiln.tune, adapt(spec)))
end

--- Raises an error for a mistake in a spec that will be given its candidates and its name later.
---@param spec table
function M.check_fields(spec)
  if spec.candidates then errors.raise("usage", "a tuned kernel has no field 'candidates'") end
  spec.name = spec.name or "a tuned kernel"
  spec.candidates = { error }
  specs.read(adapt(spec))
end

--- Returns a function that adds any result that it is given to a list, and returns that list.
---@return fun(result: kiln.Tuning?): kiln.Tuning[]
function M.new_results()
  local results = {}
  return function(result)
    results[#results + 1] = result
    return results
  end
end

--- Chooses among candidates for one call, as a tuned kernel does among its own.
---@param spec table whose `arguments` say only what the call does not
---@param call { named: table<string, any>, tuning_key: string, device: kiln.Device }
---@param add_result function from `new_results`
---@param take_rows fun(rows: kiln.Row[]) as for `with_rows`
---@return string name the winner's
function M.tune_call(spec, call, add_result, take_rows)
  spec.devices = spec.devices or { call.device }
  local checked = specs.read(adapt(spec))
  local named = problems.of_call(call.named, spec.arguments)
  local run = require("kiln.tune.tuned_kernels").tune_or_warn
  local tuning, chosen = with_rows(take_rows, run, checked, named, call.tuning_key, call.device)
  add_result(tuning)
  return chosen.name
end

--- Implements kernel.tune.
---@param kernel kiln.JitKernel
---@param spec table
---@return kiln.JitKernel
function M.tune_kernel(kernel, spec)
  return kernel:tune(adapt(spec))
end

--- Returns a grid as the user gave it. That of a tuned kernel's call is in a table with its stream.
---@param grid any
---@return any
local function sizes_of(grid)
  if type(grid) ~= "table" then return originals[grid] or grid end
  return type(grid[1]) == "function" and sizes_of(grid[1]) or { unpack(grid) }
end

--- Says what Python needs in order to call a result's winner. A kiln.jit kernel is launched by
--- Python itself, and for any other winner there is no `kernel`.
---@param tuning table a kiln.Tuning
---@return table
function M.describe_winner(tuning)
  local given = tuning.candidate.entrant.given
  local described = { tensors = {}, scalars = {}, sizes = {}, strided = {}, taken = {} }
  described.parameters = tuning.candidate.parameters
  described.is_template = given.template ~= nil
  if given.kernel then
    described.kernel = given.kernel
    described.grid = sizes_of(given.grid)
    local positions = kernels.state_of(given.kernel).definition.positions
    described.taken = core.flatten { plain.sorted_keys(positions), "device", "stream" }
  end
  for _, argument in ipairs(tuning.tuned_for.arguments) do
    table.insert(argument.block and described.tensors or described.scalars, argument.name)
    if argument.block and not argument.is_dense then
      table.insert(described.strided, argument.name)
    end
    for _, sizes in pairs(argument.declared or {}) do
      for _, size in ipairs(sizes) do
        if type(size) == "string" then table.insert(described.sizes, size) end
      end
    end
  end
  return described
end

--- Checks a call of a result.
---@param tuning table a kiln.Tuning
---@param named table<string, any>
---@return table<string, number> sizes the named sizes that the call leaves to its tensors
function M.check_call(tuning, named)
  local sizes = {}
  for name, value in pairs(shapes.complete_and_check(tuning.tuned_for, named)) do
    if type(named[name]) == "nil" then sizes[name] = value end
  end
  return sizes
end

--- Runs a winner that is no kiln.jit kernel.
---@param tuning table a kiln.Tuning
---@param named table<string, any>
---@param place kiln.PythonPlace
---@return any
function M.call_winner(tuning, named, place)
  local options = {}
  launches.add_place(options, tuning.candidate.entrant.device, place)
  for option, value in pairs(options) do
    if type(named[option]) == "nil" then named[option] = value end
  end
  return tuning(named)
end

---@param tuning kiln.Tuning
---@param count integer
---@return string html
function M.excerpt(tuning, count)
  return require("kiln.tune.html").excerpt(tuning, count)
end

---@param name string a function of kiln.winners
---@return any
function M.winners(name, ...)
  return kiln.winners[name](...)
end

return M
