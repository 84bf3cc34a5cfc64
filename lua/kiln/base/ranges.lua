-- Which numbers a C type holds. The FFI wraps and truncates, so whatever hands it a number asks
-- here first. Results are in brackets, since the JIT gives up after fifteen tail calls.
local ffi = require "ffi"

jit.on(true, true)

local M = {}

local SIGNED, UNSIGNED = ffi.typeof "int64_t", ffi.typeof "uint64_t"
local abs, floor, tobit, type = math.abs, math.floor, bit.tobit, type

---@class kiln.Range
---@field limit number the least that is too large
---@field least? number of an integer
---@field has_int32? boolean whether it has every int32_t

---@param bits integer
---@param is_signed boolean
---@return kiln.Range
function M.integer(bits, is_signed)
  local limit = 2 ^ (is_signed and bits - 1 or bits)
  return { least = is_signed and -limit or 0, limit = limit, has_int32 = is_signed and bits >= 32 }
end

--- A float holds what it rounds to a finite number, and also the infinities and NaN.
---@param largest number
---@param fraction integer its bits
---@return kiln.Range
function M.float(largest, fraction)
  local _, exponent = math.frexp(largest)
  return { limit = largest + 2 ^ (exponent - fraction - 2) }
end

M.FLOAT = M.float(2 ^ 128 - 2 ^ 104, 23)

--- A 64-bit integer is compared in its own type, where the nearest double could be out of range.
---@param range kiln.Range
---@param value any
---@return boolean
local function holds_wide(range, value)
  if ffi.istype(SIGNED, value) and value < 0 then return value >= range.least end
  return range.limit == 2 ^ 64 or ffi.cast(UNSIGNED, value) < ffi.cast(UNSIGNED, range.limit)
end

--- False for a number, Lua's or the FFI's, that is out of range. Other values are not judged.
---@param range kiln.Range
---@param value any
---@return boolean
function M.holds(range, value)
  if type(value) == "cdata" then
    local is_wide = ffi.istype(SIGNED, value) or ffi.istype(UNSIGNED, value)
    if is_wide and range.least then return (holds_wide(range, value)) end
    value = tonumber(value)
  end
  if type(value) ~= "number" then return true end
  -- The JIT drops this test for a value that it knows to be an integer.
  if range.has_int32 and tobit(value) == value then return true end
  if not range.least then return not (abs(value) >= range.limit and abs(value) < math.huge) end
  return floor(value) == value and value >= range.least and value < range.limit
end

return M
