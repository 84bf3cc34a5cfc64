-- Prepares a Lua value for Python. Plain data passes as it is. An object cannot, so a handle takes
-- its place, and Python makes a proxy from the handle:
--
--   { ["\0kind"] = kind, index = the object's number, descriptor = what the proxy needs to know }
--
-- A value that is itself an object has no index, because the job of the call stands for it.
-- The kind picks a subclass of Proxy in core/python/kiln. No ordinary table has the key "\0kind".
-- The kinds "float" and "complex" have no proxy: they are numbers that kiln.h would change.
local artifacts = require "kiln.engine.artifacts"
local callables = require "kiln.front.python.callables"
local ctypes = require "kiln.base.ctypes"
local dtypes = require "kiln.kernel.dtypes"
local ffi = require "ffi"
local library = require "kiln.load.library"
local marks = require "kiln.front.python.marks"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"
local routes = require "kiln.front.embed.routes"
local signatures = require "kiln.base.signatures"
local values = require "kiln.front.embed.values"

local M = {}

-- These are the DLDataTypeCodes of what a pointer may point to, although kiln has no dtype for it.
local DL_FLOAT, DL_OPAQUE_HANDLE = 2, 3

--- A parameter or a result, as core/python/native/arguments.h needs it.
---@class kiln.PythonType
---@field text string the declaration
---@field depth integer how many pointers lead to the element
---@field code integer the element's DLDataTypeCode
---@field bits integer the element's width; 0 for void, and for a type that cannot be checked
---@field is_const boolean whether the element is const

---@param element kiln.CType
---@return kiln.Dtype?
local function dtype_of(element)
  return element.kind == "enum" and dtypes.get "int" or dtypes.of_ctype(element)
end

--- Returns DLPack's code and bits for a type. No array has the type that stands for a function, so
--- an array is never taken for a function pointer.
---@param element kiln.CType
---@return integer code
---@return integer bits
local function dlpack_type(element)
  if element.kind == "function" then return DL_OPAQUE_HANDLE, 64 end
  if element.name == "long double" then return DL_FLOAT, 128 end
  local dtype = dtype_of(element)
  if not (dtype and dtype.dlpack_code) then return 0, 0 end
  return dtype.dlpack_code, 8 * dtype.size
end

local FUNCTION = { kind = "function", is_const = true } ---@type kiln.CType

--- The FFI cannot parse a named declarator such as "x[4]" or "(*f)(int)", so that is cut off.
---@param declaration string
---@return kiln.CType element
---@return integer depth
local function parse(declaration)
  if declaration:find "%)$" then return FUNCTION, 1 end
  local described = ctypes.describe((signatures.type_of(declaration:match "^[^%[(]*")))
  local element, depth = ctypes.innermost(described)
  local is_array = described.kind == "array" or declaration:find "%["
  return element, is_array and depth + 1 or depth
end

---@param declaration string
---@return kiln.PythonType? type nil unless it is void, a pointer or a number that fits in a word
local function describe_type(declaration)
  local element, depth = parse(declaration)
  local dtype = dtype_of(element)
  if depth == 0 and element.kind ~= "void" and not (dtype and dtype.is_native) then return nil end
  local code, bits = dlpack_type(element)
  return {
    text = declaration,
    depth = depth,
    code = code,
    bits = bits,
    is_const = element.is_const,
  }
end

--- Returns the type of the result and then those of the parameters, or nil if Python cannot pass
--- one of them. The FFI never frees a type, so Python asks only once about each signature.
---@param signature string
---@return kiln.PythonType[]?
function M.types_of(signature)
  local parts = signatures.split(signature)
  if not parts or parts.is_variadic then return nil end
  local types = { describe_type(parts.result:match "^%s*(.-)%s*$") }
  if not types[1] then return nil end
  for _, declaration in ipairs(parts.parameters) do
    local described = describe_type(declaration)
    if not described then return nil end
    local is_void = described.depth == 0 and described.bits == 0
    if not is_void then table.insert(types, described) end
  end
  return types
end

---@param loaded table
---@param state kiln.LibraryState
---@return table<string, any[]> descriptor the signature and address of each function
local function describe_library(loaded, state)
  local descriptor = {}
  for name, given in pairs(state.functions) do
    local text = signatures.parse(name, given).text
    descriptor[name] = { text, library.address(loaded, name) }
  end
  return descriptor
end

--- Returns what C needs to read the calls of a kiln.jit kernel: the names of its parameters and of
--- the backend's keywords, the names of those whose values choose a variant, and its flag.
---@param kernel kiln.JitKernel
---@return { names: string[], exact: string[], is_hooked: ffi.cdata* }
local function describe_for_launcher(kernel)
  local state, tuned = routes.behind(kernel)
  local is_exact = routes.exactness(state, tuned)
  local described = { names = {}, exact = {}, is_hooked = routes.address_of(state.is_hooked) }
  for i, parameter in ipairs(state.definition.parameters) do
    described.names[i] = parameter.name
    if is_exact[i] then table.insert(described.exact, parameter.name) end
  end
  return described
end

--- The descriptor's `narrow` names the parameters to which Triton would pass a Python float as an
--- fp32.
---@param kernel kiln.JitKernel
---@return table
local function describe_jit(kernel)
  local definition = routes.behind(kernel).definition
  local descriptor =
    { names = {}, defaults = {}, narrow = {}, native = describe_for_launcher(kernel) }
  for i = 1, definition.count do
    local parameter = definition.parameters[i]
    descriptor.names[i] = parameter.name
    descriptor.defaults[parameter.name] = parameter.default
    if definition.target.divides_truly and not (parameter.constant or parameter.family) then
      table.insert(descriptor.narrow, parameter.name)
    end
  end
  return descriptor
end

---@param tuning kiln.Tuning
---@return table
local function describe_tuning(tuning)
  local descriptor = {}
  for _, field in ipairs { "name", "problem", "device", "outcome", "trials", "seconds" } do
    descriptor[field] = tuning[field]
  end
  return descriptor
end

-- Contexts and elements are never freed, so their addresses are never reused.
local identities = {} ---@type table<string, integer>
local identity_count = 0

--- Describes a device, a buffer or a stream, or returns nil for any other object. Two resources
--- have the same identity if Lua's checks can tell them apart only by their handles.
---@param object table
---@return any[]? description the identity, the handle, the address of `is_freed`, and the index of
---the device if PyTorch's streams suit it, or else -1
local function describe_resource(object)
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
  return {
    identities[key],
    routes.address_of(object.handle),
    routes.address_of(object.is_freed),
    index,
  }
end

--- Python sees a GPU module as a library whose members are kernels. Each member is described as
--- false, which tells Python to fetch it from Lua.
---@param value table
---@return table<string, false>? descriptor nil if the value is not a GPU module
local function describe_module(value)
  local descriptor = {}
  for name, member in pairs(value) do
    if not (routes.is_kernel(member) and member.module) then return nil end
    descriptor[name] = false
  end
  return next(descriptor) and descriptor
end

---@param object any
---@return string kind
---@return any descriptor
local function classify(object)
  local number = callables.number_of(object)
  if number then return "callable", number end
  local class = type(object) == "table" and getmetatable(object)
  if type(class) ~= "table" then return "object" end
  if artifacts.is_artifact(object) then return "artifact", object end
  local state = library.behind(object)
  if state then return "library", describe_library(object, state) end
  if class.state then return "jit", describe_jit(object) end
  if class.tuned then return "tuned", describe_jit(object) end
  if rawget(object, "tuned_for") then return "tuning", describe_tuning(object) end
  local resource = describe_resource(object)
  if resource then return class.what == "buffer" and "buffer" or "resource", resource end
  if routes.is_kernel(object) and type(object.launch) == "function" then return "kernel" end
  local module = describe_module(object)
  if module then return "library", module end
  return "object"
end

--- An FFI array or structure needs a handle, or it would be freed while Python had its address.
---@param leaf any anything but a plain table
---@return boolean
local function needs_handle(leaf)
  local kind = type(leaf)
  if kind ~= "cdata" then
    return kind == "table" or kind == "function" or kind == "userdata" or kind == "thread"
  end
  if tonumber(leaf) then return false end
  local described = ctypes.describe(leaf)
  if described.kind ~= "pointer" then return true end
  return described.element.kind == "function" or described.element.kind == "array"
end

--- Returns the handle of a number that kiln.h would give to Python as an integer, or as its real
--- part. A Lua number is taken for a float where Lua numbers skip integers.
---@param leaf any if it is a Lua number, then one beyond 2^53
---@return table?
local function number_handle(leaf)
  if type(leaf) == "number" then return { ["\0kind"] = "float", descriptor = leaf } end
  if type(leaf) ~= "cdata" or ctypes.is_type(leaf) then return nil end
  if ranges.is_complex(leaf) then
    return { ["\0kind"] = "complex", descriptor = { leaf.re, leaf.im } }
  end
  local is_float = ctypes.describe(leaf).kind == "float"
  return is_float and { ["\0kind"] = "float", descriptor = leaf } or nil
end

--- Whether a value is certain to need no handle, and is not a table.
---@param value any
---@return boolean
function M.passes_as_is(value)
  local kind = type(value)
  if kind == "number" then return math.abs(value) <= 2 ^ 53 end
  return kind == "string" or kind == "nil" or kind == "boolean"
end

--- Returns the wire encoding of a value, with handles in place of its objects.
---@param value any
---@return string encoded
---@return any[]? objects by the `index` of their handles; nil if no handle has one
function M.encode(value)
  local objects ---@type any[]?
  local function replace(part)
    if type(part) == "table" and not plain.is_object(part) then return marks.with_form(part) end
    local handle = number_handle(part)
    if not handle and needs_handle(part) then
      local kind, descriptor = classify(part)
      handle = { ["\0kind"] = kind, descriptor = descriptor }
      if not rawequal(part, value) then
        objects = objects or {}
        table.insert(objects, part)
        handle.index = #objects
      end
    end
    if handle then return nil, values.encode(handle) end
    return values.replace(part)
  end
  local encoded = values.encode(value, replace, marks.forms)
  return encoded, objects
end

return M
