-- Tests the linking of device code, and the PTX in fatbins, with the real nvcc and hipcc.
local disk = require "support.disk"
local gpu = require "support.gpu"
local kiln = require "kiln"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)
local needing = require("support.toolchains").needing(it, pending)

local CALLER = [[
__device__ float part(float);
extern "C" __global__ void apply(float *x) { *x = part(*x); }]]
local PART = [[
__device__ float part(float x) {
  __shared__ volatile float tile[%d];
  tile[threadIdx.x] = x;
  return tile[0] * 2;
}]]
local PARENT = [[
static __global__ void child(float *x) { *x += 5; }
extern "C" __global__ void parent(float *x) { child<<<1, 1>>>(x); }]]
local APPLY = { apply = "void (float *)" }

local function elf_type(artifact)
  return gpu.readelf(artifact, "-h"):match "Type: +(%u+)"
end

local function assert_refused(build, cases)
  for message, request in pairs(cases) do
    assert.matches(message, box.failure(build, request).message)
  end
end

describe("cuda", function()
  local it = needing "cuda"
  local build = gpu.builder "cuda"

  local function part(output, floats, arch)
    local request = { source = PART:format(floats or 64), output = output, relocatable = true }
    request.arch = arch or "sm_80"
    return build(request)
  end

  local function link(request)
    request.source, request.functions = request.source or CALLER, APPLY
    request.arch = request.arch or "sm_80"
    return build(request)
  end

  it("links each kind of input, and reports the linked kernel's usage", function()
    local object = part "object"
    process.run { "ar", "rc", disk.make_folder(box:path "my libs") .. "/libpart.a", object:path() }
    for _, request in ipairs {
      { objects = { part "cubin" } },
      { objects = { part "ptx" } },
      { objects = { object:path() } },
      { libs = { "part" }, lib_dirs = { "my libs" } },
      { objects = { part "ltoir" }, lto = true },
    } do
      local artifact = link(request)
      local metadata = artifact:metadata()
      assert.same({ "EXEC", 256 }, { elf_type(artifact), metadata.kernels.apply.shared })
      assert.is_nil(metadata.relocatable)
      assert.equal(not request.lto, gpu.holds(artifact, ".text._Z4partf"))
    end
  end)

  it("links a fatbin of several archs, and objects alone", function()
    local archs = { "sm_80", "sm_90" }
    local caller = build { source = CALLER, arch = archs, relocatable = true }
    assert.is_true(caller:metadata().relocatable)
    local objects = { caller, part("ptx", 64, "compute_80") }
    local artifact = kiln.build("cuda", { objects = objects, arch = archs })
    assert.same({ 80, 90 }, gpu.cubins(gpu.bytes(artifact)))
    assert.is_nil(artifact:metadata().relocatable)
    assert.equal(256, artifact:metadata().kernels.apply.shared)
  end)

  it("links cudadevrt for a kernel that launches a kernel", function()
    local functions = { child = "void (float *)" }
    local artifact = build { source = PARENT, flags = { "-dc", "-dlink" }, functions = functions }
    assert.is_true(gpu.holds(artifact, "\0" .. artifact:metadata().kernels.child.symbol .. "\0"))
    assert.equal("EXEC", elf_type(artifact))
    assert.not_matches("UND __cudaCDP", gpu.readelf(artifact, "-s"))
    assert.equal(2, #kiln.util.sorted_keys(artifact:metadata().kernels))
  end)

  it("keeps its kernels with lto, beside cudadevrt and code that is not for LTO", function()
    local artifact = link { source = CALLER .. PARENT, objects = { part "cubin" }, lto = true }
    assert.is_true(gpu.holds(artifact, ".text.apply") and gpu.holds(artifact, ".text.parent"))
  end)

  it("never loads relocatable code, however it was asked for", function()
    local hidden = build { flags = "-Xptxas=-c", compiler = "nvcc" }
    for _, artifact in ipairs { part "cubin", hidden } do
      assert.same({ "REL", true }, { elf_type(artifact), artifact:metadata().relocatable })
      assert.matches("is relocatable", box.failure(artifact.load, artifact).message)
    end
  end)

  it("sees a changed input, traced or not", function()
    for _, watch in ipairs { true, false } do
      local path = box:path(tostring(watch) .. ".cubin")
      local function shared_after(floats)
        if floats then disk.write(path, part("cubin", floats):read()) end
        local artifact = kiln.config.patch({ watch = watch }, link, { objects = { path } })
        return artifact.outcome .. " " .. artifact:metadata().kernels.apply.shared
      end
      local seen = { shared_after(64), shared_after(), shared_after(32) }
      assert.same({ "compiled 256", "cached 256", "compiled 128" }, seen)
    end
  end)

  it("says why it cannot link", function()
    local whole = build { arch = "sm_80" }
    assert_refused(link, {
      ["Undefined reference to '_Z4partf'[^\n]*\n*[^\n]*\n?[^\n]*$"] = {
        flags = "-rdc=true",
        defaults = false,
      },
      ["has no relocatable device code"] = { objects = { whole }, defaults = false },
      ["there is none for 'absent'"] = { libs = { "absent" } },
      ["libx.so is not one"] = { libs = { "./libx.so" } },
      ["cannot have the source"] = { objects = { "part.cu" } },
      ["needs lto = true"] = { objects = { "x.ltoir" } },
      ["ptx is not linked, so cannot have 'libs'"] = { output = "ptx", libs = { "m" } },
      ["relocatable code is not linked"] = { relocatable = true, objects = { "x.o" } },
      ["NVRTC cannot link"] = { compiler = "nvrtc", flags = "-rdc=true" },
      ["a link makes no PTX"] = { arch = { "sm_80", "compute_90" }, lto = true },
      ["cannot be relocatable"] = { output = "shared", relocatable = true },
      ["has no 'functions'"] = { output = "object" },
    })
  end)

  it("gives a fatbin PTX for later GPUs, unless its source needs its own GPU", function()
    local function targets(arch, source)
      local request = { arch = arch, source = source, output = "fatbin", flags = "--no-compress" }
      local found = {}
      for target in gpu.bytes(build(request)):gmatch "%.target (sm_%w+)" do
        table.insert(found, target)
      end
      table.sort(found)
      return found
    end
    assert.same({ "sm_90", "sm_90a" }, targets "sm_90a")
    assert.same({ "sm_100", "sm_100f" }, targets "sm_100f")
    local hopper = '__global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }'
    assert.same({ "sm_90a" }, targets("sm_90a", hopper))
  end)

  it("keeps a side output named link.d", function()
    box:write("link.cu", gpu.KERNEL)
    build { file = "link.cu", flags = { "-rdc=true", "-MD" } }
    assert.matches("^link.cubin *:.*link.cu", disk.read "link.d")
  end)

  it("runs linked code, and a kernel that launches a kernel #gpu", function()
    local device = gpu.device(pending)
    local x = device:buffer("float", { 3 })
    for _, output in ipairs { "cubin", "ltoir" } do
      local objects = { part(output, 64, "native") }
      local artifact = link { objects = objects, arch = "native", lto = output == "ltoir" }
      artifact:load().apply:launch({ grid = 1, block = 1 }, x)
    end
    local request = { source = PARENT, functions = { parent = "void (float *)" } }
    request.libs = { "cudadevrt" }
    kiln.load("cuda", request).parent:launch({ grid = 1, block = 1 }, x)
    gpu.assert_computed(17, x:read()[0])
  end)

  it("shows why a real driver rejects PTX #gpu", function()
    gpu.device(pending)
    gpu.skip_on_mock(pending)
    local artifact = link { output = "ptx", arch = "native", relocatable = true }
    local kernel = artifact:load().apply
    assert.matches("_Z4partf", box.failure(kernel.handle, kernel).message)
  end)
end)

describe("rocm", function()
  local it = needing "rocm"
  local build = gpu.builder "rocm"

  it("links relocatable objects and libraries into a code object", function()
    local object = build { source = PART:format(64), output = "object", relocatable = true }
    assert.is_true(object:metadata().relocatable)
    process.run { "ar", "rc", "libpart.a", object:path() }
    for _, request in ipairs { { objects = { object } }, { libs = { "part" }, lib_dirs = { "." } } } do
      request.source = CALLER
      local artifact = build(request)
      assert.is_true(gpu.holds(artifact, "apply.kd"))
      assert.is_nil(artifact:metadata().relocatable)
    end
  end)

  it("says why it cannot link", function()
    assert_refused(build, {
      ["undefined .*part%(float%)"] = { source = CALLER, flags = "-fgpu-rdc", defaults = false },
      ["cannot be relocatable"] = { relocatable = true },
      ["object is not linked"] = { output = "object", libs = { "m" } },
      ["with no link"] = { compiler = "hiprtc", flags = "-fgpu-rdc" },
    })
  end)
end)
