-- The registry of backends. A script registers a backend with kiln.backend; any other backend is
-- loaded when it is first named, from the plugin path or else from kiln's own plugins.
--
-- On disk a backend is NAME.lua, or a folder NAME with an init.lua. A folder's other Lua files are
-- the modules kiln.plugins.NAME.HELPER, and kiln.plugin_file finds its data. This module also
-- checks each backend's table, and points an author's mistakes at a line of the backend's file.
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local options = require "kiln.engine.options"
local plain = require "kiln.base.plain"

local M = {}

--- A backend, as docs/reference/backends.md describes it.
---@class kiln.Backend
---@field name string
---@field options table<string, kiln.Option> what a request may hold
---@field plan fun(request: kiln.Request): kiln.Plan|kiln.Future|kiln.Artifact
---@field retry? fun(request: kiln.Request, failure: kiln.Error): table? options to try instead
---@field load? fun(artifact: kiln.Artifact, request: kiln.Request): any
---@field key? fun(request: kiln.Request): any what matters to the result and is not a file
---@field env? string[] variables that its steps get; a name may end in "*"
---@field device_env? string[] more such variables, which choose devices and are not in the key
---@field probe? fun(): string what `kiln doctor` shows; or an error
---@field metadata? fun(artifact: kiln.Artifact, request: kiln.Request): table
---@field compile_command? fun(request: kiln.Request, keep: function): kiln.CompileCommand?
---@field alias? fun(output: string, request: kiln.Request): string its first output's other name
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
  retry = "function",
  load = "function",
  key = "function",
  env = "table",
  device_env = "table",
  probe = "function",
  metadata = "function",
  compile_command = "function",
  alias = "function",
  driver = "function",
  jit = "table",
  dialect = "function",
  bundle = "table",
  settings = "table",
  examples = "table",
}

local OPTION_FIELDS = { type = true, required = true, default = true, choices = true, doc = true }
local BUNDLE_FIELDS = { cpu = true, target = true, ignores = true }
local BUILT_IN = core.prefix .. "/share/lua/5.1/kiln/plugins"

local registered = {} ---@type table<string, kiln.Backend> all loaded backends, by name
local scripted = {} ---@type table<string, kiln.Backend> those that came from no plugin file
local loading = {} ---@type table<string, true> the paths of the plugin files that are running
local homes = { lib = BUILT_IN .. "/lib" } ---@type table<string, string> loaded backends' folders
local used_files = {} ---@type table<string, table<string, true>> sets of paths, by backend

--- Checks the declaration of one option.
---@param option any
---@param subject string how a message names the option
---@return string? mistake
---@return any field the field at fault, if one is
local function find_option_mistake(option, subject)
  if type(option) ~= "table" then option = {} end
  local mistake, field = errors.find_field_mistake(subject, option, OPTION_FIELDS)
  if mistake then return mistake, field end
  local read = options.TYPES[option.type]
  if not read then
    return ("%s needs a type; %s"):format(subject, errors.suggest(option.type, options.TYPES))
  end
  if option.default == nil then return nil end
  local value, expected = read(option.default, "/")
  if value == nil then return ("%s needs a default that is %s"):format(subject, expected) end
  return nil
end

--- Checks a backend's table.
---@param spec table
---@return string? mistake
---@return any field the field at fault, if one is
local function find_mistake(spec)
  local mistake, field = errors.find_field_mistake("the backend", spec, FIELDS)
  if mistake then return mistake, field end
  if not spec.name then return "the backend needs a 'name'" end
  if not spec.plan then return "the backend needs a 'plan'" end
  mistake, field = errors.find_field_mistake("'bundle'", spec.bundle or {}, BUNDLE_FIELDS)
  if mistake then return mistake, field end
  for name, option in pairs(spec.options or {}) do
    mistake, field = find_option_mistake(option, ("the option '%s'"):format(name))
    if mistake then return mistake, field or name end
  end
  for name, setting in pairs(spec.settings or {}) do
    mistake = config.find_mistake(setting)
    if mistake then return ("the setting '%s' %s"):format(name, mistake), name end
  end
  return nil
end

--- Finds where a file assigns a field, as "PATH:LINE". A Lua table does not remember its lines, so
--- this searches the file's text.
---@param path string
---@param field any
---@param from integer the line to start at, which is also the answer if no line matches
---@return string
local function place_of(path, field, from)
  local pattern = "%f[%w_]" .. tostring(field):gsub("%p", "%%%0") .. "%s*=[^=]"
  local number = 0
  for line in (files.read(path) or ""):gmatch "([^\n]*)\n?" do
    number = number + 1
    if number >= from and (line .. " "):find(pattern) then return path .. ":" .. number end
  end
  return path .. ":" .. from
end

--- Makes the error for a mistake in a backend's planning. It gives the line of the field that the
--- failure names, or else the line of `plan`.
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

--- Checks a backend and adds it to the registry.
---@param spec any
---@param path string the file that the backend is written in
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

--- Registers a backend, in place of any that has its name.
---@param spec kiln.Backend the backend's table
---@return kiln.Backend
function M.register(spec)
  local caller = debug.getinfo(2, "S")
  add(spec, caller and caller.source:match "^@(.*)" or "kiln.backend")
  local is_from_plugin = next(loading) ~= nil
  scripted[spec.name] = not is_from_plugin and spec or nil
  return spec
end

--- Lists the backends that scripts have registered. Another process cannot find these by itself.
---@return kiln.Backend[]
function M.scripted()
  local list = {}
  for i, name in ipairs(plain.sorted_keys(scripted)) do
    list[i] = scripted[name]
  end
  return list
end

--- Finds a backend's or a module's file in a folder: NAME.lua, or else NAME/init.lua.
---@param folder string
---@param name string
---@return string? path
local function file_in(folder, name)
  local stem = folder .. "/" .. name
  if core.kind(stem .. ".lua") then return stem .. ".lua" end
  if core.kind(stem .. "/init.lua") then return stem .. "/init.lua" end
  return nil
end

--- Tells whether kiln comes with a backend of some name.
---@param name string
---@return boolean
function M.is_built_in(name)
  return file_in(BUILT_IN, name) ~= nil
end

--- Lists the folders where backends are sought, in order.
---@return string[]
local function folders()
  local list = { unpack(config.values.plugin_path) }
  list[#list + 1] = BUILT_IN
  return list
end

--- Gives the names of all backends, loaded or not, as a set.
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

--- Compiles a plugin's file, and raises an error if that fails.
---@param path string
---@return function
local function compile(path)
  local chunk, reason = load(files.read_text(path), "@" .. path)
  return chunk or error(reason, 0)
end

--- Lets `require` load an outside backend's helpers, as one of package.loaders.
---@param module string
---@return function? chunk
local function search_helper(module)
  local path, name = M.find_helper(module)
  if not (path and name) then return nil end
  note_use(name, path)
  return compile(path)
end

-- This searcher precedes that of kiln's own modules, so that a folder which replaces a built-in
-- backend gets its own helpers.
table.insert(package.loaders, 2, search_helper)

--- Runs a backend's file, which either returns the backend or registers it.
---@param path string
---@param name string the name that the backend must have
local function load_plugin(path, name)
  if loading[path] then errors.raise("plugin", "%s needs its own backend while it loads", path) end
  loading[path] = true
  local ok, failure = pcall(function()
    local spec = compile(path)() ---@type any
    if spec ~= nil or not registered[name] then add(spec, path) end
  end)
  loading[path] = nil
  if not ok then errors.raise("plugin", "cannot load the backend '%s': %s", name, failure) end
  if registered[name] then return end
  errors.raise("plugin", "%s: 'name' must be '%s', as the file is", place_of(path, "name", 1), name)
end

--- Gives the backend of some name, loading it if need be, or nil if there is none.
---@param name string
---@return kiln.Backend?
local function find(name)
  if registered[name] or not name:find "^[%w_-]+$" then return registered[name] end
  for _, folder in ipairs(folders()) do
    local path = file_in(folder, name)
    if path then
      local home = folder .. "/" .. name
      if path == home .. "/init.lua" then homes[name] = home end
      load_plugin(path, name)
      return registered[name]
    end
  end
  return nil
end

--- Loads the backend that declares a group of settings. The group "my_lang" may be "my-lang"'s.
function config.hooks.load_group(group)
  if not find(tostring(group)) then find((tostring(group):gsub("_", "-"))) end
end

--- Gives the backend of some name, loading it if need be, or raises an error.
---@param name string
---@return kiln.Backend
function M.get(name)
  if type(name) ~= "string" then
    errors.raise("usage", 'the first argument names a backend, as in kiln.load("cpp", { ... })')
  end
  local backend = registered[name] or find(name)
  if backend then return backend end
  local hint = errors.suggest(name, M.names())
  error(errors.new("usage", "there is no backend '%s' here or on KILN_PLUGIN_PATH; %s", name, hint))
end

--- Copies a backend's options, for another backend to declare as its own.
---@param name string the backend to copy from
---@param ... string the options to copy; by default all
---@return table<string, kiln.Option>
function M.options(name, ...)
  local all = M.get(name).options
  local chosen = {}
  for _, option in ipairs(... and { ... } or plain.sorted_keys(all)) do
    if not all[option] then errors.unknown(name .. " has no option", option, all) end
    chosen[option] = plain.copy(all[option])
  end
  return chosen
end

return M
