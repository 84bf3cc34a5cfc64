-- Launches a compiled Triton kernel through kiln.device, as Triton's own launcher would, but with
-- no Python. Each kernel gets a generated `launch` method, in which LuaJIT allocates nothing. The
-- method checks the arguments, and turns them into those that the binary takes (see
-- lib/triton/abi.lua).
local abi = require "kiln.plugins.lib.triton.abi"
local arguments = require "kiln.plugins.triton.arguments"
local kiln = require "kiln"
local scratch = require "kiln.plugins.triton.scratch"
local types = require "kiln.plugins.lib.triton.types"

local codegen = kiln.util.codegen

jit.on(true, true)

local M = {}

--- A parameter of the Python function that is not compiled in.
---@class kiln.TritonParameter
---@field name string
---@field type string
---@field multiple_of integer what the compiler assumed that the value or the address divides by
---@field value? number|boolean the value, if that is known and so a launch does not give it
---@field tensor_map? kiln.TritonTensorMap

--- The content of kernel.json. For the interpreter it has only the first four fields.
---@class kiln.TritonMetadata
---@field name string
---@field triton string Triton's version
---@field parameters kiln.TritonParameter[]
---@field rounds_descriptors boolean whether this Triton's descriptors have round_f32_to_tf32
---@field symbol string
---@field arch string
---@field sizes integer[] the size of each of the binary's parameters, in bytes
---@field num_warps integer
---@field num_stages integer
---@field num_ctas integer
---@field warp_size integer
---@field shared integer bytes of shared memory
---@field global_scratch_size integer bytes for each block
---@field global_scratch_align integer
---@field profile_scratch_size integer bytes for each block
---@field profile_scratch_align integer
---@field launch_cooperative_grid boolean
---@field launch_pdl boolean whether the kernel may overlap the one before it
---@field unfit? string why kiln cannot launch the kernel, if it cannot

---@class kiln.TritonKernel
---@field name string
---@field metadata kiln.TritonMetadata
---@field binary kiln.Kernel
---@field options table the kiln.Launch that all of the binary's launches use
---@field needs_device boolean whether a launch must find its device, for scratch or a tensor map
---@field launch fun(kernel: kiln.TritonKernel, launch: kiln.TritonLaunch, ...) queues the kernel
local Kernel = {}
Kernel.__index = Kernel

--- Loads the kernel on a device, and returns the driver's handles.
---@param device? kiln.Device by default the current one
---@return ffi.cdata* function
---@return ffi.cdata* module
function Kernel:handle(device)
  return self.binary:handle(device)
end

--- Returns the bytes of `scratch` that a launch needs. Most kernels need none.
---@param grid integer|integer[] the launch's grid
---@return number
function Kernel:scratch_size(grid)
  local x, y, z = arguments.extents(grid)
  return scratch.size(self.metadata, x * y * z * self.metadata.num_ctas)
end

--- Fills in `kernel.options` for a launch, and provides its scratch memory.
---@param kernel kiln.TritonKernel
---@param launch kiln.TritonLaunch
---@return kiln.Device? device only if the kernel `needs_device`
---@return ffi.cdata*|false global_scratch
---@return ffi.cdata*|false profile_scratch
local function prepare(kernel, launch)
  local metadata = kernel.metadata
  local options = kernel.options
  local grid = options.grid
  local x, y, z = arguments.extents(launch.grid)
  grid[1], grid[2], grid[3] = x * metadata.num_ctas, y, z
  options.stream = launch.stream or nil
  options.device = launch.device or nil
  if not kernel.needs_device then return nil, false, false end
  local device, stream = kernel.binary:locate(options)
  local blocks = grid[1] * y * z
  if scratch.size(metadata, blocks) == 0 then return device, false, false end
  -- The stream's previous kernel may still be using the stream's scratch.
  options.overlap = metadata.launch_pdl and type(launch.scratch) == "table"
  local global, profile = scratch.provide(metadata, blocks, device, stream, launch.scratch)
  return device, global, profile
end

-- kiln.jit's launches are checked too. The loop in `check_launch` ends one trace and begins
-- another, so that a call with many arguments fits LuaJIT's limits, and takes half the time.
local LAUNCH = [[
local arguments, prepare = ...
return function(kernel, launch, $parameters)
  arguments.check_launch(launch)
  local parameters, options = kernel.metadata.parameters, kernel.options
  local device, global_scratch, profile_scratch = prepare(kernel, launch)
  $take_listed
  if $is_miscounted then arguments.reject_count(kernel) end
  $checks
  kernel.binary:launch(options, $values)
end]]

--- This is the code for each of the binary's parameters, by its role.
---@type table<kiln.TritonRole, string>
local VALUES = {
  value = "$argument",
  bits = "arguments.$type(kernel, parameters[$index], $argument)",
  tensor_map = "arguments.tensor_map(kernel, parameters[$index], $argument, device)",
  data = "$argument.tensor",
  shape = "$argument.tensor.shape[$dimension]",
  stride = "$argument.tensor.strides[$dimension]",
  pads_with_nan = '$argument.padding == "nan"',
  rounds_to_tf32 = "$argument.round_f32_to_tf32",
  global_scratch = "global_scratch",
  profile_scratch = "profile_scratch",
}

--- Returns the code for each parameter's value, and how many of the values a launch gives.
---@param parameters kiln.TritonParameter[]
---@return string[]
---@return integer
local function argument_names(parameters)
  local names = {}
  local count = 0
  for i, parameter in ipairs(parameters) do
    if parameter.value == nil then
      count = count + 1
      names[i] = "a" .. count
    else
      names[i] = ("parameters[%d].value"):format(i)
    end
  end
  return names, count
end

--- Returns the statements that check the arguments.
---@param parameters kiln.TritonParameter[]
---@param names string[] the code for each one's value
---@param checks_multiples boolean
---@return string
local function check_code(parameters, names, checks_multiples)
  local checks = {}
  for i, parameter in ipairs(parameters) do
    local kind = types.parse(parameter.type)
    local operands = ("kernel, parameters[%d], %s"):format(i, names[i])
    if parameter.multiple_of > 1 and checks_multiples then
      local format = "arguments.check_multiple(%s, %d)"
      table.insert(checks, format:format(operands, parameter.multiple_of))
    end
    if kind.form == "descriptor" then
      table.insert(checks, ("arguments.check_descriptor(%s)"):format(operands))
    elseif kind.form == "number" and not kind.dtype.is_native then
      table.insert(checks, ("arguments.check_narrow(%s)"):format(operands))
    end
  end
  return table.concat(checks, "\n")
end

--- Returns the expressions for the binary's arguments.
---@param metadata kiln.TritonMetadata
---@param names string[] the code for each parameter's value
---@return string
local function value_code(metadata, names)
  local values = {}
  for i, slot in ipairs(abi.slots(metadata)) do
    local parameter = metadata.parameters[slot.index]
    values[i] = codegen.fill(VALUES[slot.role], {
      argument = names[slot.index],
      index = slot.index,
      dimension = slot.dimension,
      type = parameter and types.parse(parameter.type).dtype.name,
    })
  end
  return table.concat(values, ", ")
end

--- Describes the launch that has just been queued, if the binary took its arguments as they were.
---@return kiln.NativeLaunch?
function Kernel:native()
  local native = not self.needs_device and self.binary:native(self.options)
  if not native then return nil end
  local parameters = self.metadata.parameters
  local names = argument_names(parameters)
  native.sources = {}
  native.divisors = {}
  for i, slot in ipairs(abi.slots(self.metadata)) do
    if slot.role == "value" then
      native.sources[i] = tonumber(names[slot.index]:match "^a(%d+)$")
      native.divisors[i] = parameters[slot.index].multiple_of
    elseif slot.index then
      return nil
    end
  end
  return native
end

local launch_methods = {} ---@type table<string, function> by their code, which kernels may share

--- Returns a kernel's `launch` method.
---@param metadata kiln.TritonMetadata
---@param checks_multiples boolean whether to check the arguments that must be multiples
---@return function
local function launch_method(metadata, checks_multiples)
  local names, count = argument_names(metadata.parameters)
  local parts = codegen.launch_parts(count)
  parts.checks = check_code(metadata.parameters, names, checks_multiples)
  parts.values = value_code(metadata, names)
  local code = codegen.fill(LAUNCH, parts)
  launch_methods[code] = launch_methods[code] or codegen.compile("launch", code)(arguments, prepare)
  return launch_methods[code]
end

--- Returns a copy of a kernel for kiln.jit, which chose the kernel by its arguments' alignment.
--- Checking that again would make a launch with many arguments too long for LuaJIT to compile.
---@param kernel kiln.TritonKernel
---@return kiln.TritonKernel
function M.for_jit(kernel)
  local copy = setmetatable({}, Kernel)
  for field, value in pairs(kernel) do
    copy[field] = value
  end
  copy.launch = launch_method(kernel.metadata, false)
  return copy
end

--- Raises an error unless kiln would pass arguments of the sizes that the binary takes. A later
--- Triton may have parameters that kiln does not know of, and a driver accepts any bytes.
---@param metadata kiln.TritonMetadata
---@param binary kiln.Kernel
local function check_sizes(metadata, binary)
  local sizes = {}
  for i, parameter in ipairs(binary.parameters) do
    sizes[i] = parameter.size
  end
  local ours = table.concat(sizes, " ")
  local theirs = table.concat(metadata.sizes, " ")
  if ours == theirs then return end
  local format = "%s takes arguments of %s bytes from Triton %s, and kiln would pass %s"
  kiln.fail("load", format, metadata.name, theirs, metadata.triton, ours)
end

--- Returns a kernel to launch. No device is needed until it is launched.
---@param kind "cuda"|"rocm"
---@param bytes string the binary
---@param metadata kiln.TritonMetadata
---@return kiln.TritonKernel
function M.load(kind, bytes, metadata)
  local signature = abi.signature(metadata)
  local spec = { signature = signature, symbol = metadata.symbol }
  local image = { bytes = bytes, arch = { metadata.arch } }
  local binary = kiln.device.module(kind, image, { [metadata.name] = spec })[metadata.name]
  check_sizes(metadata, binary)
  return setmetatable({
    name = metadata.name,
    metadata = metadata,
    binary = binary,
    launch = launch_method(metadata, true),
    needs_device = scratch.size(metadata, 1) > 0 or signature:find "kiln_tensor_map" ~= nil,
    options = {
      grid = { 1, 1, 1 },
      block = metadata.num_warps * metadata.warp_size,
      shared = metadata.shared,
      cluster = metadata.num_ctas > 1 and metadata.num_ctas or nil,
      cooperative = metadata.launch_cooperative_grid,
      overlap = metadata.launch_pdl,
    },
  }, Kernel)
end

return M
