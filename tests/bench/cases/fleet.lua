local bench = require "bench.bench"
local disk = require "support.disk"
local json = require "dkjson"
local kernels = require "bench.kernels"
local kiln = require "kiln"
local process = require "support.process"
local servers = require "support.servers"

local NODES, SHARED, FETCHED, LAG_MILLISECONDS = 16, 100, 200, 20

local function start_node(url, count)
  return bench.start("fleet", bench.new_cache(), { count }, { KILN_REMOTE = url })
end

local function finish(node)
  return json.decode(node:output(1200))
end

local function start_cold(url)
  local nodes, compiled = {}, 0
  for i = 1, NODES do
    nodes[i] = start_node(url, SHARED)
  end
  for _, node in ipairs(nodes) do
    compiled = compiled + finish(node).compiled
  end
  return compiled
end

--- ccache keeps only objects, so it is spared linking them.
local function with_ccache(url)
  local names = {}
  for i = 1, FETCHED do
    names[i] = disk.write(("%s/sources/%d.cpp"):format(bench.folder, i), kernels.tiny(i))
  end
  local list = disk.write(bench.folder .. "/sources/list", table.concat(names, "\n"))
  local argv = {
    "xargs",
    "-a",
    list,
    "-P",
    kiln.config.jobs,
    "-I{}",
    bench.ccache,
    "g++",
    "-O3",
    "-fPIC",
    "-c",
    "{}",
    "-o",
    "{}.o",
  }
  local env, start = { CCACHE_DIR = bench.new_cache(), CCACHE_REMOTE_STORAGE = url }, process.now()
  process.run(argv, { env = env, seconds = 1200 })
  local seconds, statistics =
    process.now() - start, process.run({ bench.ccache, "--print-stats" }, { env = env })
  return seconds, tonumber(statistics:match "\ncache_miss\t(%d+)")
end

local function fetch(url)
  local report = finish(start_node(url, FETCHED))
  assert(report.compiled == 0)
  return report.seconds
end

--- ccache has a process for each kernel, so here kiln does too.
local function fetch_singly(url)
  local numbers = {}
  for i = 1, FETCHED do
    numbers[i] = i
  end
  local list = disk.write(bench.folder .. "/numbers", table.concat(numbers, "\n"))
  local script = bench.here .. "/programs/fleet.lua"
  local argv = { "xargs", "-a", list, "-P", kiln.config.jobs, "-I{}", "luajit", script, "{}", "{}" }
  local env = { KILN_CACHE_DIR = bench.new_cache(), KILN_REMOTE = url, LUA_PATH = bench.LUA_PATH }
  local start = process.now()
  local reports = process.run(argv, { env = env, seconds = 1200 })
  assert(not reports:find '"compiled":[^0]')
  return process.now() - start
end

local function compare_fetches(box, server)
  finish(start_node(server.url, FETCHED))
  with_ccache(server.url)
  local ours, singly, theirs = bench.medians(5, function()
    return fetch(server.url)
  end, function()
    return fetch_singly(server.url)
  end, function()
    local seconds, misses = with_ccache(server.url)
    return assert(misses == 0) and seconds
  end)
  bench.time(("a fresh node gets %d from Redis"):format(FETCHED), ours)
  bench.time("the same, with a process for each", singly)
  bench.time("ccache, with a process for each", theirs)
  bench.figure("ccache / kiln, with a process for each", theirs / singly)
  bench.figure("ccache / kiln in one process", theirs / ours, ">= 3")
  local proxy = servers.proxy(box, "delay", server.port, LAG_MILLISECONDS)
  bench.time(
    ("the same, %d ms away"):format(LAG_MILLISECONDS),
    fetch("redis://127.0.0.1:" .. proxy.port)
  )
  bench.figure("round trips", select(2, proxy:printed():gsub("\n", "")), "<= 9")
end

local function run()
  local started = {}
  local box = {
    path = function(_, name)
      return bench.folder .. "/" .. name
    end,
    spawn = function(_, argv)
      started[#started + 1] = process.start(argv)
      return started[#started]
    end,
  }
  local ok, failure = pcall(function()
    local server, label = servers.redis(box), ("%d cold nodes, %d kernels: "):format(NODES, SHARED)
    bench.figure(label .. "Redis", start_cold(server.url), "<= 105")
    bench.figure(label .. "a folder", start_cold("file://" .. box:path "share"), "<= 105")
    if servers.nginx then
      bench.figure(label .. "nginx", start_cold(servers.http(box).url), "<= 105")
    end
    compare_fetches(box, server)
  end)
  for _, server in ipairs(started) do
    server:signal "KILL"
    server:wait()
  end
  assert(ok, failure)
end

return { title = "compiles in a fleet, and fetching beside ccache", run = run }
