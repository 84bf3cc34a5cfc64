-- batch FAMILY COUNT [weigh|group]: submits, waits for, loads and calls a family of kernels.
local kernels = require "bench.kernels"
local now = require "bench.programs.clock"

local family, count = kernels[arg[1]], tonumber(arg[2])
local start = now()
local kiln = require "kiln"
local futures, libraries, paths = {}, {}, {}
for i = 1, count do
  futures[i] = kiln.submit("cpp", {
    source = family(i),
    functions = { add = "int (int, int)" },
    group = arg[3] == "group" or nil,
  })
end
local artifacts = kiln.wait(futures)
for i, artifact in ipairs(artifacts) do
  libraries[i] = artifact:load()
  assert(libraries[i].add(1, 2) == 3 + i)
end
local seconds = now() - start

local function resident(pid)
  local smaps, total, counts = assert(io.open("/proc/" .. pid .. "/smaps")), 0, true
  for line in smaps:lines() do
    if line:find "^%x+%-" then counts = not line:find "/kernel%.so$" end
    total = total + (counts and line:match "^Rss:%s*(%d+)" or 0) * 1024
  end
  smaps:close()
  return total
end

local function weigh()
  local memory = resident "self"
  for runner in io.open("/proc/thread-self/children"):read("*a"):gmatch "%d+" do
    memory = memory + resident(runner)
  end
  return memory
end

local memory = arg[3] == "weigh" and weigh() or nil
for i, artifact in ipairs(artifacts) do
  paths[i] = artifact:path()
end
local report =
  { seconds = seconds, compiles = kiln.stats().compiles, paths = paths, memory = memory }
report.grouped = kiln.stats().grouped
print(require("dkjson").encode(report))
