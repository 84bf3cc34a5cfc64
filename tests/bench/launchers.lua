-- The compiler launchers that the cases of kiln-cc compare: itself, its two peers and the floor.
local bench = require "bench.bench"
local cc = require "support.cc"
local disk = require "support.disk"
local process = require "support.process"

local M = {}

---@class bench.Launcher
---@field name string
---@field program? string none for the bare compiler
---@field env table<string, string> the variables that select its cache

--- Returns kiln-cc with an empty cache.
---@return bench.Launcher
function M.kiln()
  local env = { KILN_CACHE_DIR = bench.new_cache() }
  return { name = "kiln-cc", program = cc.program, env = env }
end

--- Returns ccache with an empty cache. Its depend mode spares a miss the preprocessor, and a hit is
--- quicker without compression.
---@return bench.Launcher
function M.ccache()
  local env = { CCACHE_DIR = bench.new_cache(), CCACHE_DEPEND = "1", CCACHE_NOCOMPRESS = "1" }
  return { name = "ccache", program = bench.ccache, env = env }
end

--- Returns a launcher that checks nothing, and only copies back what a command first wrote.
---@return bench.Launcher
function M.floor()
  local program = bench.folder .. "/replay"
  process.run { "gcc", "-O2", bench.here .. "/programs/replay.c", "-o", program }
  local env = { REPLAY_DIR = disk.make_folder(bench.new_cache()) }
  return { name = "floor", program = program, env = env }
end

--- Calls `action` with sccache and an empty cache. Its server listens on a socket in the
--- benchmark's folder until `action` ends.
---@param action fun(sccache: bench.Launcher)
function M.with_sccache(action)
  local env = {
    SCCACHE_CONF = disk.write(bench.folder .. "/sccache.toml", ""),
    SCCACHE_DIR = bench.new_cache(),
    SCCACHE_DIRECT = "true",
    SCCACHE_SERVER_UDS = bench.folder .. "/sccache.socket",
  }
  process.run({ bench.sccache, "--start-server" }, { env = env })
  local ok, failure = pcall(action, { name = "sccache", program = bench.sccache, env = env })
  process.run({ bench.sccache, "--stop-server" }, { env = env })
  assert(ok, failure)
end

--- Prints each launcher's median time, from rounds in which they take turns. Returns a function
--- that gives the median, over the rounds, of a ratio of their times.
---@param label string
---@param rounds integer
---@param launchers bench.Launcher[]
---@param measure fun(launcher: bench.Launcher): number
---@return fun(ratio: fun(seconds: table<string, number>): number): number
function M.compare(label, rounds, launchers, measure)
  local samples = {}
  for round = 1, rounds do
    samples[round] = {}
    for _, launcher in ipairs(launchers) do
      samples[round][launcher.name] = measure(launcher)
    end
  end
  local function median(figure)
    local figures = {}
    for round, seconds in ipairs(samples) do
      figures[round] = figure(seconds)
    end
    return bench.median(figures)
  end
  for _, launcher in ipairs(launchers) do
    local time = median(function(seconds)
      return seconds[launcher.name]
    end)
    bench.time(label .. ": " .. launcher.name, time)
  end
  return median
end

return M
