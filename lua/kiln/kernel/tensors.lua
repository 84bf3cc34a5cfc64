-- Tensors: one description of an FFI array or pointer, a device's buffer, or a DLPack tensor.
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"

ffi.cdef [[
void *kiln_tensor_calloc(size_t, size_t) __asm__("calloc");
void kiln_tensor_free(void *) __asm__("free");
]]

local M = {}

local ALIGNMENT = 64
local BYTES, OPAQUE = ffi.typeof "char *", ffi.typeof "void *"
local LAYOUT_FIELDS = { type = true, shape = true, strides = true, offset = true }
local DLPACK_MAJOR, DLPACK_READ_ONLY = 1, 1

-- By DLDeviceType. Pinned and managed memory is reached from the host and its GPUs alike.
local PLACES = {
  [1] = { host = true },
  [2] = { cuda = "own" },
  [3] = { host = true, cuda = true },
  [4] = { opencl = true },
  [10] = { rocm = "own" },
  [11] = { host = true, rocm = true },
  [13] = { host = true, cuda = true },
}
local HOST, ANYWHERE, NOWHERE = PLACES[1], {}, {}

--- It keeps what it was made from alive.
---@class kiln.Tensor
---@field data ffi.cdata* the address of its first element; for OpenCL, a cl_mem
---@field type? string such as "fp32"; none for a void pointer
---@field shape? integer[] none for a bare pointer
---@field strides? integer[] in elements
---@field read_only boolean
---@field source any
---@field device? kiln.Device if it is of a buffer
---@field places table<string, true|"own"> where it can be used; "own" on the device `index` only
---@field index? integer
---@field bounds? number[] the bytes that it may reach, from and before, relative to `data`
local Tensor = { what = "tensor" }
Tensor.__index = Tensor

---@param places table<string, true|"own">
---@param own_index integer?
---@param kind string
---@param index integer?
---@return boolean
function M.reaches(places, own_index, kind, index)
  local reach = places[kind] or places == ANYWHERE
  return reach == true or reach == "own" and (index == nil or index == own_index)
end
jit.on(M.reaches)

--- Whether code on the "host", or on a device of a kind, can use it. A bare pointer is trusted.
---@param kind string
---@param index? integer the device's
---@return boolean
function Tensor:is_on(kind, index)
  return M.reaches(self.places, self.index, kind, index)
end

--- Its first element's address, as a pointer to its type. It does not keep the tensor alive.
---@return ffi.cdata*
function Tensor:pointer()
  local name = self.type and dtypes.get(self.type).c or "void"
  return ffi.cast((self.read_only and "const " or "") .. name .. " *", self.data)
end

--- The bytes that its elements take, from and before, relative to `data`.
---@return number from
---@return number before
function Tensor:extent()
  local from, last = 0, 0
  for i, size in ipairs(self.shape) do
    if size == 0 then return 0, 0 end
    local reach = (size - 1) * self.strides[i]
    from, last = from + math.min(reach, 0), last + math.max(reach, 0)
  end
  local size = dtypes.get(self.type).size
  return from * size, (last + 1) * size
end

local function refuse_offset()
  errors.raise("usage", "an OpenCL tensor cannot have an offset: make a sub-buffer")
end

---@param shape integer[]
---@return integer[]
function M.row_major(shape)
  local strides, stride = {}, 1
  for i = #shape, 1, -1 do
    strides[i], stride = stride, stride * shape[i]
  end
  return strides
end

---@param value any
---@param field string
---@return boolean
local function has_field(value, field)
  return (pcall(function()
    return value[field]
  end))
end

--- What a cdata's type says of it. The host declares DLPack's structures, so they are known by
--- their fields.
---@class kiln.Memory
---@field form "array"|"pointer"|"dlpack"|"managed"|"versioned"
---@field type? string
---@field read_only boolean

---@param value ffi.cdata*
---@return kiln.Memory?
function M.memory_of(value)
  local name = dtypes.c_type(value):gsub("volatile ", "")
  local element, rest = name:gsub("^const ", ""):match "^([%w_ ]-) ?([^%w_ ].*)$"
  local dtype = dtypes.find(element)
  if name:find "^[%a ]*struct " and not dtype then
    if value == nil then return nil end
    local form = has_field(value, "byte_offset") and "dlpack"
      or has_field(value, "dl_tensor")
        and (has_field(value, "version") and "versioned" or "managed")
    return form and { form = form, read_only = false } or nil
  end
  if not (dtype or element == "void") or rest:find "%*.*%*" or rest:find "^%*[%a ]*%[" then
    return nil
  end
  local form = rest:find "^%(?%*" and not rest:find "%(%)$" and "pointer"
    or rest:find "%]$" and "array"
  return form
      and { form = form, type = dtype and dtype.name, read_only = name:find "^const " ~= nil }
    or nil
end

---@param value any
---@param form string
---@return any tensor its DLTensor
---@return boolean read_only
function M.open_dlpack(value, form)
  if form == "versioned" and value.version.major ~= DLPACK_MAJOR then
    errors.raise("usage", "a tensor is of DLPack %d, and kiln reads version 1", value.version.major)
  end
  local tensor = form == "dlpack" and value or value.dl_tensor
  return tensor, form == "versioned" and bit.band(value.flags, DLPACK_READ_ONLY) ~= 0
end
jit.on(M.open_dlpack)

---@param tensor any a DLTensor
---@return ffi.cdata*
function M.address_in(tensor)
  return (ffi.cast(OPAQUE, ffi.cast(BYTES, tensor.data) + tensor.byte_offset))
end
jit.on(M.address_in)

---@param value any
---@param form string
---@return table
local function from_dlpack(value, form)
  local given, read_only = M.open_dlpack(value, form)
  local places = PLACES[tonumber(given.device.device_type)] or NOWHERE
  if places.opencl and given.byte_offset ~= 0 then refuse_offset() end
  local shape, strides = {}, {}
  for i = 1, given.ndim do
    shape[i] = tonumber(given.shape[i - 1])
    strides[i] = given.strides ~= nil and tonumber(given.strides[i - 1]) or nil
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

--- One of so many bytes in a row.
---@param tensor table
---@param bytes number
---@return table
local function flat(tensor, bytes)
  tensor.bounds, tensor.strides = { 0, bytes }, { 1 }
  tensor.shape = { bytes / (tensor.type and dtypes.get(tensor.type).size or 1) }
  return tensor
end

---@param buffer kiln.Buffer
---@return table
local function from_buffer(buffer)
  local memory = M.memory_of(buffer.element.pointer)
  return flat({
    data = buffer.handle or errors.raise("usage", "this buffer has been freed"),
    type = memory and memory.type,
    read_only = false,
    device = buffer.device,
    places = { [buffer.device.kind] = "own" },
    index = buffer.device.index,
  }, buffer.bytes)
end

---@param list any
---@param field string
---@param least number
---@return integer[]
local function whole_numbers(list, field, least)
  local copy = {}
  for i, number in ipairs(type(list) == "table" and list or { list }) do
    copy[i] = type(number) == "number" and number % 1 == 0 and number >= least and number
      or errors.raise("usage", "a tensor's %s cannot hold %s", field, tostring(number))
  end
  return copy
end

--- Zeroed host memory, aligned as LuaJIT's own arrays are not.
---@param dtype kiln.Dtype
---@param layout any
---@return table
local function allocate(dtype, layout)
  local bytes = dtype.size
  if type(layout) ~= "table" or not layout.shape then
    errors.raise("usage", 'a new tensor needs a shape, as in kiln.tensor("fp32", { shape = 8 })')
  end
  for _, size in ipairs(whole_numbers(layout.shape, "shape", 0)) do
    bytes = bytes * size
  end
  local block = ffi.C.kiln_tensor_calloc(1, math.min(bytes, 2 ^ 62) + ALIGNMENT) ---@type any
  if block == nil then
    errors.raise("system", "there is no memory for a tensor of %.0f bytes", bytes)
  end
  collectgarbage("step", math.min(bytes / 1024, 2 ^ 30)) -- To Lua, it is a few bytes.
  local data = ffi.cast(OPAQUE, ffi.cast(BYTES, block) + -ffi.cast("uintptr_t", block) % ALIGNMENT)
  local tensor = { data = data, type = dtype.name, read_only = false, places = HOST }
  tensor.block = ffi.gc(block, ffi.C.kiln_tensor_free)
  return flat(tensor, bytes)
end

---@param value any
---@param layout any
---@return table
local function describe(value, layout)
  if type(value) == "string" then return allocate(dtypes.get(value), layout) end
  if type(value) == "table" and value.what == "buffer" then return from_buffer(value) end
  local memory = type(value) == "cdata" and M.memory_of(value)
  if not memory then
    local given = type(value) == "cdata" and dtypes.c_type(value) or type(value)
    local format =
      "expected an FFI array or pointer of numbers, a buffer or a DLPack tensor, not a %s"
    return errors.raise("usage", format, given)
  end
  if memory.form ~= "array" and memory.form ~= "pointer" then
    return from_dlpack(value, memory.form)
  end
  local tensor =
    { data = ffi.cast(OPAQUE, value), type = memory.type, read_only = memory.read_only }
  tensor.places = memory.form == "array" and HOST or ANYWHERE
  local bytes = memory.form == "array" and ffi.sizeof(value)
  if not bytes then return tensor end
  local shape = flat(tensor, bytes).shape
  for size in tostring(ffi.typeof(value)):gsub("%b[]", "", 1):gmatch "%[(%d+)%]" do
    shape[1], shape[#shape + 1] = shape[1] / math.max(tonumber(size) or 1, 1), tonumber(size)
  end
  tensor.strides = M.row_major(shape)
  return tensor
end

--- As in NumPy, the last dimension takes up a change of size.
---@param tensor kiln.Tensor
---@param dtype kiln.Dtype
local function resize(tensor, dtype)
  local ratio, rank =
    (tensor.type and dtypes.get(tensor.type).size or 1) / dtype.size, #tensor.shape
  if ratio == 1 then return end
  local shape, strides, fits = { unpack(tensor.shape) }, {}, tensor.strides[rank] == 1
  for i = 1, rank - 1 do
    strides[i] = tensor.strides[i] * ratio
    fits = fits and strides[i] % 1 == 0
  end
  if not fits or shape[rank] * ratio % 1 ~= 0 then
    errors.raise(
      "usage",
      "this tensor's rows are not whole numbers of %s: give a shape",
      dtype.name
    )
  end
  shape[rank], strides[rank] = shape[rank] * ratio, 1
  tensor.shape, tensor.strides = shape, strides
end

---@param tensor kiln.Tensor
---@param offset any in elements
local function advance(tensor, offset)
  local bytes = whole_numbers(offset, "offset", -math.huge)[1] * dtypes.get(tensor.type).size
  if bytes ~= 0 and tensor.places.opencl then refuse_offset() end
  tensor.data = ffi.cast(OPAQUE, ffi.cast(BYTES, tensor.data) + bytes)
  tensor.bounds = tensor.bounds and { tensor.bounds[1] - bytes, tensor.bounds[2] - bytes }
end

---@param tensor kiln.Tensor
---@param layout kiln.TensorLayout
local function rearrange(tensor, layout)
  if not tensor.bounds and tensor.shape then tensor.bounds = { tensor:extent() } end
  local name = layout.type or tensor.type
  local dtype = name and dtypes.get(name)
    or errors.raise("usage", 'memory of no known type needs one, as in { type = "fp32" }')
  if tensor.shape and not layout.shape then resize(tensor, dtype) end
  tensor.type = dtype.name
  if layout.shape then
    tensor.shape = whole_numbers(layout.shape, "shape", 0)
    tensor.strides = M.row_major(tensor.shape)
  end
  if layout.strides then tensor.strides = whole_numbers(layout.strides, "strides", -math.huge) end
  if tensor.strides and #tensor.strides ~= #(tensor.shape or {}) then
    errors.raise("usage", "a tensor needs a shape, and one stride for each of its dimensions")
  end
  advance(tensor, layout.offset or 0)
end

---@param tensor kiln.Tensor
local function check_bounds(tensor)
  if not tensor.bounds then return end
  local from, before = tensor:extent()
  if from < before and (from < tensor.bounds[1] or before > tensor.bounds[2]) then
    local format = "this view takes bytes %d to %d of memory that has %d"
    local start = tensor.bounds[1]
    errors.raise("usage", format, from - start, before - start, tensor.bounds[2] - start)
  end
end

---@class kiln.TensorLayout
---@field type? string reinterprets the same bytes
---@field shape? integer|integer[]
---@field strides? integer[] in elements; by default the last dimension is dense
---@field offset? integer in elements

--- A tensor over some memory, as it is or with another layout; or, given a type, over new memory.
---@param value ffi.cdata*|kiln.Buffer|kiln.Tensor|string
---@param layout? kiln.TensorLayout
---@return kiln.Tensor
function M.new(value, layout)
  local is_tensor = getmetatable(value) == Tensor
  if is_tensor and layout == nil then
    return value --[[@as kiln.Tensor]]
  end
  local tensor = setmetatable(is_tensor and {} or describe(value, layout), Tensor)
  for field, item in
    pairs(is_tensor and value --[[@as table]] or { source = value })
  do
    tensor[field] = item
  end
  if layout == nil then return tensor end
  if type(layout) ~= "table" then errors.raise("usage", "a layout is like { shape = { 2, 3 } }") end
  errors.check_fields("a layout", layout, LAYOUT_FIELDS)
  rearrange(tensor, layout)
  check_bounds(tensor)
  return tensor
end

return M
