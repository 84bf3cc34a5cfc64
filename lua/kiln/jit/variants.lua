-- Builds and loads one variant of a kernel.
local captures = require "kiln.jit.captures"
local dispatch = require "kiln.jit.dispatch"
local engine = require "kiln.engine"
local errors = require "kiln.errors"
local files = require "kiln.files"
local lines = require "kiln.lines"
local options = require "kiln.options"
local plain = require "kiln.plain"
local specializations = require "kiln.jit.specializations"

local M = {}

--- A parameter, as one variant has it.
---@class kiln.JitArgument: kiln.JitClass
---@field name string
---@field type? string none for a constant that was declared with none
---@field value any if it is known
---@field constant boolean whether it was declared so
---@field passed boolean whether a launch gets it

---@class kiln.JitVariant
---@field name string
---@field parameters kiln.JitArgument[]
---@field text string the kernel's source
---@field helpers { label: string, source: string }[]
---@field constants table<string, any> those captured
---@field request table the kernel's other fields, and any that the call set
---@field device? kiln.Device
---@field artifact? kiln.Artifact once it is built
---@field run? function launches it, given a kiln.Launch and a value for each parameter
---@field launch? kiln.Launch

---@param definition kiln.JitDefinition
---@param specialization kiln.Specialization
---@param device? kiln.Device
---@return kiln.JitVariant
function M.describe(definition, specialization, device)
  local request, parameters = plain.deep_copy(definition.request), {}
  for i, assumed in ipairs(specialization) do
    local value, parameter = specializations.value(assumed), definition.parameters[i]
    if not parameter.is_option then
      parameters[i] = plain.copy(assumed)
      parameters[i].value, parameters[i].number, parameters[i].constant =
        value, nil, parameter.constant
      parameters[i].passed = type(value) == "nil" and not assumed.null
    elseif value ~= nil then
      request[assumed.name] = value
    end
  end
  return {
    name = definition.name,
    parameters = parameters,
    text = definition.text,
    helpers = definition.captures.helpers,
    constants = definition.captures.constants,
    request = request,
    device = device,
  }
end

--- Names the places in the script for those in the texts that it holds. A #line could do that, but
--- would put them in the key.
---@param definition kiln.JitDefinition
---@param message string
---@return string
local function relocate(definition, message)
  local texts =
    { ["kernel.body"] = definition.request.source, ["kernel.py"] = definition.request.source }
  for _, helper in ipairs(definition.captures.helpers) do
    texts[helper.label] = helper.source
  end
  return (
    message:gsub("%f[%w_/](%l+%.[%w_]+)[:(](%d+)%)?", function(label, line)
      local first = texts[label] and lines.find(definition.script, texts[label])
      return first and ("%s:%d"):format(definition.script, first + line - 1)
    end)
  )
end

--- Raises an error if what the kernel was defined from has changed.
---@param definition kiln.JitDefinition
local function check_unchanged(definition)
  captures.check(definition.captures)
  local file = definition.request.file
  if file and files.read_text(file) ~= definition.text then
    errors.raise(
      "usage",
      "%s has changed since %s was defined: define the kernel again",
      file,
      definition.name
    )
  end
end

--- The checked request that builds a variant.
---@param definition kiln.JitDefinition
---@param variant kiln.JitVariant
---@return kiln.Request
---@return table given
function M.request(definition, variant)
  check_unchanged(definition)
  local given = definition.backend.jit.request(variant)
  return options.check(definition.backend, given, definition.cwd), given
end

---@param definition kiln.JitDefinition
---@param variant kiln.JitVariant
function M.build(definition, variant)
  local artifact, failure = engine.start(definition.backend, M.request(definition, variant)):try()
  if not artifact then
    if errors.is_error(failure) then
      failure = plain.copy(failure --[[@as kiln.Error]])
      failure.message = relocate(definition, failure.message)
    end
    error(failure, 0)
  end
  variant.artifact, variant.launch = artifact, { grid = { 1, 1, 1 }, block = 1 }
  local loaded = definition.backend.jit.load(artifact, variant)
  variant.run = dispatch.runner(variant.parameters, loaded, definition.target.tensors)
end

return M
