-- A workspace is the memory that candidates run on in a trial process, on the host or on a device.
-- It is never the caller's memory. This file allocates it, restores it between runs, and compares
-- what a run leaves in it with the golden output.
local buffers = require "kiln.tune.buffers"
local compare = require "kiln.tune.compare"
local dtypes = require "kiln.kernel.dtypes"
local ffi = require "ffi"
local problems = require "kiln.tune.problems"
local tensors = require "kiln.kernel.tensors"

local M = {}

--- The memory for one block of the problem.
---@class kiln.WorkspaceRegion
---@field block kiln.ProblemBlock
---@field initial kiln.PaddedBuffer what the block holds before a run
---@field host kiln.PaddedBuffer what candidates run on, or with a device, its copy on the host
---@field device? kiln.Buffer what candidates run on, if they run on a device
---@field skipped integer how many bytes of the first red zone the device's buffer lacks
---@field is_output boolean whether all of its tensors are only written
---@field is_scratch boolean whether all of its tensors are scratch
---@field is_changed? boolean whether the reference changed it; nil if that is not known
---@field check? fun(buffer: kiln.PaddedBuffer): string? compares it with the golden output

---@class kiln.Workspace
---@field regions kiln.WorkspaceRegion[]
---@field folder string
---@field arguments table<string, any> what candidates are given, by name
local Workspace = {}
Workspace.__index = Workspace

--- Tells whether every tensor in a block has a flag.
---@param problem kiln.Problem
---@param index integer the block's
---@param flag "output"|"scratch"
---@return boolean
local function all_tensors_are(problem, index, flag)
  for _, argument in ipairs(problem.arguments) do
    if argument.block == index and not argument[flag] then return false end
  end
  return true
end

--- An OpenCL buffer is a handle that cannot be given an offset, so it has no first red zone.
---@param region kiln.WorkspaceRegion
---@param device kiln.Device
local function allocate_on(region, device)
  local is_opencl = tensors.new(device:buffer("char", 1)).places.opencl
  if is_opencl then region.skipped = buffers.RED_ZONE end
  region.device = device:buffer("char", region.host.size - region.skipped)
end

--- Allocates the memory for a problem. It holds nothing of use until `reset`.
---@param problem kiln.Problem
---@param folder string where inputs.lua wrote the initial content
---@param device? kiln.Device nil for the host
---@return kiln.Workspace
function M.open(problem, folder, device)
  local regions = {}
  for index, block in ipairs(problem.blocks) do
    regions[index] = {
      block = block,
      initial = buffers.open(block, folder .. "/initial-" .. index),
      host = buffers.new(block),
      skipped = 0,
      is_output = all_tensors_are(problem, index, "output"),
      is_scratch = all_tensors_are(problem, index, "scratch"),
    }
    if device then allocate_on(regions[index], device) end
  end
  local function memory_at(index, at, type)
    local region = regions[index]
    local size = region.block.bytes - at
    local offset = buffers.RED_ZONE - region.skipped + at
    local bytes =
      tensors.new(region.device or region.host.memory, { shape = size, offset = offset })
    return tensors.new(bytes, { type = type, shape = math.floor(size / dtypes.get(type).size) })
  end
  local arguments = problems.arguments(problem, memory_at)
  return setmetatable({ regions = regions, folder = folder, arguments = arguments }, Workspace)
end

---@param region kiln.WorkspaceRegion
local function restore(region)
  if region.device then
    region.device:write(region.initial.start + region.skipped)
  else
    ffi.copy(region.host.start, region.initial.start, region.host.size)
  end
end

--- Restores the initial content of all the memory.
function Workspace:reset()
  for _, region in ipairs(self.regions) do
    restore(region)
  end
end

--- Fills the host's memory from files.
---@param paths string[] one for each block, with its red zones
function Workspace:load(paths)
  for index, region in ipairs(self.regions) do
    ffi.copy(region.host.start, buffers.open(region.block, paths[index]).start, region.host.size)
  end
end

--- Tells whether a run both reads a region and may write it.
---@param region kiln.WorkspaceRegion
---@return boolean
local function is_overwritten_input(region)
  return region.is_changed ~= false and not (region.is_output or region.is_scratch)
end

--- Tells whether a run may change what the next run reads.
---@return boolean
function Workspace:has_overwritten_inputs()
  for _, region in ipairs(self.regions) do
    if is_overwritten_input(region) then return true end
  end
  return false
end

--- Restores only the memory that a run both reads and may write.
function Workspace:restore_inputs()
  for _, region in ipairs(self.regions) do
    if is_overwritten_input(region) then restore(region) end
  end
end

--- Brings the host's copy of a region up to date.
---@param region kiln.WorkspaceRegion
local function download(region)
  if region.device then region.device:read(region.host.start + region.skipped) end
end

---@param region kiln.WorkspaceRegion one that has been downloaded
---@return string? fault
local function find_overrun(region)
  if buffers.have_equal_red_zones(region.host, region.initial) then return nil end
  return ("it writes outside '%s'"):format(region.block.name)
end

--- Saves what the reference has left in the memory as the golden output.
---@return boolean[]? changed which blocks the reference changed, or nil if it is at fault
---@return string? fault
function Workspace:save_as_golden()
  local changed = {}
  for index, region in ipairs(self.regions) do
    download(region)
    local overrun = find_overrun(region)
    if overrun then return nil, overrun end
    if region.is_output and compare.is_all_nan(region.block, region.host) then
      local format = "it leaves the output '%s' all NaN; if it adds to that, give it `fill = 0`"
      return nil, format:format(region.block.name)
    end
    changed[index] = not (region.is_scratch or buffers.are_equal(region.host, region.initial))
    if changed[index] then buffers.save(region.host, self.folder .. "/golden-" .. index) end
  end
  return changed
end

--- Loads the golden output that another process saved, for `find_fault` to compare with.
---@param changed boolean[] what `save_as_golden` returned
---@param tolerance { relative: number?, absolute: number? }
function Workspace:load_golden(changed, tolerance)
  for index, region in ipairs(self.regions) do
    region.is_changed = changed[index]
    if region.is_changed then
      local golden = buffers.open(region.block, self.folder .. "/golden-" .. index)
      region.check = compare.checker(region.block, region.initial, golden, tolerance)
    end
  end
end

---@param region kiln.WorkspaceRegion
---@return string? fault
local function find_fault_in(region)
  download(region)
  local overrun = find_overrun(region)
  if overrun then return overrun end
  if region.check then return region.check(region.host) end
  local must_not_change = region.is_changed == false and not region.is_scratch
  if must_not_change and not buffers.are_equal(region.host, region.initial) then
    return ("it changes '%s', and the reference does not"):format(region.block.name)
  end
  return nil
end

--- Says how the memory differs from what the reference left, if it does.
---@return string?
function Workspace:find_fault()
  for _, region in ipairs(self.regions) do
    local fault = find_fault_in(region)
    if fault then return fault end
  end
  return nil
end

return M
