-- real_speed FOLDER GROUPED ALONE: times the recorded calls in two builds of each kernel, turn by
-- turn. GROUPED and ALONE list the libraries, in JSON. Gives the ratio of the grouped kernels' time
-- to the others', over all of them and for the worst.
local bench = require "bench.bench"
local json = require "dkjson"
local kiln = require "kiln"
local now = require "bench.programs.clock"
local recording = require "bench.programs.recording"

local ROUNDS = 101

local grouped_paths, alone_paths = json.decode(arg[2]), json.decode(arg[3])

local function timer(call, path)
  local library = kiln.library(path, call.kernel.request.functions)
  return function()
    call:reset()
    local start = now()
    call:run(library)
    return now() - start
  end
end

local grouped_total, alone_total, worst = 0, 0, 0
for i, kernel in ipairs(recording.kernels(arg[1])) do
  if kernel.call then
    local call = recording.call(kernel)
    local _, alone, ratio =
      bench.paired(ROUNDS, timer(call, grouped_paths[i]), timer(call, alone_paths[i]))
    grouped_total = grouped_total + alone * ratio
    alone_total = alone_total + alone
    worst = math.max(worst, ratio)
  end
end
print(json.encode { ratio = grouped_total / alone_total, worst = worst })
