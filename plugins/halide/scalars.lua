-- Passes scalars to a pipeline. Each scalar argument has a cell of its C type, whose address Halide
-- is given. The FFI would silently convert a value that does not fit, so each value is tested
-- first.
local ffi = require "ffi"
local kiln = require "kiln"

jit.on(true, true)

local M = {}

local HANDLE = ffi.typeof "const void *" ---@type any

local is_int64 = kiln.util.ranges.is_int64

---@alias kiln.HalideScalarTest fun(value: any): boolean

---@param dtype kiln.Dtype
---@return kiln.HalideScalarTest
local function number_test(dtype)
  local holds = dtype.holds
  local is_integer = dtype.class ~= "float"
  return function(value)
    local is_number = type(value) == "number" or is_integer and is_int64(value)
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

--- A type that C lacks, such as fp16, is a struct, and takes only values of that struct.
---@param type_name string
---@return string ctype of the cell
---@return kiln.HalideScalarTest fits says whether a Lua value may go into the cell
local function representation_of(type_name)
  if type_name == "handle" then return "const void *", is_pointer end
  local dtype = kiln.dtype(type_name)
  if dtype.class == "bool" then return dtype.c, type_test "boolean" end
  if dtype.is_native then return dtype.c, number_test(dtype) end
  local ctype = ffi.typeof(dtype.c)
  return dtype.c, function(value)
    return ffi.istype(ctype, value)
  end
end

--- Allocates an argument's `cell`, and reads its default and range from Halide's metadata.
---@param argument kiln.HalideBoundArgument
---@param given any a halide_filter_argument_t
function M.prepare(argument, given)
  local ctype, fits = representation_of(argument.type)
  local function copy(pointer)
    if pointer == nil then return nil end
    return ffi.cast(ctype .. " *", pointer)[0]
  end
  argument.cell = ffi.new(ctype .. "[1]")
  argument.fits = fits
  if argument.type == "handle" or ctype:find "^struct" then return end
  argument.default = copy(given.scalar_def)
  argument.min = copy(given.scalar_min)
  argument.max = copy(given.scalar_max)
end

--- Sets an argument for one call, or raises a usage error.
---@param argument kiln.HalideBoundArgument
---@param value any
function M.set(argument, value)
  if not argument.fits(value) then
    local shown = type(value) == "string" and ("%q"):format(value) or tostring(value)
    kiln.fail(
      "usage",
      "the argument '%s' is of type %s, and cannot be %s",
      argument.name,
      argument.type,
      shown
    )
  end
  argument.cell[0] = value
end

return M
