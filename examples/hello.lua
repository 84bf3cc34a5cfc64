-- This example compiles four C++ kernels in parallel, and calls them. Run it twice: the second
-- time, each is a cache hit.
local ffi = require "ffi"
local kiln = require "kiln"

local POWER = [[
#include <cmath>
extern "C" void power(double *values, int count) {
  for (int i = 0; i < count; i++) values[i] = std::pow(values[i], EXPONENT);
}
]]

local futures = {}
for exponent = 1, 4 do
  futures[exponent] = kiln.submit("cpp", {
    source = POWER,
    defines = { EXPONENT = exponent },
    functions = { power = "void (double *, int)" },
  })
end

for exponent, artifact in ipairs(kiln.wait(futures)) do
  local values = ffi.new("double[3]", 2, 3, 4)
  artifact:load().power(values, 3)
  local line = "2, 3, 4 to the power %d: %g, %g, %g (%s)"
  print(line:format(exponent, values[0], values[1], values[2], artifact.outcome))
end
