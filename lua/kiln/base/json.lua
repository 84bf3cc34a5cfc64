-- Writes JSON that is exact, and the same for equal values, so that it can be compared, hashed and
-- kept in version control. dkjson reads JSON and quotes strings for kiln. Its own writer will not
-- do: it rounds numbers to 14 digits, orders keys differently in each process, and takes a table
-- such as { n = 3 } for an array of three nulls.
local core = require "kiln.base.core"
local dkjson = require "dkjson"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local plain = require "kiln.base.plain"

---@class kiln.util.Json
local M = {}

---@class kiln.JsonOptions
---@field indent? boolean whether to put each field of an object on a line of its own
---@field order? string[] the keys to write first, in this order; the others follow, sorted
---@field keep_bytes? boolean whether to keep bytes that are not UTF-8, in place of U+FFFD
---@field format? fun(value: any): string? is asked about each value and each key, and returns its
---JSON text, or nil for the usual text

--- Stands for null where nil cannot, as in an object's field.
M.null = dkjson.null

local OBJECT = { __jsontype = "object" } -- dkjson marks the objects that it reads in the same way.
local SHORT_ARRAY = 10

--- Marks a table to be written as {} if it is empty. An empty table is otherwise written as [].
---@generic T: table
---@param fields T
---@return T fields
function M.object(fields)
  return setmetatable(fields, OBJECT)
end

--- Returns the length of a table that is to be written as an array, or nil for an object. An array
--- may have holes, unless it is long and more than half of it is holes.
---@param value table
---@return integer?
local function array_length(value)
  local length = 0
  local count = 0
  for key in pairs(value) do
    if type(key) ~= "number" or key < 1 or key % 1 ~= 0 then return nil end
    length = math.max(length, key)
    count = count + 1
  end
  if length > SHORT_ARRAY and length > 2 * count then return nil end
  local class = getmetatable(value)
  if length == 0 and type(class) == "table" and class.__jsontype == "object" then return nil end
  return length
end

---@param object table
---@param order string[] the keys that come first
---@return any[]
local function keys_in_order(object, order)
  local keys = {}
  local is_listed = {}
  for _, list in ipairs { order, plain.sorted_keys(object) } do
    for _, key in ipairs(list) do
      if type(object[key]) ~= "nil" and not is_listed[key] then
        is_listed[key] = true
        keys[#keys + 1] = key
      end
    end
  end
  return keys
end

--- JSON has no infinities and no NaN, so they become null.
---@param number number
---@return string
local function number_text(number)
  if number ~= number or math.abs(number) == math.huge then return "null" end
  if plain.is_negative_zero(number) then return "-0.0" end
  return plain.digits(number)
end

local encode

---@param value table
---@param options kiln.JsonOptions
---@param enclosing table[] the tables that are being written, from the outermost to `value`
---@return string
local function table_text(value, options, enclosing)
  local items = {}
  local length = array_length(value)
  if length then
    for i = 1, length do
      items[i] = encode(value[i], options, enclosing)
    end
    return "[" .. table.concat(items, ",") .. "]"
  end
  local before_field = options.indent and "\n" .. ("  "):rep(#enclosing) or ""
  local before_end = options.indent and "\n" .. ("  "):rep(#enclosing - 1) or ""
  for i, key in ipairs(keys_in_order(value, options.order or {})) do
    if type(key) == "boolean" then errors.raise("usage", "JSON cannot have a boolean for a key") end
    local name = encode(tostring(key), options, enclosing)
    items[i] = before_field .. name .. ":" .. encode(value[key], options, enclosing)
  end
  return "{" .. table.concat(items, ",") .. before_end .. "}"
end

---@param value any
---@param options kiln.JsonOptions
---@param enclosing table[] the tables that are being written, outermost first
---@return string
function encode(value, options, enclosing)
  local formatted = options.format and options.format(value)
  if formatted then return formatted end
  local kind = type(value)
  if kind == "nil" or rawequal(value, M.null) then return "null" end
  if kind == "boolean" then return tostring(value) end
  if kind == "number" then return number_text(value) end
  if kind == "string" then
    return dkjson.quotestring(options.keep_bytes and value or core.as_utf8(value))
  end
  if kind ~= "table" then errors.raise("usage", "type '%s' is not supported by JSON", kind) end
  if plain.contains(enclosing, value) then
    errors.raise("usage", "a reference cycle is not supported by JSON")
  end
  table.insert(enclosing, value)
  local text = table_text(value, options, enclosing)
  table.remove(enclosing)
  return text
end

--- Returns plain data as JSON, with sorted keys and with every digit that its numbers need.
---@param value any
---@param options? kiln.JsonOptions
---@return string
function M.encode(value, options)
  return encode(value, options or {}, {})
end

--- Reads JSON into plain tables, which have no metatables. A null becomes nil.
---@param text string
---@return any value nil if the text is malformed
---@return string? reason what is wrong with the text
function M.decode(text)
  local ok, value, _, reason = pcall(dkjson.decode, text, 1, nil, nil)
  if not ok then return nil, "this is something else" end
  return value, reason
end

--- Reads an object or an array from a file's text that a user has kept, and may have edited.
---@param text string
---@return table? saved
---@return string? reason what is wrong with the text
function M.read_saved(text)
  local saved, reason = M.decode(files.as_text(text, "the JSON"))
  if type(saved) == "table" then return saved end
  return nil, reason or "this is something else"
end

return M
