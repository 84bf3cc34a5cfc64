-- What the FFI knows of a type, and which Lua values it would not convert faithfully.
--
-- `ffi.typeinfo` gives LuaJIT's own record of a type, which lj_ctype.h lays out: `info` has a kind
-- in its top four bits, then flags, and a child's id in its low sixteen. `sib` chains members.
local ffi = require "ffi"
local ranges = require "kiln.base.ranges"

local M = {}

local NUMBER, STRUCT, ARRAY, ENUM, ATTRIBUTE, FIELD, BITFIELD = 0, 1, 3, 5, 8, 9, 10
local IS_BOOL, IS_FLOAT, IS_UNSIGNED = 0x8000000, 0x4000000, 0x800000

local typeinfo = rawget(ffi, "typeinfo")

--- The numbers that a type holds: a range, or those of its elements or of its fields.
---@class kiln.Bounds
---@field range? kiln.Range
---@field element? kiln.Bounds
---@field fields? { name: string, bounds: kiln.Bounds? }[]

---@alias kiln.TypeRecord { info: integer, size: integer?, sib: integer?, name: string? }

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

--- A structure's members, or a function's parameters.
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

---@param record kiln.TypeRecord
---@param bits integer
---@return kiln.Bounds?
local function of_number(record, bits)
  if has(record, IS_FLOAT) then return bits == 32 and { range = ranges.FLOAT } or nil end
  if has(record, IS_BOOL) then return { range = ranges.integer(1, false) } end
  return { range = ranges.integer(bits, not has(record, IS_UNSIGNED)) }
end

local bounds_of

--- The fields of a member with no name count as the structure's own.
---@param record kiln.TypeRecord
---@return kiln.Bounds
local function of_struct(record)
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
  if kind == NUMBER then return of_number(record, 8 * record.size) end
  if kind == BITFIELD then return of_number(record, bit.band(bit.rshift(record.info, 8), 127)) end
  if kind == ENUM or kind == ATTRIBUTE or kind == FIELD then return bounds_of(child_of(record)) end
  if kind == STRUCT then return of_struct(record) end
  local element = kind == ARRAY and bounds_of(child_of(record))
  -- A complex number and a vector are arrays that a lone number fills.
  return element and { element = element, range = element.range } or nil
end

--- Nil for a type that changes no number, such as a double or a pointer.
---@param ctype ffi.ctype*
---@return kiln.Bounds?
function M.bounds(ctype)
  return bounds_of(typeinfo(tonumber(ctype)))
end

--- The bounds of a function's parameters, by position.
---@param pointer ffi.ctype* to the function
---@return table<integer, kiln.Bounds>
function M.parameter_bounds(pointer)
  local list = {}
  for i, parameter in ipairs(members_of(child_of(typeinfo(tonumber(pointer))))) do
    list[i] = bounds_of(parameter)
  end
  return list
end

--- The first number in a value that does not fit. A table is read as the FFI reads an initialiser.
---@param bounds kiln.Bounds?
---@param value any
---@return any
function M.misfit(bounds, value)
  if not bounds then return nil end
  if type(value) ~= "table" then
    return bounds.range and not ranges.holds(bounds.range, value) and value or nil
  end
  local first = type(value[0]) == "nil" and 1 or 0
  local is_list = type(value[first]) ~= "nil"
  for i = first, bounds.element and #value or -1 do
    local found = M.misfit(bounds.element, value[i])
    if found then return found end
  end
  for i, field in ipairs(bounds.fields or {}) do
    local found = M.misfit(field.bounds, value[is_list and first + i - 1 or field.name])
    if found then return found end
  end
  return nil
end

return M
