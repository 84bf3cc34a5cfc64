-- A pipeline's buffer arguments. A tensor's last dimension is Halide's first.
local abi = require "kiln.plugins.halide.abi"
local ffi = require "ffi"
local kiln = require "kiln"

jit.on(true, true)

local M = {}

local K = abi.constants
local ADDRESS, BYTES = ffi.typeof "uintptr_t", ffi.typeof "char *"
local ALIGNMENT = 64
local NOTHING = ffi.new "uint64_t[1]" -- With a null address, Halide would only report its bounds.

--- Gives an argument its `cell`. Halide reads as many dimensions as it expects, whatever the rank.
---@param slot kiln.HalideSlot
---@param given any a halide_filter_argument_t
function M.prepare(slot, given)
  slot.dims = ffi.new("struct kiln_halide_dimension_t[?]", slot.rank)
  slot.cell = ffi.new("struct kiln_halide_buffer_t", { type = given.type, dim = slot.dims })
end

---@param slot kiln.HalideSlot
---@param format string
local function refuse(slot, format, ...)
  kiln.fail("usage", "the argument '%s' " .. format, slot.name, ...)
end

---@param slot kiln.HalideSlot
---@param value any
---@return kiln.Tensor
local function tensor_of(slot, value)
  local ok, tensor = pcall(kiln.tensor, value)
  if type(value) == "string" then refuse(slot, "is a buffer, not a string") end
  if not ok then refuse(slot, "is a buffer: %s", tostring(tensor)) end
  if not (tensor.shape and tensor.type) then
    refuse(slot, "needs a shape and a type: give kiln.tensor(pointer, { shape = ... })")
  elseif not abi.TYPES[tensor.type] then
    refuse(slot, "holds %s, which Halide lacks", tensor.type)
  elseif tensor.read_only and slot.kind == "output" then
    refuse(slot, "is an output, and that tensor is read-only")
  end
  return tensor
end

---@param slot kiln.HalideSlot
---@param number any
---@return integer
local function as_int32(slot, number)
  if type(number) ~= "number" or number % 1 ~= 0 or math.abs(number) >= 2 ^ 31 then
    refuse(slot, "cannot have a size, stride or min of %s", tostring(number))
  end
  return number
end

---@param slot kiln.HalideSlot
---@param tensor kiln.Tensor
---@param mins? integer[]
local function set_shape(slot, tensor, mins)
  local rank, element = #tensor.shape, abi.TYPES[tensor.type]
  if mins ~= nil and (type(mins) ~= "table" or #mins ~= rank) then
    refuse(slot, "needs a list of %d for its min", rank)
  end
  slot.cell.type.code, slot.cell.type.bits, slot.cell.dimensions = element.code, element.bits, rank
  for i = 0, math.min(rank, slot.rank) - 1 do
    local dim = slot.dims[i]
    dim.min, dim.extent =
      as_int32(slot, mins and mins[rank - i] or 0), as_int32(slot, tensor.shape[rank - i])
    dim.stride = as_int32(slot, tensor.strides[rank - i])
    as_int32(slot, dim.min + dim.extent)
    -- As NumPy's a[:, None] is, which is dense.
    if i == 0 and dim.extent == 1 and dim.stride == 0 then dim.stride = 1 end
  end
end

---@param slot kiln.HalideSlot
---@param data ffi.cdata*
local function set_address(slot, data)
  local address = ffi.cast(ADDRESS, data)
  local from, before = slot.tensor:extent()
  if address == 0 and from < before then refuse(slot, "is a null pointer") end
  if address == 0 then address = ffi.cast(ADDRESS, NOTHING) end
  slot.from, slot.before = tonumber(address) + from, tonumber(address) + before
  slot.cell.device = slot.is_on_device and address or 0
  slot.cell.host = ffi.cast(BYTES, slot.is_on_device and 0 or address)
end

--- With a CUDA device, memory that both it and the host could use is taken to be the device's.
---@param slot kiln.HalideSlot
---@param value any
---@param mins? integer[]
---@param device? kiln.Device
---@param interface? ffi.cdata* Halide's, for that device
function M.set(slot, value, mins, device, interface)
  local tensor = tensor_of(slot, value)
  slot.tensor, slot.is_on_device = tensor, device ~= nil and tensor:is_on("cuda", device.index)
  if not (slot.is_on_device or tensor:is_on "host") then
    refuse(slot, device and "is on another device" or "is on a device, and the target lacks cuda")
  end
  set_shape(slot, tensor, mins)
  set_address(slot, tensor.data)
  slot.cell.device_interface = slot.is_on_device and interface or nil
  slot.cell.flags = slot.is_on_device and K.halide_buffer_flag_device_dirty
    or K.halide_buffer_flag_host_dirty
end

--- Points an input at a copy of its bytes, which is aligned as they are.
---@param slot kiln.HalideSlot
---@param device? kiln.Device
---@param stream any
local function use_copy(slot, device, stream)
  local size, skew = slot.before - slot.from, slot.from % ALIGNMENT
  local on_device, from = slot.is_on_device and device, ffi.cast(BYTES, slot.from)
  slot.copy = on_device and on_device:buffer("u8", size + skew)
    or kiln.tensor("u8", { shape = size + skew })
  local to = ffi.cast(BYTES, kiln.tensor(slot.copy).data) + skew
  if on_device then
    on_device:buffer("u8", size, to):copy(on_device:buffer("u8", size, from), stream)
  else
    ffi.copy(to, from, size)
  end
  set_address(slot, to - (slot.tensor:extent()))
end

--- Halide takes it that no output overlaps an input: it may compute an element twice, say.
---@param inputs kiln.HalideSlot[]
---@param outputs kiln.HalideSlot[]
---@param device? kiln.Device
---@param stream any
function M.separate(inputs, outputs, device, stream)
  for _, input in ipairs(inputs) do
    for _, output in ipairs(outputs) do
      if math.max(input.from, output.from) < math.min(input.before, output.before) then
        use_copy(input, device, stream)
      end
    end
  end
end

--- Lets go of a call's memory. If Halide made a copy of it on a GPU, this fetches and frees that.
---@param slot kiln.HalideSlot
---@param runtime table
---@param call ffi.cdata*
---@param status integer the call's, so far
---@return integer status
function M.finish(slot, runtime, call, status)
  if slot.cell.device ~= 0 and not slot.is_on_device then
    if status == 0 and slot.kind == "output" then
      status = runtime.halide_copy_to_host(call, slot.cell)
    end
    local synced = runtime.halide_device_sync(call, slot.cell)
    runtime.halide_device_free(call, slot.cell)
    status = status == 0 and synced or status
  end
  slot.tensor, slot.copy = nil, nil
  return status
end

return M
