-- Tests that the remote helper preserves priorities, timeouts and privacy, and that a build goes on
-- whatever the helper or the server does.
local disk = require "support.disk"
local fleet = require "support.fleet"
local jobs = require "support.jobs"
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)
local probe = require "support.probe"
local process = require "support.process"
local servers = require "support.servers"

local box = require "support.sandbox"(before_each, after_each)
fleet.set_up(box, before_each)

local JOBS = 'local jobs = require "support.jobs" '
local NOT_FOUND = "HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n"

local url

before_each(function()
  url = "file://" .. box:path "share"
end)

local function find(...)
  return process.run { "find", box:path "share/shared", ... }
end

describe("with a remote,", function()
  it("an urgent request goes before those that are queued", function()
    jobs.close "go"
    local script = JOBS
      .. [[
      local futures = jobs.batch("slow", 4, "pass go")
      process.eventually(function() return futures[1]:ready() or jobs.log("start")[1] end)
      futures.urgent = jobs.submit("urgent", "", { priority = 1 })
      for _ = 1, 2 do require("kiln.remote").fetch(("k"):rep(16)) end -- The helper has then handled it.
      print "asked" io.stdout:flush() kiln.wait(futures)]]
    local node = fleet.start(box, url, script, { KILN_JOBS = 1 })
    jobs.await_text(node, "asked")
    jobs.open "go"
    node:output()
    assert.matches("^slow%d urgent ", jobs.started())
  end)

  it("the lease queue examines few of the thousands of jobs that wait", function()
    local queue, looked = require("kiln.remote.lease_queue").new(), {}
    local function note(request)
      looked[request.order] = true
    end
    for i = 1, 5000 do
      queue.waiting[i] = setmetatable({ priority = 0, order = i }, { __index = note })
    end
    queue:sort()
    local _, to_lease = queue:choose(true)
    assert.same({ 1, 2 }, { to_lease[1].order, to_lease[2].order, to_lease[3] })
    assert.same({ true, true, true }, looked)
  end)

  it("a request waits for another node no longer than its timeout", function()
    jobs.close "go"
    fleet.start(box, url, JOBS .. 'jobs.submit("slow", "pass go"):wait()')
    jobs.await "start"
    local script = JOBS .. 'print(jobs.fate(jobs.submit("slow", "pass go", { timeout = 0.3 })))'
    assert.equal("timeout", fleet.start(box, url, script):output(20))
    jobs.open "go"
  end)

  it("a helper that keeps dying costs one warning", function()
    jobs.close "go"
    local node = fleet.start(box, url, JOBS .. 'print(jobs.fate(jobs.submit("slow", "pass go")))')
    jobs.await "start"
    local killed = {}
    for _ = 1, 5 do
      local helper = process.eventually(function()
        local child = process.children(node.pid)[1]
        return not killed[child] and child
      end)
      killed[helper] = true
      process.signal(helper, "KILL")
    end
    jobs.open "go"
    assert.equal("compiled", node:output())
    assert.matches("^kiln: the remote cache [^\n]*keeps dying[^\n]*\n$", node.stderr)
  end)

  it("a document that is still to be uploaded is not replaced by the remote's", function()
    local script = [[
      local remote = require "kiln.remote"
      for _, text in ipairs(arg) do remote.put("name", text) end
      print(remote.get "name")]]
    assert.equal("old", fleet.start(box, url, script, {}, "old"):output())
    assert.equal("new", fleet.start(box, url, script, {}, "new"):output())
    assert.equal("new", fleet.start(box, url, script):output())
  end)

  it(
    "a kernel that was built on a precompiled header is shared, and still depends on it",
    function()
      local first = { KILN_CACHE_DIR = box:path "nodes/first", KILN_JOBS = "1" }
      assert.equal("8 compiled, sum 36", fleet.start(box, url, fleet.BATCH, first, 8):output())
      assert.matches("%.gch", process.run { "find", first.KILN_CACHE_DIR })
      disk.remove(first.KILN_CACHE_DIR)
      assert.equal("8 remote, sum 36", fleet.start(box, url, fleet.BATCH, {}, 8):output())
      probe.define(box:path "value.h", 2)
      assert.equal("8 compiled, sum 44", fleet.start(box, url, fleet.BATCH, {}, 8):output())
    end
  )

  it("credentials that are set in code reach no file that others can read", function()
    local script = [[
      require("support.posix").sys.stat.umask(0)
      local files, written = require "kiln.base.files", {}
      local write = files.write
      function files.write(path, text, ...)
        written[#written + 1] = text:find "hunter2" and path:match "[^/]*$" or nil
        return write(path, text, ...)
      end
      kiln.config.remote_secret = "hunter2"
      require("support.tuning").run { NAP = { 0 } }
      kiln.config.save "saved.lua"
      print(table.concat(written, " "))]]
    assert.equal("saved.lua", fleet.start(box, url, script):output())
    assert.equal("600", process.run { "stat", "-c", "%a", box:path "saved.lua" })
  end)
end)

describe("a shared folder", function()
  it("is as open to its group as it was made, whatever the umask", function()
    process.run { "chmod", "770", disk.make_folder(box:path "share") }
    local script = 'require("support.posix").sys.stat.umask(63) ' .. fleet.BATCH
    assert.equal("1 compiled, sum 1", fleet.start(box, url, script, {}, 1):output())
    assert.equal("", find("!", "-perm", "2770", "!", "-perm", "660"))
  end)

  it("is not even marked as used by a node that only reads", function()
    fleet.build(box, url)
    find("-type", "f", "-exec", "touch", "-d", "2 days ago", "{}", "+")
    assert.equal("1 remote, sum 1", fleet.build(box, url, { KILN_REMOTE_READ_ONLY = 1 }))
    assert.equal("", find("-type", "f", "-mtime", "0"))
    assert.equal("1 remote, sum 1", fleet.build(box, url))
    assert.matches("/cas/", find("-type", "f", "-mtime", "0"))
  end)

  it("is not emptied by an entry that is too large for it", function()
    fleet.build(box, url)
    find("-type", "f", "-exec", "touch", "-d", "1 minute ago", "{}", "+")
    local script = [[kiln.build("command", { outputs = { "noise" },
      steps = { { "head", "-c", "2M", "/dev/urandom", stdout = "noise" } } })]]
    fleet.start(box, url, script, { KILN_MAX_SIZE = "1M" }):output()
    assert.equal("", find("-size", "+1M"))
    assert.equal("1 remote, sum 1", fleet.build(box, url))
  end)
end)

describe("a server", function()
  for _, scheme in ipairs { "redis", "http" } do
    it("that stalls over " .. scheme .. " times out, however large a blob was expected", function()
      local script = [[
        local connection = require("kiln.remote.connection").new({ remote = arg[1], remote_timeout = 0.1 }, print)
        connection:exchange { { verb = "get", kind = "cas", name = ("0"):rep(64), limit = 2 ^ 29 } }]]
      local address = ("%s://127.0.0.1:%d"):format(scheme, servers.proxy(box, "stall").port)
      assert.matches("does not answer", box:start(script, { arguments = { address } }):output(60))
    end)
  end

  it("that is far away is given the round trips that a large batch needs", function()
    local port = servers.proxy(box, "lag", 120, NOT_FOUND).port
    local script = [[
      local connection = require("kiln.remote.connection").new({ remote = arg[1], remote_timeout = 1.5 }, print)
      local operations = {}
      for i = 1, 512 do operations[i] = { verb = "get", kind = "ac", name = ("%064d"):format(i) } end
      connection:exchange(operations)
      print(connection:is_up())]]
    assert.equal("true", box:run(script, { arguments = { "http://127.0.0.1:" .. port } }))
  end)

  needing "redis"("takes and gives back an artifact of many megabytes", function()
    local address = servers.redis(box).url
    local script = [[
      local artifact = kiln.build("command", { outputs = { "noise" },
        steps = { { "head", "-c", "40M", "/dev/urandom", stdout = "noise" } } })
      print(artifact.outcome, artifact.digest)
      require("kiln.remote").fetch(("k"):rep(16))]]
    local digest = fleet.start(box, address, script):output():match "^compiled\t(.+)"
    assert.equal("remote\t" .. digest, fleet.start(box, address, script):output())
  end)

  local function get_many(server)
    local script = [[
      local settings = require("kiln.remote.settings").current()
      local connection, operations = require("kiln.remote.connection").new(settings, print), {}
      for i = 1, 200 do operations[i] = { verb = "get", kind = "ac", name = ("%064d"):format(i) } end
      connection:exchange(operations)
      print(connection:is_up())]]
    box:setenv("KILN_REMOTE_TIMEOUT", 60)
    assert.equal("true", fleet.start(box, server.url, script):output())
  end

  needing "nginx"("that has few connections to give is asked for fewer", function()
    get_many((servers.https(box, { connections = 24 })))
  end)

  needing "nginx"("that has HTTP/2 gets a batch on one connection", function()
    local server = servers.https(box, { http2 = true })
    get_many(server)
    local connections = {}
    for number in disk.read(server.folder .. "/connections.log"):gmatch "%d+" do
      connections[number] = true
    end
    assert.equal(1, #kiln.util.sorted_keys(connections))
  end)

  needing "nginx"("is reached through the proxy that the environment names", function()
    local proxy = servers.http(box)
    local address = ("http://127.0.0.1:%d/cache"):format(servers.free_port())
    local env =
      { http_proxy = "http://127.0.0.1:" .. proxy.port, no_proxy = false, NO_PROXY = false }
    assert.equal("1 compiled, sum 1", fleet.build(box, address, env))
    assert.equal("1 remote, sum 1", fleet.build(box, proxy.url))
  end)

  needing "nginx"("is not checked against the system's certificates if remote_ca is set", function()
    for _, name in ipairs { "served", "trusted" } do
      local words = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
      os.execute(
        ("%s -subj /CN=%s -keyout %s.key -out %s.pem 2>log"):format(words, name, name, name)
      )
    end
    local served = box:path "served"
    local server = servers.http(
      box,
      ("ssl_certificate %s.pem; ssl_certificate_key %s.key;"):format(served, served)
    )
    local script = [[
      local settings = { remote = arg[1], remote_timeout = 20, remote_ca = "trusted.pem" }
      require("kiln.remote.connection").new(settings, print):exchange { { verb = "get", kind = "ac", name = "0" } }]]
    local wrapper = { "strace", "-o", "calls", "-e", "trace=%file" }
    assert.matches(
      "certificate",
      box:run(script, { arguments = { server.url }, wrapper = wrapper })
    )
    assert.matches("trusted.pem", disk.read "calls")
    assert.is_nil(disk.read("calls"):find "/ssl/certs")
  end)

  it("cannot make a manifest expand without bound", function()
    local script = [[
      local native = require "kiln.remote.native"
      local bomb = native.compress(("x"):rep(2 ^ 24 + 1))
      local connection = { warn_once = function(_, trouble) print(trouble) end }
      function connection:exchange(operations) operations[1].answer = bomb end
      local manifests = { { hash = native.sha256(bomb), size = #bomb } }
      require("kiln.remote.client").new(connection):download_manifests { { manifests = manifests } }]]
    assert.matches("holds junk", box:run(script))
  end)
end)
