-- kiln.tensor. A kernel may be handed its memory as an FFI array or pointer, as a GPU buffer or as
-- a DLPack tensor. This module describes all of those in one way (address, element type, shape,
-- strides and where the memory can be used), and makes views of them that are checked for bounds.
local core = require "kiln.base.core"
local ctypes = require "kiln.base.ctypes"
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"

local M = {}

local ALIGNMENT = 64
local LARGEST = 2 ^ 1023 -- Sizes and strides need only be finite, since bounds are checked later.
local BYTES = ffi.typeof "char *"
local OPAQUE = ffi.typeof "void *"
local LAYOUT_FIELDS = { type = true, shape = true, strides = true, offset = true }
local DLPACK_MAJOR = 1
local DLPACK_READ_ONLY = 1 -- DLPACK_FLAG_BITMASK_READ_ONLY

--- Where some memory can be used: on the "host", or on a kind of device. `true` allows every device
--- of that kind, and "own" only the device that the memory belongs to.
---@alias kiln.Places table<string, true|"own">

local HOST = { host = true }
local ANYWHERE = {} -- Nothing is known about a bare pointer, so it is trusted.
local NOWHERE = {} -- This differs from ANYWHERE only by its identity.

---@type table<integer, kiln.Places> by DLDeviceType
local DLPACK_PLACES = {
  [1] = HOST, -- kDLCPU
  [2] = { cuda = "own" }, -- kDLCUDA
  [3] = { host = true, cuda = true }, -- kDLCUDAHost, which is pinned memory
  [4] = { opencl = true }, -- kDLOpenCL
  [10] = { rocm = "own" }, -- kDLROCM
  [11] = { host = true, rocm = true }, -- kDLROCMHost, which is pinned memory
  [13] = { host = true, cuda = true }, -- kDLCUDAManaged
}

--- A view of some memory. It keeps alive whatever it was made from.
---@class kiln.Tensor
---@field data ffi.cdata* the address of its first element; for OpenCL, a cl_mem
---@field type? string such as "fp32"; nil for a void pointer
---@field shape? integer[] nil for a bare pointer
---@field strides? integer[] in elements
---@field read_only boolean
---@field source any what it was made from
---@field device? kiln.Device the device, if it was made from a buffer
---@field places kiln.Places
---@field index? integer the index of the device that its memory belongs to
---@field bounds? number[] the first byte that a view may use and the byte after the last, counted
---from `data`
local Tensor = { what = "tensor" }
Tensor.__index = Tensor

--- Whether memory can be used on the host, or on some device.
---@param places kiln.Places where the memory can be used
---@param own_index integer? the device that the memory belongs to
---@param kind string "host", or a kind of device
---@param index integer? the device's index, or nil for any device of that kind
---@return boolean
function M.reaches(places, own_index, kind, index)
  local reach = places[kind]
  if reach == "own" then return index == nil or index == own_index end
  return reach == true or places == ANYWHERE
end
jit.on(M.reaches) -- The JIT is off for kiln's modules, except for functions that launches call.

--- Whether code on the host, or on some device, can use the tensor. A bare pointer is trusted.
---@param kind string "host", or a kind of device such as "cuda"
---@param index? integer the device's index; by default any device of that kind will do
---@return boolean
function Tensor:is_on(kind, index)
  return M.reaches(self.places, self.index, kind, index)
end

--- Returns a typed pointer to the first element. The pointer does not keep the tensor alive.
---@return ffi.cdata*
function Tensor:pointer()
  local name = self.type and dtypes.get(self.type).c or "void"
  return ffi.cast((self.read_only and "const " or "") .. name .. " *", self.data)
end

--- Returns the span of bytes that the elements lie in, counted from `data`.
---@return number from the first byte, which is negative if a stride is
---@return number before the byte after the last
function Tensor:extent()
  local first, last = 0, 0
  for i, size in ipairs(self.shape) do
    if size == 0 then return 0, 0 end
    local reach = (size - 1) * self.strides[i]
    first = first + math.min(reach, 0)
    last = last + math.max(reach, 0)
  end
  local size = dtypes.get(self.type).size
  return first * size, (last + 1) * size
end

--- An OpenCL buffer is a handle and not an address, so nothing can be added to it.
local function raise_opencl_offset()
  errors.raise("usage", "an OpenCL tensor cannot have an offset: make a sub-buffer")
end

--- Returns the strides of a dense tensor whose last dimension varies fastest.
---@param shape integer[]
---@return integer[]
function M.row_major(shape)
  local strides = {}
  local stride = 1
  for i = #shape, 1, -1 do
    strides[i] = stride
    stride = stride * shape[i]
  end
  return strides
end

--- What the type of an FFI value says about the memory that it stands for.
---@class kiln.Memory
---@field form "array"|"pointer"|"dlpack"|"managed"|"versioned" the last three are a DLTensor, a
---DLManagedTensor and a DLManagedTensorVersioned
---@field type? string the element type of an array or a pointer; nil for void
---@field read_only boolean

---@param value any
---@param field string
---@return boolean
local function has_field(value, field)
  return (pcall(function()
    return value[field]
  end))
end

--- The user's code declares DLPack's structures, so they are recognised by their fields.
---@param value ffi.cdata* a structure, or a pointer to one
---@return kiln.Memory?
local function dlpack_memory_of(value)
  if value == nil then return nil end
  if has_field(value, "byte_offset") then return { form = "dlpack", read_only = false } end
  if not has_field(value, "dl_tensor") then return nil end
  return { form = has_field(value, "version") and "versioned" or "managed", read_only = false }
end

--- Describes an FFI value as memory, or returns nil if it is not memory that a kernel can take.
---@param value ffi.cdata*
---@return kiln.Memory?
function M.memory_of(value)
  local described = ctypes.describe(value)
  local innermost = ctypes.innermost(described)
  local dtype = dtypes.of_ctype(innermost)
  if innermost.kind == "struct" and not dtype then return dlpack_memory_of(value) end
  if not dtype and innermost.kind ~= "void" then return nil end
  -- A row of a matrix is a reference to an array.
  if described.kind == "reference" and described.element.kind == "array" then
    described = described.element --[[@as kiln.CType]]
  end
  if described.kind ~= "array" and described.kind ~= "pointer" then return nil end
  local _, inner_pointers = ctypes.innermost(described.element)
  if inner_pointers > 0 then return nil end
  return { form = described.kind, type = dtype and dtype.name, read_only = innermost.is_const }
end

--- Finds the DLTensor in any of DLPack's structures.
---@param value any
---@param form string as `memory_of` gives it
---@return any tensor the DLTensor
---@return boolean read_only
function M.open_dlpack(value, form)
  if form == "dlpack" then return value, false end
  if form ~= "versioned" then return value.dl_tensor, false end
  if value.version.major ~= DLPACK_MAJOR then
    errors.raise("usage", "a tensor is of DLPack %d, and kiln reads version 1", value.version.major)
  end
  return value.dl_tensor, bit.band(value.flags, DLPACK_READ_ONLY) ~= 0
end
jit.on(M.open_dlpack)

--- Returns the address of a DLTensor's first element.
---@param tensor any a DLTensor
---@return ffi.cdata*
function M.address_in(tensor)
  return (ffi.cast(OPAQUE, ffi.cast(BYTES, tensor.data) + tensor.byte_offset))
end
jit.on(M.address_in)

---@param value any one of DLPack's structures
---@param form string
---@return table fields those of a kiln.Tensor
local function from_dlpack(value, form)
  local given, read_only = M.open_dlpack(value, form)
  local places = DLPACK_PLACES[tonumber(given.device.device_type)] or NOWHERE
  if places.opencl and given.byte_offset ~= 0 then raise_opencl_offset() end
  local shape, strides = {}, {}
  for i = 1, given.ndim do
    shape[i] = tonumber(given.shape[i - 1])
    if given.strides ~= nil then strides[i] = tonumber(given.strides[i - 1]) end
  end
  return {
    data = M.address_in(given),
    type = dtypes.of_dlpack(given.dtype).name,
    shape = shape,
    strides = strides[1] and strides or M.row_major(shape),
    read_only = read_only,
    places = places,
    index = given.device.device_id,
  }
end

--- Memory of no known type is counted in bytes.
---@param tensor table
---@return integer bytes
local function element_size(tensor)
  return tensor.type and dtypes.get(tensor.type).size or 1
end

--- Gives a tensor one dimension, which covers all its memory.
---@param tensor table
---@param bytes number the size of the memory
---@return table tensor
local function make_flat(tensor, bytes)
  tensor.bounds = { 0, bytes }
  tensor.shape = { bytes / element_size(tensor) }
  tensor.strides = { 1 }
  return tensor
end

---@param buffer kiln.Buffer
---@return table fields those of a kiln.Tensor
local function from_buffer(buffer)
  if not buffer.handle then errors.raise("usage", "this buffer has been freed") end
  local memory = M.memory_of(buffer.element.pointer)
  return make_flat({
    data = buffer.handle,
    type = memory and memory.type,
    read_only = false,
    device = buffer.device,
    places = { [buffer.device.kind] = "own" },
    index = buffer.device.index,
  }, buffer.bytes)
end

--- An array of arrays has a dimension for each level.
---@param value ffi.cdata* an array or a pointer
---@param memory kiln.Memory
---@return table fields those of a kiln.Tensor
local function from_ffi(value, memory)
  local is_array = memory.form == "array"
  local tensor = {
    data = ffi.cast(OPAQUE, value),
    type = memory.type,
    read_only = memory.read_only,
    places = is_array and HOST or ANYWHERE,
  }
  local bytes = is_array and ffi.sizeof(value)
  if not bytes then return tensor end
  local shape = make_flat(tensor, bytes).shape
  local array = ctypes.describe(value)
  if array.kind == "reference" then
    array = array.element --[[@as kiln.CType]]
  end
  -- The type of a variable-length array lacks its outermost length, so that is worked out from
  -- the size.
  local row = array.element
  while row and row.kind == "array" do
    shape[1] = shape[1] / math.max(row.length, 1)
    shape[#shape + 1] = row.length
    row = row.element
  end
  tensor.strides = M.row_major(shape)
  return tensor
end

--- Returns a checked copy of a list of integers. A lone integer counts as a list of one.
---@param list any
---@param field string what an error calls the list
---@param least number
---@return integer[]
local function integers(list, field, least)
  local copy = {}
  for i, number in ipairs(type(list) == "table" and list or { list }) do
    if not ranges.is_integer(number, least, LARGEST) then
      errors.raise("usage", "a tensor's %s cannot hold %s", field, tostring(number))
    end
    copy[i] = number
  end
  return copy
end

--- Allocates zeroed host memory. An FFI array would not be aligned for vector instructions.
---@param dtype kiln.Dtype
---@param layout any
---@return table fields those of a kiln.Tensor
local function allocate(dtype, layout)
  if type(layout) ~= "table" or not layout.shape then
    errors.raise("usage", 'a new tensor needs a shape, as in kiln.tensor("fp32", { shape = 8 })')
  end
  local bytes = dtype.size
  for _, size in ipairs(integers(layout.shape, "shape", 0)) do
    bytes = bytes * size
  end
  local block, address = core.allocate(bytes, ALIGNMENT)
  if not block then
    errors.raise("system", "there is no memory for a tensor of %.0f bytes", bytes)
  end
  -- The collector sees only a few bytes, so it is told of the rest.
  collectgarbage("step", math.min(bytes / 1024, 2 ^ 30))
  return make_flat({
    data = ffi.cast(OPAQUE, address),
    type = dtype.name,
    read_only = false,
    places = HOST,
    block = block,
  }, bytes)
end

---@param value any what `new` was given, if that is not a tensor
---@param layout any
---@return table fields those of a kiln.Tensor
local function describe(value, layout)
  if type(value) == "string" then return allocate(dtypes.get(value), layout) end
  if type(value) == "table" and value.what == "buffer" then return from_buffer(value) end
  local memory = type(value) == "cdata" and M.memory_of(value)
  if not memory then
    local given = type(value) == "cdata" and ctypes.name(value) or errors.type_of(value)
    local format =
      "expected an FFI array or pointer of numbers, a buffer or a DLPack tensor, not a %s"
    return errors.raise("usage", format, given)
  end
  if memory.form == "array" or memory.form == "pointer" then return from_ffi(value, memory) end
  return from_dlpack(value, memory.form)
end

--- Adjusts the shape and strides to a new element type. As in NumPy, the last dimension grows or
--- shrinks to cover the same bytes.
---@param tensor kiln.Tensor
---@param dtype kiln.Dtype
local function resize_elements(tensor, dtype)
  local ratio = element_size(tensor) / dtype.size
  if ratio == 1 then return end
  local rank = #tensor.shape
  local shape = { unpack(tensor.shape) }
  local strides = {}
  local fits = tensor.strides[rank] == 1
  for i = 1, rank - 1 do
    strides[i] = tensor.strides[i] * ratio
    fits = fits and strides[i] % 1 == 0
  end
  if not fits or shape[rank] * ratio % 1 ~= 0 then
    local format = "this tensor's rows are not whole numbers of %s: give a shape"
    errors.raise("usage", format, dtype.name)
  end
  shape[rank] = shape[rank] * ratio
  strides[rank] = 1
  tensor.shape = shape
  tensor.strides = strides
end

--- Moves a tensor's first element.
---@param tensor kiln.Tensor
---@param offset any in elements
local function advance(tensor, offset)
  local bytes = integers(offset, "offset", -LARGEST)[1] * element_size(tensor)
  if bytes ~= 0 and tensor.places.opencl then raise_opencl_offset() end
  tensor.data = ffi.cast(OPAQUE, ffi.cast(BYTES, tensor.data) + bytes)
  if tensor.bounds then tensor.bounds = { tensor.bounds[1] - bytes, tensor.bounds[2] - bytes } end
end

---@param tensor kiln.Tensor
---@param layout kiln.TensorLayout
local function apply_layout(tensor, layout)
  if not tensor.bounds and tensor.shape then tensor.bounds = { tensor:extent() } end
  local name = layout.type or tensor.type
  if not name then
    errors.raise("usage", 'memory of no known type needs one, as in { type = "fp32" }')
  end
  local dtype = dtypes.get(name --[[@as string]])
  if tensor.shape and not layout.shape then resize_elements(tensor, dtype) end
  tensor.type = dtype.name
  if layout.shape then
    tensor.shape = integers(layout.shape, "shape", 0)
    tensor.strides = M.row_major(tensor.shape)
  end
  if layout.strides then tensor.strides = integers(layout.strides, "strides", -LARGEST) end
  if tensor.strides and #tensor.strides ~= #(tensor.shape or {}) then
    errors.raise("usage", "a tensor needs a shape, and one stride for each of its dimensions")
  end
  advance(tensor, layout.offset or 0)
end

--- Raises an error if a view reaches outside the memory that it was made from.
---@param tensor kiln.Tensor
local function check_bounds(tensor)
  if not tensor.bounds then return end
  local start, limit = unpack(tensor.bounds)
  local from, before = tensor:extent()
  if from < before and (from < start or before > limit) then
    local format = "this view takes bytes %d to %d of memory that has %d"
    errors.raise("usage", format, from - start, before - start, limit - start)
  end
end

---@class kiln.TensorLayout
---@field type? string an element type, as which the same bytes are read
---@field shape? integer|integer[]
---@field strides? integer[] in elements; by default the tensor is dense and row-major
---@field offset? integer where the first element is, in elements

--- Returns a tensor over the memory of a DLTensor, which need not outlive this call.
---@param given ffi.cdata* a pointer to the DLTensor
---@param is_read_only boolean
---@return kiln.Tensor
function M.of_dl_tensor(given, is_read_only)
  local tensor = from_dlpack(given, "dlpack")
  tensor.read_only = is_read_only
  return setmetatable(tensor, Tensor)
end

--- Returns a tensor over some memory, or over new zeroed host memory.
---@param value ffi.cdata*|kiln.Buffer|kiln.Tensor|string the memory, or the type of new memory
---@param layout? kiln.TensorLayout how to view the memory; new memory needs a `shape`
---@return kiln.Tensor
function M.new(value, layout)
  local tensor ---@type table
  if getmetatable(value) ~= Tensor then
    tensor = describe(value, layout)
    tensor.source = value
  elseif layout == nil then
    return value --[[@as kiln.Tensor]]
  else
    tensor = plain.copy(value --[[@as table]])
  end
  setmetatable(tensor, Tensor)
  if layout == nil then return tensor end
  if type(layout) ~= "table" then errors.raise("usage", "a layout is like { shape = { 2, 3 } }") end
  errors.check_fields("a layout", layout, LAYOUT_FIELDS)
  apply_layout(tensor, layout)
  check_bounds(tensor)
  return tensor
end

return M
