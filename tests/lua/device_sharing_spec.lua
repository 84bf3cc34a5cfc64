-- Tests that kiln shares a GPU with the rest of its process, and with other processes: it leaves
-- captures and queued work alone, builds for the right device, and tunes in exclusive mode.
local ffi = require "ffi"
local kiln = require "kiln"
local stand_in = require "support.stand_in"
local tuning = require "support.tuning"

local box = require "support.sandbox"(before_each, after_each)

local SOURCE = 'extern "C" __global__ void fill(float *x) { *x = 1; }'
local SIDE = ffi.cast("void *", 0x50) -- This is a non-blocking stream.
local MODES = { global = 0, ["thread-local"] = 1, relaxed = 2 }

local function collect()
  collectgarbage()
  collectgarbage()
end

for _, kind in ipairs { "cuda", "rocm" } do
  local function case(name, test)
    it(name, function()
      if not stand_in.include_folder(kind) then return pending("needs the toolkit of " .. kind) end
      test(stand_in.install(box, kind))
    end)
  end

  --- Loads a module of its own, launches it, and drops it.
  local function launch(stream, memory)
    local fill = kiln.load(kind, { source = SOURCE, functions = { fill = "void (float *)" } }).fill
    fill:launch({ grid = 1, block = 1, stream = stream }, memory or false)
  end

  local function begin_capture(driver, device, mode)
    local context = device.context.id or device.index
    assert.equal(0, driver.library.gpu_begin_capture(context, SIDE, mode))
  end

  local function jit_fill()
    local parameters = { { "x", type = "*fp32" }, { "N", constant = true, default = 1 } }
    return kiln.jit { backend = kind, name = "fill", parameters = parameters, source = "*x = N;" }
  end

  describe(kind, function()
    case("has a mock that sees a race, but not between streams that are ordered", function(driver)
      local device = kiln.device.open(kind)
      local buffer, blocking, side = device:buffer("float", 1), device:stream(), device:stream(SIDE)
      driver.settings.sizes = { 8, 0 }
      launch(blocking, buffer)
      launch(nil, buffer)
      side:wait(device:event())
      launch(side, buffer)
      assert.equal("", driver:breaches())
      buffer:read()
      assert.equal("race\n", driver:breaches())
    end)

    case("has a mock whose captures are spoilt as their mode says", function(driver)
      local device = kiln.device.open(kind)
      local function spoils(mode, action)
        begin_capture(driver, device, mode)
        action()
        return driver.library.gpu_end_capture() ~= 0
      end
      local function allocate()
        pcall(device.call, device, "allocate", 1)
      end
      local function allocate_elsewhere()
        driver:on_thread(allocate)
      end
      local function sync()
        pcall(device.sync, device)
      end
      for name, mode in pairs(MODES) do
        assert.equal(name ~= "relaxed", spoils(mode, allocate))
        assert.equal(name == "global", spoils(mode, allocate_elsewhere))
        assert.is_true(spoils(mode, sync))
      end
    end)

    case("unloads nothing while another stream is captured", function(driver)
      local device = kiln.device.open(kind)
      for name, mode in pairs(MODES) do
        launch()
        collect()
        begin_capture(driver, device, mode)
        launch()
        if name == "relaxed" then device:buffer("float", 1) end
        assert.equal(0, driver.library.gpu_end_capture(), name)
      end
      assert.same({}, driver:calls "Synchronize")
    end)

    case("keeps a module that a graph has, and unloads the others after a wait", function(driver)
      local device = kiln.device.open(kind)
      begin_capture(driver, device, MODES.global)
      launch(SIDE)
      assert.equal(0, driver.library.gpu_end_capture())
      launch()
      collect()
      kiln.device.open(kind, 1):sync()
      assert.same({}, driver:calls "ModuleUnload")
      device:buffer("float", 1)
      device:sync()
      assert.same({ 1, "" }, { #driver:calls "ModuleUnload", driver:breaches() })
    end)

    local function tune(devices, family)
      return kiln.tune {
        name = "fill",
        arguments = { x = { type = "fp32", shape = 4, output = true } },
        candidates = { family or { kernel = jit_fill(), grid = 1, space = { N = { 1, 2 } } } },
        devices = devices,
        verify = false, -- The mock computes nothing.
      }
    end

    case("tunes on a device that one process at a time may use", function(driver)
      box:setenv("GPU_EXCLUSIVE", box.folder)
      assert.same({}, tuning.by_name(tune({ 1 }).rows, "reason"))
      assert.same({}, driver:calls "Retain")
    end)

    case("builds a request's candidates for the device that they are tuned on", function()
      local function call(kernels, a)
        kernels.fill:launch({ grid = 1, block = 1 }, a.x)
      end
      local request = { source = SOURCE, functions = { fill = "void (float *)" } }
      local family = { backend = kind, request = request, call = call }
      assert.same({}, tuning.by_name(tune({ 1 }, family).rows, "reason"))
    end)

    if kind == "cuda" then
      case("says why it cannot tune on such a device while the host has it", function()
        box:setenv("GPU_EXCLUSIVE", box.folder)
        kiln.device.open(kind)
        local failure = box.failure(tune)
        assert.matches("process of their own.*exclusive%-process mode", failure.message)
        assert.equal("device", failure.kind)
      end)
    end
  end)
end
