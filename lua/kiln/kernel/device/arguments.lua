-- Checks a GPU kernel's arguments, and stores them where the driver reads them. A driver takes
-- whatever bytes it is given, so a wrong type or a buffer of another device would otherwise go
-- unnoticed. Each signature gets a structure with a field for each parameter, and a generated
-- `launch` method that checks each argument and stores it in its field.
local codegen = require "kiln.base.codegen"
local ctypes = require "kiln.base.ctypes"
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local floats = require "kiln.base.floats"
local objects = require "kiln.kernel.device.objects"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"
local tensors = require "kiln.kernel.tensors"

jit.on(true, true)

local M = {}

local OPAQUE = ffi.typeof "void *"
local UINT64 = ffi.typeof "uint64_t"
local NULL = OPAQUE()
local holds, is_int64 = ranges.holds, ranges.is_int64

--- A parameter, with what `prepare` adds for its check.
---@class kiln.CheckedParameter: kiln.Parameter
---@field is_opaque? boolean whether it points to void, and so takes memory of any type
---@field is_read_only? boolean whether it points to const
---@field pointer? ffi.ctype* a pointer to its type, if it is a structure or the like
---@field complex? kiln.Dtype its type, if it is a complex number
---@field check? string the name of its check
---@field encoded? any holds the bits of a number, if the parameter is a narrow float
---@field bounds? kiln.Bounds
---@field range? kiln.Range

---@param value ffi.cdata*
---@return string
local function describe_cdata(value)
  if tonumber(value) then return plain.show(value) end
  local memory = tensors.memory_of(value)
  if memory and memory.form ~= "array" and memory.form ~= "pointer" then
    return "a DLPack tensor: give kiln.tensor of it"
  end
  if ctypes.describe(value).kind == "array" or memory and memory.form == "array" then
    return "an array in host memory: copy it to a buffer"
  end
  return "a " .. ctypes.name(value)
end

--- Says what an argument is, for an error.
---@param value any
---@return string
local function describe(value)
  local kind = type(value)
  if kind == "table" and value.what == "tensor" then
    return "a tensor of " .. (value.type or "no known type")
  elseif kind == "table" and value.what then
    return value.element and "a buffer of " .. value.element.name or "a " .. value.what
  end
  if kind == "number" or kind == "nil" or kind == "boolean" then return plain.show(value) end
  if kind == "cdata" then return describe_cdata(value) end
  return "a " .. errors.type_of(value)
end

---@param kernel kiln.Kernel
---@param index integer the argument's position
---@param given string what the argument is
local function reject(kernel, index, given)
  local format = "argument %d of %s is declared as '%s', and cannot be %s"
  errors.raise("usage", format, index, kernel.name, kernel.parameters[index].text, given)
end

--- A null pointer to each element type, by the type's name, to compare a parameter's type with.
---@type table<string, ffi.cdata*>
local pointers = setmetatable({}, {
  __index = function(known, name)
    known[name] = ffi.new(dtypes.get(name).c .. " *")
    return known[name]
  end,
})

---@param kernel kiln.Kernel
---@param index integer
---@param parameter kiln.CheckedParameter
---@param tensor kiln.Tensor
---@param context kiln.GpuContext where the kernel is launched
local function check_tensor(kernel, index, parameter, tensor, context)
  if tensor.device and not tensor.source.handle then
    reject(kernel, index, "a tensor whose buffer has been freed")
  elseif
    tensor.device and tensor.device.context ~= context
    or not tensors.reaches(tensor.places, tensor.index, kernel.module.kind, context.index)
  then
    reject(kernel, index, "a tensor that is not on the launch's device")
  elseif tensor.read_only and not parameter.is_read_only then
    reject(kernel, index, "a read-only tensor")
  elseif
    tensor.type and not (parameter.is_opaque or ffi.istype(parameter.type, pointers[tensor.type]))
  then
    reject(kernel, index, describe(tensor))
  end
end

--- The check for each sort of parameter. It returns the value to store, or raises an error. None
--- ends in a tail call when it succeeds, because the JIT abandons a trace after fifteen of those.
local CHECKS = {}

function CHECKS.pointer(kernel, index, parameter, value, context)
  if type(value) == "table" and value.what == "buffer" then
    if value.device.context ~= context then
      reject(kernel, index, "a buffer of another context: give the launch its `device`")
    end
    if parameter.is_opaque or ffi.istype(parameter.type, value.element.pointer) then
      return value.handle or objects.handle_of(value, "buffer") -- That raises an error.
    end
  elseif type(value) == "table" and value.what == "tensor" then
    check_tensor(kernel, index, parameter, value, context)
    return value.data
  elseif
    ffi.istype(parameter.type, value)
    or ffi.istype(OPAQUE, value)
    or ffi.istype(UINT64, value)
  then
    return (ffi.cast(OPAQUE, value))
  elseif value == false then
    return NULL
  end
  return reject(kernel, index, describe(value))
end

--- A pointer to vectors takes memory of their lanes' type. A device faults on a misaligned vector.
function CHECKS.vector_pointer(kernel, index, parameter, value, context)
  local address = CHECKS.pointer(kernel, index, parameter, value, context)
  local alignment = parameter.vector.alignment
  if ffi.cast(UINT64, address) % alignment ~= 0 then
    reject(kernel, index, ("an address that is no multiple of %d"):format(alignment))
  end
  return address
end

function CHECKS.integer(kernel, index, parameter, value)
  if type(value) ~= "number" then
    if type(value) == "boolean" or ffi.istype(parameter.type, value) then return value end
    if not is_int64(value) then reject(kernel, index, describe(value)) end
  end
  if not holds(parameter.range, value) then reject(kernel, index, describe(value)) end
  return value
end

function CHECKS.float(kernel, index, parameter, value)
  if type(value) == "number" then
    if not parameter.range or holds(parameter.range, value) then return value end
  elseif ffi.istype(parameter.type, value) then
    return value
  end
  return reject(kernel, index, describe(value))
end

--- A structure, a vector or a complex number is given as itself, or as a table to initialise it.
function CHECKS.other(kernel, index, parameter, value)
  -- ffi.istype also accepts a pointer to a structure.
  if ffi.istype(parameter.type, value) and not ffi.istype(parameter.pointer, value) then
    return value
  end
  if parameter.complex and (type(value) == "number" or ranges.is_complex(value)) then
    if not parameter.complex.holds(value) then reject(kernel, index, plain.show(value)) end
    return value
  end
  if type(value) ~= "table" or value.what then reject(kernel, index, describe(value)) end
  local ok, made = pcall(parameter.type, value)
  if not ok then reject(kernel, index, "this table: " .. made) end
  local misfit = ctypes.misfit(parameter.bounds, value)
  if misfit then reject(kernel, index, "a table with the number " .. plain.show(misfit)) end
  for field in pairs(value) do
    if type(field) == "string" and not ffi.offsetof(parameter.type, field) then
      reject(kernel, index, ("a table with the field '%s'"):format(field))
    end
  end
  return made
end

--- Returns the bits of the narrow float that is nearest to a number.
---@param kernel kiln.Kernel
---@param index integer
---@param dtype kiln.Dtype
---@param number number
---@return integer
local function encode(kernel, index, dtype, number)
  local is_lacking = math.abs(number) == math.huge and not floats.FORMATS[dtype.name].infinity
  if is_lacking or not holds(dtype.range, number) then reject(kernel, index, describe(number)) end
  return (floats.encode(dtype.name, number))
end

function CHECKS.narrow(kernel, index, parameter, value)
  if type(value) ~= "number" then return (CHECKS.other(kernel, index, parameter, value)) end
  parameter.encoded.bits = encode(kernel, index, parameter.narrow, value)
  return parameter.encoded
end

function CHECKS.narrow_vector(kernel, index, parameter, value)
  if type(value) == "table" and not value.what then
    local lanes = {}
    for key, lane in pairs(value) do
      lanes[key] = type(lane) == "number" and { encode(kernel, index, parameter.narrow, lane) }
        or lane
    end
    value = lanes
  end
  return (CHECKS.other(kernel, index, parameter, value))
end

---@param parameter kiln.Parameter
---@return string # a key of CHECKS
local function check_for(parameter)
  if parameter.class == "pointer" then return parameter.vector and "vector_pointer" or "pointer" end
  if not parameter.narrow then return parameter.class end
  return parameter.vector and "narrow_vector" or "narrow"
end

--- Adds to a parameter what its check needs.
---@param parameter kiln.CheckedParameter
local function prepare(parameter)
  parameter.check = check_for(parameter)
  parameter.encoded = parameter.narrow and ffi.new(parameter.narrow.c)
  if parameter.class == "pointer" then
    local innermost = ctypes.innermost(ctypes.describe(parameter.type))
    parameter.is_opaque = innermost.kind == "void"
    parameter.is_read_only = innermost.is_const
  elseif parameter.class == "other" then
    local described = ctypes.describe(parameter.type)
    parameter.pointer = ffi.typeof("$ *", parameter.type)
    parameter.complex = described.kind == "complex" and dtypes.of_ctype(described) or nil
  end
  parameter.bounds = ctypes.bounds(parameter.type)
  parameter.range = parameter.bounds and parameter.bounds.range
end

--- Returns the type of the field that stores a parameter: the parameter's own, but writable.
---@param parameter kiln.Parameter
---@return string
local function field_type(parameter)
  if parameter.class == "pointer" then return "void *" end
  return (parameter.spelling:gsub("%f[%w_]const%f[^%w_]", ""))
end

--- Raises the error for a launch with too few arguments or too many.
---@param kernel kiln.Kernel
local function reject_count(kernel, ...)
  local count = table.maxn { ... }
  local given = count > #kernel.parameters and "and was given more" or "not " .. count
  errors.raise("usage", "%s takes %d arguments, %s", kernel.name, #kernel.parameters, given)
end

local LAUNCH = [[
local checks, parameters, reject_count, locate, queue = ...
return function(kernel, launch, $parameters)
  local context, must_enter = locate(kernel, launch)
  $take_listed
  if $is_miscounted then reject_count(kernel, $parameters) end
  local values = kernel.values
  $stores
  queue(kernel, launch, context, must_enter)
end]]
local STORE = "values.a@ = checks.%s(kernel, @, parameters[@], a@, context)"

-- A function of LuaJIT's has 250 registers, and LAUNCH needs two for each argument.
local NAMED_MAX = 100

--- Makes the `launch` method for more arguments than LAUNCH can name. It allocates a table.
---@param parameters kiln.CheckedParameter[]
---@param locate function
---@param queue function
---@return function
local function looping_launch(parameters, locate, queue)
  local count = #parameters
  local fields = {}
  for i = 1, count do
    fields[i] = "a" .. i
  end
  return function(kernel, launch, ...)
    local context, must_enter = locate(kernel, launch)
    local given = type((...)) == "nil" and launch or { ... }
    if type(given[count]) == "nil" or type(given[count + 1]) ~= "nil" then
      reject_count(kernel, unpack(given, 1, count + 1))
    end
    for i, parameter in ipairs(parameters) do
      kernel.values[fields[i]] = CHECKS[parameter.check](kernel, i, parameter, given[i], context)
    end
    queue(kernel, launch, context, must_enter)
  end
end

---@param parameters kiln.CheckedParameter[]
---@param locate function
---@param queue function
---@return function
local function generated_launch(parameters, locate, queue)
  local parts = codegen.launch_parts(#parameters)
  parts.stores = codegen.each(#parameters, function(i)
    return STORE:format(parameters[i].check)
  end)
  return codegen.compile("launch", LAUNCH, parts)(CHECKS, parameters, reject_count, locate, queue)
end

--- How the arguments of one signature are stored.
---@class kiln.Layout
---@field parameters kiln.Parameter[]
---@field type ffi.ctype* a structure with a field for each parameter: a1, a2 and so on
---@field launch function the `launch` method of every kernel with this signature

--- Returns the layout of a signature. Its `launch` calls `locate`, stores the arguments in
--- `kernel.values`, and calls `queue`.
---@param parameters kiln.Parameter[]
---@param locate fun(kernel: kiln.Kernel, launch: kiln.Launch): kiln.GpuContext, boolean
---@param queue fun(kernel: kiln.Kernel, launch: kiln.Launch, context: kiln.GpuContext, enter: any)
---@return kiln.Layout
function M.layout(parameters, locate, queue)
  local fields = {}
  for i, parameter in ipairs(parameters) do
    prepare(parameter --[[@as kiln.CheckedParameter]])
    fields[i] = ("%s a%d;"):format(field_type(parameter), i)
  end
  local new_launch = #parameters > NAMED_MAX and looping_launch or generated_launch
  return {
    parameters = parameters,
    -- The last field keeps the structure from being empty.
    type = ffi.typeof("struct { " .. table.concat(fields, " ") .. " char end; }"),
    launch = new_launch(parameters --[[@as kiln.CheckedParameter[] ]], locate, queue),
  }
end

return M
