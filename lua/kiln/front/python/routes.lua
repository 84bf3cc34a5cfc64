-- Lets Python repeat a launch from C, with no Lua and no lock. Every check of an argument, and the
-- choice of a variant, is made in Lua, by the same code as for Lua's own launches. This module then
-- describes the *route* that the launch took, and core/python/native/launchers.c keeps that under
-- the traits of the arguments. Another launch with the same traits follows the route.
--
-- What could make a route stale is given to C as a flag that it reads in each launch: a kernel's
-- `is_hooked`, and a resource's `is_freed`. A launch that depends on anything else has no route.
local ctypes = require "kiln.base.ctypes"
local dtypes = require "kiln.kernel.dtypes"
local ffi = require "ffi"
local kiln = require "kiln"

local M = {}

local DL_OPAQUE_HANDLE = 3 -- This DLDataTypeCode stands for any pointer.
local NO_ARGUMENT = -1
local UINT64, POINTER = ffi.typeof "uint64_t", ffi.typeof "void *"
-- These are in the order of kiln__driver, in core/python/native/routes.h.
local DRIVER_FUNCTIONS = { "launch", "context_id", "push", "pop", "get_device", "set_device" }

--- What a loaded kernel's `native` method returns about the launch that it has just made.
--- docs/reference/backends.md describes it.
---@class kiln.NativeLaunch
---@field name string what errors call the function
---@field address ffi.cdata* the function, or on a GPU its handle
---@field values ffi.cdata* the structure that holds the arguments, in fields named a1, a2 and so on
---@field types (string|ffi.ctype*)[] the type of each of those fields
---@field sources? table<integer, integer> which argument fills each field; by default, its own
---@field divisors? table<integer, integer> a power of two that a field must be a multiple of
---@field gpu? kiln.NativeGpuLaunch

---@class kiln.NativeGpuLaunch
---@field driver table<string, ffi.cdata*> the driver's `native`
---@field context kiln.GpuContext
---@field block integer[]
---@field shared integer

--- Returns an address as an integer.
---@param pointer any
---@return ffi.cdata*
local function address_of(pointer)
  return ffi.cast(UINT64, ffi.cast(POINTER, pointer))
end

--- Returns DLPack's code and bits for a field, or nil if C cannot fill it.
---@param ctype string|ffi.ctype*
---@return integer? code
---@return integer? bits
local function field_type(ctype)
  local described = ctypes.describe(ctype)
  if described.kind == "pointer" then return DL_OPAQUE_HANDLE, 64 end
  local is_number = described.kind == "integer" or described.kind == "float"
  local dtype = (is_number or described.kind == "bool") and dtypes.find(described.name)
  if not dtype then return nil end
  return dtype.dlpack_code, 8 * dtype.size
end

---@param route table
---@param gpu kiln.NativeGpuLaunch
local function add_gpu(route, gpu)
  route.driver = {}
  for i, name in ipairs(DRIVER_FUNCTIONS) do
    route.driver[i] = address_of(gpu.driver[name])
  end
  route.block = gpu.block
  route.shared = gpu.shared
  route.context = address_of(gpu.context.handle)
  route.context_id = gpu.context.id or gpu.context.index
end

---@param byte string
---@return string
local function hexadecimal(byte)
  return ("%02x"):format(byte:byte())
end

--- Returns the route of the launch that a kernel has just made, or nil if C cannot repeat it.
--- core/python/kiln/_calls.pyi describes a route's fields.
---@param loaded table a GPU or Triton kernel, or what a backend's `jit.load` returned
---@param launch table the options of that launch
---@param positions? integer[] the position in Python's call of each argument, if they differ
---@return table?
function M.of_launch(loaded, launch, positions)
  local describe = rawget(loaded, "native") or rawget(getmetatable(loaded) or {}, "native")
  local native = describe and describe(loaded, launch) --[[@as kiln.NativeLaunch?]]
  if not native then return nil end
  local fields = {}
  for i, ctype in ipairs(native.types) do
    local code, bits = field_type(ctype)
    if not code then return nil end
    local position = i ---@type integer?
    if native.sources then position = native.sources[i] end
    if position and positions then position = positions[position] end
    local offset = ffi.offsetof(native.values, "a" .. i)
    local divisor = native.divisors and native.divisors[i] or 1
    fields[i] = { position and position - 1 or NO_ARGUMENT, offset, code, bits, divisor }
  end
  local route = {
    name = native.name,
    ["function"] = address_of(native.address),
    frame = ffi.string(native.values, ffi.sizeof(native.values)):gsub(".", hexadecimal),
    fields = fields,
  }
  if native.gpu then add_gpu(route, native.gpu) end
  return route
end

--- The kernels that Python has defined. No script can reach the tables that they have captured.
local defined = setmetatable({}, { __mode = "k" }) ---@type table<kiln.JitState, true>

--- Defines a kiln.jit kernel from a table that has come from Python.
---@param spec kiln.JitSpec
---@return kiln.JitKernel
function M.define(spec)
  local kernel = kiln.jit(spec)
  local state = M.behind(kernel)
  defined[state] = true
  -- A default that is a fraction gets the type that it would have as an argument from Python.
  for _, parameter in ipairs(state.definition.parameters) do
    local is_fraction = type(parameter.default) == "number" and parameter.default % 1 ~= 0
    local has_type = parameter.family or parameter.constant or state.definition.target.divides_truly
    if is_fraction and not has_type then
      parameter.default = ffi.new("double", parameter.default)
    end
  end
  return kernel
end

--- Returns what is behind a kiln.jit kernel, and behind its tuning if it is tuned.
---@param kernel any
---@return kiln.JitState
---@return kiln.Tuned?
function M.behind(kernel)
  local class = getmetatable(kernel)
  return class.state or class.tuned.state, class.tuned
end

--- Whether a kernel's launches depend only on their arguments. Lua tests in each call that what a
--- kernel has captured is unchanged, and that a default which is memory has not been freed.
---@param state kiln.JitState
---@return boolean
local function is_repeatable(state)
  local classes = require "kiln.kernel.jit.classes"
  local definition = state.definition
  if state.is_hooked[0] or definition.captures.fields[1] and not defined[state] then
    return false
  end
  for _, parameter in ipairs(definition.parameters) do
    local default = parameter.default
    local is_plain = classes.is_constant(default) or tonumber(default)
    if default ~= nil and not is_plain then return false end -- A null pointer equals nil.
  end
  return true
end

--- Returns the route of the call that a kiln.jit kernel has just made, or nil. The route's `chosen`
--- has what tuning has chosen, for a grid function.
---@param kernel kiln.JitKernel
---@param variant kiln.JitVariant what the call returned
---@param grid table what the kernel was indexed with
---@param values table<string, any> the arguments, by name
---@return table?
function M.of_jit_call(kernel, variant, grid, values)
  local state, tuned = M.behind(kernel)
  if not is_repeatable(state) then return nil end
  local positions = {}
  for i, parameter in ipairs(variant.parameters) do
    if parameter.passed then table.insert(positions, i) end
  end
  local route = M.of_launch(assert(variant.loaded), assert(variant.launch), positions)
  if route and tuned then
    route.chosen = require("kiln.tune.tuned_kernels").chosen(tuned, grid, values)
  end
  return route
end

--- Returns what C needs to read the calls of a kiln.jit kernel: the names of its parameters and of
--- the backend's keywords, the names of those whose values choose a variant, and its flag.
---@param kernel kiln.JitKernel
---@return { names: string[], exact: string[], is_hooked: ffi.cdata* }
function M.describe_jit(kernel)
  local state, tuned = M.behind(kernel)
  local described = { names = {}, exact = {}, is_hooked = address_of(state.is_hooked) }
  for i, parameter in ipairs(state.definition.parameters) do
    described.names[i] = parameter.name
    if parameter.constant or tuned and tuned.roles[i] == "value" then
      table.insert(described.exact, parameter.name)
    end
  end
  return described
end

-- Contexts and elements are never freed, so their addresses are never reused.
local identities = {} ---@type table<string, integer>
local identity_count = 0

--- Describes a device, a buffer or a stream, or returns nil for any other object. Two resources
--- have the same identity if Lua's checks can tell them apart only by their handles.
---@param object table
---@return any[]? description the identity, the handle, the address of `is_freed`, and the index of
---the device if PyTorch's streams suit it, or else -1
function M.describe_resource(object)
  local what = rawget(getmetatable(object), "what")
  local is_device = not what and rawget(object, "driver") and rawget(object, "context")
  if not (is_device or what == "buffer" or what == "stream") then return nil end
  local device = is_device and object or object.device
  local context = device.context
  local key = ("%s %p %p"):format(what or "device", context, object.element or context)
  if not identities[key] then
    identity_count = identity_count + 1
    identities[key] = identity_count
  end
  object.is_freed = object.is_freed or ffi.new("bool[1]", type(object.handle) == "nil")
  local index = device.kind == "opencl" and -1 or device.index
  return { identities[key], address_of(object.handle), address_of(object.is_freed), index }
end

return M
