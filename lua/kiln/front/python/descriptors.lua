-- What Python is told of a Lua value: plain data as it is, and each object's kind and outline.
local artifacts = require "kiln.engine.artifacts"
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local library = require "kiln.load.library"
local plain = require "kiln.base.plain"
local signatures = require "kiln.base.signatures"

local M = {}

local DEPTH_MAX = 25
-- What Lua has no type for, but a pointer may point to.
local POINTED_TO = { ["complex float"] = "c64", complex = "c128", ["long double"] = "fp128" }

--- A number, nothing, or a pointer; nil for what cannot be passed in one word.
---@param text string
---@return table?
local function outline_type(text)
  if text:find "%(%)$" then return { text = text, depth = 1, dtype = "code", is_const = true } end
  local bare = text:match "^[^%[(]*"
  local ok, ctype = pcall(ffi.typeof, bare)
  if not ok then ctype = ffi.typeof((bare:gsub("[%w_]+%s*$", ""))) end
  local name = tostring(ctype):sub(7, -2):gsub("volatile ", "") .. (text:find "%[" and "*" or "")
  local element = name:gsub("^const ", ""):match "^[%w_ ]*[%w_]"
  local dtype = not name:find "%(" and dtypes.find(element:find "^enum " and "int" or element)
  local depth = select(2, name:gsub("[*&]", ""))
  if depth == 0 and not (dtype and dtype.is_native or element == "void") then return nil end
  local is_const = name:find "^const " ~= nil
  local type_name = name:find "%(%)$" and "code" or dtype and dtype.name or POINTED_TO[element]
  return { text = text, depth = depth, dtype = type_name, is_const = is_const }
end

--- The result's type and the parameters'; or nil if there is one that Python cannot pass.
---@param signature string
---@return table[]?
local function outline_types(signature)
  local result, parameters = signature:match "^([^()]*)(%b())%s*$"
  if not result or parameters:find "%.%.%.%s*%)$" then return nil end
  local types = {}
  for text in (result .. "," .. parameters:sub(2, -2):gsub("%b()", "()")):gmatch "[^,%s][^,]*" do
    local outline = outline_type(text:match "^(.-)%s*$")
    if not outline then return nil end
    if not types[1] or outline.dtype or outline.depth > 0 then types[#types + 1] = outline end
  end
  return types
end

local types_by_signature = {} ---@type table<string, table[]?> The FFI never frees a type.

---@param loaded table
---@param state kiln.LibraryState
---@return table
local function outline_library(loaded, state)
  local outline = {}
  for name, given in pairs(state.functions) do
    local text = signatures.parse(name, given).text
    types_by_signature[text] = types_by_signature[text] or outline_types(text)
    local address = library.address(loaded, name)
    outline[name] = { signature = text, address = address, types = types_by_signature[text] }
  end
  return outline
end

--- `narrow` names the parameters to which Triton would pass a Python float as an fp32.
---@param definition kiln.JitDefinition
---@return table
local function outline_jit(definition)
  local outline = { names = {}, defaults = {}, narrow = {} }
  for i = 1, definition.count do
    local parameter = definition.parameters[i]
    local is_narrow = definition.target.divides_truly
      and not (parameter.constant or parameter.family)
    outline.names[i], outline.defaults[parameter.name] = parameter.name, parameter.default
    outline.narrow[#outline.narrow + 1] = is_narrow and parameter.name or nil
  end
  return outline
end

---@param value any
---@return boolean
local function is_kernel(value)
  local class = type(value) == "table" and getmetatable(value)
  return type(class) == "table" and (rawget(value, "launch") or rawget(class, "launch")) ~= nil
end

--- A GPU's module is a library whose members are kernels.
---@param value table
---@return table?
local function outline_module(value)
  local outline = {}
  for name, member in pairs(value) do
    if not (is_kernel(member) and member.module) then return nil end
    outline[name] = false
  end
  return next(outline) and outline
end

---@param value any
---@return string kind
---@return any outline
local function classify(value)
  local class = type(value) == "table" and getmetatable(value)
  if type(class) ~= "table" then return "object" end
  if artifacts.is_artifact(value) then return "artifact", value end
  local state = library.behind(value)
  if state then return "library", outline_library(value, state) end
  if class.state then return "jit", outline_jit(class.state.definition) end
  if class.what == "buffer" then return "buffer" end
  if is_kernel(value) and type(value.launch) == "function" then return "kernel" end
  local module = outline_module(value)
  return module and "library" or "object", module
end

--- An array or structure would be freed under its address.
---@param value any
---@return boolean
local function is_object(value)
  local kind = type(value)
  if kind == "table" then return plain.is_object(value) end
  if kind == "cdata" then
    return not (tonumber(value) or tostring(ffi.typeof(value)):find "%*>$")
  end
  return kind == "function" or kind == "userdata" or kind == "thread"
end

--- A copy of a value with marks in place of its objects, which are added to `objects`.
---@param value any
---@param objects any[]
---@param depth? integer
---@return any
function M.mark(value, objects, depth)
  if is_object(value) then
    local kind, outline = classify(value)
    objects[#objects + 1] = value
    return { ["\0kind"] = kind, index = #objects, outline = outline }
  end
  if type(value) ~= "table" then return value end
  if depth == DEPTH_MAX then
    errors.raise("limit", "a table holds itself, or is more than %d deep", DEPTH_MAX)
  end
  local copy = {}
  for key, item in pairs(value) do
    copy[key] = M.mark(item, objects, (depth or 0) + 1)
  end
  return copy
end

return M
