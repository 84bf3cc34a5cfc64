-- Makes a whole backend from a script that drives a Python package, as cutedsl, nvgemm and pallas
-- are made. Each of those takes a module, the name of an entry point in it, and a description of
-- that function's arguments. docs/backends/python-compilers.md is the user's guide.
--
-- A plan stages the module as kernel.py, and the rest as request.json, which kiln_requests.py
-- reads. JSON's keys are all strings and Lua's are not, so that file has this form:
--
--   value = NUMBER | STRING | BOOLEAN
--         | [ value, ... ]                            a tuple
--         | { "items": [ [ value, value ], ... ] }    a dict, in the order of its keys
local kiln = require "kiln"
local python = require "kiln.plugins.lib.python"

local M = {}

local DEPTH_MAX = 16
local TENSOR_FIELDS = { type = true, shape = true, layout = true, align = true }
local PRINT_VERSION = "import importlib.metadata as m, sys; print(m.version(sys.argv[1]), end='')"

--- What tells one Python-based backend from another.
---@class kiln.PythonBackend
---@field name string
---@field script string the absolute path of its worker's script
---@field packages string what pip must install, of which the first is the compiler
---@field options table<string, kiln.Option> its options, beside those that all such backends have
---@field target fun(request: kiln.Request): kiln.PythonTarget
---@field load? fun(artifact: kiln.Artifact, request: kiln.Request): any
---@field examples table

--- What a request is to be compiled into.
---@class kiln.PythonTarget
---@field outputs string[] the files that the script writes
---@field settings table what the script gets as `request.settings`
---@field env? table<string, string> variables for the worker

--- Returns plain data in the form that request.json has, or raises an error for any other value.
---@param value any
---@param depth integer how many tables are around the value
---@return any
local function encode(value, depth)
  local kind = type(value)
  local digits = python.json_number(value)
  if kind == "boolean" or kind == "string" or digits and digits ~= "NaN" then return value end
  if kind ~= "table" or kiln.util.is_object(value) or depth > DEPTH_MAX then
    kiln.fail("usage", "%s cannot be given to Python: only plain data can", tostring(value))
  end
  local items = {}
  if python.is_list(value) then
    for i, item in ipairs(value) do
      items[i] = encode(item, depth + 1)
    end
    return items
  end
  for i, key in ipairs(kiln.util.sorted_keys(value)) do
    items[i] = { key, encode(value[key], depth + 1) }
  end
  return { items = items }
end

---@param value any
---@return boolean
local function is_count(value)
  return kiln.util.ranges.is_integer(value, 1, 2 ^ 53 - 1)
end

--- Looks for a mistake in the values of a tensor's description.
---@param given table
---@return string? mistake the rest of a sentence about the argument
local function find_tensor_mistake(given)
  if not (given.type and python.is_list(given.shape)) then
    return "needs a type, and a list for its shape"
  end
  for _, size in ipairs(given.shape) do
    if not (is_count(size) or type(size) == "string" and size:find "^[%a_][%w_]*$") then
      return ("has %s in its shape: a size is a whole number above 0, or a name"):format(size)
    end
  end
  if given.layout ~= nil and given.layout ~= "row" and given.layout ~= "column" then
    return 'must have the layout "row" or "column"'
  elseif given.align ~= nil and not (is_count(given.align) and math.frexp(given.align) == 0.5) then
    return "must have a power of two for its align"
  end
  return nil
end

--- Checks one argument's description, and returns it with kiln's own name for its type.
---@param given any "stream", a scalar's type, or a table that describes a tensor
---@param subject string what a message calls the argument
---@return table
local function read_argument(given, subject)
  if given == "stream" then return { type = given } end
  if type(given) == "string" then return { type = kiln.dtype(given).name } end
  if type(given) ~= "table" then
    kiln.fail("usage", '%s must be like "fp32" or { type = "fp32", shape = { 8, 128 } }', subject)
  end
  kiln.util.check_fields(subject, given, TENSOR_FIELDS)
  local mistake = find_tensor_mistake(given)
  if mistake then kiln.fail("usage", "%s %s", subject, mistake) end
  return {
    type = kiln.dtype(given.type).name,
    shape = given.shape,
    layout = given.layout,
    align = given.align,
  }
end

---@param backend string the backend's name
---@param request kiln.Request
---@return table[]? arguments nil if the module is only to be checked
local function read_arguments(backend, request)
  if not request.arguments then return nil end
  if not python.is_list(request.arguments) then
    kiln.fail("usage", "%s: 'arguments' must be a list, in the entry point's order", backend)
  end
  local arguments = {}
  for i, given in ipairs(request.arguments) do
    arguments[i] = read_argument(given, ("%s: argument %d"):format(backend, i))
  end
  return arguments
end

---@param backend string the backend's name
---@param request kiln.Request
---@return table<string, any>? constants nil if there are none, as an empty table would be a tuple
local function read_constants(backend, request)
  for name in pairs(request.constants or {}) do
    if type(name) ~= "string" then
      kiln.fail("usage", "%s: 'constants' go by name, as in { BLOCK = 128 }", backend)
    end
  end
  return next(request.constants or {}) and request.constants
end

---@param backend kiln.PythonBackend
---@param request kiln.Request
---@return kiln.Plan
local function plan(backend, request)
  local text, origin = python.source(request, backend.name)
  local arguments = read_arguments(backend.name, request)
  local target = arguments and backend.target(request) or { outputs = {} }
  local fields = {
    entry = request.entry,
    arguments = arguments,
    constants = read_constants(backend.name, request),
    settings = target.settings,
  }
  local env = python.variables()
  for name, value in pairs(target.env or {}) do
    env[name] = value
  end
  return {
    worker = python.worker(backend.script, backend.packages),
    files = { ["kernel.py"] = text, ["request.json"] = python.json(encode(fields, 0)) },
    steps = { { "build", origin, warm = true } },
    outputs = { target.outputs, "kernel.py", "metadata.json" },
    env = env,
  }
end

--- Returns the backend's line for `kiln doctor`, or raises an error that says what to install.
---@param backend kiln.PythonBackend
---@return string
local function probe(backend)
  local program = kiln.config.python
  local package = backend.packages:match "%S+"
  local ran = kiln.run { program, "-c", PRINT_VERSION, package }
  if ran.status ~= 0 then
    local remedy = "run `%s -m pip install %s`, or set KILN_PYTHON to a Python that has it"
    kiln.fail("toolchain", "%s lacks %s: " .. remedy, program, package, program, backend.packages)
  end
  return ("%s %s in %s"):format(package, ran.stdout, program)
end

--- Returns the table that a Python-based backend's init.lua returns.
---@param backend kiln.PythonBackend
---@return kiln.Backend
function M.new(backend)
  local options = kiln.options("c", "source", "file")
  options.entry = { type = "string", required = true, doc = "the module's function to compile" }
  options.arguments = { type = "table", doc = "their types; without, the module is only checked" }
  options.constants = { type = "table", doc = "keyword arguments, fixed when it is compiled" }
  for name, option in pairs(backend.options) do
    options[name] = option
  end
  return {
    name = backend.name,
    options = options,
    env = python.env,
    bundle = {
      target = function(request)
        return request.arguments and (backend.target(request).settings or {}).arch
      end,
    },
    load = backend.load,
    examples = backend.examples,
    plan = function(request)
      return plan(backend, request)
    end,
    metadata = function(artifact)
      return (kiln.util.json.decode(artifact:read "metadata.json"))
    end,
    probe = function()
      return probe(backend)
    end,
  }
end

return M
