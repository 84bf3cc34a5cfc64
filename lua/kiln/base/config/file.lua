-- Reads and writes settings files. A settings file is Lua that assigns settings as globals, or that
-- returns a table of them. It runs with no library, so it can do nothing else.
--
--   jobs = 4
--   cuda.home = "/opt/cuda"   -- or: cuda = { home = "/opt/cuda" }
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local plain = require "kiln.base.plain"

local M = {}

--- Creates a group when a file reads an undefined global, as `cuda.home = "x"` does. The
--- metatable remembers the name under which the group was created.
---@param values table the file's globals
---@param name string
---@return table
local function new_group(values, name)
  values[name] = setmetatable({}, { word = name })
  return values[name]
end

--- Raises an error for text without quotes, as in `compile = never`. Such a word creates a group,
--- which gives itself away by staying empty.
---@param values table
---@param path string
local function check_quotes(values, path)
  for name, value in pairs(values) do
    local group = type(value) == "table" and getmetatable(value)
    if group and not next(value) then
      errors.raise("usage", '%s: put quotes around the text "%s"', path, group.word)
    end
    -- A group under another name than its own is checked under its own, and may form a cycle.
    local is_alias = group and group.word ~= name
    if type(value) == "table" and type(name) == "string" and not is_alias then
      check_quotes(value, path)
    end
  end
end

--- Returns the settings that a file assigns or returns. They are not yet checked.
---@param path string
---@return table
function M.read(path)
  local values = setmetatable({}, { __index = new_group })
  local chunk, reason = load(files.read_text(path), "=settings", "t", values)
  local ok, result = false, reason ---@type boolean, any
  if chunk then
    ok, result = pcall(chunk)
  end
  if not ok then
    local advice = 'settings are written as in Lua: max_size = "5G"'
    errors.raise("usage", "%s%s; %s", path, tostring(result):gsub("^settings", ""), advice)
  end
  setmetatable(values, nil)
  check_quotes(values, path)
  return type(result) == "table" and result or values
end

--- Returns a value as it is written in a settings file.
---@param value any
---@return string
function M.literal(value)
  if type(value) == "number" then return value == math.huge and '"inf"' or plain.digits(value) end
  if type(value) ~= "table" then
    return type(value) == "string" and ("%q"):format(value) or tostring(value)
  end
  local items = {}
  for i, item in ipairs(value) do
    items[i] = M.literal(item)
  end
  return #items == 0 and "{}" or "{ " .. table.concat(items, ", ") .. " }"
end

--- Writes a settings file.
---@param path string
---@param values table<string, any> by full name
---@param is_private boolean whether only its owner may read the file
function M.write(path, values, is_private)
  local lines = {}
  for i, name in ipairs(plain.sorted_keys(values)) do
    lines[i] = ("%s = %s\n"):format(name:gsub("%-", "_"), M.literal(values[name]))
  end
  files.write(path, table.concat(lines), is_private)
end

return M
