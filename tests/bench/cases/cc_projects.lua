-- Builds two real projects through kiln-cc and its peers. Each launcher has a build folder of its
-- own, which is configured once and cleaned before each build; only the build is timed.
-- KILN_BENCH_ONLY may name one project, and KILN_BENCH_ROUNDS sets the rounds of cold builds.
local bench = require "bench.bench"
local disk = require "support.disk"
local kiln = require "kiln"
local launchers = require "bench.launchers"
local process = require "support.process"
local projects = require "support.projects"

local COLD_ROUNDS = tonumber(os.getenv "KILN_BENCH_ROUNDS") or 3
local WARM_ROUNDS = 5

---@param project support.Project
---@param launcher bench.Launcher
---@return number seconds
local function rebuild(project, launcher)
  local folder = ("%s/%s/%s"):format(bench.folder, project.name, launcher.name)
  local options = { cwd = folder, env = launcher.env }
  if not disk.exists(folder) then
    disk.make_folder(folder)
    process.run(project.configure(launcher.program), options)
  end
  process.run({ project.builder, "clean" }, options)
  return bench.hyperfine(("%s -j%d"):format(project.builder, kiln.config.jobs), options)
end

local function compare(project, sccache)
  local own = launchers.kiln()
  local bare = { name = "bare", env = {} }
  local label = project.name .. ", cold"
  local cold = launchers.compare(label, COLD_ROUNDS, { bare, own }, function(launcher)
    if launcher == own then own.env = launchers.kiln().env end
    return rebuild(project, launcher)
  end)
  local overhead = cold(function(seconds)
    return seconds["kiln-cc"] / seconds.bare
  end)
  bench.figure(label .. ": kiln-cc / bare", overhead, "<= 1.1")

  local function measure(launcher)
    return rebuild(project, launcher)
  end
  local ccache, floor = launchers.ccache(), launchers.floor()
  launchers.compare(label, 1, { ccache, sccache }, measure)
  measure(floor)
  label = project.name .. ", warm"
  local warm = launchers.compare(label, WARM_ROUNDS, { own, ccache, sccache, floor }, measure)
  local function lead_of(launcher)
    return warm(function(seconds)
      return math.min(seconds.ccache, seconds.sccache) / seconds[launcher.name]
    end)
  end
  bench.figure(label .. ": the better peer / kiln-cc", lead_of(own), ">= 2")
  bench.figure(label .. ": the better peer / the floor", lead_of(floor))
end

local function run()
  local only = os.getenv "KILN_BENCH_ONLY"
  launchers.with_sccache(function(sccache)
    for _, project in ipairs(projects) do
      if not only or only == project.name then compare(project, sccache) end
    end
  end)
end

return { title = "real projects through kiln-cc, beside ccache and sccache", run = run }
