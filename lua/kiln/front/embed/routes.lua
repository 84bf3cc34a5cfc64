-- Lets a C or Python host repeat a launch with no Lua and no lock. Every check of an argument, and
-- the choice of a variant, is made in Lua, by the same code as for Lua's own launches. This module
-- then describes the *route* that the launch took, and the host's launcher keeps that under the
-- traits of the arguments. Another launch with the same traits follows the route.
--
-- What could make a route stale is given to C as a flag that it reads in each launch: a kernel's
-- `is_hooked`, and a resource's `is_freed`. A launch that depends on anything else has no route.
local calls = require "kiln.load.calls"
local core = require "kiln.base.core"
local ctypes = require "kiln.base.ctypes"
local dtypes = require "kiln.kernel.dtypes"
local ffi = require "ffi"

local M = {}

local DL_OPAQUE_HANDLE = 3 -- This DLDataTypeCode stands for any pointer.
local NO_ARGUMENT = -1
local UINT64, POINTER = ffi.typeof "uint64_t", ffi.typeof "void *"
-- These are in the order of kiln__driver, in core/launch/routes.h.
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
function M.address_of(pointer)
  return ffi.cast(UINT64, ffi.cast(POINTER, pointer))
end

local word = ffi.new "uint64_t[1]"

--- Returns the 8 bytes of an address or an id.
---@param value any
---@return string
local function bytes_of(value)
  word[0] = M.address_of(value)
  return ffi.string(word, 8)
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

---@param route any[]
---@param gpu kiln.NativeGpuLaunch
local function add_gpu(route, gpu)
  local driver = {}
  for i, name in ipairs(DRIVER_FUNCTIONS) do
    driver[i] = bytes_of(gpu.driver[name])
  end
  table.insert(route, table.concat(driver))
  table.insert(route, bytes_of(gpu.context.handle))
  table.insert(route, bytes_of(gpu.context.id or gpu.context.index))
  for i = 1, 3 do
    table.insert(route, tonumber(gpu.block[i]))
  end
  table.insert(route, tonumber(gpu.shared))
end

--- Whether a value is launched by its method `launch`, as a GPU or Triton kernel is.
---@param value any
---@return boolean
function M.is_kernel(value)
  local class = type(value) == "table" and getmetatable(value)
  return type(class) == "table" and (rawget(value, "launch") or rawget(class, "launch")) ~= nil
end

--- Returns the route of the launch that a kernel has just made, or nil if C cannot repeat it.
--- core/launch/routes.h describes its encoding.
---@param loaded table a GPU or Triton kernel, or what a backend's `jit.load` returned
---@param launch table the options of that launch
---@param positions? integer[] the position in the host's call of each argument, if they differ
---@return string?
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
  local frame = ffi.string(native.values, ffi.sizeof(native.values))
  local route =
    { native.name, bytes_of(native.address), bytes_of(calls.catch_address), frame, fields }
  if native.gpu then add_gpu(route, native.gpu) end
  return core.encode(route)
end

--- The kernels whose captured tables no script can reach, such as those that Python has defined.
M.has_fixed_captures = setmetatable({}, { __mode = "k" }) ---@type table<kiln.JitState, true>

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
  if state.is_hooked[0] or definition.captures.fields[1] and not M.has_fixed_captures[state] then
    return false
  end
  for _, parameter in ipairs(definition.parameters) do
    local default = parameter.default
    local is_plain = classes.is_constant(default) or tonumber(default)
    if default ~= nil and not is_plain then return false end -- A null pointer equals nil.
  end
  return true
end

--- Returns the route of the call that a kiln.jit kernel has just made, or nil.
---@param kernel kiln.JitKernel
---@param variant kiln.JitVariant what the call returned
---@return string?
function M.of_jit_call(kernel, variant)
  if not is_repeatable((M.behind(kernel))) then return nil end
  local positions = {}
  for i, parameter in ipairs(variant.parameters) do
    if parameter.passed then table.insert(positions, i) end
  end
  return M.of_launch(assert(variant.loaded), assert(variant.launch), positions)
end

--- Says for each parameter and keyword of a kiln.jit kernel whether its value chooses a variant.
---@param state kiln.JitState
---@param tuned kiln.Tuned?
---@return boolean[]
function M.exactness(state, tuned)
  local is_exact = {}
  for i, parameter in ipairs(state.definition.parameters) do
    is_exact[i] = (parameter.constant or tuned and tuned.roles[i] == "value") and true or false
  end
  return is_exact
end

return M
