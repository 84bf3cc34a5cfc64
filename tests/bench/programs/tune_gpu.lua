-- Tunes the matrix multiply in tune_gpu_peer.py, and times calls to the winner: MODULE STRATEGY.
local now = require "bench.programs.clock"
local kiln = require "kiln"

local SIZE, CALLS = 2048, 1000
local device = kiln.device.open "cuda"
local a, b, c =
  device:buffer("fp16", SIZE ^ 2), device:buffer("fp16", SIZE ^ 2), device:buffer("fp16", SIZE ^ 2)
local parameters = { "a", "b", "c", "n" }
for _, name in ipairs { "BM", "BN", "BK" } do
  parameters[#parameters + 1] = { name, constant = true }
end
local function grid(p)
  return p.n / p.BM, p.n / p.BN
end

local start = now()
local tuned =
  kiln.jit({ backend = "triton", name = "matmul", file = arg[1], parameters = parameters }):tune {
    space = {
      BM = { 16, 32, 64, 128 },
      BN = { 16, 32, 64, 128 },
      BK = { 32, 64 },
      num_warps = { 4, 8 },
    },
    key = { "n" },
    strategy = arg[2],
  }
tuned[grid](a, b, c, SIZE)
device:sync()
local report = { seconds = now() - start }
start = now()
for _ = 1, CALLS do
  tuned[grid](a, b, c, SIZE)
end
device:sync()
report.call = (now() - start) / CALLS
print(require("dkjson").encode(report))
