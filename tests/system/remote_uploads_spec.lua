-- Tests what reaches a remote cache when it evicts or refuses blobs, and `kiln cache push`.
local cc = require "support.cc"
local disk = require "support.disk"
local fleet = require "support.fleet"
local json = require "dkjson"
local needing = require("support.toolchains").needing(it, pending)
local probe = require "support.probe"
local process = require "support.process"
local servers = require "support.servers"
local store = require "support.store"

local box = require "support.sandbox"(before_each, after_each)
local build = fleet.set_up(box, before_each)

local COMPILED, REMOTE = fleet.COMPILED, fleet.REMOTE

local function push(url, env)
  env = env or {}
  env.KILN_REMOTE = url
  return box:spawn({ disk.kiln, "cache", "push" }, { env = env }):wait()
end

local function entries_pushed(...)
  return (push(...):output():match "^entries +([^\n]*)")
end

it("a Bazel cache that evicts one variant's blob still serves the key's others", function()
  local server = servers.mock_store(box, "bazel", 2 ^ 30)
  assert.equal(COMPILED, build(server.url))
  local first_blobs = disk.list(server.folder .. "/cas")
  for value = 2, 3 do
    probe.define(box:path "value.h", value)
    assert.equal("1 compiled, sum " .. value, build(server.url))
  end
  for _, path in ipairs(first_blobs) do
    os.remove(path)
  end
  assert.equal("1 remote, sum 3", build(server.url))
  probe.define(box:path "value.h", 1)
  assert.same({ COMPILED, REMOTE }, { build(server.url), (build(server.url)) })
  probe.define(box:path "value.h", 2)
  assert.equal("1 remote, sum 2", build(server.url))
end)

-- Each of these starts a server that takes no value of 2 MB.
local LIMITED = {
  bazel = function()
    return servers.mock_store(box, "bazel", 2 ^ 20).url
  end,
  nginx = function()
    return servers.http(box, "client_max_body_size 1m;").url
  end,
  redis = function()
    return servers.redis(box, "--proto-max-bulk-len", "1mb").url
  end,
}

local NOISES = [[
  for _, size in ipairs(arg) do
    io.write(kiln.build("command", { outputs = { "noise" },
      steps = { { "head", "-c", size, "/dev/urandom", stdout = "noise" } } }).outcome, " ")
    require("kiln.remote").fetch(("k"):rep(16)) -- The upload has then been tried.
  end]]

for name, start in pairs(LIMITED) do
  needing(name)("an upload that is too large for " .. name .. " stops no other", function()
    local url, env = start(), { KILN_CACHE_DIR = box.cache }
    local node = fleet.start(box, url, NOISES, env, "2M", "1K")
    assert.equal("compiled compiled ", node:output())
    assert.matches(
      "^kiln: the remote cache [^\n]* refuses an upload of 2%d+ bytes[^\n]*\n$",
      node.stderr
    )
    fleet.start(box, false, NOISES, env, "2K", "100K"):output()
    local pushed = push(url)
    assert.equal(1, pushed.status)
    assert.matches("^entries  2 uploaded, 1 already there, 1 failed\n", pushed.stdout)
    assert.matches("refuses an upload", pushed.stderr)
    assert.equal(
      "remote remote remote ",
      fleet.start(box, url, NOISES, {}, "1K", "2K", "100K"):output()
    )
  end)
end

describe("kiln cache push", function()
  local url
  before_each(function()
    url = "file://" .. box:path "share"
  end)

  local function warm(script, ...)
    return fleet.start(box, false, script, { KILN_CACHE_DIR = box.cache }, ...):output()
  end

  for _, name in ipairs { "folder", "nginx", "redis", "s3" } do
    needing(name)("fills an empty remote through " .. name .. ", once", function()
      url = servers.URLS[name](box)
      warm(fleet.BATCH, 2)
      probe.define(box:path "value.h", 2)
      warm(fleet.BATCH, 1)
      assert.equal("3 uploaded, 0 already there", entries_pushed(url))
      assert.equal("0 uploaded, 3 already there", entries_pushed(url))
      assert.equal("1 remote, sum 2", build(url))
      probe.define(box:path "value.h", 1)
      assert.equal("2 remote, sum 3", fleet.start(box, url, fleet.BATCH, {}, 2):output())
    end)
  end

  it("replaces what has been evicted, and what is not signed", function()
    warm(fleet.BATCH, 1)
    push(url):output()
    disk.remove(box:path "share/shared/cas")
    assert.equal("1 uploaded, 0 already there", entries_pushed(url))
    local signing = { KILN_REMOTE_SECRET = "sesame" }
    assert.equal("1 uploaded, 0 already there", entries_pushed(url, signing))
    assert.equal("0 uploaded, 1 already there", entries_pushed(url, signing))
    assert.equal(REMOTE, build(url, signing))
  end)

  it("carries memos, but no failure, no variable's value and nothing from kiln.store", function()
    local script = [[
      local _, report = kiln.memo("key" .. arg[1], function()
        return kiln.build("c", { source = "int n;", env = { TOKEN = arg[1]:match "h.*" } })
      end)
      print(report.outcome)]]
    warm(script, "plain")
    warm(script, "hunter2")
    warm 'kiln.submit("c", { source = "hunter2" }):try() kiln.store.put("name", ("hunter2"):rep(9999))'
    assert.equal("3 uploaded, 0 already there, 2 not shared", entries_pushed(url))
    local search = 'for f in share/shared/cas/*/*; do zstd -dc "$f"; done | grep -ac hunter2'
    assert.equal("0\n", box:spawn({ "sh", "-c", search }):wait().stdout)
    assert.equal("hit", fleet.start(box, url, script, {}, "plain"):output())
  end)

  it("leaves out precompiled headers", function()
    box:setenv("KILN_JOBS", 1)
    warm(fleet.BATCH, 8)
    assert.matches("%.gch", process.run { "find", box.cache })
    assert.matches("^8 uploaded, 0 already there, %d not shared$", entries_pushed(url))
    assert.equal("8 remote, sum 36", fleet.start(box, url, fleet.BATCH, {}, 8):output())
  end)

  it("carries winners and timings, and leaves the remote's own winner", function()
    local script = [[
      local result = require("support.tuning").run { NAP = { 20, 0, tonumber(arg[1]) } }
      print(result.outcome, result.trials)]]
    assert.equal("tuned\t2", warm(script))
    assert.matches("\ntuning   2 uploaded, 0 already there$", push(url):output())
    assert.matches("\ntuning   0 uploaded, 2 already there$", push(url):output())
    assert.equal("recalled\t0", fleet.start(box, url, script):output())
    assert.equal("tuned\t1", fleet.start(box, url, script, {}, 30):output())
    local rival = { KILN_CACHE_DIR = box:path "nodes/rival" }
    -- Two runs may store a timing with different dependencies, so the rival has only its winner.
    fleet.start(box, false, script .. ' require("kiln.tune.timings").clear()', rival):output()
    assert.matches("\ntuning   0 uploaded, 1 already there$", push(url, rival):output())
  end)

  it("does not replace a document that a short outage kept it from reading", function()
    box:write(
      "plugins/stores/flaky.lua",
      [[local has_failed
      local function exchange()
        if has_failed then return end
        has_failed = true
        error("it is electing a primary", 0)
      end
      return { open = function() return { exchange = exchange, recovery_seconds = 0 } end }]]
    )
    local script = [[
      local direct = require "kiln.remote.direct"
      local counts = assert(direct.call(require("kiln.store").for_misses(), function()
        local push = require "kiln.remote.push"
        local counts = push.new_counts()
        local document = { name = "log", merge = function(text) return text .. "mine" end }
        push.new(require("kiln.remote.settings").current()):documents({ document }, counts)
        return counts
      end))
      print(counts.uploaded, counts.failed)]]
    box:setenv("KILN_PLUGIN_PATH", box:path "plugins")
    assert.equal("0\t1", fleet.start(box, "flaky://remote", script):output())
  end)

  it("carries kiln-cc's results, for other checkouts too", function()
    local function compile(checkout, env)
      box:write(checkout .. "/a.c", "int value;\n")
      env.KILN_VERBOSE = 1
      return cc.run(box, { "gcc", "-c", "a.c" }, { cwd = box:path(checkout), env = env }).stderr
    end
    assert.matches("miss", compile("one", {}))
    box:setenv("KILN_REMOTE", url)
    local report = json.decode(box:kiln("cache", "push", "--json"):output())
    assert.same({ uploaded = 1, present = 0, unshared = 0, failed = 0 }, report.entries)
    assert.matches("remote hit", compile("two", { KILN_CACHE_DIR = box:path "nodes/two" }))
  end)

  it("fails with the reason if the remote cannot take it", function()
    warm(fleet.BATCH, 1)
    local hung = store.fault(box, "hang", "/share/shared/").env
    hung.KILN_REMOTE_TIMEOUT = 0.5
    servers.use_s3(box, servers.mock_store(box, "s3", "PUT:99:403:AccessDenied").url)
    for _, case in ipairs {
      { 2, "set KILN_REMOTE", false },
      { 2, "remote_read_only forbids", url, { KILN_REMOTE_READ_ONLY = 1 } },
      { 1, "cannot be used", "http://127.0.0.1:" .. servers.proxy(box, "close").port },
      { 1, "cannot be written %(it says AccessDenied%)\n$", "s3://bucket" },
      { 1, "it does not answer", url, hung },
    } do
      local ended = push(case[3], case[4])
      assert.equal(case[1], ended.status)
      assert.matches(case[2], ended.stderr)
    end
  end)
end)
