-- What a Triton kernel asks of its arguments, beyond their C types. Each conversion takes the
-- kernel, a parameter and a value, and none ends in a tail call when it succeeds.
local descriptors = require "kiln.plugins.lib.triton.descriptors"
local ffi = require "ffi"
local kiln = require "kiln"

jit.on(true, true)

local M = {}

local ADDRESS = ffi.typeof "uintptr_t"
local band, cast = bit.band, ffi.cast ---@type function, function
local HALF_INFINITY, HALF_NAN, HALF_SIGN = 0x7c00, 0x7e00, 0x8000
local FP16, FP32 = kiln.dtype "fp16", kiln.dtype "fp32"

local single = ffi.new "union { float number; uint32_t bits; }" ---@type any

---@param kernel { name: string }
---@param parameter kiln.TritonParameter
---@param format string
---@return any never
function M.refuse(kernel, parameter, format, ...)
  local subject = ("%s: the argument '%s' (%s)"):format(kernel.name, parameter.name, parameter.type)
  return kiln.fail("usage", "%s %s", subject, format:format(...))
end

---@param kernel { name: string, metadata: kiln.TritonMetadata }
function M.refuse_count(kernel)
  local names = {}
  for _, parameter in ipairs(kernel.metadata.parameters) do
    names[#names + 1] = parameter.value == nil and parameter.name or nil
  end
  kiln.fail("usage", "%s takes %d arguments: %s", kernel.name, #names, table.concat(names, ", "))
end

--- The compiler relied on it, so a value that is no multiple would be computed with wrongly.
--- What is neither a number nor memory is left for the check of its type.
function M.multiple(kernel, parameter, value, divisor)
  if type(value) == "table" then value = value.handle or value.data end
  local remainder = value == true and 1 or 0
  if type(value) == "number" then
    remainder = value % divisor
  elseif type(value) == "cdata" then
    local is_address, address = pcall(cast, ADDRESS, value)
    remainder = is_address and band(address, divisor - 1) or 0
  end
  if remainder ~= 0 then M.refuse(kernel, parameter, "must be a multiple of %d", divisor) end
end

--- For an fp16 or a bf16, which the FFI has no type for.
function M.narrow(kernel, parameter, value)
  if type(value) ~= "number" then M.refuse(kernel, parameter, "must be a number") end
  local dtype = parameter.type == "fp16" and FP16 or FP32
  if not dtype.holds(value) then M.refuse(kernel, parameter, "cannot be %s", value) end
end

--- The bits of the nearest fp16, or of the even one at a tie.
function M.fp16(_, _, value)
  local size, sign = math.abs(value), (value < 0 or 1 / value < 0) and HALF_SIGN or 0
  if value ~= value then return HALF_NAN end
  if not FP16.holds(size) or size == math.huge then return sign + HALF_INFINITY end
  single.number = size
  local exponent = math.max(bit.rshift(single.bits, 23) - 127, -14)
  local steps = size * 2 ^ (10 - exponent) + 2 ^ 52 - 2 ^ 52 -- The sum has no room for a fraction.
  return sign + (exponent + 14) * 1024 + steps
end

--- The bits of a bf16. Triton's launcher truncates too.
function M.bf16(_, _, value)
  single.number = value
  return (bit.rshift(single.bits, 16))
end

function M.descriptor(kernel, parameter, value)
  if not descriptors.fits(value, parameter) then
    local given = type(value) == "table" and (value.jit_type or value.what) or type(value)
    M.refuse(kernel, parameter, "must be a descriptor of that type, not a %s", given)
  elseif value.round_f32_to_tf32 and not kernel.metadata.rounds_descriptors then
    M.refuse(kernel, parameter, "cannot round to tf32 in Triton %s", kernel.metadata.triton)
  end
  return value
end

--- A descriptor's CUtensorMap.
function M.map(kernel, parameter, descriptor, device)
  local tensor = descriptor.tensor
  if tensor.device and not tensor.source.handle then
    M.refuse(kernel, parameter, "describes memory that is freed")
  elseif descriptor.device ~= device then
    if (tensor.device or device) ~= device or not tensor:is_on(device.kind, device.index) then
      M.refuse(kernel, parameter, "describes memory that is not on the launch's device")
    end
    descriptor.device = device
  end
  return descriptor.maps[parameter.tensor_map]
    or descriptors.map(descriptor, parameter.tensor_map, device)
end

return M
