-- kiln.template's dialect for Triton. A tile's indices are blocks, where C's are loops.
local text = require "kiln.plugins.lib.jit.text"

local CLASSES = { i = "int", u = "uint", fp = "float", bf = "bfloat" }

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
  return ("@triton.jit\ndef %s(%s):\n    %s\n"):format(name, list, body), 3
end

function dialect.type(name)
  return "tl." .. name:gsub("^%a+", CLASSES)
end

function dialect.cast(code, name)
  return ("tl.cast(%s, %s)"):format(code, dialect.type(name))
end

--- A bare fraction would be rounded to fp32.
function dialect.number(digits, name)
  return ("tl.full([], %s, %s)"):format(digits, dialect.type(name))
end

function dialect.select(condition, yes, no)
  return ("tl.where(%s, %s, %s)"):format(condition, yes, no)
end

--- On a GPU, the usual division and root of fp32 are approximate.
function dialect.divide(float, a, b)
  return (float == "fp32" and "tl.div_rn(%s, %s)" or "%s / %s"):format(a, b)
end

function dialect.call(name, float, operand)
  return ("tl.%s(%s)"):format(name == "sqrt" and float == "fp32" and "sqrt_rn" or name, operand)
end

function dialect.program(axis)
  return dialect.cast(("tl.program_id(%d)"):format(axis), "i64")
end

--- Triton would round `other` to the memory's type, where C gives it the result's.
function dialect.load(access, name, other)
  local mask = access.mask and ", " .. access.mask .. ", 0.0" or ""
  local loaded =
    dialect.cast(("tl.load(%s + (%s)%s)"):format(access.pointer, access.offset, mask), name)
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

--- What a loop carries must keep its shape, so a variable in a tile has the tile's from the start.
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
  return (BY_TYPE:gsub("%$(%l+)", parts))
end

function dialect.loop(name, from, before, step)
  local format = "for %s in range(%s, %s, %d):"
  return format:format(name, dialect.cast(from, "i64"), dialect.cast(before, "i64"), step)
end

--- It ends by opening a block, since the template indents what follows.
function dialect.tile(tile)
  return text.join(tile, "", function(axis, i)
    local spread = ("[%s:%s]"):format(("None, "):rep(i - 1), (", None"):rep(#tile - i))
    local format = "%s = %s * %d + tl.arange(0, %d)%s\n"
    return format:format(
      axis.name,
      dialect.program(i - 1),
      axis.size,
      axis.size,
      tile[2] and spread or ""
    )
  end) .. "if True:"
end

-- Triton's interpreter differs from its compiler in two ways, which this makes up for.
local interpreted = {}

--- It gives a comparison of scalars the type of its operands.
---@param condition string
---@return string
local function as_boolean(condition)
  return dialect.select(condition, "True", "False")
end

--- It truncates to bf16, so this rounds first.
---@param value string
---@return string
local function rounded(value)
  local float = dialect.cast(value, "fp32")
  local bits = float .. ".to(tl.uint32, bitcast=True)"
  local even = ("((%s + 0x7fff + (%s >> 16 & 1)) >> 16 << 16)"):format(bits, bits)
  return dialect.select(float .. " != " .. float, float, even .. ".to(tl.float32, bitcast=True)")
end

---@param access kiln.Access
---@return kiln.Access
local function mended(access)
  return setmetatable({ mask = access.mask and as_boolean(access.mask) }, { __index = access })
end

function interpreted.load(access, name, other)
  return dialect.load(mended(access), name, other)
end

function interpreted.store(access, value)
  return dialect.store(mended(access), access.type == "bf16" and rounded(value) or value)
end

function interpreted.let(name, kind, value, tile)
  return dialect.let(name, kind, kind == "i1" and as_boolean(value) or value, tile)
end

---@param spec kiln.InstanceSpec
---@return kiln.TemplateDialect
function M.new(spec)
  return spec.interpret and setmetatable(interpreted, { __index = dialect }) or dialect
end

return M
