-- The source of a kiln.jit variant, in any of the C-like languages.
local kiln = require "kiln"
local sources = require "kiln.plugins.lib.source"

local M = {}

-- A long has 64 bits in all of them, and none needs a header for these.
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

local GENERATED = '#line 1 "the code around the kernel"'

--- How one language differs.
---@class kiln.JitDialect
---@field types table<string, string> those that it has, beside the usual
---@field headers? table<string, string> that a type needs
---@field memory? string the qualifier of what a pointer points to
---@field prelude string defines program_id and the rest
---@field aligned? string a format of a pointer's name and type
---@field multiple string a format of an integer's name

--- The name of a type's numbers, and whether it is a pointer and a read-only one.
---@param text string
---@return string
---@return boolean
---@return boolean
function M.element(text)
  if text:find "<" then kiln.fail("usage", "only Triton's kernels take a %s", text) end
  return text:match "^%*?k?(.*)$", text:find "^%*" ~= nil, text:find "^%*k" ~= nil
end

--- What a language lacks is a structure, so that arithmetic on its bits does not compile.
---@param dialect kiln.JitDialect
---@param name string
---@return string
local function number_type(dialect, name)
  return dialect.types[name] or TYPES[name] or "struct kiln_" .. name
end

---@param dialect kiln.JitDialect
---@param parameter kiln.JitArgument
---@return string
function M.type_of(dialect, parameter)
  local name, is_pointer, read_only = M.element(parameter.type)
  if not is_pointer then return number_type(dialect, name) end
  return ("%s%s%s *"):format(
    dialect.memory or "",
    read_only and "const " or "",
    number_type(dialect, name)
  )
end

---@param name string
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
  if kind == "cdata" and not tostring(value):find "LL$" then
    return ("((%s)%s)"):format(tostring(value):match "<(%a+)>", literal(name, tonumber(value)))
  end
  local text = kind == "cdata" and tostring(value):gsub("LL", "L")
    or math.abs(value) == math.huge and (value < 0 and "-" or "") .. "kiln_infinity"
    or value == 0 and 1 / value < 0 and "-0.0"
    or (value % 1 == 0 and math.abs(value) < 2 ^ 63 and "%.0f" or "%.17g"):format(value)
  text = text:gsub("^%-9223372036854775808L?$", "-9223372036854775807L - 1")
  return text:find "^%-" and "(" .. text .. ")" or text
end

--- The parameters that a launch passes.
---@param variant kiln.JitVariant
---@return kiln.JitArgument[]
function M.passed(variant)
  local list = {}
  for _, parameter in ipairs(variant.parameters) do
    list[#list + 1] = parameter.passed and parameter or nil
  end
  return list
end

--- A text for each, joined.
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

--- What the body may rely on of one parameter.
---@param dialect kiln.JitDialect
---@param parameter kiln.JitArgument
---@return string
local function premise(dialect, parameter)
  if not parameter.type then return "" end
  local name, full = parameter.name, M.type_of(dialect, parameter)
  local element, is_pointer = M.element(parameter.type)
  local text = ("typedef %s %s_type;"):format(number_type(dialect, element), name)
  if parameter.constant then return text end
  if not parameter.passed then
    return text .. (" %s %s = %s;"):format(full, name, literal(name, parameter.value or 0))
  end
  if not parameter.multiple_of_16 then return text end
  return text
    .. " "
    .. (is_pointer and dialect.aligned or dialect.multiple):gsub("NAME", name):gsub("TYPE", full)
end

--- Headers and structures for the types that C lacks.
---@param dialect kiln.JitDialect
---@param variant kiln.JitVariant
---@return string
local function declarations(dialect, variant)
  local seen = {}
  return M.join(variant.parameters, "", function(parameter)
    local name = parameter.type and M.element(parameter.type)
    if not name or seen[name] then return "" end
    seen[name] = true
    if dialect.types[name] or TYPES[name] then return (dialect.headers or {})[name] or "" end
    return ("struct kiln_%s { %s bits; };\n"):format(name, TYPES["u" .. 8 * kiln.dtype(name).size])
  end)
end

---@param label string
---@param text string
---@return string
local function placed(label, text)
  return sources.placed(label, text) .. "\n\n" .. GENERATED
end

--- Macros for the captured constants, for the constant parameters, and to undo both.
---@param dialect kiln.JitDialect
---@param variant kiln.JitVariant
---@return string
---@return string
---@return string
local function macros(dialect, variant)
  local captured, constants, names = {}, {}, {}
  for name, value in pairs(variant.constants) do
    captured[#captured + 1], names[#names + 1] =
      ("#define %s %s"):format(name, literal(name, value)), "#undef " .. name
  end
  for _, each in ipairs(variant.parameters) do
    if each.constant then
      local value = literal(each.name, each.value)
      -- With no cast, #if can use it.
      local is_plain = not each.type or each.type == "i32" or each.type == "i1"
      value = is_plain and value or ("((%s)%s)"):format(M.type_of(dialect, each), value)
      constants[#constants + 1], names[#names + 1] =
        ("#define %s %s"):format(each.name, value), "#undef " .. each.name
    end
  end
  table.sort(captured)
  table.sort(names)
  return table.concat(captured, "\n"), table.concat(constants, "\n"), table.concat(names, "\n")
end

--- The kernel's request, with a source in which its body is that of a function.
---@param dialect kiln.JitDialect
---@param variant kiln.JitVariant
---@param head string the function's, up to its own parameters
---@param rest string what follows the function
---@return table
function M.request(dialect, variant, head, rest)
  local request = {}
  for field, value in pairs(variant.request) do
    request[field] = value
  end
  local captured, constants, undo = macros(dialect, variant)
  local parameters = M.join(M.passed(variant), ", ", function(parameter)
    return M.type_of(dialect, parameter) .. " " .. parameter.name
  end)
  request.source = table.concat({
    request.header or "",
    GENERATED,
    declarations(dialect, variant),
    dialect.prelude,
    captured,
    M.join(variant.helpers, "\n", function(helper)
      return placed(helper.label, helper.source)
    end),
    ("%s%s%s) {"):format(head, parameters ~= "" and not head:find "%($" and ", " or "", parameters),
    M.join(variant.parameters, "\n", function(parameter)
      return premise(dialect, parameter)
    end),
    constants,
    placed(request.file or "kernel.body", variant.text),
    "}",
    undo,
    rest,
  }, "\n")
  if request.file and variant.text:find "include" then
    request.include_dirs = { request.file:match "^(.*/)", request.include_dirs }
  end
  request.file, request.header = nil, nil
  return request
end

return M
