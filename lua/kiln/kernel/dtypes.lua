-- The table of element types that kernels and tensors have. C, NumPy, PyTorch, Triton and DLPack
-- each name them differently. This module maps every spelling to one description, which goes by
-- Triton's name, or by NumPy's for the complex types that Triton lacks.
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local ranges = require "kiln.base.ranges"

local M = {}

---@class kiln.Dtype
---@field name string such as "fp32"
---@field c string its type for the FFI; a type that C lacks is a structure with the field `bits`
---@field size integer in bytes
---@field class "int"|"uint"|"bool"|"float"|"complex"
---@field part? kiln.Dtype the type of a complex number's real and imaginary parts
---@field index integer its position in `all`
---@field is_integer boolean whether it is an integer or a boolean
---@field is_native boolean whether it is one of C's integer or real types
---@field dlpack_code? integer its DLDataTypeCode, if DLPack has the type
---@field range kiln.Range
---@field holds fun(value: any): boolean false for a number that would wrap, truncate or overflow

--- Every type, in a fixed order.
M.all = {} ---@type kiln.Dtype[]
local by_spelling = {} ---@type table<string, kiln.Dtype>
local by_dlpack = {} ---@type table<integer, kiln.Dtype> by `dlpack_key`

local FLOAT_RANGES = {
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

local COMPLEX_PARTS = { complex64 = "fp32", complex128 = "fp64" }

---@param code integer a DLDataTypeCode
---@param bits integer
---@return integer
local function dlpack_key(code, bits)
  return code * 256 + bits
end

---@param name string
---@param bits integer
---@return "int"|"uint"|"bool"|"float"|"complex" class
---@return kiln.Range
local function classify(name, bits)
  if FLOAT_RANGES[name] then return "float", FLOAT_RANGES[name] end
  if COMPLEX_PARTS[name] then return "complex", FLOAT_RANGES[COMPLEX_PARTS[name]] end
  if name == "i1" then return "bool", ranges.integer(1, false) end
  if name:find "^u" then return "uint", ranges.integer(bits, false) end
  return "int", ranges.integer(bits, true)
end

---@param name string Triton's name for the type
---@param bits integer the space that one element takes
---@param dlpack_code integer? its DLDataTypeCode, if DLPack has the type
---@param c string|false its name in C, if C has the type
---@param ... string other spellings
local function add(name, bits, dlpack_code, c, ...)
  if not c then ffi.cdef(("struct kiln_%s { uint%d_t bits; };"):format(name, bits)) end
  local class, range = classify(name, bits)
  local dtype = {
    name = name,
    c = c or ("struct kiln_" .. name),
    size = bits / 8,
    class = class,
    index = #M.all + 1,
    part = by_spelling[COMPLEX_PARTS[name]],
    is_integer = range.least ~= nil,
    is_native = c ~= false and class ~= "complex",
    dlpack_code = dlpack_code,
    range = range,
    holds = function(value)
      if not ranges.is_complex(value) then return (ranges.holds(range, value)) end
      return class == "complex" and ranges.holds(range, value.re) and ranges.holds(range, value.im)
    end,
  }
  jit.on(dtype.holds)
  M.all[dtype.index] = dtype
  for _, spelling in ipairs { name, dtype.c, ... } do
    by_spelling[spelling] = dtype
  end
  if dlpack_code then by_dlpack[dlpack_key(dlpack_code, bits)] = dtype end
end

-- DLPack's type codes.
local INT, UINT, FLOAT, BFLOAT, COMPLEX, BOOL = 0, 1, 2, 4, 5, 6
local E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ = 10, 11, 12, 13

add("i1", 8, BOOL, "bool", "int1", "u1")
add("i8", 8, INT, "int8_t", "int8", "char", "signed char")
add("i16", 16, INT, "int16_t", "int16", "short")
add("i32", 32, INT, "int32_t", "int32", "int")
add("i64", 64, INT, "int64_t", "int64", "long", "long long", "ptrdiff_t")
add("u8", 8, UINT, "uint8_t", "uint8", "unsigned char")
add("u16", 16, UINT, "uint16_t", "uint16", "unsigned short")
add("u32", 32, UINT, "uint32_t", "uint32", "unsigned", "unsigned int")
add("u64", 64, UINT, "uint64_t", "uint64", "unsigned long", "size_t")
add("fp32", 32, FLOAT, "float", "float32", "f32")
add("fp64", 64, FLOAT, "double", "float64", "f64")
add("fp16", 16, FLOAT, false, "float16", "f16", "half")
add("bf16", 16, BFLOAT, false, "bfloat16")
add("fp8e4nv", 8, E4M3FN, false, "float8e4nv", "float8_e4m3fn")
add("fp8e4b8", 8, E4M3FNUZ, false, "float8e4b8", "float8_e4m3fnuz")
add("fp8e5", 8, E5M2, false, "float8e5", "float8_e5m2")
add("fp8e5b16", 8, E5M2FNUZ, false, "float8e5b16", "float8_e5m2fnuz")
add("fp8e4b15", 8, nil, false, "float8e4b15")
add("complex64", 64, COMPLEX, "complex float", "float _Complex", "std::complex<float>")
add("complex128", 128, COMPLEX, "complex double", "double _Complex", "std::complex<double>")

--- Returns the type that a name means, or nil.
---@param spelling any such as "fp32", "float32" or "float", which are one type
---@return kiln.Dtype?
function M.find(spelling)
  return by_spelling[spelling]
end

--- Returns the type that an FFI type is, or nil.
---@param described kiln.CType
---@return kiln.Dtype?
function M.of_ctype(described)
  local part = described.kind == "complex" and described.element
  return by_spelling[part and "complex " .. part.name or described.name]
end

--- Returns the type that a name means, or raises a usage error.
---@param spelling string as for `find`
---@return kiln.Dtype
function M.get(spelling)
  if by_spelling[spelling] then return by_spelling[spelling] end
  local names = {}
  for i, dtype in ipairs(M.all) do
    names[i] = dtype.name
  end
  return errors.unknown("there is no type", spelling, names)
end

--- Returns the type that DLPack describes, or raises a usage error.
---@param dtype any a DLDataType
---@return kiln.Dtype
function M.of_dlpack(dtype)
  local found = dtype.lanes == 1 and by_dlpack[dlpack_key(dtype.code, dtype.bits)]
  if found then return found end
  if dtype.lanes == 1 and dtype.code == FLOAT then
    return errors.raise("usage", "floats of %d bits are not supported", dtype.bits)
  end
  local format = "DLPack's type with code %d, %d bits and %d lanes is not supported"
  return errors.raise("usage", format, dtype.code, dtype.bits, dtype.lanes)
end

return M
