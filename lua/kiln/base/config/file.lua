-- Settings files: Lua assignments, such as `jobs = 4` and `cpp = { compiler = "clang++" }`.
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local plain = require "kiln.base.plain"

local M = {}

--- In a file, `cpp.compiler = "x"` makes the group `cpp`. A word that was meant to be quoted makes
--- one too, and is caught for being empty.
---@param values table
---@param name string
---@return table
local function new_group(values, name)
  values[name] = setmetatable({}, { word = name })
  return values[name]
end

---@param values table
---@param path string
local function refuse_bare_words(values, path)
  for name, value in pairs(values) do
    local group = type(value) == "table" and getmetatable(value)
    if group and not next(value) then
      errors.raise("usage", '%s: put quotes around the text "%s"', path, group.word)
    elseif
      type(value) == "table"
      and type(name) == "string"
      and not (group and group.word ~= name)
    then
      refuse_bare_words(value, path)
    end
  end
end

--- What a file assigns or returns. It runs with no library, so it can do nothing else.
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
  refuse_bare_words(values, path)
  return type(result) == "table" and result or values
end

--- A value as a file would have it.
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

---@param path string
---@param values table<string, any> by full name
---@param is_private boolean
function M.write(path, values, is_private)
  local lines = {}
  for i, name in ipairs(plain.sorted_keys(values)) do
    lines[i] = ("%s = %s\n"):format(name:gsub("%-", "_"), M.literal(values[name]))
  end
  files.write(path, table.concat(lines), is_private)
end

return M
