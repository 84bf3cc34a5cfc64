-- Checks what kiln.jit is given.
local backends = require "kiln.engine.backends"
local captures = require "kiln.kernel.jit.captures"
local classes = require "kiln.kernel.jit.classes"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local options = require "kiln.engine.options"
local plain = require "kiln.base.plain"

local M = {}

local PARAMETERS_MAX = 64 -- A dispatcher needs a few of Lua's 250 registers for each.
local OWN_FIELDS =
  { backend = true, parameters = true, helpers = true, constants = true, place_of = true }
local PARAMETER_FIELDS =
  { type = true, default = true, constant = true, specialize = true, align = true }

--- The default of an option: that which the kernel's request has.
M.UNSET = "\0unset"

--- Its other fields are options of the backend's requests.
---@class kiln.JitSpec
---@field backend string
---@field name string
---@field parameters (string|table)[]
---@field helpers? (string|kiln.JitHelper)[]
---@field constants? table<string, any>
---@field place_of? fun(line: integer): string
---@field [string] any

--- A backend's `jit` field. docs/guides/jit.md describes it.
---@class kiln.JitBackend
---@field request fun(variant: kiln.JitVariant): table
---@field load fun(artifact: kiln.Artifact, variant: kiln.JitVariant): { launch: function }
---@field target? fun(request: table): kiln.JitTarget by default, the host
---@field fields? string[] that a kernel may have, beside the backend's options
---@field keywords? string[] those of either that a call may set

---@class kiln.JitTarget
---@field device? string the kind that it runs on
---@field opaque? boolean whether its pointers are handles, which say nothing of alignment
---@field tensors? boolean whether a launch wants its arguments as they were given, not as addresses
---@field divides_truly? boolean whether 1 / 2 is a half, so that a number needs no declared type

---@class kiln.JitParameter
---@field kernel string
---@field name string
---@field family? kiln.JitFamily
---@field default any
---@field constant boolean
---@field is_option? boolean
---@field specialize boolean
---@field align boolean
---@field align_memory boolean
---@field last_dlpack? table

---@class kiln.JitDefinition
---@field name string
---@field backend kiln.Backend
---@field target kiln.JitTarget
---@field request table
---@field text string
---@field cwd string?
---@field script string? the file that it was defined in
---@field place_of? fun(line: integer): string where a line of generated source came from
---@field parameters kiln.JitParameter[] and after them, the backend's keywords
---@field count integer of the parameters alone
---@field positions table<string, integer>
---@field captures kiln.Captures

---@param definition kiln.JitDefinition
---@param given any
---@return kiln.JitParameter
local function add_parameter(definition, given)
  given = type(given) == "table" and given or { given }
  local name, kernel = given[1], definition.name
  if not captures.is_name(name) or definition.positions[name] then
    errors.raise("usage", "%s: each parameter needs a name of its own, not '%s'", kernel, name)
  elseif definition.captures.constants[name] ~= nil then
    errors.raise("usage", "%s: '%s' is both a parameter and one of the constants", kernel, name)
  end
  for field in pairs(given) do
    if field ~= 1 and not PARAMETER_FIELDS[field] then
      local lead = ("%s: the parameter '%s' has no field"):format(kernel, name)
      errors.unknown(lead, field, PARAMETER_FIELDS)
    end
  end
  local align = given.specialize ~= false and given.align ~= false
  local parameter = {
    kernel = kernel,
    name = name,
    family = given.type and classes.family(given.type),
    default = given.default,
    constant = given.constant or false,
    specialize = given.specialize ~= false,
    align = align,
    align_memory = align and not definition.target.opaque,
  }
  if parameter.constant and parameter.family and parameter.family.is_pointer then
    errors.raise("usage", "%s: the constant '%s' cannot be a pointer", kernel, name)
  end
  table.insert(definition.parameters, parameter)
  definition.positions[name] = #definition.parameters
  return parameter
end

---@param definition kiln.JitDefinition
---@param list any
local function add_parameters(definition, list)
  if type(list) ~= "table" or #plain.sorted_keys(list) ~= #list then
    local example = '{ "x", { "n", type = "i32" }, { "BLOCK", constant = true } }'
    errors.raise("usage", "%s: 'parameters' is a list like %s", definition.name, example)
  elseif #list > PARAMETERS_MAX then
    errors.raise("limit", "%s has more than %d parameters", definition.name, PARAMETERS_MAX)
  end
  for _, given in ipairs(list) do
    add_parameter(definition, given)
  end
  definition.count = #list
  for _, name in ipairs(definition.backend.jit.keywords or {}) do
    if not definition.positions[name] and definition.captures.constants[name] == nil then
      add_parameter(definition, { name, constant = true, default = M.UNSET }).is_option = true
    end
  end
end

---@param spec kiln.JitSpec
---@param backend kiln.Backend
---@return table
local function request_of(spec, backend)
  local request = {}
  local known = core.flatten {
    plain.sorted_keys(backend.options),
    plain.sorted_keys(options.COMMON),
    plain.sorted_keys(OWN_FIELDS),
    backend.jit.fields or false,
  }
  for field, value in pairs(spec) do
    if not plain.contains(known, field) then
      errors.unknown(("a %s kernel has no field"):format(backend.name), field, known)
    end
    if not OWN_FIELDS[field] then request[field] = plain.deep_copy(value) end
  end
  if type(request.source or request.file) ~= "string" or request.source and request.file then
    errors.raise("usage", "%s needs one of 'source' and 'file'", spec.name)
  end
  request.file = request.file and files.absolute(request.file)
  return request
end

---@param definition kiln.JitDefinition
---@param name any a parameter's
---@return integer
function M.position_of(definition, name)
  return definition.positions[name]
    or errors.unknown(definition.name .. " has no parameter", name, definition.positions)
end

--- The file of the nearest caller that is not kiln's own.
---@return string?
function M.calling_script()
  for level = 3, 20 do
    local path = (debug.getinfo(level, "S") or { source = "" }).source:match "^@(.*)"
    if path and not path:find "^kiln/" and not path:find "/kiln%.lua$" then
      return files.absolute(path)
    end
  end
  return nil
end

---@param spec kiln.JitSpec
---@return kiln.JitDefinition
function M.read(spec)
  if type(spec) ~= "table" or not (spec.backend and captures.is_name(spec.name)) then
    errors.raise(
      "usage",
      'kiln.jit takes a table like { backend = "cpp", name = "add", source = ... }'
    )
  end
  local backend = backends.get(spec.backend)
  if not backend.jit then
    errors.raise("usage", "the backend %s has no support for kiln.jit", backend.name)
  end
  local request = request_of(spec, backend)
  local definition = {
    name = spec.name,
    backend = backend,
    target = backend.jit.target and backend.jit.target(request) or {},
    request = request,
    text = request.file and files.read_text(request.file)
      or files.as_text(request.source, "the source"),
    cwd = core.cwd(),
    script = M.calling_script(),
    place_of = spec.place_of,
    parameters = {},
    positions = {},
    captures = captures.take(spec),
  }
  add_parameters(definition --[[@as kiln.JitDefinition]], spec.parameters or {})
  return definition
end

return M
