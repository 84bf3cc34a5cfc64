-- One remote hit of a compiler launcher from Redis on loopback, as a whole process. The local cache
-- is emptied before each, and has to take the result.
local bench = require "bench.bench"
local disk = require "support.disk"
local launchers = require "bench.launchers"
local process = require "support.process"

local ROUNDS = 3
local RUNS = 20
local SOURCES = {
  ["tiny.c"] = "int add(int a, int b) { return a + b; }\n",
  ["map.cpp"] = '#include <map>\n#include <string>\nstd::map<int, std::string> m{{1, "a"}};\n',
}

local function compare(name, url)
  local kiln, ccache = launchers.kiln(), launchers.ccache()
  kiln.env.KILN_REMOTE = url
  ccache.env.CCACHE_REMOTE_STORAGE = url
  local clear = { ["kiln-cc"] = disk.kiln .. " cache clear", ccache = bench.ccache .. " --clear" }
  local function hit(launcher)
    local options = { cwd = bench.folder .. "/remote", env = launcher.env }
    local argv = { launcher.program, "gcc", "-O2", "-c", name, "-o", "out.o" }
    process.run(argv, options)
    if launcher == kiln then process.run({ disk.kiln, "cache", "flush" }, options) end
    local flags = { "--warmup=2", "--runs=" .. RUNS, "--prepare=" .. clear[launcher.name] }
    return bench.hyperfine(table.concat(argv, " "), options, flags)
  end
  local median = launchers.compare(name, ROUNDS, { kiln, ccache }, hit)
  local ratio = median(function(seconds)
    return seconds["kiln-cc"] / seconds.ccache
  end)
  bench.figure(name .. ": kiln-cc / ccache", ratio)
end

local function run()
  for name, text in pairs(SOURCES) do
    disk.write(bench.folder .. "/remote/" .. name, text)
  end
  process.sleep(1) -- ccache does not trust a file from the current second.
  bench.with_redis(function(url)
    compare("tiny.c", url)
    compare("map.cpp", url)
  end)
end

return { title = "a remote hit of kiln-cc from Redis, beside ccache", run = run }
