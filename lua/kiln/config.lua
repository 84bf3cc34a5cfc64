-- Settings. Each is declared once, and comes from code, or KILN_<NAME>, or its default.
local errors = require "kiln.errors"
local files = require "kiln.files"

local M = {}

local UNITS = { [""] = 1, k = 2 ^ 10, m = 2 ^ 20, g = 2 ^ 30, t = 2 ^ 40 }
local SWITCHES = { ["1"] = true, ["true"] = true, yes = true, on = true }
for _, word in ipairs { "0", "false", "no", "off" } do
  SWITCHES[word] = false
end

---@param value any
---@param separators string
---@return string[]?
local function words(value, separators)
  if type(value) == "table" then value = table.concat(value, separators:sub(1, 1)) end
  if type(value) ~= "string" then return nil end
  local list = {}
  for word in value:gmatch("[^" .. separators .. "]+") do
    list[#list + 1] = word
  end
  return list
end

--- Each type reads a value, or text for one, and gives nil if it is neither.
---@type table<string, { expects: string, read: fun(value: any): any }>
local TYPES = {
  count = {
    expects = "a whole number from 1",
    read = function(value)
      local number = tonumber(value)
      return number and number >= 1 and number <= 2 ^ 53 and number % 1 == 0 and number or nil
    end,
  },
  seconds = {
    expects = "a number of seconds above 0",
    read = function(value)
      local number = tonumber(value)
      return number and number > 0 and number or nil
    end,
  },
  size = {
    expects = "a size such as 5G or 500 MB",
    read = function(value)
      local amount, unit = tostring(value):lower():match "^%s*([%d.e+]+)%s*([kmgt]?)i?b?%s*$"
      local bytes = tonumber(amount) and math.floor(amount * UNITS[unit])
      return bytes and bytes > 0 and math.min(bytes, 2 ^ 53) or nil
    end,
  },
  switch = {
    expects = "true or false",
    read = function(value)
      return SWITCHES[tostring(value):lower():match "^%s*(.-)%s*$"]
    end,
  },
  path = {
    expects = "a path",
    read = function(value)
      if type(value) ~= "string" or value == "" or value:find "%z" then return nil end
      local home = value:find "^~/" and os.getenv "HOME"
      return files.absolute(home and home .. value:sub(2) or value)
    end,
  },
  names = {
    expects = "a list of names",
    read = function(value)
      return words(value, ",:; \t\r")
    end,
  },
}

TYPES.paths = {
  expects = "a list of paths",
  read = function(value)
    local list = words(value, ":")
    for i, path in ipairs(list or {}) do
      list[i] = TYPES.path.read(path) ---@diagnostic disable-line: need-check-nil
    end
    return list
  end,
}

---@return string
local function default_cache_dir()
  local base, home = os.getenv "XDG_CACHE_HOME" or "", os.getenv "HOME" or ""
  if base:find "^/" then return base .. "/kiln" end
  return home:find "^/" and home .. "/.cache/kiln" or ""
end

---@class kiln.Setting
---@field type string
---@field doc string
---@field default any a value, or a function that gives it when first needed

---@type table<string, kiln.Setting>
local SETTINGS = {
  cache_dir = { type = "path", default = default_cache_dir, doc = "where the cache is" },
  max_size = { type = "size", default = 5 * 2 ^ 30, doc = "the most that the cache holds" },
  max_entries = { type = "count", default = 200000, doc = "the most entries that it holds" },
  jobs = {
    type = "count",
    default = function()
      return require("kiln.machine").cores()
    end,
    doc = "compiles at once, among all users of the cache",
  },
  memory = {
    type = "size",
    default = function()
      return math.floor(require("kiln.machine").memory() * 0.8)
    end,
    doc = "the budget for this process's compiles",
  },
  timeout = { type = "seconds", default = 3600, doc = "for a request that sets none" },
  idle = { type = "seconds", default = 30, doc = "how long the runner outlives its last job" },
  watch = { type = "switch", default = true, doc = "whether to watch what steps read" },
  pass_env = { type = "names", default = {}, doc = "variables that every step gets, keyed" },
  secret_env = { type = "names", default = {}, doc = "the same, but unkeyed and unlogged" },
  plugin_path = { type = "paths", default = {}, doc = "folders to find backends in" },
  max_libraries = { type = "count", default = 10000, doc = "the most libraries loaded at once" },
}

local from_code, from_variables, defaults = {}, {}, {}

---@param name string
---@return kiln.Setting
local function declaration(name)
  return SETTINGS[name]
    or errors.raise("usage", "kiln has no setting '%s'; %s", name, errors.suggest(name, SETTINGS))
end

---@param name string
---@param value any
---@param source string
---@return any
local function read(name, value, source)
  local kind = TYPES[declaration(name).type]
  local result = kind.read(value)
  if result == nil then
    errors.raise("usage", "%s must be %s, not '%s'", source, kind.expects, value)
  end
  return result
end

---@param name string
---@return any
local function from_environment(name)
  local known = from_variables[name] or { variable = "KILN_" .. name:upper() }
  from_variables[name] = known
  local text = os.getenv(known.variable)
  if text == nil or text == "" then return nil end
  if text ~= known.text then
    known.value, known.text = read(name, text, known.variable), text
  end
  return known.value
end

---@param name string
---@return any
local function default(name)
  if defaults[name] == nil then
    local value = declaration(name).default
    if type(value) == "function" then value = value() end
    defaults[name] = value
  end
  return defaults[name]
end

---@class kiln.Config
---@field cache_dir string
---@field max_size number
---@field max_entries integer
---@field jobs integer
---@field memory number
---@field timeout number
---@field idle number
---@field watch boolean
---@field pass_env string[]
---@field secret_env string[]
---@field plugin_path string[]
---@field max_libraries integer
M.values = setmetatable({}, {
  __index = function(_, name)
    local value = from_code[name]
    if value == nil then value = from_environment(name) end
    if value == nil then value = default(name) end
    return value
  end,
  __newindex = function(_, name, value)
    declaration(name)
    if value ~= nil then value = read(name, value, "the setting " .. name) end
    from_code[name] = value
  end,
})

return M
