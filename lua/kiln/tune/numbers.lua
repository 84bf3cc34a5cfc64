-- Reading and writing elements of any type as Lua numbers, and seeded random ones.
local dtypes = require "kiln.kernel.dtypes"
local ffi = require "ffi"

jit.on(true, true)

local M = {}

--- The floats that C lacks: bits of fraction, the exponent's bias, the largest finite code, and one
--- for NaN.
local FORMATS = {
  fp16 = { fraction = 10, bias = 15, last = 0x7bff, nan = 0x7e00, infinity = 0x7c00 },
  bf16 = { fraction = 7, bias = 127, last = 0x7f7f, nan = 0x7fc0, infinity = 0x7f80 },
  fp8e5 = { fraction = 2, bias = 15, last = 0x7b, nan = 0x7e, infinity = 0x7c },
  fp8e4nv = { fraction = 3, bias = 7, last = 0x7e, nan = 0x7f },
  fp8e4b8 = { fraction = 3, bias = 8, last = 0x7f, nan = 0x80 },
  fp8e5b16 = { fraction = 2, bias = 16, last = 0x7f, nan = 0x80 },
  fp8e4b15 = { fraction = 3, bias = 15, last = 0x7f, nan = 0x7f, lacks_nan = true },
}

---@param format table
---@param sign integer its bit
---@param code integer
---@return number
local function decode(format, sign, code)
  local size, steps = code % sign, 2 ^ format.fraction
  if size > format.last or code == format.nan and not format.lacks_nan then
    return size == format.infinity and (code < sign and 1 or -1) * math.huge or 0 / 0
  end
  local exponent = math.floor(size / steps)
  local digits = size % steps + (exponent > 0 and steps or 0)
  local value = math.ldexp(digits, math.max(exponent, 1) - format.bias - format.fraction)
  return code < sign and value or -value
end

---@param format table
---@param sign integer its bit
---@param value number
---@return integer
local function encode(format, sign, value)
  if value ~= value then return format.nan end
  local size, code = math.abs(value), format.infinity or format.last
  if size < math.huge then
    local exponent = math.max(size > 0 and select(2, math.frexp(size)) - 1 + format.bias or 1, 1)
    local digits = math.floor(math.ldexp(size, format.fraction + format.bias - exponent) + 0.5)
    code = math.min((exponent - 1) * 2 ^ format.fraction + digits, code)
  end
  local is_negative = value < 0 or 1 / value < 0
  return is_negative and code + sign ~= format.nan and code + sign or code
end

--- Functions that get and set the element at an index. A 64-bit integer is got as cdata.
---@param name string a type's
---@param address any
---@return fun(index: integer): any
---@return fun(index: integer, value: any)
function M.access(name, address)
  local dtype, format = dtypes.get(name), FORMATS[name]
  local is_raw = format or dtype.class == "bool"
  local sign, element = 2 ^ (8 * dtype.size - 1), is_raw and ("uint%d_t"):format(8 * dtype.size)
  local items = ffi.cast((element or dtype.c) .. " *", address) ---@type any
  local function get(index)
    return format and decode(format, sign, items[index]) or items[index]
  end
  local function set(index, value)
    items[index] = format and encode(format, sign, value) or value
  end
  return get, set
end

local MODULUS, MULTIPLIER = 2 ^ 31 - 1, 48271

--- Gives numbers between 0 and 1. It leaves math.random's sequence to the caller.
---@param seed string hexadecimal
---@return fun(): number
function M.random(seed)
  local state = ffi.new("double[1]", tonumber(seed:sub(1, 7), 16) + 1)
  return function()
    state[0] = state[0] * MULTIPLIER % MODULUS
    return state[0] / MODULUS
  end
end

return M
