-- Whether a candidate's numbers are near enough to the reference's.
local dtypes = require "kiln.kernel.dtypes"
local ffi = require "ffi"
local images = require "kiln.tune.buffers"
local numbers = require "kiln.tune.numbers"

jit.on(true, true)

local M = {}

local SAMPLES = 1000
local TOLERANCES = { fp64 = 1e-9, fp32 = 1e-4, fp16 = 1e-2, bf16 = 4e-2 }
local FP8_TOLERANCE = 0.3

--- A sum that cancels to nearly nothing is as far off as the others, so it is held to their size.
--- A low quantile of distinct sizes is not swayed by a mask of -1e9, however much of that there is.
---@param get fun(index: integer): number
---@param is_changed fun(index: integer): boolean
---@param count integer
---@return number
local function usual_size(get, is_changed, count)
  local sizes, seen, random = {}, { [0] = true, [math.huge] = true }, numbers.random "0"
  for i = 0, math.min(count, SAMPLES) - 1 do
    local index = count > SAMPLES and math.floor(random() * count) or i
    local size = math.abs(get(index))
    if size == size and not seen[size] and is_changed(index) then
      sizes[#sizes + 1], seen[size] = size, true
    end
  end
  table.sort(sizes)
  return sizes[math.ceil(#sizes / 4)] or 0
end

--- Two 64-bit integers may be further apart than a signed one can say.
---@param a any
---@param b any
---@return number?
local function integer_gap(a, b)
  local gap = a > b and a - b or b - a
  return tonumber(ffi.cast("uint64_t", gap))
end

--- Gives a function that says how an image differs from the expected one, if it does.
---@param block { bytes: integer, type: string, name: string }
---@param initial kiln.BlockImage
---@param expected kiln.BlockImage
---@param tolerance { relative: number?, absolute: number? }
---@return fun(image: kiln.BlockImage): string?
function M.checker(block, initial, expected, tolerance)
  local dtype = dtypes.get(block.type)
  local is_float, count = dtype.class == "float", math.floor(block.bytes / dtype.size)
  local wanted = numbers.access(block.type, expected.start + images.GUARD)
  local relative = tolerance.relative or TOLERANCES[block.type] or FP8_TOLERANCE
  local absolute = tolerance.absolute or 0
  local usual = not is_float and 0
    or usual_size(wanted, function(index)
      return not images.agree(initial, expected, images.GUARD + index * dtype.size, dtype.size)
    end, count)
  local function is_near(got, want)
    if not is_float then return integer_gap(got, want) <= absolute end
    local gap = math.abs(got - want) -- Rounding goes either way, so a branch on it is slow.
    if gap < math.huge then return gap <= absolute + relative * math.max(math.abs(want), usual) end
    return got == want or (got ~= got and want ~= want)
  end
  return function(image)
    if images.agree(image, expected) then return nil end
    local got, wrong, first = numbers.access(block.type, image.start + images.GUARD), 0, nil
    for index = 0, count - 1 do
      if not is_near(got(index), wanted(index)) then
        wrong, first = wrong + 1, first or index
      end
    end
    local format = "%d of the %d elements of '%s' are wrong: element %d is %s, not %s"
    return first and format:format(wrong, count, block.name, first, got(first), wanted(first))
  end
end

--- Whether every element is NaN.
---@param block { bytes: integer, type: string }
---@param image kiln.BlockImage
---@return boolean
function M.is_blank(block, image)
  local get = numbers.access(block.type, image.start + images.GUARD)
  for index = 0, math.floor(block.bytes / dtypes.get(block.type).size) - 1 do
    local value = get(index)
    if value == value then return false end
  end
  return block.bytes > 0
end

return M
