-- One node: builds so many small kernels, and gives the seconds and how many it compiled.
local now = require "bench.programs.clock"
local start = now()
local kernels = require "bench.kernels"
local kiln = require "kiln"

local futures = {}
for i = 1, tonumber(arg[1]) do
  futures[i] = kiln.submit("cpp", { source = kernels.tiny(i) })
end
kiln.wait(futures)
print(require("dkjson").encode { seconds = now() - start, compiled = kiln.stats().compiles })
