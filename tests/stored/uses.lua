-- Uses one of each thing that kiln stores, and prints a line for each: its name, outcome and value.
-- The release ran this to write stored.tar.gz, so a change to a request needs new fixtures.
--   uses.lua SPECIALISATIONS   They are saved there if there are none yet.
local kiln = require "kiln"

-- Keys hold the processor and its cores, so every machine passes for this one.
local CPUINFO = [[
processor	: 0
vendor_id	: GenuineIntel
cpu family	: 6
model		: 15
model name	: Stand-in
cache size	: 4096 KB
flags		: fpu sse sse2

]]
local files = require "kiln.base.files"
local read = files.read
function files.read(path, limit)
  if path == "/proc/cpuinfo" then return CPUINFO end
  return read(path, limit)
end
require("kiln.base.machine").cores = function()
  return 1
end

local F = { f = "int (int)" }

local function call(name, backend, request)
  request.functions = F
  local artifact = kiln.build(backend, request)
  print(name, artifact.outcome, artifact:load().f(4))
end

call("c", "c", { source = "int f(int x) { return x + 1; }" })
call("cpp", "cpp", { source = 'extern "C" int f(int x) { return x + 2; }' })
call("c options", "c", {
  -- A name is now in the key, but a bundle serves the request as it is written.
  name = (os.getenv "KILN_BUNDLE" or not os.getenv "KILN_COMPILE") and "named" or nil,
  source = "#include <stdlib.h>\nint f(int x) { return abs(x) + N + M; }",
  flags = { "-O2", "-Wall", "-D", "M=1" },
  defines = { N = 2 },
  include_dirs = { "/usr/include" },
  libs = { "m" },
  isa = "x86-64",
})
local object = kiln.build("c", { source = "int four = 4;", output = "object", isa = "x86-64" })
call("cpp objects", "cpp", {
  source = 'extern int four; extern "C" int f(int x) { return x + four; }',
  compiler = "clang++",
  objects = { object },
  isa = "x86-64",
})

local sorted = kiln.build("command", {
  files = { text = "b\na\n" },
  steps = { { "sort", "text", stdout = "sorted" } },
  outputs = { "sorted" },
  env = { WORD = "value" },
})
print("command", sorted.outcome, (sorted:read():gsub("\n", "")))

local module = kiln.build("lua", { source = "return 9" })
print("lua", module.outcome, module:load())

local fill = kiln.jit {
  backend = "c",
  name = "fill",
  parameters = { "x", "n", { "STEP", constant = true } },
  source = "for (int i = 0; i < STEP; i++) for (int j = i; j < n; j += STEP) x[j] = n;",
  isa = "x86-64",
}
local saved = files.read(arg[1])
local preloaded = saved and fill:preload(saved):wait()
fill:on("before_compile", function()
  assert(not saved, "a saved specialisation was not preloaded")
end)
local x = kiln.tensor("i32", { shape = 10 })
fill[1](x, 10, 5)
if not saved then files.write(arg[1], fill:save()) end
print("preloaded", preloaded and #preloaded, x:pointer()[9])

local copy = kiln.jit {
  backend = "c",
  name = "copy",
  parameters = { "x", "y", { "STEP", constant = true } },
  source = "for (int i = 0; i < STEP; i++) for (int j = i; j < 8; j += STEP) y[j] = x[j];",
  isa = "x86-64",
}
local tuned = kiln.tune {
  name = "copying",
  arguments = { x = { type = "i32", shape = 8 }, y = { type = "i32", shape = 8, output = true } },
  candidates = { { kernel = copy, grid = 1, space = { STEP = { 1, 2 } } } },
}
local from, to = kiln.tensor("i32", { shape = 8 }), kiln.tensor("i32", { shape = 8 })
from:pointer()[7] = 11
tuned { x = from, y = to }
print("winner", tuned.outcome, to:pointer()[7])

-- A memo rests on the code of its function, so it need not hit.
assert(kiln.memo("twelve", function()
  return 12
end) == 12)
