-- C function signatures, as FFI types. The FFI never frees a type, so each is made once.
local errors = require "kiln.base.errors"
local ffi = require "ffi"

local M = {}

local FLOAT_REGISTERS = 8

---@class kiln.Signature
---@field text string
---@field pointer ffi.ctype*
---@field takes_function boolean
---@field check? fun(name: string, ...) raises an error for a number that does not fit its parameter
---@field shape? kiln.Shape|false

--- How a call passes through core/loader/catch.cpp.
---@class kiln.Shape
---@field integers integer
---@field returns_float boolean
---@field pointer ffi.ctype* the signature, with a pointer before its parameters

local known = {} ---@type table<string, kiln.Signature>

---@param text string
---@return ffi.ctype*
local function pointer_to(text)
  local result, parameters = text:match "^([^()]*)(%b())%s*$"
  local pointer = ffi.typeof(result and result .. "(*)" .. parameters or text)
  assert(tostring(pointer):find "%(%*%)%(%)", "it is not a function's type")
  return pointer
end

--- The type in a parameter's declaration, which may go on to name it.
---@param declaration string
---@return ffi.ctype*
local function type_of(declaration)
  local ok, ctype = pcall(ffi.typeof, declaration)
  return ok and ctype or ffi.typeof((declaration:gsub("[%w_]+%s*$", "")))
end

---@param text string
---@return boolean
local function takes_function(text)
  local parameters = (text:match "(%b())%s*$" or "()"):sub(2, -2)
  if parameters:find "%(%s*%*" then return true end
  for declaration in parameters:gmatch "[^,]+" do
    local ok, ctype = pcall(type_of, declaration)
    if ok and tostring(ctype):find "%(%)>$" then return true end
  end
  return false
end

---@param name string the function's, for an error
---@param text string
---@return kiln.Signature
function M.parse(name, text)
  if known[text] then return known[text] end
  if type(text) ~= "string" then
    errors.raise("usage", "the signature of %s must be a string", name)
  end
  local result, declared, parameters = text:match "^([^()]-)([%w_]+)%s*(%b())[%s;]*$"
  if declared == name and result:find "%S" then return M.parse(name, result .. parameters) end
  local ok, pointer = pcall(pointer_to, text) ---@type boolean, any
  if not ok then
    local advice = 'write it as "int (int, float *)", and declare other types with ffi.cdef'
    local reason = pointer:gsub("^.-%.lua:%d+: ", "")
    errors.raise("usage", "bad signature '%s' for %s: %s; %s", text, name, reason, advice)
  end
  known[text] = { text = text, pointer = pointer, takes_function = takes_function(text) }
  return known[text]
end

--- Which registers a parameter or result goes in; nil for what is neither a number nor a pointer.
---@param declaration string
---@return "void"|"integer"|"float"|nil
local function class_of(declaration)
  if declaration:find "[*&%[]" then return "integer" end
  local ok, ctype = pcall(type_of, declaration)
  local name = ok and tostring(ctype):gsub("const ", ""):gsub("volatile ", ""):match "<(.*)>" or ""
  if name == "void" then return "void" end
  if name == "float" or name == "double" then return "float" end
  local is_integer = name:find "int%d*_?t?$" or name:find "char$" or name:find "short$"
  local is_scalar = name == "bool"
    or name:find "^enum "
    or (name:find "[*&]" and not name:find "vector")
  local is_aggregate = name:find "^struct " or name:find "^union "
  return (is_scalar or (is_integer and not is_aggregate)) and "integer" or nil
end

--- One parameter of a kernel.
---@class kiln.Parameter
---@field text string as declared
---@field type ffi.ctype*
---@field class "pointer"|"integer"|"float"|"other"
---@field size integer
---@field target? { class: string, size: integer } what it points to, if a number wider than a byte

---@param ctype ffi.ctype*
---@return { class: string, size: integer }?
local function target_of(ctype)
  local name = tostring(ctype):match "^ctype<([%w_ ]+) %*[%a ]*>$"
  local class = name and not name:find "struct " and class_of(name)
  local size = (class == "integer" or class == "float") and ffi.sizeof(name)
  return size and size > 1 and { class = class, size = size } or nil
end

---@param name string the kernel's, for an error
---@param text string
---@return kiln.Parameter[]
function M.parameters(name, text)
  local list, declared = {}, M.parse(name, text).text:match "^%s*void%s*(%b())%s*$"
  if not declared or declared:find "%.%.%.%s*%)" then
    errors.raise(
      "usage",
      'a kernel\'s signature is like "void (float *, int)"; %s has "%s"',
      name,
      text
    )
  end
  for declaration in declared:sub(2, -2):gmatch "[^,%s][^,]*" do
    local ctype, class = type_of(declaration), class_of(declaration) or "other"
    local is_pointer = tostring(ctype):find "%*[%s%a]*>$"
    if class ~= "void" then
      list[#list + 1] = {
        text = declaration,
        type = ctype,
        class = is_pointer and "pointer" or class,
        size = ffi.sizeof(ctype),
        target = target_of(ctype),
      }
    end
  end
  return list
end

---@param text string
---@return kiln.Shape|false
local function find_shape(text)
  local result, parameters = text:match "^([^()]*)(%b())%s*$"
  if not result or not class_of(result) then return false end
  parameters = parameters:sub(2, -2)
  local counts = { void = 0, integer = 0, float = 0 }
  for parameter in parameters:gsub("%b()", "*"):gmatch "[^,]*[^,%s]" do
    local class = class_of(parameter)
    if not class then return false end
    counts[class] = counts[class] + 1
  end
  local rest = counts.integer + counts.float > 0 and ", " .. parameters or ""
  return counts.float <= FLOAT_REGISTERS
    and {
      integers = counts.integer,
      returns_float = class_of(result) == "float",
      pointer = pointer_to(("%s (void *%s)"):format(result, rest)),
    }
end

--- False if no guard can forward such a call.
---@param signature kiln.Signature
---@return kiln.Shape|false
function M.shape(signature)
  if signature.shape == nil then signature.shape = find_shape(signature.text) end
  return signature.shape
end

return M
