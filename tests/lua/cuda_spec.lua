-- These tests check what the cuda backend builds, with the real NVRTC and nvcc.
local gpu = require "support.gpu"
local kiln = require "kiln"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)
local it = require("support.toolchains").needing(it, pending) "cuda"
local build = gpu.builder "cuda"

local HUNGRY = [[
namespace deep { __global__ void __launch_bounds__(1024, 2) hungry(volatile float *x) {
  __shared__ float tile[64];
  float kept[80];
  _Pragma("unroll") for (int i = 0; i < 80; i++) kept[i] = x[i];
  tile[threadIdx.x] = *x;
  __syncthreads();
  _Pragma("unroll") for (int i = 0; i < 80; i++) x[i] = kept[79 - i] + tile[3];
} }
]]

for _, compiler in ipairs { "nvrtc", "nvcc" } do
  describe(compiler, function()
    local make = gpu.builder("cuda", compiler)

    it("makes a cubin for each arch", function()
      local old, new = make { arch = "8.0" }, make { arch = "sm_90a" }
      assert.same({ { 80 }, { 90 } }, { gpu.cubins(gpu.bytes(old)), gpu.cubins(gpu.bytes(new)) })
      assert.matches("FUNC +GLOBAL.*_Z5scalePff", gpu.readelf(old, "-s"))
      assert.equal("cached", make({ arch = "sm_80" }).outcome)
    end)

    it("makes PTX, with exact division unless asked", function()
      assert.matches("%.target sm_90.*div%.rn%.f32", gpu.bytes(make { arch = "compute_90" }))
      assert.matches("div%.approx", gpu.bytes(make { output = "ptx", fast_math = true }))
    end)

    it("makes LTO IR", function()
      assert.equal("\237\67\78\127", gpu.bytes(make { output = "ltoir" }):sub(1, 4))
    end)

    it("keeps line information only if asked", function()
      local artifact = kiln.config.patch({ keep_sources = false }, make, { debug = true })
      assert.matches("debug_line", gpu.readelf(artifact, "-S"))
      assert.is_false(gpu.holds(artifact, box.cache))
      assert.not_matches("debug_line", gpu.readelf(make {}, "-S"))
    end)

    it("reports registers, spills and shared memory, from the cache too", function()
      local functions = { scale = gpu.FUNCTIONS.scale, ["deep::hungry"] = "void (float *)" }
      for _, outcome in ipairs { "compiled", "cached" } do
        local artifact = make { source = HUNGRY .. gpu.KERNEL, functions = functions }
        local kernels = artifact:metadata().kernels
        local hungry, scale = kernels["deep::hungry"], kernels.scale
        assert.same({ outcome, 32, 256 }, { artifact.outcome, hungry.registers, hungry.shared })
        assert.is_true(hungry.spill_stores > 0 and hungry.spill_loads > 0 and hungry.stack > 0)
        assert.same({ "_Z5scalePff", 0, 0 }, { scale.symbol, scale.shared, scale.spill_stores })
      end
    end)
  end)
end

describe("cuda", function()
  it("describes the arch that a flag names, which is the one that is built", function()
    for _, flags in ipairs { { "-arch=sm_80" }, { "--gpu-architecture", "sm_80" } } do
      local artifact = build { arch = "sm_90", flags = flags, output = "ptx" }
      assert.matches("%.target sm_80", gpu.bytes(artifact))
      assert.same({ "sm_80" }, artifact:metadata().arch)
    end
  end)

  it("makes a fatbin of several archs", function()
    local artifact = build { arch = { "sm_80", "sm_90a" }, functions = gpu.FUNCTIONS }
    assert.equal("\80\237\85\186", gpu.bytes(artifact):sub(1, 4))
    assert.same({ 80, 90 }, gpu.cubins(gpu.bytes(artifact)))
    local metadata = artifact:metadata()
    assert.same({ "fatbin", { "sm_80", "sm_90a" } }, { metadata.output, metadata.arch })
    assert.is_true(metadata.kernels.scale.registers > 0)
  end)

  it("makes an object, and links it into an executable", function()
    local object = build { source = gpu.KERNEL .. "int part() { return 7; }", output = "object" }
    assert.same({ 90 }, gpu.cubins(gpu.bytes(object)))
    local source = '#include <cstdio>\nint part(); int main() { printf("%d", part()); }'
    local program = build { source = source, objects = { object }, output = "executable" }
    assert.equal("7", process.run { program:path() })
  end)

  it("inlines device code across objects with lto", function()
    local source = "__device__ float halve(float x) { return x / 2; }"
    local object = build { source = source, output = "object", lto = true }
    assert.same({}, gpu.cubins(gpu.bytes(object)))
    local library = build {
      source = "__device__ float halve(float); __global__ void apply(float *x) { *x = halve(*x); }",
      objects = { object },
      output = "shared",
      lto = true,
    }
    assert.is_true(gpu.holds(library, ".text._Z5applyPf"))
    assert.is_false(gpu.holds(library, ".text._Z5halvef"))
  end)

  it("rejects what cannot be made", function()
    for message, request in pairs {
      ["is like sm_90"] = { arch = "gfx90a" },
      ["is for one arch"] = { arch = { "sm_80", "sm_90" }, output = "cubin" },
      ["for a real arch"] = { arch = "compute_90", output = "cubin" },
      ["what is linked"] = { lto = true, output = "ptx" },
      ["links for one arch"] = { arch = { "sm_80", "sm_90" }, output = "shared", lto = true },
      ["NVRTC cannot make"] = { compiler = "nvrtc", output = "shared" },
    } do
      assert.matches(message, box.failure(build, request).message)
    end
  end)

  it("says what to install", function()
    box:setenv("CUTLASS_PATH", box.folder)
    assert.matches("pip install .*nvidia%-cutlass", box.failure(build, { cutlass = true }).message)
    box:setenv("CUDA_HOME", box.folder)
    local failure = box.failure(kiln.build, "cuda", { source = "", arch = "sm_90" })
    assert.equal("toolchain", failure.kind)
    assert.matches("no CUDA toolkit in .*KILN_CUDA_HOME", failure.message)
  end)
end)
