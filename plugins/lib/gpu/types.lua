-- The types that CUDA and HIP add to C++, by the names that a kernel's signature may use.
-- tests/lua/gpu_signatures_spec.lua checks their sizes and alignments against the vendors' headers.
local kiln = require "kiln"

local M = {}

-- A vector such as float4 is named after its element, and has one to four lanes.
local ELEMENTS = {
  char = "i8",
  uchar = "u8",
  short = "i16",
  ushort = "u16",
  int = "i32",
  uint = "u32",
  long = "i64",
  ulong = "u64",
  longlong = "i64",
  ulonglong = "u64",
  float = "fp32",
  double = "fp64",
}

--- The structures that hold floats that C lacks, by backend. Each has its element's name, and then
--- "x" and its lanes if it is a vector.
M.STRUCTURES = {
  cuda = {
    __half = "fp16",
    __half2 = "fp16x2",
    __nv_bfloat16 = "bf16",
    __nv_bfloat162 = "bf16x2",
    __nv_fp8_e4m3 = "fp8e4nv",
    __nv_fp8x2_e4m3 = "fp8e4nvx2",
    __nv_fp8x4_e4m3 = "fp8e4nvx4",
    __nv_fp8_e5m2 = "fp8e5",
    __nv_fp8x2_e5m2 = "fp8e5x2",
    __nv_fp8x4_e5m2 = "fp8e5x4",
    ["cutlass::half_t"] = "fp16",
    ["cutlass::bfloat16_t"] = "bf16",
    ["cutlass::float_e4m3_t"] = "fp8e4nv",
    ["cutlass::float_e5m2_t"] = "fp8e5",
  },
  rocm = {
    __half = "fp16",
    __half2 = "fp16x2",
    hip_bfloat16 = "bf16",
    __hip_bfloat16 = "bf16",
    __hip_bfloat162 = "bf16x2",
    __hip_fp8_e4m3 = "fp8e4nv",
    __hip_fp8_e4m3_fnuz = "fp8e4b8",
    __hip_fp8_e5m2 = "fp8e5",
    __hip_fp8_e5m2_fnuz = "fp8e5b16",
  },
}

-- The other names, in the same form. kiln.dtype knows "half" already.
local OTHERS = {
  cuda = {
    half2 = "fp16x2",
    nv_half = "fp16",
    nv_half2 = "fp16x2",
    nv_bfloat16 = "bf16",
    nv_bfloat162 = "bf16x2",
    dim3 = "u32x3",
  },
  rocm = { half2 = "fp16x2", _Float16 = "fp16", dim3 = "u32x3" },
}

--- Both vendors align a vector of three as its element, and any other to its size, up to a limit.
---@param element string
---@param lanes integer
---@param limit integer
---@return kiln.DeviceType
local function vector(element, lanes, limit)
  local size = kiln.dtype(element).size
  local alignment = lanes == 3 and size or math.min(size * lanes, limit)
  return { element = element, lanes = lanes, alignment = alignment }
end

---@param word string
---@param backend string
---@param limit integer the vendor's largest alignment
---@return kiln.DeviceType?
local function find(word, backend, limit)
  local named = M.STRUCTURES[backend][word] or OTHERS[backend][word]
  local element, lanes
  if named then
    element, lanes = named:match "^(.*)x(%d)$"
    if not element then return { element = named } end
  else
    element, lanes = word:match "^(%a+)([1-4])$"
    element = ELEMENTS[element]
  end
  return element and vector(element, tonumber(lanes) --[[@as integer]], limit)
end

--- From CUDA 13, a vector of 32 bytes may have its alignment in its name, as in double4_32a.
---@type kiln.DeviceTypes
function M.cuda(word)
  local base, alignment = word:match "^(%a+4)_(%d%d)a$"
  return find(base or word, "cuda", tonumber(alignment or 16) --[[@as integer]])
end

---@type kiln.DeviceTypes
function M.rocm(word)
  return find(word, "rocm", 32)
end

return M
