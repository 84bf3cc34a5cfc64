-- Implements kiln.template: kernel source with parameters, loops and conditions. An *instance* is
-- that source rendered for one backend, one layout of the arguments and one set of parameters, and
-- defined as a kiln.jit kernel. docs/guides/templates.md is the user's guide.
--
--   compiler.lua, render.lua       run the template's Lua
--   helpers.lua                    has the names that the template sees, such as `load` and `tile`
--   accesses.lua                   writes loads and stores
--   expressions.lua, epilogues.lua parse an epilogue, and write it before a store
--   layouts.lua, signatures.lua    describe the arguments that an instance takes
--   calls.lua                      checks a call against those
local backends = require "kiln.engine.backends"
local calls = require "kiln.kernel.template.calls"
local captures = require "kiln.kernel.jit.captures"
local definitions = require "kiln.kernel.jit.definitions"
local errors = require "kiln.base.errors"
local helpers = require "kiln.kernel.template.helpers"
local kernels = require "kiln.kernel.jit"
local plain = require "kiln.base.plain"
local render = require "kiln.kernel.template.render"
local signatures = require "kiln.kernel.template.signatures"

local M = {}

-- These fields of an instance's spec are for the template, and kiln.jit does not get them.
local NOT_FOR_JIT = { "file", "grid", "arguments", "epilogue" }

--- What kiln.template is given. Any other field is a default for `instantiate`.
---@class kiln.TemplateSpec
---@field name string an identifier
---@field source? string the template
---@field file? string the file that holds it, in place of `source`
---@field grid fun(values: table<string, any>): any a function of parameters, sizes and scalars
---@field [string] any

--- What `instantiate` is given. Any other field is kiln.jit's.
---@class kiln.InstanceSpec
---@field backend string
---@field arguments table<string, kiln.Tensor|table> a layout for each argument, by name
---@field parameters? table<string, any> values for the template
---@field epilogue? string an expression to apply to what is stored, such as "relu(value + bias)"
---@field [string] any

---@class kiln.Template
---@field name string
---@field text kiln.TemplateText
---@field defaults table a copy of the template's spec
local Template = {}
Template.__index = Template

--- A rendered template. Calling it with a table of arguments by name launches it.
---@class kiln.Instance
---@field kernel kiln.JitKernel
---@field source string the rendered text
---@field signature kiln.TemplateSignature
---@field grid function
---@overload fun(named: table<string, any>): kiln.JitVariant
local Instance = {}
Instance.__index = Instance

--- Checks a call's arguments, so that `instance.kernel[grid](keywords)` can launch it repeatedly.
---@param named table<string, any> the arguments by name, and any sizes, `stream` and `device`
---@return table grid
---@return table keywords
function Instance:bind(named)
  if getmetatable(self) ~= Instance or type(named) ~= "table" or named[1] then
    errors.raise("usage", "an instance takes its arguments by name, as in instance:bind { x = x }")
  end
  local keywords, values = calls.bind(self.signature, named)
  local grid = { self.grid(values) }
  if type(grid[1]) == "table" then grid = plain.copy(grid[1]) end
  grid.stream = named.stream
  grid.device = named.device
  return grid, keywords
end

---@param named table<string, any> as for `bind`
---@return kiln.JitVariant
function Instance:__call(named)
  local grid, keywords = self:bind(named)
  return self.kernel[grid](keywords)
end

--- Returns a new table with the fields of both, where `given` wins.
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

--- Checks what `instantiate` was given, and adds the template's defaults.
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

--- Returns the spec for kiln.jit, without its source and parameters. A template's parameter that is
--- named like one of the backend's keywords, such as `num_warps`, also sets that field.
---@param spec kiln.InstanceSpec
---@param backend kiln.Backend
---@param dialect kiln.TemplateDialect
---@return table
local function new_jit_spec(spec, backend, dialect)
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

--- Renders the template, and defines its kernel. Nothing is built until the instance is called.
---@param spec kiln.InstanceSpec the backend, the layouts, and any parameters and epilogue
---@return kiln.Instance
function Template:instantiate(spec)
  spec = read_spec(self, spec)
  local backend = backends.get(spec.backend)
  if not (backend.dialect and backend.jit) then
    errors.raise("usage", "the backend %s has no dialect for kiln.template", backend.name)
  end
  local dialect = backend.dialect(spec)
  local signature = signatures.new(spec)
  local lookup, check_complete = helpers.new(dialect, signature, spec)
  local body, origins = render.render(self.text, lookup, dialect)
  check_complete()

  local jit_spec = new_jit_spec(spec, backend, dialect)
  jit_spec.parameters = signature:jit_parameters(definitions.target_of(backend, jit_spec))
  local source, body_line = dialect.kernel(spec.name, jit_spec.parameters, body)
  jit_spec.source = source
  local text = self.text -- A kernel may be pickled, which its template's grid need not allow.
  function jit_spec.place_of(line)
    -- An error in the code around the body is blamed on the body's nearest line.
    local line_of_body = math.max(1, math.min(line - body_line + 1, #origins))
    return render.place_of(text, origins[line_of_body])
  end
  local kernel = kernels.define(jit_spec)
  local instance = { kernel = kernel, source = source, signature = signature, grid = spec.grid }
  return setmetatable(instance, Instance --[[@as table]])
end

--- Says whether a value came from kiln.template.
---@param value any
---@return boolean
function M.is_template(value)
  return getmetatable(value) == Template
end

--- Defines a template. A syntax error in its Lua is reported now.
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
  local text = render.read(spec, definitions.calling_script())
  return setmetatable({ name = spec.name, text = text, defaults = plain.deep_copy(spec) }, Template)
end

return M
