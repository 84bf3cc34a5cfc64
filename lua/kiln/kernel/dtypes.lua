-- The types of numbers in kernels and tensors, under Triton's names.
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local ranges = require "kiln.base.ranges"

local M = {}

---@class kiln.Dtype
---@field name string such as "fp32"
---@field c string its type for the FFI; one that C lacks is a structure with the field `bits`
---@field size integer in bytes
---@field class "int"|"uint"|"bool"|"float"
---@field index integer its place in `all`
---@field is_native boolean whether C has it
---@field range kiln.Range
---@field holds fun(value: any): boolean false for a number that it would wrap, truncate or overflow

M.all = {} ---@type kiln.Dtype[]
local by_spelling = {} ---@type table<string, kiln.Dtype>
local by_dlpack = {} ---@type table<integer, kiln.Dtype>

local FLOATS = {
  fp64 = { limit = math.huge },
  fp32 = ranges.FLOAT,
  fp16 = ranges.float(65504, 10),
  bf16 = ranges.float(2 ^ 128 - 2 ^ 120, 7),
  fp8e4nv = ranges.float(448, 3),
  fp8e4b8 = ranges.float(240, 3),
  fp8e5 = ranges.float(57344, 2),
  fp8e5b16 = ranges.float(57344, 2),
  fp8e4b15 = ranges.float(1.875, 3),
}

---@param name string
---@param bits integer
---@param code integer? DLPack's
---@param c string|false
---@param ... string other spellings
local function add(name, bits, code, c, ...)
  if not c then ffi.cdef(("struct kiln_%s { uint%d_t bits; };"):format(name, bits)) end
  local is_signed = name:find "^i" ~= nil and c ~= "bool"
  local range = FLOATS[name] or ranges.integer(c == "bool" and 1 or bits, is_signed)
  local dtype = {
    name = name,
    c = c or ("struct kiln_" .. name),
    size = bits / 8,
    class = c == "bool" and c or ({ i = "int", u = "uint" })[name:sub(1, 1)] or "float",
    index = #M.all + 1,
    is_native = c ~= false,
    range = range,
    holds = function(value)
      return (ranges.holds(range, value))
    end,
  }
  jit.on(dtype.holds)
  M.all[dtype.index] = dtype
  for _, spelling in ipairs { name, dtype.c, ... } do
    by_spelling[spelling] = dtype
  end
  if code then by_dlpack[code * 256 + bits] = dtype end
end

add("i1", 8, 6, "bool", "int1", "u1")
add("i8", 8, 0, "int8_t", "int8", "char", "signed char")
add("i16", 16, 0, "int16_t", "int16", "short")
add("i32", 32, 0, "int32_t", "int32", "int")
add("i64", 64, 0, "int64_t", "int64", "long", "long long", "ptrdiff_t")
add("u8", 8, 1, "uint8_t", "uint8", "unsigned char")
add("u16", 16, 1, "uint16_t", "uint16", "unsigned short")
add("u32", 32, 1, "uint32_t", "uint32", "unsigned", "unsigned int")
add("u64", 64, 1, "uint64_t", "uint64", "unsigned long", "size_t")
add("fp32", 32, 2, "float", "float32", "f32")
add("fp64", 64, 2, "double", "float64", "f64")
add("fp16", 16, 2, false, "float16", "f16", "half")
add("bf16", 16, 4, false, "bfloat16")
add("fp8e4nv", 8, 10, false, "float8e4nv", "float8_e4m3fn")
add("fp8e4b8", 8, 11, false, "float8e4b8", "float8_e4m3fnuz")
add("fp8e5", 8, 12, false, "float8e5", "float8_e5m2")
add("fp8e5b16", 8, 13, false, "float8e5b16", "float8_e5m2fnuz")
add("fp8e4b15", 8, nil, false, "float8e4b15")

--- An FFI value's type, as C writes it.
---@param value any
---@return string
function M.c_type(value)
  return tostring(ffi.typeof(value)):sub(7, -2)
end

---@param spelling any
---@return kiln.Dtype?
function M.find(spelling)
  return by_spelling[spelling]
end

--- The type that a name means: "fp32", "float32" and "float" are one.
---@param spelling string
---@return kiln.Dtype
function M.get(spelling)
  if by_spelling[spelling] then return by_spelling[spelling] end
  local names = {}
  for i, dtype in ipairs(M.all) do
    names[i] = dtype.name
  end
  return errors.unknown("there is no type", spelling, names)
end

--- The type of a DLDataType.
---@param dtype any
---@return kiln.Dtype
function M.of_dlpack(dtype)
  local found = dtype.lanes == 1 and by_dlpack[dtype.code * 256 + dtype.bits]
  local format = "DLPack's type with code %d, %d bits and %d lanes is not supported"
  return found or errors.raise("usage", format, dtype.code, dtype.bits, dtype.lanes)
end

return M
