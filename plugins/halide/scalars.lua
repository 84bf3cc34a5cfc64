-- A pipeline's scalar arguments.
local ffi = require "ffi"
local kiln = require "kiln"

jit.on(true, true)

local M = {}

local INT64, UINT64 = ffi.typeof "int64_t", ffi.typeof "uint64_t"
local HANDLE = ffi.typeof "const void *" ---@type any

---@alias kiln.HalideScalarTest fun(value: any): boolean

---@param dtype kiln.Dtype
---@return kiln.HalideScalarTest
local function number_test(dtype)
  local holds, is_integer = dtype.holds, dtype.class ~= "float"
  return function(value)
    local is_number = type(value) == "number"
      or is_integer and (ffi.istype(INT64, value) or ffi.istype(UINT64, value))
    return is_number and (holds(value))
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
  if dtype.is_native then return dtype.c, number_test(dtype) end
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
