-- A pipeline's scalar arguments.
local ffi = require "ffi"
local kiln = require "kiln"

jit.on(true, true)

local M = {}

local INT64, UINT64 = ffi.typeof "int64_t", ffi.typeof "uint64_t"
local HANDLE = ffi.typeof "const void *" ---@type any
local UINT64_MAX = UINT64(0) - 1 ---@type any

---@alias kiln.HalideScalarTest fun(value: any): boolean

--- Each form of number is compared in its own type, since converting it could wrap or round.
---@param dtype kiln.Dtype
---@return kiln.HalideScalarTest
local function integer_test(dtype)
  local is_signed = dtype.class == "int"
  local bits = 8 * dtype.size - (is_signed and 1 or 0)
  local least, beyond = is_signed and -2 ^ bits or 0, 2 ^ bits
  local most = bit.rshift(UINT64_MAX, 64 - bits)
  return function(value)
    if type(value) == "number" then return value % 1 == 0 and value >= least and value < beyond end
    if ffi.istype(INT64, value) and value < 0 then return value >= least end
    return (ffi.istype(INT64, value) or ffi.istype(UINT64, value)) and value <= most
  end
end

---@param kind string
---@return kiln.HalideScalarTest
local function type_test(kind)
  return function(value)
    return type(value) == kind
  end
end

---@param value any
---@return boolean
local function is_pointer(value)
  return type(value) == "userdata" or type(value) == "cdata" and (pcall(HANDLE, value))
end

--- How to hold a scalar of a type: its C type, and which Lua values fit.
---@param type_name string
---@return string
---@return kiln.HalideScalarTest
local function form_of(type_name)
  if type_name == "handle" then return "const void *", is_pointer end
  local dtype = kiln.dtype(type_name)
  if dtype.class == "bool" then return dtype.c, type_test "boolean" end
  if dtype.class ~= "float" then return dtype.c, integer_test(dtype) end
  if dtype.is_native then return dtype.c, type_test "number" end
  local ctype = ffi.typeof(dtype.c)
  return dtype.c, function(value)
    return ffi.istype(ctype, value)
  end
end

--- Gives an argument its `cell`, and what the metadata says of its values.
---@param slot kiln.HalideSlot
---@param given any a halide_filter_argument_t
function M.prepare(slot, given)
  local ctype, fits = form_of(slot.type)
  local function copy(pointer)
    if pointer == nil then return nil end
    return ffi.cast(ctype .. " *", pointer)[0]
  end
  slot.cell, slot.fits = ffi.new(ctype .. "[1]"), fits
  if slot.type == "handle" or ctype:find "^struct" then return end
  slot.default, slot.min, slot.max =
    copy(given.scalar_def), copy(given.scalar_min), copy(given.scalar_max)
end

---@param slot kiln.HalideSlot
---@param value any
function M.set(slot, value)
  if not slot.fits(value) then
    local shown = type(value) == "string" and ("%q"):format(value) or tostring(value)
    kiln.fail(
      "usage",
      "the argument '%s' is of type %s, and cannot be %s",
      slot.name,
      slot.type,
      shown
    )
  end
  slot.cell[0] = value
end

return M
