-- nvrtc TEMPLATE WARM-UPS ROUNDS: the median time to compile a new CUDA kernel, one at a time.
local kiln = require "kiln"
local now = require "bench.programs.clock"

local template, warm_ups, rounds = arg[1], tonumber(arg[2]), tonumber(arg[3])
local times = {}
for i = 1, warm_ups + rounds do
  local start = now()
  local artifact = kiln.build("cuda", { source = template:format(i), arch = "sm_90" })
  assert(artifact.outcome == "compiled")
  if i > warm_ups then times[#times + 1] = now() - start end
end
table.sort(times)
print(require("dkjson").encode { seconds = times[math.ceil(rounds / 2)] })
