-- A clock that loads no module, so that a program can time its own `require "kiln"`.
local ffi = require "ffi"

ffi.cdef "int clock_gettime(int clock, long *time);"
local MONOTONIC, time = 1, ffi.new "long[2]"

return function()
  ffi.C.clock_gettime(MONOTONIC, time)
  return tonumber(time[0]) + tonumber(time[1]) / 1e9
end
