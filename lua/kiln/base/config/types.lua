-- The types that a setting can have. A setting may come from Lua or from an environment variable,
-- so each type reads both a Lua value and the text that stands for one.
local core = require "kiln.base.core"
local files = require "kiln.base.files"
local ranges = require "kiln.base.ranges"

local UNITS = { [""] = 1, k = 2 ^ 10, m = 2 ^ 20, g = 2 ^ 30, t = 2 ^ 40 }
local SWITCHES = { ["1"] = true, ["true"] = true, yes = true, on = true }
for _, word in ipairs { "0", "false", "no", "off" } do
  SWITCHES[word] = false
end

--- Reads a list of strings, or text with separators between its words.
---@param value any
---@param separators string the inside of a pattern's character class
---@return string[]?
local function words(value, separators)
  if type(value) == "table" then
    local list, all_words = core.flatten(value)
    local has_only_names = not list[1] and next(value) ~= nil
    if not all_words or has_only_names then return nil end
    return list
  end
  if type(value) ~= "string" then return nil end
  local list = {}
  for word in value:gmatch("[^" .. separators .. "]+") do
    list[#list + 1] = word
  end
  return list
end

--- `read` returns the setting's value, or nil if what it was given is invalid. `expects` completes
--- the error's "must be ...".
---@type table<string, { expects: string, read: fun(value: any): any }>
local TYPES = {
  string = {
    expects = "a string",
    read = function(value)
      return (type(value) == "string" or type(value) == "number") and tostring(value) or nil
    end,
  },
  number = {
    expects = "a number",
    read = function(value)
      local number = tonumber(value)
      return number == number and number or nil -- NaN is not equal to itself.
    end,
  },
  count = {
    expects = "a whole number from 1",
    read = function(value)
      local number = tonumber(value)
      return ranges.is_integer(number, 1) and number or nil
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
      if not tonumber(amount) then return nil end
      local bytes = math.floor(amount * UNITS[unit])
      return bytes > 0 and math.min(bytes, 2 ^ 53) or nil
    end,
  },
  boolean = {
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
  list = {
    expects = "a list of strings",
    read = function(value)
      return words(value, "%s")
    end,
  },
  names = {
    expects = "a list of names",
    read = function(value)
      return words(value, ",:;%s")
    end,
  },
}

TYPES.paths = {
  expects = "a list of paths",
  read = function(value)
    local list = words(value, ":")
    if not list then return nil end
    for i, path in ipairs(list) do
      list[i] = TYPES.path.read(path)
    end
    return list
  end,
}

return TYPES
