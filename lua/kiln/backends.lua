-- The registry of backends, which finds each when it is first named.
local config = require "kiln.config"
local core = require "kiln.core"
local errors = require "kiln.errors"
local options = require "kiln.options"

local M = {}

---@class kiln.Backend
---@field name string
---@field options table<string, kiln.Option>
---@field plan fun(request: kiln.Request): kiln.Plan|kiln.Future|kiln.Artifact
---@field load? fun(artifact: kiln.Artifact, request: kiln.Request): any
---@field key? fun(request: kiln.Request): any what matters to the result and is not a file
---@field env? string[] variables that its steps get; a name may end in "*"
---@field probe? fun(): string

local FIELDS = {
  name = "string",
  options = "table",
  plan = "function",
  load = "function",
  key = "function",
  env = "table",
  probe = "function",
}

local registered = {} ---@type table<string, kiln.Backend>

---@param spec table
---@return string? mistake
local function find_mistake(spec)
  for field, value in pairs(spec) do
    if not FIELDS[field] then
      return ("there is no field '%s'; %s"):format(field, errors.suggest(field, FIELDS))
    end
    if type(value) ~= FIELDS[field] then
      return ("'%s' must be a %s"):format(field, FIELDS[field])
    end
  end
  if not spec.name or not spec.plan then return "it needs a 'name' and a 'plan'" end
  for name, option in pairs(spec.options or {}) do
    local kind = type(option) == "table" and option.type
    if not options.TYPES[kind] then
      return ("the option '%s' needs a type; %s"):format(name, errors.suggest(kind, options.TYPES))
    end
  end
  return nil
end

--- Registers a backend, in place of any with its name.
---@param spec kiln.Backend
---@return kiln.Backend
function M.register(spec)
  local mistake = type(spec) ~= "table" and "it must be a table" or find_mistake(spec)
  if mistake then errors.raise("plugin", "bad backend: %s", mistake) end
  spec.options = spec.options or {}
  registered[spec.name] = spec
  return spec
end

---@return string[]
local function folders()
  local list = { unpack(config.values.plugin_path) }
  list[#list + 1] = core.prefix .. "/share/lua/5.1/kiln/plugins"
  return list
end

--- The names of all backends, loaded or not, as a set.
---@return table<string, true>
function M.names()
  local names = {}
  for name in pairs(registered) do
    names[name] = true
  end
  for _, folder in ipairs(folders()) do
    for _, file in ipairs(core.decode(core.list(folder) or "")) do
      local name = file:match "^([%w_-]+)%.lua$"
      if name then names[name] = true end
    end
  end
  return names
end

---@param path string
---@param name string
local function load_plugin(path, name)
  local chunk, failure = loadfile(path)
  local ok = chunk ~= nil
  if chunk then
    ok, failure = pcall(function()
      local spec = chunk() ---@type any
      if spec ~= nil or not registered[name] then M.register(spec) end
    end)
  end
  if not ok then errors.raise("plugin", "cannot load %s: %s", path, failure) end
  if not registered[name] then
    errors.raise("plugin", "%s must name its backend '%s'", path, name)
  end
end

---@param name string
---@return kiln.Backend
function M.get(name)
  if registered[name] then return registered[name] end
  if type(name) ~= "string" then
    errors.raise("usage", 'the first argument names a backend, as in kiln.load("cpp", { ... })')
  end
  for _, folder in ipairs(name:find "^[%w_-]+$" and folders() or {}) do
    local path = folder .. "/" .. name .. ".lua"
    if core.kind(path) then
      load_plugin(path, name)
      return registered[name]
    end
  end
  local hint = errors.suggest(name, M.names())
  error(errors.new("usage", "there is no backend '%s' here or on KILN_PLUGIN_PATH; %s", name, hint))
end

return M
