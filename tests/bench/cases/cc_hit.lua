-- One hit of a compiler launcher on a tiny file, as a whole process.
local bench = require "bench.bench"
local disk = require "support.disk"
local launchers = require "bench.launchers"
local process = require "support.process"

local ROUNDS = 7
local RUNS = 100

local function time(launcher, prefix, flags)
  local command = ("%s '%s' gcc -O2 -c tiny.c -o tiny.o"):format(prefix, launcher.program)
  return bench.hyperfine(command, { cwd = bench.folder .. "/tiny", env = launcher.env }, flags)
end

--- The commands of a build share their environment, as those of one xargs do.
local function in_a_build(launcher)
  return time(launcher, "xargs -a lines -I{}") / RUNS
end

--- hyperfine gives each run a variable of random length. kiln-cc then has to start Lua, as it does
--- for the first command of a build.
local function in_a_new_environment(launcher)
  return time(launcher, "", { "--warmup=1", "--runs=25" })
end

local function run()
  disk.write(bench.folder .. "/tiny/tiny.c", "int add(int a, int b) { return a + b; }\n")
  disk.write(bench.folder .. "/tiny/lines", ("line\n"):rep(RUNS))
  process.sleep(1) -- ccache does not trust a file from the current second.
  launchers.with_sccache(function(sccache)
    local all = { launchers.kiln(), launchers.ccache(), sccache, launchers.floor() }
    local function compare(label, measure, goal)
      local ratio = launchers.compare(label, ROUNDS, all, measure)(function(seconds)
        return seconds["kiln-cc"] / seconds.ccache
      end)
      bench.figure(label .. ": kiln-cc / ccache", ratio, goal)
    end
    compare("a new environment", in_a_new_environment)
    compare("in a build", in_a_build, "<= 1")
  end)
end

return { title = "a hit of kiln-cc on a tiny file, beside ccache and sccache", run = run }
