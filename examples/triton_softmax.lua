-- This example calls a Triton kernel from Lua. It runs on a GPU if there is one, and otherwise in
-- Triton's interpreter.
local kiln = require "kiln"

local function find_gpu()
  for _, kind in ipairs { "cuda", "rocm" } do
    local found, device = pcall(kiln.device.open, kind)
    if found then return device end
  end
end

local gpu = find_gpu()
local softmax = kiln.jit {
  backend = "triton",
  name = "softmax",
  interpret = not gpu,
  parameters = { "x", "columns", { "BLOCK", constant = true } },
  source = [[
@triton.jit
def softmax(x, columns, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    row = x + tl.program_id(0) * columns + at
    values = tl.load(row, mask=at < columns, other=-float("inf"))
    powers = tl.exp(values - tl.max(values))
    tl.store(row, powers / tl.sum(powers), mask=at < columns)
]],
}

--- Copies numbers to where the kernel runs.
local function to_memory(numbers)
  if gpu then return gpu:buffer("float", numbers) end
  local tensor = kiln.tensor("fp32", { shape = #numbers })
  for i, number in ipairs(numbers) do
    tensor:pointer()[i - 1] = number
  end
  return tensor
end

local ROWS, COLUMNS = 2, 3
local x = to_memory { 1, 2, 3, 5, 5, 5 }

local variant = softmax[ROWS] { x, COLUMNS, BLOCK = 4 }

local result = gpu and x:read() or x:pointer()
for row = 0, ROWS - 1 do
  local at = row * COLUMNS
  print(("%.3f %.3f %.3f"):format(result[at], result[at + 1], result[at + 2]))
end
print(("on %s (%s)"):format(gpu and gpu.name or "the interpreter", variant.artifact.outcome))
