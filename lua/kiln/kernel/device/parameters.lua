-- Reads the parameters of a GPU kernel from its signature. Besides the FFI's types, a signature may
-- name kiln's element types, such as fp16, and the types of a backend's own language. Those names
-- are replaced before the FFI sees them and are never declared to it, so a type that the user has
-- declared under such a name keeps its meaning.
local ctypes = require "kiln.base.ctypes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local signatures = require "kiln.base.signatures"

local M = {}

local QUALIFIERS = { const = true, volatile = true }
local LANE_NAMES = { "x", "y", "z", "w" }
local CLASSES =
  { pointer = "pointer", float = "float", bool = "integer", integer = "integer", enum = "integer" }

--- What one of a language's own types is made of.
---@class kiln.DeviceType
---@field element string a name that kiln.dtype takes
---@field lanes? integer how many elements a vector has, which are its fields x, y, z and w
---@field alignment? integer that of a vector, in bytes

--- Gives the type that a word means in a backend's language, or nil.
---@alias kiln.DeviceTypes fun(word: string): kiln.DeviceType?

--- One parameter of a GPU kernel.
---@class kiln.Parameter
---@field text string as declared
---@field spelling string its type as the FFI reads it. A pointer to vectors points to their lanes.
---@field type ffi.ctype*
---@field class "pointer"|"integer"|"float"|"other"
---@field size integer in bytes
---@field target? { class: string, size: integer } what it points to, if a number wider than a byte
---@field vector? kiln.DeviceType the vector that it is, or points to
---@field narrow? kiln.Dtype the float that C lacks which it is, points to, or has as its lanes

--- Requires the table of element types, which a signature in plain C does without.
local function dtypes()
  return require "kiln.kernel.dtypes"
end

--- Returns the FFI's name for a vector, and declares it if need be.
---@param vector kiln.DeviceType
---@return string
local function vector_type(vector)
  local dtype = dtypes().get(vector.element)
  local name = ("kiln_%sx%d_%d"):format(dtype.name, vector.lanes, vector.alignment)
  if not pcall(ffi.typeof, name) then
    local fields = table.concat(LANE_NAMES, ", ", 1, vector.lanes)
    local format = "typedef struct __attribute__((aligned(%d))) { %s %s; } %s;"
    ffi.cdef(format:format(vector.alignment, dtype.c, fields, name))
  end
  return name
end

--- Rewrites a declaration for the FFI. A reference or an array becomes the pointer that is passed.
---@param declaration string
---@param types kiln.DeviceTypes?
---@return string
---@return kiln.DeviceType? vector the one that the declaration names
local function respell(declaration, types)
  local before_bounds = declaration:match "^([^(]-)%s*%[.*%]$"
  local text = declaration:gsub("&+", "*")
  local vector
  local has_type = false
  text = (before_bounds or text):gsub("[%w_:]+", function(word)
    if has_type or QUALIFIERS[word] then return nil end
    has_type = true
    if pcall(ffi.typeof, word) then return nil end
    local found = types and types(word) or { element = word }
    local dtype = dtypes().find(found.element)
    vector = found.lanes and found or nil
    local is_pointer = before_bounds or text:find "%*"
    if vector and not is_pointer then return vector_type(vector) end
    return dtype and dtype.c
  end)
  if not before_bounds then return text, vector end
  local ok, _, unnamed = pcall(signatures.type_of, text)
  return ok and unnamed .. " *" or declaration, vector
end

---@param described kiln.CType
---@return "pointer"|"integer"|"float"|"other"
local function class_of(described)
  return described.name ~= "long double" and CLASSES[described.kind] or "other"
end

---@param element kiln.CType? what a parameter points to
---@return { class: string, size: integer }?
local function target_of(element)
  if not element then return nil end
  local class = class_of(element)
  local is_number = class == "integer" or class == "float"
  return is_number and (element.size or 0) > 1 and { class = class, size = element.size } or nil
end

---@param text string the declaration
---@param respelt string the same for the FFI
---@param vector kiln.DeviceType?
---@return kiln.Parameter
local function new_parameter(text, respelt, vector)
  local ctype, spelling = signatures.type_of(respelt)
  local described = ctypes.describe(ctype)
  local element = described.kind == "pointer" and described.element or nil
  if element and element.kind == "pointer" then vector = nil end
  local leaf = element or described
  local dtype = vector and dtypes().find(vector.element)
    or leaf.kind == "struct" and dtypes().of_ctype(leaf)
  return {
    text = text,
    spelling = spelling,
    type = ctype,
    class = class_of(described),
    size = ffi.sizeof(ctype),
    target = target_of(element),
    vector = vector,
    narrow = dtype and not dtype.is_native and dtype or nil,
  }
end

---@param name string
---@param text string
---@param types kiln.DeviceTypes?
---@return kiln.Parameter[]
local function read(name, text, types)
  local parts = type(text) == "string" and signatures.split(text, name)
  if not parts or parts.is_variadic or not parts.result:find "^%s*void%s*$" then
    signatures.parse(name, text) -- This has the better error, for what is no signature at all.
    local format = 'a kernel\'s signature is like "void (float *, int)"; %s has "%s"'
    return errors.raise("usage", format, name, text)
  end
  local parameters = {}
  for i, declaration in ipairs(parts.parameters) do
    local ok, parameter = pcall(new_parameter, declaration, respell(declaration, types))
    if not (ok and parameter.size) then
      local format = "bad signature '%s' for %s: '%s' has no known type with a size; %s"
      errors.raise("usage", format, text, name, declaration, "declare other types with ffi.cdef")
    end
    parameters[i] = parameter
  end
  return parameters
end

local known = {} ---@type table<string, kiln.Parameter[]> by language and signature

--- Returns the parameters of a kernel, which must return void and have no "...". Kernels with one
--- signature share the list, because the FFI never frees a type.
---@param name string the kernel's name
---@param text string its signature
---@param types? kiln.DeviceTypes
---@return kiln.Parameter[]
function M.read(name, text, types)
  local key = ("%s %s"):format(tostring(types), tostring(text))
  known[key] = known[key] or read(name, text, types)
  return known[key]
end

return M
