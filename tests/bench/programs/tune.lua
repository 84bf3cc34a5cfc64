-- Tunes tiled.c: SOURCE SIZE STRATEGY. Gives the seconds, the winner, and each candidate's time.
local now = require "bench.programs.clock"
local start = now()
local kiln = require "kiln"

local size = tonumber(arg[2])
local shape = { size, size }
local square = { type = "fp32", shape = shape }
local blas = kiln.library("libopenblas.so.0", {
  cblas_sgemm = "void (int, int, int, int, int, int, float, void *, int, void *, int, "
    .. "float, void *, int)",
})
local result = kiln.tune {
  name = "tiled",
  arguments = { a = square, b = square, c = { type = "fp32", shape = shape, output = true } },
  strategy = arg[3],
  reference = function(v)
    blas.cblas_sgemm(
      101,
      111,
      111,
      size,
      size,
      size,
      1,
      v.a.data,
      size,
      v.b.data,
      size,
      0,
      v.c.data,
      size
    )
  end,
  candidates = {
    {
      backend = "cpp",
      request = {
        file = arg[1],
        defines = { N = size },
        flags = { "-ffp-contract=fast" },
        functions = { tiled = "float (void *, void *, void *)" },
      },
      space = { BM = { 1, 2, 4, 8 }, BN = { 8, 16, 32, 64 }, BK = { 32, 64, 128, 256 } },
      call = function(library, v)
        library.tiled(v.c.data, v.a.data, v.b.data)
      end,
    },
  },
}
local report = { seconds = now() - start, trials = result.trials, compiles = kiln.stats().compiles }
report.winner, report.times = result.winner.name:gsub("^cpp ", ""), {}
for _, row in ipairs(result.rows) do
  report.times[row.name:gsub("^cpp ", "")] = assert(row.seconds, row.reason)
end
print(require("dkjson").encode(report))
