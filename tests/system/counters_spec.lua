-- The counts of hits, misses and uncached runs that all of a cache's processes share.
local caches = require "kiln.store"
local counters = require "kiln.store.counters"
local disk = require "support.disk"
local kiln = require "kiln"
local posix = require "support.posix"
local process = require "support.process"
local store = require "support.store"

local box = require "support.sandbox"(before_each, after_each)

local function hits_and_misses()
  local stats = store.report "stats"
  return { stats.hits, stats.misses }
end

describe("a cache's counters", function()
  it("add up the requests of every process, and can be zeroed while those run", function()
    store.start(box, "store.texts(30) store.texts(30)"):output()
    local seconds = store.kernel(1).seconds
    assert.is_nil(store.report("stats").zeroed)
    assert.same({ 0, 0 }, { store.report("stats", "-z").hits, store.report("stats").misses })
    assert.is_true(math.abs(store.report("stats").zeroed - os.time()) < 600)
    store.start(box, "store.texts(40) store.texts(20)"):output()
    store.text(1)
    store.text(1)
    assert.same({ 52, 10 }, hits_and_misses())
    assert.matches(
      "\nhits     52 of 62 %(83%.9%%%)\nmisses   10\n",
      box:kiln("cache", "stats").stdout
    )
    store.report("stats", "--zero")
    store.kernel(1)
    assert.is_true(store.report("stats").time_saved >= seconds)
  end)

  it("count a cached failure as a hit, and a result that is not kept by its reason", function()
    for _ = 1, 2 do
      pcall(kiln.build, "command", { steps = { { "false" } }, outputs = { "out" } })
    end
    assert.same({ 1, 1 }, hits_and_misses())
    local stop = kiln.on("warning", function() end)
    for _, name in ipairs { "a", "b" } do
      local script = ("echo >out; mkdir %s"):format(box:path(name))
      assert.truthy(
        kiln.build("command", { steps = { { "sh", "-c", script } }, outputs = { "out" } }).not_kept
      )
    end
    stop()
    local stats = store.report "stats"
    assert.same({ 2, 1, 2 }, { stats.uncached, #stats.reasons, stats.reasons[1].count })
    assert.truthy(stats.reasons[1].reason:find(box:path "", 1, true))
  end)

  it("keep a bounded number of reasons, and lose no count", function()
    for i = 1, 200 do
      counters.uncached(caches.current(), ("why"):rep(i))
    end
    local stats = store.report "stats"
    assert.same({ 200, 51 }, { stats.uncached, #stats.reasons })
    assert.same({ reason = "other reasons", count = 150 }, stats.reasons[1])
  end)

  it("lose nothing when more processes count than there are first rows, even forks", function()
    local script = [[local cache = require("kiln.store").current()
      local counters, posix = require "kiln.store.counters", require "support.posix"
      counters.miss(cache)
      for _ = 1, 40 do
        if posix.unistd.fork() == 0 then
          for _ = 1, 500 do counters.hit(cache, 0.5, true) end
          posix.unistd._exit(0)
        end
      end
      for _ = 1, 40 do posix.sys.wait.wait() counters.miss(cache) end]]
    store.start(box, script):output()
    local stats = store.report "stats"
    assert.same(
      { 20000, 0, 41, 10000 },
      { stats.remote_hits, stats.local_hits, stats.misses, stats.time_saved }
    )
    assert.matches("saved    2 h 46 min", box:kiln("cache", "stats").stdout)
  end)

  it("survive damage and deletion", function()
    store.start(box, "store.texts(2)"):output()
    store.rewrite(box.cache .. "/v1/counters/totals", function(text)
      return ("x"):rep(#text)
    end)
    assert.same({ 0, 0 }, hits_and_misses())
    store.texts(2)
    assert.same({ 2, 0 }, hits_and_misses())
    process.run { "rm", "-rf", box.cache }
    store.texts(3)
    assert.same({ 0, 3 }, hits_and_misses())
  end)

  it("can be written by the group that shares the cache, whatever the umask", function()
    process.run { "mkdir", "-p", "-m", "770", box.cache }
    store.start(box, 'require("support.posix").sys.stat.umask(63) store.text(1)'):output()
    for name, mode in pairs { counters = "770", ["counters/totals"] = "660" } do
      local info = posix.sys.stat.stat(box.cache .. "/v1/" .. name)
      assert.equal(tonumber(mode, 8), info.st_mode % 512)
    end
  end)

  it("are left alone in a read-only cache", function()
    store.start(box, "store.text(1)"):output()
    local before = disk.read(box.cache .. "/v1/counters/totals")
    process.run { "chmod", "a-w", box.cache }
    store.start(box, 'assert(store.text(1).outcome == "cached")'):output()
    assert.matches("is read%-only", box:kiln("cache", "stats", "-z").stderr)
    assert.equal(before, disk.read(box.cache .. "/v1/counters/totals"))
    process.run { "chmod", "u+w", box.cache }
  end)
end)
