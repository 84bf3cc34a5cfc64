-- Checks each argument of a kiln.jit call, and sorts it into the *class* that a variant is
-- specialised on: its type, and whether it is 1, null or a multiple of 16. The classes of one type
-- make up a *family*.
--
-- C and Python have no classifier of their own. They remember this one's answers, by the traits
-- in core/launch/keys.h, so a class must not depend on anything else about an argument.
--
-- This runs for every argument of every call, so each check compiles to a few instructions. A call
-- whose result is returned is in brackets, because LuaJIT abandons a trace after 15 tail calls.
local ctypes = require "kiln.base.ctypes"
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"
local tensors = require "kiln.kernel.tensors"

jit.on(true, true)

local M = {}

local OPAQUE = ffi.typeof "void *"
local ADDRESS = ffi.typeof "uintptr_t"
local COMPLEX = ffi.typeof "complex double"
local NULL = OPAQUE()
local band, cast = bit.band, ffi.cast ---@type function, function
local holds, tonumber, type = ranges.holds, tonumber, type

--- What a variant may assume about one argument. Each class is one table, and so can be a key.
---@class kiln.JitClass
---@field type string such as "i32", "*fp32", or "*kfp32" if what it points to is read-only
---@field multiple_of_16? boolean whether an integer or an address is one
---@field value? number|boolean
---@field null? true

--- The classes of one type.
---@class kiln.JitFamily
---@field type string
---@field dtype? kiln.Dtype the number's type, or the element's; nil for a backend's own type
---@field is_pointer? boolean
---@field read_only? boolean
---@field range? kiln.Range the values that a number may have
---@field is_integer? boolean
---@field is_complex? boolean
---@field any kiln.JitClass assumes only the type
---@field multiple kiln.JitClass for a multiple of 16
---@field one kiln.JitClass for 1 or true
---@field none kiln.JitClass for null or false

local families = {} ---@type table<string, kiln.JitFamily>

--- Gives a family its classes, and registers it.
---@param text string the type, as Triton writes it
---@param family table the other fields of a kiln.JitFamily
---@return kiln.JitFamily
local function add_family(text, family)
  family.type = text
  family.any = { type = text }
  family.multiple = { type = text, multiple_of_16 = true }
  family.one = { type = text, value = text == "i1" or 1 }
  family.none = text == "i1" and { type = text, value = false } or { type = text, null = true }
  families[text] = family
  return family
end

-- The families of pointers, by the name of their element.
local pointers = {} ---@type table<string, kiln.JitFamily>
local const_pointers = {} ---@type table<string, kiln.JitFamily>
for _, dtype in ipairs(dtypes.all) do
  local name = dtype.name
  pointers[name] = add_family("*" .. name, { dtype = dtype, is_pointer = true })
  const_pointers[name] =
    add_family("*k" .. name, { dtype = dtype, is_pointer = true, read_only = true })
  if dtype.is_native then
    add_family(name, { dtype = dtype, range = dtype.range, is_integer = dtype.is_integer })
  elseif dtype.part then
    add_family(name, { dtype = dtype, range = dtype.range, is_complex = true })
  end
end

local I1 = families.i1
local I32 = families.i32
local I64 = families.i64
local U64 = families.u64
local FP32 = families.fp32

--- Returns the family of a type. A type with angle brackets is a backend's own, such as Triton's
--- tensor descriptor.
---@param text any the type as Triton or C writes it: "i32", "*kfp32" or "const float *"
---@return kiln.JitFamily
function M.family(text)
  if families[text] then return families[text] end
  text = tostring(text)
  if text:find "^%a+<[%w%[%], ]*>$" then return add_family(text, {}) end
  local read_only = text:match "^%*k(.*)$" or text:match "^const (.-)%s*%*$"
  local element = read_only or text:match "^%*(.*)$" or text:match "^(.-)%s*%*$"
  if element then return (read_only and const_pointers or pointers)[dtypes.get(element).name] end
  return families[dtypes.get(text).name]
    or errors.raise("usage", "only memory can hold %s: pass a number as fp32", text)
end

--- Raises a usage error about an argument.
---@param parameter kiln.JitParameter
---@param format string the rest of a sentence that begins with the argument's name
---@return any never
local function reject(parameter, format, ...)
  local declared = parameter.family and " (" .. parameter.family.type .. ")" or ""
  local subject = ("%s: the argument '%s'%s "):format(parameter.kernel, parameter.name, declared)
  return errors.raise("usage", "%s%s", subject, format:format(...))
end

--- Raises the error for a value that a parameter cannot take.
---@param parameter kiln.JitParameter
---@param value any
---@return any never
local function reject_value(parameter, value)
  if type(value) == "nil" then return reject(parameter, "is missing") end
  local kind = type(value)
  local is_shown = kind == "number" or kind == "boolean" or kind == "cdata"
  return reject(
    parameter,
    "cannot be %s",
    is_shown and plain.show(value) or "a " .. errors.type_of(value)
  )
end

--- Classifies an integer that is known to fit its type.
---@param parameter kiln.JitParameter
---@param family kiln.JitFamily
---@param number number the integer, or the nearest double
---@param remainder any the integer modulo 16
---@return kiln.JitClass
local function of_integer(parameter, family, number, remainder)
  if parameter.specialize and number == 1 then return family.one end
  if parameter.specialize and family == I1 then return family.none end
  if parameter.align and remainder == 0 then return family.multiple end
  return family.any
end

--- Classifies a Lua number. With no family, it takes the first of i32, i64 and u64 to fit, or else
--- fp32, whose range the launch checks, since a Triton kernel may declare a wider type. No integer
--- type fits -0, whose sign it would lose.
---@param parameter kiln.JitParameter
---@param value number
---@param family? kiln.JitFamily
---@return kiln.JitClass
local function of_number(parameter, value, family)
  if not family then
    family = value == 0 and 1 / value < 0 and FP32
      or holds(I32.range, value) and I32
      or holds(I64.range, value) and I64
      or holds(U64.range, value) and U64
      or nil
    if not family then return FP32.any end
  end
  if not (family.range and holds(family.range, value)) then reject_value(parameter, value) end
  if not family.is_integer then return family.any end
  return (of_integer(parameter, family, value, value % 16))
end

--- Classifies an int64_t or a uint64_t, whose low bits a double would lose.
---@param parameter kiln.JitParameter
---@param value any
---@param own kiln.JitFamily the family of the value's own type
---@return kiln.JitClass
local function of_wide(parameter, value, own)
  local family = parameter.family or own
  local number = tonumber(value) --[[@as number]]
  if family ~= own and not (family.range and holds(family.range, value)) then
    reject_value(parameter, value)
  end
  if family ~= I64 and family ~= U64 then return (of_number(parameter, number, family)) end
  return (of_integer(parameter, family, number, band(value, 15)))
end

--- Classifies a complex number, which only a complex type can take.
---@param parameter kiln.JitParameter
---@param value any
---@param own kiln.JitFamily the family of the value's own type
---@return kiln.JitClass
local function of_complex(parameter, value, own)
  local family = parameter.family or own
  if not (family.is_complex and family.dtype.holds(value)) then reject_value(parameter, value) end
  return family.any
end

--- Returns the family for some memory: the declared one if the memory fits that, or else its own.
---@param parameter kiln.JitParameter
---@param element string? the type of the memory's elements, if that is known
---@param read_only boolean
---@return kiln.JitFamily
local function pointer_family(parameter, element, read_only)
  local family = parameter.family
  if not family then
    return element and (read_only and const_pointers or pointers)[element]
      or reject(parameter, "is memory of no known type: declare one, or use kiln.tensor")
  elseif not family.is_pointer then
    reject(parameter, "cannot be memory")
  elseif element and element ~= family.dtype.name then
    reject(parameter, "is memory of %s: kiln.tensor can reinterpret it", element)
  elseif read_only and not family.read_only then
    reject(parameter, "is read-only")
  end
  return family
end

--- Classifies memory by its type and by the alignment of its address.
---@param parameter kiln.JitParameter
---@param address any
---@param element string? the type of the memory's elements, if that is known
---@param read_only boolean
---@return kiln.JitClass
local function of_address(parameter, address, element, read_only)
  local family = pointer_family(parameter, element, read_only)
  if parameter.align_memory and band(cast(ADDRESS, address), 15) == 0 then
    return family.multiple
  end
  return family.any
end

--- Raises the error for memory that the kernel cannot reach from where it runs.
---@param parameter kiln.JitParameter
---@param place kiln.JitPlace
local function reject_place(parameter, place)
  local device = place.device
  local format = "is not in the memory of %s, where the kernel runs"
  if device then reject(parameter, format, ("%s device %d"):format(device.kind, device.index)) end
  if place.kind == "host" then reject(parameter, format, "the host") end
  local advice = ': to build with no device, give its type, such as "*fp32"'
  reject(parameter, format .. advice, ("a %s device"):format(place.kind))
end

--- Classifies a null pointer, which is a pointer to i8 unless its type is declared.
---@param parameter kiln.JitParameter
---@return kiln.JitClass
local function of_null(parameter)
  local family = parameter.family or pointers.i8
  if not family.is_pointer then reject(parameter, "cannot be null") end
  return parameter.specialize and family.none or family.any
end

--- Classifies a DLPack tensor.
---@param parameter kiln.JitParameter
---@param value any
---@param form string which of DLPack's structures the value is, as `tensors.memory_of` says
---@param place kiln.JitPlace
---@return kiln.JitClass
local function of_dlpack(parameter, value, form, place)
  if value == nil then reject(parameter, "is a null pointer to a tensor") end
  local tensor, read_only = tensors.open_dlpack(value, form)
  local device = tensor.device
  local dtype = tensor.dtype
  -- The device and the type are checked in full only if they differ from the last tensor's. LuaJIT
  -- can hoist that saved result out of a loop, as it cannot hoist the tensor's own fields.
  local last = parameter.last_dlpack
  local where = tonumber(device.device_type) + 256 * device.device_id
  local what = dtype.code + 256 * dtype.bits + 65536 * dtype.lanes
  if not (last and last.where == where and last.what == what and last.place == place) then
    if not tensors.new(value):is_on(place.kind, place.index) then reject_place(parameter, place) end
    last = { where = where, what = what, place = place, type = dtypes.of_dlpack(dtype).name }
    -- OpenCL's pointers are handles, so each tensor's offset has to be checked too.
    parameter.last_dlpack = place.kind ~= "opencl" and last or nil
  end
  return (of_address(parameter, tensors.address_in(tensor), last.type, read_only))
end

-- What each FFI type is, by its number: a kind of memory, or a number's family. The FFI never frees
-- a type, so the numbers are never reused.
local by_ctype = {} ---@type table<number, kiln.Memory|kiln.JitFamily>

-- No other value has this FFI type, so it can mean a double that is classified as an fp32.
local WHOLE_FLOAT = ffi.typeof "const volatile double"
by_ctype[tonumber(WHOLE_FLOAT)] = FP32

--- Boxes a whole number so that it is classified as a fraction would be, and is not rounded.
---@param number number
---@return ffi.cdata*
function M.whole_float(number)
  return WHOLE_FLOAT(number)
end

--- Adds a value's FFI type to `by_ctype`, and returns the entry.
---@param parameter kiln.JitParameter
---@param value ffi.cdata*
---@return any
local function add_ctype(parameter, value)
  local dtype = dtypes.of_ctype(ctypes.describe(value))
  local known = dtype and families[dtype.name] or tensors.memory_of(value)
  by_ctype[tonumber(ffi.typeof(value))] = known
  return known or reject_value(parameter, value)
end

--- Classifies an FFI value: a pointer, an array, a DLPack tensor or a number.
---@param parameter kiln.JitParameter
---@param value any
---@param place kiln.JitPlace
---@return kiln.JitClass
local function of_cdata(parameter, value, place)
  local known = by_ctype[tonumber(ffi.typeof(value))] or add_ctype(parameter, value)
  local form = known.form
  if form == "pointer" and not known.type and value == nil then return (of_null(parameter)) end
  if form == "array" and place.device then reject_place(parameter, place) end
  if form == "pointer" or form == "array" then
    return (of_address(parameter, value, known.type, known.read_only))
  end
  if form then return (of_dlpack(parameter, value, form, place)) end
  if known == I64 or known == U64 then return (of_wide(parameter, value, known)) end
  if known.is_complex then return (of_complex(parameter, value, known)) end
  local number = tonumber(value) --[[@as number]]
  return (of_number(parameter, number, parameter.family or known))
end

-- The kind of memory that a device buffer is, by the buffer's `element`.
local by_element = setmetatable({}, {
  __index = function(known, element)
    known[element] = tensors.memory_of(element.pointer) or {}
    return known[element]
  end,
})

--- Classifies a table: a device buffer, a kiln.tensor, or a backend's own object with a `jit_type`.
---@param parameter kiln.JitParameter
---@param value table
---@param place kiln.JitPlace
---@return kiln.JitClass
local function of_object(parameter, value, place)
  local what = value.what
  local device = value.device
  if what ~= "buffer" and what ~= "tensor" then
    local family = value.jit_type and M.family(value.jit_type) or reject_value(parameter, value)
    if (parameter.family or family) ~= family then reject(parameter, "is a %s", family.type) end
    return family.any
  end
  if device and device ~= place.device then reject_place(parameter, place) end
  if device and not (value.source or value).handle then reject(parameter, "has been freed") end
  if what == "buffer" then
    return (of_address(parameter, value.handle, by_element[value.element].type, false))
  end
  if not tensors.reaches(value.places, value.index, place.kind, place.index) then
    reject_place(parameter, place)
  end
  return (of_address(parameter, value.data, value.type, value.read_only))
end

--- Returns an argument's class, or raises an error if the argument does not fit its parameter.
---@param parameter kiln.JitParameter
---@param value any
---@param place kiln.JitPlace where the kernel runs, from which memory must be reachable
---@return kiln.JitClass
function M.of_argument(parameter, value, place)
  local kind = type(value)
  local family = parameter.family
  if kind == "number" then return (of_number(parameter, value, family)) end
  if kind == "cdata" then return (of_cdata(parameter, value, place)) end
  if kind == "table" then return (of_object(parameter, value, place)) end
  if value == false and family and family.is_pointer then return (of_null(parameter)) end
  if kind ~= "boolean" or not (family or I1).is_integer then reject_value(parameter, value) end
  return (of_number(parameter, value and 1 or 0, family or I1))
end

--- These turn an argument that has been classified into what a launch passes. `conversion_for` says
--- which of them a type needs.
local convert = {}
M.convert = convert

function convert.memory(value)
  if type(value) ~= "cdata" then return value and (value.data or value.handle) or NULL end
  local form = by_ctype[tonumber(ffi.typeof(value))].form
  if form == "pointer" or form == "array" then return (cast(OPAQUE, value)) end
  return (tensors.address_in(form == "dlpack" and value or value.dl_tensor))
end

function convert.number(value)
  if type(value) == "boolean" then return value and 1 or 0 end
  return (tonumber(value))
end

function convert.wide(value)
  local known = type(value) == "cdata" and by_ctype[tonumber(ffi.typeof(value))]
  return (known == I64 or known == U64) and value or convert.number(value)
end

function convert.complex(value)
  return ranges.is_complex(value) and value or COMPLEX(convert.number(value), 0)
end

function convert.flag(value)
  return convert.number(value) == 1
end

--- Names the function in `convert` for a type. A backend's own type has none.
---@param text string the type
---@return ("memory"|"flag"|"wide"|"complex"|"number")?
function M.conversion_for(text)
  local family = M.family(text)
  if family.is_pointer then return "memory" end
  if family == I1 then return "flag" end
  if family == I64 or family == U64 then return "wide" end
  if family.is_complex then return "complex" end
  return family.dtype and "number"
end

--- Returns the class of a mock: a type's name, which stands for aligned memory or for any number.
---@param parameter kiln.JitParameter
---@param text string
---@return kiln.JitClass
function M.of_mock(parameter, text)
  local family = M.family(text)
  if family.is_pointer then
    return of_address(parameter, NULL, family.dtype.name, family.read_only or false)
  end
  if (parameter.family or family) ~= family then reject(parameter, "cannot be of type %s", text) end
  return family.any
end

--- Returns the type of an FFI float or double, or nil. Such a value is how Lua can say 2.0, not 2.
---@param value any
---@return string?
function M.float_type(value)
  if ffi.istype("double", value) then return "fp64" end
  if ffi.istype("float", value) then return "fp32" end
  return nil
end

--- Returns the type of an FFI complex number, or nil.
---@param value any
---@return string?
function M.complex_type(value)
  if not ranges.is_complex(value) then return nil end
  return ffi.istype(COMPLEX, value) and "complex128" or "complex64"
end

--- Says whether a value can be compiled in: a string, a boolean, or any number but NaN.
---@param value any
---@return boolean
function M.is_constant(value)
  local kind = type(value)
  if kind == "number" or M.float_type(value) then return tonumber(value) == tonumber(value) end
  if ranges.is_complex(value) then return value.re == value.re and value.im == value.im end
  return kind == "string" or kind == "boolean" or (ranges.is_int64(value))
end

local NEGATIVE_ZERO = {} -- As keys of a table, 0 and -0 would be the same.

--- Says whether a value is a null pointer of no type, which is how Python's None arrives.
---@param value any
---@return boolean
function M.is_null(value)
  return ffi.istype(OPAQUE, value) and value == nil
end

--- Says whether a value is a plain list with no gaps.
---@param value any
---@return boolean
function M.is_tuple(value)
  if type(value) ~= "table" or plain.is_object(value) then return false end
  return #plain.sorted_keys(value) == #value
end

--- Returns the key of a constant that is a list.
---@param parameter kiln.JitParameter
---@param items any[]
---@return string
local function of_tuple(parameter, items)
  local keys = {}
  for i = 1, #items do
    local key = M.of_constant(parameter, items[i])
    local format = type(key) == "number" and "%a" or type(key) == "string" and "%q" or "%s"
    keys[i] = format:format(key)
  end
  return "\0(" .. table.concat(keys, ",") .. ")"
end

--- Returns a key that is the same for equal constants, or raises an error for what is no constant.
---@param parameter kiln.JitParameter
---@param value any
---@return any
function M.of_constant(parameter, value)
  local kind = type(value)
  if kind == "number" and value == value then
    if value == 0 and 1 / value < 0 then return NEGATIVE_ZERO end
    return value
  end
  if kind == "string" or kind == "boolean" then return value end
  if parameter.takes_tuples and M.is_null(value) then return "\0null" end
  if parameter.takes_tuples and M.is_tuple(value) then return (of_tuple(parameter, value)) end
  if not M.is_constant(value) then reject_value(parameter, value) end
  -- FFI numbers are compared by identity, so their key is a text that no user's string will equal.
  local complex = M.complex_type(value)
  if complex then return ("\0%s %a %a"):format(complex, value.re, value.im) end
  local float = M.float_type(value)
  return "\0" .. (float and ("%s %a"):format(float, tonumber(value)) or tostring(value))
end

return M
