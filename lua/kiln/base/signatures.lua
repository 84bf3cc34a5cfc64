-- Parses the C signatures that users give for functions and kernels, such as "int (float *x, int)".
-- This module splits a signature into its result and parameters, and the FFI parses each of those.
--
--   signature  = result [name] "(" [parameter {"," parameter}] ")" [";"]
--   parameter  = a C type, with or without a name | "..."
--
-- A signature may also be anything that the FFI takes for a pointer to a function, such as a
-- typedef. The FFI never frees a type and has room for only 65,536, so each text is parsed once.
local ctypes = require "kiln.base.ctypes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"

---@class kiln.util.Signatures
local M = {}

local FLOAT_REGISTERS = 8 -- x86-64 and AArch64 both pass this many floats in registers.

--- A signature's text, in pieces.
---@class kiln.SignatureParts
---@field result string the text before the function's name, or before the parentheses
---@field is_named boolean whether the text had the function's name
---@field list string the parameters as they were written, with their parentheses
---@field parameters string[] each parameter's declaration, trimmed; empty for "(void)"
---@field is_variadic boolean whether the list ends in "...", which is not among `parameters`

---@param list string a parameter list, with its parentheses
---@return string[]
local function split_list(list)
  local declarations = {}
  local text = list:sub(2, -2)
  -- A comma inside parentheses belongs to a function pointer's own parameters.
  local masked = text:gsub("%b()", function(nested)
    return ("_"):rep(#nested)
  end)
  for from, to in masked:gmatch "()[^,%s][^,]*()" do
    declarations[#declarations + 1] = text:sub(from --[[@as integer]], to - 1):match "^(.-)%s*$"
  end
  return declarations
end

--- Splits a signature without asking the FFI, so its types need not have been declared.
---@param text string
---@param name? string the function's name, which is dropped if the signature has it
---@return kiln.SignatureParts? parts nil unless the text is a result and a parameter list
function M.split(text, name)
  local result, list = text:match "^([^()]*)(%b())[%s;]*$"
  if not result then return nil end
  local before_name, last_word = result:match "^(.-)([%w_]+)%s*$"
  local is_named = name ~= nil and last_word == name and before_name:find "%S" ~= nil
  local parameters = split_list(list)
  local is_variadic = parameters[#parameters] == "..."
  if is_variadic or #parameters == 1 and parameters[1] == "void" then table.remove(parameters) end
  return {
    result = is_named and before_name or result,
    is_named = is_named,
    list = list,
    parameters = parameters,
    is_variadic = is_variadic,
  }
end

--- Returns the type that a parameter's declaration gives, and the declaration without the
--- parameter's name. Raises the FFI's error if the declaration is malformed.
---@param declaration string such as "const float *x"
---@return ffi.ctype* ctype
---@return string unnamed such as "const float *"
function M.type_of(declaration)
  local ok, ctype = pcall(ffi.typeof, declaration)
  if ok then return ctype, declaration end
  local unnamed = declaration:gsub("[%w_]+%s*$", "")
  return ffi.typeof(unnamed), unnamed
end

---@param declaration string
---@return kiln.CType? described nil if the FFI cannot parse the declaration by itself
local function try_describe(declaration)
  local ok, ctype = pcall(M.type_of, declaration)
  return ok and ctypes.describe(ctype) or nil
end

---@param text string a signature without a name
---@return boolean
local function takes_function(text)
  local list = text:match "(%b())%s*$" or "()"
  if list:find("%(%s*%*", 2) then return true end
  for _, declaration in ipairs(split_list(list)) do
    local described = try_describe(declaration)
    if described and ctypes.innermost(described).kind == "function" then return true end
  end
  return false
end

---@param text string a signature without a name
---@return ffi.ctype*
local function pointer_to(text)
  local result, list = text:match "^([^()]*)(%b())%s*$"
  local pointer = ffi.typeof(result and result .. "(*)" .. list or text)
  local described = ctypes.describe(pointer)
  local is_function = described.kind == "pointer" and described.element.kind == "function"
  assert(is_function, "it is not a function's type")
  return pointer
end

--- A signature that the FFI has accepted.
---@class kiln.Signature
---@field text string the signature, without the function's name
---@field pointer ffi.ctype* the type of a pointer to such a function
---@field takes_function boolean whether a parameter is a pointer to a function
---@field check? fun(name: string, ...) raises an error for a number that does not fit its
---parameter; kiln.load.calls makes it when it is first needed
---@field shape? kiln.Shape|false what `shape` returned

local parsed = {} ---@type table<string, kiln.Signature> by their text

--- Parses a signature, or raises a usage error that says what is wrong with it.
---@param name string the function's name, which the signature may repeat
---@param text string
---@return kiln.Signature
function M.parse(name, text)
  if parsed[text] then return parsed[text] end
  if type(text) ~= "string" then
    errors.raise("usage", "the signature of %s must be a string", name)
  end
  local parts = text:find(name, 1, true) and M.split(text, name)
  if parts and parts.is_named then return M.parse(name, parts.result .. parts.list) end
  local ok, pointer = pcall(pointer_to, text) ---@type boolean, any
  if not ok then
    local advice = 'write it as "int (int, float *)", and declare other types with ffi.cdef'
    local reason = pointer:gsub("^.-%.lua:%d+: ", "")
    errors.raise("usage", "bad signature '%s' for %s: %s; %s", text, name, reason, advice)
  end
  parsed[text] = { text = text, pointer = pointer, takes_function = takes_function(text) }
  return parsed[text]
end

-- The class of register that passes each kind of type. Other kinds have more complicated rules.
local REGISTERS = {
  void = "void",
  float = "float",
  bool = "integer",
  integer = "integer",
  enum = "integer",
  pointer = "integer",
  reference = "integer",
}

---@param declaration string of a parameter or a result
---@return "void"|"integer"|"float"|nil class nil for what is neither a number nor a pointer
local function register_class(declaration)
  if declaration:find "[*&%[(]" then return "integer" end
  local described = try_describe(declaration)
  if not described or described.name == "long double" then return nil end
  return REGISTERS[described.kind]
end

--- What core/loader/catch.cpp must know to forward a call, and catch its C++ exceptions.
---@class kiln.Shape
---@field integers integer how many parameters are integers or pointers
---@field returns_float boolean
---@field pointer ffi.ctype* the signature, with one more pointer before its parameters

---@param text string
---@return kiln.Shape|false
local function find_shape(text)
  local parts = M.split(text)
  local result_class = parts and register_class(parts.result)
  if not parts or not result_class or parts.is_variadic then return false end
  local counts = { void = 0, integer = 0, float = 0 }
  for _, declaration in ipairs(parts.parameters) do
    local class = register_class(declaration)
    if not class then return false end
    counts[class] = counts[class] + 1
  end
  if counts.float > FLOAT_REGISTERS then return false end
  local forwarded = "void *"
  if counts.integer + counts.float > 0 then
    forwarded = forwarded .. ", " .. table.concat(parts.parameters, ", ")
  end
  return {
    integers = counts.integer,
    returns_float = result_class == "float",
    pointer = pointer_to(("%s (%s)"):format(parts.result, forwarded)),
  }
end

--- Returns a signature's shape, or false if catch.cpp cannot forward such a call.
---@param signature kiln.Signature
---@return kiln.Shape|false
function M.shape(signature)
  if signature.shape == nil then signature.shape = find_shape(signature.text) end
  return signature.shape
end

return M
