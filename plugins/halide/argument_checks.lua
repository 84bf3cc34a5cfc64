-- A target with no_asserts leaves out Halide's checks of its arguments, and a wrong argument would
-- then corrupt memory. So this file makes those checks before each call. It reports a mistake
-- through Halide's own error functions, so the messages are the same as with assertions.
local abi = require "kiln.plugins.halide.abi"
local ffi = require "ffi"

local M = {}

local TITLES = { input = "Input buffer ", output = "Output buffer " }

---@param pipeline kiln.HalidePipeline
---@param mistake string the end of the name of one of Halide's error functions
---@return integer status
local function report(pipeline, mistake, ...)
  return pipeline.runtime["halide_error_" .. mistake](pipeline.call, ...)
end

---@param pipeline kiln.HalidePipeline
---@param argument kiln.HalideBoundArgument
---@return integer?
local function check_range(pipeline, argument)
  local value = argument.cell[0]
  local width = argument.type:sub(1, 1) .. "64" -- This is i64, u64 or f64.
  if argument.min and value < argument.min then
    return report(pipeline, "param_too_small_" .. width, argument.name, value, argument.min)
  elseif argument.max and value > argument.max then
    return report(pipeline, "param_too_large_" .. width, argument.name, value, argument.max)
  end
  return nil
end

--- Returns a halide_type_t as the 32-bit number that Halide's error function takes.
---@param name string kiln's name for the type
---@param lanes integer
---@return integer
local function packed_type(name, lanes)
  return abi.TYPES[name].code + abi.TYPES[name].bits * 2 ^ 8 + lanes * 2 ^ 16
end

---@param pipeline kiln.HalidePipeline
---@param argument kiln.HalideBoundArgument
---@return integer?
local function check_type_and_rank(pipeline, argument)
  local title = TITLES[argument.kind] .. argument.name
  if argument.tensor.type ~= argument.type then
    local lanes = argument.cell.type.lanes
    local given = packed_type(argument.tensor.type, lanes)
    return report(pipeline, "bad_type", title, given, packed_type(argument.type, lanes))
  end
  local rank = argument.cell.dimensions
  if rank == argument.rank then return nil end
  return report(pipeline, "bad_dimensions", title, rank, argument.rank)
end

--- A bounds query cannot tell a required stride from one that is only proposed. Nearly every
--- pipeline fixes the innermost stride, so that one is checked and the others are not.
---@param pipeline kiln.HalidePipeline
---@param argument kiln.HalideBoundArgument
---@param needed any the dimensions that the query filled in
---@return integer?
local function check_bounds(pipeline, argument, needed)
  for i = 0, argument.rank - 1 do
    local has = argument.dims[i]
    local needs = needed[i]
    local last = has.min + has.extent - 1
    local last_needed = needs.min + needs.extent - 1
    if needs.min < has.min or last_needed > last then
      local title = TITLES[argument.kind] .. argument.name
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
      local name = argument.name .. ".stride.0"
      local stride = needs.stride
      return report(pipeline, "constraint_violated", name, has.stride, tostring(stride), stride)
    end
  end
  return nil
end

--- Makes a bounds query, and checks the buffers against it. A query is a call whose buffers have no
--- memory, in which the pipeline only fills in the bounds that it needs.
---@param pipeline kiln.HalidePipeline
---@return integer
local function query_bounds(pipeline)
  local argv = ffi.new("void *[?]", #pipeline.bound + 1) ---@type any
  local queries = {} -- It keeps the buffers alive, which `argv` does not.
  local needed = {} ---@type any
  ffi.copy(argv, pipeline.argv, ffi.sizeof(argv) or 0)
  for i, argument in ipairs(pipeline.buffers) do
    needed[i] = ffi.new("struct kiln_halide_dimension_t[?]", argument.rank)
    ffi.copy(needed[i], argument.dims, ffi.sizeof(argument.dims) or 0)
    local fields = { type = argument.cell.type, dimensions = argument.rank, dim = needed[i] }
    queries[i] = ffi.new("struct kiln_halide_buffer_t", fields)
    argv[argument.position] = queries[i]
  end
  local status = pipeline.runtime.halide_run(pipeline.entry, argv)
  for i = 1, #queries do
    if status ~= 0 then break end
    status = check_bounds(pipeline, pipeline.buffers[i], needed[i]) or 0
  end
  return status
end

--- Checks the arguments that have been set.
---@param pipeline kiln.HalidePipeline
---@param can_query boolean whether the target supports bounds queries
---@return integer status 0 if all is well
function M.run(pipeline, can_query)
  for _, argument in ipairs(pipeline.bound) do
    local check = argument.kind == "scalar" and check_range or check_type_and_rank
    local status = check(pipeline, argument)
    if status then return status end
  end
  if not can_query then return 0 end
  return query_bounds(pipeline)
end

return M
