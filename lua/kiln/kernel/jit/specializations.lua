-- A specialisation: all that one variant of a kernel assumes of its arguments, as plain data.
local classes = require "kiln.kernel.jit.classes"
local definitions = require "kiln.kernel.jit.definitions"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local plain = require "kiln.base.plain"

local M = {}

local FORMAT = 1
local FIELD_ORDER = { "format", "kernel", "variants", "name", "type", "multiple_of_16", "null" }

--- JSON would round a number, so `number` is text, with LL or ULL after a 64-bit integer.
---@class kiln.Assumption
---@field name string
---@field type? string
---@field multiple_of_16? true
---@field null? true
---@field value? string|boolean
---@field number? string

---@alias kiln.Specialization kiln.Assumption[]

---@param parameter kiln.JitParameter
---@param class table
---@param value any
---@return kiln.Assumption
local function assumption(parameter, class, value)
  local is_number = type(value) == "number" or type(value) == "cdata"
  local made = {
    name = parameter.name,
    type = class.type,
    multiple_of_16 = class.multiple_of_16,
    null = class.null,
  }
  made.number = is_number and (type(value) == "cdata" and tostring or plain.digits)(value) or nil
  if not is_number then made.value = value end
  return made
end

---@param parameter kiln.JitParameter
---@param value any
---@param place kiln.JitPlace
---@return kiln.Assumption
local function of_constant(parameter, value, place)
  classes.of_constant(parameter, value)
  local float = classes.float_type(value)
  if not parameter.family then
    return assumption(parameter, { type = float }, float and tonumber(value) or value)
  end
  local class = classes.of_argument(parameter, value, place)
  return assumption(
    parameter,
    parameter.family.any,
    classes.passes[classes.sort_of(class.type)](value)
  )
end

--- Lua has one type of number, so a kernel that took 0.5 as a float would take 2.0 as an integer.
---@param definition kiln.JitDefinition
---@param parameter kiln.JitParameter
---@param value number
local function refuse_fraction(definition, parameter, value)
  local format = '%s: declare a type for \'%s\', as in { "%s", type = "fp32" }: '
    .. "%s is no integer of 64 bits, and without one, 2.0 would be taken for the integer 2"
  errors.raise("usage", format, definition.name, parameter.name, parameter.name, value)
end

---@param definition kiln.JitDefinition
---@param values any[] one for each parameter; a string is a mock
---@param place kiln.JitPlace
---@return kiln.Specialization
function M.of_values(definition, values, place)
  local list = {}
  for i, parameter in ipairs(definition.parameters) do
    local value = values[i]
    local is_untyped = type(value) == "number"
      and not (parameter.family or definition.target.divides_truly)
    if is_untyped and classes.of_argument(parameter, value, place).type == "fp32" then
      refuse_fraction(definition, parameter, value)
    end
    if parameter.constant then
      list[i] = value ~= definitions.UNSET and of_constant(parameter, value, place)
        or { name = parameter.name }
    else
      local class = (type(value) == "string" and classes.of_mock or classes.of_argument)(
        parameter,
        value,
        place
      )
      list[i] = assumption(parameter, class, class.value)
    end
  end
  return list
end

---@param text string
---@return ffi.cdata*?
local function wide_integer(text)
  local sign, digits, suffix = text:match "^(%-?)(%d+)(U?LL)$"
  if not digits then return nil end
  local value = ffi.new(suffix == "LL" and "int64_t" or "uint64_t") ---@type any
  for digit in digits:gmatch "." do
    value = value * 10 + tonumber(sign .. digit)
  end
  return value
end

--- The value that it fixes, if any.
---@param assumed kiln.Assumption
---@return any
function M.value(assumed)
  if not assumed.number then return assumed.value end
  return wide_integer(assumed.number) or tonumber(assumed.number)
end

---@param definition kiln.JitDefinition
---@param list kiln.Specialization[]
---@return string
function M.encode(definition, list)
  local record = { format = FORMAT, kernel = definition.name, variants = list }
  return require("dkjson").encode(record, { keyorder = FIELD_ORDER }) --[[@as string]]
end

--- A saved assumption as this parameter could have made it, or nil.
---@param parameter kiln.JitParameter
---@param saved any
---@return kiln.Assumption?
local function revive(parameter, saved)
  if type(saved) ~= "table" or saved.name ~= parameter.name then return nil end
  local value = M.value(saved)
  if parameter.is_option and value == nil then return { name = saved.name } end
  if parameter.constant then
    local is_float = saved.type == "fp32" or saved.type == "fp64"
    if is_float then value = ffi.new(saved.type == "fp32" and "float" or "double", value) end
    return of_constant(parameter, value, { kind = "host", tree = {}, futures = {} })
  end
  local family = classes.family(saved.type)
  local class = saved.multiple_of_16 and family.multiple
    or (saved.null or value == false) and family.none
    or value and family.one
    or family.any
  return (parameter.family or family) == family and assumption(parameter, class, class.value) or nil
end

---@param definition kiln.JitDefinition
---@param text string
---@return kiln.Specialization[]
function M.decode(definition, text)
  local record, reason = require("kiln.base.json").read_saved(text) ---@type any, any
  if not record or record.format ~= FORMAT or type(record.variants) ~= "table" then
    errors.raise(
      "usage",
      "preload takes the JSON that kernel:save() gives: %s",
      reason or "this is something else"
    )
  elseif record.kernel ~= definition.name then
    errors.raise(
      "usage",
      "these specialisations are of '%s', not of '%s'",
      record.kernel,
      definition.name
    )
  end
  local list = {}
  for i, saved in ipairs(record.variants) do
    list[i] = {}
    for j = 1, math.max(#definition.parameters, type(saved) == "table" and #saved or 0) do
      local parameter = definition.parameters[j]
      local ok, assumed = pcall(function()
        return revive(parameter, saved[j])
      end)
      list[i][j] = ok and assumed
        or errors.raise(
          "usage",
          "specialisation %d does not fit parameter %d of %s",
          i,
          j,
          definition.name
        )
    end
  end
  return list
end

return M
