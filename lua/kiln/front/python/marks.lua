-- Carries the values that kiln.h has no type for between Python and Lua. The other side is
-- core/python/kiln/_values.py. From Python, such a value comes as a *mark*:
--
--   { ["\0mark"] = "callable", content = the function's number }
--   { ["\0mark"] = "number", content = { a type's name, the number or its two parts } }
--   { ["\0mark"] = "whole_float", content = a whole number that is no integer to a kernel }
--
-- A table may also come with a *form* under the key "\0form", which says what Python needs in order
-- to make the same container again. The form is hidden from Lua, and goes back with that table.
local callables = require "kiln.front.python.callables"
local ffi = require "ffi"
local futures = require "kiln.async.futures"
local plain = require "kiln.base.plain"

local M = {}

local FORM = "\0form"

--- The form of each table that came with one.
M.forms = setmetatable({}, { __mode = "k" }) ---@type table<table, table>

local READERS = { callable = callables.wrap } ---@type table<string, fun(content: any): any>

function READERS.number(content)
  return ffi.new(require("kiln.kernel.dtypes").get(content[1]).c, unpack(content, 2))
end

function READERS.whole_float(content)
  return require("kiln.kernel.jit.classes").whole_float(content)
end

--- Replaces each future in a value by its result, and each mark by what it stands for, in place.
---@param value any
---@return any
function M.resolve(value)
  if type(value) ~= "table" then return value end
  if futures.is_future(value) then return (value:wait()) end
  if plain.is_object(value) then return value end
  if value["\0mark"] then return READERS[value["\0mark"]](value.content) end
  if value[FORM] then
    M.forms[value] = value[FORM]
    value[FORM] = nil
  end
  for key, item in pairs(value) do
    if type(item) == "table" then value[key] = M.resolve(item) end
  end
  return value
end

--- Returns a copy of a table that has a form, with the form in it again, for Python.
---@param original table
---@return table
function M.with_form(original)
  local copy = plain.copy(original)
  copy[FORM] = M.forms[original]
  return copy
end

return M
