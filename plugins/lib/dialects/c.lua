-- Writes C, C++, CUDA, HIP or OpenCL for kiln.template, as the body of a kiln.jit kernel. The
-- targets differ only in their tiles, their 16-bit floats and the names of their maths functions.
-- `new` is public, and docs/reference/backends.md says what each field of a dialect must give.
local kiln = require "kiln"
local text = require "kiln.plugins.lib.jit.text"

local fill = kiln.util.codegen.fill

local M = {}

-- These helpers convert bf16 where the language lacks it. They round to even, as hardware does, and
-- keep a NaN from rounding to infinity.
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

-- This chooses a statement by the type of a value. NVRTC has no __typeof__, and in OpenCL the comma
-- drops an address space. Only an integer type converts 1.5 to 1, and an unsigned value that is too
-- large for a long is taken as a double.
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

-- These are the ways to load and store an element. A type that C lacks goes through a float.
local PLAIN = { load = "$pointer[$offset]", store = "$pointer[$offset] = $value" }
local BITS = {
  load = "kiln_from_bf16($pointer[$offset].bits)",
  store = "$pointer[$offset].bits = kiln_to_bf16($value)",
}
local CONVERTED = { load = "(float)$pointer[$offset]", store = PLAIN.store }
local HALF = { -- Unlike arithmetic on a half, these need no OpenCL extension.
  load = "vload_half($offset, $pointer)",
  store = "vstore_half($value, $offset, $pointer)",
}

-- Each target has a way to access fp16 and bf16. Its `math` has formats that name a function of the
-- C library for each type, in a way that needs no header.
local TARGETS = {
  cpu = { fp16 = CONVERTED, bf16 = BITS, math = { fp32 = "__builtin_%sf", fp64 = "__builtin_%s" } },
  cuda = { fp16 = CONVERTED, bf16 = CONVERTED, math = { fp32 = "%sf", fp64 = "%s" } },
  rocm = { fp16 = CONVERTED, bf16 = BITS, math = { fp32 = "%sf", fp64 = "%s" } },
  opencl = { fp16 = HALF, bf16 = BITS, math = { fp32 = "%s", fp64 = "%s" } },
}

-- All targets share these fields of the dialect.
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
  if name == "i1" then return "int" end
  return text.TYPES[name]
    or kiln.fail("usage", "C has no arithmetic on %s: load it as fp32, and store that", name)
end

function common.cast(code, name)
  if name == "i1" then return ("((%s) != 0)"):format(code) end
  local operand = code:find "^[%w_]+$" and code or "(" .. code .. ")"
  return ("(%s)%s"):format(common.type(name), operand)
end

function common.number(digits, name)
  local class = kiln.dtype(name).class
  if class ~= "float" or not text.TYPES[name] then
    if digits:find "^%d+$" then digits = digits .. (class == "uint" and "UL" or "L") end
    return common.cast(digits, name)
  end
  if not digits:find "[.e]" then digits = digits .. ".0" end
  return ("(%s%s)"):format(digits, name == "fp32" and "f" or "")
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
  parts.name_type = name .. "_type"
  return fill(BY_TYPE, parts)
end

function common.loop(name, from, before, step)
  local format = "for (long %s = %s; %s %s (long)(%s); %s += %d) {"
  return format:format(name, from, name, step > 0 and "<" or ">", before, name, step)
end

--- Opens a tile on the CPU, as nested loops that a compiler can vectorise.
---@param tile kiln.Tile
---@return string
local function nested_tile(tile)
  local loops = text.join(tile, "\n", function(axis, i)
    return fill("for (long $name = $first; $name < $first + $size; $name++)", {
      name = axis.name,
      first = ("program_id(%d) * %d"):format(i - 1, axis.size),
      size = ("%d"):format(axis.size),
    })
  end)
  return loops .. " {"
end

--- Opens a tile on a GPU, as one loop in which a block's threads take neighbouring elements.
---@param tile kiln.Tile
---@return string
local function shared_tile(tile)
  local lines = {}
  local count = 1
  for i = #tile, 1, -1 do
    local format = "  long %s = program_id(%d) * %d + kiln_item / %d %% %d;"
    lines[i] = format:format(tile[i].name, i - 1, tile[i].size, count, tile[i].size)
    count = count * tile[i].size
  end
  local loop =
    "for (long kiln_item = thread_id(0); kiln_item < %d; kiln_item += num_threads(0)) {\n"
  return loop:format(count) .. table.concat(lines, "\n")
end

--- Returns a new dialect, which serves one rendering.
---@param kind "cpu"|"cuda"|"rocm"|"opencl" what the kernel runs on
---@return kiln.TemplateDialect
function M.new(kind)
  local target = TARGETS[kind]
  local dialect = setmetatable({}, { __index = common })
  dialect.tile = kind == "cpu" and nested_tile or shared_tile

  --- Returns the unmasked code to "load" an element, or to "store" a value in it.
  local function element(access, action, value)
    local form = kiln.dtype(access.type).is_native and PLAIN or target[access.type]
    if kiln.dtype(access.type).part then
      kiln.fail("usage", "a template cannot load or store %s: use kiln.jit", access.type)
    elseif not form then
      kiln.fail("usage", "only Triton's templates can load and store %s", access.type)
    end
    if form == BITS then dialect.helpers = BFLOAT end
    value = value and common.cast(value, form == PLAIN and access.type or "fp32")
    local parts = { pointer = access.pointer, offset = access.offset, value = value }
    return fill(form[action], parts)
  end

  function dialect.load(access, name, other)
    local loaded = common.cast(element(access, "load"), name)
    if not access.mask then return loaded end
    return common.select(access.mask, loaded, common.cast(other, name))
  end

  function dialect.store(access, value)
    local statement = element(access, "store", value) .. ";"
    if not access.mask then return statement end
    return ("if (%s) %s"):format(access.mask, statement)
  end

  function dialect.call(name, float, operand)
    return ("%s(%s)"):format(target.math[float]:format(name), operand)
  end

  return dialect --[[@as kiln.TemplateDialect]]
end

return M
