-- The variants of a kiln.jit kernel: their requests, and how they launch.
local ffi = require "ffi"
local kiln = require "kiln"
local launcher = require "kiln.plugins.triton.launcher"

local M = {}

--- Lua's 2.0 would reach Python as 2.
---@param parameter kiln.JitArgument
---@return any
local function value_of(parameter)
  local is_float = parameter.constant
    and parameter.type
    and kiln.dtype(parameter.type).class == "float"
  return is_float and ffi.new("double", parameter.value) or parameter.value
end

---@param parameter kiln.JitArgument
---@return string?
local function type_of(parameter)
  if parameter.constant then return nil end
  return parameter.null and "none" or parameter.type .. (parameter.multiple_of_16 and ":16" or "")
end

--- A 1 or a boolean goes with its type, in case the function declines to be specialised on it.
---@param variant kiln.JitVariant
---@return table
function M.request(variant)
  local request = { kernel = variant.name, arch = variant.device and variant.device.arch }
  for field, value in pairs(variant.request) do
    request[field] = value
  end
  request.helpers, request.globals = variant.helpers, variant.constants
  request.parameters, request.signature, request.constants = {}, {}, {}
  for i, parameter in ipairs(variant.parameters) do
    local name = parameter.name
    request.parameters[i] = name
    request.signature[name], request.constants[name] = type_of(parameter), value_of(parameter)
  end
  return request
end

---@param artifact kiln.Artifact
---@param variant kiln.JitVariant
---@return table
function M.load(artifact, variant)
  local kernel = artifact:load()
  if not variant.request.interpret then launcher.trust(kernel) end
  variant.launch.block = nil -- It follows from `num_warps`.
  return kernel
end

return M
