-- Tests the backends that compile with the CuTe DSL. With no GPU, it inspects and links objects.
local disk = require "support.disk"
local kiln = require "kiln"
local toolchains = require "support.toolchains"

local box = require "support.sandbox"(before_each, after_each)
local needing = toolchains.needing(it, pending)
local with_cute, with_gemm = needing "cutedsl", needing "nvgemm"

local SCALE = [=[
import cutlass
import cutlass.cute as cute
from steps import step

@cute.kernel
def scale_one(x: cute.Tensor, factor: cutlass.Float32):
    i = cute.arch.thread_idx()[0]
    x[i] = step(x[i] * factor)

@cute.jit
def scale(x: cute.Tensor, BLOCK: cutlass.Constexpr, factor: cutlass.Float32, stream):
    print(x.layout)
    scale_one(x, factor).launch(grid=(1, 1, 1), block=(BLOCK, 1, 1), stream=stream)
]=]

local GEMM = [[
import cutlass
from cutlass.operators import GemmArguments

def gemm(a, b, out):
    return GemmArguments(a, b, out, accumulator_type=cutlass.Float32)
]]

local function write_helper(expression)
  return box:write(
    "steps.py",
    "import cutlass.cute as cute\n@cute.jit\ndef step(x):\n    return " .. expression
  )
end

local function with(request, changes)
  for name, value in pairs(changes or {}) do
    request[name] = value or nil
  end
  return request
end

local function scale(changes)
  return with({
    file = box:write("scale.py", SCALE),
    entry = "scale",
    arguments = { { type = "float", shape = { "n", 4 } }, "fp32", "stream" },
    constants = { BLOCK = 64 },
    arch = "sm_90a",
  }, changes)
end

local function gemm(changes)
  local arguments = {
    { type = "bf16", shape = { 512, 256 } },
    { type = "bf16", shape = { 256, 1024 }, layout = "column" },
    { type = "fp32", shape = { 512, 1024 } },
  }
  return with(
    { source = GEMM, entry = "gemm", arguments = arguments, arch = "sm_90a", multiprocessors = 132 },
    changes
  )
end

--- Reads the SM from the header of an object's cubin, where its place depends on the ABI's version.
local function device_code_of(artifact)
  local header = assert(disk.read(artifact:path()):match("\127ELF" .. ("."):rep(60), 2))
  assert.equal(190, header:byte(19)) -- EM_CUDA
  return header:byte(header:byte(9) >= 8 and 50 or 49)
end

--- Links objects with the runtime, which must leave no symbol undefined, and calls into each.
local function count_binaries(artifacts)
  local functions, total = {}, 0
  for _, artifact in ipairs(artifacts) do
    functions[artifact:metadata().prefix .. "_cuda_num_binaries"] = "int (void)"
  end
  local runtime = artifacts[1]:metadata().runtime
  local library = kiln.load("c", { objects = artifacts, libs = { runtime }, functions = functions })
  for name in pairs(functions) do
    total = total + library[name]()
  end
  return total
end

local function refusal(backend, request)
  local failure = box.failure(kiln.build, backend, request)
  assert.equal("compile", failure.kind)
  assert.is_nil(failure.message:find "\27")
  return failure.message
end

before_each(function()
  box:setenv("KILN_PYTHON", toolchains.python "cutedsl")
  write_helper "x + 1"
end)

describe("cutedsl", function()
  with_cute("makes objects for each arch that link with the runtime, and only with it", function()
    local by_column = { type = "fp32", shape = { 2, 8, "n" }, layout = "column" }
    local objects = kiln.wait {
      kiln.submit("cutedsl", scale()),
      kiln.submit(
        "cutedsl",
        scale { arch = "sm_100a", prefix = "newer", arguments = { by_column, "fp32", "stream" } }
      ),
    }
    assert.same({ 90, 100 }, { device_code_of(objects[1]), device_code_of(objects[2]) })
    assert.same(
      { "(?,4):(4,1)\n", "(2,8,?):(?{i64 div=8},1,8)\n" },
      { objects[1].log, objects[2].log }
    )
    assert.equal(2, count_binaries(objects))
    assert.matches("undefined reference", refusal("c", { objects = objects }))
  end)

  needing(toolchains.nvcc and "cutedsl" or "cuda")(
    "gives a header through which C++ launches",
    function()
      local object = kiln.build("cutedsl", scale())
      object:save(box:path "out")
      local library = kiln.load("cuda", {
        source = [[#include "kernel.h"
        extern "C" int launch() {
          scale_Kernel_Module_t module = {};
          scale_Tensor_x_t x = {nullptr, {16}};
          return cute_dsl_scale_wrapper(&module, &x, 2.0f, nullptr);
        }]],
        include_dirs = { box:path "out" },
        objects = { object },
        libs = { object:metadata().runtime },
        arch = "sm_90a",
        output = "shared",
        functions = { launch = "int (void)" },
      })
      assert.not_equal(0, library.launch()) -- CUDA refuses, as the module is not loaded.
    end
  )

  with_cute("follows an imported helper, and puts the user's file and line first", function()
    local first = kiln.build("cutedsl", scale())
    write_helper "x + 2"
    assert.not_equal(disk.read(first:path()), disk.read(kiln.build("cutedsl", scale()):path()))
    local helper = write_helper "x + undefined"
    assert.equal(1, refusal("cutedsl", scale()):find(helper .. ":4: ", 1, true))
    write_helper "x.nothing"
    assert.equal(1, refusal("cutedsl", scale()):find(helper .. ":4: ", 1, true))
    write_helper "x + 1"
    local again = kiln.build("cutedsl", scale())
    assert.same({ "cached", first.digest }, { again.outcome, again.digest })
    for message, changes in pairs {
      ["'BLOCK' is a Constexpr"] = { constants = false },
      ["only these arguments: x, factor, stream"] = { arguments = { "i8", "i8", "i8", "i8" } },
      ["Required argument `x`"] = { arguments = {} },
      ["fp8e4b15 is not among"] = { arguments = { "fp8e4b15" } },
      ["unrecognized arguments: %-%-fast"] = { flags = { "--fast" } },
      ["has no arch sm_13; it has: .*sm_90a"] = { arch = "sm_13" },
    } do
      assert.matches(message, refusal("cutedsl", scale(changes)))
    end
  end)

  with_cute("keeps line information and dumps out of kiln's folders", function()
    local source = SCALE:gsub("from steps import step", "step = lambda x: x")
    local request =
      scale { file = false, source = source, flags = { "--generate-line-info", "--keep-ptx" } }
    local bytes = disk.read(kiln.build("cutedsl", request):path())
    assert.matches(".debug_line", bytes, 1, true)
    assert.is_nil(bytes:find(box.folder, 1, true))
    assert.equal("cached", kiln.build("cutedsl", request).outcome)
  end)
end)

describe("nvgemm", function()
  with_gemm("chooses operators for the arch and layouts, and their objects link", function()
    local objects = kiln.wait {
      kiln.submit("nvgemm", gemm { arch = "sm_80", prefix = "ampere", multiprocessors = false }),
      kiln.submit("nvgemm", gemm { prefix = "hopper" }),
      kiln.submit("nvgemm", gemm { arch = "sm_100a", prefix = "blackwell" }),
    }
    for i, sm in ipairs { 80, 90, 100 } do
      assert.equal(sm, device_code_of(objects[i]))
      assert.matches("[Ss]m" .. sm .. ".*_tnt_", objects[i]:metadata().operator)
    end
    assert.equal(3, count_binaries(objects))
  end)

  with_gemm("builds any operator that it lists, for a size of device, or says why not", function()
    local first = kiln.build("nvgemm", gemm())
    local other = first:metadata().operators[2]
    assert.equal(other, kiln.build("nvgemm", gemm { operator = other }):metadata().operator)
    assert.not_equal(first.digest, kiln.build("nvgemm", gemm { multiprocessors = 114 }).digest)
    local odd, unsized = { type = "fp16", shape = { 7, 7 } }, { type = "fp16", shape = { "n", 8 } }
    for message, changes in pairs {
      ["needs the option 'multiprocessors'"] = { multiprocessors = false },
      ["no operator has 'best' in its name; %d+ fit"] = { operator = "best" },
      ["no operator for sm_90a takes"] = { arguments = { odd, odd, odd } },
      ["sizes as numbers"] = { arguments = { unsized } },
      ["^kernel.py:5: ValueError: A's K dimension"] = {
        arguments = { odd, gemm().arguments[2], odd },
      },
      ["must return GemmArguments, not int"] = { source = "def gemm(*_): return 1" },
    } do
      assert.matches(message, refusal("nvgemm", gemm(changes)))
    end
  end)
end)
