-- Builds and loads one variant of a kernel.
local captures = require "kiln.kernel.jit.captures"
local config = require "kiln.base.config"
local dispatch = require "kiln.kernel.jit.dispatch"
local engine = require "kiln.engine"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local lines = require "kiln.base.lines"
local options = require "kiln.engine.options"
local plain = require "kiln.base.plain"
local specializations = require "kiln.kernel.jit.specializations"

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
      if definition.place_of and texts[label] and label:find "^kernel" then
        return definition.place_of(tonumber(line) --[[@as integer]])
      end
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

--- An error with the places in it named as the user knows them.
---@param definition kiln.JitDefinition
---@param failure any
local function raise_located(definition, failure)
  if errors.is_error(failure) then
    failure = plain.copy(failure --[[@as kiln.Error]])
    failure.message = relocate(definition, failure.message)
  end
  error(failure, 0)
end

--- Builds a variant, without loading it.
---@param definition kiln.JitDefinition
---@param variant kiln.JitVariant
---@return kiln.Artifact
function M.compile(definition, variant)
  check_unchanged(definition)
  local backend = definition.backend
  local given = backend.jit.request(variant)
  local artifact, failure =
    engine.start(backend, options.check(backend, given, definition.cwd), given):try()
  return artifact or raise_located(definition, failure)
end

--- A header or an imported module that has been edited would make a new variant unlike the others.
--- While the first comes from the same entry, none has.
---@param definition kiln.JitDefinition
---@param earlier kiln.JitVariant[]
local function check_alike(definition, earlier)
  if not (earlier[1] and config.values.cache) then return end
  for i, variant in ipairs(earlier) do
    local before, now = assert(variant.artifact), M.compile(definition, variant)
    if i == 1 and now:path() == before:path() then return end
    if now.digest ~= before.digest then
      local format =
        "what %s is built from has changed since it was first called (%s): define it again"
      errors.raise("usage", format, definition.name, now:explain()[1] or "it builds differently")
    end
  end
  earlier[1].artifact = M.compile(definition, earlier[1])
end

--- An interpreter finds a kernel's mistakes only as it runs.
---@param definition kiln.JitDefinition
---@param run function
---@return function
local function with_places(definition, run)
  return function(...)
    local ok, failure = pcall(run, ...)
    if not ok then raise_located(definition, failure) end
  end
end

---@param definition kiln.JitDefinition
---@param variant kiln.JitVariant
---@param earlier kiln.JitVariant[] the others that have been built, which it joins
function M.build(definition, variant, earlier)
  local artifact = M.compile(definition, variant)
  check_alike(definition, { unpack(earlier) })
  variant.artifact, variant.launch = artifact, { grid = { 1, 1, 1 }, block = 1 }
  local loaded = definition.backend.jit.load(artifact, variant)
  variant.run = dispatch.runner(variant.parameters, loaded, definition.target.tensors)
  if definition.target.tensors then variant.run = with_places(definition, variant.run) end
  table.insert(earlier, variant)
end

return M
