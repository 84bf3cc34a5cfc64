-- Tests Pallas's exports for accelerators, and compares its interpreted kernels with plain loops.
local disk = require "support.disk"
local ffi = require "ffi"
local kiln = require "kiln"
local toolchains = require "support.toolchains"

local box = require "support.sandbox"(before_each, after_each)
local with_jax = toolchains.needing(it, pending) "pallas"

local BIG = ffi.cast("int64_t", 2 ^ 62)

local KERNELS = [[
import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

def add_block(x, y, out):
    out[...] = x[...] + y[...]

def add_each(x, y):
    one = pl.BlockSpec((1,), lambda i: i)
    return pl.pallas_call(add_block, x, grid=x.shape, in_specs=[one, one], out_specs=one)(x, y)

def add(x, y, with_triton=False):
    parameters = triton.CompilerParams() if with_triton else None
    return pl.pallas_call(add_block, out_shape=x, compiler_params=parameters)(x, y)

def matmul_and_softmax(a, b, scale, ROWS):
    def kernel(a, b, product, softmax):
        product[...] = a[...] @ b[...]
        softmax[...] = jax.nn.softmax(product[...])
    def rows(width):
        return pl.BlockSpec((ROWS, width), lambda i: (i, 0))
    out = jax.ShapeDtypeStruct((a.shape[0], b.shape[1]), jnp.float32)
    return pl.pallas_call(
        kernel,
        grid=(a.shape[0] // ROWS,),
        in_specs=[rows(a.shape[1]), pl.BlockSpec(b.shape, lambda i: (0, 0))],
        out_specs=[rows(b.shape[1])] * 2,
        out_shape=[out, out],
    )(a * scale, b)
]]

local STEPPED = [[
from jax.experimental import pallas as pl
from steps import step

def kernel(x, out):
    out[...] = step(x[...])

def run(x):
    return pl.pallas_call(kernel, out_shape=x)(x)
]]

local function add(platform, constants)
  local x = { type = "bf16", shape = { 128, 128 } }
  return {
    source = KERNELS,
    entry = "add",
    arguments = { x, x },
    platform = platform,
    constants = constants,
  }
end

local function matrix(rows, columns)
  local tensor = kiln.tensor("fp32", { shape = { rows, columns } })
  for i = 0, rows * columns - 1 do
    tensor:pointer()[i] = math.sin(i + rows)
  end
  return tensor
end

describe("pallas", function()
  before_each(function()
    box:setenv("KILN_PYTHON", toolchains.python "pallas")
  end)

  with_jax("exports each accelerator's kernel, free of kiln's paths", function()
    for _, case in ipairs {
      { "tpu", "@tpu_custom_call" },
      { "cuda", "@mosaic_gpu" },
      { "cuda", "xla.gpu.triton", { with_triton = true } },
      { "rocm", "xla.gpu.triton", { with_triton = true } },
    } do
      local artifact = kiln.build("pallas", add(case[1], case[3]))
      assert.matches(case[2], disk.read(artifact:path()), 1, true)
      assert.same({ { type = "bf16", shape = { 128, 128 } } }, artifact:metadata().results)
      for _, name in ipairs(artifact:outputs()) do
        local bytes = disk.read(artifact:path(name))
        assert.is_nil(bytes:find(box.folder, 1, true) or bytes:find(disk.root, 1, true))
      end
      assert.matches("for the platform cpu", box.failure(artifact.load, artifact).message)
    end
  end)

  with_jax("interprets a matmul and softmax over a grid, on a transposed view", function()
    local M, K, N = 8, 5, 3
    local run = kiln.load("pallas", {
      source = KERNELS,
      entry = "matmul_and_softmax",
      arguments = {
        { type = "fp32", shape = { M, K } },
        { type = "fp32", shape = { K, N } },
        "fp32",
      },
      constants = { ROWS = 2 },
    })
    local a, b, product, softmax = matrix(M, K), matrix(N, K), matrix(M, N), matrix(M, N)
    run(a, kiln.tensor(b, { shape = { K, N }, strides = { 1, K } }), 0.5, product, softmax)
    for i = 0, M - 1 do
      local row, total = {}, 0
      for j = 0, N - 1 do
        row[j] = 0
        for k = 0, K - 1 do
          row[j] = row[j] + 0.5 * a:pointer()[i * K + k] * b:pointer()[j * K + k]
        end
        total = total + math.exp(row[j])
      end
      for j = 0, N - 1 do
        assert.near(row[j], product:pointer()[i * N + j], 1e-5)
        assert.near(math.exp(row[j]) / total, softmax:pointer()[i * N + j], 1e-5)
      end
    end
  end)

  with_jax("adds any number of 64-bit integers exactly, and refuses what does not fit", function()
    local vector = { type = "i64", shape = { "n" } }
    local run =
      kiln.load("pallas", { source = KERNELS, entry = "add_each", arguments = { vector, vector } })
    local x, y = ffi.new("int64_t[3]", BIG, 2, 3), ffi.new("int64_t[3]", 1, 1, 1)
    run(x, y, x)
    assert.is_true(x[0] == BIG + 1 and x[1] == 3 and x[2] == 4)
    local short = ffi.new("int64_t[2]", 5, 6)
    run(short, short, short)
    assert.is_true(short[0] == 10 and short[1] == 12)
    for message, arguments in pairs {
      ["takes 3 arguments, the last 1 for its results"] = { x, y },
      ["argument 2 must be i64 of shape ['n']"] = { x, ffi.new "double[3]", x },
      ["argument 3 must be i64 of shape [3]"] = { x, y, short },
      ["argument 3 is for a result, but is read-only"] = { x, y, ffi.new "const int64_t[3]" },
      ["inconsistency"] = { x, short, x },
    } do
      assert.matches(message, box.failure(run, unpack(arguments)).message, 1, true)
    end
  end)

  with_jax("follows an imported helper, while what is loaded stays as it was", function()
    local request = {
      file = box:write("k.py", STEPPED),
      entry = "run",
      arguments = { { type = "i32", shape = { 1 } } },
    }
    local function load_with(expression)
      box:write("steps.py", "def step(x):\n    return " .. expression)
      return kiln.load("pallas", request)
    end
    local old, new, x = load_with "x + 1", load_with "x * 10", ffi.new("int[1]", 2)
    old(x, x)
    new(x, x)
    assert.equal(30, x[0])
    local message = box.failure(load_with, "x @ 'text'").message
    assert.equal(1, message:find(box:path "steps.py" .. ":2: TypeError", 1, true))
  end)
end)
