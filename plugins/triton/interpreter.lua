-- A Triton kernel that runs in Triton's interpreter, on a copy of host memory.
local arguments = require "kiln.plugins.lib.triton.arguments"
local ffi = require "ffi"
local jobs = require "kiln.plugins.triton.jobs"
local kiln = require "kiln"
local launches = require "kiln.plugins.triton.launches"
local python = require "kiln.plugins.lib.python"
local types = require "kiln.plugins.lib.triton.types"

local M = {}

---@class kiln.InterpretedKernel
---@field name string
---@field metadata kiln.TritonMetadata
---@field artifact kiln.Artifact which holds the source
---@field request kiln.Request
---@field worker table
---@field words string[]
---@field env table
local Kernel = {}
Kernel.__index = Kernel

--- For each form of type: gives what Python takes for a value, or refuses it.
local FORMS = {}

--- The kernel gets a copy, so the alignment of this does not matter.
function FORMS.pointer(kernel, parameter, kind, value)
  if value == false or type(value) == "cdata" and value == nil then return 0 end
  local ok, tensor = pcall(kiln.tensor, value)
  if not (ok and tensor.shape and tensor:is_on "host") then
    local remedy = "give an FFI array, or kiln.tensor(pointer, { shape = ... })"
    arguments.refuse(kernel, parameter, "must be host memory of a known size: %s", remedy)
  elseif tensor.type ~= kind.dtype.name then
    arguments.refuse(kernel, parameter, "cannot be memory of %s", tensor.type)
  elseif tensor.read_only and not kind.read_only then
    arguments.refuse(kernel, parameter, "cannot be read-only")
  end
  return tensor
end

function FORMS.number(kernel, parameter, kind, value)
  local dtype, is_wide = kind.dtype, ffi.istype("int64_t", value) or ffi.istype("uint64_t", value)
  if type(value) == "boolean" then value = value and 1 or 0 end
  local number = type(value) ~= "string" and tonumber(value)
  if not (number and dtype.holds(value)) then
    arguments.refuse(kernel, parameter, "cannot be %s", tostring(value))
  end
  if dtype.class == "float" then return ffi.new("double", number) end
  arguments.multiple(kernel, parameter, is_wide and value or number, parameter.multiple_of)
  return is_wide and value or number
end

function FORMS.descriptor(kernel, parameter, _, value)
  local descriptor = arguments.descriptor(kernel, parameter, value)
  return descriptor.tensor, descriptor.padding, descriptor.round_f32_to_tf32
end

---@param kernel kiln.InterpretedKernel
---@param given any[]
---@return any[]
local function values_of(kernel, given)
  local values, taken = {}, 0
  for _, parameter in ipairs(kernel.metadata.parameters) do
    if parameter.value == nil then
      taken = taken + 1
      local kind, value = types.parse(parameter.type), given[taken]
      if type(value) == "nil" then arguments.refuse_count(kernel) end
      for _, each in ipairs { FORMS[kind.form](kernel, parameter, kind, value) } do
        values[#values + 1] = each
      end
    end
  end
  if table.maxn(given) > taken then arguments.refuse_count(kernel) end
  return values
end

--- Runs it, and waits.
---@param launch kiln.TritonLaunch
function Kernel:launch(launch, ...)
  launches.check(launch)
  local grid = { launches.extents(launch.grid) }
  local values = values_of(self, select("#", ...) > 0 and { ... } or launch)
  local folder = jobs.word("folder", self.artifact:file().path:match "^.*/")
  local job = { "launch", folder, self.words, worker = self.worker, env = self.env }
  job.timeout, job.priority = self.request.timeout, self.request.priority
  python.call(job, grid, unpack(values))
end

---@param artifact kiln.Artifact
---@param request kiln.Request
---@param facts kiln.TritonMetadata
---@return kiln.InterpretedKernel
function M.load(artifact, request, facts)
  local env = jobs.variables(request)
  for name, value in pairs(request.env or {}) do
    env[name] = value
  end
  return setmetatable({
    name = facts.name,
    metadata = facts,
    artifact = artifact,
    request = request,
    worker = jobs.worker "interpreter",
    words = jobs.words(request),
    env = env,
  }, Kernel)
end

return M
