-- nvrtc REQUEST WARM-UPS COUNT MODE: the time for each new CUDA kernel. REQUEST is JSON, in whose
-- source NUMBER is replaced. With the mode "alone" that is the median, and with "batch" the mean.
local json = require "dkjson"
local kiln = require "kiln"
local now = require "bench.programs.clock"

local warm_ups, count, mode = tonumber(arg[2]), tonumber(arg[3]), arg[4]

local function submit(number)
  local request = json.decode(arg[1])
  request.source = request.source:gsub("NUMBER", number)
  return kiln.submit("cuda", request)
end

local function finish(future)
  local artifact = future:wait()
  assert(artifact.outcome == "compiled" and not artifact.not_kept and artifact:read())
end

local function alone()
  local times = {}
  for i = 1, count do
    local start = now()
    finish(submit(warm_ups + i))
    times[i] = now() - start
  end
  table.sort(times)
  return times[math.ceil(count / 2)]
end

local function batch()
  local start = now()
  local futures = {}
  for i = 1, count do
    futures[i] = submit(warm_ups + i)
  end
  for _, future in ipairs(futures) do
    finish(future)
  end
  return (now() - start) / count
end

for i = 1, warm_ups do
  finish(submit(i))
end
print(json.encode { seconds = mode == "batch" and batch() or alone() })
