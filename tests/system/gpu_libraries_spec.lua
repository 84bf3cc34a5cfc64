-- The kernels of real CUDA libraries are built with default options, named by expression and by
-- symbol, and launched. Those tagged #gpu have their results checked where there is a GPU.
local ffi = require "ffi"
local gpu = require "support.gpu"
local kiln = require "kiln"
local stand_in = require "support.stand_in"
local toolchains = require "support.toolchains"

local box = require "support.sandbox"(before_each, after_each)
local needing = toolchains.needing(it, pending)

local FLASHINFER = { toolchains.flashinfer .. "/flashinfer/data/include", toolchains.math_headers }

--- Opens the machine's GPU, or else the mock's.
---@return kiln.Device
---@return table? mock
local function open_device()
  local found, device = pcall(kiln.device.open, "cuda")
  if found then return device end
  local mock = stand_in.install(box, "cuda")
  return kiln.device.open "cuda", mock
end

--- Runs a test's launch, and checks either its result or that the mock was asked for the symbol.
local function assert_launch(mock, kernel, buffer, expected)
  if mock then
    assert.equal(kernel.symbol:sub(1, 200), mock:calls("GetFunction")[1]:match "_Z%S*":sub(1, 200))
    return
  end
  local result = buffer:read()
  for i, number in ipairs(expected) do
    local element = result[i - 1]
    local is_half = type(element) == "cdata"
    gpu.assert_computed(
      number,
      is_half and kiln.util.floats.decode("fp16", element.bits) or element
    )
  end
end

local function filled(device, element, count, number)
  local array = ffi.new(kiln.dtype(element).c .. "[?]", count)
  for i = 0, count - 1 do
    array[i] = element == "fp16" and { kiln.util.floats.encode("fp16", number) } or number
  end
  return device:buffer(element, count):write(array)
end

--- Loads a request's one kernel by its name, and then by the symbol that this gave.
local function load_by_symbol(request)
  local name, signature = next(request.functions)
  local symbol = kiln.load("cuda", request)[name].symbol
  request.functions = { [symbol] = signature }
  local kernel = kiln.load("cuda", request)[symbol]
  assert.equal(symbol, kernel.symbol)
  return kernel
end

needing "flashinfer"("FlashInfer's normalisation #gpu", function()
  local device, mock = open_device()
  local by_name = "flashinfer::norm::RMSNormKernel<8, half>"
  local by_symbol = "_ZN10flashinfer4norm13RMSNormKernelILj8E13__nv_bfloat16EEvPT0_S4_S4_jjjff"
  local signature = "void (@ *, @ *, @ *, uint32_t, uint32_t, uint32_t, float, float)"
  local kernels = kiln.load("cuda", {
    source = "#include <flashinfer/norm.cuh>",
    include_dirs = FLASHINFER,
    functions = {
      [by_name] = signature:gsub("@", "half"),
      [by_symbol] = signature:gsub("@", "__nv_bfloat16"),
    },
  })
  assert.equal(by_symbol, kernels[by_symbol].symbol)
  local x, weight = filled(device, "fp16", 256, 2), filled(device, "fp16", 256, 3)
  local out = device:buffer("fp16", 256)
  local launch = { grid = 1, block = 32, shared = 4, x, weight, out, 256, 256, 256, 0, 0 }
  kernels[by_name]:launch(launch)
  assert_launch(mock, kernels[by_name], out, { 3, 3 })
  local failure = box.failure(kernels[by_symbol].launch, kernels[by_symbol], launch)
  assert.matches("__nv_bfloat16 %*', and cannot be a buffer of .*fp16", failure.message)
end)

needing "flashinfer"("FlashInfer's sampling #gpu", function()
  local device, mock = open_device()
  local by_name = "flashinfer::sampling::SamplingFromProbKernel<256, cub::BLOCK_SCAN_WARP_SCANS,"
    .. " cub::BLOCK_REDUCE_WARP_REDUCTIONS, 4, true, float, int>"
  local by_symbol =
    "_ZN10flashinfer8sampling24OnlineSoftmaxFusedKernelILj256ELj4EfLb0EEEvPT1_S3_S3_S2_j"
  local kernels = kiln.load("cuda", {
    source = "#include <flashinfer/sampling.cuh>",
    include_dirs = FLASHINFER,
    functions = {
      [by_name] = [[void (float *probs, int *output, bool *valid, int *indices, uint32_t d,
        uint64_t *seeds, uint64_t seed, uint64_t *offsets, uint64_t offset, uint32_t, uint32_t)]],
      [by_symbol] = "void (float *, float *, float *, float, uint32_t)",
    },
  })
  assert.equal(by_symbol, kernels[by_symbol].symbol)
  local certain = device:buffer("float", { 0, 0, 1, 0 })
  local out, valid = device:buffer("int", 1), device:buffer("bool", 1)
  local launch = { grid = 1, block = 256, shared = 32768 }
  kernels[by_name]:launch(launch, certain, out, valid, false, 4, false, 1, false, 0, 0, 0)
  assert_launch(mock, kernels[by_name], out, { 2 })
end)

needing "cuda"("a template over CUB's block reduction #gpu", function()
  local device, mock = open_device()
  local sum = load_by_symbol {
    source = [[
      #include <cub/block/block_reduce.cuh>
      template <class T, int N, cub::BlockReduceAlgorithm A> static __global__ void sum(T *x, T *out) {
        __shared__ typename cub::BlockReduce<T, N, A>::TempStorage storage;
        T total = cub::BlockReduce<T, N, A>(storage).Sum(x[threadIdx.x]);
        if (threadIdx.x == 0) *out = total;
      }]],
    functions = { ["sum<int, 64, cub::BLOCK_REDUCE_RAKING>"] = "void (int *, int *)" },
  }
  local out = device:buffer("int", 1)
  sum:launch({ grid = 1, block = 64 }, filled(device, "int", 64, 3), out)
  assert_launch(mock, sum, out, { 192 })
end)

needing "cuda"("CUB's own kernel for a reduction", function()
  local device, mock = open_device()
  local name = "cub::detail::reduce::DeviceReduceSingleTileKernel<"
    .. "cub::detail::reduce::policy_hub<int, unsigned, cuda::std::plus<>>::MaxPolicy,"
    .. " int *, int *, unsigned, cuda::std::plus<>, int, int>"
  local sum = load_by_symbol {
    source = "#include <cub/device/device_reduce.cuh>",
    functions = { [name] = "void (int *, int *, unsigned, char plus, int initial, char identity)" },
  }
  local out = device:buffer("int", 1)
  sum:launch({ grid = 1, block = 256 }, filled(device, "int", 64, 3), out, 64, 0, 1, 0)
  assert_launch(mock, sum, out, { 193 })
end)

needing "cutlass"("CUTLASS's kernel for a GEMM", function()
  ffi.cdef "typedef struct { uint64_t words[46]; } gemm_parameters;"
  local mock = stand_in.install(box, "cuda")
  local gemm = load_by_symbol {
    source = [[
      #include <cutlass/gemm/device/gemm.h>
      using namespace cutlass;
      using Gemm = gemm::device::Gemm<
        half_t, layout::RowMajor, half_t, layout::ColumnMajor, float, layout::RowMajor, float,
        arch::OpClassTensorOp, arch::Sm80,
        gemm::GemmShape<32, 32, 32>, gemm::GemmShape<32, 32, 32>, gemm::GemmShape<16, 8, 16>>;]],
    cutlass = true,
    functions = { ["cutlass::Kernel<Gemm::GemmKernel>"] = "void (gemm_parameters)" },
  }
  assert.is_true(#gemm.symbol > 1024) -- Demanglers refuse a symbol of this length by default.
  gemm:launch({ grid = 1, block = 32 }, {})
  assert_launch(mock, gemm)
end)
