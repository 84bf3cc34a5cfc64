-- Checks what a Triton kernel's launch is given: its table of options, and whatever Triton asks of
-- its arguments beyond their C types. The code that launcher.lua generates calls most of these
-- functions with the kernel, a parameter and a value.
--
-- None of them ends in a tail call when it succeeds, since LuaJIT abandons a trace that has made
-- 15 tail calls.
local descriptors = require "kiln.plugins.lib.triton.descriptors"
local ffi = require "ffi"
local kiln = require "kiln"

jit.on(true, true)

local M = {}

local LAUNCH_FIELDS = { grid = true, stream = true, device = true, scratch = true }
local ADDRESS = ffi.typeof "uintptr_t"
local FP16 = kiln.dtype "fp16"
local FP32 = kiln.dtype "fp32"

local band, cast = bit.band, ffi.cast ---@type function, function
local encode_float = kiln.util.floats.encode
local is_integer = kiln.util.ranges.is_integer
local single = ffi.new "union { float number; uint32_t bits; }" ---@type any

--- A launch's options, as in `launch({ grid = 1 }, a, b)` or `launch { grid = 1, a, b }`.
---@class kiln.TritonLaunch
---@field grid integer|integer[] how many programs to run
---@field stream? kiln.Stream|ffi.cdata*|integer
---@field device? kiln.Device by default the stream's, or else the current one
---@field scratch? kiln.Buffer memory to use in place of the stream's own: see scratch.lua

--- Raises an error for a misspelt option. Unlike `util.check_fields`, the JIT can compile this.
---@param launch any
function M.check_launch(launch)
  -- kiln's tensors and buffers are tables too, and have the field `what`.
  if type(launch) ~= "table" or launch.what then
    kiln.fail("usage", "a launch begins with a table: kernel:launch({ grid = 1 }, ...)")
  end
  for field in pairs(launch) do
    if type(field) ~= "number" and not LAUNCH_FIELDS[field] then
      kiln.fail("usage", "a Triton launch has grid, stream, device and scratch, but no '%s'", field)
    end
  end
end

--- Checks a launch's grid, and returns its three sizes.
---@param grid any
---@return integer x
---@return integer y
---@return integer z
function M.extents(grid)
  local x, y, z = grid, 1, 1
  if type(grid) == "table" and not grid[4] then
    x, y, z = grid[1], grid[2] or 1, grid[3] or 1
  end
  if not (is_integer(x, 0) and is_integer(y, 0) and is_integer(z, 0)) then
    kiln.fail("usage", "a launch's `grid` must be one to three whole numbers")
  end
  return x, y, z
end

--- Raises a usage error about an argument.
---@param kernel { name: string }
---@param parameter kiln.TritonParameter
---@param format string the rest of a sentence that begins with the argument's name
---@return any never
function M.reject(kernel, parameter, format, ...)
  local subject = ("%s: the argument '%s' (%s)"):format(kernel.name, parameter.name, parameter.type)
  return kiln.fail("usage", "%s %s", subject, format:format(...))
end

--- Raises the error for a launch with too few arguments or too many.
---@param kernel { name: string, metadata: kiln.TritonMetadata }
function M.reject_count(kernel)
  local names = {}
  for _, parameter in ipairs(kernel.metadata.parameters) do
    if parameter.value == nil then table.insert(names, parameter.name) end
  end
  kiln.fail("usage", "%s takes %d arguments: %s", kernel.name, #names, table.concat(names, ", "))
end

--- Checks that an integer or an address is a multiple of `divisor`, as the compiler assumed. A
--- value that is neither is left for the check of its type.
function M.check_multiple(kernel, parameter, value, divisor)
  if type(value) == "table" then value = value.handle or value.data end
  local remainder = value == true and 1 or 0 -- `true` is passed as the integer 1.
  if type(value) == "number" then
    remainder = value % divisor
  elseif type(value) == "cdata" then
    local is_address, address = pcall(cast, ADDRESS, value)
    remainder = is_address and band(address, divisor - 1) or 0
  end
  if remainder ~= 0 then M.reject(kernel, parameter, "must be a multiple of %d", divisor) end
end

--- Checks a value for an fp16 or a bf16, which the FFI has no type for.
function M.check_narrow(kernel, parameter, value)
  if type(value) ~= "number" then M.reject(kernel, parameter, "must be a number") end
  local dtype = parameter.type == "fp16" and FP16 or FP32 -- A bf16 has the range of an fp32.
  if not dtype.holds(value) then M.reject(kernel, parameter, "cannot be %s", value) end
end

--- Returns the bits of the nearest fp16, or of the even one at a tie.
function M.fp16(_, _, value)
  return (encode_float("fp16", value))
end

--- Returns the bits of a bf16. Like Triton's own launcher, this truncates and does not round.
function M.bf16(_, _, value)
  single.number = value
  return (bit.rshift(single.bits, 16))
end

--- Checks that a value is a tensor descriptor of the parameter's type.
function M.check_descriptor(kernel, parameter, value)
  if not descriptors.fits(value, parameter) then
    local given = type(value) == "table" and (value.jit_type or value.what) or type(value)
    M.reject(kernel, parameter, "must be a descriptor of that type, not a %s", given)
  elseif value.round_f32_to_tf32 and not kernel.metadata.rounds_descriptors then
    M.reject(kernel, parameter, "cannot round to tf32 in Triton %s", kernel.metadata.triton)
  end
end

--- Checks that a descriptor's memory is on the launch's device, and returns its CUtensorMap. The
--- descriptor remembers the device, so that the next launch there skips the check.
function M.tensor_map(kernel, parameter, descriptor, device)
  local tensor = descriptor.tensor
  if tensor.device and not tensor.source.handle then
    M.reject(kernel, parameter, "describes memory that is freed")
  elseif descriptor.device ~= device then
    if (tensor.device or device) ~= device or not tensor:is_on(device.kind, device.index) then
      M.reject(kernel, parameter, "describes memory that is not on the launch's device")
    end
    descriptor.device = device
  end
  return descriptor.maps[parameter.tensor_map]
    or descriptors.map(descriptor, parameter.tensor_map, device)
end

return M
