-- The environment that a plan's steps get.
local contexts = require "kiln.base.context"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local plain = require "kiln.base.plain"
local scopes = require "kiln.base.scopes"

local M = {}

local DEPTH_MAX = 8

---@class kiln.Environment
---@field keyed string[] sorted NAME=value
---@field inherited table<string, true> the variables whose values came from this process's
---@field unkeyed string[]
---@field secrets string[]
---@field path string
---@field context kiln.Context that it was composed under

--- How many kilns this one runs inside.
M.depth = tonumber(os.getenv "KILN_DEPTH" or "") or 0

--- Steps run elsewhere, so the folders in a search path are made absolute. An empty one means the
--- current folder, but in the loader's path it is nearly always a stray colon.
---@param name string
---@param value string
---@param cwd string?
---@return string
local function anchored(name, value, cwd)
  if value == "" or not name:find "PATH$" then return value end
  local folders = {}
  for folder in (value .. ":"):gmatch "([^:]*):" do
    if folder ~= "" or name ~= "LD_LIBRARY_PATH" then
      folders[#folders + 1] = folder:find "^%$" and folder or files.absolute(folder, cwd or "/")
    end
  end
  return table.concat(folders, ":")
end

---@param variables table<string, string>
---@param prefix string
local function pass_all(variables, prefix)
  local text, start = "\0" .. scopes.environment(), "\0" .. prefix
  local at = text:find(start, 1, true)
  while at do
    local name, value = text:match("^([^=%z]*)=(%Z*)", at + 1)
    if name and #name >= #prefix then variables[name] = value end
    at = text:find(start, at + 1, true)
  end
end

---@param variables table<string, string>
---@param names string[] each may end in "*"
local function pass(variables, names)
  for _, name in ipairs(names) do
    if name:sub(-1) == "*" then
      pass_all(variables, name:sub(1, -2))
    else
      variables[name] = os.getenv(name)
    end
  end
end

--- Applies a table that lists names to pass, and maps names to values, or to false.
---@param variables table<string, string>
---@param given table
local function apply(variables, given)
  for key, value in pairs(given) do
    local name = type(key) == "number" and value or key
    if type(name) ~= "string" or not name:find "^[^=%z]+$" then
      errors.raise("usage", "env: '%s' is not a variable's name; write { NAME = value }", name)
    elseif type(key) == "number" then
      pass(variables, { name })
    elseif type(value) == "number" then
      variables[name] = plain.digits(value)
    elseif value == false or (type(value) == "string" and not value:find "%z") then
      variables[name] = value and tostring(value) or nil
    else
      errors.raise("usage", "env: %s must be a string without NULs, a number or false", name)
    end
  end
end

---@param variables table<string, string>
---@param cwd string?
---@return string[]
local function as_list(variables, cwd)
  local list = {}
  for i, name in ipairs(plain.sorted_keys(variables)) do
    list[i] = name .. "=" .. anchored(name, variables[name], cwd)
  end
  return list
end

--- Whether a request's `env` gives any variable a value.
---@param env table?
---@return boolean
function M.gives_values(env)
  for name, value in pairs(env or {}) do
    if type(name) == "string" and value then return true end
  end
  return false
end

--- Whether the setting secret_env names a variable.
---@param name string
---@return boolean
function M.is_secret(name)
  for _, secret in ipairs(config.values.secret_env) do
    local prefix = secret:match "^(.*)%*$"
    if name == secret or (prefix and name:sub(1, #prefix) == prefix) then return true end
  end
  return false
end

---@param backend kiln.Backend
---@param plan_env table
---@param request kiln.Request
---@return kiln.Environment
local function compose(backend, plan_env, request)
  if M.depth >= DEPTH_MAX then
    errors.raise("limit", "kiln is running inside its own steps, %d deep", M.depth)
  end
  local variables, secrets = { LC_ALL = "C", PATH = os.getenv "PATH" }, {}
  pass(variables, backend.env or {})
  pass(variables, config.values.pass_env)
  apply(variables, plan_env)
  apply(variables, request.env or {})
  pass(secrets, config.values.secret_env)
  for name, value in pairs(variables) do
    if M.is_secret(name) then
      secrets[name], variables[name] = value, nil
    end
  end
  local inherited = {}
  for name, value in pairs(variables) do
    inherited[name] = name ~= "LC_ALL" and value == os.getenv(name) or nil
  end
  local path = anchored("PATH", variables.PATH or "/usr/local/bin:/usr/bin:/bin", request.cwd)
  variables.PATH, variables.KILN_DEPTH = nil, nil
  return {
    keyed = as_list(variables, request.cwd),
    inherited = inherited,
    unkeyed = { "KILN_DEPTH=" .. M.depth + 1 },
    secrets = as_list(secrets, request.cwd),
    path = path,
    context = contexts.current(),
  }
end

--- An environment's unkeyed variables, and some more.
---@param environment kiln.Environment
---@param ... table each as a plan's `env`
---@return string[]
function M.unkeyed(environment, ...)
  local variables = {}
  for _, given in ipairs { ... } do
    apply(variables, given)
  end
  return (core.flatten { environment.unkeyed, as_list(variables) })
end

local NONE = {}
local last = NONE

--- Reuses the last answer while nothing that it came from has changed, as in a batch.
---@param backend kiln.Backend
---@param plan_env table?
---@param request kiln.Request
---@param context kiln.Context no older than the request
---@return kiln.Environment
function M.of(backend, plan_env, request, context)
  plan_env = plan_env or NONE
  if request.env then return compose(backend, plan_env, request) end
  local result = backend == last.backend and request.cwd == last.cwd and last.result
  if result and context == result.context and plain.has_same_fields(plan_env, last.plan_env) then
    return result
  end
  last = {
    backend = backend,
    cwd = request.cwd,
    plan_env = plain.copy(plan_env),
    result = compose(backend, plan_env, request),
  }
  return last.result
end

return M
