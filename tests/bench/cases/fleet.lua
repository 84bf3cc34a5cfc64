local bench = require "bench.bench"
local disk = require "support.disk"
local json = require "dkjson"
local kernels = require "bench.kernels"
local kiln = require "kiln"
local posix = require "support.posix"
local process = require "support.process"
local servers = require "support.servers"
local toolchains = require "support.toolchains"

local NODES, SHARED, FETCHED, LAG_MILLISECONDS = 16, 100, 200, 20

local function start_node(url, count)
  return bench.start("fleet", bench.new_cache(), { count }, { KILN_REMOTE = url })
end

local function finish(node)
  local report = json.decode(node:output(1200))
  io.stderr:write(node.stderr) -- A warning of an outage explains a missed goal.
  return report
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

local function compare_fetches(box)
  local server = servers.redis(box)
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
end

--- Starts a proxy that delays what goes to any of some servers, and returns it with its ports.
local function lagging_proxy(box, far_servers)
  local ports, arguments = {}, { far_servers[1].port, LAG_MILLISECONDS }
  for i = 2, #far_servers do
    ports[i] = servers.free_port()
    table.insert(arguments, ports[i])
    table.insert(arguments, far_servers[i].port)
  end
  local proxy = servers.proxy(box, "delay", unpack(arguments))
  ports[1] = proxy.port
  return proxy, ports
end

local function with_port(url, port)
  return (url:gsub("127.0.0.1:%d+", "127.0.0.1:" .. port))
end

--- Puts a proxy before a store's servers. Returns it, and the URL that leads through it.
local function move_away(box, far_servers)
  local proxy, ports = lagging_proxy(box, far_servers)
  local first = far_servers[1]
  if first.endpoint then box:setenv("AWS_ENDPOINT_URL", with_port(first.endpoint, proxy.port)) end
  if first.id then -- A cluster's nodes must name the proxy's ports as their own.
    for i, node in ipairs(far_servers) do
      node:command("config", "set", "cluster-announce-port", ports[i])
      node:command("config", "set", "cluster-announce-tls-port", ports[i])
    end
    for _, node in ipairs(far_servers) do
      for _, port in ipairs(ports) do
        servers.await_reply(node, "\n" .. port .. "\n", "cluster", "slots")
      end
    end
  end
  return proxy, with_port(first.url, proxy.port)
end

-- Each store has a name, the toolchain that it needs, and a function that returns its servers.
-- stylua: ignore
local STORES = {
  { "Redis", "redis", function(box) return { servers.redis(box) } end },
  { "Redis with TLS", "redis", function(box)
    return { servers.rediss(box, (servers.trusted_certificate(box))) }
  end },
  { "Redis Cluster", "redis", servers.redis_cluster },
  { "Redis Cluster with TLS", "redis", function(box)
    return servers.redis_cluster(box, { tls = servers.trusted_certificate(box) })
  end },
  { "nginx", "nginx", function(box) return { servers.http(box) } end },
  { "nginx with TLS", "nginx", function(box) return { (servers.https(box)) } end },
  { "nginx with TLS and HTTP/2", "nginx", function(box)
    return { (servers.https(box, { http2 = true })) }
  end },
  { "a mock of bazel-remote", "", function(box)
    return { servers.mock_store(box, "bazel", 2 ^ 30) }
  end },
  { "S3, as MinIO", "s3", function(box) return { servers.s3(box) } end },
  { "a folder", "", function(box) return { { url = "file://" .. box:path "share" } } end },
}

--- The round trips include those of TLS, but not TCP's own handshakes.
local function measure_store(box, name, start)
  local far_servers = start(box)
  local url = far_servers[1].url
  print("  " .. name)
  bench.figure(
    ("  compiles, as %d cold nodes want %d"):format(NODES, SHARED),
    start_cold(url),
    "<= 105"
  )
  if not far_servers[1].port then return end
  finish(start_node(url, FETCHED))
  local proxy, far_url = move_away(box, far_servers)
  local seconds = fetch(far_url)
  bench.time(("  a fresh node gets %d, %d ms away"):format(FETCHED, LAG_MILLISECONDS), seconds)
  bench.figure("  round trips", select(2, proxy:printed():gsub("\n", "")), "<= 9")
end

--- Calls a function with a sandbox of its own, whose servers and variables go when it returns.
local function in_box(action, ...)
  local started, variables = {}, {}
  local box = { folder = disk.make_folder(bench.new_cache()) }
  function box:path(name)
    return self.folder .. "/" .. name
  end
  function box.spawn(_, argv, options)
    table.insert(started, process.start(argv, options))
    return started[#started]
  end
  function box.setenv(_, name, value)
    if variables[name] == nil then variables[name] = os.getenv(name) or false end
    posix.stdlib.setenv(name, value and tostring(value) or nil)
  end
  local ok, failure = pcall(action, box, ...)
  for _, server in ipairs(started) do
    server:signal "KILL"
    server:wait()
  end
  for name, value in pairs(variables) do
    posix.stdlib.setenv(name, value or nil)
  end
  assert(ok, failure)
end

--- KILN_BENCH_STORE chooses the stores whose names hold a text.
local function run()
  local wanted = os.getenv "KILN_BENCH_STORE"
  for _, store in ipairs(STORES) do
    local name, toolchain, start = unpack(store)
    local function measure()
      in_box(measure_store, name, start)
    end
    if name:find(wanted or "", 1, true) then toolchains.needing(measure, print)(toolchain)(name) end
  end
  if not wanted then in_box(compare_fetches) end
end

return { title = "compiles in a fleet, and fetching beside ccache", run = run }
