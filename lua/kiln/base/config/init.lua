-- Settings. Each is declared once, by kiln or by a backend, and comes from the first of: a patch,
-- code, KILN_<NAME>, the user's file, its default. A backend's are named "backend.setting".
local TYPES = require "kiln.base.config.types"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local files = require "kiln.base.files"
local plain = require "kiln.base.plain"
local scopes = require "kiln.base.scopes"

local M = {}

--- A setting, and what has been learnt of it.
---@class kiln.Slot: kiln.Setting
---@field variable string
---@field text? string the variable's value when it was last read
---@field from_text? any
---@field from_code? any
---@field fallback? { value: any, source: string } the user's file's value, or the default

local slots = {} ---@type table<string, kiln.Slot>
local groups = {} ---@type table<string, table>
local has_patched = false
local user_file ---@type { path: string?, values: table<string, any> }?

--- kiln.backends supplies `load_group`, which loads the backend that would declare a group.
---@type table<string, fun(group: string)>
M.hooks = {}

--- Counts assignments.
M.revision = 0

---@param name string
---@return kiln.Slot
local function slot_of(name)
  local group = not slots[name] and tostring(name):match "^([^.]*)%."
  if group and not groups[group] then M.hooks.load_group(group) end
  if slots[name] then return slots[name] end
  return errors.unknown("kiln has no setting", name, slots)
end

---@param slot kiln.Slot
---@param value any
---@param source string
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

--- A nested table of settings, by full name.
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

---@param flat table<string, any>
---@param source string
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

--- A plugin path among them leads to the backends that declare the others.
---@param values table
---@param source string
---@return table<string, any>
local function read_all(values, source)
  local flat = by_full_name(values)
  if not flat.plugin_path then return read_flat(flat, source) end
  has_patched = true
  return scopes.with(
    "patch",
    read_flat({ plugin_path = flat.plugin_path }, source),
    read_flat,
    flat,
    source
  )
end

--- The user's own file, if there is one. The current folder is never searched.
---@return string?
local function user_path()
  local named = os.getenv "KILN_CONFIG" or ""
  if named ~= "" then return files.absolute(named) end
  local folder = files.user_folder("XDG_CONFIG_HOME", ".config")
  return folder and files.kind(folder .. "/config.lua") and folder .. "/config.lua" or nil
end

--- A backend's settings are checked when it is loaded, so that reading the file loads none.
---@return { path: string?, values: table<string, any> }
local function read_user_file()
  local path = user_path()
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
  local value, path = user_file.values[name], user_file.path
  if value ~= nil then return { value = read(slot, value, path .. ": " .. name), source = path } end
  if type(slot.default) == "function" then return { value = slot.default(), source = "default" } end
  return { value = slot.default, source = "default" }
end

---@param name string
---@return any value
---@return string source
local function resolve(name)
  local slot, patch = slots[name] or slot_of(name), has_patched and scopes.current().patch
  if patch and patch[name] ~= nil then return patch[name], "patch" end
  if slot.from_code ~= nil then return slot.from_code, "code" end
  local text = os.getenv(slot.variable)
  if text and text ~= "" then
    if text ~= slot.text then
      slot.from_text, slot.text = read(slot, text, slot.variable), text
    end
    return slot.from_text, slot.variable
  end
  slot.fallback = slot.fallback or fallback(name, slot)
  return slot.fallback.value, slot.fallback.source
end

---@param name string
---@param value any nil undoes an assignment
local function assign(name, value)
  local slot, patch = slot_of(name), scopes.current().patch
  if value ~= nil then value = read(slot, value, "the setting " .. name) end
  M.revision = M.revision + 1
  if patch and patch[name] ~= nil then
    patch[name] = value
  else
    slot.from_code = value
  end
end

---@param prefix string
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

--- What is wrong with a declaration, if anything.
---@param setting any
---@return string?
function M.find_mistake(setting)
  local kind = type(setting) == "table" and setting.type
  if not TYPES[kind] then return "needs a type; " .. errors.suggest(kind, TYPES) end
  local default = setting.default
  local is_valid = default == nil or type(default) == "function" or TYPES[kind].read(default) ~= nil
  return not is_valid and "needs a default that is " .. TYPES[kind].expects or nil
end

---@param settings table<string, kiln.Setting>
---@param group? string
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

--- Complaints about variables that look like a misspelt setting's.
---@return string[]
function M.misspelt_variables()
  local complaints, variables = {}, { KILN_CONFIG = true, KILN_DEPTH = true }
  for _, slot in pairs(slots) do
    variables[slot.variable] = true
  end
  for name in ("\0" .. scopes.environment()):gmatch "%z(KILN_[^=%z]*)" do
    local nearest = not variables[name] and errors.nearest(name, variables, 2)
    complaints[#complaints + 1] = nearest
        and ("%s is no setting; did you mean %s?"):format(name, nearest)
      or nil
  end
  return complaints
end

--- What each patch changed, and the one that it was laid over.
---@type table<table, { changes: table<string, any>, under: table? }>
local layers = setmetatable({}, { __mode = "k" })

--- Calls `body(...)` with checked settings, by full name, laid over the current patch.
---@param changes table<string, any>
---@param body function
---@return any ...
function M.overlay(changes, body, ...)
  local under = scopes.current().patch
  local patch = plain.copy(under or {})
  for name, value in pairs(changes) do
    patch[name] = value
  end
  layers[patch], has_patched = { changes = changes, under = under }, true
  return scopes.with("patch", patch, body, ...)
end

---@param patch table?
---@param layer table
---@return boolean
local function rests_on(patch, layer)
  while patch and patch ~= layer do
    patch = layers[patch] and layers[patch].under
  end
  return patch ~= nil
end

--- The settings in a patch that it does not owe to `base`, even if their values are the same.
---@param patch table?
---@param base table?
---@return table<string, any>
function M.patched_since(patch, base)
  local changes, layer = {}, patch
  while patch and layer and layers[layer] and not rests_on(base, layer) do
    for name in pairs(layers[layer].changes) do
      if not slots[name].is_secret then changes[name] = patch[name] end
    end
    layer = layers[layer].under
  end
  return changes
end

local functions = {}

--- Whether `kiln.config` has this name for itself, so that no backend's settings can.
---@param name string
---@return boolean
function M.is_reserved(name)
  return (slots[name] or functions[name]) ~= nil
end

--- Calls `body(...)` with some settings changed, for it and the tasks it starts, and no others.
---@param values table
---@param body function
---@return any ...
function functions.patch(values, body, ...)
  if type(body) ~= "function" then errors.raise("usage", "patch takes settings and a function") end
  return M.overlay(read_all(values, "patch"), body, ...)
end

--- A broken backend declares nothing, so its settings cannot be checked; the others still can.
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

--- Every declared setting, sorted: its name, value, source, type, variable and doc.
---@return table[]
function functions.describe()
  local list = {}
  user_file = user_file or read_user_file()
  for name, value in pairs(user_file.values) do
    if not is_of_broken_backend(name) then read_flat({ [name] = value }, user_file.path or "") end
  end
  for i, name in ipairs(plain.sorted_keys(slots)) do
    local slot, value, source = slots[name], resolve(name)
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

--- Writes the settings that are not at their defaults to a file, which is private if any is secret.
---@param path string
function functions.save(path)
  local values, has_secrets = {}, false
  for _, setting in ipairs(functions.describe()) do
    if setting.source ~= "default" then
      values[setting.name], has_secrets = setting.value, has_secrets or setting.is_secret or false
    end
  end
  require("kiln.base.config.file").write(path, values, has_secrets)
end

--- Assigns some settings: all, or if any is wrong, none.
---@param values table
---@param source string
function M.assign_all(values, source)
  for name, value in pairs(read_all(values, source)) do
    assign(name, value)
  end
end

--- The same, for those in a file.
---@param path string
function functions.load(path)
  M.assign_all(require("kiln.base.config.file").read(path), path)
end

M.declare(require "kiln.base.config.builtin")

---@class kiln.Config
---@field cache_dir string
---@field cache boolean
---@field salt string
---@field compile "auto"|"never"
---@field tune "auto"|"never"
---@field progress boolean
---@field trace string?
---@field max_size number
---@field max_entries integer
---@field jobs integer
---@field memory number
---@field timeout number
---@field idle number
---@field watch boolean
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
