-- Tests kiln.jit on any real device that is present, and against the mock drivers.
local dlpack = require "support.dlpack"
local ffi = require "ffi"
local gpu = require "support.gpu"
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)
local stand_in = require "support.stand_in"

local box = require "support.sandbox"(before_each, after_each)

local function define(backend, arch)
  return kiln.jit {
    backend = backend,
    name = "sums",
    arch = arch,
    parameters = { "x", "out", "n", "negate", { "BLOCK", constant = true, default = 4 } },
    block = "BLOCK",
    helpers = { "kiln_helper long place(long program, long size) { return program * size; }" },
    source = [[
      kiln_shared x_type staged[BLOCK];
      long i = place(program_id(0), num_threads(0)) + thread_id(0);
      staged[thread_id(0)] = i < n ? x[i] : (x_type)0;
      sync_threads();
      float sum = 0;
      for (int j = 0; j < BLOCK; j++) sum += (float)staged[j];
      if (thread_id(0) == 0) out[program_id(0)] = negate ? -sum : sum;]],
  }
end

local function blocks(arguments)
  return math.ceil(arguments.n / arguments.BLOCK)
end

for kind, arch in pairs { cuda = "sm_90", rocm = "gfx90a" } do
  needing(kind)("a constant of a " .. kind .. " kernel may be infinite", function()
    local spec = { backend = kind, arch = arch, name = "fill", parameters = { "x" } }
    spec.source, spec.constants = "*x = LOWEST;", { LOWEST = -math.huge }
    assert.equal("compiled", kiln.jit(spec):warm("*fp32"):wait().artifact.outcome)
  end)
end

for kind, place in pairs { opencl = "device", cuda = "#gpu", rocm = "device" } do
  needing(kind)(("a %s kernel runs on its %s"):format(kind, place), function()
    local kernel, device = define(kind), gpu.device(pending, kind)
    local out, stream = device:buffer("float", 3), device:stream()
    for _, element in ipairs { "fp32", "int16_t" } do
      local x = device:buffer(element, { 1, 2, 3, 4, 5, 6 })
      kernel[blocks](x, out, 6, false)
      gpu.assert_computed({ 10, 11 }, { out:read()[0], out:read()[1] })
      kernel[{ blocks, stream = stream }] { kiln.tensor(x), out, 5, true, BLOCK = 2 }
      stream:sync()
      gpu.assert_computed({ -3, -7, -5 }, { out:read()[0], out:read()[1], out:read()[2] })
    end
    assert.matches(
      "not in the memory of " .. kind,
      box.failure(kernel[1], ffi.new "float[1]", out, 6, false).message
    )
    out:free()
    assert.matches("'x' has been freed", box.failure(kernel[1], out, out, 6, false).message)
  end)
end

for kind, archs in pairs { cuda = { "sm_90a", "sm_80" }, rocm = { "gfx90a", "gfx908" } } do
  describe(kind, function()
    needing(kind)("has variants for each device, and passes only what they do not know", function()
      local driver, kernel = stand_in.install(box, kind), define(kind)
      local first, second = kiln.device.open(kind, 0), kiln.device.open(kind, 1)
      local x, y = first:buffer("float", 8), second:buffer("float", 8)
      local here = kernel[2](x, x, 1, true)
      local there = kernel[{ 2, device = second }](y, y, 1, true)
      assert.same(archs, { here.artifact:metadata().arch[1], there.artifact:metadata().arch[1] })
      assert.equal(here, kernel[2](x, x, 1, true))
      assert.matches(
        "'x' is not in the memory of " .. kind .. " device 0",
        box.failure(kernel[1], y, x, 1, true).message
      )
      local stream = second:stream()
      kernel[{ 1, stream = stream }](y, y, 7, true)
      driver:calls()
      driver.settings.sizes = { 8, 8, 4, 0 }
      kernel[{ 5, 6, stream = stream }](y, ffi.cast("float *", y.handle), 7, true)
      local calls = table.concat(driver:calls(), "\n")
      assert.matches("(argument %x+\n)%1argument 07000000\n%a+LaunchKernel 5,6,1 4,1,1 0 0x", calls)
    end)

    needing(kind)("warms with no device, given an arch", function()
      box:setenv(("KILN_%s_DRIVER"):format(kind:upper()), box:path "absent.so")
      local variant = define(kind, archs[2]):warm("*fp16", "*fp32", 64, false):wait()
      assert.is_true(gpu.holds(variant.artifact, "kiln_body_sums"))
      assert.matches(
        "name the architecture",
        select(2, define(kind):warm("*fp16", "*fp32", 64, false):try()).message
      )
    end)
  end)
end

needing "cuda"(
  "aligned memory gets wide loads, and a DLPack tensor must be on the device",
  function()
    stand_in.install(box, "cuda")
    local copy = kiln.jit {
      backend = "cuda",
      name = "copy",
      output = "ptx",
      parameters = { "to", "from" },
      source = "float a = from[0], b = from[1], c = from[2], d = from[3]; to[0] = a + b + c + d;",
    }
    local outer, tensor = dlpack.floats("DLManagedTensor", ffi.cast("void *", 4096), { 4 })
    assert.matches("not in the memory of cuda device 0", box.failure(copy[1], outer, outer).message)
    tensor.device.device_type = dlpack.CUDA
    assert.is_true(gpu.holds(copy[1](outer, outer).artifact, "ld.global.v4"))
    tensor.byte_offset = 4
    assert.is_false(gpu.holds(copy[1](outer, outer).artifact, "ld.global.v4"))
    tensor.device.device_id = 1
    assert.matches("not in the memory of cuda device 0", box.failure(copy[1], outer, outer).message)
  end
)
