-- The registry of backends, which finds each when it is first named.
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local options = require "kiln.engine.options"
local plain = require "kiln.base.plain"

local M = {}

---@class kiln.Backend
---@field name string
---@field options table<string, kiln.Option>
---@field plan fun(request: kiln.Request): kiln.Plan|kiln.Future|kiln.Artifact
---@field load? fun(artifact: kiln.Artifact, request: kiln.Request): any
---@field key? fun(request: kiln.Request): any what matters to the result and is not a file
---@field env? string[] variables that its steps get; a name may end in "*"
---@field probe? fun(): string what `kiln doctor` shows; or an error
---@field metadata? fun(artifact: kiln.Artifact, request: kiln.Request): table
---@field driver? fun(): kiln.Driver its devices, for kiln.device
---@field jit? kiln.JitBackend how kiln.jit builds and launches with it
---@field dialect? fun(spec: kiln.InstanceSpec): kiln.TemplateDialect for kiln.template
---@field bundle? kiln.Bundling what its entries need of a machine
---@field settings? table<string, kiln.Setting>
---@field examples? { good: table, bad: table? } requests for `kiln plugin check`

local FIELDS = {
  name = "string",
  options = "table",
  plan = "function",
  load = "function",
  key = "function",
  env = "table",
  probe = "function",
  metadata = "function",
  driver = "function",
  jit = "table",
  dialect = "function",
  bundle = "table",
  settings = "table",
  examples = "table",
}

local registered = {} ---@type table<string, kiln.Backend>
local scripted = {} ---@type table<string, kiln.Backend>
local loading = {} ---@type table<string, true>

local OPTION_FIELDS = { type = 1, required = 1, default = 1, choices = 1, doc = 1 }
local BUNDLE_FIELDS = { cpu = 1, target = 1, ignores = 1 }

---@param option any
---@return string? mistake
---@return string? field
local function find_option_mistake(option)
  local kind = type(option) == "table" and option.type
  for field in pairs(type(option) == "table" and option or {}) do
    if not OPTION_FIELDS[field] then
      return ("has no field '%s'; %s"):format(field, errors.suggest(field, OPTION_FIELDS)), field
    end
  end
  if not options.TYPES[kind] then return "needs a type; " .. errors.suggest(kind, options.TYPES) end
  if option.default == nil then return nil end
  local value, expected = options.TYPES[kind](option.default, "/")
  return value == nil and "needs a default that is " .. expected or nil
end

---@param spec table
---@return string? mistake
---@return any field
local function find_mistake(spec)
  for field, value in pairs(spec) do
    if not FIELDS[field] then
      return ("there is no field '%s'; %s"):format(field, errors.suggest(field, FIELDS)), field
    elseif type(value) ~= FIELDS[field] then
      return ("'%s' must be a %s, not a %s"):format(field, FIELDS[field], type(value)), field
    end
  end
  if not (spec.name and spec.plan) then
    return ("it needs a '%s'"):format(spec.name and "plan" or "name")
  end
  for field in pairs(spec.bundle or {}) do
    if not BUNDLE_FIELDS[field] then
      return ("'bundle' has no field '%s'; %s"):format(field, errors.suggest(field, BUNDLE_FIELDS)),
        field
    end
  end
  for name, option in pairs(spec.options or {}) do
    local mistake, field = find_option_mistake(option)
    if mistake then return ("the option '%s' %s"):format(name, mistake), field or name end
  end
  for name, setting in pairs(spec.settings or {}) do
    local mistake = config.find_mistake(setting)
    if mistake then return ("the setting '%s' %s"):format(name, mistake), name end
  end
  return nil
end

--- The first line of a file, from line `from` on, that assigns a field. Tables do not remember.
---@param path string
---@param field any
---@param from integer
---@return string
local function place_of(path, field, from)
  local pattern, number = "%f[%w_]" .. tostring(field):gsub("%p", "%%%0") .. "%s*=[^=]", 0
  for line in (files.read(path) or ""):gmatch "([^\n]*)\n?" do
    number = number + 1
    if number >= from and (line .. " "):find(pattern) then return path .. ":" .. number end
  end
  return path .. ":" .. from
end

--- A mistake in a backend's planning, with the place of the field that it names, or of `plan`.
---@param backend kiln.Backend
---@param failure any
---@return kiln.Error
local function blame(backend, failure)
  local source = debug.getinfo(backend.plan, "S")
  local field = tostring(failure):match "no field '(.-)'" or tostring(failure):match "^(%a+)[: ]"
  local place =
    place_of(source.source:match "^@(.*)" or source.short_src, field, source.linedefined)
  return errors.new("plugin", "%s\nin the plan of backend '%s' (%s)", failure, backend.name, place)
end

---@param backend kiln.Backend
---@param ok boolean
---@param result any
---@return any ...
local function return_or_blame(backend, ok, result, ...)
  if ok then return result, ... end
  errors.pass_interrupt(result)
  if errors.is_error(result) and result.kind ~= "plugin" then error(result) end
  error(blame(backend, result))
end

--- Calls a function that runs a backend's code or checks what it planned. An error that is the
--- backend's mistake is raised again with the backend's name and file.
---@param backend kiln.Backend
---@param body function
---@return any ... what `body(...)` returns
function M.call(backend, body, ...)
  return return_or_blame(backend, pcall(body, ...))
end

---@param spec any
---@param path string the file that it is written in
---@return kiln.Backend
local function add(spec, path)
  if type(spec) ~= "table" then
    errors.raise("plugin", "%s: a backend is a table, not %s", path, type(spec))
  end
  local mistake, field = find_mistake(spec)
  if mistake then errors.raise("plugin", "%s: %s", place_of(path, field, 1), mistake) end
  spec.options = spec.options or {}
  config.declare(spec.settings or {}, spec.name)
  registered[spec.name] = spec
  return spec
end

--- Registers a backend, in place of any with its name.
---@param spec kiln.Backend
---@return kiln.Backend
function M.register(spec)
  local caller = debug.getinfo(2, "S")
  add(spec, caller and caller.source:match "^@(.*)" or "kiln.backend")
  scripted[spec.name] = not next(loading) and spec or nil
  return spec
end

--- Those that no plugin file would give another process.
---@return kiln.Backend[]
function M.scripted()
  local list = {}
  for i, name in ipairs(plain.sorted_keys(scripted)) do
    list[i] = scripted[name]
  end
  return list
end

local BUILT_IN = core.prefix .. "/share/lua/5.1/kiln/plugins"

--- The folder of each loaded backend that has one, by the backend's name.
local homes = { lib = BUILT_IN .. "/lib" } ---@type table<string, string>
local used_files = {} ---@type table<string, table<string, true>> sets of paths, by backend

--- Finds a backend's main file. A backend is one file, or a folder with an init.lua.
---@param folder string
---@param name string
---@return string? path
local function file_in(folder, name)
  local stem = folder .. "/" .. name
  if core.kind(stem .. ".lua") then return stem .. ".lua" end
  if core.kind(stem .. "/init.lua") then return stem .. "/init.lua" end
  return nil
end

---@param name string
---@return boolean
function M.is_built_in(name)
  return file_in(BUILT_IN, name) ~= nil
end

---@return string[]
local function folders()
  local list = { unpack(config.values.plugin_path) }
  list[#list + 1] = BUILT_IN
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
    for _, file in ipairs(files.list(folder)) do
      local name = file:gsub("%.lua$", ""):match "^[%w_-]+$"
      if name and file_in(folder, name) then names[name] = true end
    end
  end
  return names
end

--- Finds the folder of a backend that has one. `lib` is always kiln's own.
---@param name string
---@return string? folder
local function folder_of(name)
  if homes[name] then return homes[name] end
  for _, folder in ipairs(folders()) do
    if core.kind(("%s/%s/init.lua"):format(folder, name)) then return folder .. "/" .. name end
  end
  return nil
end

--- Notes that a backend uses one of its files, so that a bundle can tell when the file is edited.
---@param name string
---@param path string
local function note_use(name, path)
  used_files[name] = used_files[name] or {}
  used_files[name][path] = true
end

--- Lists the helper modules and data files that a backend has asked for so far.
---@param name string the backend's name
---@return string[] paths
function M.files_used(name)
  return plain.sorted_keys(used_files[name] or {})
end

--- Gives the absolute path of a file in a backend's folder, wherever that folder was found.
---@param path string the backend's name, a slash, and the path within its folder
---@return string
function M.file(path)
  local name, rest = tostring(path):match "^([%w_-]+)(/.*)$"
  if not name then
    errors.raise("usage", 'kiln.plugin_file takes a path such as "mine/data.txt", not %s', path)
  end
  local folder = folder_of(name)
  if not folder then errors.raise("usage", "there is no %s/init.lua on KILN_PLUGIN_PATH", name) end
  note_use(name, folder .. rest)
  return folder .. rest
end

--- Finds the module "kiln.plugins.NAME.HELPER" in the folder of a backend from outside kiln.
---@param module any a module's name
---@return string? path the helper's file, or nil for any other module
---@return string? name the backend's name
function M.find_helper(module)
  local name, helper = tostring(module):match "^kiln%.plugins%.([%w_-]+)%.(.+)$"
  local folder = name and folder_of(name)
  if not folder or folder == BUILT_IN .. "/" .. name then return nil end
  return file_in(folder, (helper:gsub("%.", "/"))), name
end

--- The searcher through which `require` loads an outside backend's helpers.
---@param module string
---@return function? chunk
local function search_helper(module)
  local path, name = M.find_helper(module)
  if not (path and name) then return nil end
  note_use(name, path)
  local chunk, reason = load(files.read_text(path), "@" .. path)
  return chunk or error(reason, 0)
end

-- This searcher precedes that of kiln's own modules, so that a folder which replaces a built-in
-- backend gets its own helpers.
table.insert(package.loaders, 2, search_helper)

---@param path string
---@param name string
local function load_plugin(path, name)
  if loading[path] then errors.raise("plugin", "%s needs its own backend while it loads", path) end
  loading[path] = true
  local ok, failure = pcall(function()
    local chunk, reason = load(files.read_text(path), "@" .. path)
    local spec = (chunk or error(reason, 0))() ---@type any
    if spec ~= nil or not registered[name] then add(spec, path) end
  end)
  loading[path] = nil
  if not ok then errors.raise("plugin", "cannot load the backend '%s': %s", name, failure) end
  if registered[name] then return end
  errors.raise("plugin", "%s: 'name' must be '%s', as the file is", place_of(path, "name", 1), name)
end

---@param name string
---@return kiln.Backend?
local function find(name)
  for _, folder in ipairs(not registered[name] and name:find "^[%w_-]+$" and folders() or {}) do
    local path = file_in(folder, name)
    if path then
      if path == ("%s/%s/init.lua"):format(folder, name) then
        homes[name] = folder .. "/" .. name
      end
      load_plugin(path, name)
      break
    end
  end
  return registered[name]
end

function config.hooks.load_group(group)
  if not find(tostring(group)) then find((tostring(group):gsub("_", "-"))) end
end

---@param name string
---@return kiln.Backend
function M.get(name)
  if type(name) ~= "string" then
    errors.raise("usage", 'the first argument names a backend, as in kiln.load("cpp", { ... })')
  end
  if registered[name] or find(name) then return registered[name] end
  local hint = errors.suggest(name, M.names())
  error(errors.new("usage", "there is no backend '%s' here or on KILN_PLUGIN_PATH; %s", name, hint))
end

--- A copy of a backend's options, or of those named, for another backend to take over.
---@param name string
---@param ... string
---@return table<string, kiln.Option>
function M.options(name, ...)
  local all, chosen = M.get(name).options, {}
  for _, option in ipairs(... and { ... } or plain.sorted_keys(all)) do
    if not all[option] then errors.unknown(name .. " has no option", option, all) end
    chosen[option] = plain.copy(all[option])
  end
  return chosen
end

return M
