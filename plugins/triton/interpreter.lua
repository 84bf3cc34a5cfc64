-- Launches a Triton kernel on the CPU, for a request with `interpret = true`. Each launch is a job
-- that runs the kernel in Triton's interpreter, on a copy of the arguments' host memory.
local arguments = require "kiln.plugins.triton.arguments"
local ffi = require "ffi"
local jobs = require "kiln.plugins.triton.jobs"
local kiln = require "kiln"
local preloads = require "kiln.plugins.triton.preloads"
local python = require "kiln.plugins.lib.python"
local types = require "kiln.plugins.lib.triton.types"

local M = {}

---@class kiln.InterpretedKernel
---@field name string
---@field metadata kiln.TritonMetadata
---@field artifact kiln.Artifact holds the kernel's source
---@field request kiln.Request
---@field worker table the worker's command
---@field preloads string[]
---@field words string[] describe the request to each job
---@field env table the worker's variables
local Kernel = {}
Kernel.__index = Kernel

--- For each form of type, a function checks a value and returns what Python is to get for it.
local CONVERTERS = {}

--- The kernel gets a copy of the memory, so the alignment of the original does not matter.
function CONVERTERS.pointer(kernel, parameter, kind, value)
  if value == false or type(value) == "cdata" and value == nil then return 0 end
  local ok, tensor = pcall(kiln.tensor, value)
  if not (ok and tensor.shape and tensor:is_on "host") then
    local remedy = "give an FFI array, or kiln.tensor(pointer, { shape = ... })"
    arguments.reject(kernel, parameter, "must be host memory of a known size: %s", remedy)
  elseif tensor.type ~= kind.dtype.name then
    arguments.reject(kernel, parameter, "cannot be memory of %s", tensor.type)
  elseif tensor.read_only and not kind.read_only then
    arguments.reject(kernel, parameter, "cannot be read-only")
  end
  return tensor
end

function CONVERTERS.number(kernel, parameter, kind, value)
  local dtype = kind.dtype
  if type(value) == "boolean" then value = value and 1 or 0 end
  local number = type(value) ~= "string" and tonumber(value)
  if not (number and dtype.holds(value)) then
    arguments.reject(kernel, parameter, "cannot be %s", tostring(value))
  end
  if dtype.class == "float" then return ffi.new("double", number) end
  local integer = kiln.util.ranges.is_int64(value) and value or number
  arguments.check_multiple(kernel, parameter, integer, parameter.multiple_of)
  return integer
end

--- A descriptor becomes three values.
function CONVERTERS.descriptor(kernel, parameter, _, descriptor)
  arguments.check_descriptor(kernel, parameter, descriptor)
  return descriptor.tensor, descriptor.padding, descriptor.round_f32_to_tf32
end

--- Checks a launch's arguments, and returns the values for its job.
---@param kernel kiln.InterpretedKernel
---@param given any[]
---@return any[]
local function values_of(kernel, given)
  local values = {}
  local taken = 0
  for _, parameter in ipairs(kernel.metadata.parameters) do
    if parameter.value == nil then
      taken = taken + 1
      local kind = types.parse(parameter.type)
      local value = given[taken]
      if type(value) == "nil" then arguments.reject_count(kernel) end
      for _, each in ipairs { CONVERTERS[kind.form](kernel, parameter, kind, value) } do
        table.insert(values, each)
      end
    end
  end
  if table.maxn(given) > taken then arguments.reject_count(kernel) end
  return values
end

--- Runs the kernel, and waits until it has ended.
---@param launch kiln.TritonLaunch the grid, and the arguments unless they follow
---@param ... any the arguments
function Kernel:launch(launch, ...)
  arguments.check_launch(launch)
  local grid = { arguments.extents(launch.grid) }
  local values = values_of(self, select("#", ...) > 0 and { ... } or launch)
  local folder = jobs.word("folder", self.artifact:file().path:match "^.*/")
  local job = { "launch", folder, self.words, worker = self.worker, env = self.env }
  job.preloads = self.preloads
  job.timeout = self.request.timeout
  job.priority = self.request.priority
  python.call(job, grid, unpack(values))
end

--- Returns a kernel to launch in the interpreter.
---@param artifact kiln.Artifact
---@param request kiln.Request
---@param metadata kiln.TritonMetadata
---@return kiln.InterpretedKernel
function M.load(artifact, request, metadata)
  local env = jobs.variables(request, true)
  for name, value in pairs(request.env or {}) do
    env[name] = value
  end
  return setmetatable({
    name = metadata.name,
    metadata = metadata,
    artifact = artifact,
    request = request,
    worker = jobs.worker "interpreter",
    preloads = preloads.all(preloads.module_of(request, artifact:read "kernel.py")),
    words = jobs.words(request),
    env = env,
  }, Kernel)
end

return M
