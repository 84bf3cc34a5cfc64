-- Turns an epilogue into statements of one typed operation each. Every conversion is written out,
-- so that no language's own rules of arithmetic apply.
local core = require "kiln.base.core"
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"
local expressions = require "kiln.kernel.template.expressions"
local ffi = require "ffi"
local plain = require "kiln.base.plain"

local M = {}

-- These are of x, y and z, and so the same in every dialect. Those of fractions take x as a float.
local DEFINED = {
  abs = "where(x < 0, -x, x + 0)",
  min = "where(x < y or x != x, x, y)",
  max = "where(x > y or x != x, x, y)",
  clamp = "min(max(x, y), z)",
  relu = "where(x < 0, 0, x)",
  ceil = "-floor(-x)",
  round = "floor(x) + (x - floor(x) > 0.5 or x - floor(x) == 0.5 and floor(x) != 2 * floor(x / 2))",
  sigmoid = "1 / (1 + exp(-x))",
  silu = "x * sigmoid(x)",
  gelu = "0.5 * x * (1 + erf(x * 0.7071067811865476))",
  -- Near 0 the usual formula loses its digits. This Padé approximant is good to 2^-52 there.
  tanh = [[where(abs(x) < 0.5,
    x * ((135135 + x * x * (17325 + x * x * (378 + x * x)))
      / (135135 + x * x * (62370 + x * x * (3150 + x * x * 28)))),
    1 - 2 / (exp(2 * x) + 1))]],
}
local OF_FRACTIONS = { round = true, sigmoid = true, silu = true, gelu = true, tanh = true }
local PRIMITIVES = { exp = 1, log = 1, sqrt = 1, erf = 1, floor = 1, where = 3 }
local COMPARISONS = { ["<"] = 1, ["<="] = 1, [">"] = 1, [">="] = 1, ["=="] = 1, ["!="] = 1 }

--- Code with a type. A literal has none until it is used.
---@class kiln.Term
---@field type string
---@field code? string
---@field number? number

---@class kiln.EpilogueWriter
---@field dialect kiln.TemplateDialect
---@field float string the type of fractions
---@field let fun(type: string, code: string): string adds a variable

---@param writer kiln.EpilogueWriter
---@param kind string
---@param code string
---@return kiln.Term
local function emit(writer, kind, code)
  return { type = kind, code = writer.let(kind, code) }
end

---@param writer kiln.EpilogueWriter
---@param term kiln.Term
---@param kind string
---@return string
local function as(writer, term, kind)
  if kind == "i1" and term.type ~= kind then
    local zero = writer.dialect.number("0", term.type)
    return writer.let(kind, ("%s != %s"):format(as(writer, term, term.type), zero))
  elseif term.number then
    local digits = kind == "i64" and ("%.0f"):format(term.number) or plain.digits(term.number)
    return writer.dialect.number(digits == "-0" and kind ~= "i64" and "-0.0" or digits, kind)
  end
  return term.type == kind and term.code or writer.dialect.cast(term.code, kind)
end

---@param writer kiln.EpilogueWriter
---@param a kiln.Term
---@param b kiln.Term
---@return string
local function common_type(writer, a, b)
  return (a.type == writer.float or b.type == writer.float) and writer.float or "i64"
end

---@param writer kiln.EpilogueWriter
---@param operation string
---@param a kiln.Term
---@param b kiln.Term
---@param c kiln.Term
---@return kiln.Term
local function apply(writer, operation, a, b, c)
  local dialect, float = writer.dialect, writer.float
  if operation == "where" then
    local kind = common_type(writer, b, c)
    local code = dialect.select(as(writer, a, "i1"), as(writer, b, kind), as(writer, c, kind))
    return emit(writer, kind, code)
  elseif operation == "floor" and a.type ~= float then
    return a
  elseif PRIMITIVES[operation] then
    return emit(writer, float, dialect.call(operation, float, as(writer, a, float)))
  elseif operation == "/" then
    return emit(writer, float, dialect.divide(float, as(writer, a, float), as(writer, b, float)))
  end
  local logical = dialect.logic[operation]
  local kind = logical and "i1" or common_type(writer, a, b)
  local code = ("%s %s %s"):format(as(writer, a, kind), logical or operation, as(writer, b, kind))
  return emit(writer, COMPARISONS[operation] and "i1" or kind, code)
end

---@param writer kiln.EpilogueWriter
---@param expression kiln.Expression
---@param terms table<string, kiln.Term>
---@return kiln.Term
local function lower(writer, expression, terms)
  if expression.name then return terms[expression.name] end
  local operation, number, operands = expression.operation, expression.number, {}
  if number then
    local is_whole = expression.is_whole and math.abs(number) <= 2 ^ 53
    return { type = is_whole and "i64" or writer.float, number = number }
  end
  for i, operand in ipairs(expression) do
    operands[i] = lower(writer, operand, terms)
  end
  ---@cast operation string
  if not DEFINED[operation] then return apply(writer, operation, unpack(operands)) end
  local x, y, z = unpack(operands)
  if OF_FRACTIONS[operation] and x.type ~= writer.float then
    if operation == "round" then return x end
    x = emit(writer, writer.float, as(writer, x, writer.float))
  end
  return lower(writer, expressions.parse(DEFINED[operation]), { x = x, y = y, z = z })
end

---@param name string
---@return integer
local function arity_of(name)
  local text = DEFINED[name]
  if text then return text:find "%f[%a]z%f[%A]" and 3 or text:find "%f[%a]y%f[%A]" and 2 or 1 end
  if PRIMITIVES[name] then return PRIMITIVES[name] end
  local hint =
    errors.suggest(name, core.flatten { plain.sorted_keys(DEFINED), plain.sorted_keys(PRIMITIVES) })
  return errors.raise("usage", "there is no function '%s'; %s", name, hint)
end

--- Checks an expression's calls and numbers, and adds the names that it uses to a list.
---@param expression kiln.Expression
---@param names string[]
local function inspect(expression, names)
  local operation, name = expression.operation or "", expression.name
  local is_call = operation:find "^[%a_]" and operation ~= "and" and operation ~= "or"
  if is_call and #expression ~= arity_of(operation) then
    local format = "%s takes %d argument%s, not %d"
    local arity = arity_of(operation)
    errors.raise("usage", format, operation, arity, arity == 1 and "" or "s", #expression)
  elseif expression.number == math.huge then
    errors.raise("usage", "a number is too large")
  end
  if name and not plain.contains(names, name) then names[#names + 1] = name end
  for _, operand in ipairs(expression) do
    inspect(operand, names)
  end
end

---@class kiln.Epilogue
---@field expression kiln.Expression
---@field names string[] that it uses

---@param text any
---@return kiln.Epilogue
function M.read(text)
  if type(text) ~= "string" then
    errors.raise("usage", 'an epilogue is an expression like "relu(value + bias)"')
  end
  local epilogue = { names = {} }
  local ok, failure = pcall(function()
    epilogue.expression = expressions.parse(text)
    inspect(epilogue.expression, epilogue.names)
  end)
  if not errors.is_error(failure) then return ok and epilogue or error(failure, 0) end
  return errors.raise("usage", "in the epilogue '%s': %s", text, failure)
end

--- A term as an integer type, beyond whose range a cast is undefined in C.
---@param writer kiln.EpilogueWriter
---@param term kiln.Term
---@param dtype kiln.Dtype
---@return string
local function saturate(writer, term, dtype)
  local bits, is_float =
    8 * dtype.size - (dtype.class == "int" and 1 or 0), term.type == writer.float
  if bits == 63 and not is_float then return as(writer, term, "i64") end
  local terms = {
    x = term,
    least = {
      type = is_float and term.type or "i64",
      number = dtype.class == "int" and -2 ^ bits or 0,
    },
    limit = { type = (is_float or bits == 64) and writer.float or "i64", number = 2 ^ bits },
  }
  local within =
    lower(writer, expressions.parse "where(x < least, least, where(x < limit, x, 0))", terms)
  local beyond = lower(writer, expressions.parse "x >= limit", terms)
  local most = tostring(bit.rshift(ffi.new("uint64_t") - 1, 64 - bits)):match "%d+"
  local dialect = writer.dialect
  return dialect.select(
    beyond.code,
    dialect.number(most, dtype.name),
    as(writer, within, dtype.name)
  )
end

--- Writes an epilogue's statements, and returns the code of its result.
---@param epilogue kiln.Epilogue
---@param operands table<string, kiln.Term> for each of its names
---@param output string the type that it is stored as
---@param writer { dialect: kiln.TemplateDialect, let: function }
---@return string
function M.write(epilogue, operands, output, writer)
  local float, terms = output == "fp64" and output or "fp32", {}
  for _, operand in pairs(operands) do
    if operand.type == "fp64" and operand.code then float = "fp64" end
  end
  local typed = { dialect = writer.dialect, let = writer.let, float = float }
  for _, name in ipairs(epilogue.names) do
    local operand = operands[name]
    local kind = dtypes.get(operand.type).class == "float" and float or "i64"
    if operand.type == "u64" then
      errors.raise("usage", "an epilogue's integers are i64, and '%s' is u64", name)
    end
    terms[name] = operand.number and { type = kind, number = operand.number }
      or emit(typed, kind, writer.dialect.cast(operand.code, kind))
  end
  local result, dtype = lower(typed, epilogue.expression, terms), dtypes.get(output)
  if dtype.class == "float" then return as(typed, result, float) end
  return dtype.class == "bool" and as(typed, result, "i1") or saturate(typed, result, dtype)
end

return M
