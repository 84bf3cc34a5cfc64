-- kiln.template's dialects for C, C++, CUDA, HIP and OpenCL, over the bodies of kiln.jit.
local kiln = require "kiln"
local text = require "kiln.plugins.lib.jit.text"

local M = {}

-- It rounds to even, as hardware does, and keeps a NaN from rounding to infinity.
local BFLOAT = [[
union kiln_word { unsigned bits; float number; };
kiln_helper float kiln_from_bf16(unsigned short bits) {
  union kiln_word word = {(unsigned)bits << 16};
  return word.number;
}
kiln_helper unsigned short kiln_to_bf16(float number) {
  union kiln_word word;
  word.number = number;
  return number != number ? 0x7fff : (word.bits + 0x7fff + (word.bits >> 16 & 1)) >> 16;
}]]

-- NVRTC has no __typeof__, and in OpenCL the comma drops an address space. Only an integer makes 1
-- of 1.5; an unsigned one may be too large for a long.
local BY_TYPE = [[
{
#ifdef __CUDACC_RTC__
auto $name = ($value);
typedef decltype($name) $name_type;
#else
typedef __typeof__(((void)0, ($value))) $name_type;
$name_type $name = ($value);
#endif
if ((float)($name_type)1.5f == 1 && ((long)$name < 0) == ((float)$name < 0)) $whole
#if !defined(__OPENCL_VERSION__) || defined(cl_khr_fp64)
else if (sizeof $name > 4) $double
#endif
else $other
}]]

-- How an element is read and written. The types that C lacks go through a float.
local PLAIN = { load = "$pointer[$offset]", store = "$pointer[$offset] = $value" }
local BITS = {
  load = "kiln_from_bf16($pointer[$offset].bits)",
  store = "$pointer[$offset].bits = kiln_to_bf16($value)",
}
local CONVERTED = { load = "(float)$pointer[$offset]", store = PLAIN.store }
local HALF = { -- These need no extension, as arithmetic on a half does.
  load = "vload_half($offset, $pointer)",
  store = "vstore_half($value, $offset, $pointer)",
}

-- `math` names a function of the C library for a float and for a double, with no header.
local TARGETS = {
  cpu = { fp16 = CONVERTED, bf16 = BITS, math = { fp32 = "__builtin_%sf", fp64 = "__builtin_%s" } },
  cuda = { fp16 = CONVERTED, bf16 = CONVERTED, math = { fp32 = "%sf", fp64 = "%s" } },
  rocm = { fp16 = CONVERTED, bf16 = BITS, math = { fp32 = "%sf", fp64 = "%s" } },
  opencl = { fp16 = HALF, bf16 = BITS, math = { fp32 = "%s", fp64 = "%s" } },
}

local common = {
  language = "c",
  booleans = { [true] = "1", [false] = "0" },
  logic = { ["and"] = "&&", ["or"] = "||" },
  infinity = "(float)kiln_infinity",
  done = "}",
}

function common.kernel(_, _, body)
  return body, 1
end

function common.type(name)
  return name == "i1" and "int"
    or text.TYPES[name]
    or kiln.fail("usage", "C has no arithmetic on %s: load it as fp32, and store that", name)
end

function common.cast(code, name)
  if name == "i1" then return ("((%s) != 0)"):format(code) end
  return ("(%s)%s"):format(common.type(name), code:find "^[%w_]+$" and code or "(" .. code .. ")")
end

function common.number(digits, name)
  local class = kiln.dtype(name).class
  if class ~= "float" or not text.TYPES[name] then
    return common.cast(
      digits:find "^%d+$" and digits .. (class == "uint" and "UL" or "L") or digits,
      name
    )
  end
  return ("(%s%s%s)"):format(
    digits,
    digits:find "[.e]" and "" or ".0",
    name == "fp32" and "f" or ""
  )
end

function common.select(condition, yes, no)
  return ("(%s ? %s : %s)"):format(condition, yes, no)
end

function common.divide(_, a, b)
  return a .. " / " .. b
end

function common.program(axis)
  return ("program_id(%d)"):format(axis)
end

function common.let(name, kind, value)
  return ("%s %s = %s;"):format(common.type(kind), name, value)
end

function common.block(statements)
  return "{\n  " .. table.concat(statements, "\n  ") .. "\n}"
end

function common.by_type(name, value, whole, double, other)
  local parts = { name = name, value = value, whole = whole, double = double, other = other }
  return (BY_TYPE:gsub("%$(%l+)", parts))
end

function common.loop(name, from, before, step)
  local format = "for (long %s = %s; %s %s (long)(%s); %s += %d) {"
  return format:format(name, from, name, step > 0 and "<" or ">", before, name, step)
end

--- One thread has nested loops, which a compiler can vectorise.
---@param tile kiln.Tile
---@return string
local function nested_tile(tile)
  return text.join(tile, "\n", function(axis, i)
    local first = ("program_id(%d) * %d"):format(i - 1, axis.size)
    return (
      ("for (long @ = %s; @ < %s + %d; @++)"):format(first, first, axis.size):gsub("@", axis.name)
    )
  end) .. " {"
end

--- A block's threads take neighbouring elements.
---@param tile kiln.Tile
---@return string
local function shared_tile(tile)
  local lines, count = {}, 1
  for i = #tile, 1, -1 do
    local format = "  long %s = program_id(%d) * %d + kiln_item / %d %% %d;"
    lines[i] = format:format(tile[i].name, i - 1, tile[i].size, count, tile[i].size)
    count = count * tile[i].size
  end
  local loop =
    "for (long kiln_item = thread_id(0); kiln_item < %d; kiln_item += num_threads(0)) {\n"
  return loop:format(count) .. table.concat(lines, "\n")
end

---@param kind "cpu"|"cuda"|"rocm"|"opencl"
---@return kiln.TemplateDialect
function M.new(kind)
  local target = TARGETS[kind]
  local dialect = setmetatable(
    { tile = kind == "cpu" and nested_tile or shared_tile },
    { __index = common }
  )

  local function element(access, action, value)
    local form = kiln.dtype(access.type).is_native and PLAIN
      or target[access.type]
      or kiln.fail("usage", "only Triton's templates can load and store %s", access.type)
    if form == BITS then dialect.helpers = BFLOAT end
    value = value and common.cast(value, form == PLAIN and access.type or "fp32")
    local parts = { pointer = access.pointer, offset = access.offset, value = value }
    return (form[action]:gsub("%$(%l+)", parts))
  end

  function dialect.load(access, name, other)
    local loaded = common.cast(element(access, "load"), name)
    return access.mask and common.select(access.mask, loaded, common.cast(other, name)) or loaded
  end

  function dialect.store(access, value)
    return (access.mask and "if (" .. access.mask .. ") " or "")
      .. element(access, "store", value)
      .. ";"
  end

  function dialect.call(name, float, operand)
    return ("%s(%s)"):format(target.math[float]:format(name), operand)
  end

  return dialect --[[@as kiln.TemplateDialect]]
end

return M
