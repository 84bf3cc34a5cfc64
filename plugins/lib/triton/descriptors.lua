-- Tensor descriptors, which tell a Triton kernel how to load and store blocks of a tensor.
local ffi = require "ffi"
local kiln = require "kiln"

jit.on(true, true)

ffi.cdef "struct kiln_tensor_map { uint64_t words[16]; } __attribute__((aligned(128)));"

local M = {}

local ALIGNMENT, RANK_MAX = 16, 5
local OPTIONS = { padding = true, round_f32_to_tf32 = true }

---@class kiln.TritonDescriptor
---@field jit_type string
---@field tensor kiln.Tensor
---@field padding "zero"|"nan"
---@field round_f32_to_tf32 boolean
---@field device? kiln.Device the last one that was found to reach it
---@field maps table<kiln.TritonTensorMap, ffi.cdata*> those made of it so far
local Descriptor = {}

--- How a kernel wants a descriptor laid out for the hardware.
---@class kiln.TritonTensorMap
---@field swizzle integer
---@field elem_type integer
---@field elem_size integer
---@field block_size integer[]
---@field fp4_padded boolean

---@param condition any
---@param need string
local function expect(condition, need)
  if not condition then kiln.fail("usage", "a tensor descriptor needs %s", need) end
end

---@param tensor kiln.Tensor
---@param block any
local function check_layout(tensor, block)
  local rank = tensor.type and tensor.shape and #tensor.shape or 0
  expect(rank >= 1 and rank <= RANK_MAX, "a tensor with a type, and one to five dimensions")
  expect(type(block) == "table" and #block == rank, "a block with a size for each dimension")
  expect(ffi.cast("uintptr_t", tensor.data) % ALIGNMENT == 0, "an address that is a multiple of 16")
  expect(tensor.strides[rank] == 1, "a dense last dimension")
  for i, size in ipairs(tensor.shape) do
    local stride = tensor.strides[i] * kiln.dtype(tensor.type).size
    expect(size > 0 and size < 2 ^ 31, "sizes above 0, and below 2^31")
    expect(
      i == rank or stride >= 0 and stride % ALIGNMENT == 0,
      "strides that are multiples of 16 bytes"
    )
    expect(
      type(block[i]) == "number" and math.frexp(block[i]) == 0.5 and block[i] >= 1,
      "a block of powers of two"
    )
  end
end

---@param memory any a kiln.tensor, or what makes one
---@param block integer[] the shape of what the kernel loads and stores
---@param options? { padding?: "zero"|"nan", round_f32_to_tf32?: boolean }
---@return kiln.TritonDescriptor
function M.new(memory, block, options)
  local tensor = kiln.tensor(memory)
  check_layout(tensor, block)
  options = options or {}
  for name in pairs(options) do
    expect(OPTIONS[name], "no options but `padding` and `round_f32_to_tf32`")
  end
  local padding, is_float = options.padding or "zero", kiln.dtype(tensor.type).class == "float"
  expect(
    padding == "zero" or padding == "nan" and is_float,
    'padding of "zero", or "nan" for floats'
  )
  expect(not options.round_f32_to_tf32 or tensor.type == "fp32", "fp32 to round to tf32")
  return setmetatable({
    jit_type = ("tensordesc<%s[%s]>"):format(tensor.type, table.concat(block, ",")),
    tensor = tensor,
    padding = padding,
    round_f32_to_tf32 = options.round_f32_to_tf32 or false,
    maps = setmetatable({}, { __mode = "k" }),
  }, Descriptor)
end

---@param value any
---@param parameter kiln.TritonParameter
---@return boolean
function M.fits(value, parameter)
  return getmetatable(value) == Descriptor and value.jit_type == parameter.type
end

--- Triton numbers the types as the hardware does, and the driver differs in three.
---@param descriptor kiln.TritonDescriptor
---@param wanted kiln.TritonTensorMap
---@return integer
local function element_type(descriptor, wanted)
  local K = require("kiln.plugins.lib.gpu.cuda").constants
  local renumbered = {
    [8] = K.CU_TENSOR_MAP_DATA_TYPE_FLOAT32_FTZ,
    [9] = K.CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
    [10] = K.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
  }
  return descriptor.round_f32_to_tf32 and K.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
    or renumbered[wanted.elem_type]
    or wanted.elem_type
end

--- Makes a descriptor's CUtensorMap for one kernel, and keeps it.
---@param descriptor kiln.TritonDescriptor
---@param wanted kiln.TritonTensorMap
---@param device kiln.Device
---@return ffi.cdata*
function M.map(descriptor, wanted, device)
  local tensor, shape, strides, box = descriptor.tensor, {}, {}, {}
  for inner = 1, #tensor.shape do
    local outer = #tensor.shape + 1 - inner
    shape[inner], box[inner] = tensor.shape[outer], wanted.block_size[outer]
    strides[inner] = tensor.strides[outer] * wanted.elem_size
  end
  if wanted.fp4_padded then shape[1] = 2 * shape[1] end
  local map = ffi.new "struct kiln_tensor_map"
  device:call("map_tensor", map, {
    data = tensor.data,
    type = element_type(descriptor, wanted),
    swizzle = wanted.swizzle,
    shape = shape,
    strides = strides,
    box = box,
    pads_with_nan = descriptor.padding == "nan",
  })
  descriptor.maps[wanted] = map
  return map
end

return M
