-- Builds and loads one variant of a kernel. The backend's `jit.request` turns the variant into an
-- ordinary request, and its `jit.load` turns the artifact into something to launch.
local artifacts = require "kiln.engine.artifacts"
local backends = require "kiln.engine.backends"
local blobs = require "kiln.store.blobs"
local captures = require "kiln.kernel.jit.captures"
local config = require "kiln.base.config"
local dispatch = require "kiln.kernel.jit.dispatch"
local engine = require "kiln.engine"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local grouping = require "kiln.engine.grouping"
local lines = require "kiln.base.lines"
local options = require "kiln.engine.options"
local plain = require "kiln.base.plain"
local specializations = require "kiln.kernel.jit.specializations"

local M = {}

--- A parameter, with what one variant assumes about its argument.
---@class kiln.JitArgument: kiln.JitClass
---@field name string
---@field type? string nil for a constant that was declared with no type
---@field value any the argument's value, if the variant knows it
---@field constant boolean whether the parameter was declared constant
---@field passed boolean whether a launch passes the argument

--- One specialised form of a kernel. docs/reference/backends.md describes it for backends.
---@class kiln.JitVariant
---@field name string
---@field parameters kiln.JitArgument[]
---@field text string the kernel's source
---@field helpers { label: string, source: string }[]
---@field constants table<string, any> the captured constants
---@field request table the kernel's other fields, and any that the call set
---@field device? kiln.Device
---@field may_have_company? boolean whether other variants are likely to be built at the same time
---@field built_from? kiln.DependencyValues for a kernel's first variant, if it may be grouped
---@field artifact? kiln.Artifact set once the variant is built, as are the next three
---@field loaded? table what the backend's `jit.load` returned
---@field run? function launches the variant, given a kiln.Launch and a value for each parameter
---@field launch? kiln.Launch the table that all of its launches use

--- Returns the variant for a specialisation, without building it.
---@param definition kiln.JitDefinition
---@param specialization kiln.Specialization
---@param device? kiln.Device
---@return kiln.JitVariant
function M.describe(definition, specialization, device)
  local request = plain.deep_copy(definition.request)
  local parameters = {}
  for i, assumption in ipairs(specialization) do
    local parameter = definition.parameters[i]
    local value = specializations.value(assumption)
    if not parameter.is_option then
      parameters[i] = {
        name = assumption.name,
        type = assumption.type,
        multiple_of_16 = assumption.multiple_of_16,
        null = assumption.null,
        value = value,
        constant = parameter.constant,
        passed = type(value) == "nil" and not assumption.null,
      }
    elseif value ~= nil then
      request[assumption.name] = value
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

--- Replaces each place such as "kernel.body:3" in a compiler's message with the line of the script
--- that holds that text. A #line directive could do the same, but would put the script in the key.
---@param definition kiln.JitDefinition
---@param message string
---@return string
local function translate_places(definition, message)
  local source = definition.request.source
  local texts = { ["kernel.body"] = source, ["kernel.py"] = source }
  for _, helper in ipairs(definition.captures.helpers) do
    texts[helper.label] = helper.source
  end
  -- With debug information, a text has the name of its copy in the cache.
  message = message:gsub('/[^\n:"]-/objects/%x+%-%x+/([%w_]+%.[%w_]+)', function(name)
    local label = name == definition.name .. ".body" and "kernel.body" or name
    return texts[label] and label
  end)
  local translated = message:gsub("%f[%w_/](%l+%.[%w_]+)[:(](%d+)%)?", function(label, line)
    if not texts[label] then return nil end
    if definition.place_of and label:find "^kernel" then
      return definition.place_of(tonumber(line) --[[@as integer]])
    end
    local first = lines.find(definition.script, texts[label])
    return first and ("%s:%d"):format(definition.script, first + line - 1)
  end)
  return translated
end

--- Raises an error again, with its places named as the user knows them.
---@param definition kiln.JitDefinition
---@param failure any
---@return any never
local function raise_translated(definition, failure)
  if errors.is_error(failure) then
    failure = plain.copy(failure --[[@as kiln.Error]])
    failure.message = translate_places(definition, failure.message)
  end
  error(failure, 0)
end

--- Raises an error if the kernel's file, or anything that it captured, has changed.
---@param definition kiln.JitDefinition
local function check_definition(definition)
  captures.check(definition.captures)
  local file = definition.request.file
  if file and files.read_text(file) ~= definition.text then
    local format = "%s has changed since %s was defined: define the kernel again"
    errors.raise("usage", format, file, definition.name)
  end
end

---@param definition kiln.JitDefinition
---@param variant kiln.JitVariant
---@param backend kiln.Backend
---@param given table a request for that backend
---@return kiln.Artifact?
---@return kiln.Error?
local function try_request(definition, variant, backend, given)
  if variant.may_have_company then given = grouping.by_default(backend, given) end
  local request = options.check(backend, given, definition.cwd)
  return engine.start(backend, request, given):try()
end

--- Compiles a variant, or finds it in the cache, without loading it.
---@param definition kiln.JitDefinition
---@param variant kiln.JitVariant
---@return kiln.Artifact
function M.compile(definition, variant)
  check_definition(definition)
  local backend = definition.backend
  local artifact, failure = try_request(definition, variant, backend, backend.jit.request(variant))
  if not artifact and backend.jit.fallback then
    local given, name = backend.jit.fallback(variant)
    if given then
      artifact, failure =
        try_request(definition, variant, backends.get(name or backend.name), given)
    end
  end
  return artifact or raise_translated(definition, failure)
end

--- Tells whether two builds of a variant differ because each names its source in another cache.
---@param before kiln.Artifact
---@param now kiln.Artifact
---@return boolean
local function is_source_elsewhere(before, now)
  local old, new = artifacts.origin(before), artifacts.origin(now)
  local old_source = old.source --[[@as kiln.StoredOutputs]]
  local new_source = new.source --[[@as kiln.StoredOutputs]]
  return blobs.has_files(old.request) and old_source.store ~= new_source.store
end

--- Tells whether nothing has been edited since a kernel's first variant was built. A grouped
--- variant comes out differently once its entry is lost, so then its dependencies are compared.
---@param first kiln.JitVariant
---@param now kiln.Artifact the result of compiling it again
---@return boolean
local function is_unedited(first, now)
  local before = assert(first.artifact)
  if now:path() == before:path() then return true end
  local has_moved = is_source_elsewhere(before, now)
  if not (has_moved or first.built_from and now.key == before.key) then return false end
  local built_from = first.built_from or grouping.add_dependencies({}, before)
  return grouping.have_same_inputs(built_from, grouping.add_dependencies({}, now))
end

--- Raises an error if an edit to a header or an imported module would make a new variant disagree
--- with the earlier ones. While the first variant still hits the same cache entry, nothing has been
--- edited. Otherwise each is compiled again, and must come out the same.
---@param definition kiln.JitDefinition
---@param earlier kiln.JitVariant[]
local function check_earlier_variants(definition, earlier)
  if not (earlier[1] and config.values.cache) then return end
  for i, variant in ipairs(earlier) do
    local before = assert(variant.artifact)
    local now = M.compile(definition, variant)
    if i == 1 and is_unedited(variant, now) then return end
    if now.digest ~= before.digest then
      local format =
        "what %s is built from has changed since it was first called (%s): define it again"
      errors.raise("usage", format, definition.name, now:explain()[1] or "it builds differently")
    end
  end
  -- The edit made no difference. With the new entry, the next check is a single lookup again.
  local first = earlier[1]
  first.artifact = M.compile(definition, first)
  first.built_from = first.built_from and grouping.add_dependencies({}, first.artifact)
end

--- Wraps a variant's `run` to translate the places in its errors. An interpreter finds a kernel's
--- mistakes only as it runs the kernel.
---@param definition kiln.JitDefinition
---@param run function
---@return function
local function translating_errors(definition, run)
  return function(...)
    local ok, failure = pcall(run, ...)
    if not ok then raise_translated(definition, failure) end
  end
end

--- Compiles and loads a variant, which gets its `artifact`, `launch` and `run`.
---@param definition kiln.JitDefinition
---@param variant kiln.JitVariant
---@param earlier kiln.JitVariant[] the kernel's variants so far, to which this one is added
function M.build(definition, variant, earlier)
  local artifact = M.compile(definition, variant)
  check_earlier_variants(definition, { unpack(earlier) }) -- Other tasks may add to the list.
  variant.artifact = artifact
  if not earlier[1] and grouping.is_offered(definition.backend) then
    variant.built_from = grouping.add_dependencies({}, artifact)
  end
  variant.launch = { grid = { 1, 1, 1 }, block = 1 }
  variant.loaded = definition.backend.jit.load(artifact, variant)
  local wants_tensors = definition.target.tensors
  local run = dispatch.variant_runner(variant.parameters, variant.loaded, wants_tensors)
  variant.run = wants_tensors and translating_errors(definition, run) or run
  table.insert(earlier, variant)
end

return M
