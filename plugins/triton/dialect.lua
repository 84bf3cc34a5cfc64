-- Writes Triton's Python for kiln.template. A tile's indices are blocks of numbers, where in C they
-- are loop variables. docs/reference/backends.md says what each field of a dialect must give.
local kiln = require "kiln"
local text = require "kiln.plugins.lib.jit.text"

-- Triton's name for a type is kiln's with one of these in place of its letters.
local CLASSES = { i = "int", u = "uint", fp = "float", bf = "bfloat" }

-- This chooses a statement by the type of a value, as Triton compiles the kernel.
local BY_TYPE = [[
$name = $value
tl.static_assert(not $name.dtype.is_uint64(), "an epilogue's integers are i64, and 'value' is u64")
if $name.dtype.is_int():
  $whole
elif $name.dtype.is_fp64():
  $double
else:
  $other]]

local M = {}

local dialect = {
  language = "triton",
  booleans = { [true] = "True", [false] = "False" },
  logic = { ["and"] = "&", ["or"] = "|" },
  infinity = 'float("inf")',
  done = "",
}

function dialect.kernel(name, parameters, body)
  local list = text.join(parameters, ", ", function(parameter)
    return parameter[1] .. (parameter.constant and ": tl.constexpr" or "")
  end)
  body = body == "" and "pass" or body:gsub("\n", "\n    ")
  local body_line = 3
  return ("@triton.jit\ndef %s(%s):\n    %s\n"):format(name, list, body), body_line
end

function dialect.type(name)
  return "tl." .. name:gsub("^%a+", CLASSES)
end

function dialect.cast(code, name)
  return ("tl.cast(%s, %s)"):format(code, dialect.type(name))
end

--- A literal is given its type, since Triton would round a bare fraction to fp32.
function dialect.number(digits, name)
  return ("tl.full([], %s, %s)"):format(digits, dialect.type(name))
end

function dialect.select(condition, yes, no)
  return ("tl.where(%s, %s, %s)"):format(condition, yes, no)
end

--- On a GPU, Triton's usual division and square root of fp32 are approximate. These are not.
function dialect.divide(float, a, b)
  return (float == "fp32" and "tl.div_rn(%s, %s)" or "%s / %s"):format(a, b)
end

function dialect.call(name, float, operand)
  return ("tl.%s(%s)"):format(name == "sqrt" and float == "fp32" and "sqrt_rn" or name, operand)
end

function dialect.program(axis)
  return dialect.cast(("tl.program_id(%d)"):format(axis), "i64")
end

--- `other` is selected after the load. Triton's own would be rounded to the memory's type, where C
--- gives it the result's type.
function dialect.load(access, name, other)
  local mask = access.mask and ", " .. access.mask .. ", 0.0" or ""
  local call = ("tl.load(%s + (%s)%s)"):format(access.pointer, access.offset, mask)
  local loaded = dialect.cast(call, name)
  if not access.mask or other == "0" then return loaded end
  return dialect.select(access.mask, loaded, dialect.cast(other, name))
end

--- As in C, a narrow float is rounded from fp32.
function dialect.store(access, value)
  if access.type == "fp16" or access.type == "bf16" then value = dialect.cast(value, "fp32") end
  local address = ("%s + (%s)"):format(access.pointer, access.offset)
  local mask = access.mask and ", " .. access.mask or ""
  return ("tl.store(%s, %s%s)"):format(address, dialect.cast(value, access.type), mask)
end

--- A variable that a loop changes must keep its shape, so in a tile it starts with the tile's
--- shape.
function dialect.let(name, _, value, tile)
  if not tile then return name .. " = " .. value end
  local shape = text.join(tile, ", ", function(axis)
    return ("%d"):format(axis.size)
  end)
  return ("%s = tl.broadcast_to(%s, [%s])"):format(name, value, shape)
end

function dialect.block(statements)
  return table.concat(statements, "\n")
end

function dialect.by_type(name, value, whole, double, other)
  local parts = { name = name, value = value }
  for part, statements in pairs { whole = whole, double = double, other = other } do
    parts[part] = statements:gsub("\n", "\n  ")
  end
  return kiln.util.codegen.fill(BY_TYPE, parts)
end

function dialect.loop(name, from, before, step)
  local format = "for %s in range(%s, %s, %d):"
  return format:format(name, dialect.cast(from, "i64"), dialect.cast(before, "i64"), step)
end

--- Each index lies along an axis of its own. `if True:` follows, as the template indents the rest.
function dialect.tile(tile)
  local indices = text.join(tile, "", function(axis, i)
    local range = ("tl.arange(0, %d)"):format(axis.size)
    if #tile > 1 then
      range = ("%s[%s:%s]"):format(range, ("None, "):rep(i - 1), (", None"):rep(#tile - i))
    end
    return ("%s = %s * %d + %s\n"):format(axis.name, dialect.program(i - 1), axis.size, range)
  end)
  return indices .. "if True:"
end

-- Triton's interpreter differs from its compiler in two ways, which this dialect makes up for.
local interpreted = setmetatable({}, { __index = dialect }) ---@type table

--- Makes a condition a boolean. The interpreter gives a comparison of scalars its operands' type.
---@param condition string
---@return string
local function as_boolean(condition)
  return dialect.select(condition, "True", "False")
end

--- Rounds a value to the nearest bf16, and to even at a tie. The interpreter would truncate it.
---@param value string
---@return string
local function rounded_to_bf16(value)
  local float = dialect.cast(value, "fp32")
  local bits = float .. ".to(tl.uint32, bitcast=True)"
  local even = ("((%s + 0x7fff + (%s >> 16 & 1)) >> 16 << 16)"):format(bits, bits)
  return dialect.select(float .. " != " .. float, float, even .. ".to(tl.float32, bitcast=True)")
end

---@param access kiln.Access
---@return kiln.Access
local function with_boolean_mask(access)
  return setmetatable({ mask = access.mask and as_boolean(access.mask) }, { __index = access })
end

function interpreted.load(access, name, other)
  return dialect.load(with_boolean_mask(access), name, other)
end

function interpreted.store(access, value)
  return dialect.store(
    with_boolean_mask(access),
    access.type == "bf16" and rounded_to_bf16(value) or value
  )
end

function interpreted.let(name, kind, value, tile)
  return dialect.let(name, kind, kind == "i1" and as_boolean(value) or value, tile)
end

--- Returns the dialect for an instance.
---@param spec kiln.InstanceSpec
---@return kiln.TemplateDialect
function M.new(spec)
  return spec.interpret and interpreted or dialect
end

return M
