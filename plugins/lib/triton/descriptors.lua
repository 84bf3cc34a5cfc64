-- Makes tensor descriptors, which tell a Triton kernel how to load and store blocks of a tensor. On
-- hardware with a tensor memory accelerator, a launch passes a descriptor as a CUtensorMap, which
-- the driver encodes. `new` is public: docs/backends/triton.md describes it.
local ffi = require "ffi"
local kiln = require "kiln"

jit.on(true, true)

ffi.cdef "struct kiln_tensor_map { uint64_t words[16]; } __attribute__((aligned(128)));"

local M = {}

local ALIGNMENT = 16
local RANK_MAX = 5
local OPTIONS = { padding = true, round_f32_to_tf32 = true }

---@class kiln.TritonDescriptor
---@field jit_type string its type in a signature, such as "tensordesc<fp16[64,64]>"
---@field tensor kiln.Tensor
---@field padding "zero"|"nan"
---@field round_f32_to_tf32 boolean
---@field device? kiln.Device the last device that was found to reach the tensor
---@field maps table<kiln.TritonTensorMap, ffi.cdata*> the tensor maps made of it so far
local Descriptor = {}
Descriptor.__index = Descriptor -- This makes a descriptor an object, which a host does not copy.

--- How a compiled kernel wants a descriptor's tensor map. The fields are Triton's.
---@class kiln.TritonTensorMap
---@field swizzle integer
---@field elem_type integer
---@field elem_size integer
---@field block_size integer[]
---@field fp4_padded boolean

--- Raises a usage error unless a condition holds.
---@param condition any
---@param need string what the descriptor needs
local function expect(condition, need)
  if not condition then kiln.fail("usage", "a tensor descriptor needs %s", need) end
end

--- Checks a tensor and a block against the hardware's rules.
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
    local is_aligned = stride >= 0 and stride % ALIGNMENT == 0
    expect(i == rank or is_aligned, "strides that are multiples of 16 bytes")
    local is_power = type(block[i]) == "number" and math.frexp(block[i]) == 0.5 and block[i] >= 1
    expect(is_power, "a block of powers of two")
  end
end

---@class kiln.TritonDescriptorOptions
---@field padding? "zero"|"nan" what a load gives outside the tensor; by default zero
---@field round_f32_to_tf32? boolean whether a load rounds fp32 to tf32

--- Returns a descriptor, to pass to a kernel as an argument.
---@param memory any a kiln.tensor, or what makes one
---@param block integer[] the shape of what the kernel loads and stores
---@param options? kiln.TritonDescriptorOptions how the kernel's loads behave
---@return kiln.TritonDescriptor
function M.new(memory, block, options)
  local tensor = kiln.tensor(memory)
  check_layout(tensor, block)
  options = options or {}
  for name in pairs(options) do
    expect(OPTIONS[name], "no options but `padding` and `round_f32_to_tf32`")
  end
  local padding = options.padding or "zero"
  local is_float = kiln.dtype(tensor.type).class == "float"
  local can_pad = padding == "zero" or padding == "nan" and is_float
  expect(can_pad, 'padding of "zero", or "nan" for floats')
  expect(not options.round_f32_to_tf32 or tensor.type == "fp32", "fp32 to round to tf32")
  return setmetatable({
    jit_type = ("tensordesc<%s[%s]>"):format(tensor.type, table.concat(block, ",")),
    tensor = tensor,
    padding = padding,
    round_f32_to_tf32 = options.round_f32_to_tf32 or false,
    maps = setmetatable({}, { __mode = "k" }),
  }, Descriptor)
end

--- Says whether a value is a descriptor of a parameter's type.
---@param value any
---@param parameter kiln.TritonParameter
---@return boolean
function M.fits(value, parameter)
  return getmetatable(value) == Descriptor and value.jit_type == parameter.type
end

--- Returns the driver's number for the type of a tensor map's elements. Triton numbers the types as
--- the hardware does, and the driver numbers three of them differently.
---@param descriptor kiln.TritonDescriptor
---@param wanted kiln.TritonTensorMap
---@return integer
local function element_type(descriptor, wanted)
  local K = require "kiln.plugins.lib.gpu.tensor_map_types"
  local renumbered = {
    [8] = K.CU_TENSOR_MAP_DATA_TYPE_FLOAT32_FTZ,
    [9] = K.CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
    [10] = K.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
  }
  if descriptor.round_f32_to_tf32 then return K.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 end
  return renumbered[wanted.elem_type] or wanted.elem_type
end

--- Makes a descriptor's CUtensorMap for one kernel's parameter, and keeps it in `descriptor.maps`.
---@param descriptor kiln.TritonDescriptor
---@param wanted kiln.TritonTensorMap
---@param device kiln.Device
---@return ffi.cdata*
function M.map(descriptor, wanted, device)
  local tensor = descriptor.tensor
  local shape, strides, box = {}, {}, {} -- The driver lists the innermost dimension first.
  for inner = 1, #tensor.shape do
    local outer = #tensor.shape + 1 - inner
    shape[inner] = tensor.shape[outer]
    box[inner] = wanted.block_size[outer]
    strides[inner] = tensor.strides[outer] * wanted.elem_size
  end
  if wanted.fp4_padded then shape[1] = 2 * shape[1] end -- Each byte holds two elements.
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
