-- Composes the environment variables that a plan's steps run with. A variable can change what a
-- compiler produces, so a step inherits nothing by default: it gets only what the backend, the
-- plan, the request and the settings name, and those variables are part of the cache key.
--
-- There are four exceptions. PATH is left out of the key, because the programs that it leads to are
-- dependencies. Secrets are kept out of keys and logs. KILN_DEPTH counts how deeply kiln runs
-- inside itself. A backend's `device_env` only decides which devices a step may see, and the plan
-- names the kind of device that it needs.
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
---@field keyed string[] the variables that are part of the key, as NAME=value, sorted
---@field inherited table<string, true> the variables whose values are this process's own
---@field unkeyed string[] the variables that are not part of the key
---@field secrets string[] the variables that are neither part of the key nor logged
---@field path string the value of PATH
---@field context kiln.Context the context that it was composed in

--- The number of kiln processes whose steps enclose this process.
M.depth = tonumber(os.getenv "KILN_DEPTH" or "") or 0

--- Makes the folders in a search path absolute, because steps run in a scratch folder. An empty
--- item means the current folder, but in LD_LIBRARY_PATH it is nearly always a stray colon, and
--- is dropped. An item such as $ORIGIN is left for the dynamic loader.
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

--- Copies each of this process's variables whose name has a prefix.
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

--- Copies some of this process's variables.
---@param variables table<string, string>
---@param names string[] a name that ends in "*" is a prefix
local function pass(variables, names)
  for _, name in ipairs(names) do
    if name:sub(-1) == "*" then
      pass_all(variables, name:sub(1, -2))
    else
      variables[name] = os.getenv(name)
    end
  end
end

--- Applies an `env` table, such as { NAME = "value", "PASSED_ON", DROPPED = false }.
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

--- Replaces each secret in a text by asterisks. core/runner/job.c does the same for a job's log.
---@param text string
---@param secrets string[] which this sorts, longest first, since one may be part of another
---@return string
function M.masked(text, secrets)
  table.sort(secrets, function(a, b)
    return #a > #b
  end)
  for _, secret in ipairs(secrets) do
    text = text:gsub(secret:gsub("%p", "%%%0"), "***")
  end
  return text
end

--- Lists the variables of a backend's `device_env` that nothing else has set or dropped.
---@param backend kiln.Backend
---@param ... table<string, any> the other variables, by name
---@return string[]
local function device_variables(backend, ...)
  local variables = {}
  pass(variables, backend.device_env or {})
  for _, others in ipairs { ... } do
    for name in pairs(others) do
      variables[name] = nil
    end
  end
  return as_list(variables)
end

---@param backend kiln.Backend
---@param plan_env table
---@param request kiln.Request
---@return kiln.Environment
local function compose(backend, plan_env, request)
  if M.depth >= DEPTH_MAX then
    errors.raise("limit", "kiln is running inside its own steps, %d deep", M.depth)
  end
  local variables = { LC_ALL = "C", PATH = os.getenv "PATH" }
  pass(variables, backend.env or {})
  pass(variables, config.values.pass_env)
  apply(variables, plan_env)
  apply(variables, request.env or {})
  local secrets = {}
  pass(secrets, config.values.secret_env)
  for name, value in pairs(variables) do
    if M.is_secret(name) then
      secrets[name] = value
      variables[name] = nil
    end
  end
  local inherited = {}
  for name, value in pairs(variables) do
    inherited[name] = name ~= "LC_ALL" and value == os.getenv(name) or nil
  end
  local path = anchored("PATH", variables.PATH or "/usr/local/bin:/usr/bin:/bin", request.cwd)
  variables.PATH = nil
  variables.KILN_DEPTH = nil
  local devices = device_variables(backend, variables, secrets, plan_env, request.env)
  return {
    keyed = as_list(variables, request.cwd),
    inherited = inherited,
    unkeyed = { "KILN_DEPTH=" .. M.depth + 1, unpack(devices) },
    secrets = as_list(secrets, request.cwd),
    path = path,
    context = contexts.current(),
  }
end

--- Returns an environment's unkeyed variables with some others added, as NAME=value.
---@param environment kiln.Environment
---@param ... table the others, each table in the form of a plan's `env`
---@return string[]
function M.unkeyed(environment, ...)
  local variables = {}
  for _, given in ipairs { ... } do
    apply(variables, given)
  end
  return (core.flatten { environment.unkeyed, as_list(variables) })
end

local NONE = {}
local lasts = setmetatable({}, { __mode = "k" }) ---@type table<kiln.Backend, table>

--- Returns the environment for a plan's steps. A backend's requests usually share one, so its last
--- result is reused while nothing that it was made from has changed.
---@param backend kiln.Backend
---@param plan_env table?
---@param request kiln.Request
---@param context kiln.Context no older than the request
---@return kiln.Environment
function M.of(backend, plan_env, request, context)
  plan_env = plan_env or NONE
  local request_env = request.env or NONE
  local last = lasts[backend]
  local is_like_last = last
    and context == last.result.context
    and request.cwd == last.cwd
    and plain.has_same_fields(plan_env, last.plan_env)
    and plain.has_same_fields(request_env, last.request_env)
  if is_like_last then return last.result end
  local result = compose(backend, plan_env, request)
  lasts[backend] = {
    cwd = request.cwd,
    plan_env = plain.copy(plan_env),
    request_env = plain.copy(request_env),
    result = result,
  }
  return result
end

return M
