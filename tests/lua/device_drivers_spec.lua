-- Tests which calls kiln makes to the CUDA and HIP drivers, with a mock of each.
local ffi = require "ffi"
local kiln = require "kiln"
local process = require "support.process"
local stand_in = require "support.stand_in"

local box = require "support.sandbox"(before_each, after_each)

ffi.cdef "typedef struct { short a, b; float c; } trio;"
local SOURCE = [[
struct trio { short a, b; float c; };
extern "C" __global__ void fill(float *x, int n) { *x = n; }
extern "C" __global__ void every(float *p, signed char c, long long l, float f, double d, trio t, bool b) {}]]
local FUNCTIONS = {
  fill = "void (float *x, int n)",
  every = "void (const float *, signed char, int64_t, const float f, double, trio, bool)",
}
local U64 = ffi.typeof "uint64_t"
local ONE = { grid = 1, block = 1 }
local VENDORS = {
  cuda = { launch = "cuLaunchKernel", archs = { "sm_90", "sm_80" }, native = "sm_90a" },
  rocm = { launch = "hipModuleLaunchKernel", archs = { "gfx90a", "gfx908" }, native = "gfx90a" },
}

local function address(object)
  return ("%#x"):format(tonumber(ffi.cast("uintptr_t", object.handle or object)))
end

local function refused(kind, pattern, ...)
  local failure = box.failure(...)
  assert.matches(pattern, tostring(failure))
  assert.equal(kind, failure.kind)
end

for kind, vendor in pairs(VENDORS) do
  local function build(arch, output)
    return kiln.build(
      kind,
      { source = SOURCE, functions = FUNCTIONS, arch = arch, output = output }
    )
  end

  local function case(name, test)
    it(name, function()
      if not stand_in.include_folder(kind) then return pending("needs the toolkit of " .. kind) end
      test(stand_in.install(box, kind))
    end)
  end

  --- Returns a kernel that has been loaded, and a buffer for it.
  local function ready(driver)
    local fill, buffer = build():load().fill, kiln.device.open(kind):buffer("float", 4)
    fill:handle()
    driver:calls()
    return fill, buffer
  end

  describe(kind, function()
    case("refuses a buffer of another device, rather than run on the wrong one", function(driver)
      local fill = ready(driver)
      local other = kiln.device.open(kind, 1):buffer("float", 4)
      refused("usage", "a buffer of another context", fill.launch, fill, ONE, other, 1)
      assert.same({}, driver:calls "Launch")
    end)

    case("waits for its kernels before it unloads a module", function(driver)
      build():load().fill:launch(ONE, false, 1)
      collectgarbage()
      collectgarbage()
      driver:calls()
      kiln.device.open(kind):sync()
      assert.matches("Synchronize[^\n]*\n%a+ModuleUnload", table.concat(driver:calls(), "\n"))
    end)

    case("can have a new stream and a first launch captured, with garbage waiting", function(driver)
      local device = kiln.device.open(kind)
      build():load().fill:launch(ONE, device:buffer("float", 1), 1)
      collectgarbage()
      collectgarbage()
      driver.settings.capturing = 1
      local stream = device:stream()
      stream:wait(device:event(0x50))
      build():load().fill:launch({ grid = 1, block = 1, stream = stream }, false, 1)
      assert.same({}, driver:calls "spoilt")
      driver.settings.capturing = 0
      device:sync()
      assert.truthy(table.concat(driver:calls(), "\n"):find "ModuleUnload")
    end)

    case("makes no context to learn the architecture, which may be one of several", function(driver)
      local arch = build({ "native", vendor.archs[2] }):metadata().arch
      assert.same({ vendor.native, vendor.archs[2] }, arch)
      assert.same({}, driver:calls "Retain")
    end)

    case("frees dropped buffers long before the device is full", function(driver)
      local device = kiln.device.open(kind)
      for _ = 1, 20 do
        device:buffer("char", 2 ^ 26)
      end
      assert.is_true(#driver:calls "Free" >= 10)
    end)

    case("frees no collected buffer to get scratch memory", function(driver)
      local device = kiln.device.open(kind)
      device:buffer("float", 4)
      collectgarbage()
      local scratch = device:scratch(10)
      assert.same({ 10, {} }, { scratch.bytes, driver:calls "Free" })
      scratch:free()
      assert.equal(1, #driver:calls "Free")
    end)

    case("reads each output once to load a kernel", function()
      local artifact, reads = build(), {}
      local read = artifact.read
      function artifact.read(self, name)
        table.insert(reads, name or "the binary")
        return read(self, name)
      end
      artifact:load()
      assert.same({ "the binary", kind == "cuda" and "names" or nil }, reads)
    end)

    case("refuses what would be silently misread", function()
      local kernels, buffer = build():load(), kiln.device.open(kind):buffer("float", 4)
      refused("usage", "has only 8", buffer.read, buffer, ffi.new "trio")
      refused("usage", "holds float, and that is double", buffer.write, buffer, ffi.new "double[4]")
      refused("usage", "the list has 5", buffer.write, buffer, { 1, 2, 3, 4, 5 })
      refused("usage", "not of float", buffer.write, buffer, { "a" })
      refused(
        "usage",
        "field 'z'",
        kernels.every.launch,
        kernels.every,
        ONE,
        false,
        1,
        1,
        1,
        1,
        { z = 1 },
        true
      )
      local request = { source = SOURCE, functions = { fill = "void (double *, int)" } }
      refused("compile", "not those declared", kiln.build, kind, request)
      request.functions.fill = "void (void *, int)"
      assert.is_table(kiln.load(kind, request).fill)
      request.source = "__device__ void fill(float *, int) {}"
      request.compiler = kind == "cuda" and "nvcc" or "hipcc"
      refused("load", "no kernel 'fill'", kiln.load, kind, request)
    end)

    case("lists its devices", function()
      local second = { index = 1, name = "Stand-in 1", arch = vendor.archs[2], memory = 9 * 2 ^ 30 }
      assert.same(second, kiln.device.list(kind)[2])
      refused("device", "no %a+ device 2: 2 found", kiln.device.open, kind, 2)
    end)

    case("gets the arguments' bytes, the grid and the stream as given", function(driver)
      local every = build():load().every
      every:handle()
      driver:calls()
      driver.settings.sizes = { 8, 1, 8, 4, 8, 8, 1 }
      local launch = { grid = { 2, 3, 4 }, block = { 5, 6 }, shared = 7, stream = 0xabc0 }
      local pointer, long = U64(0x11223344) * 2 ^ 32 + 0x55667788, ffi.new("int64_t", -2 ^ 63) + 1
      every:launch(launch, pointer, -2, long, 1, -2, { 1, 2, 0.5 }, true)
      assert.same({
        "argument 8877665544332211",
        "argument fe",
        "argument 0100000000000080",
        "argument 0000803f",
        "argument 00000000000000c0",
        "argument 010002000000003f",
        "argument 01",
        vendor.launch .. " 2,3,4 5,6,1 7 0xabc0",
      }, driver:calls())
    end)

    case("gets copies, events and waits on the stream that was named", function(driver)
      local device, host = kiln.device.open(kind), ffi.new "int[3]"
      local a, b, stream = device:buffer("int", 3), device:buffer("int", 3), device:stream(0x50)
      local event = device:event(stream)
      assert.equal(0.25, event:since(event))
      driver:calls()
      b:copy(a:write(host, stream), stream):read(host, stream)
      stream:wait(event)
      local names =
        { A = address(a), B = address(b), H = address { handle = host }, E = address(event) }
      local expected = "MemcpyHtoDAsync $A $H 12 0x50; MemcpyDtoDAsync $B $A 12 0x50; "
        .. "MemcpyDtoHAsync $H $B 12 0x50; StreamWaitEvent 0x50 $E 0"
      local calls = table.concat(driver:calls(), "; "):gsub("_v2", ""):gsub("%f[%w]%l+(%u)", "%1")
      assert.equal(expected:gsub("%$(%u)", names), calls)
    end)

    case("frees what kiln made, once, and nothing that it adopted", function(driver)
      local device = kiln.device.open(kind)
      local own = device:buffer("int", 1)
      local handle = address(own)
      for _, object in ipairs { own, own, device:buffer("int", 1, 0x40), device:stream(0x50) } do
        object:free()
      end
      collectgarbage()
      device:buffer("int", 1)
      local freed = driver:calls "[FD][re][es][et]%w*_?v?2? 0x"
      assert.same({ 1, handle }, { #freed, freed[1]:match "0x.*" })
    end)

    case("is asked for nothing but the launch, even when garbage is waiting", function(driver)
      local fill, buffer = ready(driver)
      buffer.device:buffer("float", 1)
      collectgarbage()
      driver:calls()
      fill:launch(ONE, buffer, 1)
      fill:launch { grid = 0, block = 1, buffer, 1 }
      assert.same({ vendor.launch .. " 1,1,1 1,1,1 0 (nil)" }, driver:calls())
      buffer.device:buffer("float", 1)
      assert.equal(1, #driver:calls "Free")
    end)

    case("gets collected events back at the next event, and buffers only later", function(driver)
      local device = kiln.device.open(kind)
      device:buffer("float", 1)
      device:event()
      collectgarbage()
      driver:calls()
      device:event()
      local calls = table.concat(driver:calls(), "\n")
      assert.matches("EventDestroy", calls)
      assert.not_matches("Free", calls)
    end)

    case("refuses a misspelt option in later launches too", function()
      local request = { source = SOURCE, functions = { fill = "void (float *, int)" } }
      local fill, device = kiln.load(kind, request).fill, kiln.device.open(kind)
      local buffer = device:buffer("float", 1)
      local function launch(count, options)
        for i = 1, count do
          fill:launch(options, buffer, i)
        end
      end
      local right, wrong = { grid = 1, block = 1 }, { grid = 1, block = 1, shard = 8 }
      launch(999, right)
      assert.matches("no field 'shard'", box.failure(launch, 1, wrong).message)
      assert.matches("no field 'shard'", box.failure(launch, 1, wrong).message)
      launch(2, right)
      assert.matches("no field 'shard'", box.failure(launch, 1e5, wrong).message)
    end)

    case("is launched on without the Lua heap growing", function()
      local script = [[
        local request = { source = arg[2], functions = { fill = "void (float *, int)" } }
        local fill, device = kiln.load(arg[1], request).fill, kiln.device.open(arg[1])
        local buffer, stream = device:buffer("float", 1), device:stream()
        local block = { 8, 4 }
        local function loop()
          for i = 1, 1e5 do
            fill:launch({ grid = i, block = block, stream = stream }, buffer, i)
            fill:launch { grid = i, block = 32, buffer, i }
          end
        end
        loop() loop()
        collectgarbage "stop"
        local before = collectgarbage "count"
        loop()
        print((collectgarbage "count" - before) * 1024)]]
      local bytes = tonumber(box:run(script, { arguments = { kind, SOURCE } }))
      assert.is_true(bytes < 1e4, bytes .. " bytes in 200,000 launches")
    end)

    case("compiles once and loads once for each of two threads' contexts", function(driver)
      local compiled = kiln.stats().compiles
      local fill = build(kind == "rocm" and vendor.archs or nil):load().fill
      for index = 0, 1 do
        driver:on_thread(function()
          if kind == "cuda" then
            driver.library.gpu_new_context(0)
          else
            driver.library.hipSetDevice(index)
          end
          fill:launch(ONE, false, 1)
          fill:launch(ONE, false, 2)
        end)
      end
      local loads = driver:calls "ModuleLoadData"
      assert.same({ 2, compiled + 1 }, { #loads, kiln.stats().compiles })
      assert.not_equal(loads[1], loads[2])
    end)

    case("builds for the current device, and keeps architectures apart", function(driver)
      local first, second = build(), nil
      driver:on_thread(function()
        if kind == "cuda" then
          driver.library.gpu_new_context(1)
        else
          driver.library.hipSetDevice(1)
        end
        second = build()
        second:load().fill:launch(ONE, false, 1)
      end)
      assert.same({ vendor.native }, first:metadata().arch)
      assert.same({ { vendor.archs[2] }, "compiled" }, { second:metadata().arch, second.outcome })
      assert.same({ first.digest, "cached" }, { build().digest, build().outcome })
      kiln.device.open(kind)
      local fill, other = first:load().fill, kiln.device.open(kind, 1)
      local pattern = ("built for %s, and the device is %s"):format(vendor.native, vendor.archs[2])
      refused(
        "device",
        pattern,
        fill.launch,
        fill,
        { grid = 1, block = 1, device = other },
        false,
        1
      )
      assert.equal(0, kiln.device.open(kind).index)
    end)

    case("leaves the thread's context as it was, even after a refused launch", function()
      local home, other = kiln.device.open(kind), kiln.device.open(kind, 1)
      local fill, stream = build(vendor.archs[2]):load().fill, other:stream()
      fill:launch({ grid = 1, block = 1, stream = stream }, false, 1)
      local launch = { grid = 1, block = 2048, stream = stream }
      refused(
        "device",
        "fill with 1 x 1 x 1 blocks of 2048 x 1 x 1.*STATUS_1",
        fill.launch,
        fill,
        launch,
        false,
        1
      )
      assert.equal(home, kiln.device.open(kind))
    end)

    case("never sees a launch with the wrong arguments", function(driver)
      local fill, buffer = ready(driver)
      local ints, freed = buffer.device:buffer("int", 1), buffer.device:buffer("float", 1)
      freed:free()
      for pattern, arguments in pairs {
        ["takes 2 arguments, not 1"] = { ONE, buffer },
        ["takes 2 arguments, and was given more"] = { ONE, buffer, 1, 2 },
        ["argument 1 of fill is declared as 'float %*x'.*host memory"] = {
          ONE,
          ffi.new "float[4]",
          1,
        },
        ["cannot be a buffer of int"] = { ONE, ints, 1 },
        ["cannot be a string"] = { ONE, buffer, "1" },
        ["cannot be 1.5"] = { ONE, buffer, 1.5 },
        ["cannot be 2147483648$"] = { ONE, buffer, 2 ^ 31 },
        ["cannot be 4294967296ULL"] = { ONE, buffer, U64(2 ^ 32) },
        ["buffer has been freed"] = { ONE, freed, 1 },
        ["begins with a table"] = { buffer, 1 },
        ["did you mean 'block'"] = { { grid = 1, blocks = 1 }, buffer, 1 },
        ["one to three whole numbers"] = { { grid = -1, block = 1 }, buffer, 1 },
      } do
        refused("usage", pattern, fill.launch, fill, unpack(arguments))
      end
      assert.same({}, driver:calls "Launch")
      fill:launch { grid = 1, block = 1, ffi.new "void *", U64(5) }
      assert.equal(1, #driver:calls "Launch")
    end)

    case("says when it has no device", function(driver)
      driver.settings.devices = 0
      assert.same({}, kiln.device.list(kind))
      refused("device", "driver finds no device.*name the architecture", build)
    end)

    case("keeps its driver loaded as the Lua state closes", function()
      local script = [[
        LAST = newproxy(true) -- The oldest object is finalized last.
        getmetatable(LAST).__gc = function()
          print(io.open("/proc/self/maps"):read("*a"):match "driver%.so")
        end
        kiln.device.open(arg[1])]]
      assert.equal("driver.so", box:run(script, { arguments = { kind } }))
    end)

    case("takes functions that its library has from another", function()
      local layer, source = box:path "layer.so", box:write("layer.c", "")
      process.run {
        "gcc",
        "-shared",
        source,
        "-Wl,--no-as-needed",
        box:path "driver.so",
        "-o",
        layer,
      }
      box:setenv(("KILN_%s_DRIVER"):format(kind:upper()), layer)
      assert.equal(2, #kiln.device.list(kind))
    end)

    it("says when it has no driver", function()
      box:setenv(("KILN_%s_DRIVER"):format(kind:upper()), box:path "absent.so")
      refused("device", "^there is no %u+ %l+: install .*absent.so", kiln.device.open, kind)
    end)

    case("gets back an event that it would not record", function(driver)
      local device, stream = kiln.device.open(kind), kiln.device.open(kind, 1):stream()
      refused("device", "could not record", device.event, device, stream)
      assert.matches("EventDestroy", table.remove(driver:calls()))
    end)

    if kind == "rocm" then
      case("is left with no error for the host to find", function(driver)
        local fill = ready(driver)
        refused("device", "STATUS_1", fill.launch, fill, { grid = 1, block = 2048 }, false, 1)
        assert.equal(0, driver.library.hipGetLastError())
      end)

      case("never sees code for other features, on which it would abort", function(driver)
        local fill = build("gfx90a:xnack+"):load().fill
        refused("device", "the device is gfx90a:sramecc%+:xnack%-;", fill.handle, fill)
        assert.same({}, driver:calls "ModuleLoad")
        build("gfx90a:xnack-"):load().fill:handle()
      end)
      return
    end

    case("has a primary context retained once, and again after a reset", function(driver)
      local old = kiln.device.open(kind, 0)
      assert.equal(old, kiln.device.open(kind, 0))
      assert.equal(1, #driver:calls "Retain")
      driver.library.cuDevicePrimaryCtxReset_v2(0)
      refused("device", "has been destroyed", old.buffer, old, "int", 1)
      assert.is_table(kiln.device.open(kind, 0):buffer("int", 1))
    end)

    case("does not blame a launch for an earlier kernel's fault", function(driver)
      local fill = ready(driver)
      driver.library.gpu_fault = 700
      refused("device", "STATUS_700 %(an earlier kernel", fill.launch, fill, ONE, false, 1)
    end)

    case("says that it does not survive a fork", function()
      local script = [[
        local device, posix = kiln.device.open "cuda", require "support.posix"
        if posix.unistd.fork() ~= 0 then return posix.sys.wait.wait() and nil end
        print(select(2, pcall(device.sync, device)))
        io.stdout:flush()
        posix.unistd._exit(0)]]
      assert.matches("does not survive a fork", box:run(script))
    end)

    case("loads again where a destroyed context's address is reused", function(driver)
      local old = driver.library.gpu_new_context(0)
      local fill, device = build():load().fill, kiln.device.open(kind, old)
      fill:launch(ONE, false, 1)
      driver.library.cuCtxDestroy_v2(old)
      assert.is_true(old == driver.library.gpu_new_context(0))
      fill:launch(ONE, false, 1)
      assert.equal(2, #driver:calls "ModuleLoadData")
      refused("device", "has been destroyed", device.buffer, device, "int", 1)
    end)

    case("opts in to large shared memory, when it is first needed", function(driver)
      local fill, buffer = ready(driver)
      for _, kibibytes in ipairs { 48, 100, 100, 64, 200 } do
        fill:launch { grid = 1, block = 1, shared = kibibytes * 1024, buffer, 1 }
      end
      assert.same(
        { "cuFuncSetAttribute 102400", "cuFuncSetAttribute 204800" },
        driver:calls "Attribute"
      )
      refused(
        "device",
        "less shared memory",
        fill.launch,
        fill,
        { grid = 1, block = 1, shared = 2 ^ 20 },
        buffer,
        1
      )
    end)

    case("shows the driver's log when a load fails", function(driver)
      driver.library.gpu_refuses_ptx = 1
      local fill = build(nil, "ptx"):load().fill
      refused("device", "could not load: STATUS_218\nptxas fatal: 100%% refused", fill.handle, fill)
    end)

    for _, output in ipairs { "cubin", "ptx" } do
      case("names both versions when it is too old for a " .. output, function(driver)
        driver.settings.version = 11080
        local fill = build(nil, output):load().fill
        local compiled = kiln.stats().compiles
        local pattern = "CUDA 11.8, older than the toolkit's %d+%.%d: update the driver"
        refused("device", pattern, fill.launch, fill, ONE, false, 1)
        assert.same({ compiled, "cached" }, { kiln.stats().compiles, build(nil, output).outcome })
      end)
    end
  end)
end
