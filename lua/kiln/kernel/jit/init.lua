-- Implements kiln.jit: a kernel is written once, and each call runs a *variant* of it that is
-- specialised to the call's arguments. docs/guides/jit.md is the user's guide.
--
--   definitions.lua      checks what kiln.jit is given; captures.lua records the helpers
--   dispatch.lua         generates the code that finds a known variant and launches it
--   classes.lua          sorts an argument into the class that a variant is specialised on
--   specializations.lua  describes a call's classes as plain data, which can be saved
--   variants.lua         builds and loads the variant for a specialisation
--
-- This file has the kernel object and its methods, and what dispatch does when it finds no variant.
local backends = require "kiln.engine.backends"
local callers = require "kiln.kernel.device.callers"
local captures = require "kiln.kernel.jit.captures"
local definitions = require "kiln.kernel.jit.definitions"
local dispatch = require "kiln.kernel.jit.dispatch"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local futures = require "kiln.async.futures"
local plain = require "kiln.base.plain"
local specializations = require "kiln.kernel.jit.specializations"
local tasks = require "kiln.async.tasks"
local variants = require "kiln.kernel.jit.variants"

local M = {}

local HOOKS = { "before_run", "before_compile", "after_compile", "before_launch", "after_launch" }

--- A place where a kernel runs, which is the host or one device, and the kernel's variants for it.
---@class kiln.JitPlace
---@field kind string "host", or a kind of device
---@field index? integer the device's
---@field device? kiln.Device
---@field tree table the variants that calls have used: see dispatch.lua
---@field futures table<string, kiln.Future> each variant's build, by its specialisation's hash

--- What is behind a kernel object.
---@class kiln.JitState
---@field definition kiln.JitDefinition
---@field spec kiln.JitSpec a copy of what the kernel was defined from
---@field host? kiln.JitPlace the only place, if the kernel runs on the host
---@field driver? kiln.Driver
---@field places table<any, kiln.JitPlace> by device context; `none` is for building with no device
---@field hooks table<string, function[]> by event; an event with no hooks is absent
---@field is_hooked any a C flag for whether each call has hooks, which other threads may read
---@field built table<string, kiln.Specialization> what `save` writes, by hash
---@field variants kiln.JitVariant[] those built so far, in order
---@field run function dispatches a call that has a value for each parameter and keyword

--- The functions that generated dispatch code calls, for whatever it does not do itself.
local slow = {}
M.slow = slow

---@param kind string
---@param device? kiln.Device
---@return kiln.JitPlace
local function new_place(kind, device)
  return { kind = kind, index = device and device.index, device = device, tree = {}, futures = {} }
end

---@param state kiln.JitState
---@return string kind of the devices that the kernel runs on
local function device_kind(state)
  return state.definition.target.device --[[@as string]]
end

--- Adds the place for a device that the kernel has not yet run on.
---@param state kiln.JitState
---@param device any
---@return kiln.JitPlace
local function add_place(state, device)
  local kind = device_kind(state)
  if type(device) ~= "table" or device.kind ~= kind or not device.context then
    local format = "%s runs on a %s device, as kiln.device.open gives"
    errors.raise("usage", format, state.definition.name, kind)
  end
  state.places[device.context] = new_place(kind, device)
  return state.places[device.context]
end

--- Finds where a launch runs: on the grid's device, or its stream's, or else the current device.
---@param state kiln.JitState
---@param grid any
---@return kiln.JitPlace
function slow.locate(state, grid)
  if type(grid) == "table" then
    local device = grid.device or type(grid.stream) == "table" and grid.stream.device
    if device then
      return type(device) == "table" and state.places[device.context] or add_place(state, device)
    end
  end
  if not state.driver then state.driver = backends.get(device_kind(state)).driver() end
  return state.places[callers.context(state.driver)]
    or add_place(state, require("kiln.kernel.device").open(device_kind(state)))
end
jit.on(slow.locate)

--- Finds the place to build for. Building needs no device if the kernel names its architecture.
---@param state kiln.JitState
---@param device? kiln.Device by default the current device, if there is one
---@return kiln.JitPlace
local function place_to_build(state, device)
  if state.host then return state.host end
  if type(device) == "table" and device.driver and not device.context then
    return new_place(device.kind, device) -- Tuning builds for a device that it has not opened.
  end
  local ok, result = pcall(slow.locate, state, { device = device })
  if ok then return result end
  if not errors.is_error(result) or result.kind ~= "device" then error(result, 0) end
  state.places.none = state.places.none or new_place(device_kind(state))
  return state.places.none
end

--- Returns a call's arguments by position.
---@param state kiln.JitState
---@param ... any the arguments, or one table that has them by position or by name
---@return any[]
function slow.bind(state, ...)
  local definition = state.definition
  local given = { ... }
  if type(given[1]) == "table" and not getmetatable(given[1]) and table.maxn(given) == 1 then
    given = given[1]
  end
  local values = {}
  for key, value in pairs(given) do
    local position = type(key) == "number" and key or definitions.position_of(definition, key)
    if position == key and not (key >= 1 and key <= definition.count) then
      local format = "%s takes %d arguments, and was given more"
      errors.raise("usage", format, definition.name, definition.count)
    elseif type(values[position]) ~= "nil" then
      local name = definition.parameters[position].name
      errors.raise("usage", "%s was given '%s' twice", definition.name, name)
    end
    values[position] = value
  end
  return values
end

--- Returns a call's arguments by position, with defaults for those that are left out.
---@param state kiln.JitState
---@param ... any the arguments, or one table that has them by position or by name
---@return any[]
function M.values_of(state, ...)
  local values = slow.bind(state, ...)
  for i, parameter in ipairs(state.definition.parameters) do
    if type(values[i]) == "nil" then values[i] = parameter.default end
  end
  return values
end

--- Raises the error for a helper or a captured constant that has changed.
---@param state kiln.JitState
function slow.check_captures(state)
  captures.check(state.definition.captures)
end

--- Calls all of an event's hooks, and returns false if any of them does.
---@param state kiln.JitState
---@param event string
---@param details table what each hook is given
---@return boolean
local function emit(state, event, details)
  local is_allowed = true
  for _, hook in ipairs(state.hooks[event] or {}) do
    if hook(details) == false then is_allowed = false end
  end
  return is_allowed
end

---@param state kiln.JitState
---@param values any[] the arguments by position
function slow.before_run(state, values)
  emit(state, "before_run", dispatch.by_name(state.definition, values))
end

--- Calls the hooks that come before a launch or after it.
---@param state kiln.JitState
---@param event "before_launch"|"after_launch"
---@param variant kiln.JitVariant
---@param values any[] the arguments by position
function slow.call_hooks(state, event, variant, values)
  -- All launches of a variant share one table, and a hook may launch the variant too.
  local launch = variant.launch --[[@as table]]
  local saved = { grid = { unpack(launch.grid) }, stream = launch.stream, device = launch.device }
  emit(state, event, {
    variant = variant,
    grid = { unpack(launch.grid) },
    stream = launch.stream,
    arguments = dispatch.by_name(state.definition, values),
  })
  launch.grid = saved.grid
  launch.stream = saved.stream
  launch.device = saved.device
end

--- Builds and loads a variant, between the compile hooks.
---@param state kiln.JitState
---@param specialization kiln.Specialization
---@param hash string the specialisation's
---@param device? kiln.Device
---@param is_early? boolean as for `submit`
---@return kiln.JitVariant
local function build(state, specialization, hash, device, is_early)
  local variant = variants.describe(state.definition, specialization, device)
  variant.may_have_company = is_early
  if not emit(state, "before_compile", variant) then
    local format = "%s has no variant for these arguments, and a hook forbids building one"
    errors.raise("miss", format, variant.name)
  end
  variants.build(state.definition, variant, state.variants)
  state.built[hash] = specialization
  emit(state, "after_compile", variant)
  return variant
end

--- Returns a future of a variant. All callers share one build, so each gets a future of its own
--- that it may cancel. A build that fails is forgotten, so that the next caller tries again.
---@param state kiln.JitState
---@param place kiln.JitPlace
---@param specialization kiln.Specialization
---@param is_early? boolean whether no call is waiting for the variant, so that it may join a group
---@return kiln.Future
local function submit(state, place, specialization, is_early)
  local hash = plain.hash(specialization)
  local shared = place.futures[hash]
    or tasks.start(build, state, specialization, hash, place.device, is_early)
  shared.starter = nil -- The build belongs to no task, so none cancels it.
  place.futures[hash] = shared
  return tasks.start(function()
    local variant, failure = shared:try()
    if variant then return variant end
    if place.futures[hash] == shared then place.futures[hash] = nil end
    error(failure, 0)
  end)
end

--- Waits for the variant that a call needs, and puts it where dispatch will find it next time.
---@param state kiln.JitState
---@param place kiln.JitPlace
---@param values any[] the arguments by position
---@return kiln.JitVariant
function slow.specialize(state, place, values)
  local specialization = specializations.of_values(state.definition, values, place)
  local variant = submit(state, place, specialization):wait()
  dispatch.insert(state.definition, place, values, variant)
  if place.device then callers.rejoin() end
  return variant
end

--- A kernel. Indexing it with a grid gives a function of its arguments.
---@class kiln.JitKernel
---@field [number|table|function] fun(...): kiln.JitVariant
---@field tune fun(self: kiln.JitKernel, spec: kiln.TunedSpec): kiln.JitKernel added by kiln.lua
local Kernel = {}

--- The methods of every kernel, to which a higher layer may add.
M.methods = Kernel

--- Returns what is behind a kernel, or raises an error for any other value.
---@param kernel any
---@return kiln.JitState
function M.state_of(kernel)
  local class = getmetatable(kernel)
  return type(class) == "table" and class.state
    or errors.raise("usage", "expected a kernel from kiln.jit; call its methods with a colon")
end

--- Builds the variant for some arguments, without launching it.
---@param ... any the arguments, as in a call. A type's name, such as "*fp32", may stand for any.
---@return kiln.Future variant
function Kernel:warm(...)
  local state = M.state_of(self)
  local place = place_to_build(state)
  local values = M.values_of(state, ...)
  return submit(state, place, specializations.of_values(state.definition, values, place), true)
end

--- Compiles the variant for some arguments. Nothing is loaded, so none of the kernel's code runs.
---@param state kiln.JitState
---@param values any[] one for each parameter
---@param device? kiln.Device by default the current device, if there is one
---@return kiln.Artifact
---@return kiln.JitVariant
function M.compile(state, values, device)
  local definition = state.definition
  local place = place_to_build(state, device)
  local specialization = specializations.of_values(definition, values, place)
  local variant = variants.describe(definition, specialization, place.device)
  variant.may_have_company = true
  return variants.compile(definition, variant), variant
end

--- Returns the specialisations that the kernel has built, as JSON for `preload`.
---@return string
function Kernel:save()
  local state = M.state_of(self)
  local list = {}
  for i, hash in ipairs(plain.sorted_keys(state.built)) do
    list[i] = state.built[hash]
  end
  return specializations.encode(state.definition, list)
end

--- Builds saved specialisations in parallel.
---@param json string what `save` returned, in this process or another
---@param device? kiln.Device the device to build for; by default the current one
---@return kiln.Future variants a future of the list of variants
function Kernel:preload(json, device)
  if type(json) ~= "string" then
    errors.raise("usage", "preload takes the JSON that kernel:save() gives")
  end
  local state = M.state_of(self)
  local builds = {}
  for i, specialization in ipairs(specializations.decode(state.definition, json)) do
    builds[i] = submit(state, place_to_build(state, device), specialization, true)
  end
  return tasks.start(futures.wait, builds)
end

--- Replaces an event's hooks. A list is never changed, because one of its hooks may be running.
---@param state kiln.JitState
---@param event string
---@param list function[]
local function set_hooks(state, event, list)
  local hooks = state.hooks
  hooks[event] = list[1] and list or nil
  state.is_hooked[0] = (hooks.before_run or hooks.before_launch or hooks.after_launch) ~= nil
end

--- Adds a hook, which is called at each such event.
---@param event "before_run"|"before_compile"|"after_compile"|"before_launch"|"after_launch"
---@param hook fun(details: table): boolean? may return false from `before_compile`, to forbid that
---@return fun() remove a function that removes the hook
function Kernel:on(event, hook)
  local state = M.state_of(self)
  if not plain.contains(HOOKS, event) then
    errors.unknown("there is no hook", event, HOOKS)
  elseif type(hook) ~= "function" then
    errors.raise("usage", "a hook is a function")
  end
  local list = { unpack(state.hooks[event] or {}) }
  table.insert(list, hook)
  set_hooks(state, event, list)
  return function()
    local others = {}
    for _, other in ipairs(state.hooks[event] or {}) do
      if other ~= hook then table.insert(others, other) end
    end
    set_hooks(state, event, others)
  end
end

--- Makes an object that is called as `object[grid](...)`. The object weakly keeps the *launcher*
--- that each grid gives, so that indexing it with the same grid again allocates nothing.
---@param name string the kernel's, for messages
---@param call function gets the launcher, which is a table with the `grid`, and then the arguments
---@param methods table<string, function>
---@param state? kiln.JitState what `state_of` returns for the object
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
    -- Neither nil nor NaN can be a key. The call reports such a grid.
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
  Launcher.launches = setmetatable({}, class) -- kiln.memo takes a launcher's digest from this.
  return Launcher.launches
end

--- Defines a kernel. Nothing is built until the kernel is called or warmed.
---@param spec kiln.JitSpec
---@return kiln.JitKernel
function M.define(spec)
  local definition = definitions.read(spec)
  local state = {
    definition = definition,
    spec = plain.deep_copy(spec),
    places = {},
    hooks = {},
    is_hooked = ffi.new "bool[1]",
    built = {},
    variants = {},
  }
  if not definition.target.device then state.host = new_place "host" end
  local call, run = dispatch.new(state --[[@as kiln.JitState]], slow)
  state.run = run
  return M.indexable(definition.name, call, Kernel, state --[[@as kiln.JitState]])
end

return M
