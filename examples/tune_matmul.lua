-- This example autotunes a tiled matrix multiply, with a bias and ReLU fused in, against a plain
-- loop and OpenBLAS.
--   kiln run examples/tune_matmul.lua [REPORT.html]
local kiln = require "kiln"

local SIZE = 512

-- A program takes a strip of BN columns. It packs that strip of B, and then keeps BM by BN
-- sums in registers.
local matmul = kiln.template {
  name = "tiled",
  grid = function(p)
    return math.ceil(p.N / p.BN)
  end,
  source = [[
    $(signature("A[M, K]", "B[K, N]", "C[M, N]"))
    long left = program_id(0) * BN;
    float panel[K][BN];
    for (long k = 0; k < K; k++)
      for (int j = 0; j < BN; j++) panel[k][j] = $(load("B", { "k", "left + j" }));
    for (long top = 0; top < M; top += BM) {
      float sums[BM][BN] = {0};
      #pragma GCC unroll $(UNROLL)
      for (long k = 0; k < K; k++) {
        % for i = 0, BM - 1 do
        float a$(i) = $(load("A", { "top + " .. i, "k" }, { masked = size("A", 1) % BM ~= 0 }));
        % end
        #pragma omp simd
        for (int j = 0; j < BN; j++) {
          % for i = 0, BM - 1 do
          sums[$(i)][j] += a$(i) * panel[k][j];
          % end
        }
      }
      for (int i = 0; i < BM; i++)
        for (int j = 0; j < BN; j++) $(store("C", { "top + i", "left + j" }, "sums[i][j]"))
    }
  ]],
}

local plain = {
  name = "plain loop",
  backend = "c",
  request = {
    source = [[
      void matmul(const float *a, const float *b, const float *bias, float *c, int n) {
        for (int i = 0; i < n; i++)
          for (int j = 0; j < n; j++) {
            float sum = bias[j];
            for (int k = 0; k < n; k++) sum += a[i * n + k] * b[k * n + j];
            c[i * n + j] = sum > 0 ? sum : 0;
          }
      }]],
    functions = { matmul = "void (float *, float *, float *, float *, int)" },
  },
  call = function(library, a)
    library.matmul(a.A.data, a.B.data, a.bias.data, a.C.data, SIZE)
  end,
}

local has_blas, blas = pcall(kiln.library, "libopenblas.so.0", {
  cblas_sgemm = "void (int, int, int, int, int, int, float, float *, int, float *, int, "
    .. "float, float *, int)",
})
if not has_blas then print("OpenBLAS is left out: " .. tostring(blas)) end

local ROW_MAJOR = 101
local NO_TRANSPOSE = 111

--- Multiplies with OpenBLAS, and then applies the bias and ReLU in a second pass.
local function with_blas(a)
  local n = SIZE
  local A, B, C = a.A.data, a.B.data, a.C.data
  blas.cblas_sgemm(ROW_MAJOR, NO_TRANSPOSE, NO_TRANSPOSE, n, n, n, 1, A, n, B, n, 0, C, n)
  local c, bias = a.C:pointer(), a.bias:pointer()
  for row = 0, n * n - 1, n do
    for j = 0, n - 1 do
      c[row + j] = math.max(c[row + j] + bias[j], 0)
    end
  end
end

local square = { type = "fp32", shape = { SIZE, SIZE } }
local result = kiln.tune {
  name = "matmul",
  arguments = {
    A = square,
    B = square,
    bias = { type = "fp32", shape = SIZE },
    C = { type = "fp32", shape = { SIZE, SIZE }, output = true },
  },
  reference = "plain loop",
  candidates = {
    {
      template = matmul,
      backend = "c",
      flags = { "-ffp-contract=fast" },
      epilogue = "relu(value + bias)",
      space = { BM = { 2, 4, 6, 8 }, BN = { 16, 32, 64 }, UNROLL = { 1, 4 } },
      where = function(p)
        return p.BM * p.BN <= 384
      end,
    },
    plain,
    has_blas and { name = "OpenBLAS", call = with_blas },
  },
}
print(result:ranking(#result.rows))
if arg[1] then result:save(arg[1]) end

-- The result is the winner, to call on memory of your own.
local a = kiln.tensor("fp32", { shape = square.shape })
local b = kiln.tensor("fp32", { shape = square.shape })
local c = kiln.tensor("fp32", { shape = square.shape })
local bias = kiln.tensor("fp32", { shape = SIZE })
a:pointer()[0] = 3
b:pointer()[0] = 4
bias:pointer()[0] = 0.5
result { A = a, B = b, bias = bias, C = c }
assert(c:pointer()[0] == 12.5)
print(("%s: %.0f GFLOP/s"):format(result.winner.name, 2 * SIZE ^ 3 / result.winner.seconds / 1e9))
