-- Tests the results of Triton kernels, in the interpreter and on a GPU if there is one.
local descriptors = require "kiln.plugins.lib.triton.descriptors"
local ffi = require "ffi"
local gpu = require "support.gpu"
local kiln = require "kiln"

local box = require "support.sandbox"(before_each, after_each)

local SOURCE = [[
@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)

@triton.jit
def softmax(x, out, columns, BLOCK: tl.constexpr):
    at, start = tl.arange(0, BLOCK), tl.program_id(0) * columns
    values = tl.load(x + start + at, at < columns, -float("inf"))
    powers = tl.exp(values - tl.max(values))
    tl.store(out + start + at, powers / tl.sum(powers), at < columns)

@triton.jit
def matmul(a, b, c, M, N, K, BLOCK: tl.constexpr):
    span = tl.arange(0, BLOCK)
    i, j = tl.program_id(0) * BLOCK + span[:, None], tl.program_id(1) * BLOCK + span[None, :]
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for k in range(0, K, BLOCK):
        left = tl.load(a + i * K + k + span[None, :], (i < M) & (k + span[None, :] < K), 0)
        right = tl.load(b + (k + span[:, None]) * N + j, (j < N) & (k + span[:, None] < K), 0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(c + i * N + j, total, (i < M) & (j < N))

@triton.jit
def double(source, out, rows):
    target = tl.make_tensor_descriptor(out, [rows, 32], [32, 1], [8, 32])
    row = tl.program_id(0) * 8
    target.store([row, 0], 2 * source.load([row, 0]))

@triton.jit
def echo(whole, real, small, big, flag, half, brain, exact):
    tl.store(whole, small << 40)
    tl.store(whole + 1, big)
    tl.store(whole + 2, flag)
    tl.store(real, half)
    tl.store(real + 1, brain.to(tl.float32))
    tl.store(real + 2, exact)
]]

local BIG = ffi.cast("int64_t", 2 ^ 62) + 3

local function numbers(count, seed)
  local list = {}
  for i = 1, count do
    list[i] = (i * seed) % 17 / 4 - 2
  end
  return list
end

local function assert_close(expected, array)
  if gpu.is_mock then return end
  for i, number in ipairs(expected) do
    assert.near(number, array[i - 1], 1e-5, "at " .. i)
  end
end

local function softmax_of(list, columns)
  local expected = {}
  for start = 0, #list - 1, columns do
    local total = 0
    for i = start + 1, start + columns do
      total = total + math.exp(list[i])
    end
    for i = start + 1, start + columns do
      expected[i] = math.exp(list[i]) / total
    end
  end
  return expected
end

local function product_of(a, b, m, n, k)
  local expected = {}
  for at = 0, m * n - 1 do
    expected[at + 1] = 0
    for l = 0, k - 1 do
      expected[at + 1] = expected[at + 1]
        + a[math.floor(at / n) * k + l + 1] * b[l * n + at % n + 1]
    end
  end
  return expected
end

--- A place is where kernels run: a device, or else the interpreter.
local function new_place(device)
  local place = { interpret = not device, arch = device and device.arch }
  function place.memory(element, list)
    if device then return device:buffer(element, list) end
    local tensor = kiln.tensor(element, { shape = #list })
    ffi.copy(tensor.data, ffi.new(element .. "[?]", #list, list), #list * ffi.sizeof(element))
    return tensor
  end
  function place.read(memory)
    return device and memory:read() or memory:pointer()
  end
  function place.load(kernel, signature, constants)
    local request =
      { source = SOURCE, kernel = kernel, signature = signature, constants = constants }
    request.interpret, request.arch = place.interpret, place.arch
    return kiln.load("triton", request)
  end
  function place.jit(spec)
    spec.backend, spec.source = "triton", spec.source or SOURCE
    spec.interpret, spec.arch = place.interpret, place.arch
    return kiln.jit(spec)
  end
  return place
end

local function define_results(case)
  case("adds vectors", function(place)
    local add = place.load(
      "add",
      { x = "*fp32", y = "*fp32", out = "*fp32", n = "i32" },
      { BLOCK = 64 }
    )
    local x, y, expected = numbers(200, 3), numbers(200, 5), {}
    for i = 1, #x do
      expected[i] = i <= 150 and x[i] + y[i] or x[i]
    end
    local both = place.memory("float", x)
    add:launch({ grid = 3 }, both, place.memory("float", y), both, 150)
    assert_close(expected, place.read(both))
  end)

  case("takes a softmax, with a variant for each kind of argument", function(place)
    local softmax = place.jit {
      name = "softmax",
      parameters = { "x", "out", "columns", { "BLOCK", constant = true } },
    }
    for _, columns in ipairs { 1, 16, 21 } do
      local x, out = numbers(3 * columns, 7), place.memory("float", numbers(3 * columns, 1))
      softmax[3](place.memory("float", x), out, columns, 32)
      assert_close(softmax_of(x, columns), place.read(out))
    end
  end)

  case("multiplies matrices", function(place)
    local matmul = place.jit {
      name = "matmul",
      parameters = { "a", "b", "c", "M", "N", "K", { "BLOCK", constant = true } },
    }
    local m, n, k = 20, 35, 40
    local a, b, c = numbers(m * k, 3), numbers(k * n, 11), place.memory("float", numbers(m * n, 1))
    local function tiles(given)
      return math.ceil(given.M / given.BLOCK), math.ceil(given.N / given.BLOCK)
    end
    matmul[tiles] {
      place.memory("float", a),
      place.memory("float", b),
      c,
      m,
      n,
      k,
      BLOCK = 16,
      num_stages = 2,
    }
    assert_close(product_of(a, b, m, n, k), place.read(c))
  end)

  case("goes through descriptors made outside a kernel and inside", function(place)
    local x, out, expected = numbers(12 * 32, 3), place.memory("float", numbers(16 * 32, 1)), {}
    for i = 1, 16 * 32 do
      expected[i] = 2 * (x[i] or 0)
    end
    local source =
      descriptors.new(kiln.tensor(place.memory("float", x), { shape = { 12, 32 } }), { 8, 32 })
    place.jit({ name = "double", parameters = { "source", "out", "rows" } })[2](source, out, 16)
    assert_close(expected, place.read(out))
  end)

  case("gives numbers the types of the signature", function(place)
    local signature = { whole = "*i64", real = "*fp64", small = "i64", big = "i64", flag = "i1" }
    signature.half, signature.brain, signature.exact = "fp16", "bf16", "fp64"
    local whole, real = place.memory("int64_t", { 0, 0, 0 }), place.memory("double", { 0, 0, 0 })
    place.load("echo", signature):launch { grid = 1, whole, real, 3, BIG, true, 0.1, -2.5, 0.1 }
    local wholes, reals = place.read(whole), place.read(real)
    gpu.assert_computed(true, wholes[0] == 3 * 2 ^ 40 and wholes[1] == BIG and wholes[2] == 1)
    gpu.assert_computed({ 0.0999755859375, -2.5, 0.1 }, { reals[0], reals[1], reals[2] })
  end)

  case("gives a 1 and a boolean the types that other values have", function(place)
    local typed = place.jit {
      name = "typed",
      parameters = { "out", { "wide", type = "i64" }, "n", "flag", "one" },
      source = [[
@triton.jit
def typed(out, wide, n, flag, one):
    tl.store(out, n * wide * n)
    tl.store(out + 1, tl.where(~flag, 10, 20) + tl.sum(one * tl.arange(0, 4)))
]],
    }
    local out = place.memory("double", { 0, 0 })
    typed[1](out, 1, 100001, true, 1)
    gpu.assert_computed({ 10000200001, 26 }, { place.read(out)[0], place.read(out)[1] })
  end)

  case("uses kiln.jit's helpers, captured constants and null", function(place)
    local leaky =
      { source = "@triton.jit\ndef leaky(x):\n    return tl.where(x < 0, x * SLOPE, x)" }
    leaky.constants = { SLOPE = 0.25 }
    local activate = place.jit {
      name = "activate",
      parameters = { "x", { "bias", type = "*fp32" }, "by", "negates" },
      helpers = { leaky },
      source = [[
@triton.jit
def activate(x, bias, by, negates):
    value = tl.load(x + tl.program_id(0))
    if bias is not None:
        value += tl.load(bias)
    if negates:
        value = -value
    tl.store(x + tl.program_id(0), leaky(value) * by)
]],
    }
    local x = place.memory("float", { -8, 8 })
    activate[2](x, false, 0.5, false)
    assert_close({ -1, 4 }, place.read(x))
    activate[2](x, place.memory("float", { -2 }), 2, true)
    assert_close({ 6, -1 }, place.read(x))
  end)
end

require "support.triton"(getfenv(), box, function(it)
  define_results(function(name, test)
    it("the interpreter " .. name, function()
      test(new_place())
    end)
  end)

  for kind, title in pairs { cuda = "a CUDA #gpu ", rocm = "a ROCm device " } do
    define_results(function(name, test)
      it(title .. name, function()
        test(new_place(gpu.device(pending, kind)))
      end)
    end)
  end

  it("the interpreter refuses what a GPU's launch would", function()
    local add = new_place().load(
      "add",
      { x = "*fp32", y = "*kfp32", out = "*fp32", n = "i8:16" },
      { BLOCK = 4 }
    )
    local x, fixed = ffi.new "float[4]", ffi.new "const float[4]"
    local function refused(text, ...)
      assert.matches(text, box.failure(add.launch, add, { grid = 1 }, ...).message, 1, true)
    end
    refused("add takes 4 arguments: x, y, out, n", x, x, x)
    refused("add takes 4 arguments: x, y, out, n", x, x, x, 0, 0)
    refused("'y' (*kfp32) cannot be memory of fp64", x, ffi.new "double[4]", x, 0)
    refused("'out' (*fp32) cannot be read-only", x, fixed, fixed, 0)
    refused("'x' (*fp32) must be host memory of a known size", x + 0, x, x, 0)
    refused("'n' (i8) cannot be 128", x, x, x, 128)
    refused("'n' (i8) must be a multiple of 16", x, x, x, 3)
  end)

  it("the interpreter names the line that fails, and survives a wild pointer", function()
    local helper = box:write(
      "helpers.py",
      "import triton, triton.language as tl\n@triton.jit\ndef f():\n  tl.arange(0, 3)"
    )
    local file =
      box:write("k.py", "from helpers import f\n@triton.jit\ndef k(x):\n  tl.load(x)\n  f()")
    local k = kiln.load(
      "triton",
      { file = file, kernel = "k", signature = { x = "*fp32" }, interpret = true }
    )
    assert.matches(
      "k.py:4: IndexError: this reaches outside",
      box.failure(k.launch, k, { grid = 1 }, false).message
    )
    local message = box.failure(k.launch, k, { grid = 1 }, ffi.new "float[1]").message
    assert.equal(1, (message:find(helper .. ":4: ValueError", 1, true)), message)
  end)

  it("kiln.jit names the script's line, and parameters that are not the function's", function()
    local script = box:write(
      "s.lua",
      [=[
local kiln = require "kiln"
local helper = [[
@triton.jit
def twice(x):
    return x * TOW
]]
local source = [[
@triton.jit
def k(x, N: tl.constexpr):
    tl.store(x, twice(N))
]]
for _, parameters in ipairs { { "x", { "N", constant = true } }, { "N", "x" }, { "x", "N" } } do
  local spec = { backend = "triton", name = "k", arch = "sm_90", source = source, helpers = { helper } }
  spec.parameters = parameters
  print(select(2, kiln.jit(spec):warm("*fp32", 1):try()))
end]=]
    )
    local output = box:kiln("run", script).stdout:gsub(script:gsub("%p", "%%%0"), "@")
    assert.matches("^@:5: NameError.*\n@:10: called from here", output)
    assert.matches("@:9: k takes (x, N), but `parameters` has (N, x)", output, 1, true)
    assert.matches("@:9: k takes 'N' as a tl.constexpr: declare it `constant`", output, 1, true)
  end)
end)

describe("a tensor descriptor", function()
  it("is refused for what the hardware cannot address", function()
    local memory = kiln.tensor("i32", { shape = 256 })
    local function refused(text, layout, block, options)
      assert.matches(
        text,
        box.failure(descriptors.new, kiln.tensor(memory, layout), block, options).message
      )
    end
    refused("address that is a multiple of 16", { shape = 8, offset = 1 }, { 8 })
    refused("strides that are multiples of 16 bytes", { shape = { 4, 6 } }, { 4, 4 })
    refused("dense last dimension", { shape = 8, strides = 2 }, { 8 })
    refused("a size for each dimension", { shape = { 4, 8 } }, { 8 })
    refused("powers of two", { shape = 8 }, { 6 })
    refused("for floats", { shape = 8 }, { 8 }, { padding = "nan" })
  end)
end)
