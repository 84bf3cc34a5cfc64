-- Serves Python's kiln.jit of a *live* Triton function, which is one that the host's own Python has
-- defined. core/python/kiln/_triton_calls.py calls this module. Triton itself says what a call's
-- arguments are. This file turns those that have no form in kiln.h, such as tensor descriptors,
-- into what a launch takes.
local descriptors = require "kiln.plugins.lib.triton.descriptors"
local kiln = require "kiln"

local M = {}

--- Where one argument of a trial's launch comes from.
---@class kiln.TritonTrialArgument
---@field name string the argument of the tuning session
---@field block? integer[] if the argument is a tensor descriptor's memory, the descriptor's block
---@field options? kiln.TritonDescriptorOptions

--- Returns the device that a launch runs on.
---@param arch string? the architecture that the kernel is for, if it was given one
---@param index integer? the device's index, or nil for the current device
---@return kiln.Device
function M.device(arch, index)
  local target = require("kiln.plugins.triton").jit.target { arch = arch }
  return kiln.device.open(target.device, index)
end

--- Describes memory that Triton cannot read itself, such as a buffer.
---@param memory any
---@return { type: string, address: ffi.cdata* }
function M.describe(memory)
  local tensor = kiln.tensor(memory)
  local element = tensor.type or kiln.fail("usage", "Triton cannot take memory of no known type")
  return { type = element, address = tensor.data }
end

--- Returns a tensor descriptor for the memory at an address.
---@param address ffi.cdata*
---@param layout kiln.TensorLayout
---@param block integer[]
---@param options kiln.TritonDescriptorOptions
---@return kiln.TritonDescriptor
function M.descriptor(address, layout, block, options)
  return descriptors.new(kiln.tensor(address, layout), block, options)
end

--- Each candidate's launch, by its copy of the session's arguments. It is made once, so that the
--- time of a trial does not include that of making descriptors.
local prepared = setmetatable({}, { __mode = "k" }) ---@type table<table, table>

--- Launches a candidate in a trial.
---@param sources kiln.TritonTrialArgument[]
---@param kernel kiln.TritonKernel
---@param named table<string, any> the session's arguments
---@param grid integer[]
function M.launch(sources, kernel, named, grid)
  local launch = prepared[named]
  if not launch then
    launch = { grid = grid }
    for i, source in ipairs(sources) do
      local value = named[source.name]
      launch[i] = source.block and descriptors.new(value, source.block, source.options) or value
    end
    prepared[named] = launch
  end
  kernel:launch(launch)
end

--- Returns the `call` of a candidate for kiln.tune.
---@param sources kiln.TritonTrialArgument[]
---@return function
function M.trial(sources)
  return function(kernel, named, _, grid)
    require("kiln.plugins.triton.live").launch(sources, kernel, named, grid)
  end
end

return M
