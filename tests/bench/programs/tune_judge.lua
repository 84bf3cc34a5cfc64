-- SOURCE SIZE NAME...: times some variants of tiled.c, such as "BK=32 BM=4 BN=16", turn by turn.
local bench = require "bench.bench"
local ffi = require "ffi"
local kiln = require "kiln"

local ROUNDS = 101

local size, names, runs = tonumber(arg[2]), { unpack(arg, 3) }, {}
local function matrix()
  return ffi.new("float[?] __attribute__((aligned(64)))", size * size, 1)
end
local a, b, c = matrix(), matrix(), matrix()

for i, name in ipairs(names) do
  local defines = { N = size }
  for parameter, value in name:gmatch "(%u+)=(%d+)" do
    defines[parameter] = value
  end
  local tiled = kiln.load("cpp", {
    file = arg[1],
    defines = defines,
    flags = { "-ffp-contract=fast" },
    functions = { tiled = "float (void *, void *, void *)" },
  }).tiled
  runs[i] = function()
    return tiled(c, a, b)
  end
end
local medians = {}
for i, seconds in ipairs { bench.medians(ROUNDS, unpack(runs)) } do
  medians[names[i]] = seconds
end
print(require("dkjson").encode(medians))
