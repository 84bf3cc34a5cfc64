-- Plain data: strings, numbers, booleans and tables of them.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"

local M = {}

local DEPTH_MAX = 30

---@param a any
---@param b any
---@return boolean
local function in_order(a, b)
  if type(a) ~= type(b) then return type(a) < type(b) end
  if type(a) == "boolean" then return b and not a end
  return a < b
end

---@generic K
---@param map table<K, any>
---@return K[]
function M.sorted_keys(map)
  local keys = {}
  for key in pairs(map) do
    if type(key) ~= "string" and type(key) ~= "number" and type(key) ~= "boolean" then
      errors.raise("usage", "a table with a %s for a key is not plain data", type(key))
    end
    keys[#keys + 1] = key
  end
  if keys[2] ~= nil then table.sort(keys, in_order) end
  return keys
end

--- A metatable with no methods, such as a JSON decoder leaves, does not make a table an object.
---@param value table
---@return boolean
function M.is_object(value)
  local class = getmetatable(value)
  return class ~= nil and (type(class) ~= "table" or class.__index ~= nil)
end

--- A form of a value that `core.encode` takes, and that is the same for equal values. A table is
--- its keys and values in turn; anything else with no form of its own is a list of one item.
---@param value any
---@param replace? fun(value: table): table? gives a stand-in for an object
---@param depth? integer
---@return string|number|table
function M.canonical(value, replace, depth)
  local kind = type(value)
  if kind == "string" or kind == "number" then return value end
  if kind == "boolean" or kind == "nil" then return { tostring(value) } end
  if kind ~= "table" then errors.raise("usage", "a %s is not plain data", kind) end
  if M.is_object(value) then
    local stand_in = replace and replace(value)
    return { stand_in or errors.raise("usage", "an object with methods is not plain data") }
  end
  depth = (depth or 0) + 1
  if depth > DEPTH_MAX then
    errors.raise("limit", "a table holds itself, or is more than %d deep", DEPTH_MAX)
  end
  local items = {}
  for i, key in ipairs(M.sorted_keys(value)) do
    items[2 * i - 1], items[2 * i] = M.canonical(key), M.canonical(value[key], replace, depth)
  end
  return items
end

local CONSTANTS = { ["true"] = true, ["false"] = false }

--- The value that a canonical form came from.
---@param form any
---@param revive? fun(stand_in: table): any
---@return any
function M.restore(form, revive)
  if type(form) ~= "table" then return form end
  if #form == 1 and revive and type(form[1]) == "table" then return revive(form[1]) end
  if #form == 1 then return CONSTANTS[form[1]] end
  local value = {}
  for i = 1, #form, 2 do
    value[M.restore(form[i])] = M.restore(form[i + 1], revive)
  end
  return value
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

--- Whether `a` is a table with the very keys and values of `b`.
---@param a any
---@param b table
---@return boolean
function M.has_same_fields(a, b)
  if type(a) ~= "table" then return false end
  for key, value in next, a do
    if b[key] ~= value or value == 0 and not M.is_same(value, b[key]) then return false end
  end
  for key in next, b do
    if a[key] == nil then return false end
  end
  return true
end

--- The XXH3-128 digest of plain data, in hexadecimal. The order of a table's keys does not matter.
---@param value any
---@return string
function M.hash(value)
  return core.hex(core.digest(M.canonical(value)))
end

--- A copy of a table's own fields, with its metatable.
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

--- A copy at every depth, which shares only objects with the original.
---@param value any
---@param copies? table<table, table> those made so far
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

--- A number as text, with every digit that it needs.
---@param number number
---@return string
function M.digits(number)
  local short = ("%.15g"):format(number)
  return tonumber(short) == number and short or ("%.17g"):format(number)
end

--- A value for a message, where `tostring` would round a number or give an FFI number's address.
---@param value any
---@return string
function M.show(value)
  local is_narrow = type(value) == "cdata" and not tostring(value):find "LL$"
  value = is_narrow and tonumber(value) or value
  return type(value) == "number" and M.digits(value) or tostring(value)
end

--- Says whether a value is the number -0, which `==` cannot tell from 0.
---@param value any
---@return boolean
function M.is_negative_zero(value)
  return type(value) == "number" and value == 0 and 1 / value < 0
end

--- Whether two values are one, where 0 is not -0.
---@param a any
---@param b any
---@return boolean
function M.is_same(a, b)
  if a ~= 0 or b ~= 0 then return a == b end
  return 1 / tonumber(a) == 1 / tonumber(b)
end
jit.on(M.is_same)

--- The bytes that pairs of hexadecimal digits stand for.
---@param text string
---@return string
function M.from_hex(text)
  return (text:gsub("%x%x", function(digits)
    return string.char(tonumber(digits, 16))
  end))
end

return M
