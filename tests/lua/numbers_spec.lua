-- Tests that a number reaches C as it was given, or else is rejected.
local ffi = require "ffi"
local kiln = require "kiln"

local box = require "support.sandbox"(before_each, after_each)

local HOT = 2000
local NAN, INF, NEGATIVE_ZERO = 0 / 0, math.huge, tonumber "-0.0"
local FLOAT_MAX, FLOAT_OVERFLOW = 2 ^ 128 - 2 ^ 104, 2 ^ 128 - 2 ^ 103
local I64, U64 = ffi.typeof "int64_t", ffi.typeof "uint64_t"
local U64_MAX, I64_MAX = U64(0) - 1, U64(2 ^ 63) - 1

local TYPES = [[
  typedef unsigned short numbers_count; enum numbers_way { NUMBERS_LEFT = -1, NUMBERS_RIGHT };
  enum numbers_flag { NUMBERS_ON = 1 };
  struct numbers_box { int small : 3; union { unsigned char byte; }; short list[2]; };
  typedef double (*numbers_function)(short);
]]
ffi.cdef(TYPES)

--- For each type: the values that it holds, and some that it does not.
local CASES = {
  int = {
    { -2 ^ 31, 2 ^ 31 - 1, I64(-5) },
    { 2 ^ 31, -2 ^ 31 - 1, 0.5, NAN, INF, 2 ^ 32, U64_MAX },
  },
  unsigned = { { 0, 2 ^ 32 - 1, U64(7) }, { -1, 2 ^ 32, 1e-30, I64(-1), ffi.new("int", -1) } },
  int8_t = { { -128, 127 }, { 128, -129, I64(128), ffi.new("double", 1.5) } },
  int64_t = {
    { -2 ^ 63, 2 ^ 62, I64(I64_MAX), I64_MAX },
    { 2 ^ 63, -INF, 2 ^ 40 + 0.5, I64_MAX + 1 },
  },
  size_t = { { 2 ^ 63, U64_MAX, I64(I64_MAX) }, { -1, 2 ^ 64, I64(-1), NAN } },
  ["const numbers_count"] = { { 65535 }, { 65536, -1 } },
  bool = { { 0, 1 }, { 2, -1, 0.5, I64(256) } },
  ["enum numbers_way"] = { { -1, 2 ^ 31 - 1 }, { 2 ^ 31, 0.5 } },
  ["enum numbers_flag"] = { { 3 }, { 2 ^ 32, -1 } },
  float = { { FLOAT_MAX, -INF, 0.5, I64(3) }, { FLOAT_OVERFLOW, -1e300, ffi.new("double", 1e39) } },
  double = { { 1e308, INF }, {} },
}

--- For each way in which kiln wraps a call: the extra source, and signature, that bring it about.
local KINDS = {
  ["that cannot throw"] = { "" },
  ["that throws"] = { "void fail() { throw 1; }" },
  ["that calls back"] = { "void back(void (*f)()) { f(); }", "void (void (*)(void))" },
}

for kind, extra in pairs(KINDS) do
  it("a library " .. kind .. " is given only the numbers that its parameters hold", function()
    local source, functions, names = { TYPES, extra[1] }, { back = extra[2] }, {}
    for ctype in pairs(CASES) do
      names[ctype] = "of_" .. ctype:gsub(" ", "_")
      source[#source + 1] = ("double %s(void *, %s x) { return x; }"):format(names[ctype], ctype)
      functions[names[ctype]] = ("double (void *, %s x)"):format(ctype)
    end
    local text = '#include <stdint.h>\n#include <stddef.h>\nextern "C" {\n%s\n}'
    local library =
      kiln.load("cpp", { source = text:format(table.concat(source, "\n")), functions = functions })
    for ctype, case in pairs(CASES) do
      local call = library[names[ctype]]
      for _, value in ipairs(case[1]) do
        assert.equal(tonumber(value), call(nil, value))
      end
      for _, value in ipairs(case[2]) do
        local failure = box.failure(call, nil, value)
        assert.equal("usage", failure.kind)
        assert.matches("argument 2 of " .. names[ctype] .. " cannot hold", failure.message)
      end
    end
    assert.same(
      { 1, -1 },
      { library.of_bool(nil, true), library.of_enum_numbers_way(nil, "NUMBERS_LEFT") }
    )
    assert.matches("number of arguments", box.failure(library.of_int, nil))
  end)
end

describe("a function's numbers are checked", function()
  local function load(source, signature)
    return kiln.load("c", { source = TYPES .. source, functions = { f = signature } }).f
  end

  it("in a compiled loop", function()
    local f, last = load("int f(int n) { return n; }", "int (int)"), nil
    local failure = box.failure(function()
      for i = -HOT, HOT do
        last = f(2 ^ 31 + i)
      end
    end)
    assert.equal(2 ^ 31 - 1, last)
    assert.matches("cannot hold 2147483648", failure.message)
  end)

  it("through a typedef of its whole type, and before `...`", function()
    local f = load("double f(short n) { return n; }", "numbers_function")
    assert.matches("cannot hold 40000", box.failure(f, 40000).message)
    f = load("int f(char n, ...) { return n; }", "int (char, ...)")
    assert.equal(1, f(1, 1e300))
    assert.matches("cannot hold 300", box.failure(f, 300, 1).message)
  end)

  it("within a table that stands for a structure", function()
    local source = "int f(struct numbers_box b) { return b.small + b.byte + b.list[1]; }"
    local f = load(source, "int (struct numbers_box)")
    assert.equal(261, f { 3, 255, { 2, 3 } })
    assert.equal(-4, f(ffi.new("struct numbers_box", { small = -4 })))
    for _, given in ipairs { { 4 }, { byte = 256 }, { 0, 0, { 0, 0.5 } }, { [0] = 0, -1 } } do
      assert.matches("argument 1 of f cannot hold", box.failure(f, given).message)
    end
  end)
end)

it("a type says which floats it would turn into infinities", function()
  for name, limit in pairs { fp32 = FLOAT_OVERFLOW, fp16 = 65520, bf16 = 2 ^ 128 - 2 ^ 119 } do
    local holds = kiln.dtype(name).holds
    assert.is_true(holds(limit * (1 - 2 ^ -53)) and holds(INF) and holds(NAN))
    assert.is_false(holds(limit) or holds(-limit))
  end
end)

it("kiln.jit rejects a number that overflows a float, as an argument or a constant", function()
  local kernel = kiln.jit {
    backend = "c",
    name = "put",
    parameters = { "out", { "x", type = "fp32" }, { "K", type = "fp32", constant = true } },
    source = "out[0] = x * K;",
  }
  local out = ffi.new "double[1]"
  kernel[1](out, FLOAT_MAX, 1)
  assert.equal(FLOAT_MAX, out[0])
  assert.matches("'x' %(fp32%) cannot be 1e%+39", box.failure(kernel[1], out, 1e39, 1).message)
  assert.matches("'K' %(fp32%) cannot be", box.failure(kernel[1], out, 1, 1e39).message)
end)

describe("-0.0 keeps its sign", function()
  it("in a macro, after 0 was asked for", function()
    for _, zero in ipairs { 0, NEGATIVE_ZERO, 0 } do
      local request = { source = "double f(void) { return Z; }", defines = { Z = zero } }
      request.functions = { f = "double (void)" }
      assert.equal(1 / zero, 1 / kiln.load("c", request).f())
    end
  end)

  it("in a kernel's captured constant, whose change is seen", function()
    local constants, out = { Z = NEGATIVE_ZERO }, ffi.new "double[1]"
    local spec = { backend = "c", name = "put", parameters = { "out" }, source = "out[0] = Z;" }
    spec.constants = constants
    local kernel = kiln.jit(spec)
    kernel[1](out)
    assert.equal(-INF, 1 / out[0])
    constants.Z = 0
    assert.matches("the constant Z has changed", box.failure(kernel[1], out).message)
  end)

  it("in a template that is given it, while `-i` is still an index", function()
    local function run(line, parameters)
      local source = '$(signature("out[2]"))\n% local i = 0\n' .. line
      local template = kiln.template {
        name = "k",
        source = source,
        grid = function()
          return 1
        end,
        parameters = parameters,
      }
      local out = ffi.new("double[2]", 1, 1)
      local arguments = { out = { type = "fp64", shape = { 2 } } }
      template:instantiate { backend = "c", arguments = arguments } { out = out }
      return 1 / out[0]
    end
    assert.equal(-INF, run("out[0] = $(Z);", { Z = NEGATIVE_ZERO }))
    assert.equal(INF, run("out[0] = $(Z);", { Z = 0 }))
    assert.equal(-INF, run("out[0] = Z;", { Z = NEGATIVE_ZERO }))
    assert.equal(1 / 0.2, run("out[0] = Z + $(Z);", { Z = 0.1 }))
    assert.equal(-INF, run "out[$(-i)] = $(-0.0);")
    assert.equal(-INF, run '$(store("out", -i, -0.0))')
  end)

  it("in JSON, which also keeps every digit", function()
    local json = require "kiln.base.json"
    local values = { NEGATIVE_ZERO, 0.1 + 0.2, 2 ^ 53 - 1 }
    assert.equal("[-0.0,0.30000000000000004,9007199254740991]", json.encode(values))
  end)

  it("in autotuning's small floats, if they have a -0", function()
    for name, bits in pairs { fp16 = 0x8000, fp8e5 = 0x80, fp8e4b8 = 0 } do
      local memory = ffi.new "uint16_t[1]"
      select(2, require("kiln.tune.numbers").access(name, memory))(0, NEGATIVE_ZERO)
      assert.equal(bits, memory[0])
    end
  end)
end)
