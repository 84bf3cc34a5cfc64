-- One node: builds small kernels up to number LAST, from the first or from FIRST. It gives the
-- seconds and how many it compiled. Its arguments are LAST [FIRST].
local now = require "bench.programs.clock"
local start = now()
local kernels = require "bench.kernels"
local kiln = require "kiln"

local futures = {}
for i = tonumber(arg[2] or 1), tonumber(arg[1]) do
  futures[#futures + 1] = kiln.submit("cpp", { source = kernels.tiny(i) })
end
kiln.wait(futures)
print(require("dkjson").encode { seconds = now() - start, compiled = kiln.stats().compiles })
