-- Lists the parameters of a compiled Triton kernel's binary, which differ from the Python
-- function's. Constants are gone, a tensor descriptor has become several parameters, and two
-- pointers to scratch memory come last. The triton backend launches by this list, and `kiln
-- package` declares it in C.
local types = require "kiln.plugins.lib.triton.types"

local M = {}

---@alias kiln.TritonRole
---| "value" # the argument itself
---| "bits" # the bits of an fp16 or a bf16
---| "tensor_map" # a descriptor's CUtensorMap
---| "data" # a descriptor's memory
---| "shape" # one of a descriptor's sizes
---| "stride" # one of a descriptor's strides
---| "pads_with_nan" # whether a descriptor reads NaN, and not zero, outside its shape
---| "rounds_to_tf32" # whether a descriptor rounds fp32 to tf32, in versions of Triton that can
---| "global_scratch" # memory that the kernel's own code needs
---| "profile_scratch" # memory for Triton's profiler

--- One of the binary's parameters.
---@class kiln.TritonSlot
---@field type string its type in C
---@field role kiln.TritonRole what it holds
---@field index? integer which of the metadata's `parameters` it comes from
---@field dimension? integer which size or stride it is

--- Adds a descriptor's slots. It is passed as a tensor map if the hardware has those, and otherwise
--- as its address, shape, strides and options. Triton then passes the shape and strides once more
--- in both cases, so the second form has them twice.
---@param slots kiln.TritonSlot[]
---@param metadata kiln.TritonMetadata
---@param index integer
local function add_descriptor(slots, metadata, index)
  local parameter = metadata.parameters[index]
  local function add(c_type, role, dimension)
    table.insert(slots, { type = c_type, role = role, index = index, dimension = dimension })
  end
  local function add_for_each_dimension(c_type, role)
    for dimension = 1, types.parse(parameter.type).rank do
      add(c_type, role, dimension)
    end
  end
  if parameter.tensor_map then
    add("struct kiln_tensor_map", "tensor_map")
  else
    add("const void *", "data")
    add_for_each_dimension("int64_t", "shape")
    add_for_each_dimension("int64_t", "stride")
    add("bool", "pads_with_nan")
    if metadata.rounds_descriptors then add("bool", "rounds_to_tf32") end
  end
  add_for_each_dimension("int32_t", "shape")
  add_for_each_dimension("int64_t", "stride")
end

--- Returns the binary's parameters, in order.
---@param metadata kiln.TritonMetadata
---@return kiln.TritonSlot[]
function M.slots(metadata)
  local slots = {}
  for i, parameter in ipairs(metadata.parameters) do
    local kind = types.parse(parameter.type)
    if kind.form == "descriptor" then
      add_descriptor(slots, metadata, i)
    elseif kind.form == "pointer" then
      local c_type = (kind.read_only and "const " or "") .. kind.dtype.c .. " *"
      table.insert(slots, { type = c_type, role = "value", index = i })
    elseif kind.dtype.is_native then
      table.insert(slots, { type = kind.dtype.c, role = "value", index = i })
    else
      table.insert(slots, { type = "uint16_t", role = "bits", index = i })
    end
  end
  table.insert(slots, { type = "void *", role = "global_scratch" })
  table.insert(slots, { type = "void *", role = "profile_scratch" })
  return slots
end

--- Returns the binary's signature in C. descriptors.lua declares `struct kiln_tensor_map`.
---@param metadata kiln.TritonMetadata
---@return string
function M.signature(metadata)
  local c_types = {}
  for i, slot in ipairs(M.slots(metadata)) do
    c_types[i] = slot.type
  end
  return ("void (%s)"):format(table.concat(c_types, ", "))
end

return M
