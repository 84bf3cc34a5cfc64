-- One hit of a compiler launcher on a tiny file, as a whole process.
local bench = require "bench.bench"
local disk = require "support.disk"
local launchers = require "bench.launchers"
local process = require "support.process"

local ROUNDS = 9
local RUNS = 40

local function hit(launcher)
  local command = ("'%s' gcc -O2 -c tiny.c -o tiny.o"):format(launcher.program)
  local flags = { "--warmup=3", "--runs=" .. RUNS, "--prepare=rm -f tiny.o" }
  return bench.hyperfine(command, { cwd = bench.folder .. "/tiny", env = launcher.env }, flags)
end

local function run()
  disk.write(bench.folder .. "/tiny/tiny.c", "int add(int a, int b) { return a + b; }\n")
  process.sleep(1) -- ccache does not trust a file from the current second.
  launchers.with_sccache(function(sccache)
    local all = { launchers.kiln(), launchers.ccache(), sccache, launchers.floor() }
    local median = launchers.compare("a hit", ROUNDS, all, hit)
    local ratio = median(function(seconds)
      return seconds["kiln-cc"] / seconds.ccache
    end)
    bench.figure("kiln-cc / ccache", ratio, "<= 1")
  end)
end

return { title = "a hit of kiln-cc on a tiny file, beside ccache and sccache", run = run }
