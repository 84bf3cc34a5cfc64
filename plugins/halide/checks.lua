-- Stands in for the checks that a target with no_asserts leaves out. Each gives a status, and
-- reports through Halide's own functions, so the messages are the same.
local abi = require "kiln.plugins.halide.abi"
local ffi = require "ffi"

local M = {}

local TITLES = { input = "Input buffer ", output = "Output buffer " }

---@param pipeline kiln.HalidePipeline
---@param mistake string
---@return integer
local function report(pipeline, mistake, ...)
  return pipeline.runtime["halide_error_" .. mistake](pipeline.call, ...)
end

---@param pipeline kiln.HalidePipeline
---@param slot kiln.HalideSlot
---@return integer?
local function check_range(pipeline, slot)
  local value, width = slot.cell[0], slot.type:sub(1, 1) .. "64"
  if slot.min and value < slot.min then
    return report(pipeline, "param_too_small_" .. width, slot.name, value, slot.min)
  elseif slot.max and value > slot.max then
    return report(pipeline, "param_too_large_" .. width, slot.name, value, slot.max)
  end
  return nil
end

---@param pipeline kiln.HalidePipeline
---@param slot kiln.HalideSlot
---@return integer?
local function check_form(pipeline, slot)
  local title, rank = TITLES[slot.kind] .. slot.name, slot.cell.dimensions
  local function packed(name)
    return abi.TYPES[name].code + abi.TYPES[name].bits * 2 ^ 8 + slot.cell.type.lanes * 2 ^ 16
  end
  if slot.tensor.type ~= slot.type then
    return report(pipeline, "bad_type", title, packed(slot.tensor.type), packed(slot.type))
  end
  return rank ~= slot.rank and report(pipeline, "bad_dimensions", title, rank, slot.rank) or nil
end

--- A query cannot tell a stride that is required from one that is only proposed, so the innermost,
--- which nearly every pipeline fixes, has to be as it says.
---@param pipeline kiln.HalidePipeline
---@param slot kiln.HalideSlot
---@param needed any its dimensions
---@return integer?
local function check_bounds(pipeline, slot, needed)
  for i = 0, slot.rank - 1 do
    local has, needs = slot.dims[i], needed[i]
    local last, last_needed = has.min + has.extent - 1, needs.min + needs.extent - 1
    if needs.min < has.min or last_needed > last then
      local title = TITLES[slot.kind] .. slot.name
      return report(
        pipeline,
        "access_out_of_bounds",
        title,
        i,
        needs.min,
        last_needed,
        has.min,
        last
      )
    elseif i == 0 and has.stride ~= needs.stride then
      local name, stride = slot.name .. ".stride.0", needs.stride
      return report(pipeline, "constraint_violated", name, has.stride, tostring(stride), stride)
    end
  end
  return nil
end

--- Called with buffers that have no memory, a pipeline fills in the bounds that it needs.
---@param pipeline kiln.HalidePipeline
---@return integer
local function query_bounds(pipeline)
  local argv, queries, needed = ffi.new("void *[?]", #pipeline.slots + 1), {}, {} ---@type any
  ffi.copy(argv, pipeline.argv, ffi.sizeof(argv) or 0)
  for i, slot in ipairs(pipeline.buffers) do
    needed[i] = ffi.new("struct kiln_halide_dimension_t[?]", slot.rank)
    ffi.copy(needed[i], slot.dims, ffi.sizeof(slot.dims) or 0)
    local fields = { type = slot.cell.type, dimensions = slot.rank, dim = needed[i] }
    queries[i] = ffi.new("struct kiln_halide_buffer_t", fields)
    argv[slot.position] = queries[i]
  end
  local status = pipeline.runtime.halide_run(pipeline.entry, argv)
  for i = 1, #queries do
    status = status == 0 and check_bounds(pipeline, pipeline.buffers[i], needed[i]) or status
  end
  return status
end

--- Checks the arguments that have been set.
---@param pipeline kiln.HalidePipeline
---@param can_query boolean
---@return integer status
function M.run(pipeline, can_query)
  for _, slot in ipairs(pipeline.slots) do
    local status = (slot.kind == "scalar" and check_range or check_form)(pipeline, slot)
    if status then return status end
  end
  return can_query and query_bounds(pipeline) or 0
end

return M
