-- Launches kernels for Python, and copies between Python's arrays and a device. This module applies
-- Python's conventions: the device and stream follow the tensors, None is a null pointer, and an
-- array must be contiguous unless the caller says otherwise.
local callables = require "kiln.front.python.callables"
local ffi = require "ffi"
local kiln = require "kiln"
local routes = require "kiln.front.embed.routes"

local M = {}

--- Where Python wants a launch to run.
---@class kiln.PythonPlace
---@field device? any a device, or its index
---@field stream? any the stream that the caller gave
---@field implied? any the current stream of PyTorch, or of the arrays' library

--- Returns the kind of device that a GPU, Triton or Halide kernel runs on, or nil for the host.
---@param kernel table
---@return string?
local function device_kind(kernel)
  local module = (kernel.binary or kernel).module
  if module and module.kind then return module.kind end
  if kernel.features and kernel.features.cuda then return "cuda" end
  return nil
end

---@param kind string
---@param place kiln.PythonPlace
---@return table device
local function choose_device(kind, place)
  if type(place.device) == "table" then return place.device end
  if not place.device and type(place.stream) == "table" and place.stream.device then
    return place.stream.device
  end
  return kiln.device.open(kind, place.device)
end

--- Adds the device and stream to a launch's options. A launch that has to compile continues on
--- another thread, so it is also told how to get back.
---@param options table
---@param kind string? the kind of device, or nil for the host
---@param place kiln.PythonPlace
local function add_place(options, kind, place)
  if kind then require("kiln.kernel.device.callers").set_way_back(callables.rejoin) end
  options.device = kind and choose_device(kind, place)
  options.stream = place.stream
  if not place.stream and kind and kind ~= "opencl" then options.stream = place.implied end
end
M.add_place = add_place

---@param value any
---@return boolean
local function is_tensor(value)
  return type(value) == "table" and rawget(getmetatable(value) or {}, "what") == "tensor"
end

---@param tensor kiln.Tensor
---@return number? bytes nil unless the tensor is contiguous and row-major
local function contiguous_size(tensor)
  local count = 1
  local is_contiguous = true
  for i = #(tensor.shape or {}), 1, -1 do
    if tensor.shape[i] ~= 1 and tensor.strides[i] ~= count then is_contiguous = false end
    count = count * tensor.shape[i]
  end
  if not is_contiguous and count > 0 then return nil end
  return count * kiln.dtype(tensor.type or "u8").size
end

--- Requires each tensor to be contiguous, except one that kiln.strided has wrapped, which is
--- unwrapped. Slicing in Python makes strided views silently, and a kernel that is given only an
--- address would misread them.
---@param arguments table
---@param allows_strides? boolean whether any tensor may have strides
local function check_strides(arguments, allows_strides)
  for key, value in pairs(arguments) do
    local wrapped = type(value) == "table" and rawget(value, "\0strided")
    if wrapped then
      arguments[key] = wrapped
    elseif not allows_strides and is_tensor(value) and not contiguous_size(value) then
      local advice = "copy it, or give it as kiln.strided(x) if the kernel heeds its strides"
      kiln.fail("usage", "the argument %s is not contiguous, row by row: %s", key, advice)
    end
  end
end

--- Raises an error if an argument that is None is for a number, which would take false for 0.
---@param kernel table
---@param index integer the argument's position
local function check_none(kernel, index)
  local passed = kernel.parameters
  local is_in_metadata = kernel.metadata and kernel.metadata.parameters
  if is_in_metadata then -- A Triton kernel is not given the arguments that are compiled in.
    passed = {}
    for _, parameter in ipairs(kernel.metadata.parameters) do
      if parameter.value == nil then table.insert(passed, parameter) end
    end
  end
  local parameter = passed and passed[index]
  if not parameter then return end
  local declared = is_in_metadata and parameter.type or parameter.text
  if parameter.class == "pointer" or declared == "none" or declared:find "^%*" then return end
  local format = "argument %d of %s is declared as '%s', and cannot be None"
  kiln.fail("usage", format, index, kernel.name, declared)
end

---@param byte string
---@return string
local function hexadecimal(byte)
  return ("%02x"):format(byte:byte())
end

--- Returns a route in hexadecimal, since Python takes a string for text.
---@param route string?
---@return table?
local function describe(route)
  return route and { route = route:gsub(".", hexadecimal) }
end

--- Launches a GPU or Triton kernel, or runs a Halide pipeline.
---@param kernel table
---@param arguments any[]
---@param count integer the number of arguments, some of which may be nil
---@param options table the options of the launch, such as `grid`
---@param place kiln.PythonPlace
---@return table? route by which Python can repeat the launch
function M.launch(kernel, arguments, count, options, place)
  local is_pipeline = kernel.features ~= nil
  if not is_pipeline then
    -- A kernel takes false for a null pointer. A pipeline takes nil for an argument's default.
    for i = 1, count do
      if type(arguments[i]) == "nil" then
        check_none(kernel, i)
        arguments[i] = false
      end
    end
  end
  check_strides(arguments, is_pipeline)
  add_place(options, device_kind(kernel), place)
  if kernel.check_options then kernel.check_options(options) end
  kernel:launch(options, unpack(arguments, 1, count))
  return describe(routes.of_launch(kernel, options))
end

--- Defines a kiln.jit kernel from a table that has come from Python.
---@param spec kiln.JitSpec
---@return kiln.JitKernel
function M.define(spec)
  local kernel = kiln.jit(spec)
  local state = routes.behind(kernel)
  routes.has_fixed_captures[state] = true
  -- A default that is a fraction gets the type that it would have as an argument from Python.
  for _, parameter in ipairs(state.definition.parameters) do
    local is_fraction = type(parameter.default) == "number" and parameter.default % 1 ~= 0
    local has_type = parameter.family or parameter.constant or state.definition.target.divides_truly
    if is_fraction and not has_type then
      parameter.default = ffi.new("double", parameter.default)
    end
  end
  return kernel
end

--- Launches a kiln.jit kernel, tuned or not. The route's `chosen` has what tuning has chosen, for a
--- grid function.
---@param kernel kiln.JitKernel
---@param grid any a list of extents, or a single extent
---@param values table<string, any> the arguments, by name
---@param place kiln.PythonPlace
---@return table? route by which Python can repeat the launch
function M.run_jit(kernel, grid, values, place)
  local options = type(grid) == "table" and grid or { grid }
  local state, tuned = routes.behind(kernel)
  add_place(options, state.definition.target.device, place)
  local launch = kernel[options]
  check_strides(values)
  local route = describe(routes.of_jit_call(kernel, launch(values)))
  if route and tuned then
    route.chosen = require("kiln.tune.tuned_kernels").chosen(tuned, options, values)
  end
  return route
end

--- Starts to build the variant of a kiln.jit kernel for some arguments.
---@param kernel kiln.JitKernel
---@param values table<string, any> the arguments, by name
---@return kiln.Future variant
function M.warm(kernel, values)
  check_strides(values, true)
  return kernel:warm(values)
end

--- Returns why an array cannot be copied to or from a buffer, or nil if it can.
---@param buffer kiln.Buffer
---@param tensor kiln.Tensor
---@param is_written boolean whether the copy is into the array
---@return string?
local function find_mistake(buffer, tensor, is_written)
  local buffer_type = kiln.tensor(buffer).type or tensor.type
  local size = contiguous_size(tensor)
  if not tensor:is_on "host" then return "is not on the host" end
  if tensor.type ~= buffer_type then
    return ("holds %s, and the buffer %s"):format(tensor.type, buffer_type)
  end
  if not size then return "is not contiguous" end
  if size ~= buffer.bytes then
    return ("has %d bytes, and the buffer %d"):format(size, buffer.bytes)
  end
  if is_written and tensor.read_only then return "is read-only" end
  return nil
end

--- Copies to or from a buffer. It waits, because Python lends the memory only for the call.
---@param buffer kiln.Buffer
---@param method "read"|"write"
---@param other any an array on the host, or for "write" also a list
---@param stream any a stream, a raw handle or nil
---@param earlier? "default"|"any" which other streams may have work on the buffer, to wait for
function M.transfer(buffer, method, other, stream, earlier)
  if is_tensor(other) then
    local mistake = find_mistake(buffer, other, method == "read")
    if mistake then kiln.fail("usage", "cannot copy: the array %s", mistake) end
    other = other.data
  elseif method == "read" then
    kiln.fail("usage", "read needs an array to fill")
  end
  if earlier == "any" then buffer.device:sync() end
  if earlier == "default" then buffer.device:call("sync_stream", nil) end
  buffer[method](buffer, other, stream)
  if not stream then return end
  if type(stream) ~= "table" then stream = buffer.device:stream(stream) end
  stream:sync()
end

return M
