-- ./dev bench [NAME...]: runs the cases in cases/, each beside its peer and its floor. A case that
-- measures a GPU or its compilers returns `gpu = true`, by which tests/gpu_check finds it.
package.path = arg[0]:gsub("bench/run%.lua$", "?.lua;") .. package.path
local bench = require "bench.bench"
local disk = require "support.disk"
local kiln = require "kiln"

local MISSED_GOALS = 3 -- This exit status differs from that of an error.
local CASES = {
  "interfaces",
  "start",
  "warm",
  "again",
  "headers",
  "tiny",
  "lone",
  "miss",
  "real",
  "project",
  "cc_hit",
  "cc_remote",
  "cc_projects",
  "cc_extension",
  "scale",
  "growth_store",
  "call",
  "tasks",
  "ranks",
  "lookup",
  "growth_hits",
  "growth_unwatched",
  "nvrtc",
  "launch",
  "python_launch",
  "dispatch",
  "triton",
  "triton_real",
  "halide",
  "tools",
  "tune",
  "tune_gpu",
  "embed",
  "fleet",
  "python",
  "torch",
  "package",
  "soak",
}

io.stdout:setvbuf "line"
print(("%s, %d cores"):format(kiln.cpu.model, kiln.config.jobs))
for _, name in ipairs(arg[1] and arg or CASES) do
  local case = require("bench.cases." .. name)
  bench.folder = disk.temporary_folder()
  print(("\n%s: %s"):format(name, case.title))
  local ok, failure = pcall(case.run)
  local removed, reason = pcall(disk.remove, bench.folder)
  assert(ok, failure)
  assert(removed, reason)
end
os.exit(bench.missed == 0 and 0 or MISSED_GOALS)
