-- Checks the table that kiln.jit is given, and turns it into a definition: the kernel's text, its
-- parameters, and the options that each of its variants' requests will have.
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
local CALLERS_MAX = 20 -- This is how far up the stack `calling_script` looks.

-- These fields are kiln.jit's own, and do not go into a request.
local OWN_FIELDS =
  { backend = true, parameters = true, helpers = true, constants = true, place_of = true }
local PARAMETER_FIELDS =
  { type = true, default = true, constant = true, specialize = true, align = true }

--- The default of a keyword such as `num_warps`. It leaves the kernel's request as it is.
M.UNSET = "\0unset"

--- What kiln.jit is given. Any other field is an option of the backend's requests.
---@class kiln.JitSpec
---@field backend string
---@field name string an identifier
---@field parameters (string|table)[] names, or tables that begin with a name
---@field helpers? (string|kiln.JitHelper)[] texts that come before the kernel
---@field constants? table<string, any> values that the kernel and its helpers see
---@field place_of? fun(line: integer): string gives the "file:line" of a line of generated source
---@field [string] any

--- A backend's `jit` field. docs/reference/backends.md describes it.
---@class kiln.JitBackend
---@field request fun(variant: kiln.JitVariant): table
---@field load fun(artifact: kiln.Artifact, variant: kiln.JitVariant): { launch: function }
---@field fallback? fun(variant: kiln.JitVariant): table?, string? gives a request to try if the
---first fails, and the name of its backend
---@field target? fun(request: table): kiln.JitTarget by default the kernel runs on the host
---@field fields? string[] what a kernel may have beside the backend's options
---@field keywords? string[] the options and fields that a call may set

--- Where a backend's kernels run, and how they take their arguments.
---@class kiln.JitTarget
---@field device? string the kind of device, unless it is the host
---@field opaque? boolean whether pointers are handles, which say nothing of alignment
---@field tensors? boolean whether a launch wants memory as it was given, and not as an address
---@field divides_truly? boolean whether 1 / 2 is a half, so that a fraction needs no declared type
---@field has_tuples? boolean whether a constant may be a list or a null pointer

---@class kiln.JitParameter
---@field kernel string the kernel's name, for messages
---@field name string
---@field family? kiln.JitFamily the declared type
---@field default any
---@field constant boolean whether its value is compiled in
---@field takes_tuples? boolean whether that value may be a list or a null pointer
---@field is_option? boolean whether it is a backend's keyword, which sets an option of the request
---@field specialize boolean whether 1, null and each boolean get variants
---@field align boolean whether integers that are multiples of 16 get a variant
---@field align_memory boolean whether addresses that are multiples of 16 get a variant
---@field last_dlpack? table what classes.lua found out about the last DLPack tensor

---@class kiln.JitDefinition
---@field name string
---@field backend kiln.Backend
---@field target kiln.JitTarget
---@field request table the fields that are for the backend
---@field text string the kernel's source
---@field cwd string? the folder that relative paths start from
---@field script string? the file that the kernel was defined in
---@field place_of? fun(line: integer): string gives the "file:line" of a line of generated source
---@field parameters kiln.JitParameter[] the kernel's own, and then the backend's keywords
---@field count integer how many of those are the kernel's own
---@field positions table<string, integer> each parameter's index, by name
---@field captures kiln.Captures

---@param definition kiln.JitDefinition
---@param given any a name, or a table that begins with one
---@return kiln.JitParameter
local function add_parameter(definition, given)
  local kernel = definition.name
  local fields = type(given) == "table" and plain.copy(given) or { given }
  local name = fields[1]
  fields[1] = nil
  if not captures.is_name(name) or definition.positions[name] then
    errors.raise("usage", "%s: each parameter needs a name of its own, not '%s'", kernel, name)
  elseif definition.captures.constants[name] ~= nil then
    errors.raise("usage", "%s: '%s' is both a parameter and one of the constants", kernel, name)
  end
  errors.check_fields(("%s: the parameter '%s'"):format(kernel, name), fields, PARAMETER_FIELDS)
  local specialize = fields.specialize ~= false
  local align = specialize and fields.align ~= false
  local parameter = {
    kernel = kernel,
    name = name,
    family = fields.type and classes.family(fields.type),
    default = fields.default,
    constant = fields.constant or false,
    takes_tuples = fields.constant and not fields.type and definition.target.has_tuples,
    specialize = specialize,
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

--- Adds the kernel's parameters, and then each of the backend's keywords whose name is still free.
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
      local keyword = add_parameter(definition, { name, constant = true, default = M.UNSET })
      keyword.is_option = true
      keyword.takes_tuples = nil
    end
  end
end

--- Returns the set of fields that a backend's kernels may have.
---@param backend kiln.Backend
---@return table<string, true>
local function known_fields(backend)
  local known = plain.copy(OWN_FIELDS)
  for _, by_name in ipairs { backend.options, options.COMMON } do
    for name in pairs(by_name) do
      known[name] = true
    end
  end
  for _, name in ipairs(backend.jit.fields or {}) do
    known[name] = true
  end
  return known
end

--- Asks a backend where a kernel with some fields runs.
---@param backend kiln.Backend
---@param fields table
---@return kiln.JitTarget
function M.target_of(backend, fields)
  return backend.jit.target and backend.jit.target(fields) or {}
end

--- Returns a copy of the spec's fields that are for the backend.
---@param spec kiln.JitSpec
---@param backend kiln.Backend
---@return table
local function request_of(spec, backend)
  errors.check_fields(("a %s kernel"):format(backend.name), spec, known_fields(backend))
  local request = {}
  for field, value in pairs(spec) do
    if not OWN_FIELDS[field] then request[field] = plain.deep_copy(value) end
  end
  if type(request.source or request.file) ~= "string" or request.source and request.file then
    errors.raise("usage", "%s needs one of 'source' and 'file'", spec.name)
  end
  request.file = request.file and files.absolute(request.file)
  return request
end

--- Returns a parameter's position, or raises an error that suggests another name.
---@param definition kiln.JitDefinition
---@param name any
---@return integer
function M.position_of(definition, name)
  return definition.positions[name]
    or errors.unknown(definition.name .. " has no parameter", name, definition.positions)
end

--- Returns the file of the nearest caller that is not kiln's own. Messages name lines of that file
--- for the source texts that it holds.
---@return string?
function M.calling_script()
  for level = 3, CALLERS_MAX do
    local frame = debug.getinfo(level, "S")
    local path = frame and frame.source:match "^@(.*)"
    if path and not path:find "^kiln/" and not path:find "/kiln%.lua$" then
      return files.absolute(path)
    end
  end
  return nil
end

--- Checks what kiln.jit was given, and returns the definition.
---@param spec kiln.JitSpec
---@return kiln.JitDefinition
function M.read(spec)
  if type(spec) ~= "table" or not (spec.backend and spec.name) then
    local example = '{ backend = "cpp", name = "add", source = ... }'
    errors.raise("usage", "kiln.jit takes a table like %s", example)
  elseif not captures.is_name(spec.name) then
    errors.raise("usage", "a kernel's name must be an identifier, not '%s'", spec.name)
  end
  local backend = backends.get(spec.backend)
  if not backend.jit then
    errors.raise("usage", "the backend %s has no support for kiln.jit", backend.name)
  end
  local request = request_of(spec, backend)
  local definition = {
    name = spec.name,
    backend = backend,
    target = M.target_of(backend, request),
    request = request,
    text = request.file and files.read_text(request.file)
      or files.as_text(request.source, "the source"),
    cwd = core.cwd(),
    script = M.calling_script(),
    place_of = spec.place_of,
    parameters = {},
    positions = {},
    captures = captures.record(spec),
  }
  add_parameters(definition --[[@as kiln.JitDefinition]], spec.parameters or {})
  return definition
end

return M
