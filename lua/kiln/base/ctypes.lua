-- Describes the FFI's types, and finds the Lua numbers that a type would not hold faithfully.
-- LuaJIT documents no reflection, so this is the one module that depends on its internals:
--
-- * `tostring(ctype)` is "ctype<NAME>".
-- * `ffi.typeinfo(id)` gives LuaJIT's record of a type, which lj_ctype.h lays out. Its `info` has a
--   kind in the top four bits, then flags, and the id of a child type in the low sixteen. Its `sib`
--   chains a structure's members or a function's parameters.
local ffi = require "ffi"
local ranges = require "kiln.base.ranges"

---@class kiln.util.Ctypes
local M = {}

-- The kinds of record. An attribute wraps its child, to qualify it or to embed it in a structure.
local NUMBER, STRUCT, POINTER, ARRAY, VOID, ENUM, FUNCTION = 0, 1, 2, 3, 4, 5, 6
local ATTRIBUTE, FIELD, BITFIELD = 8, 9, 10

-- The flags. Different kinds of record give different meanings to one bit.
local IS_CONST = 0x2000000
local IS_BOOL, IS_FLOAT, IS_UNSIGNED = 0x8000000, 0x4000000, 0x800000 -- of a number
local IS_VECTOR, IS_COMPLEX = 0x8000000, 0x4000000 -- of an array
local IS_REFERENCE = 0x800000 -- of a pointer
local IS_UNION = 0x800000 -- of a structure

local QUALIFIER = 1 -- The sort of attribute that has const and volatile flags in its `size`.

local typeinfo = rawget(ffi, "typeinfo")

---@alias kiln.TypeRecord { info: integer, size: integer?, sib: integer?, name: string? }

---@param ctype ffi.ctype*
---@return kiln.TypeRecord
local function record_of(ctype)
  return typeinfo(tonumber(ctype))
end

---@param record kiln.TypeRecord
---@return integer
local function kind_of(record)
  return bit.rshift(record.info, 28)
end

---@param record kiln.TypeRecord
---@param flag integer
---@return boolean
local function has(record, flag)
  return bit.band(record.info, flag) ~= 0
end

---@param record kiln.TypeRecord
---@return kiln.TypeRecord
local function child_of(record)
  return typeinfo(bit.band(record.info, 0xffff))
end

--- Returns a structure's members, or a function's parameters.
---@param record kiln.TypeRecord
---@return kiln.TypeRecord[]
local function members_of(record)
  local members = {}
  while record.sib do
    record = typeinfo(record.sib)
    members[#members + 1] = record
  end
  return members
end

--- Returns the type of an FFI value as LuaJIT spells it, for a message or for `ffi.new`.
---@param value ffi.cdata*|ffi.ctype*|string a value, a type or a declaration
---@return string
function M.name(value)
  return tostring(ffi.typeof(value)):match "^ctype<(.*)>$"
end

--- Whether a value is an FFI type, such as `ffi.typeof` returns, and not an instance of one.
---@param value any
---@return boolean
function M.is_type(value)
  return type(value) == "cdata" and tostring(value):find "^ctype<" ~= nil
end

---@alias kiln.CScalarKind "void"|"bool"|"integer"|"float"|"enum"|"complex"|"vector"
---@alias kiln.CKind kiln.CScalarKind|"array"|"pointer"|"reference"|"struct"|"union"|"function"

--- What a C type is made of. Typedefs are seen through. Do not change it: it is shared.
---@class kiln.CType
---@field kind kiln.CKind
---@field size? integer in bytes; nil if the type is incomplete or of variable length
---@field is_const boolean
---@field name? string of a number, void or a tagged type, such as "uint8_t" or "struct point"
---@field element? kiln.CType what a pointer or reference leads to, or what an array is made of
---@field length? integer the number of elements in an array of fixed length

local FLOAT_NAMES = { [4] = "float", [8] = "double", [16] = "long double" }

---@param record kiln.TypeRecord of a number
---@return kiln.CKind
---@return string name
local function classify_number(record)
  if has(record, IS_BOOL) then return "bool", "bool" end
  if has(record, IS_FLOAT) then return "float", FLOAT_NAMES[record.size] end
  local prefix = has(record, IS_UNSIGNED) and "uint" or "int"
  return "integer", ("%s%d_t"):format(prefix, 8 * record.size)
end

---@param record kiln.TypeRecord of anything but an attribute
---@return kiln.CKind
---@return string? name
local function classify(record)
  local kind = kind_of(record)
  if kind == NUMBER then return classify_number(record) end
  if kind == VOID then return "void", "void" end
  if kind == FUNCTION then return "function" end
  if kind == POINTER then return has(record, IS_REFERENCE) and "reference" or "pointer" end
  if kind == ARRAY and has(record, IS_VECTOR) then return "vector" end
  if kind == ARRAY then return has(record, IS_COMPLEX) and "complex" or "array" end
  local keyword = "enum"
  if kind == STRUCT then keyword = has(record, IS_UNION) and "union" or "struct" end
  return keyword, record.name and keyword .. " " .. record.name
end

---@param record kiln.TypeRecord
---@return kiln.CType
local function describe(record)
  local kind = kind_of(record)
  if kind == ATTRIBUTE then
    local described = describe(child_of(record))
    local is_qualifier = bit.band(bit.rshift(record.info, 16), 0xff) == QUALIFIER
    if is_qualifier and bit.band(record.size, IS_CONST) ~= 0 then described.is_const = true end
    return described
  end
  local described = { is_const = kind ~= FUNCTION and has(record, IS_CONST) }
  described.kind, described.name = classify(record)
  if kind ~= FUNCTION then described.size = record.size end
  if kind == POINTER or kind == ARRAY then described.element = describe(child_of(record)) end
  if kind == ARRAY and record.size then
    described.length = record.size / math.max(described.element.size, 1)
  end
  return described
end

local descriptions = {} ---@type table<integer, kiln.CType> by the type's id

--- Describes the type of an FFI value.
---@param value ffi.cdata*|ffi.ctype*|string a value, a type or a declaration
---@return kiln.CType
function M.describe(value)
  local id = tonumber(ffi.typeof(value)) --[[@as integer]]
  local described = descriptions[id] or describe(typeinfo(id))
  -- A structure that has only been declared may be defined later.
  if described.size then descriptions[id] = described end
  return described
end

--- Returns the type that is left when all pointers, references and arrays are taken off.
---@param described kiln.CType
---@return kiln.CType innermost
---@return integer pointers how many of the layers were pointers or references
function M.innermost(described)
  local pointers = 0
  while described.element and described.kind ~= "complex" and described.kind ~= "vector" do
    if described.kind ~= "array" then pointers = pointers + 1 end
    described = described.element --[[@as kiln.CType]]
  end
  return described, pointers
end

--- The numbers that a type holds: a range, or those of its elements or of its fields.
---@class kiln.Bounds
---@field range? kiln.Range
---@field element? kiln.Bounds
---@field fields? { name: string, bounds: kiln.Bounds? }[]

---@param record kiln.TypeRecord of a number or a bit field
---@param bits integer its width
---@return kiln.Bounds?
local function number_bounds(record, bits)
  if has(record, IS_FLOAT) then return bits == 32 and { range = ranges.FLOAT } or nil end
  if has(record, IS_BOOL) then return { range = ranges.integer(1, false) } end
  return { range = ranges.integer(bits, not has(record, IS_UNSIGNED)) }
end

local bounds_of

--- The fields of an anonymous member count as the structure's own.
---@param record kiln.TypeRecord
---@return kiln.Bounds
local function struct_bounds(record)
  local fields = {}
  for _, member in ipairs(members_of(record)) do
    local kind = kind_of(member)
    if member.name and (kind == FIELD or kind == BITFIELD) then
      fields[#fields + 1] = { name = member.name, bounds = bounds_of(member) }
    elseif kind == ATTRIBUTE then
      for _, field in ipairs(bounds_of(member).fields) do
        fields[#fields + 1] = field
      end
    end
  end
  return { fields = fields }
end

---@param record kiln.TypeRecord
---@return kiln.Bounds?
function bounds_of(record)
  local kind = kind_of(record)
  if kind == NUMBER then return number_bounds(record, 8 * record.size) end
  if kind == BITFIELD then
    local width = bit.band(bit.rshift(record.info, 8), 0x7f)
    return number_bounds(record, width)
  end
  if kind == ENUM or kind == ATTRIBUTE or kind == FIELD then return bounds_of(child_of(record)) end
  if kind == STRUCT then return struct_bounds(record) end
  local element = kind == ARRAY and bounds_of(child_of(record))
  if not element then return nil end
  -- A complex number and a vector are arrays that a lone number fills, so an array has a range too.
  return { element = element, range = element.range }
end

--- Returns the bounds of a type, or nil if it changes no number, as a double or a pointer does not.
---@param ctype ffi.ctype*
---@return kiln.Bounds?
function M.bounds(ctype)
  return bounds_of(record_of(ctype))
end

--- Returns the bounds of a function's parameters, by position. The list has holes.
---@param pointer ffi.ctype* a pointer to the function
---@return table<integer, kiln.Bounds>
function M.parameter_bounds(pointer)
  local list = {}
  for i, parameter in ipairs(members_of(child_of(record_of(pointer)))) do
    list[i] = bounds_of(parameter)
  end
  return list
end

--- Returns the first number in a value that is out of bounds, or nil if all fit.
---@param bounds kiln.Bounds?
---@param value any a number, or a table that is read as the FFI reads an initialiser
---@return any
function M.misfit(bounds, value)
  if not bounds then return nil end
  if type(value) ~= "table" then
    if bounds.range and not ranges.holds(bounds.range, value) then return value end
    return nil
  end
  local first = type(value[0]) == "nil" and 1 or 0
  local is_list = type(value[first]) ~= "nil"
  if bounds.element then
    for i = first, #value do
      local found = M.misfit(bounds.element, value[i])
      if found then return found end
    end
  end
  for i, field in ipairs(bounds.fields or {}) do
    local key = is_list and first + i - 1 or field.name
    local found = M.misfit(field.bounds, value[key])
    if found then return found end
  end
  return nil
end

return M
