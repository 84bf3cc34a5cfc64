-- Decides whether a number fits a C type. The FFI silently wraps and truncates a number that does
-- not fit, so all code that hands it a user's number asks here first.
--
-- These checks run in every kernel launch. A call whose result is returned is put in parentheses,
-- because the JIT abandons a trace after fifteen tail calls.
local ffi = require "ffi"

jit.on(true, true)

---@class kiln.util.Ranges
local M = {}

local EXACT_MAX = 2 ^ 53 -- A double holds every integer up to this one.

local INT64 = ffi.typeof "int64_t"
local UINT64 = ffi.typeof "uint64_t"
local COMPLEX64 = ffi.typeof "complex float"
local COMPLEX128 = ffi.typeof "complex double"
local abs, floor, tobit, type = math.abs, math.floor, bit.tobit, type

--- The numbers that one C type can hold.
---@class kiln.Range
---@field limit number the least number that is too large
---@field least? number the least number that fits; nil for a floating-point type
---@field has_int32? boolean whether every int32_t fits

--- Returns the range of an integer type.
---@param bits integer the width of the type
---@param is_signed boolean
---@return kiln.Range
function M.integer(bits, is_signed)
  if not is_signed then return { least = 0, limit = 2 ^ bits, has_int32 = false } end
  local limit = 2 ^ (bits - 1)
  return { least = -limit, limit = limit, has_int32 = bits >= 32 }
end

--- Returns the range of a floating-point type: the numbers that it rounds to a finite value, and
--- also the infinities and NaN.
---@param largest number the type's largest finite value
---@param fraction_bits integer the width of its fraction, without the implicit bit
---@return kiln.Range
function M.float(largest, fraction_bits)
  local _, exponent = math.frexp(largest)
  local half_step = 2 ^ (exponent - fraction_bits - 2)
  return { limit = largest + half_step }
end

--- The range of C's float.
M.FLOAT = M.float(2 ^ 128 - 2 ^ 104, 23)

--- Whether a value is an int64_t or a uint64_t of the FFI.
---@param value any
---@return boolean
function M.is_int64(value)
  return ffi.istype(INT64, value) or (ffi.istype(UINT64, value))
end
local is_int64 = M.is_int64

--- Whether a value is a complex number of the FFI. Beware that `tonumber` gives its real part.
---@param value any
---@return boolean
function M.is_complex(value)
  local is_pair = ffi.istype(COMPLEX128, value) or ffi.istype(COMPLEX64, value)
  return is_pair and tonumber(value) ~= nil -- An array of two floats passes the first test.
end

--- A 64-bit integer is compared in its own type, because the nearest double may be out of range.
---@param range kiln.Range of an integer type
---@param value any an int64_t or a uint64_t
---@return boolean
local function holds_int64(range, value)
  if ffi.istype(INT64, value) and value < 0 then return value >= range.least end
  return range.limit == 2 ^ 64 or ffi.cast(UINT64, value) < ffi.cast(UINT64, range.limit)
end

--- Returns false for a number that is outside a range, or that has a fraction where the range is of
--- integers. Returns true for any other value, since the FFI itself rejects what is not a number.
---@param range kiln.Range
---@param value any a Lua number or an FFI number
---@return boolean
function M.holds(range, value)
  if type(value) == "cdata" then
    if range.least and is_int64(value) then return (holds_int64(range, value)) end
    value = tonumber(value)
  end
  if type(value) ~= "number" then return true end
  -- The JIT drops this test for a value that it knows to be an integer.
  if range.has_int32 and tobit(value) == value then return true end
  if not range.least then return not (abs(value) >= range.limit and abs(value) < math.huge) end
  return floor(value) == value and value >= range.least and value < range.limit
end

--- Whether a value is a whole Lua number between two bounds, both included.
---@param value any
---@param least? number the default is -2^53, below which a Lua number skips integers
---@param most? number the default is 2^53
---@return boolean
function M.is_integer(value, least, most)
  if type(value) ~= "number" or value % 1 ~= 0 then return false end
  return value >= (least or -EXACT_MAX) and value <= (most or EXACT_MAX)
end

return M
