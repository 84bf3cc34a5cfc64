-- Sorts a call's arguments into the classes that kernels are specialised on. Each check compiles to
-- a few instructions. Results are in brackets, since the JIT gives up after fifteen tail calls.
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"
local tensors = require "kiln.kernel.tensors"

jit.on(true, true)

local M = {}

local OPAQUE, ADDRESS = ffi.typeof "void *", ffi.typeof "uintptr_t"
local band, cast = bit.band, ffi.cast ---@type function, function
local holds, tonumber, type = ranges.holds, tonumber, type

--- What a variant may assume of one argument. There is one table for each, which serves as its key.
---@class kiln.JitClass
---@field type string such as "i32", "*fp32", or "*kfp32" if what it points to is read-only
---@field multiple_of_16? true of an integer or an address
---@field value? number|boolean
---@field null? true

--- The classes of one type.
---@class kiln.JitFamily
---@field type string
---@field dtype? kiln.Dtype of the number, or of what it points to
---@field is_pointer? boolean
---@field read_only? boolean
---@field range? kiln.Range of a number
---@field is_integer? boolean
---@field any kiln.JitClass
---@field multiple kiln.JitClass
---@field one kiln.JitClass
---@field none kiln.JitClass null, or false

local families = {} ---@type table<string, kiln.JitFamily>

---@param text string
---@param family table
---@return kiln.JitFamily
local function add_family(text, family)
  family.type, family.any = text, { type = text }
  family.multiple = { type = text, multiple_of_16 = true }
  family.one = { type = text, value = text == "i1" or 1 }
  family.none = text == "i1" and { type = text, value = false } or { type = text, null = true }
  families[text] = family
  return family
end

local pointers = {} ---@type table<string, kiln.JitFamily>
local const_pointers = {} ---@type table<string, kiln.JitFamily>
for _, dtype in ipairs(dtypes.all) do
  local name = dtype.name
  pointers[name] = add_family("*" .. name, { dtype = dtype, is_pointer = true })
  const_pointers[name] =
    add_family("*k" .. name, { dtype = dtype, is_pointer = true, read_only = true })
  if dtype.is_native then
    add_family(name, { dtype = dtype, range = dtype.range, is_integer = dtype.class ~= "float" })
  end
end
local I1, I32, I64, U64, FP32 = families.i1, families.i32, families.i64, families.u64, families.fp32

--- The family of a type as Triton or C writes it: "i32", "*kfp32", "const float *". One with angle
--- brackets is a backend's own, such as a tensor descriptor.
---@param text any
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

---@param parameter kiln.JitParameter
---@param format string
---@return any never
local function refuse(parameter, format, ...)
  local declared = parameter.family and " (" .. parameter.family.type .. ")" or ""
  local subject = ("%s: the argument '%s'%s "):format(parameter.kernel, parameter.name, declared)
  return errors.raise("usage", "%s%s", subject, format:format(...))
end

---@param parameter kiln.JitParameter
---@param value any
---@return any never
local function refuse_value(parameter, value)
  if type(value) == "nil" then return refuse(parameter, "is missing") end
  local kind = type(value)
  local is_shown = kind == "number" or kind == "boolean" or kind == "cdata"
  return refuse(parameter, "cannot be %s", is_shown and plain.show(value) or "a " .. kind)
end

---@param parameter kiln.JitParameter
---@param family kiln.JitFamily
---@param number number the nearest double
---@param remainder any of a division by 16
---@return kiln.JitClass
local function of_integer(parameter, family, number, remainder)
  if parameter.specialize and number == 1 then return family.one end
  if parameter.specialize and family == I1 then return family.none end
  return parameter.align and remainder == 0 and family.multiple or family.any
end

---@param parameter kiln.JitParameter
---@param value number
---@param family? kiln.JitFamily
---@return kiln.JitClass
local function of_number(parameter, value, family)
  if not family then
    family = holds(I32.range, value) and I32
      or holds(I64.range, value) and I64
      or holds(U64.range, value) and U64
      or FP32
  end
  if not (family.range and holds(family.range, value)) then refuse_value(parameter, value) end
  if not family.is_integer then return family.any end
  return (of_integer(parameter, family, value, value % 16))
end

--- An int64_t or uint64_t, which no double may stand in for.
---@param parameter kiln.JitParameter
---@param value any
---@param own kiln.JitFamily
---@return kiln.JitClass
local function of_wide(parameter, value, own)
  local family, number = parameter.family or own, tonumber(value) --[[@as number]]
  if family ~= I64 and family ~= U64 then return (of_number(parameter, number, family)) end
  if family ~= own and not holds(family.range, value) then refuse_value(parameter, value) end
  return (of_integer(parameter, family, number, band(value, 15)))
end

---@param parameter kiln.JitParameter
---@param element string? the name of its type, if it has one
---@param read_only boolean
---@return kiln.JitFamily
local function pointer_family(parameter, element, read_only)
  local family = parameter.family
  if not family then
    return element and (read_only and const_pointers or pointers)[element]
      or refuse(parameter, "is memory of no known type: declare one, or use kiln.tensor")
  elseif not family.is_pointer then
    refuse(parameter, "cannot be memory")
  elseif element and element ~= family.dtype.name then
    refuse(parameter, "is memory of %s: kiln.tensor can reinterpret it", element)
  elseif read_only and not family.read_only then
    refuse(parameter, "is read-only")
  end
  return family
end

---@param parameter kiln.JitParameter
---@param address any
---@param element string?
---@param read_only boolean
---@return kiln.JitClass
local function of_address(parameter, address, element, read_only)
  local family = pointer_family(parameter, element, read_only)
  return parameter.align_memory and band(cast(ADDRESS, address), 15) == 0 and family.multiple
    or family.any
end

---@param parameter kiln.JitParameter
---@param place kiln.JitPlace
local function refuse_place(parameter, place)
  local device = place.device
  local where = device and ("%s device %d"):format(device.kind, device.index) or "the host"
  refuse(parameter, "is not in the memory of %s, where the kernel runs", where)
end

local NULL = OPAQUE()

---@param parameter kiln.JitParameter
---@return kiln.JitClass
local function of_null(parameter)
  local family = parameter.family or pointers.i8
  if not family.is_pointer then refuse(parameter, "cannot be null") end
  return parameter.specialize and family.none or family.any
end

---@param parameter kiln.JitParameter
---@param value any
---@param form string
---@param place kiln.JitPlace
---@return kiln.JitClass
local function of_dlpack(parameter, value, form, place)
  if value == nil then refuse(parameter, "is a null pointer to a tensor") end
  local tensor, read_only = tensors.open_dlpack(value, form)
  local device, dtype = tensor.device, tensor.dtype
  -- Unlike its fields, what was made of the last tensor can be lifted out of a compiled loop.
  local last = parameter.last_dlpack
  local where = tonumber(device.device_type) + 256 * device.device_id
  local what = dtype.code + 256 * dtype.bits + 65536 * dtype.lanes
  if not (last and last.where == where and last.what == what and last.place == place) then
    if not tensors.new(value):is_on(place.kind, place.index) then refuse_place(parameter, place) end
    last = { where = where, what = what, place = place, type = dtypes.of_dlpack(dtype).name }
    parameter.last_dlpack = place.kind ~= "opencl" and last or nil -- There, each offset is checked.
  end
  return (of_address(parameter, tensors.address_in(tensor), last.type, read_only))
end

local by_ctype = {} ---@type table<number, kiln.Memory|kiln.JitFamily> The FFI never frees a type.

---@param parameter kiln.JitParameter
---@param value ffi.cdata*
---@return any
local function learn(parameter, value)
  local dtype = dtypes.find((dtypes.c_type(value):gsub("const ", "")))
  local known = dtype and families[dtype.name] or tensors.memory_of(value)
  by_ctype[tonumber(ffi.typeof(value))] = known
  return known or refuse_value(parameter, value)
end

---@param parameter kiln.JitParameter
---@param value any
---@param place kiln.JitPlace
---@return kiln.JitClass
local function of_cdata(parameter, value, place)
  local known = by_ctype[tonumber(ffi.typeof(value))] or learn(parameter, value)
  local form = known.form
  if form == "pointer" and not known.type and value == nil then return (of_null(parameter)) end
  if form == "array" and place.device then refuse_place(parameter, place) end
  if form == "pointer" or form == "array" then
    return (of_address(parameter, value, known.type, known.read_only))
  end
  if form then return (of_dlpack(parameter, value, form, place)) end
  if known == I64 or known == U64 then return (of_wide(parameter, value, known)) end
  return (
    of_number(parameter, tonumber(value) --[[@as number]], parameter.family or known)
  )
end

local by_element = setmetatable({}, {
  __index = function(known, element)
    known[element] = tensors.memory_of(element.pointer) or {}
    return known[element]
  end,
})

---@param parameter kiln.JitParameter
---@param value table
---@param place kiln.JitPlace
---@return kiln.JitClass
local function of_object(parameter, value, place)
  local what, device = value.what, value.device
  if what ~= "buffer" and what ~= "tensor" then
    local family = value.jit_type and M.family(value.jit_type) or refuse_value(parameter, value)
    if (parameter.family or family) ~= family then refuse(parameter, "is a %s", family.type) end
    return family.any
  end
  if device and device ~= place.device then refuse_place(parameter, place) end
  if device and not (value.source or value).handle then refuse(parameter, "has been freed") end
  if what == "buffer" then
    return (of_address(parameter, value.handle, by_element[value.element].type, false))
  end
  if not tensors.reaches(value.places, value.index, place.kind, place.index) then
    refuse_place(parameter, place)
  end
  return (of_address(parameter, value.data, value.type, value.read_only))
end

--- For a parameter whose value comes at launch.
---@param parameter kiln.JitParameter
---@param value any
---@param place kiln.JitPlace
---@return kiln.JitClass
function M.of_argument(parameter, value, place)
  local kind, family = type(value), parameter.family
  if kind == "number" then return (of_number(parameter, value, family)) end
  if kind == "cdata" then return (of_cdata(parameter, value, place)) end
  if kind == "table" then return (of_object(parameter, value, place)) end
  if value == false and family and family.is_pointer then return (of_null(parameter)) end
  if kind ~= "boolean" or not (family or I1).is_integer then refuse_value(parameter, value) end
  return (of_number(parameter, value and 1 or 0, family or I1))
end

--- For each sort of parameter: what is passed for an argument that has been classed.
local passes = {}

function passes.memory(value)
  if type(value) ~= "cdata" then return value and (value.data or value.handle) or NULL end
  local form = by_ctype[tonumber(ffi.typeof(value))].form
  if form == "pointer" or form == "array" then return (cast(OPAQUE, value)) end
  return (tensors.address_in(form == "dlpack" and value or value.dl_tensor))
end

function passes.number(value)
  if type(value) == "boolean" then return value and 1 or 0 end
  return (tonumber(value))
end

function passes.wide(value)
  local known = type(value) == "cdata" and by_ctype[tonumber(ffi.typeof(value))]
  return (known == I64 or known == U64) and value or passes.number(value)
end

function passes.flag(value)
  return passes.number(value) == 1
end

M.passes = passes

--- Which of `passes` serves a type; none for a backend's own.
---@param text string
---@return string?
function M.sort_of(text)
  local family = M.family(text)
  return family.is_pointer and "memory"
    or family == I1 and "flag"
    or (family == I64 or family == U64) and "wide"
    or family.dtype and "number"
end

--- The class of a mock: a type's name, which stands for aligned memory or for any number.
---@param parameter kiln.JitParameter
---@param text string
---@return kiln.JitClass
function M.of_mock(parameter, text)
  local family = M.family(text)
  if family.is_pointer then
    return of_address(parameter, NULL, family.dtype.name, family.read_only or false)
  end
  if (parameter.family or family) ~= family then refuse(parameter, "cannot be of type %s", text) end
  return family.any
end

--- The type of an FFI float or double, which is how Lua can say 2.0.
---@param value any
---@return string?
function M.float_type(value)
  return ffi.istype("double", value) and "fp64" or ffi.istype("float", value) and "fp32" or nil
end

---@param value any
---@return boolean
function M.is_constant(value)
  local kind = type(value)
  if kind == "number" or M.float_type(value) then return tonumber(value) == tonumber(value) end
  return kind == "string"
    or kind == "boolean"
    or ffi.istype("int64_t", value)
    or ffi.istype("uint64_t", value)
end

--- A constant's value as a table's key, where 0 and -0 would be one.
---@param parameter kiln.JitParameter
---@param value any
---@return any
function M.of_constant(parameter, value)
  local kind = type(value)
  if kind == "number" and value == value then return value == 0 and 1 / value < 0 and M or value end
  if kind == "string" or kind == "boolean" then return value end
  if not M.is_constant(value) then refuse_value(parameter, value) end
  local float = M.float_type(value)
  return "\0" .. (float and ("%s %a"):format(float, tonumber(value)) or tostring(value))
end

return M
