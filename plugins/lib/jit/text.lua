-- Writes the source of a kiln.jit variant in C, C++, CUDA, HIP or OpenCL. The user's text becomes
-- the body of a function, after macros for the constants and statements that tell the compiler what
-- the variant may assume. cpu.lua and gpu.lua supply what differs. The source is part of the cache
-- key, so any change to it builds every kernel again.
local kiln = require "kiln"
local sources = require "kiln.plugins.lib.source"

local M = {}

-- All of those languages have these types without a header, and in all a long has 64 bits.
local TYPES = {
  i8 = "signed char",
  i16 = "short",
  i32 = "int",
  i64 = "long",
  u8 = "unsigned char",
  u16 = "unsigned short",
  u32 = "unsigned",
  u64 = "unsigned long",
  fp32 = "float",
  fp64 = "double",
}
M.TYPES = TYPES

local GENERATED = require("kiln.plugins.lib.source.names").GENERATED

--- How one language differs from the others.
---@class kiln.JitSyntax
---@field types table<string, string> the types that it has beside TYPES
---@field headers? table<string, string> the #include line that a type needs
---@field complex? string declares the complex types, and kiln_complex(re, im), which makes a value
---@field memory? string the qualifier of what a pointer points to
---@field prelude string defines program_id and the rest
---@field aligned? string says that the pointer NAME, of type TYPE, is a multiple of 16
---@field multiple string says the same of an integer

--- Splits a type such as "*kfp32".
---@param text string
---@return string element the type of the number, or of what is pointed to
---@return boolean is_pointer
---@return boolean is_read_only
function M.element(text)
  if text:find "<" then kiln.fail("usage", "only Triton's kernels take a %s", text) end
  return text:match "^%*?k?(.*)$", text:find "^%*" ~= nil, text:find "^%*k" ~= nil
end

--- Returns the type by which the FFI passes a parameter.
---@param parameter kiln.JitArgument
---@return string
function M.ffi_type(parameter)
  local name, is_pointer = M.element(parameter.type)
  return is_pointer and "void *" or kiln.dtype(name).c
end

--- Returns a language's name for a type of number. A type that the language lacks is a structure,
--- so that arithmetic on its bits does not compile.
---@param syntax kiln.JitSyntax
---@param name string
---@return string
local function number_type(syntax, name)
  return syntax.types[name] or TYPES[name] or "struct kiln_" .. name
end

--- Returns a parameter's type in a language.
---@param syntax kiln.JitSyntax
---@param parameter kiln.JitArgument
---@return string
function M.type_of(syntax, parameter)
  local name, is_pointer, read_only = M.element(parameter.type)
  if not is_pointer then return number_type(syntax, name) end
  local qualifiers = (syntax.memory or "") .. (read_only and "const " or "")
  return qualifiers .. number_type(syntax, name) .. " *"
end

--- Returns the digits of a Lua number or a 64-bit integer, with every digit that it needs.
---@param value any
---@return string
local function digits_of(value)
  if type(value) == "cdata" then return (tostring(value):gsub("LL", "L")) end
  if value == math.huge then return "kiln_infinity" end
  if value == -math.huge then return "-kiln_infinity" end
  if value == 0 and 1 / value < 0 then return "-0.0" end
  local is_whole = value % 1 == 0 and math.abs(value) < 2 ^ 63
  return (is_whole and "%.0f" or "%.17g"):format(value)
end

--- Returns a constant's value as code. A string is code already, and must fit in a #define.
---@param name string the constant's, for a message
---@param value any
---@return string
local function literal(name, value)
  local kind = type(value)
  if kind == "boolean" then return value and "1" or "0" end
  if kind == "string" and (value:find "%c" or value:find "\\%s*$") then
    kiln.fail("usage", "the constant %s must be one line of text", name)
  elseif kind == "string" then
    return value
  end
  if kiln.util.ranges.is_complex(value) then
    return ("kiln_complex(%s, %s)"):format(literal(name, value.re), literal(name, value.im))
  end
  if kind == "cdata" and not kiln.util.ranges.is_int64(value) then
    local float_type = kiln.util.ctypes.describe(value).name
    return ("((%s)%s)"):format(float_type, literal(name, tonumber(value)))
  end
  -- C has no literal for the least long, since its magnitude does not fit one.
  local text = digits_of(value):gsub("^%-9223372036854775808L?$", "-9223372036854775807L - 1")
  return text:find "^%-" and "(" .. text .. ")" or text
end

--- Returns the parameters that a launch passes.
---@param variant kiln.JitVariant
---@return kiln.JitArgument[]
function M.passed(variant)
  local list = {}
  for _, parameter in ipairs(variant.parameters) do
    if parameter.passed then table.insert(list, parameter) end
  end
  return list
end

--- Makes a text of each item in a list, and joins the texts.
---@param list any[]
---@param separator string
---@param text_of fun(item: any, index: integer): string
---@return string
function M.join(list, separator, text_of)
  local texts = {}
  for i, item in ipairs(list) do
    texts[i] = text_of(item, i)
  end
  return table.concat(texts, separator)
end

--- Returns the statements about one parameter that come before the body: a typedef for NAME_type,
--- and then its known value, or that it is a multiple of 16.
---@param syntax kiln.JitSyntax
---@param parameter kiln.JitArgument
---@return string
local function assumptions(syntax, parameter)
  if not parameter.type then return "" end
  local name = parameter.name
  local full = M.type_of(syntax, parameter)
  local element, is_pointer = M.element(parameter.type)
  local text = ("typedef %s %s_type;"):format(number_type(syntax, element), name)
  if parameter.constant then return text end
  if not parameter.passed then
    return text .. (" %s %s = %s;"):format(full, name, literal(name, parameter.value or 0))
  end
  if not parameter.multiple_of_16 then return text end
  local hint = is_pointer and syntax.aligned or syntax.multiple
  return text .. " " .. hint:gsub("NAME", name):gsub("TYPE", full)
end

--- Whether a variant has a parameter or a constant that is complex.
---@param variant kiln.JitVariant
---@return boolean
local function has_complex(variant)
  for _, parameter in ipairs(variant.parameters) do
    if parameter.type and parameter.type:find "complex" then return true end
  end
  for _, value in pairs(variant.constants) do
    if kiln.util.ranges.is_complex(value) then return true end
  end
  return false
end

--- Returns the headers and structures for those of the variant's types that C lacks.
---@param syntax kiln.JitSyntax
---@param variant kiln.JitVariant
---@return string
local function declarations(syntax, variant)
  local seen = {}
  local complex = has_complex(variant) and syntax.complex or ""
  return complex
    .. M.join(variant.parameters, "", function(parameter)
      local name = parameter.type and M.element(parameter.type)
      if not name or seen[name] then return "" end
      seen[name] = true
      if syntax.types[name] or TYPES[name] then return (syntax.headers or {})[name] or "" end
      local part = kiln.dtype(name).part
      if part then
        return ("struct kiln_%s { %s real, imag; };\n"):format(name, TYPES[part.name])
      end
      return ("struct kiln_%s { %s bits; };\n"):format(
        name,
        TYPES["u" .. 8 * kiln.dtype(name).size]
      )
    end)
end

--- Returns a user's text between #line directives, so that errors in it name its own lines.
---@param label string
---@param text string
---@return string
local function placed(label, text)
  return sources.placed(label, text) .. "\n\n" .. GENERATED
end

--- Returns the directives that make the variant's constants macros.
---@param syntax kiln.JitSyntax
---@param variant kiln.JitVariant
---@return string captured defines the captured constants, which the helpers see too
---@return string constants defines the constant parameters
---@return string undo undefines both kinds, so that they cannot break the code after the body
local function macros(syntax, variant)
  local captured, constants, undo = {}, {}, {}
  for name, value in pairs(variant.constants) do
    table.insert(captured, ("#define %s %s"):format(name, literal(name, value)))
    table.insert(undo, "#undef " .. name)
  end
  for _, each in ipairs(variant.parameters) do
    if each.constant then
      local value = literal(each.name, each.value)
      -- An int needs no cast, and without one #if can use it.
      local is_plain = not each.type or each.type == "i32" or each.type == "i1"
      if not is_plain then value = ("((%s)%s)"):format(M.type_of(syntax, each), value) end
      table.insert(constants, ("#define %s %s"):format(each.name, value))
      table.insert(undo, "#undef " .. each.name)
    end
  end
  table.sort(captured)
  table.sort(undo)
  return table.concat(captured, "\n"), table.concat(constants, "\n"), table.concat(undo, "\n")
end

--- Returns a variant's request, whose source has the kernel's text as the body of a function.
---@param syntax kiln.JitSyntax
---@param variant kiln.JitVariant
---@param head string the function's declaration, up to the kernel's own parameters
---@param rest string what follows the function
---@return table
function M.request(syntax, variant, head, rest)
  local request = {}
  for field, value in pairs(variant.request) do
    request[field] = value
  end
  local captured, constants, undo = macros(syntax, variant)
  local parameters = M.join(M.passed(variant), ", ", function(parameter)
    return M.type_of(syntax, parameter) .. " " .. parameter.name
  end)
  if parameters ~= "" and not head:find "%($" then parameters = ", " .. parameters end
  request.source = table.concat({
    request.header or "",
    GENERATED,
    declarations(syntax, variant),
    syntax.prelude,
    captured,
    M.join(variant.helpers, "\n", function(helper)
      return placed(helper.label, helper.source)
    end),
    head .. parameters .. ") {",
    M.join(variant.parameters, "\n", function(parameter)
      return assumptions(syntax, parameter)
    end),
    constants,
    placed(request.file or "kernel.body", variant.text),
    "}",
    undo,
    rest,
  }, "\n")
  -- The text has been taken out of its file, and must still find the headers beside that file.
  if request.file and variant.text:find "include" then
    request.include_dirs = { request.file:match "^(.*/)", request.include_dirs }
  end
  request.file = nil
  request.header = nil
  return request
end

return M
