-- Launches from Python, and copies between its arrays and a device.
local kiln = require "kiln"

local M = {}

--- Where Python would have a launch run.
---@class kiln.PythonPlace
---@field device? any a device, or its index
---@field stream? any
---@field implied? any PyTorch's current stream

--- The kind of device that a GPU's kernel, Triton's or Halide's runs on; nil for the host.
---@param kernel table
---@return string?
local function kind_of(kernel)
  local module = (kernel.binary or kernel).module
  return module and module.kind or kernel.features and kernel.features.cuda and "cuda" or nil
end

--- The device is always named, since a launch that has to compile goes on in another thread.
---@param options table
---@param kind string?
---@param place kiln.PythonPlace
---@return table options
local function placed(options, kind, place)
  local device, stream = place.device, place.stream
  if kind and type(device) ~= "table" then
    device = not device and type(stream) == "table" and stream.device
      or kiln.device.open(kind, device)
  end
  options.device = kind and device
  options.stream = stream or kind and kind ~= "opencl" and place.implied or nil
  return options
end

---@param value any
---@return boolean
local function is_tensor(value)
  return type(value) == "table" and rawget(getmetatable(value) or {}, "what") == "tensor"
end

---@param tensor kiln.Tensor
---@return number? bytes unless it has gaps, or is out of order
local function dense_size(tensor)
  local count, is_dense = 1, true
  for i = #(tensor.shape or {}), 1, -1 do
    is_dense = is_dense and (tensor.shape[i] == 1 or tensor.strides[i] == count)
    count = count * tensor.shape[i]
  end
  return (is_dense or count == 0) and count * kiln.dtype(tensor.type or "u8").size or nil
end

--- Takes off the mark of kiln.strided. Python makes views unasked, and a kernel that is given only
--- an address would misread one.
---@param arguments table
---@param gets_strides? boolean
---@return table arguments
local function checked(arguments, gets_strides)
  for key, value in pairs(arguments) do
    local marked = type(value) == "table" and rawget(value, "\0strided")
    if marked then
      arguments[key] = marked
    elseif not gets_strides and is_tensor(value) and not dense_size(value) then
      local advice = "copy it, or give it as kiln.strided(x) if the kernel heeds its strides"
      kiln.fail("usage", "the argument %s is not contiguous, row by row: %s", key, advice)
    end
  end
  return arguments
end

---@param kernel table
---@param arguments any[]
---@param count integer
---@param options table
---@param place kiln.PythonPlace
function M.launch(kernel, arguments, count, options, place)
  for i = 1, kernel.features and 0 or count do -- None is null, but to Halide a default.
    if type(arguments[i]) == "nil" then arguments[i] = false end
  end
  checked(arguments, kernel.features ~= nil)
  local launch = placed(options, kind_of(kernel), place)
  if kernel.check_options then kernel.check_options(launch) end
  kernel:launch(launch, unpack(arguments, 1, count))
end

---@param kernel kiln.JitKernel
---@param grid any
---@param values table<string, any>
---@param place kiln.PythonPlace
function M.run_jit(kernel, grid, values, place)
  local kind = getmetatable(kernel).state.definition.target.device
  kernel[placed(type(grid) == "table" and grid or { grid }, kind, place)](checked(values))
end

---@param kernel kiln.JitKernel
---@param values table<string, any>
function M.warm(kernel, values)
  kernel:warm(checked(values, true)):wait()
end

---@param buffer kiln.Buffer
---@param tensor kiln.Tensor
---@param is_written boolean
---@return ffi.cdata*
local function memory_for(buffer, tensor, is_written)
  local held, size = kiln.tensor(buffer).type or tensor.type, dense_size(tensor)
  local mistake = not tensor:is_on "host" and "is not on the host"
    or tensor.type ~= held and ("holds %s, and the buffer %s"):format(tensor.type, held)
    or not size and "is not contiguous"
    or size ~= buffer.bytes and ("has %d bytes, and the buffer %d"):format(size, buffer.bytes)
    or is_written and tensor.read_only and "is read-only"
  return mistake and kiln.fail("usage", "cannot copy: the array %s", mistake) or tensor.data
end

--- It waits, since Python lends the memory only for the call.
---@param buffer kiln.Buffer
---@param way "read"|"write"
---@param other any
---@param stream any
function M.transfer(buffer, way, other, stream)
  if way == "read" and not is_tensor(other) then
    kiln.fail("usage", "read needs an array to fill")
  end
  buffer[way](
    buffer,
    is_tensor(other) and memory_for(buffer, other, way == "read") or other,
    stream
  )
  if stream then (type(stream) == "table" and stream or buffer.device:stream(stream)):sync() end
end

return M
