-- halide FILE ROUNDS: the median times to load a pipeline with a new parameter, from a new source,
-- and from the cache; and to call one.
local kiln = require "kiln"
local now = require "bench.programs.clock"

local WARM_UPS, CALLS = 3, 1e5 -- Halide.h is precompiled by the fourth source.

local text, rounds = kiln.files.read(arg[1]), tonumber(arg[2])

local function median(outcome, request_of)
  local times = {}
  for i = 1, WARM_UPS + rounds do
    local start = now()
    local artifact = kiln.build("halide", request_of(i))
    artifact:load()
    assert(artifact.outcome == outcome)
    if i > WARM_UPS then times[#times + 1] = now() - start end
  end
  table.sort(times)
  return times[math.ceil(rounds / 2)]
end

local function with_parameter(i)
  return { source = text, params = { k = i + 1 } }
end

local function with_source(i)
  return { source = text:gsub("%* k", "* (k + " .. i .. ")") }
end

local function call()
  local pipeline, start = kiln.load("halide", with_parameter(1)), nil
  local input, output =
    kiln.tensor("fp32", { shape = { 1, 2 } }), kiln.tensor("fp32", { shape = { 1, 1 } })
  for _ = 1, 2 do
    start = now()
    for _ = 1, CALLS do
      pipeline(input, output)
    end
  end
  return (now() - start) / CALLS
end

local start = now()
kiln.load("halide", { source = text })
local times = { first = now() - start }
times.parameter = median("compiled", with_parameter)
times.source = median("compiled", with_source)
times.hit = median("cached", with_parameter)
times.call = call()
print(require("dkjson").encode(times))
