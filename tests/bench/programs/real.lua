-- real FOLDER [group]: builds and loads the kernels that inductor/record.py left there, then checks
-- those whose calls it recorded against PyTorch's results.
local now = require "bench.programs.clock"
local recording = require "bench.programs.recording"

local kernels = recording.kernels(arg[1])

local start = now()
local kiln = require "kiln"
local futures, libraries = {}, {}
for i, kernel in ipairs(kernels) do
  kernel.request.group = arg[2] == "group" or nil
  futures[i] = kiln.submit("cpp", kernel.request)
end
local artifacts = kiln.wait(futures)
for i, artifact in ipairs(artifacts) do
  libraries[i] = artifact:load()
end
local report = { seconds = now() - start, kernels = #kernels, checked = 0, paths = {} }

for i, kernel in ipairs(kernels) do
  report.paths[i] = artifacts[i]:path()
  if kernel.call then
    local call = recording.call(kernel)
    call:run(libraries[i])
    call:check()
    report.checked = report.checked + 1
  end
end
report.compiles = kiln.stats().compiles
report.grouped = kiln.stats().grouped
print(require("dkjson").encode(report))
