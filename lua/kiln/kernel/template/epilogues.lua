-- Writes the code for an epilogue, such as "relu(value + bias)", so that it means the same on every
-- backend. Each operation becomes a statement that sets a typed variable. Every conversion is
-- written out, so that no language's own rules of arithmetic apply.
--
-- An epilogue computes in three types: i64, one floating-point type, and i1 for conditions. A
-- dialect supplies only the operators and PRIMITIVES; the other functions are defined here.
local core = require "kiln.base.core"
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"
local expressions = require "kiln.kernel.template.expressions"
local ffi = require "ffi"
local plain = require "kiln.base.plain"

local M = {}

-- These functions are expressions of their arguments x, y and z.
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

-- These defined functions convert an integer x to floating point first.
local TAKES_FLOAT = { sigmoid = true, silu = true, gelu = true, tanh = true }

-- Each dialect has these functions, with so many arguments.
local PRIMITIVES = { exp = 1, log = 1, sqrt = 1, erf = 1, floor = 1, where = 3 }

local COMPARISONS =
  { ["<"] = true, ["<="] = true, [">"] = true, [">="] = true, ["=="] = true, ["!="] = true }

--- A typed value. It has `code`, or else is a literal `number` that is written where it is used.
---@class kiln.Term
---@field type string
---@field code? string
---@field number? number

---@class kiln.EpilogueWriter
---@field dialect kiln.TemplateDialect
---@field float string the floating-point type: "fp32" or "fp64"
---@field let fun(type: string, code: string): string adds a variable, and returns its name

--- Adds a variable that holds some code's value.
---@param writer kiln.EpilogueWriter
---@param kind string the variable's type
---@param code string
---@return kiln.Term
local function emit(writer, kind, code)
  return { type = kind, code = writer.let(kind, code) }
end

--- Returns the code for a term, converted to a type.
---@param writer kiln.EpilogueWriter
---@param term kiln.Term
---@param kind string
---@return string
local function as(writer, term, kind)
  if kind == "i1" and term.type ~= kind then
    local zero = writer.dialect.number("0", term.type)
    return writer.let(kind, ("%s != %s"):format(as(writer, term, term.type), zero))
  elseif term.number and kind == "i64" then
    return writer.dialect.number(("%.0f"):format(term.number), kind)
  elseif term.number then
    local is_negative_zero = plain.is_negative_zero(term.number)
    return writer.dialect.number(is_negative_zero and "-0.0" or plain.digits(term.number), kind)
  end
  return term.type == kind and term.code or writer.dialect.cast(term.code, kind)
end

--- Returns the type that an operation on two terms is done in.
---@param writer kiln.EpilogueWriter
---@param a kiln.Term
---@param b kiln.Term
---@return string
local function common_type(writer, a, b)
  if a.type == writer.float or b.type == writer.float then return writer.float end
  return "i64"
end

--- Writes an operator or a primitive function, with as many of the three operands as it takes.
---@param writer kiln.EpilogueWriter
---@param operation string
---@param a kiln.Term
---@param b kiln.Term
---@param c kiln.Term
---@return kiln.Term
local function apply(writer, operation, a, b, c)
  local dialect = writer.dialect
  local float = writer.float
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

--- Writes the statements that compute an expression, and returns its value.
---@param writer kiln.EpilogueWriter
---@param expression kiln.Expression
---@param terms table<string, kiln.Term> the value of each name in the expression
---@return kiln.Term
local function lower(writer, expression, terms)
  if expression.name then return terms[expression.name] end
  if expression.number then
    local is_whole = expression.is_whole and math.abs(expression.number) <= 2 ^ 53
    return { type = is_whole and "i64" or writer.float, number = expression.number }
  end
  local operation = expression.operation --[[@as string]]
  local operands = {}
  for i, operand in ipairs(expression) do
    operands[i] = lower(writer, operand, terms)
  end
  if not DEFINED[operation] then return apply(writer, operation, unpack(operands)) end
  local x, y, z = unpack(operands)
  if x.type ~= writer.float then
    if operation == "round" then return x end
    if TAKES_FLOAT[operation] then x = emit(writer, writer.float, as(writer, x, writer.float)) end
  end
  return lower(writer, expressions.parse(DEFINED[operation]), { x = x, y = y, z = z })
end

--- Returns the number of arguments that a function takes, or raises an error if it is unknown.
---@param name string
---@return integer
local function arity_of(name)
  if PRIMITIVES[name] then return PRIMITIVES[name] end
  local definition = DEFINED[name]
  if not definition then
    local names = core.flatten { plain.sorted_keys(DEFINED), plain.sorted_keys(PRIMITIVES) }
    errors.unknown("there is no function", name, names)
  end
  if definition:find "%f[%a]z%f[%A]" then return 3 end
  if definition:find "%f[%a]y%f[%A]" then return 2 end
  return 1
end

--- Checks an expression's calls and numbers, and collects the names that it uses.
---@param expression kiln.Expression
---@param names string[] gets each name once
local function check_expression(expression, names)
  local operation = expression.operation or ""
  local is_call = operation:find "^[%a_]" and operation ~= "and" and operation ~= "or"
  if is_call and #expression ~= arity_of(operation) then
    local arity = arity_of(operation)
    local format = "%s takes %d argument%s, not %d"
    errors.raise("usage", format, operation, arity, arity == 1 and "" or "s", #expression)
  elseif expression.number == math.huge then
    errors.raise("usage", "a number is too large")
  end
  if expression.name and not plain.contains(names, expression.name) then
    table.insert(names, expression.name)
  end
  for _, operand in ipairs(expression) do
    check_expression(operand, names)
  end
end

---@class kiln.Epilogue
---@field expression kiln.Expression
---@field names string[] the names that the expression uses, in order

--- Parses and checks an epilogue.
---@param text any
---@return kiln.Epilogue
function M.read(text)
  if type(text) ~= "string" then
    errors.raise("usage", 'an epilogue is an expression like "relu(value + bias)"')
  end
  local epilogue = { names = {} }
  local ok, failure = pcall(function()
    epilogue.expression = expressions.parse(text)
    check_expression(epilogue.expression, epilogue.names)
  end)
  if ok then return epilogue end
  if not errors.is_error(failure) then error(failure, 0) end
  return errors.raise("usage", "in the epilogue '%s': %s", text, failure)
end

--- Returns the code for a term as an integer type. A value beyond the type's range becomes the
--- nearer bound, and NaN becomes 0, since to cast either is undefined in C.
---@param writer kiln.EpilogueWriter
---@param term kiln.Term
---@param dtype kiln.Dtype
---@return string
local function saturate(writer, term, dtype)
  local is_signed = dtype.class == "int"
  local bits = 8 * dtype.size - (is_signed and 1 or 0)
  local is_float = term.type == writer.float
  if bits == 63 and not is_float then return as(writer, term, "i64") end
  local terms = {
    x = term,
    least = { type = is_float and writer.float or "i64", number = is_signed and -2 ^ bits or 0 },
    limit = { type = (is_float or bits == 64) and writer.float or "i64", number = 2 ^ bits },
  }
  local bounded = expressions.parse "where(x < least, least, where(x < limit, x, 0))"
  local within = lower(writer, bounded, terms)
  local is_too_large = lower(writer, expressions.parse "x >= limit", terms)
  -- A double cannot hold the largest 64-bit integers, so the digits come from the FFI.
  local digits = tostring(bit.rshift(ffi.new "uint64_t" - 1, 64 - bits)):match "%d+"
  local most = writer.dialect.number(digits, dtype.name)
  return writer.dialect.select(is_too_large.code, most, as(writer, within, dtype.name))
end

--- Chooses an epilogue's floating-point type: fp64 if its output or a variable is, or else fp32.
---@param operands table<string, kiln.Term>
---@param output string
---@return string
local function float_type(operands, output)
  for _, operand in pairs(operands) do
    if operand.type == "fp64" and operand.code then return "fp64" end
  end
  return output == "fp64" and "fp64" or "fp32"
end

--- Writes an epilogue's statements, and returns the code for its result.
---@param epilogue kiln.Epilogue
---@param operands table<string, kiln.Term> the value of each of its names
---@param output string the type that the result is stored as
---@param dialect kiln.TemplateDialect
---@param let fun(type: string, code: string): string adds a variable, and returns its name
---@return string
function M.write(epilogue, operands, output, dialect, let)
  local writer = { dialect = dialect, let = let, float = float_type(operands, output) }
  local terms = {}
  for _, name in ipairs(epilogue.names) do
    local operand = operands[name]
    local kind = dtypes.get(operand.type).class == "float" and writer.float or "i64"
    if operand.type == "u64" then
      errors.raise("usage", "an epilogue's integers are i64, and '%s' is u64", name)
    elseif operand.number then
      terms[name] = { type = kind, number = operand.number }
    else
      terms[name] = emit(writer, kind, dialect.cast(operand.code, kind))
    end
  end
  local result = lower(writer, epilogue.expression, terms)
  local dtype = dtypes.get(output)
  if dtype.class == "float" then return as(writer, result, writer.float) end
  if dtype.class == "bool" then return as(writer, result, "i1") end
  return saturate(writer, result, dtype)
end

return M
