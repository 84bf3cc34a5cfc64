-- The cost of one call: through a bare FFI pointer, through kiln, and through its exception guard.
local ffi = require "ffi"
local kernels = require "bench.kernels"
local kiln = require "kiln"
local now = require "bench.programs.clock"

local CALLS = 1e8
local THROWS = '\nextern "C" void fail() { throw 1; }'

local function per_call(add)
  -- A loop of its own, so that each function gets its own trace.
  local loop =
    loadstring "local add, n = ... local sum = 0 for _ = 1, n do sum = add(sum, 0) end return sum"
  local start = now()
  assert(loop(add, CALLS) == CALLS)
  return (now() - start) / CALLS
end

local functions = { add = "int (int, int)" }
local plain = kiln.load("cpp", { source = kernels.tiny(1), functions = functions })
local guarded = kiln.load("cpp", { source = kernels.tiny(1) .. THROWS, functions = functions })
print(require("dkjson").encode {
  raw = per_call(ffi.cast("int (*)(int, int)", kiln.address(plain, "add"))),
  plain = per_call(plain.add),
  guarded = per_call(guarded.add),
})
