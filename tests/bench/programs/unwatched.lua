-- unwatched COUNT: builds a source that includes so many headers, ten to a folder, unwatched.
local disk = require "support.disk"
local kiln = require "kiln"
local now = require "bench.programs.clock"
local process = require "support.process"

local folder, lines, report = disk.temporary_folder(), {}, {}
for i = 1, tonumber(arg[1]) do
  local name = ("%d/%d.h"):format(math.floor(i / 10), i)
  disk.write(folder .. "/" .. name, "int n" .. i .. ";\n")
  lines[i] = ('#include "%s"\n'):format(name)
end
local source = table.concat(lines)
process.sleep(0.1) -- The headers are then old enough to have stamps.

local function time(label, outcome, backend, request)
  local start = now()
  assert(kiln.build(backend, request).outcome == outcome)
  report[label] = now() - start
end

local checked = { source = source, include_dirs = { folder } }
local declared = {
  files = { ["k.c"] = source },
  steps = { { "gcc", "-I", folder, "-MD", "-c", "k.c", depfile = "k.d" } },
  outputs = { "k.o" },
  search = { folder },
}
kiln.config.watch = false
time("a checked miss", "compiled", "c", checked)
time("a checked hit", "cached", "c", checked)
time("a declared miss", "compiled", "command", declared)
time("a declared hit", "cached", "command", declared)
report.bytes = tonumber(process.run { "stat", "-c", "%s", kiln.config.cache_dir .. "/v1/index" })
kiln.config.watch = true
time("a watched miss", "compiled", "c", checked)
disk.remove(folder)
print(require("dkjson").encode(report))
