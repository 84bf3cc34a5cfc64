-- Helpers for plain data, which is strings, numbers, booleans and tables of them.
--
-- Values leave Lua in several ways: they are hashed into keys, and stored in records. `fold` is the
-- one walk behind those. It orders a table's keys, limits the depth, and gives each object to a
-- hook, so a format says only how it spells a leaf and a table.
--
-- The canonical form is the spelling that is hashed and stored. `core.encode` takes it, and equal
-- values have equal forms. Keys of the first release are hashes of it, so it must never change.
--
--   form = string | number
--        | { "nil" } | { "true" } | { "false" }
--        | { key's form, value's form, ... }      a table, with its keys in order
--        | { table }                              what a hook gave for an object
--
-- A table's form has an even number of items, so it is never confused with the others.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"

local M = {}

local DEPTH_MAX = 30

--- Orders booleans before numbers and numbers before strings, and false before true.
---@param a any
---@param b any
---@return boolean
local function in_order(a, b)
  if type(a) ~= type(b) then return type(a) < type(b) end
  if type(a) == "boolean" then return b and not a end
  return a < b
end

--- Returns a table's keys, in an order that is the same in every process.
---@generic K
---@param map table<K, any> whose keys are strings, numbers or booleans; any other is an error
---@return K[]
function M.sorted_keys(map)
  local keys = {}
  local order -- Lua's own is much quicker, and serves for keys that are all strings or all numbers.
  for key in pairs(map) do
    local kind = type(key)
    if kind ~= "string" and kind ~= "number" and kind ~= "boolean" then
      errors.raise("usage", "a table with a %s for a key is not plain data", kind)
    end
    keys[#keys + 1] = key
    if kind == "boolean" or kind ~= type(keys[1]) then order = in_order end
  end
  if keys[2] ~= nil then table.sort(keys, order) end
  return keys
end

--- Whether a table has methods. A metatable without any, such as a JSON decoder leaves, does not
--- make a table an object.
---@param value table
---@return boolean
function M.is_object(value)
  local class = getmetatable(value)
  return class ~= nil and (type(class) ~= "table" or class.__index ~= nil)
end

--- Converts a value from its leaves up. Raises an error if it is too deep or has a bad key.
---@param value any
---@param leaf fun(value: any): any converts an object or anything that is not a table, and
---never gives nil for a value in a table
---@param join fun(items: any[]): any converts a table. It gets a new list, in which each key, in
---order, is followed by its converted value.
---@param depth integer how many tables are around the value
---@return any
local function fold(value, leaf, join, depth)
  if type(value) ~= "table" or M.is_object(value) then return (leaf(value)) end
  if depth == DEPTH_MAX then
    errors.raise("limit", "a table holds itself, or is more than %d deep", DEPTH_MAX)
  end
  local keys = M.sorted_keys(value)
  local items = {}
  for i = 1, #keys do
    items[2 * i - 1] = keys[i]
    items[2 * i] = fold(value[keys[i]], leaf, join, depth + 1)
  end
  return join(items)
end

--- Makes a table of what `fold` gives to its `join`.
---@param items any[] keys and values
---@return table
local function rebuild(items)
  local copy = {}
  for i = 1, #items, 2 do
    copy[items[i]] = items[i + 1]
  end
  return copy
end

--- Returns a copy of a value in which each leaf is replaced. Keys are left as they are.
---@param value any
---@param leaf fun(value: any): any gives the replacement for an object, or for what is not a table
---@return any
function M.map(value, leaf)
  return fold(value, leaf, rebuild, 0)
end

---@param value any anything but a plain table
---@return string|number|table
local function canonical_leaf(value)
  local kind = type(value)
  if kind == "string" or kind == "number" then return value end
  if kind == "boolean" or kind == "nil" then return { tostring(value) } end
  if kind == "table" then errors.raise("usage", "an object with methods is not plain data") end
  return errors.raise("usage", "a %s is not plain data", kind)
end

--- Of the keys, only booleans differ from their forms, and those are first in order.
---@param items any[] keys and values
---@return table
local function canonical_table(items)
  local i = 1
  while type(items[i]) == "boolean" do
    items[i] = canonical_leaf(items[i])
    i = i + 2
  end
  return items
end

--- Returns a value's canonical form. Raises an error if the value is not plain data.
---@param value any
---@param replace? fun(object: table): table? gives a list that stands for an object, if it can
---@return string|number|table
function M.canonical(value, replace)
  if not replace then return fold(value, canonical_leaf, canonical_table, 0) end
  local function leaf(each)
    local replacement = type(each) == "table" and replace(each)
    if replacement then return { replacement } end
    return canonical_leaf(each)
  end
  return fold(value, leaf, canonical_table, 0)
end

local BOOLEANS = { ["true"] = true, ["false"] = false }

--- Returns the value that a canonical form came from.
---@param form any
---@param revive? fun(replacement: table): any undoes the `replace` that made the form
---@return any
function M.restore(form, revive)
  if type(form) ~= "table" then return form end
  if #form == 1 and revive and type(form[1]) == "table" then return revive(form[1]) end
  if #form == 1 then return BOOLEANS[form[1]] end
  local value = {}
  for i = 1, #form, 2 do
    value[M.restore(form[i])] = M.restore(form[i + 1], revive)
  end
  return value
end

--- Returns the XXH3-128 digest of plain data, in hexadecimal.
---@param value any plain data; the order of a table's keys does not matter
---@return string
function M.hash(value)
  return core.hex(core.digest(M.canonical(value)))
end

---@param list any[]
---@param value any
---@return boolean
function M.contains(list, value)
  for _, item in ipairs(list) do
    if item == value then return true end
  end
  return false
end

--- Whether `a` is a table with the same keys as `b`, and the same values as `is_same` sees them.
--- Inner tables are compared by identity, and fields that a metatable gives do not count.
---@param a any
---@param b table
---@return boolean
function M.has_same_fields(a, b)
  if type(a) ~= "table" then return false end
  for key, value in next, a do
    if rawget(b, key) ~= value then return false end
    if value == 0 and not M.is_same(value, b[key]) then return false end
  end
  for key in next, b do
    if rawget(a, key) == nil then return false end
  end
  return true
end

--- Whether two values are equal. Plain tables are compared by their contents, at every depth.
---@param a any with no cycle
---@param b any
---@return boolean
function M.is_equal(a, b)
  if type(a) ~= "table" or type(b) ~= "table" or M.is_object(a) then return M.is_same(a, b) end
  for key, value in next, a do
    if not M.is_equal(value, b[key]) then return false end
  end
  for key in next, b do
    if a[key] == nil then return false end
  end
  return true
end

--- Returns a shallow copy of a table, with the same metatable.
---@generic T: table
---@param original T
---@return T
function M.copy(original)
  local copy = {}
  for key, value in pairs(original) do
    copy[key] = value
  end
  return setmetatable(copy, getmetatable(original))
end

--- Returns a copy that shares only objects with the original. Unlike `map`, it accepts any table
--- and keeps its cycles.
---@param value any
---@param copies? table<table, table> the copies made so far, by their originals
---@return any
function M.deep_copy(value, copies)
  if type(value) ~= "table" or M.is_object(value) then return value end
  copies = copies or {}
  if copies[value] then return copies[value] end
  local copy = {}
  copies[value] = copy
  for key, item in pairs(value) do
    copy[key] = M.deep_copy(item, copies)
  end
  return copy
end

--- Returns a number as text, with enough digits to be read back exactly.
---@param number number
---@return string
function M.digits(number)
  local short = ("%.15g"):format(number)
  return tonumber(short) == number and short or ("%.17g"):format(number)
end

--- Returns a value as text for a message. `tostring` would round a number, and would give only the
--- address of an FFI number that is neither a 64-bit integer nor complex.
---@param value any
---@return string
function M.show(value)
  if type(value) == "cdata" and tostring(value):find "^cdata" then
    value = tonumber(value) or value
  end
  return type(value) == "number" and M.digits(value) or tostring(value)
end

--- Whether a value is the number -0, which `==` cannot tell from 0.
---@param value any
---@return boolean
function M.is_negative_zero(value)
  return type(value) == "number" and value == 0 and 1 / value < 0
end

--- Compares two values as `==` does, except that 0 and -0 differ.
---@param a any
---@param b any
---@return boolean
function M.is_same(a, b)
  if a ~= 0 or b ~= 0 then return a == b end
  return 1 / tonumber(a) == 1 / tonumber(b)
end
jit.on(M.is_same)

--- Returns the bytes that pairs of hexadecimal digits stand for.
---@param text string
---@return string
function M.from_hex(text)
  return (text:gsub("%x%x", function(digits)
    return string.char(tonumber(digits, 16))
  end))
end

return M
