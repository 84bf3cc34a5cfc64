-- The cost of calling a known variant with five arguments, and of the same as a raw FFI call.
local ffi = require "ffi"
local kiln = require "kiln"
local now = require "bench.programs.clock"

local CALLS = 2e7
local BODY = "out[0] = x[0] * by + y[0] + n;"

--- Seconds and bytes for each call. By default, `n` goes through all of its classes but 1.
local function measure(call, callee, n)
  local text = "local f, count, x, y, out = ... for n = 2, count do %s(x, y, out, %s, 0.5) end"
  local loop, x, y, out =
    loadstring(text:format(call, n or "n")),
    ffi.new "float[4]",
    ffi.new "float[4]",
    ffi.new "float[4]"
  loop(callee, 1e5, x, y, out)
  collectgarbage "stop"
  local memory, start = collectgarbage "count", now()
  loop(callee, CALLS, x, y, out)
  assert(out[0] == CALLS)
  return (now() - start) / CALLS, (collectgarbage "count" - memory) * 1024 / CALLS
end

local library = kiln.load("cpp", {
  source = 'extern "C" void axpy(float *x, float *y, float *out, int n, float by) {' .. BODY .. "}",
})
local raw =
  ffi.cast("void (*)(float *, float *, float *, int, float)", kiln.address(library, "axpy"))
local parameters = { "x", "y", "out", "n", { "by", type = "fp32" } }
local kernel = kiln.jit { backend = "cpp", name = "axpy", parameters = parameters, source = BODY }

local figures = { raw = measure("f", raw) }
figures.jit, figures.bytes = measure("f[1]", kernel)

parameters[6] = { "UNUSED", constant = true, default = 1 }
kernel = kiln.jit { backend = "cpp", name = "axpy", parameters = parameters, source = BODY }
figures.steady = measure("f[1]", kernel, CALLS)
figures.tuned = measure("f[1]", kernel:tune { space = { UNUSED = { 1, 2 } }, key = { "n" } }, CALLS)
kiln.close(library)
print(require("dkjson").encode(figures))
