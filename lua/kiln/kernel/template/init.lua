-- kiln.template: kernel source with parameters, which becomes a kiln.jit kernel for some layouts.
local backends = require "kiln.engine.backends"
local calls = require "kiln.kernel.template.calls"
local captures = require "kiln.kernel.jit.captures"
local definitions = require "kiln.kernel.jit.definitions"
local errors = require "kiln.base.errors"
local helpers = require "kiln.kernel.template.helpers"
local kernels = require "kiln.kernel.jit"
local plain = require "kiln.base.plain"
local signatures = require "kiln.kernel.template.signatures"
local texts = require "kiln.kernel.template.render"

local M = {}

local NOT_FOR_JIT = { "file", "grid", "arguments", "epilogue" }

--- Its other fields are defaults for `instantiate`.
---@class kiln.TemplateSpec
---@field name string
---@field source? string
---@field file? string
---@field grid fun(values: table<string, any>): any
---@field [string] any

--- Its other fields are kiln.jit's.
---@class kiln.InstanceSpec
---@field backend string
---@field arguments table<string, kiln.Tensor|table>
---@field parameters? table<string, any>
---@field epilogue? string
---@field [string] any

---@class kiln.Template
---@field name string
---@field text kiln.TemplateText
---@field defaults table
local Template = {}
Template.__index = Template

--- Calling it with a table of arguments by name launches it.
---@class kiln.Instance
---@field kernel kiln.JitKernel
---@field source string
---@field signature kiln.TemplateSignature
---@field grid function
---@overload fun(named: table<string, any>): kiln.JitVariant
local Instance = {}
Instance.__index = Instance

--- What `instance.kernel` is indexed with, and then called with, to launch on these arguments.
---@param named table<string, any>
---@return table grid
---@return table keywords
function Instance:bind(named)
  if getmetatable(self) ~= Instance or type(named) ~= "table" or named[1] then
    errors.raise("usage", "an instance takes its arguments by name, as in instance:bind { x = x }")
  end
  local keywords, values = calls.bind(self.signature, named)
  local grid = { self.grid(values) }
  if type(grid[1]) == "table" then grid = plain.copy(grid[1]) end
  grid.stream, grid.device = named.stream, named.device
  return grid, keywords
end

---@param named table<string, any>
---@return kiln.JitVariant
function Instance:__call(named)
  local grid, keywords = self:bind(named)
  return self.kernel[grid](keywords)
end

---@param defaults table
---@param given table
---@return table
local function merged(defaults, given)
  local all = plain.copy(defaults)
  for key, value in pairs(given) do
    all[key] = value
  end
  return all
end

---@param template kiln.Template
---@param given any
---@return table
local function read_spec(template, given)
  local spec = type(given) == "table" and merged(template.defaults, given) or {}
  if getmetatable(template) ~= Template or not spec.backend or type(spec.arguments) ~= "table" then
    errors.raise("usage", 'expected template:instantiate { backend = "cpp", arguments = { ... } }')
  elseif type(spec.parameters or {}) ~= "table" then
    errors.raise("usage", "%s: 'parameters' is a table like { BLOCK = 64 }", template.name)
  elseif given.source or given.file then
    errors.raise("usage", "%s: an instance has no source of its own", template.name)
  end
  spec.parameters = merged(template.defaults.parameters or {}, spec.parameters or {})
  return spec
end

--- What kiln.jit is given, but for its source. A parameter such as `num_warps` is its field too.
---@param spec kiln.InstanceSpec
---@param backend kiln.Backend
---@param dialect kiln.TemplateDialect
---@return table
local function kernel_fields(spec, backend, dialect)
  local fields = plain.copy(spec)
  for _, field in ipairs(NOT_FOR_JIT) do
    fields[field] = nil
  end
  for _, keyword in ipairs(backend.jit.keywords or {}) do
    fields[keyword] = spec.parameters[keyword] or spec[keyword]
  end
  if dialect.helpers then fields.helpers = { dialect.helpers, unpack(spec.helpers or {}) } end
  return fields
end

---@param spec kiln.InstanceSpec
---@return kiln.Instance
function Template:instantiate(spec)
  spec = read_spec(self, spec)
  local backend = backends.get(spec.backend)
  if not (backend.dialect and backend.jit) then
    errors.raise("usage", "the backend %s has no dialect for kiln.template", backend.name)
  end
  local dialect, signature = backend.dialect(spec), signatures.new(spec)
  local lookup, check_complete = helpers.new(dialect, signature, spec)
  local body, origins = texts.render(self.text, lookup, dialect)
  check_complete()

  local fields, parameters = kernel_fields(spec, backend, dialect), signature:jit_parameters()
  local source, first = dialect.kernel(spec.name, parameters, body)
  fields.parameters, fields.source = parameters, source
  function fields.place_of(line)
    return texts.place_of(self.text, origins[math.max(1, math.min(line - first + 1, #origins))])
  end
  local kernel = kernels.define(fields)
  local instance = { kernel = kernel, source = source, signature = signature, grid = spec.grid }
  return setmetatable(instance, Instance --[[@as table]])
end

---@param value any
---@return boolean
function M.is_template(value)
  return getmetatable(value) == Template
end

---@param spec kiln.TemplateSpec
---@return kiln.Template
function M.define(spec)
  if type(spec) ~= "table" or not captures.is_name(spec.name) then
    errors.raise("usage", 'kiln.template takes a table like { name = "add", source = ... }')
  elseif type(spec.source or spec.file) ~= "string" or spec.source and spec.file then
    errors.raise("usage", "%s needs one of 'source' and 'file'", spec.name)
  elseif type(spec.grid) ~= "function" then
    errors.raise("usage", "%s needs a 'grid': a function of its parameters and sizes", spec.name)
  end
  local text = texts.read(spec, definitions.calling_script())
  return setmetatable({ name = spec.name, text = text, defaults = plain.deep_copy(spec) }, Template)
end

return M
