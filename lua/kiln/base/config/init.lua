-- Implements kiln.config. Each setting is declared once, with a type, by kiln or by a backend. A
-- backend's settings form a group, and have full names such as "cuda.home". Reading a setting
-- gives the value from the first of these that has one:
--
--   1. a patch (`kiln.config.patch`), which applies to one call and the tasks that it starts
--   2. an assignment in code, such as `kiln.config.jobs = 4`
--   3. an environment variable, such as KILN_JOBS or KILN_CPP_COMPILER
--   4. the user's settings file
--   5. the setting's default
local TYPES = require "kiln.base.config.types"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local files = require "kiln.base.files"
local plain = require "kiln.base.plain"
local scopes = require "kiln.base.scopes"

local M = {}

--- A declared setting, with its values from each source.
---@class kiln.Slot: kiln.Setting
---@field variable string the name of its environment variable
---@field text? string the variable's value when it was last read
---@field from_text? any what that text was read as
---@field from_code? any the value that was assigned to it
---@field fallback? { value: any, source: string } its value in the user's file, or its default

local slots = {} ---@type table<string, kiln.Slot> by full name
local groups = {} ---@type table<string, table> the tables such as kiln.config.cpp, by name
local has_patched = false -- Until there has been a patch, a read need not look up its scope.
local user_file ---@type { path: string?, values: table<string, any> }?

--- The engine supplies `load_group`, which loads the backend that would declare a group.
---@type table<string, fun(group: string)>
M.hooks = {}

--- Counts assignments, so that code that caches settings can tell when to read them again.
M.revision = 0

--- Returns a setting's slot, after loading its backend if need be. An unknown name is an error.
---@param name string a full name
---@return kiln.Slot
local function slot_of(name)
  local group = not slots[name] and tostring(name):match "^([^.]*)%."
  if group and not groups[group] then M.hooks.load_group(group) end
  if slots[name] then return slots[name] end
  return errors.unknown("kiln has no setting", name, slots)
end

--- Converts a value to a setting's type, or raises an error.
---@param slot kiln.Slot
---@param value any
---@param source string where the value came from, for the error
---@return any
local function read(slot, value, source)
  local result = TYPES[slot.type].read(value)
  if result == nil then
    local shown = type(value) == "table" and "that table" or ("'%s'"):format(value)
    errors.raise("usage", "%s must be %s, not %s", source, TYPES[slot.type].expects, shown)
  elseif slot.choices and not plain.contains(slot.choices, result) then
    errors.unknown(source .. " cannot be", value, slot.choices)
  end
  return result
end

--- Flattens the groups in a table of settings: { cpp = { std = 17 } } gives { ["cpp.std"] = 17 }.
---@param values table
---@return table<string, any>
local function by_full_name(values)
  if type(values) ~= "table" then errors.raise("usage", "settings are given as a table") end
  local flat = {}
  for name, value in pairs(values) do
    if type(value) == "table" and not slots[name] and type(next(value)) == "string" then
      for inner, item in pairs(value) do
        flat[name .. "." .. inner] = item
      end
    else
      flat[name] = value
    end
  end
  return flat
end

--- Checks and converts settings that are given by full name.
---@param flat table<string, any>
---@param source string where they came from, for an error
---@return table<string, any>
local function read_flat(flat, source)
  local checked = {}
  for name, value in pairs(flat) do
    local ok, slot = pcall(slot_of, name)
    if not ok then errors.raise("usage", "%s: %s", source, slot) end
    checked[name] = read(slot, value, ("%s: %s"):format(source, name))
  end
  return checked
end

--- Checks and converts a table of settings. If one of them is plugin_path, it applies while the
--- others are read, because it may lead to the backends that declare them.
---@param values table
---@param source string
---@return table<string, any>
local function read_all(values, source)
  local flat = by_full_name(values)
  if not flat.plugin_path then return read_flat(flat, source) end
  has_patched = true
  local patch = read_flat({ plugin_path = flat.plugin_path }, source)
  return scopes.with("patch", patch, read_flat, flat, source)
end

--- Returns where the user's settings file is sought. The current folder is never searched, because
--- it may be anyone's.
---@return string? path
---@return boolean is_named whether KILN_CONFIG names the file, which must then exist
function M.user_path()
  local named = os.getenv "KILN_CONFIG" or ""
  if named ~= "" then return files.absolute(named), true end
  local folder = files.user_folder("XDG_CONFIG_HOME", ".config")
  return folder and folder .. "/config.lua", false
end

--- Reads the user's file, and checks kiln's own settings in it. A backend's settings are checked
--- when the backend is loaded, so that reading the file loads no backend.
---@return { path: string?, values: table<string, any> }
local function read_user_file()
  local path, is_named = M.user_path()
  if path and not (is_named or files.kind(path)) then path = nil end
  local values = path and by_full_name(require("kiln.base.config.file").read(path)) or {}
  for name, value in pairs(values) do
    if path and not tostring(name):find "%." then read_flat({ [name] = value }, path) end
  end
  return { path = path, values = values }
end

---@param name string
---@param slot kiln.Slot
---@return { value: any, source: string }
local function fallback(name, slot)
  user_file = user_file or read_user_file()
  local value = user_file.values[name]
  local path = user_file.path
  if value ~= nil then return { value = read(slot, value, path .. ": " .. name), source = path } end
  if type(slot.default) == "function" then return { value = slot.default(), source = "default" } end
  return { value = slot.default, source = "default" }
end

--- Returns a setting's current value, and where the value came from.
---@param name string
---@return any value
---@return string source
local function resolve(name)
  local slot = slots[name] or slot_of(name)
  local patch = has_patched and scopes.current().patch
  if patch and patch[name] ~= nil then return patch[name], "patch" end
  if slot.from_code ~= nil then return slot.from_code, "code" end
  local text = os.getenv(slot.variable)
  if text and text ~= "" then
    if text ~= slot.text then
      slot.from_text = read(slot, text, slot.variable)
      slot.text = text
    end
    return slot.from_text, slot.variable
  end
  slot.fallback = slot.fallback or fallback(name, slot)
  return slot.fallback.value, slot.fallback.source
end

M.resolve = resolve

--- Assigns a setting. If the current patch has the setting, the assignment ends with the patch.
---@param name string
---@param value any nil undoes an assignment
local function assign(name, value)
  local slot = slot_of(name)
  local patch = scopes.current().patch
  if value ~= nil then value = read(slot, value, "the setting " .. name) end
  M.revision = M.revision + 1
  if patch and patch[name] ~= nil then
    patch[name] = value
  else
    slot.from_code = value
  end
end

--- Returns the table through which a backend's settings are read and assigned.
---@param prefix string the group's name and a dot
---@return table
local function new_group(prefix)
  return setmetatable({}, {
    __index = function(_, name)
      return (resolve(prefix .. name))
    end,
    __newindex = function(_, name, value)
      assign(prefix .. name, value)
    end,
  })
end

--- Says what is wrong with a setting's declaration, or returns nil.
---@param setting any
---@return string?
function M.find_mistake(setting)
  local kind = type(setting) == "table" and setting.type
  if not TYPES[kind] then return "needs a type; " .. errors.suggest(kind, TYPES) end
  local default = setting.default
  if default == nil or type(default) == "function" then return nil end
  if TYPES[kind].read(default) ~= nil then return nil end
  return "needs a default that is " .. TYPES[kind].expects
end

--- Declares settings. For a backend, this also checks the values that the user's file gives them.
---@param settings table<string, kiln.Setting> by name
---@param group? string the backend's name, or nil for kiln's own settings
function M.declare(settings, group)
  local prefix = group and group:gsub("%-", "_") .. "." or ""
  for name, setting in pairs(settings) do
    local slot = plain.copy(setting) --[[@as kiln.Slot]]
    slot.variable = "KILN_" .. (prefix .. name):upper():gsub("%.", "_")
    if group and slot.default ~= nil and type(slot.default) ~= "function" then
      slot.default = read(slot, slot.default, name)
    end
    slots[prefix .. name] = slot
  end
  if not group then return end
  groups[prefix:sub(1, -2)] = new_group(prefix)
  user_file = user_file or read_user_file()
  for name in pairs(user_file.values) do
    if name:sub(1, #prefix) == prefix then
      read_flat({ [name] = user_file.values[name] }, user_file.path)
    end
  end
end

--- Returns a message for each environment variable that looks like a misspelt setting.
---@return string[]
function M.misspelt_variables()
  local complaints = {}
  local variables =
    { KILN_CONFIG = true, KILN_DEFAULT_PYTHON = true, KILN_DEPTH = true, KILN_HOOKS = true }
  for _, slot in pairs(slots) do
    variables[slot.variable] = true
  end
  for name in ("\0" .. scopes.environment()):gmatch "%z(KILN_[^=%z]*)" do
    local nearest = not variables[name] and errors.nearest(name, variables, 2)
    if nearest then
      complaints[#complaints + 1] = ("%s is no setting; did you mean %s?"):format(name, nearest)
    end
  end
  return complaints
end

--- A patch holds every patched value, with those of the patches around it. This table remembers
--- which settings each patch changed itself, and which patch it was laid over.
---@type table<table, { changes: table<string, any>, under: table? }>
local layers = setmetatable({}, { __mode = "k" })

--- Calls `body(...)` with some settings laid over the current patch.
---@param changes table<string, any> settings that have been checked, by full name
---@param body function
---@return any ...
function M.overlay(changes, body, ...)
  local under = scopes.current().patch
  local patch = plain.copy(under or {})
  for name, value in pairs(changes) do
    patch[name] = value
  end
  layers[patch] = { changes = changes, under = under }
  has_patched = true
  return scopes.with("patch", patch, body, ...)
end

--- Checks some settings, and calls `body(...)` with them laid over the current patch.
---@param values table as for `kiln.config.patch`
---@param source string where they came from, for an error
---@param body function
---@return any ...
function M.patch_all(values, source, body, ...)
  return M.overlay(read_all(values, source), body, ...)
end

--- Whether `patch` is `layer`, or was laid over it.
---@param patch table?
---@param layer table
---@return boolean
local function rests_on(patch, layer)
  while patch and patch ~= layer do
    patch = layers[patch] and layers[patch].under
  end
  return patch ~= nil
end

--- Returns the settings that were patched after `base`, even those that kept their value. Secret
--- settings are left out.
---@param patch table? a scope's patch
---@param base table? the patch of an enclosing scope
---@return table<string, any>
function M.patched_since(patch, base)
  local changes = {}
  local layer = patch
  while patch and layer and layers[layer] and not rests_on(base, layer) do
    for name in pairs(layers[layer].changes) do
      if not slots[name].is_secret then changes[name] = patch[name] end
    end
    layer = layers[layer].under
  end
  return changes
end

--- The functions of kiln.config, which share its namespace with the settings.
local functions = {}

--- Whether kiln.config uses a name for itself, so that no backend's group can have it.
---@param name string
---@return boolean
function M.is_reserved(name)
  return (slots[name] or functions[name]) ~= nil
end

--- Calls a function with some settings changed. The change applies to that call and to the tasks
--- that it starts, and to no other task.
---@param values table the settings, such as { jobs = 1, cpp = { compiler = "c++" } }
---@param body function the function to call
---@param ... any its arguments
---@return any ... its results
function functions.patch(values, body, ...)
  if type(body) ~= "function" then errors.raise("usage", "patch takes settings and a function") end
  return M.patch_all(values, "patch", body, ...)
end

--- Whether a setting belongs to a backend that fails to load, which is given as a warning. Such a
--- backend declares nothing, so its settings cannot be checked, but all the others still can.
---@param name any
---@return boolean
local function is_of_broken_backend(name)
  local group = tostring(name):match "^([^.]*)%."
  if not group or groups[group] then return false end
  local ok, failure = pcall(M.hooks.load_group, group)
  if ok or groups[group] then return false end
  events.warn("%s", failure)
  return true
end

--- Lists every declared setting, sorted by name, with its value, source, type, variable and doc.
---@return table[]
function functions.describe()
  local list = {}
  user_file = user_file or read_user_file()
  for name, value in pairs(user_file.values) do
    if not is_of_broken_backend(name) then read_flat({ [name] = value }, user_file.path or "") end
  end
  for i, name in ipairs(plain.sorted_keys(slots)) do
    local slot = slots[name]
    local value, source = resolve(name)
    list[i] = {
      name = name,
      value = value,
      source = source,
      type = slot.type,
      variable = slot.variable,
      doc = slot.doc,
      is_secret = slot.is_secret,
    }
  end
  return list
end

--- Saves the settings that do not come from their defaults. If any of them is secret, only the
--- file's owner may read it.
---@param path string the settings file to write
function functions.save(path)
  local values = {}
  local has_secrets = false
  for _, setting in ipairs(functions.describe()) do
    if setting.source ~= "default" then
      values[setting.name] = setting.value
      if setting.is_secret then has_secrets = true end
    end
  end
  require("kiln.base.config.file").write(path, values, has_secrets)
end

--- Assigns several settings. If any of them is invalid, none is assigned.
---@param values table as for `patch`
---@param source string where they came from, for an error
function M.assign_all(values, source)
  for name, value in pairs(read_all(values, source)) do
    assign(name, value)
  end
end

--- Assigns the settings in a file. If any of them is invalid, none is assigned.
---@param path string the settings file to read
function functions.load(path)
  M.assign_all(require("kiln.base.config.file").read(path), path)
end

M.declare(require "kiln.base.config.builtin")

--- kiln.config. builtin.lua says what each setting means.
---@class kiln.Config
---@field cache_dir string
---@field cache boolean
---@field salt string
---@field keep_sources boolean
---@field compile "auto"|"never"
---@field tune "auto"|"never"
---@field progress boolean
---@field trace string?
---@field compile_commands string?
---@field max_size number
---@field max_entries integer
---@field jobs integer
---@field memory number
---@field timeout number
---@field idle number
---@field watch boolean
---@field precompile_after number
---@field remote string?
---@field bundle string?
---@field record string?
---@field pass_env string[]
---@field secret_env string[]
---@field plugin_path string[]
---@field max_libraries integer
---@field patch fun(values: table, body: function, ...): ...
---@field describe fun(): table[]
---@field save fun(path: string)
---@field load fun(path: string)
---@field [string] table a backend's settings
M.values = setmetatable({}, {
  __index = function(_, name)
    if slots[name] then return (resolve(name)) end
    if not (functions[name] or groups[name]) then M.hooks.load_group(name) end
    return functions[name] or groups[name] or slot_of(name)
  end,
  __newindex = function(_, name, value)
    if value == nil then return assign(name, nil) end
    for full_name, item in pairs(by_full_name { [name] = value }) do
      assign(full_name, item)
    end
  end,
})

return M
