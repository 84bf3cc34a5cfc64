-- Passes tensors to a pipeline, by filling in a halide_buffer_t for each buffer argument. Halide
-- counts dimensions from the innermost, so a tensor's last dimension is Halide's first.
local abi = require "kiln.plugins.halide.abi"
local ffi = require "ffi"
local kiln = require "kiln"

jit.on(true, true)

local M = {}

local CONSTANTS = abi.constants
local ADDRESS = ffi.typeof "uintptr_t"
local BYTES = ffi.typeof "char *"
local ALIGNMENT = 64
local INT32_MAX = 2 ^ 31 - 1

-- An empty tensor points here, because Halide takes a null address as a query for its bounds.
local EMPTY_STORAGE = ffi.new "uint64_t[1]"

local is_integer = kiln.util.ranges.is_integer

--- Allocates an argument's `cell`. Halide reads as many dimensions as it expects, whatever the
--- tensor's rank, so there is always room for that many.
---@param argument kiln.HalideBoundArgument
---@param given any a halide_filter_argument_t
function M.prepare(argument, given)
  argument.dims = ffi.new("struct kiln_halide_dimension_t[?]", argument.rank)
  argument.cell = ffi.new("struct kiln_halide_buffer_t", { type = given.type, dim = argument.dims })
end

---@param argument kiln.HalideBoundArgument
---@param format string
local function reject(argument, format, ...)
  kiln.fail("usage", "the argument '%s' " .. format, argument.name, ...)
end

---@param argument kiln.HalideBoundArgument
---@param value any
---@return kiln.Tensor
local function tensor_of(argument, value)
  local ok, tensor = pcall(kiln.tensor, value)
  if type(value) == "string" then reject(argument, "is a buffer, not a string") end
  if not ok then reject(argument, "is a buffer: %s", tostring(tensor)) end
  if not (tensor.shape and tensor.type) then
    reject(argument, "needs a shape and a type: give kiln.tensor(pointer, { shape = ... })")
  elseif not abi.TYPES[tensor.type] then
    reject(argument, "holds %s, which Halide lacks", tensor.type)
  elseif tensor.read_only and argument.kind == "output" then
    reject(argument, "is an output, and that tensor is read-only")
  end
  return tensor
end

---@param argument kiln.HalideBoundArgument
---@param number any
---@return integer
local function as_int32(argument, number)
  if not is_integer(number, -INT32_MAX, INT32_MAX) then
    reject(argument, "cannot have a size, stride or min of %s", tostring(number))
  end
  return number
end

---@param argument kiln.HalideBoundArgument
---@param tensor kiln.Tensor
---@param mins? integer[]
local function set_shape(argument, tensor, mins)
  local rank = #tensor.shape
  local element = abi.TYPES[tensor.type]
  if mins ~= nil and (type(mins) ~= "table" or #mins ~= rank) then
    reject(argument, "needs a list of %d for its min", rank)
  end
  argument.cell.type.code = element.code
  argument.cell.type.bits = element.bits
  argument.cell.dimensions = rank
  for i = 0, math.min(rank, argument.rank) - 1 do
    local dim = argument.dims[i]
    dim.min = as_int32(argument, mins and mins[rank - i] or 0)
    dim.extent = as_int32(argument, tensor.shape[rank - i])
    dim.stride = as_int32(argument, tensor.strides[rank - i])
    as_int32(argument, dim.min + dim.extent)
    -- NumPy's a[:, None] has a stride of 0 in its new axis, and is dense all the same.
    if i == 0 and dim.extent == 1 and dim.stride == 0 then dim.stride = 1 end
  end
end

---@param argument kiln.HalideBoundArgument
---@param data ffi.cdata*
local function set_address(argument, data)
  local address = ffi.cast(ADDRESS, data)
  local start_offset, stop_offset = argument.tensor:extent()
  if address == 0 then
    if start_offset < stop_offset then reject(argument, "is a null pointer") end
    address = ffi.cast(ADDRESS, EMPTY_STORAGE)
  end
  argument.start = tonumber(address) + start_offset
  argument.stop = tonumber(address) + stop_offset
  argument.cell.device = argument.is_on_device and address or 0
  argument.cell.host = ffi.cast(BYTES, argument.is_on_device and 0 or address)
end

--- Sets an argument for one call. Memory that both the host and the device could use is taken to be
--- the device's.
---@param argument kiln.HalideBoundArgument
---@param value any anything that kiln.tensor accepts
---@param mins? integer[] the first coordinate in each dimension, in the order of the tensor's shape
---@param device? kiln.Device the CUDA device, if the target has one
---@param interface? ffi.cdata* Halide's device interface for CUDA
function M.set(argument, value, mins, device, interface)
  local tensor = tensor_of(argument, value)
  argument.tensor = tensor
  argument.is_on_device = device ~= nil and tensor:is_on("cuda", device.index)
  if not (argument.is_on_device or tensor:is_on "host") then
    reject(
      argument,
      device and "is on another device" or "is on a device, and the target lacks cuda"
    )
  end
  set_shape(argument, tensor, mins)
  set_address(argument, tensor.data)
  if argument.is_on_device then
    argument.cell.device_interface = interface
    argument.cell.flags = CONSTANTS.halide_buffer_flag_device_dirty
  else
    argument.cell.device_interface = nil
    argument.cell.flags = CONSTANTS.halide_buffer_flag_host_dirty
  end
end

--- Points an input at a copy of its bytes. The copy has the same alignment as the original.
---@param argument kiln.HalideBoundArgument
---@param device? kiln.Device
---@param stream any
local function use_copy(argument, device, stream)
  local size = argument.stop - argument.start
  local padding = argument.start % ALIGNMENT
  local on_device = argument.is_on_device and device
  if on_device then
    argument.copy = on_device:buffer("u8", size + padding)
  else
    argument.copy = kiln.tensor("u8", { shape = size + padding })
  end
  local from = ffi.cast(BYTES, argument.start)
  local to = ffi.cast(BYTES, kiln.tensor(argument.copy).data) + padding
  if on_device then
    on_device:buffer("u8", size, to):copy(on_device:buffer("u8", size, from), stream)
  else
    ffi.copy(to, from, size)
  end
  local start_offset = argument.tensor:extent()
  set_address(argument, to - start_offset)
end

--- Copies each input that overlaps an output. Halide assumes that none does, and may for example
--- compute an element twice.
---@param inputs kiln.HalideBoundArgument[]
---@param outputs kiln.HalideBoundArgument[]
---@param device? kiln.Device
---@param stream any
function M.copy_overlapping(inputs, outputs, device, stream)
  for _, input in ipairs(inputs) do
    for _, output in ipairs(outputs) do
      if math.max(input.start, output.start) < math.min(input.stop, output.stop) then
        use_copy(input, device, stream)
      end
    end
  end
end

--- Drops an argument's references to the caller's memory.
---@param argument kiln.HalideBoundArgument
function M.clear(argument)
  argument.tensor = nil
  argument.copy = nil
end

--- Ends an argument's part in a call. If Halide copied host memory to a GPU, this fetches an output
--- back and frees the copy.
---@param argument kiln.HalideBoundArgument
---@param runtime table
---@param call ffi.cdata* the user context
---@param status integer the call's status so far
---@return integer status the first error, or 0
function M.finish(argument, runtime, call, status)
  if argument.cell.device ~= 0 and not argument.is_on_device then
    if status == 0 and argument.kind == "output" then
      status = runtime.halide_copy_to_host(call, argument.cell)
    end
    local sync_status = runtime.halide_device_sync(call, argument.cell)
    runtime.halide_device_free(call, argument.cell)
    if status == 0 then status = sync_status end
  end
  M.clear(argument)
  return status
end

return M
