-- Opens Triton to kiln.jit: it turns a kernel's variant into a request, and loads the result.
local ffi = require "ffi"
local kiln = require "kiln"
local launcher = require "kiln.plugins.triton.launcher"

local M = {}

--- Returns a parameter's known value. A float is boxed, or Lua's 2.0 would reach Python as 2.
---@param parameter kiln.JitArgument
---@return any
local function value_of(parameter)
  if parameter.constant and parameter.type and kiln.dtype(parameter.type).class == "float" then
    return ffi.new("double", parameter.value)
  end
  return parameter.value
end

--- Returns a parameter's entry in `signature`. A constant has none, unless it is None.
---@param parameter kiln.JitArgument
---@return string?
local function type_of(parameter)
  if parameter.null then return "none" end
  if parameter.constant then return nil end
  return parameter.type .. (parameter.multiple_of_16 and ":16" or "")
end

--- Returns a variant's request. An argument that is 1 or a boolean has both a value and a type,
--- since the Python function may decline to be specialised on it.
---@param variant kiln.JitVariant
---@return table
function M.request(variant)
  local request = { kernel = variant.name, arch = variant.device and variant.device.arch }
  for field, value in pairs(variant.request) do
    request[field] = value
  end
  request.helpers = variant.helpers
  request.globals = variant.constants
  request.parameters = {}
  request.signature = {}
  request.constants = {}
  for i, parameter in ipairs(variant.parameters) do
    request.parameters[i] = parameter.name
    request.signature[parameter.name] = type_of(parameter)
    request.constants[parameter.name] = value_of(parameter)
  end
  return request
end

--- Returns the object that launches a variant.
---@param artifact kiln.Artifact
---@param variant kiln.JitVariant
---@return table
function M.load(artifact, variant)
  variant.launch.block = nil -- A Triton launch has no `block`: that follows from `num_warps`.
  local kernel = artifact:load()
  return variant.request.interpret and kernel or launcher.for_jit(kernel)
end

return M
