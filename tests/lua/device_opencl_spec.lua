-- Tests the opencl backend: what its binaries depend on, and its errors.
local disk = require "support.disk"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

-- A driver reads its variables once, so each case has processes of its own.
local RUN = [[
  local device = kiln.device.open("opencl", tonumber(arg[2] or 0))
  local artifact = kiln.build("opencl", { source = arg[1], include_dirs = { "include" },
    device = device, functions = { put = "void (int *)" } })
  local buffer = device:buffer("int", 1)
  artifact:load().put:launch { grid = 1, block = 1, device = device, buffer }
  print(buffer:read()[0], artifact.outcome)]]
local PUT = "kernel void put(global int *x) { *x = %s; }"

local function run(source, index)
  return box:run(RUN, { arguments = { source, index } })
end

local function failure_of(call)
  local script =
    'local _, failure = pcall(function() %s end) print(failure.kind .. ": " .. failure.message)'
  return box:run(script:format(call))
end

local function case(name, test)
  it(name, function()
    if not disk.exists "/etc/OpenCL/vendors/pocl.icd" then return pending "needs PoCL" end
    box:setenv("POCL_CACHE_DIR", box:path "pocl")
    box:setenv("OCL_ICD_VENDORS", "/etc/OpenCL/vendors/pocl.icd")
    test()
  end)
end

describe("opencl", function()
  case("refuses a pointer to another kind of number, and takes stream 0 for the default", function()
    assert.equal(
      "load\t3",
      box:run [[
    local request = { source = "kernel void put(global int *x) { *x = 3; }", functions = { put = "void (float *)" } }
    local failure, buffer = select(2, pcall(kiln.load, "opencl", request)), kiln.device.open("opencl"):buffer("int", 1)
    request.functions.put = "void (int *)"
    kiln.load("opencl", request).put:launch { grid = 1, block = 1, stream = 0, buffer }
    print(failure.kind, buffer:read()[0])]]
    )
  end)

  case("keeps a binary for each device and driver", function()
    box:setenv("POCL_DEVICES", "basic pthread")
    local source = PUT:format(7)
    assert.same({ "7\tcompiled", "7\tcompiled" }, { run(source, "0"), run(source, "1") })
    assert.same({ "7\tcached", "7\tcached" }, { run(source, "0"), run(source, "1") })
    local astray = [[kiln.load("opencl", { source = %q, functions = { put = "void (int *)" } }).put
      :handle(kiln.device.open("opencl", 1))]]
    assert.matches(
      "^device: this kernel was built for '.*PoCL.*', and the device is",
      failure_of(astray:format(source))
    )
  end)

  -- This library stands between kiln and PoCL, which then has no device for a rank without a GPU.
  local HIDING = [[
#include <dlfcn.h>
#include <stdlib.h>
int clGetPlatformIDs(unsigned room, void *platforms, unsigned *count) {
  __typeof__(clGetPlatformIDs) *real = dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), __func__);
  return getenv("CUDA_VISIBLE_DEVICES") ? real(room, platforms, count) : -1001;
}]]

  case("builds on the devices that its rank sees, and shares with other ranks", function()
    local flags = { "-shared", "-fPIC", "-Wl,--no-as-needed", "-l:libOpenCL.so.1" }
    process.run { "gcc", box:write("hiding.c", HIDING), "-o", "hiding.so", unpack(flags) }
    box:setenv("KILN_OPENCL_DRIVER", box:path "hiding.so")
    box:setenv("CUDA_VISIBLE_DEVICES", "3")
    local blind = 'kiln.build("opencl", { source = %q, include_dirs = { "include" }, '
      .. "env = { CUDA_VISIBLE_DEVICES = false } })"
    assert.matches("cannot find the device", failure_of(blind:format(PUT:format(7))))
    assert.equal("7\tcompiled", run(PUT:format(7)))
    box:setenv("CUDA_VISIBLE_DEVICES", "5")
    assert.equal("7\tcached", run(PUT:format(7)))
  end)

  case("meets the checks for a plugin, such as leaking no paths", function()
    local ran = box:kiln("plugin", "check", "opencl")
    assert.equal(0, ran.status, ran.stdout)
  end)

  case("sees an edited header", function()
    local source = '#include "value.h"\n' .. PUT:format "VALUE"
    box:write("include/value.h", "#define VALUE 1\n")
    assert.same({ "1\tcompiled", "1\tcached" }, { run(source), run(source) })
    box:write("include/value.h", "#define VALUE 2\n")
    assert.equal("2\tcompiled", run(source))
  end)

  case("reports a compile error at the user's line", function()
    local call =
      [[kiln.build("opencl", { source = "\n\nkernel void f() { oops; }", defines = { A = 1 } })]]
    assert.matches("^compile: .*kernel.cl:3:%d+.*oops", failure_of(call))
  end)

  case("counts a kernel's own local arrays against the device's shared memory", function()
    local launch = [[kiln.load("opencl", { functions = { put = "void (int *)" }, source =
      "kernel void put(global int *x) { local int q[1 << 26]; q[*x] = 1; *x = q[*(x + 1)]; }" })
      .put:launch { grid = 1, block = 1, kiln.device.open("opencl"):buffer("int", { 0, 0 }) }]]
    assert.matches("^device: .*the device has less shared memory", failure_of(launch))
  end)

  case("waits for a queue of the caller's when the device is synchronised", function()
    local script = [[
      local opencl, device = require "kiln.plugins.opencl.driver", kiln.device.open "opencl"
      local put = kiln.load("opencl", { functions = { put = "void (int *)" }, source =
        "kernel void put(volatile global int *x) { for (int i = 1; i <= 200000000; i++) *x = i; }" }).put
      local queue = opencl.create("new_stream", device.handle, device.context.device, 0)
      local buffer = device:buffer("int", { 0 })
      put:launch { grid = 1, block = 1, stream = queue, buffer }
      device:sync()
      print(buffer:read()[0])]]
    assert.equal("200000000", box:run(script))
  end)

  case("refuses a context with several devices", function()
    box:setenv("POCL_DEVICES", "pthread pthread")
    local adopt = [[local opencl = require "kiln.plugins.opencl.driver"
      local driver = opencl.open "libOpenCL.so.1"
      local both = require("ffi").new("void *[2]", driver.open(0).device, driver.open(1).device)
      kiln.device.open("opencl", opencl.create("new_context", nil, 2, both, nil, nil))]]
    assert.matches("^device: .*several devices", failure_of(adopt))
  end)

  case("does not take a number's typedef for an image", function()
    local call = [[kiln.load("opencl", { functions = { put = "void (float *)" },
      source = "typedef long index_t; kernel void put(index_t i) {}" })]]
    assert.matches("^load: the parameters of put are %(index_t%)", failure_of(call))
  end)

  case("checks a typedef as what it stands for, and takes no float for a vector", function()
    local script = [=[
      local source = [[
        typedef float real; typedef real scalar; typedef enum { A } mode; typedef struct { int a, b; } pair;
        typedef struct hidden hidden; typedef global short *shorts; typedef uint uindex;
        kernel void put(global real *x, scalar by, mode m, pair p, global hidden *h, shorts s, uindex i, int2 v) {}
        #define float long]]
      local right = { "float *", "float", "int", "int64_t", "void *", "short *", "unsigned", "uint64_t" }
      local function try(index, type)
        local types = { unpack(right) }
        types[index] = type
        local signature = "void (" .. table.concat(types, ", ") .. ")"
        local ok, failure = pcall(kiln.load, "opencl", { source = source, functions = { put = signature } })
        io.write(ok and "loaded " or failure.message:match "; (real is %a+)" .. " ")
      end
      try(1, "const float *")
      for index, type in pairs { "int *", "int", "float", "double", [6] = "int *", [7] = "float", [8] = "double" } do
        try(index, type)
      end]=]
    assert.equal("loaded" .. (" real is float"):rep(7), (box:run(script):gsub(" $", "")))
  end)

  case("refuses a structure or a vector of another size", function()
    local load = [[kiln.load("opencl", { source = %q, functions = { put = "void (int)" } })]]
    for type, size in pairs { ["struct pair"] = 8, int3 = 16, big = 4000 } do
      local source = "struct pair { int a, b; }; typedef struct { char a[4000]; } big;"
        .. ("kernel void put(%s p) {}"):format(type)
      assert.matches(
        ("^load: .*; %s is %d bytes"):format(type, size),
        failure_of(load:format(source))
      )
    end
  end)

  case("refuses a signature that is not the kernel's", function()
    local call = ([[kiln.load("opencl", { source = %q, functions = { %%s } })]]):format(
      PUT:format(1)
    )
    assert.matches(
      "^load: the parameters of put are %(int%*%)",
      failure_of(call:format 'put = "void (int)"')
    )
    assert.matches(
      "^load: the program has no kernel 'get'",
      failure_of(call:format 'get = "void ()"')
    )
  end)

  it("says when there is no device, or no library", function()
    box:setenv("OCL_ICD_VENDORS", disk.make_folder(box:path "none"))
    assert.matches("^device: .*OpenCL.*: install", failure_of 'kiln.device.open "opencl"')
    box:setenv("KILN_OPENCL_DRIVER", box:path "absent.so")
    assert.matches("^device: there is no OpenCL", failure_of 'kiln.device.open "opencl"')
  end)
end)
