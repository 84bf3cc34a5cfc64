-- Each GPU compiler finds a kernel by any of its names.
local gpu = require "support.gpu"
local needing = require("support.toolchains").needing(it, pending)
local symbols = require "kiln.plugins.lib.gpu.symbols"

local box = require "support.sandbox"(before_each, after_each)

local SOURCE = [[
namespace ns { template <class T, int N> __global__ void k(T *x) { x[0] = N; } }
typedef float real;
__global__ void over(float *x) { *x = 1; }
__global__ void over(int *x) { *x = 2; }
__device__ __noinline__ void plain(int *x) { *x = 3; }
namespace other { __global__ void plain(int *x) { ::plain(x); } }
extern "C" __global__ void c_name(float *x) { *x = 4; }
static __global__ void local(float *x) { *x = 5; }
namespace { template <class T> __global__ void hidden(T *__restrict__ x) { *x = 6; } }
template <void (*F)(int *)> __global__ void apply(int *x) { F(x); }
]]
-- Each name has its signature, and a pattern for its symbol.
local NAMES = {
  ["ns::k<float, 8>"] = { "void (float *)", "^_ZN2ns1kIfLi8EEEvPT_$" },
  ["ns::k<real,\n4+4>"] = { "void (float *)", "^_ZN2ns1kIfLi8EEEvPT_$" },
  ["ns::k<int, (1 > 0)>"] = { "void (int *)", "^_ZN2ns1kIiLi1EEEvPT_$" },
  _ZN2ns1kIdLi3EEEvPT_ = { "void (double *)", "^_ZN2ns1kIdLi3EEEvPT_$" },
  ["over(float *)"] = { "void (float *)", "^_Z4overPf$" },
  _Z4overPi = { "void (int *)", "^_Z4overPi$" },
  ["other::plain"] = { "void (int *)", "^_ZN5other5plainEPi$" },
  c_name = { "void (float *)", "^c_name$" },
  ["local"] = { "void (float *)", "_ZL?5localPf" },
  __nv_static_10__5e_4_k_cu__Z5localPf = { "void (float *)", "_ZL?5localPf" },
  __nv_static_20__5e_4_k_cu__Z4overPf__Z5localPf = { "void (float *)", "_ZL?5localPf" },
  ["_ZL5localPf.intern.5e"] = { "void (float *)", "_ZL?5localPf" },
  _Z5applyIXadL_Z5plainPiEEEvS0_ = { "void (int *)", "^_Z5applyIXadL_Z5plainPiEEEvS0_$" },
  ["hidden<int>"] = { "void (int *)", "_GLOBAL__N_.*6hiddenIiEEvPT_" },
  _ZN12_GLOBAL__N_16hiddenIfEEvPT_ = { "void (float *)", "_GLOBAL__N_.*6hiddenIfEEvPT_" },
}
local FUNCTIONS = {}
for name, expected in pairs(NAMES) do
  FUNCTIONS[name] = expected[1]
end

local function assert_named(build, request)
  request.source, request.functions = SOURCE, FUNCTIONS
  local artifact = build(request)
  local kernels = artifact:load()
  for name, expected in pairs(NAMES) do
    assert.matches(expected[2], kernels[name].symbol)
  end
  return artifact, kernels
end

for compiler, backend in pairs { nvrtc = "cuda", nvcc = "cuda", hiprtc = "rocm", hipcc = "rocm" } do
  describe(compiler, function()
    local it, build = needing(backend), gpu.builder(backend, compiler)

    it("names instances, overloads, local kernels and symbols", function()
      local artifact, kernels = assert_named(build, {})
      for name in pairs(NAMES) do
        local symbol = kernels[name].symbol
        assert.is_true(gpu.holds(artifact, symbol .. (backend == "rocm" and ".kd\0" or "\0")))
        assert.equal(backend == "cuda", kernels[name].metadata.registers ~= nil)
      end
    end)

    it("says plainly that a name stands for several kernels", function()
      local request = { source = SOURCE, functions = { over = "void (float *)" } }
      local log = box.failure(build, request).log
      assert.matches("overloaded function", log:match "error: [^\n]*")
      assert.not_matches("kiln_of", log)
    end)

    it("checks the signature of a symbol", function()
      local request = { source = SOURCE, functions = { _Z4overPi = "void (float *)" } }
      assert.matches("the parameters of _Z4overPi are not", box.failure(build, request).log)
    end)
  end)
end

describe("nvcc", function()
  local it, build = needing "cuda", gpu.builder("cuda", "nvcc")

  it("names the kernels of PTX, and of a fatbin that has only PTX", function()
    assert_named(build, { arch = "compute_90" })
    local artifact = build { output = "ltoir", functions = gpu.FUNCTIONS }
    assert.equal("_Z5scalePff\n", artifact:read "names")
    assert_named(build, { arch = { "compute_80", "compute_100" } })
  end)

  it("names the kernels of linked code, and with the caller's own --keep", function()
    local _, kernels = assert_named(build, { flags = { "-rdc=true", "--keep" } })
    assert.is_number(kernels["local"].metadata.registers)
    assert_named(build, { lto = true })
  end)

  it("makes the same code whether or not a kernel is named", function()
    local function code(functions)
      return gpu.bytes(build { functions = functions })
    end
    assert.equal(code(nil), code(gpu.FUNCTIONS))
  end)

  it("rejects a name that means a different kernel for each arch", function()
    local request = {
      source = SOURCE .. "#ifdef __CUDA_ARCH__\n#define N __CUDA_ARCH__\n#endif",
      functions = { ["ns::k<int, N>"] = "void (int *)" },
      arch = { "sm_80", "sm_90" },
    }
    assert.matches("not the same for each arch", box.failure(build, request).log)
  end)
end)

needing "rocm"("hipcc names the kernels of linked code, and of several archs at -O0", function()
  assert_named(gpu.builder "rocm", { flags = { "-fgpu-rdc" } })
  assert_named(gpu.builder "rocm", { arch = { "gfx90a", "gfx1030" }, flags = { "-O0" } })
end)

-- Without `functions`, these compilers make what the first release made with them.
for compiler, backend in pairs { nvcc = "cuda", hipcc = "rocm" } do
  needing(backend)(compiler .. "'s results load as the first release bundled them", function()
    local artifact = gpu.builder(backend, compiler) { source = SOURCE }
    local found = symbols.read(artifact, { "c_name", "other::plain" }, artifact:read())
    assert.same({ c_name = "c_name", ["other::plain"] = "_ZN5other5plainEPi" }, found)
  end)
end
