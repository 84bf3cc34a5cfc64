-- Tests Halide's CUDA targets. The pipelines are really compiled, and are launched on a mock
-- driver.
local disk = require "support.disk"
local ffi = require "ffi"
local halide = require "support.halide"
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)
local stand_in = require "support.stand_in"

local box = require "support.sandbox"(before_each, after_each)
local shared = halide.share_cache(box, before_each, teardown)

local ON_GPU = halide.python [[output[x, y] = input[x, y] * 3 + 1
  output.gpu_tile(x, y, hl.Var("i"), hl.Var("j"), 8, 4 * k)]]
local SHAPE = { shape = { 8, 32 } }

local driver

--- A runtime keeps the first driver that it is given, so all tests share one.
local function install_driver()
  local path = shared .. "/driver.so"
  driver = driver
    or ffi.load(stand_in.build("cuda", path, disk.root .. "/tests/support/halide_cuda.c"))
  box:setenv("KILN_CUDA_DRIVER", path)
  driver.gpu_refuses_ptx, driver.gpu_settings.sizes = 0, { 0 }
  driver.gpu_calls()
end

local function calls()
  return ffi.string(driver.gpu_calls())
end

local function load(source, params)
  return kiln.load("halide", { source = source or ON_GPU, target = "host-cuda", params = params })
end

local function on(device, address)
  return kiln.tensor(device:buffer("float", 8 * 32, address), SHAPE)
end

local function address(pointer)
  return ("0x%x"):format(tonumber(ffi.cast("uintptr_t", pointer)))
end

for _, install in ipairs(halide.ALL) do
  describe(install.name, function()
    before_each(function()
      box:setenv("KILN_PYTHON", install.python)
    end)

    needing(install.name)(
      "compiles for CUDA with no driver, and says so when it is called",
      function()
        box:setenv("KILN_CUDA_DRIVER", box:path "absent.so")
        for target, arch in pairs {
          ["host-cuda"] = "sm_50",
          ["host-cuda-cuda_capability_80"] = "sm_80",
        } do
          local artifact = kiln.build("halide", { source = ON_GPU, target = target })
          assert.equal(arch, disk.read(artifact:path()):match "%.target (sm_%d+)")
          local numbers = halide.counting(8, 32)
          assert.equal("device", box.failure(artifact:load(), numbers, numbers).kind)
        end
      end
    )

    describe("on a mock driver", function()
      local it = needing(stand_in.include_folder "cuda" and install.name or "cuda")
      before_each(function()
        if stand_in.include_folder "cuda" then install_driver() end
      end)

      it("launches in the caller's context and stream, on its memory, and does not wait", function()
        local pipeline = load()
        assert.matches("cuda_capability_8[06]", pipeline.target)
        for index = 0, 1 do
          local device = kiln.device.open("cuda", index)
          local stream, current = device:stream(), kiln.device.open "cuda"
          driver.gpu_settings.sizes = { 8, 8 }
          calls()
          pipeline:launch({ stream = stream }, on(device, 0x10000), on(device, 0x20000))
          local lines = {
            "cuModuleLoadData " .. device.context.id,
            "cuModuleGetFunction [%w_]+",
            "argument 0000010000000000",
            "argument 0000020000000000",
            "cuLaunchKernel 4,2,1 8,4,1 0 " .. address(stream.handle),
          }
          assert.matches("^" .. table.concat(lines, "\n") .. "\n$", calls())
          assert.equal(current, kiln.device.open "cuda")
        end
      end)

      it("uses the thread's current context by default, and takes raw handles", function()
        local pipeline, raw = load(), kiln.tensor(ffi.cast("float *", 0x10000), SHAPE)
        local context = driver.gpu_new_context(0)
        local device = kiln.device.open "cuda"
        assert.equal(context, device.handle)
        pipeline(raw, on(device, 0x20000))
        assert.matches(
          "cuModuleLoadData " .. device.context.id .. "\n.*cuLaunchKernel [^\n]* %(nil%)\n$",
          calls()
        )
        pipeline:launch(
          { stream = ffi.cast("void *", 0x77), device = context },
          raw,
          on(device, 0x20000)
        )
        assert.matches("^cuModuleGetFunction [%w_]+\ncuLaunchKernel [^\n]* 0x77\n$", calls())
      end)

      it("rejects a context at the address of one that was destroyed", function()
        local pipeline, raw = load(), kiln.tensor(ffi.cast("float *", 0x10000), SHAPE)
        local output, old =
          kiln.tensor(ffi.cast("float *", 0x20000), SHAPE), driver.gpu_new_context(0)
        pipeline(raw, output)
        driver.cuCtxDestroy_v2(old)
        assert.is_true(old == driver.gpu_new_context(0))
        assert.matches("a destroyed context", box.failure(pipeline, raw, output).message)
        driver.gpu_new_context(0)
        pipeline(raw, output)
      end)

      it("copies host memory there and back, and an input that an output overlaps", function()
        local pipeline, device = load(), kiln.device.open("cuda", 0)
        local input, output, stream =
          halide.counting(8, 32), halide.counting(8, 32), device:stream()
        pipeline:launch({ stream = stream }, input, output)
        local there, back =
          "cuMemcpyHtoD%S* %S+ " .. address(input.data), "cuMemcpyDtoH%S* " .. address(output.data)
        assert.matches(
          there .. " 1024.*cuLaunchKernel.*" .. back .. ".*cuStreamSynchronize",
          calls()
        )
        pipeline:launch({ stream = stream }, on(device, 0x10000), on(device, 0x10000))
        assert.matches(
          "DtoDAsync%S* %S+ 0x10000 1024 " .. address(stream.handle) .. ".*cuLaunchKernel",
          calls()
        )
      end)

      it("raises the driver's errors, and rejects memory that is elsewhere", function()
        local first, second = kiln.device.open("cuda", 0), kiln.device.open("cuda", 1)
        local function failure(pipeline, device)
          local options = { device = first }
          local raised =
            box.failure(pipeline.launch, pipeline, options, on(device, 0x10000), on(first, 0x20000))
          return raised.kind .. ": " .. raised.message
        end
        assert.matches("^usage: .*'input' is on another device", failure(load(), second))
        local on_cpu = halide.python "output[x, y] = input[x, y]"
        assert.matches("^usage: .*host.* null", failure(load(on_cpu), first))
        local numbers, for_host = halide.counting(8, 32), kiln.load("halide", { source = on_cpu })
        assert.matches(
          "the target lacks cuda",
          box.failure(for_host, on(first, 0x10000), numbers).message
        )
        local too_wide = load((ON_GPU:gsub("8, 4 %* k", "256, 8, hl.TailStrategy.GuardWithIf")))
        assert.matches("^device: .*cuLaunchKernel", failure(too_wide, first))
        driver.gpu_refuses_ptx = 1
        assert.matches("^device: .*cuModuleLoadData", failure(load(ON_GPU, { k = 2 }), first))
      end)
    end)
  end)
end

describe("the autoscheduler for GPUs", function()
  needing "halide"("schedules a pipeline with no GPU", function()
    box:setenv("KILN_PYTHON", halide.WHEEL.python)
    local artifact = kiln.build("halide", {
      source = halide.CLASS,
      target = "host-cuda-cuda_capability_80",
      autoscheduler = "Anderson2021",
      autoscheduler_options = { parallelism = 80, beam_size = 1 },
      emit = "schedule",
    })
    assert.matches("gpu_threads", disk.read(artifact:path "pipeline.schedule.h"))
  end)
end)
