-- Compares a candidate's output with the golden output, element by element. Integers must be within
-- the absolute tolerance, and floats within `absolute + relative * size`. The size of a complex
-- number is its modulus.
local buffers = require "kiln.tune.buffers"
local dtypes = require "kiln.kernel.dtypes"
local ffi = require "ffi"
local numbers = require "kiln.tune.numbers"

jit.on(true, true)

local M = {}

local COMPLEX = ffi.typeof "complex double"
local SAMPLES_MAX = 1000
local RELATIVE_TOLERANCES = { fp64 = 1e-9, fp32 = 1e-4, fp16 = 1e-2, bf16 = 4e-2 }
local FP8_TOLERANCE = 0.3

---@param number any a complex number
---@return number
local function modulus(number)
  local larger = math.max(math.abs(number.re), math.abs(number.im))
  if larger == 0 or larger == math.huge then return larger end
  return larger * math.sqrt((number.re / larger) ^ 2 + (number.im / larger) ^ 2)
end

--- Whether two floats are equal, or are both NaN.
---@param a number
---@param b number
---@return boolean
local function are_alike(a, b)
  return a == b or (a ~= a and b ~= b)
end

--- Estimates the typical size of the elements that the reference wrote. A sum that cancels to
--- nearly zero has as much rounding error as its neighbours, so its tolerance is taken from their
--- size. The estimate is the lower quartile of the distinct sizes, which a mask value such as -1e9
--- cannot sway however often it occurs.
---@param get fun(index: integer): any
---@param was_written fun(index: integer): boolean
---@param count integer the number of elements
---@param size_of fun(element: any): number
---@return number
local function typical_size(get, was_written, count, size_of)
  local sizes = {}
  local seen = { [0] = true, [math.huge] = true }
  local random = numbers.random "0"
  for i = 0, math.min(count, SAMPLES_MAX) - 1 do
    local index = count > SAMPLES_MAX and math.floor(random() * count) or i
    local size = size_of(get(index))
    local is_nan = size ~= size
    if not is_nan and not seen[size] and was_written(index) then
      seen[size] = true
      table.insert(sizes, size)
    end
  end
  table.sort(sizes)
  return sizes[math.ceil(#sizes / 4)] or 0
end

--- The distance is unsigned, because that between two 64-bit integers may not fit a signed one.
---@param a any
---@param b any
---@return number?
local function integer_distance(a, b)
  local distance = a > b and a - b or b - a
  return tonumber(ffi.cast("uint64_t", distance))
end

--- Makes a function that says how a buffer differs from the golden output, or returns nil.
---@param block kiln.ProblemBlock
---@param initial kiln.PaddedBuffer the block before any run
---@param golden kiln.PaddedBuffer the block as the reference left it
---@param tolerance { relative: number?, absolute: number? }
---@return fun(buffer: kiln.PaddedBuffer): string?
function M.checker(block, initial, golden, tolerance)
  local dtype = dtypes.get(block.type)
  local is_float = not dtype.is_integer
  local count = math.floor(block.bytes / dtype.size)
  local get_golden = numbers.access(block.type, golden.start + buffers.RED_ZONE)
  local relative = tolerance.relative
    or RELATIVE_TOLERANCES[(dtype.part or dtype).name]
    or FP8_TOLERANCE
  local absolute = tolerance.absolute or 0
  local function was_written(index)
    return not buffers.are_equal(initial, golden, buffers.RED_ZONE + index * dtype.size, dtype.size)
  end
  local size_of = dtype.part and modulus or math.abs
  local typical = is_float and typical_size(get_golden, was_written, count, size_of) or 0

  local function is_close_complex(got, wanted)
    local distance = modulus(COMPLEX(got.re - wanted.re, got.im - wanted.im))
    if distance < math.huge then
      return distance <= absolute + relative * math.max(modulus(wanted), typical)
    end
    return are_alike(got.re, wanted.re) and are_alike(got.im, wanted.im)
  end

  local function is_close(got, wanted)
    if not is_float then return integer_distance(got, wanted) <= absolute end
    if dtype.part then return (is_close_complex(got, wanted)) end
    -- Rounding goes either way, so a branch on the sign of the difference would be slow.
    local distance = math.abs(got - wanted)
    if distance < math.huge then
      return distance <= absolute + relative * math.max(math.abs(wanted), typical)
    end
    return (are_alike(got, wanted))
  end

  return function(buffer)
    if buffers.are_equal(buffer, golden) then return nil end
    local get = numbers.access(block.type, buffer.start + buffers.RED_ZONE)
    local wrong_count = 0
    local first
    for index = 0, count - 1 do
      if not is_close(get(index), get_golden(index)) then
        wrong_count = wrong_count + 1
        first = first or index
      end
    end
    if not first then return nil end
    local format = "%d of the %d elements of '%s' are wrong: element %d is %s, not %s"
    return format:format(wrong_count, count, block.name, first, get(first), get_golden(first))
  end
end

--- Tells whether a block has elements, and all of them are NaN.
---@param block kiln.ProblemBlock
---@param buffer kiln.PaddedBuffer
---@return boolean
function M.is_all_nan(block, buffer)
  local get = numbers.access(block.type, buffer.start + buffers.RED_ZONE)
  for index = 0, math.floor(block.bytes / dtypes.get(block.type).size) - 1 do
    local value = tonumber(get(index)) -- Of a complex number, this is the real part.
    if value == value then return false end
  end
  return block.bytes > 0
end

return M
