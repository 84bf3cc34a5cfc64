-- One hit of a compiler launcher on a tiny file, as a whole process.
local bench = require "bench.bench"
local disk = require "support.disk"
local launchers = require "bench.launchers"
local process = require "support.process"

local ROUNDS = 7
local RUNS = 100

local function time(launcher, prefix)
  local command = ("%s '%s' gcc -O2 -c tiny.c -o tiny.o"):format(prefix, launcher.program)
  return bench.hyperfine(command, { cwd = bench.folder .. "/tiny", env = launcher.env })
end

--- The commands of a build share their environment, as those of one xargs do.
local function in_a_build(launcher)
  return time(launcher, "xargs -a lines -I{}") / RUNS
end

--- kiln-cc starts Lua for the first command that has these names of variables, in this folder.
local function first_of_a_build(launcher)
  return time(launcher, ("xargs -a lines -I{} env JOB_%d_{}=1"):format(math.random(1e9))) / RUNS
end

local function run()
  disk.write(bench.folder .. "/tiny/tiny.c", "int add(int a, int b) { return a + b; }\n")
  disk.write(bench.folder .. "/tiny/lines", process.run { "seq", RUNS })
  process.sleep(1) -- ccache does not trust a file from the current second.
  launchers.with_sccache(function(sccache)
    local all = { launchers.kiln(), launchers.ccache(), sccache, launchers.floor() }
    local function compare(label, measure, goal)
      local ratio = launchers.compare(label, ROUNDS, all, measure)(function(seconds)
        return seconds["kiln-cc"] / seconds.ccache
      end)
      bench.figure(label .. ": kiln-cc / ccache", ratio, goal)
    end
    compare("the first of a build", first_of_a_build)
    compare("in a build", in_a_build, "<= 1")
  end)
end

return { title = "a hit of kiln-cc on a tiny file, beside ccache and sccache", run = run }
