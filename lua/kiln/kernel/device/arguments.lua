-- A kernel's arguments: checking them, and laying them out as a driver reads them.
local ctypes = require "kiln.base.ctypes"
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local objects = require "kiln.kernel.device.objects"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"
local signatures = require "kiln.base.signatures"
local tensors = require "kiln.kernel.tensors"

jit.on(true, true)

local M = {}

local OPAQUE, SIGNED, UNSIGNED = ffi.typeof "void *", ffi.typeof "int64_t", ffi.typeof "uint64_t"
local NULL = OPAQUE()
local holds = ranges.holds

---@param ctype ffi.ctype*
---@return string
local function name_of(ctype)
  return tostring(ctype):sub(7, -2)
end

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
  if kind ~= "cdata" then return "a " .. kind end
  if ffi.istype(SIGNED, value) or ffi.istype(UNSIGNED, value) then return tostring(value) end
  local name = name_of(ffi.typeof(value))
  local memory = tensors.memory_of(value)
  if memory and memory.form ~= "array" and memory.form ~= "pointer" then
    return "a DLPack tensor: give kiln.tensor of it"
  end
  return name:find "%]$" and "an array in host memory: copy it to a buffer" or "a " .. name
end

---@param kernel kiln.Kernel
---@param index integer
---@param given string
local function refuse(kernel, index, given)
  local format = "argument %d of %s is declared as '%s', and cannot be %s"
  errors.raise("usage", format, index, kernel.name, kernel.parameters[index].text, given)
end

---@type table<string, ffi.cdata*> by a type's name: a null pointer to it
local pointers = setmetatable({}, {
  __index = function(known, name)
    known[name] = ffi.new(dtypes.get(name).c .. " *")
    return known[name]
  end,
})

---@param kernel kiln.Kernel
---@param index integer
---@param tensor kiln.Tensor
---@param context kiln.Context
local function check_tensor(kernel, index, tensor, context)
  local parameter = kernel.parameters[index] --[[@as any]]
  if tensor.device and not tensor.source.handle then
    refuse(kernel, index, "a tensor whose buffer has been freed")
  elseif
    tensor.device and tensor.device.context ~= context
    or not tensors.reaches(tensor.places, tensor.index, kernel.module.kind, context.index)
  then
    refuse(kernel, index, "a tensor that is not on the launch's device")
  elseif tensor.read_only and not parameter.is_read_only then
    refuse(kernel, index, "a read-only tensor")
  elseif
    tensor.type and not (parameter.is_opaque or ffi.istype(parameter.type, pointers[tensor.type]))
  then
    refuse(kernel, index, describe(tensor))
  end
end

--- For each class of parameter: gives a value as it is to be stored, or refuses it. None ends in a
--- tail call when it succeeds, since the JIT gives up on a trace with more than fifteen.
local CHECKS = {}

function CHECKS.pointer(kernel, index, parameter, value, context)
  if type(value) == "table" and value.what == "buffer" then
    if value.device.context ~= context then
      refuse(kernel, index, "a buffer of another context: give the launch its `device`")
    end
    if parameter.is_opaque or ffi.istype(parameter.type, value.element.pointer) then
      return value.handle or objects.handle_of(value, "buffer")
    end
  elseif type(value) == "table" and value.what == "tensor" then
    check_tensor(kernel, index, value, context)
    return value.data
  elseif
    ffi.istype(parameter.type, value)
    or ffi.istype(OPAQUE, value)
    or ffi.istype(UNSIGNED, value)
  then
    return (ffi.cast(OPAQUE, value))
  elseif value == false then
    return NULL
  end
  return refuse(kernel, index, describe(value))
end

function CHECKS.integer(kernel, index, parameter, value)
  if type(value) ~= "number" then
    if type(value) == "boolean" or ffi.istype(parameter.type, value) then return value end
    local is_wide = ffi.istype(SIGNED, value) or ffi.istype(UNSIGNED, value)
    if not is_wide then refuse(kernel, index, describe(value)) end
  end
  return holds(parameter.range, value) and value or refuse(kernel, index, describe(value))
end

function CHECKS.float(kernel, index, parameter, value)
  local fits = type(value) == "number" and (not parameter.range or holds(parameter.range, value))
    or ffi.istype(parameter.type, value)
  return fits and value or refuse(kernel, index, describe(value))
end

function CHECKS.other(kernel, index, parameter, value)
  if ffi.istype(parameter.type, value) and not ffi.istype(parameter.pointer, value) then
    return value
  end
  if type(value) ~= "table" or value.what then refuse(kernel, index, describe(value)) end
  local ok, made = pcall(parameter.type, value)
  if not ok then refuse(kernel, index, "this table: " .. made) end
  local misfit = ctypes.misfit(parameter.bounds, value)
  if misfit then refuse(kernel, index, "a table with the number " .. plain.show(misfit)) end
  for field in pairs(value) do
    if type(field) == "string" and not ffi.offsetof(parameter.type, field) then
      refuse(kernel, index, ("a table with the field '%s'"):format(field))
    end
  end
  return made
end

--- Adds what its check needs to a parameter.
---@param parameter any
local function prepare(parameter)
  local name = name_of(parameter.type):gsub("^const ", "")
  if parameter.class == "pointer" then
    parameter.is_opaque = name:find "^void %*" ~= nil
    parameter.is_read_only = name_of(parameter.type):find "^const " ~= nil
  elseif parameter.class == "other" then
    parameter.pointer = ffi.typeof("$ *", parameter.type)
  end
  parameter.bounds = ctypes.bounds(parameter.type)
  parameter.range = parameter.bounds and parameter.bounds.range
end

--- The type of the field that holds a parameter: its own, but writable.
---@param parameter kiln.Parameter
---@return string
local function field_type(parameter)
  if parameter.class == "pointer" then return "void *" end
  local bare = parameter.text:gsub("%f[%w_]const%f[^%w_]", "")
  return pcall(ffi.typeof, bare) and bare or (bare:gsub("[%w_]+%s*$", ""))
end

--- Raises an error for a launch with too few arguments or too many.
---@param kernel kiln.Kernel
local function refuse_count(kernel, ...)
  local count = table.maxn { ... }
  local given = count > #kernel.parameters and "and was given more" or "not " .. count
  errors.raise("usage", "%s takes %d arguments, %s", kernel.name, #kernel.parameters, given)
end

-- Straight-line code with no `...`, which the JIT compiles to a few stores. A null pointer equals
-- nil, hence `type`.
local LAUNCH = [[
local checks, parameters, refuse_count, locate, queue = ...
return function(kernel, launch, $names)
  local context, device = locate(kernel, launch)
  if type(a1) == "nil" then $names = $listed end
  if $is_short or type($extra) ~= "nil" then refuse_count(kernel, $names) end
  local values = kernel.values
  $stores
  queue(kernel, launch, context, device)
end]]
local STORE = "values.a@ = checks.%s(kernel, @, parameters[@], a@, context)"

---@param parameters kiln.Parameter[]
---@return string
local function launch_code(parameters)
  local count, names, listed, stores = #parameters, {}, {}, {}
  for i = 1, count + 1 do
    names[i], listed[i] = "a" .. i, ("launch[%d]"):format(i)
    stores[i] = parameters[i] and STORE:format(parameters[i].class):gsub("@", i)
  end
  return (
    LAUNCH:gsub("%$([%w_]+)", {
      names = table.concat(names, ", "),
      listed = table.concat(listed, ", "),
      is_short = count > 0 and ('type(a%d) == "nil"'):format(count) or "false",
      extra = names[count + 1],
      stores = table.concat(stores, "\n"),
    })
  )
end

--- How a signature's arguments are held.
---@class kiln.Layout
---@field parameters kiln.Parameter[]
---@field type ffi.ctype* a structure with a field for each: a1, a2 and so on
---@field launch function

--- A layout, whose `launch` stores the arguments between calling `locate` and `queue`.
---@param name string the kernel's, for an error
---@param signature string
---@param locate function
---@param queue function
---@return kiln.Layout
function M.layout(name, signature, locate, queue)
  local parameters, fields = signatures.parameters(name, signature), {}
  for i, parameter in ipairs(parameters) do
    prepare(parameter)
    fields[i] = ("%s a%d;"):format(field_type(parameter), i)
  end
  local chunk = assert(loadstring(launch_code(parameters), "=launch"))
  return {
    parameters = parameters,
    type = ffi.typeof("struct { " .. table.concat(fields, " ") .. " char end; }"),
    launch = chunk(CHECKS, parameters, refuse_count, locate, queue),
  }
end

return M
