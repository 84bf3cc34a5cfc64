-- Converts between Lua numbers and the bits of the floating-point types that C lacks: fp16, bf16
-- and the 8-bit types. Each is a sign bit, then an exponent, then a fraction, as in IEEE 754.
--
-- A kernel launch may encode a number, so `encode` uses only what the JIT compiles.
local ffi = require "ffi"

jit.on(true, true)

---@class kiln.util.Floats
local M = {}

--- A "code" is a value's bits, read as an unsigned integer.
---@class kiln.FloatFormat
---@field bits integer the width of the type
---@field fraction integer the width of the fraction
---@field bias integer the exponent's bias
---@field last integer the code of the largest finite value
---@field nan integer the code that NaN is encoded as
---@field infinity? integer the code of infinity, if the type has one
---@field lacks_nan? boolean whether the code in `nan` is really a finite value

--- The formats, under the names that kiln.dtype gives them.
---@type table<string, kiln.FloatFormat>
M.FORMATS = {
  fp16 = { bits = 16, fraction = 10, bias = 15, last = 0x7bff, nan = 0x7e00, infinity = 0x7c00 },
  bf16 = { bits = 16, fraction = 7, bias = 127, last = 0x7f7f, nan = 0x7fc0, infinity = 0x7f80 },
  fp8e5 = { bits = 8, fraction = 2, bias = 15, last = 0x7b, nan = 0x7e, infinity = 0x7c },
  fp8e4nv = { bits = 8, fraction = 3, bias = 7, last = 0x7e, nan = 0x7f },
  fp8e4b8 = { bits = 8, fraction = 3, bias = 8, last = 0x7f, nan = 0x80 },
  fp8e5b16 = { bits = 8, fraction = 2, bias = 16, last = 0x7f, nan = 0x80 },
  fp8e4b15 = { bits = 8, fraction = 3, bias = 15, last = 0x7f, nan = 0x7f, lacks_nan = true },
}
local FORMATS = M.FORMATS

local DOUBLE_BIAS = 1023

-- Shows a double's sign and exponent, which are in its high word. The JIT cannot compile frexp.
local double = ffi.new "union { double number; struct { int32_t low, high; }; }" ---@type any

--- Rounds to the nearest integer, and to the even one at a tie. The sum has no room for a fraction.
---@param number number from 0 to 2^52
---@return number
local function round(number)
  return number + 2 ^ 52 - 2 ^ 52
end

--- Returns the bits of the value that is nearest to a number, and of the even one at a tie. A
--- number that is too large becomes infinity, or the largest value if the type has no infinity.
---@param name string a key of FORMATS, such as "fp16"
---@param number number
---@return integer
function M.encode(name, number)
  local format = FORMATS[name]
  if number ~= number then return format.nan end
  double.number = number
  local is_negative = double.high < 0
  local magnitude = math.abs(number)
  local code = format.infinity or format.last
  if magnitude < math.huge then
    local power = bit.band(bit.rshift(double.high, 20), 0x7ff) - DOUBLE_BIAS
    local exponent = math.max(power + format.bias, 1) -- Subnormal values share the least exponent.
    local significand = round(math.ldexp(magnitude, format.fraction + format.bias - exponent))
    -- The significand's leading bit carries into the exponent, hence the 1 taken off.
    code = math.min((exponent - 1) * 2 ^ format.fraction + significand, code)
  end
  local negated = code + bit.lshift(1, format.bits - 1)
  -- Two formats spell NaN as negative zero.
  if is_negative and negated ~= format.nan then return negated end
  return code
end

--- Returns the number that some bits stand for.
---@param name string a key of FORMATS, such as "fp16"
---@param code integer the bits, as an unsigned integer
---@return number
function M.decode(name, code)
  local format = FORMATS[name]
  local sign_bit = bit.lshift(1, format.bits - 1)
  local unsigned = code % sign_bit
  local sign = code < sign_bit and 1 or -1
  if unsigned == format.infinity then return sign * math.huge end
  if unsigned > format.last or code == format.nan and not format.lacks_nan then return 0 / 0 end
  local leading_bit = 2 ^ format.fraction
  local exponent = math.floor(unsigned / leading_bit)
  local significand = unsigned % leading_bit
  if exponent > 0 then significand = significand + leading_bit end
  local magnitude = math.ldexp(significand, math.max(exponent, 1) - format.bias - format.fraction)
  return sign > 0 and magnitude or -magnitude
end

return M
