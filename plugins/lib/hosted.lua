-- What the backends of docs/backends/python-compilers.md share: each hands a module, an entry point and a description
-- of its arguments to a Python package. python/kiln_hosted.py is the other side.
local json = require "dkjson"
local kiln = require "kiln"
local python = require "kiln.plugins.lib.python"

local M = {}

local NAME = "^[%a_][%w_]*$"
local DEEPEST = 16
local TENSOR_FIELDS = { type = true, shape = true, layout = true, align = true }
local PRINT_VERSION = "import importlib.metadata as m, sys; print(m.version(sys.argv[1]), end='')"

---@class kiln.Hosted
---@field name string
---@field packages string what pip installs; the first is the compiler
---@field options table<string, kiln.Option> beside those that all have
---@field target fun(request: kiln.Request): kiln.HostedTarget
---@field load? fun(artifact: kiln.Artifact, request: kiln.Request): any
---@field examples table

--- What to compile for.
---@class kiln.HostedTarget
---@field outputs string[]
---@field settings table for the backend's script
---@field env? table<string, string>

---@param value any
---@return boolean
local function is_count(value)
  return type(value) == "number" and value >= 1 and value < 2 ^ 53 and value % 1 == 0
end

--- Plain data as Python spells it. JSON would round numbers, and shuffle keys between processes.
---@param value any
---@param depth integer
---@return string
local function literal(value, depth)
  local kind, items = type(value), {}
  if kind == "boolean" then return value and "True" or "False" end
  if kind == "string" then return json.quotestring(value) end
  local digits = python.number(value)
  if digits and digits ~= "nan" then return (digits:gsub("inf", "1e999")) end
  if kind ~= "table" or getmetatable(value) or depth > DEEPEST then
    kiln.fail("usage", "%s cannot be given to Python: only plain data can", tostring(value))
  end
  local is_tuple = python.is_list(value)
  for key, item in (is_tuple and ipairs or pairs)(value) do
    local label = is_tuple and "" or literal(key, depth + 1) .. ": "
    items[#items + 1] = label .. literal(item, depth + 1) .. ","
  end
  if not is_tuple then table.sort(items) end
  return (is_tuple and "(%s)" or "{%s}"):format(table.concat(items, " "))
end

---@param given table
---@return string? mistake
local function check_tensor(given)
  for field in pairs(given) do
    if not TENSOR_FIELDS[field] then
      return ("has no field '%s', only type, shape, layout and align"):format(field)
    end
  end
  if not (given.type and python.is_list(given.shape)) then
    return "needs a type, and a list for its shape"
  end
  for _, size in ipairs(given.shape) do
    if not (is_count(size) or type(size) == "string" and size:find(NAME)) then
      return ("has %s in its shape: a size is a whole number above 0, or a name"):format(size)
    end
  end
  if given.layout ~= nil and given.layout ~= "row" and given.layout ~= "column" then
    return 'must have the layout "row" or "column"'
  elseif given.align ~= nil and not (is_count(given.align) and math.frexp(given.align) == 0.5) then
    return "must have a power of two for its align"
  end
end

--- An argument's description, with its type's usual name.
---@param given any
---@param subject string
---@return table
local function describe(given, subject)
  if given == "stream" then return { type = given } end
  if type(given) == "string" then return { type = kiln.dtype(given).name } end
  local mistake = 'must be like "fp32" or { type = "fp32", shape = { 8, 128 } }' ---@type string?
  if type(given) == "table" then mistake = check_tensor(given) end
  if mistake then kiln.fail("usage", "%s %s", subject, mistake) end
  return {
    type = kiln.dtype(given.type).name,
    shape = given.shape,
    layout = given.layout,
    align = given.align,
  }
end

---@param backend string
---@param request kiln.Request
---@return table[]?
local function arguments_of(backend, request)
  if not request.arguments then return nil end
  if not python.is_list(request.arguments) then
    kiln.fail("usage", "%s: 'arguments' must be a list, in the entry point's order", backend)
  end
  local arguments = {}
  for i, given in ipairs(request.arguments) do
    arguments[i] = describe(given, ("%s: argument %d"):format(backend, i))
  end
  return arguments
end

---@param backend string
---@param request kiln.Request
---@return table<string, any>?
local function constants_of(backend, request)
  for name in pairs(request.constants or {}) do
    if type(name) ~= "string" then
      kiln.fail("usage", "%s: 'constants' go by name, as in { BLOCK = 128 }", backend)
    end
  end
  return next(request.constants or {}) and request.constants
end

---@param name string a backend's
---@param packages string
---@return table
function M.worker(name, packages)
  return python.worker(("%skiln_%s.py"):format(python.folder, name), packages)
end

---@param backend kiln.Hosted
---@param request kiln.Request
---@return kiln.Plan
local function plan(backend, request)
  local text, origin = python.source(request, backend.name)
  local arguments, env = arguments_of(backend.name, request), python.variables()
  local target = arguments and backend.target(request) or { outputs = {} }
  local order = {
    entry = request.entry,
    arguments = arguments,
    constants = constants_of(backend.name, request),
    settings = target.settings,
  }
  for name, value in pairs(target.env or {}) do
    env[name] = value
  end
  return {
    worker = M.worker(backend.name, backend.packages),
    files = { ["kernel.py"] = text, order = literal(order, 0) },
    steps = { { "build", origin, warm = true } },
    outputs = { target.outputs, "kernel.py", "metadata.json" },
    env = env,
  }
end

---@param backend kiln.Hosted
---@return string
local function probe(backend)
  local program, package = kiln.config.python, backend.packages:match "%S+"
  local ran = kiln.run { program, "-c", PRINT_VERSION, package }
  if ran.status ~= 0 then
    local remedy = "run `%s -m pip install %s`, or set KILN_PYTHON to a Python that has it"
    kiln.fail("toolchain", "%s lacks %s: " .. remedy, program, package, program, backend.packages)
  end
  return ("%s %s in %s"):format(package, ran.stdout, program)
end

--- A whole backend, whose work python/kiln_NAME.py does.
---@param backend kiln.Hosted
---@return kiln.Backend
function M.backend(backend)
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
      return (json.decode(artifact:read "metadata.json", 1, nil, nil))
    end,
    probe = function()
      return probe(backend)
    end,
  }
end

return M
