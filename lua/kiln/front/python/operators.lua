-- Describes a kernel's parameters for core/python/kiln/_operators.py, which makes a schema of them.
local ffi = require "ffi"

local M = {}

local KINDS =
  { int = "integer", uint = "integer", bool = "boolean", float = "float", complex = "complex" }

---@class kiln.PythonParameter
---@field name string
---@field kind? "pointer"|"integer"|"float"|"complex"|"boolean"
---@field constant boolean
---@field is_read_only? boolean whether it is declared as a pointer to const
---@field default any
---@field is_optional boolean whether its default is a null pointer, which is None in Python

---@param parameter kiln.JitParameter
---@return string? kind nil if the parameter's type is not declared
local function kind_of(parameter)
  local family = parameter.family
  if family and family.is_pointer or ffi.istype("void *", parameter.default) then
    return "pointer"
  end
  if family and family.dtype then return KINDS[family.dtype.class] end
  if ffi.istype("double", parameter.default) then return "float" end
  return nil
end

--- Lists the parameters that a caller gives, which are all but those that tuning chooses.
---@param kernel kiln.JitKernel
---@return kiln.PythonParameter[]
function M.parameters_of(kernel)
  local class = getmetatable(kernel)
  local definition = (class.tuned or class).state.definition ---@type kiln.JitDefinition
  local roles = class.tuned and class.tuned.roles or {}
  local list = {}
  for i = 1, definition.count do
    local parameter = definition.parameters[i]
    if roles[i] ~= "chosen" then
      table.insert(list, {
        name = parameter.name,
        kind = kind_of(parameter),
        constant = parameter.constant,
        is_read_only = parameter.family and parameter.family.read_only,
        default = parameter.default,
        is_optional = ffi.istype("void *", parameter.default),
      })
    end
  end
  return list
end

return M
