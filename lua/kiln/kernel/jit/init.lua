-- kiln.jit: kernels that are written once, and specialised to the arguments of each call.
local backends = require "kiln.engine.backends"
local captures = require "kiln.kernel.jit.captures"
local definitions = require "kiln.kernel.jit.definitions"
local dispatch = require "kiln.kernel.jit.dispatch"
local errors = require "kiln.base.errors"
local futures = require "kiln.async.futures"
local plain = require "kiln.base.plain"
local specializations = require "kiln.kernel.jit.specializations"
local tasks = require "kiln.async.tasks"
local variants = require "kiln.kernel.jit.variants"

local M = {}

local HOOKS = { "before_run", "before_compile", "after_compile", "before_launch", "after_launch" }

--- The variants for the host, or for one device.
---@class kiln.JitPlace
---@field kind string
---@field index? integer
---@field device? kiln.Device
---@field tree table
---@field futures table<string, kiln.Future> by the hash of the specialisation

---@class kiln.JitState
---@field definition kiln.JitDefinition
---@field spec kiln.JitSpec a copy of what it was defined from
---@field host? kiln.JitPlace if that is where it runs
---@field driver? kiln.Driver
---@field places table<any, kiln.JitPlace> by context
---@field hooks table<string, function[]>
---@field built table<string, kiln.Specialization>
---@field variants kiln.JitVariant[]
---@field run function

local slow = {}
M.slow = slow

---@param kind string
---@param device? kiln.Device
---@return kiln.JitPlace
local function new_place(kind, device)
  return { kind = kind, index = device and device.index, device = device, tree = {}, futures = {} }
end

---@param state kiln.JitState
---@param device any
---@return kiln.JitPlace
local function add_place(state, device)
  local kind = state.definition.target.device --[[@as string]]
  if type(device) ~= "table" or device.kind ~= kind or not device.context then
    errors.raise(
      "usage",
      "%s runs on a %s device, as kiln.device.open gives",
      state.definition.name,
      kind
    )
  end
  state.places[device.context] = new_place(kind, device)
  return state.places[device.context]
end

--- Where a launch runs: on the grid's device, or its stream's, or else the current one.
---@param state kiln.JitState
---@param grid any
---@return kiln.JitPlace
function slow.locate(state, grid)
  local kind = state.definition.target.device --[[@as string]]
  local stream = type(grid) == "table" and grid.stream
  local device = type(grid) == "table" and grid.device or type(stream) == "table" and stream.device
  if device then
    return type(device) == "table" and state.places[device.context] or add_place(state, device)
  end
  state.driver = state.driver or backends.get(kind).driver()
  return state.places[state.driver.current()]
    or add_place(state, require("kiln.kernel.device").open(kind))
end
jit.on(slow.locate)

--- Compiling needs no device, if the kernel names its architecture.
---@param state kiln.JitState
---@param device? kiln.Device
---@return kiln.JitPlace
local function place_to_build(state, device)
  if state.host then return state.host end
  local ok, place = pcall(slow.locate, state, { device = device })
  if ok then return place end
  if not errors.is_error(place) or place.kind ~= "device" then error(place, 0) end
  state.places.none = state.places.none
    or new_place(state.definition.target.device --[[@as string]])
  return state.places.none
end

--- The values by position, from a list of arguments or from one table with keywords.
---@param state kiln.JitState
---@return any[]
function slow.bind(state, ...)
  local definition, given, values = state.definition, { ... }, {}
  if type(given[1]) == "table" and not getmetatable(given[1]) and table.maxn(given) == 1 then
    given = given[1]
  end
  for key, value in pairs(given) do
    local position = type(key) == "number" and key or definitions.position_of(definition, key)
    if position == key and not (key >= 1 and key <= definition.count) then
      errors.raise(
        "usage",
        "%s takes %d arguments, and was given more",
        definition.name,
        definition.count
      )
    elseif type(values[position]) ~= "nil" then
      errors.raise(
        "usage",
        "%s was given '%s' twice",
        definition.name,
        definition.parameters[position].name
      )
    end
    values[position] = value
  end
  return values
end

--- The same, with defaults for those that are left out.
---@param state kiln.JitState
---@return any[]
function M.values_of(state, ...)
  local values = slow.bind(state, ...)
  for i, parameter in ipairs(state.definition.parameters) do
    if type(values[i]) == "nil" then values[i] = parameter.default end
  end
  return values
end

---@param state kiln.JitState
function slow.check(state)
  captures.check(state.definition.captures)
end

--- Returns false if any hook does.
---@param state kiln.JitState
---@param event string
---@param details table
---@return boolean
local function call_hooks(state, event, details)
  local agreed = true
  for _, hook in ipairs(state.hooks[event] or {}) do
    agreed = hook(details) ~= false and agreed
  end
  return agreed
end

---@param state kiln.JitState
---@param values any[]
function slow.before_run(state, values)
  call_hooks(state, "before_run", dispatch.by_name(state.definition, values))
end

---@param state kiln.JitState
---@param event string
---@param variant kiln.JitVariant
---@param values any[]
function slow.tell(state, event, variant, values)
  local launch = variant.launch --[[@as table]]
  local grid, stream, device = { unpack(launch.grid) }, launch.stream, launch.device
  local arguments = dispatch.by_name(state.definition, values)
  call_hooks(
    state,
    event,
    { variant = variant, grid = { unpack(grid) }, stream = stream, arguments = arguments }
  )
  -- A hook may have launched it too.
  launch.grid, launch.stream, launch.device = grid, stream, device
end

---@param state kiln.JitState
---@param specialization kiln.Specialization
---@param id string
---@param device? kiln.Device
---@return kiln.JitVariant
local function build(state, specialization, id, device)
  local variant = variants.describe(state.definition, specialization, device)
  if not call_hooks(state, "before_compile", variant) then
    errors.raise(
      "miss",
      "%s has no variant for these arguments, and a hook forbids building one",
      variant.name
    )
  end
  variants.build(state.definition, variant, state.variants)
  state.built[id] = specialization
  call_hooks(state, "after_compile", variant)
  return variant
end

--- A future of a variant. Callers share it, so none may cancel it; one that fails is tried again.
---@param state kiln.JitState
---@param place kiln.JitPlace
---@param specialization kiln.Specialization
---@return kiln.Future
local function submit(state, place, specialization)
  local id = plain.hash(specialization)
  local shared = place.futures[id] or tasks.start(build, state, specialization, id, place.device)
  place.futures[id], shared.starter = shared, nil
  return tasks.start(function()
    local variant, failure = shared:try()
    if not variant and place.futures[id] == shared then place.futures[id] = nil end
    return variant or error(failure, 0)
  end)
end

---@param state kiln.JitState
---@param place kiln.JitPlace
---@param values any[]
---@return kiln.JitVariant
function slow.specialize(state, place, values)
  local variant =
    submit(state, place, specializations.of_values(state.definition, values, place)):wait()
  dispatch.plant(state.definition, place, values, variant)
  return variant
end

--- Indexing it with a grid gives a function of its arguments.
---@class kiln.JitKernel
---@field [number|table|function] fun(...): kiln.JitVariant
---@field tune fun(self: kiln.JitKernel, spec: kiln.TunedSpec): kiln.JitKernel added by kiln.lua
local Kernel = {}

--- The methods of every kernel, to which a higher layer may add.
M.methods = Kernel

---@param kernel any
---@return kiln.JitState
function M.state_of(kernel)
  local class = getmetatable(kernel)
  return type(class) == "table" and class.state
    or errors.raise("usage", "expected a kernel from kiln.jit; call its methods with a colon")
end

--- Builds the variant for some arguments, without launching it. A type's name may stand for any.
---@return kiln.Future
function Kernel:warm(...)
  local state = M.state_of(self)
  local place = place_to_build(state)
  return submit(
    state,
    place,
    specializations.of_values(state.definition, M.values_of(state, ...), place)
  )
end

--- Compiles the variant for some arguments. Nothing is loaded, so none of its code runs.
---@param state kiln.JitState
---@param values any[] one for each parameter
---@param device? kiln.Device
---@return kiln.Artifact
---@return kiln.JitVariant
function M.compile(state, values, device)
  local definition, place = state.definition, place_to_build(state, device)
  local specialization = specializations.of_values(definition, values, place)
  local variant = variants.describe(definition, specialization, place.device)
  return variants.compile(definition, variant), variant
end

--- The specialisations that it has built, as JSON.
---@return string
function Kernel:save()
  local state, list = M.state_of(self), {}
  for i, id in ipairs(plain.sorted_keys(state.built)) do
    list[i] = state.built[id]
  end
  return specializations.encode(state.definition, list)
end

--- Builds saved specialisations in parallel. The future's result is a list of their variants.
---@param json string
---@param device? kiln.Device
---@return kiln.Future
function Kernel:preload(json, device)
  if type(json) ~= "string" then
    errors.raise("usage", "preload takes the JSON that kernel:save() gives")
  end
  local state, list = M.state_of(self), {}
  for i, specialization in ipairs(specializations.decode(state.definition, json)) do
    list[i] = submit(state, place_to_build(state, device), specialization)
  end
  return tasks.start(futures.wait, list)
end

--- Adds a hook. Returns a function that removes it.
---@param event "before_run"|"before_compile"|"after_compile"|"before_launch"|"after_launch"
---@param hook fun(details: table): boolean?
---@return fun()
function Kernel:on(event, hook)
  local hooks = M.state_of(self).hooks
  if not plain.contains(HOOKS, event) then
    errors.unknown("there is no hook", event, HOOKS)
  elseif type(hook) ~= "function" then
    errors.raise("usage", "a hook is a function")
  end
  hooks[event] = { unpack(hooks[event] or {}) }
  table.insert(hooks[event], hook)
  return function()
    local others = {}
    for _, each in ipairs(hooks[event] or {}) do
      if each ~= hook then others[#others + 1] = each end
    end
    hooks[event] = others[1] and others or nil
  end
end

--- An object that is indexed with a grid, and then called. What each grid gave is kept in it,
--- weakly, so that asking again makes nothing.
---@param name string
---@param call function gets a table with the `grid`, and the arguments
---@param methods table<string, function>
---@param state? kiln.JitState
---@return any
function M.indexable(name, call, methods, state)
  local Launcher = { __call = call }
  local class = { __mode = "kv", state = state }
  function class.__index(kernel, grid)
    if type(grid) == "string" then
      return methods[grid] or errors.unknown("a kernel has no method", grid, methods)
    end
    dispatch.check_grid(grid)
    local launcher = setmetatable({ grid = grid }, Launcher)
    if grid and grid == grid then rawset(kernel, grid, launcher) end
    return launcher
  end
  jit.on(class.__index)
  function class.__call()
    errors.raise("usage", "a kernel is called with a grid, as in %s[grid](...)", name)
  end
  function class.__tostring()
    return "kiln kernel " .. name
  end
  return setmetatable({}, class)
end

---@param spec kiln.JitSpec
---@return kiln.JitKernel
function M.define(spec)
  local definition = definitions.read(spec)
  local state = { definition = definition, places = {}, hooks = {}, built = {}, variants = {} }
  state.spec = plain.deep_copy(spec)
  state.host = not definition.target.device and new_place "host" or nil
  local call, run = dispatch.caller(state --[[@as kiln.JitState]], slow)
  state.run = run
  return M.indexable(definition.name, call, Kernel, state --[[@as kiln.JitState]])
end

return M
