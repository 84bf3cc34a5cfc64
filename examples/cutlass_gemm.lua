-- This example compiles a CUTLASS GEMM for tensor cores, and prints its kernel's use of registers.
-- It needs no GPU. Set KILN_CUDA_CUTLASS to CUTLASS's folder, or to where the nvidia-cutlass
-- package is installed.
local kiln = require "kiln"

local GEMM = [[
#include <cutlass/gemm/device/gemm.h>

using namespace cutlass;
using Gemm = gemm::device::Gemm<
  half_t, layout::RowMajor, half_t, layout::ColumnMajor, float, layout::RowMajor, float,
  arch::OpClassTensorOp, arch::Sm80,
  gemm::GemmShape<TILE, TILE, 32>, gemm::GemmShape<32, 32, 32>, gemm::GemmShape<16, 8, 16>>;

// c = a b, in the device's memory. Returns a cutlass::Status, in which 0 is success.
extern "C" int multiply(int m, int n, int k, void *a, void *b, float *c, void *stream) {
  Gemm::Arguments arguments({m, n, k}, {(half_t *)a, k}, {(half_t *)b, k}, {c, n}, {c, n}, {1, 0});
  return (int)Gemm()(arguments, nullptr, (cudaStream_t)stream);
}
]]

local artifact = kiln.build("cuda", {
  source = GEMM,
  cutlass = true,
  arch = "sm_80",
  defines = { TILE = 64 },
  output = "shared",
  functions = { multiply = "int (int, int, int, void *, void *, float *, void *)" },
})
assert(artifact:load().multiply)

local _, kernel = next(artifact:metadata().kernels)
local line = "a 64 by 64 tile takes %d registers and spills %d bytes (%s)"
print(line:format(kernel.registers, kernel.spill_stores, artifact.outcome))
