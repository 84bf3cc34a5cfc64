-- What the benchmark's cases share.
local disk = require "support.disk"
local json = require "dkjson"
local kernels = require "bench.kernels"
local kiln = require "kiln"
local process = require "support.process"
local servers = require "support.servers"
local toolchains = require "support.toolchains"

local M = { missed = 0, here = disk.root .. "/tests/bench" }

M.LUA_PATH = ("@/build/share/lua/5.1/?.lua;@/tests/?.lua;"):gsub("@", disk.root)
  .. (os.getenv "LUA_PATH" or ";")

-- The bare compiler gets those of kiln's default flags that bear on its time.
local BARE_FLAGS = "-O3 -ffp-contract=off -std=c++20 -march=native -fPIC -shared -Wl,--as-needed"

M.ccache = toolchains.launchers .. "/ccache"
M.sccache = toolchains.launchers .. "/sccache"

-- A measurement starts no more rounds once it has taken this long.
local ROUNDS_SECONDS = tonumber(os.getenv "KILN_BENCH_SECONDS" or "") or math.huge

local caches = 0

function M.has_gpu()
  local found, devices = pcall(kiln.device.list, "cuda")
  return found and devices[1] ~= nil
end

function M.new_cache()
  caches = caches + 1
  return ("%s/cache%d"):format(M.folder, caches)
end

--- Starts one of programs/ in a new luajit, which has loaded no part of kiln.
function M.start(program, cache, arguments, env)
  env = env or {}
  env.KILN_CACHE_DIR = cache
  env.LUA_PATH = M.LUA_PATH
  local script = ("%s/programs/%s.lua"):format(M.here, program)
  return process.start({ "luajit", script, unpack(arguments) }, { env = env })
end

--- Runs one, and returns the table that it prints.
function M.run(program, cache, ...)
  return json.decode(M.start(program, cache, { ... }):output(1200))
end

--- Runs a Python script of programs/, and returns the JSON on the last line that it prints.
function M.python(python, name, env, ...)
  env.KILN_CACHE_DIR = env.KILN_CACHE_DIR or M.new_cache()
  local argv = { python, "-B", ("%s/programs/%s.py"):format(M.here, name), ... }
  local printed = process.run(argv, { cwd = M.folder, env = env, seconds = 1200 })
  return json.decode(printed:match "[^\n]*$") --[[@as any]]
end

--- Gives the folder with Inductor's kernels for a pretrained model. The model is downloaded, and
--- its kernels are recorded, only once for each version of the scripts and of their environment.
function M.recording(model)
  local tools = os.getenv "KILN_TEST_TOOLS"
  local inputs = { disk.read(tools .. "/torch/wanted"), kiln.cpu.signature }
  for _, script in ipairs { "record", "pretrained", "environment" } do
    inputs[#inputs + 1] = disk.read(("%s/inductor/%s.py"):format(M.here, script))
  end
  local folder = ("%s/models/kernels/%s"):format(tools, model)
  local version = folder .. "/" .. kiln.hash(inputs)
  if not disk.exists(version) then
    disk.remove(folder)
    process.run(
      { tools .. "/models/bin/python", "-B", M.here .. "/inductor/record.py", model, folder },
      { env = { HF_HOME = toolchains.models }, seconds = 1200 }
    )
    disk.write(version, "")
  end
  return folder
end

function M.inductor(...)
  local argv = { os.getenv "KILN_BENCH_PYTHON", "-B", M.here .. "/inductor/peer.py", ... }
  return json.decode(process.run(argv, { seconds = 1200 }):match "[^\n]*$").seconds
end

--- Calls a function with the URL of a new Redis on loopback, and returns its result.
---@param use fun(url: string): any
---@return any
function M.with_redis(use)
  local folder = disk.make_folder(M.new_cache())
  local server = servers.redis {
    path = function(_, name)
      return folder .. "/" .. name
    end,
    spawn = function(_, argv)
      return process.start(argv)
    end,
  }
  local ok, result = pcall(use, server.url)
  server:signal "KILL"
  server:wait()
  assert(ok, result)
  return result
end

--- Seconds that a new C process takes to dlopen, dlsym and call these libraries.
function M.floor(paths)
  local program = M.folder .. "/floor"
  if not disk.exists(program) then
    process.run { "gcc", "-O2", M.here .. "/programs/floor.c", "-o", program }
  end
  return tonumber(process.run { program, unpack(paths) })
end

--- Seconds that the bare compiler takes for a family of kernels, under `xargs -P`.
function M.bare(family, count)
  local names = {}
  for i = 1, count do
    names[i] = disk.write(("%s/bare/%d.cpp"):format(M.folder, i), kernels[family](i))
  end
  local list = disk.write(M.folder .. "/bare/list", table.concat(names, "\n"))
  local xargs = { "xargs", "-a", list, "-P", kiln.config.jobs, "-I{}", "g++", "{}", "-o", "{}.so" }
  for flag in BARE_FLAGS:gmatch "%S+" do
    xargs[#xargs + 1] = flag
  end
  local start = process.now()
  process.run(xargs, { seconds = 1200 })
  return process.now() - start
end

--- Seconds that a command takes, as a whole process. hyperfine does not poll for the end of a
--- process, which would blur the short times.
---@param command string
---@param options { cwd: string, env: table<string, string> }
---@param flags? string[] hyperfine's flags, for the median of more than one run
---@return number
function M.hyperfine(command, options, flags)
  local report = M.folder .. "/report.json"
  local argv = { "hyperfine", "-N", command, "--export-json", report, unpack(flags or { "-r1" }) }
  process.start(argv, options):output(600)
  return json.decode(disk.read(report)).results[1].median
end

function M.median(list)
  table.sort(list)
  return list[math.ceil(#list / 2)]
end

--- Runs the measurements in turn, so that all meet the same noise, and returns their medians.
function M.medians(rounds, ...)
  local samples, deadline = {}, process.now() + ROUNDS_SECONDS
  for _ = 1, rounds do
    for i, measure in ipairs { ... } do
      samples[i] = samples[i] or {}
      table.insert(samples[i], (measure()))
    end
    if process.now() > deadline then break end
  end
  for i, list in ipairs(samples) do
    samples[i] = M.median(list)
  end
  return unpack(samples)
end

--- The same for two short ones, and then the median of their ratios. A shared machine flips between
--- speeds, and two medians may fall either side of that.
function M.paired(rounds, first, second)
  local a, b
  return M.medians(rounds, function()
    a = first()
    return a
  end, function()
    b = second()
    return b
  end, function()
    return a / b
  end)
end

--- The median of each field of the tables that a measurement gives.
function M.fields(rounds, measure)
  local runs, medians = {}, {}
  for i = 1, rounds do
    runs[i] = measure()
  end
  for field in pairs(runs[1]) do
    table.sort(runs, function(a, b)
      return a[field] < b[field]
    end)
    medians[field] = runs[math.ceil(rounds / 2)][field]
  end
  return medians
end

--- Returns a time as text, with three digits and a unit.
function M.duration(seconds)
  local rounded = tonumber(("%.3g"):format(seconds))
  for _, unit in ipairs { { 1, "s" }, { 1e-3, "ms" }, { 1e-6, "us" }, { 1e-9, "ns" } } do
    if rounded >= unit[1] or unit[2] == "ns" then
      return ("%.3g %s"):format(rounded / unit[1], unit[2])
    end
  end
end

function M.time(label, seconds)
  print(("  %-44s %11s"):format(label, M.duration(seconds)))
end

--- Prints a figure, and whether it meets a goal such as "<= 2.5".
function M.figure(label, value, goal)
  local relation, bound = (goal or ""):match "^([<>])=? (.*)$"
  local met = not goal
    or relation == "<" and value <= tonumber(bound)
    or relation == ">" and value >= tonumber(bound)
  M.missed = M.missed + (met and 0 or 1)
  local verdict = goal and ("    goal %s: %s"):format(goal, met and "met" or "MISSED") or ""
  print(("  %-44s %8s%s"):format(label, (value % 1 == 0 and "%d" or "%.2f"):format(value), verdict))
end

return M
