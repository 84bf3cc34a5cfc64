-- Reads and writes the elements of a buffer of any type as Lua numbers, and makes the repeatable
-- random numbers that tuning fills buffers and shuffles candidates with.
local dtypes = require "kiln.kernel.dtypes"
local ffi = require "ffi"
local floats = require "kiln.base.floats"

jit.on(true, true)

local M = {}

--- Makes functions that get and set the element at an index, counted from 0. A boolean is got as a
--- number, and a 64-bit integer or a complex number as cdata.
---@param type_name string the elements' type, such as "fp16"
---@param address any the address of element 0
---@return fun(index: integer): any get
---@return fun(index: integer, value: any) set
function M.access(type_name, address)
  local dtype = dtypes.get(type_name)
  local is_encoded = floats.FORMATS[type_name] ~= nil
  local c_type = dtype.c
  if is_encoded or dtype.class == "bool" then c_type = ("uint%d_t"):format(8 * dtype.size) end
  local elements = ffi.cast(c_type .. " *", address) ---@type any
  local function get(index)
    if is_encoded then return (floats.decode(type_name, elements[index])) end
    return elements[index]
  end
  local function set(index, value)
    if is_encoded then value = floats.encode(type_name, value) end
    elements[index] = value
  end
  return get, set
end

-- These are the constants of the Lehmer generator MINSTD.
local MODULUS, MULTIPLIER = 2 ^ 31 - 1, 48271
local SEED_DIGITS = 7 -- So many hexadecimal digits are always below the modulus.

--- Makes a generator of numbers between 0 and 1. It has its own state, because the sequence of
--- math.random belongs to the caller.
---@param seed string hexadecimal digits
---@return fun(): number
function M.random(seed)
  local state = ffi.new("double[1]", tonumber(seed:sub(1, SEED_DIGITS), 16) + 1)
  return function()
    state[0] = state[0] * MULTIPLIER % MODULUS
    return state[0] / MODULUS
  end
end

return M
