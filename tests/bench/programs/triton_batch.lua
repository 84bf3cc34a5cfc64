-- triton_batch cold|cached FOLDER: builds and loads the listed kernels. Cold, start-up is left out.
local now = require "bench.programs.clock"

local is_cold, folder = arg[1] == "cold", arg[2]
local requests = {}
for line in io.lines(folder .. "/list") do
  local kernel, pointer, seed = line:match "(%S+) (%S+) (%S+)"
  requests[#requests + 1] = {
    file = folder .. "/kernels.py",
    kernel = kernel,
    signature = { x = pointer, y = pointer, n = "i32:16" },
    constants = { SEED = tonumber(seed) },
    arch = "sm_90",
  }
end
local first = table.remove(requests, 1)
if is_cold then require("kiln").build("triton", first) end

local start = now()
local kiln = require "kiln"
local futures, kernels = {}, {}
for i, request in ipairs(requests) do
  futures[i] = kiln.submit("triton", request)
end
for i, artifact in ipairs(kiln.wait(futures)) do
  kernels[i] = artifact:load()
  assert(kernels[i].name == requests[i].kernel)
end
local report = { seconds = now() - start, compiles = kiln.stats().compiles }
report.has_children = io.open("/proc/thread-self/children"):read "*a" ~= ""
print(require("dkjson").encode(report))
