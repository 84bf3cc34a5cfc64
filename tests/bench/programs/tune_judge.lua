-- SOURCE SIZE NAME...: times some variants of tiled.c, such as "BK=32 BM=4 BN=16", turn by turn.
local ffi = require "ffi"
local kiln = require "kiln"

local ROUNDS = 101

local size, names, runs, samples = tonumber(arg[2]), { unpack(arg, 3) }, {}, {}
local function matrix()
  return ffi.new("float[?] __attribute__((aligned(64)))", size * size, 1)
end
local a, b, c = matrix(), matrix(), matrix()

for i, name in ipairs(names) do
  local defines = { N = size }
  for parameter, value in name:gmatch "(%u+)=(%d+)" do
    defines[parameter] = value
  end
  runs[i] = kiln.load("cpp", {
    file = arg[1],
    defines = defines,
    flags = { "-ffp-contract=fast" },
    functions = { tiled = "float (void *, void *, void *)" },
  }).tiled
  samples[i] = {}
end
for round = 1, ROUNDS do
  for i, run in ipairs(runs) do
    samples[i][round] = run(c, a, b)
  end
end
local medians = {}
for i, name in ipairs(names) do
  table.sort(samples[i])
  medians[name] = samples[i][math.ceil(ROUNDS / 2)]
end
print(require("dkjson").encode(medians))
