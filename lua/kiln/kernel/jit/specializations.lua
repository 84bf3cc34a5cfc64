-- A specialisation is all that one variant of a kernel assumes about its arguments, as plain data.
-- Its hash identifies the variant in a process, and `kernel:save` writes it as JSON:
--
--   saved      = { "format": 1, "kernel": NAME, "variants": [ [ assumption, ... ], ... ] }
--   assumption = { "name": NAME, "type"?: TYPE, "multiple_of_16"?: true, "null"?: true,
--                  "value"?: STRING or BOOLEAN, "number"?: STRING, "items"?: [ item, ... ] }
--   item       = an assumption with no name, for one item of a constant that is a list
--
-- A variant has one assumption for each parameter, in order. A number is saved as text, because
-- readers of JSON round it; the text of a 64-bit integer ends in LL or ULL, and that of a complex
-- number is its two parts with a comma between them.
local classes = require "kiln.kernel.jit.classes"
local definitions = require "kiln.kernel.jit.definitions"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"

local M = {}

local FORMAT = 1
local FIELD_ORDER = { "format", "kernel", "variants", "name", "type", "multiple_of_16", "null" }

--- What a variant assumes about one argument.
---@class kiln.Assumption
---@field name? string the parameter's; an item has none
---@field type? string
---@field multiple_of_16? true
---@field null? true
---@field value? string|boolean the argument's value, if that is known and is no number
---@field number? string the argument's value, if that is a known number
---@field items? kiln.Assumption[] the argument's items, if it is a constant list

---@alias kiln.Specialization kiln.Assumption[]

--- Returns a number's text, from which `value` gets the number back exactly.
---@param number any a Lua number or an FFI number
---@return string
function M.text_of(number)
  if ranges.is_int64(number) then return tostring(number) end
  if ranges.is_complex(number) then
    return plain.digits(number.re) .. "," .. plain.digits(number.im)
  end
  return plain.digits(tonumber(number) or 0)
end

---@param parameter { name: string? }
---@param class table the argument's class, or a table with only a `type`
---@param value any the argument's value, or nil if the variant does not know it
---@return kiln.Assumption
local function new_assumption(parameter, class, value)
  local assumption = {
    name = parameter.name,
    type = class.type,
    multiple_of_16 = class.multiple_of_16,
    null = class.null,
  }
  if type(value) == "number" or type(value) == "cdata" then
    assumption.number = M.text_of(value)
  else
    assumption.value = value
  end
  return assumption
end

--- Returns the assumption that fixes a constant of no declared type, which has been checked.
---@param name string?
---@param value any
---@return kiln.Assumption
function M.of_untyped(name, value)
  if classes.is_null(value) then return { name = name, null = true } end
  if type(value) ~= "table" then
    local own_type = classes.float_type(value) or classes.complex_type(value)
    return new_assumption({ name = name }, { type = own_type }, value)
  end
  local items = {}
  for i = 1, #value do
    items[i] = M.of_untyped(nil, value[i])
  end
  return { name = name, items = items }
end

--- Checks a constant parameter's value, and returns the assumption that fixes it.
---@param parameter kiln.JitParameter
---@param value any
---@param place kiln.JitPlace
---@return kiln.Assumption
local function of_constant(parameter, value, place)
  classes.of_constant(parameter, value)
  if not parameter.family then return M.of_untyped(parameter.name, value) end
  local class = classes.of_argument(parameter, value, place)
  local convert = classes.convert[classes.conversion_for(class.type)]
  return new_assumption(parameter, parameter.family.any, convert(value))
end

--- Raises an error for a fraction whose parameter has no type. Lua has one type of number, so a
--- kernel that took 0.5 as a float would take 2.0 as an integer, and might divide differently.
---@param definition kiln.JitDefinition
---@param parameter kiln.JitParameter
---@param value any
---@param place kiln.JitPlace
local function check_fraction(definition, parameter, value, place)
  if type(value) ~= "number" or parameter.family or definition.target.divides_truly then return end
  if classes.of_argument(parameter, value, place).type ~= "fp32" then return end
  local format = '%s: declare a type for \'%s\', as in { "%s", type = "fp32" }: '
    .. "%s is no integer of 64 bits, and without one, 2.0 would be taken for the integer 2"
  errors.raise("usage", format, definition.name, parameter.name, parameter.name, value)
end

--- Returns the specialisation for a call's arguments.
---@param definition kiln.JitDefinition
---@param values any[] one for each parameter. A type's name is a mock, except for a constant.
---@param place kiln.JitPlace
---@return kiln.Specialization
function M.of_values(definition, values, place)
  local list = {}
  for i, parameter in ipairs(definition.parameters) do
    local value = values[i]
    check_fraction(definition, parameter, value, place)
    if not parameter.constant then
      local classify = type(value) == "string" and classes.of_mock or classes.of_argument
      local class = classify(parameter, value, place)
      list[i] = new_assumption(parameter, class, class.value)
    elseif value == definitions.UNSET then
      list[i] = { name = parameter.name }
    else
      list[i] = of_constant(parameter, value, place)
    end
  end
  return list
end

--- Parses a text such as "-5LL" or "5ULL" exactly. Returns nil for any other text.
---@param text string
---@return ffi.cdata*?
local function parse_int64(text)
  local sign, digits, suffix = text:match "^(%-?)(%d+)(U?LL)$"
  if not digits then return nil end
  local value = ffi.new(suffix == "LL" and "int64_t" or "uint64_t") ---@type any
  for digit in digits:gmatch "." do
    value = value * 10 + tonumber(sign .. digit)
  end
  return value
end

local BOXES = { fp32 = "float", fp64 = "double", complex64 = "complex float" }

--- Returns the constant that an assumption was made from, with its type.
---@param assumption kiln.Assumption
---@return any
local function constant_of(assumption)
  if assumption.null then return ffi.new "void *" end
  local box = BOXES[assumption.type]
  if box then return ffi.new(box, M.value(assumption)) end
  return M.value(assumption)
end

--- Returns the value that an assumption fixes, or nil if it fixes none.
---@param assumption kiln.Assumption
---@return any
function M.value(assumption)
  if assumption.items then
    local items = {}
    for i, item in ipairs(assumption.items) do
      items[i] = constant_of(item)
    end
    return items
  end
  if not assumption.number then return assumption.value end
  local real, imaginary = assumption.number:match "^(.*),(.*)$"
  if real then return ffi.new("complex double", tonumber(real), tonumber(imaginary)) end
  return parse_int64(assumption.number) or tonumber(assumption.number)
end

--- Returns some of a kernel's specialisations as JSON.
---@param definition kiln.JitDefinition
---@param list kiln.Specialization[]
---@return string
function M.encode(definition, list)
  local saved = { format = FORMAT, kernel = definition.name, variants = list }
  return require("kiln.base.json").encode(saved, { order = FIELD_ORDER, keep_bytes = true })
end

--- Makes a saved assumption afresh, since its text may have been edited and will go into source.
--- Returns nil, or raises an error, if no argument of this parameter could have given it.
---@param parameter kiln.JitParameter
---@param saved any
---@return kiln.Assumption?
local function restore_assumption(parameter, saved)
  if type(saved) ~= "table" or saved.name ~= parameter.name then return nil end
  local value = M.value(saved)
  if parameter.is_option and value == nil then return { name = saved.name } end
  if parameter.constant then
    return of_constant(parameter, constant_of(saved), { kind = "host", tree = {}, futures = {} })
  end
  local family = classes.family(saved.type)
  if parameter.family and parameter.family ~= family then return nil end
  local class = family.any
  if saved.multiple_of_16 then
    class = family.multiple
  elseif saved.null or value == false then
    class = family.none
  elseif value then
    class = family.one
  end
  return new_assumption(parameter, class, class.value)
end

---@param definition kiln.JitDefinition
---@param saved any one item of `variants`
---@param index integer its position, for a message
---@return kiln.Specialization
local function restore(definition, saved, index)
  if type(saved) ~= "table" then saved = {} end
  local specialization = {}
  for i = 1, math.max(#definition.parameters, #saved) do
    local ok, assumption = pcall(restore_assumption, definition.parameters[i], saved[i])
    if not (ok and assumption) then
      local format = "specialisation %d does not fit parameter %d of %s"
      errors.raise("usage", format, index, i, definition.name)
    end
    specialization[i] = assumption
  end
  return specialization
end

--- Reads what `encode` wrote, and raises an error unless all of it fits this kernel.
---@param definition kiln.JitDefinition
---@param text string
---@return kiln.Specialization[]
function M.decode(definition, text)
  local saved, reason = require("kiln.base.json").read_saved(text) ---@type any, any
  if not saved or saved.format ~= FORMAT or type(saved.variants) ~= "table" then
    local format = "preload takes the JSON that kernel:save() gives: %s"
    errors.raise("usage", format, reason or "this is something else")
  elseif saved.kernel ~= definition.name then
    local format = "these specialisations are of '%s', not of '%s'"
    errors.raise("usage", format, saved.kernel, definition.name)
  end
  local list = {}
  for i, variant in ipairs(saved.variants) do
    list[i] = restore(definition, variant, i)
  end
  return list
end

return M
