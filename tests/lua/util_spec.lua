-- Tests kiln.util: the helpers that kiln and its backends share.
local ffi = require "ffi"
local util = require("kiln").util

local function message_of(...)
  return tostring(select(2, pcall(...)))
end

it("has only the modules that the manual lists", function()
  assert.equal(require "kiln.base.json", util.json)
  assert.is_nil(util.core)
end)

describe("a check of fields", function()
  local KNOWN = { grid = "number or table", stream = true, data = "any" }

  it("names the field at fault", function()
    assert.is_nil(util.find_field_mistake("a launch", { grid = {}, stream = 1, data = 2 }, KNOWN))
    assert.same(
      { "a launch has no field 'gird'; did you mean 'grid'?", "gird" },
      { util.find_field_mistake("a launch", { gird = 1 }, KNOWN) }
    )
    assert.equal(
      "a launch: 'grid' must be a number or table, not a string",
      message_of(util.check_fields, "a launch", { grid = "%s" }, KNOWN)
    )
    assert.matches("must be a table, not a nil", util.find_field_mistake("a launch", nil, KNOWN))
  end)

  it("allows list items only if asked to", function()
    assert.matches("has no field '1'", util.find_field_mistake("a step", { "cc" }, KNOWN))
    assert.is_nil(util.find_field_mistake("a step", { "cc", "-c" }, { true, cwd = true }))
    assert.matches(
      "there are: cwd$",
      util.find_field_mistake("it", { x = 1 }, { true, cwd = true })
    )
  end)
end)

it("an integer is a whole Lua number within its bounds", function()
  local is_integer = util.ranges.is_integer
  for _, value in ipairs { 0, -2 ^ 53, 2 ^ 53 } do
    assert.is_true(is_integer(value))
  end
  for _, value in ipairs { 0.5, 2 ^ 53 + 2, 0 / 0, math.huge, "1", ffi.new("int", 1) } do
    assert.is_false(is_integer(value))
  end
  assert.same(
    { false, true, false },
    { is_integer(0, 1), is_integer(3, 1, 3), is_integer(4, 1, 3) }
  )
end)

describe("sorted keys", function()
  it("have one order, whichever types are among them", function()
    assert.same({ "B", "a", "ab" }, util.sorted_keys { ab = 1, a = 1, B = 1 })
    assert.same({ -1, 2, 10 }, util.sorted_keys { [10] = 1, [2] = 1, [-1] = 1 })
    assert.same({ false, true }, util.sorted_keys { [true] = 1, [false] = 1 })
    assert.same({ true, 1, 2, "0" }, util.sorted_keys { 1, 1, ["0"] = 1, [true] = 1 })
  end)
end)

describe("a small float", function()
  local floats = util.floats

  it("is encoded as the bits that it was decoded from, and a tie as the even neighbour", function()
    for name, format in pairs(floats.FORMATS) do
      for code = 0, 2 ^ format.bits - 1 do
        local value = floats.decode(name, code)
        assert(value ~= value or floats.encode(name, value) == code, name)
      end
      for code = 0, format.last - 1 do
        local tie = (floats.decode(name, code) + floats.decode(name, code + 1)) / 2
        assert(floats.encode(name, tie) == code + code % 2, name)
      end
    end
  end)

  it("overflows to infinity if it has one, and else to its largest value", function()
    assert.equal(0x7bff, floats.encode("fp16", 65519))
    assert.equal(0xfc00, floats.encode("fp16", -65520))
    assert.equal(0x7e00, floats.encode("fp16", 0 / 0))
    assert.equal(448, floats.decode("fp8e4nv", floats.encode("fp8e4nv", 1e300)))
    assert.equal(0, floats.encode("fp8e4b8", -1e-320))
  end)
end)

describe("JSON", function()
  local json = util.json

  it("names a cycle as the cause, and repeats a table that is only shared", function()
    local shared = { 0.1 + 0.2 }
    local cycle = {}
    cycle.inner = cycle
    assert.matches("reference cycle", message_of(json.encode, cycle))
    assert.equal("[[0.30000000000000004],[0.30000000000000004]]", json.encode { shared, shared })
  end)

  it("has sorted keys, after those that are asked for first", function()
    local value = { n = 2, b = { 1, nil, 0 / 0 }, a = json.object {}, z = json.null }
    assert.equal('{"a":{},"b":[1,null,null],"n":2,"z":null}', json.encode(value))
    assert.equal('{"n":3}', json.encode { n = 3 })
    assert.equal('{"20":true}', json.encode { [20] = true })
    local options = { order = { "z", "absent" }, indent = true }
    assert.equal(
      '{\n  "z":[{\n      "y":1\n    }],\n  "a":1\n}',
      json.encode({ a = 1, z = { { y = 1 } } }, options)
    )
  end)

  it("is UTF-8 unless its bytes are to be kept", function()
    assert.equal('"\\ufffd\\n"', json.encode "\255\n")
    assert.equal("\255", json.decode(json.encode("\255", { keep_bytes = true })))
    assert.is_string(select(2, json.decode "{"))
  end)
end)

describe("a signature", function()
  local signatures = util.signatures

  it("is split at the commas between its own parameters", function()
    local parts = signatures.split("char *f( int a, void (*g)(int, int) , ... );", "f")
    assert.equal("char *", parts.result)
    assert.same({ "int a", "void (*g)(int, int)" }, parts.parameters)
    assert.is_true(parts.is_variadic)
    assert.same({}, signatures.split("unsigned int (void)", "f").parameters)
    assert.is_nil(signatures.split "int")
  end)

  it("is parsed once, with or without its name", function()
    assert.equal(signatures.parse("f", "int (int)"), signatures.parse("f", "int f(int);"))
    assert.matches("not a function's type", message_of(signatures.parse, "f", "int *"))
  end)
end)

it("an FFI type is described through its typedefs and qualifiers", function()
  local ctypes = util.ctypes
  ffi.cdef "typedef struct util_point { int x; } util_point; enum util_way { UTIL_UP };"
  local CASES = {
    ["unsigned char"] = "integer uint8_t",
    ["const long"] = "const integer int64_t",
    ["const util_point *"] = "pointer const struct struct util_point",
    ["void *const"] = "const pointer void void",
    ["bool &"] = "const reference bool bool",
    ["enum util_way [?]"] = "array enum enum util_way",
    ["complex"] = "complex float double",
    ["float __attribute__((vector_size(16)))"] = "vector float float",
    ["int (*)(int)"] = "pointer function",
    ["union { int a; }"] = "union",
  }
  for declaration, expected in pairs(CASES) do
    local words = {}
    local described = ctypes.describe(declaration)
    while described do
      words[#words + 1] = described.is_const and "const" or nil
      words[#words + 1] = described.kind
      words[#words + 1] = described.name
      described = described.element
    end
    assert.equal(expected, table.concat(words, " "))
  end
  assert.equal(2, select(2, ctypes.innermost(ctypes.describe "int **[3]")))
  assert.equal("const int *", ctypes.name(ffi.new "const int *"))
  assert.is_true(ctypes.is_type(ffi.typeof "int"))
  assert.is_false(ctypes.is_type(ffi.new "int"))
end)

it("a generated launch notices too few arguments and too many, but not a null pointer", function()
  local codegen = util.codegen
  local template = "return function(launch, $parameters) $take_listed return $is_miscounted end"
  local is_miscounted = codegen.compile("launch", template, codegen.launch_parts(2))()
  assert.is_false(is_miscounted({}, 1, ffi.new "void *"))
  assert.is_false(is_miscounted { 1, 2 })
  assert.is_true(is_miscounted({}, 1))
  assert.is_true(is_miscounted { 1, 2, 3 })
  assert.matches("$lost has no part", message_of(codegen.fill, "$lost", {}), 1, true)
end)

it("a file in memory outlives a collection, and cannot be changed", function()
  local path = assert(util.memory_file(("n"):rep(300), "one\0two"))
  collectgarbage()
  assert.are_not.equal(path, util.memory_file("other", ""))
  local file = assert(io.open(path, "r+b"))
  file:write "x"
  assert.is_nil((file:flush()))
  file:close()
  assert.equal("one\0two", require("kiln").files.read(path))
end)
