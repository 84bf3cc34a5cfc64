-- Tests Redis Cluster and Redis over TLS, against real servers. remote_spec.lua and
-- cc_remote_spec.lua have what all remotes share.
local disk = require "support.disk"
local fleet = require "support.fleet"
local it = require("support.toolchains").needing(it, pending) "redis"
local process = require "support.process"
local servers = require "support.servers"

local box = require "support.sandbox"(before_each, after_each)
local build = fleet.set_up(box, before_each)

local COMPILED, REMOTE = fleet.COMPILED, fleet.REMOTE

-- A script that uses one connection, as the remote helper does. `put` stores 60 values, and `get`
-- says how many of them it finds. `pause` waits for the test to call `resume`.
local CLIENT = [[
  io.stdout:setvbuf "no"
  local connection = require("kiln.remote.connection").new(require("kiln.remote.settings").current(), print)
  local function exchange(verb, text)
    local operations, found = {}, 0
    for i = 1, 60 do
      local value = verb ~= "get" and (text or "value ") .. i or nil
      operations[i] = { verb = verb, kind = "ac", name = ("%064d"):format(i), value = value, limit = 99 }
    end
    connection:exchange(operations)
    for i, operation in ipairs(operations) do
      if operation.answer == (text or "value ") .. i then found = found + 1 end
    end
    return found
  end
  local function put(text) exchange("put", text) end
  local function get(text) return exchange("get", text) end
  local function pause()
    disk.write("./paused", "")
    process.eventually(function() return not disk.exists "paused" end)
  end
]]

local function start(url, script, env)
  return fleet.start(box, url, CLIENT .. script, env)
end

local function put_and_get(url, env)
  return start(url, "put() print(get())", env):output()
end

--- Does something while a client is paused.
local function meanwhile(action)
  process.eventually(function()
    return disk.exists "paused"
  end, "the client to pause")
  action()
  os.remove "paused"
end

local function on_all(nodes, ...)
  for _, node in ipairs(nodes) do
    assert.equal("OK", node:command(...))
  end
end

--- Returns how many error replies with a code the nodes have given.
local function errors(nodes, code)
  local count = 0
  for _, node in ipairs(nodes) do
    local statistics = node:command("info", "errorstats")
    count = count + tonumber(statistics:match("errorstat_" .. code .. ":count=(%d+)") or 0)
  end
  return count
end

local function with_login(url, login)
  return (url:gsub("//", "//" .. login .. "@"))
end

describe("a Redis Cluster", function()
  it("holds the same keys as a single Redis, and is asked once where they are", function()
    local nodes, single = servers.redis_cluster(box), servers.redis(box)
    assert.equal("60", put_and_get(single.url))
    local client = start(nodes[1].url, 'put() pause() put "new" print(get "new")')
    meanwhile(function()
      on_all(nodes, "config", "resetstat")
    end)
    assert.equal("60", client:output())
    assert.equal(0, errors(nodes, "MOVED"))
    local count = 0
    for _, node in ipairs(nodes) do
      for key in node:command("keys", "*"):gmatch "%S+" do
        assert.matches("^kiln:ac:%d+$", key)
        count = count + 1
      end
    end
    assert.equal(60, count)
    assert.equal("value 7", single:command("get", ("kiln:ac:%064d"):format(7)))

    -- The first reply teaches the client where all the slots are, and not only the one that moved.
    on_all(nodes, "config", "resetstat")
    local script = [[
      connection:exchange { { verb = "get", kind = "ac", name = "0", limit = 9 } }
      print(get "new")]]
    local slot = tonumber(nodes[1]:command("cluster", "keyslot", "kiln:ac:0"))
    local seed = slot <= nodes[1].last_slot and nodes[2] or nodes[1]
    assert.equal("60", start(seed.url, script):output())
    assert.equal(1, errors(nodes, "MOVED"))
  end)

  it("gets a batch on all its nodes at once", function()
    local nodes = servers.redis_cluster(box)
    local client =
      start(nodes[1].url, "get() pause() put() print(get())", { KILN_REMOTE_TIMEOUT = 99 })
    meanwhile(function()
      on_all(nodes, "client", "pause", 600000, "write")
    end)
    for _, node in ipairs(nodes) do
      servers.await_reply(node, "blocked_clients:1", "info", "clients")
    end
    on_all(nodes, "client", "unpause")
    assert.equal("60", client:output())
  end)

  it("is followed while slots migrate to a new node, and afterwards", function()
    local nodes = servers.redis_cluster(box, { spares = 1 })
    local source, target = nodes[2], nodes[4]
    local script = 'put() pause() print(get()) put "new" pause() print(get "new")'
    local client, moving = start(nodes[1].url, script), {}
    meanwhile(function()
      for key in source:command("keys", "*"):gmatch "%S+" do
        if #moving < 2 then
          table.insert(moving, { key, source:command("cluster", "keyslot", key) })
        end
      end
      for _, each in ipairs(moving) do
        on_all({ target }, "cluster", "setslot", each[2], "importing", source.id)
        on_all({ source }, "cluster", "setslot", each[2], "migrating", target.id)
        on_all({ source }, "migrate", "127.0.0.1", target.port, each[1], 0, 60000)
      end
    end)
    meanwhile(function()
      assert.equal(4, errors(nodes, "ASK"))
      for _, each in ipairs(moving) do
        on_all({ target, source }, "cluster", "setslot", each[2], "node", target.id)
      end
    end)
    assert.equal("60\n60", client:output())
    assert.equal(4, errors(nodes, "ASK"))
  end)

  --- Returns a cluster whose fourth node is a replica of the first.
  local function replicated_cluster()
    local nodes = servers.redis_cluster(box, { spares = 1 })
    on_all({ nodes[4] }, "cluster", "replicate", nodes[1].id)
    servers.await_reply(nodes[4], "master_link_status:up", "info", "replication")
    return nodes
  end

  local function kill_primary(nodes, signal)
    local keys = nodes[1]:command "dbsize"
    servers.await_reply(nodes[4], "^" .. keys .. "$", "dbsize")
    nodes[1]:signal(signal)
  end

  local function promote_replica(nodes)
    on_all({ nodes[4] }, "cluster", "failover", "takeover")
    for i = 2, 3 do
      servers.await_reply(nodes[i], nodes[4].id .. "[^\n]* 0%-5461", "cluster", "nodes")
    end
  end

  for _, signal in ipairs { "KILL", "STOP" } do
    it("goes on after the node in the URL gets SIG" .. signal .. " and is replaced", function()
      local nodes = replicated_cluster()
      local client = start(nodes[1].url, 'put() pause() print(get()) put "new" print(get "new")')
      meanwhile(function()
        kill_primary(nodes, signal)
        promote_replica(nodes)
      end)
      assert.equal("60\n60", client:output())
    end)
  end

  it("that is slow to replace a node costs one warning, and is soon used again", function()
    local nodes = replicated_cluster()
    local script = [[
      put() pause() print(get()) pause()
      print(process.eventually(function() return get() == 60 end))]]
    local client = start(nodes[2].url, script)
    meanwhile(function()
      kill_primary(nodes, "KILL")
    end)
    meanwhile(function()
      promote_replica(nodes)
    end)
    local warning = "^the remote cache [^\n]*%(at its node 127.0.0.1:" .. nodes[1].port
    assert.matches(warning .. ", [^\n]*\n0\ntrue$", client:output())
  end)

  it("that is down is waited for, but only until the timeout", function()
    local nodes = servers.redis_cluster(box)
    on_all({ nodes[1] }, "cluster", "delslots", 0)
    servers.await_reply(nodes[1], "cluster_state:fail", "cluster", "info")
    assert.matches(
      "it says CLUSTERDOWN.*\n0$",
      put_and_get(nodes[1].url, { KILN_REMOTE_TIMEOUT = 1 })
    )
    on_all(nodes, "config", "resetstat")
    local client = start(nodes[1].url, "put() print(get())", { KILN_REMOTE_TIMEOUT = 99 })
    servers.await_reply(nodes[1], "CLUSTERDOWN", "info", "errorstats")
    on_all({ nodes[1] }, "cluster", "addslots", 0)
    assert.equal("60", client:output())
  end)

  it("may announce names, or no address at all, and has no other database", function()
    local nodes = servers.redis_cluster(box)
    on_all(nodes, "config", "set", "cluster-preferred-endpoint-type", "unknown-endpoint")
    assert.equal("60", put_and_get(nodes[1].url))
    on_all(nodes, "config", "set", "cluster-preferred-endpoint-type", "hostname")
    assert.matches("announces no address", put_and_get(nodes[1].url))
    on_all(nodes, "config", "set", "cluster-announce-hostname", "localhost")
    for _, node in ipairs(nodes) do
      servers.await_reply(node, ("localhost.*"):rep(3), "cluster", "nodes")
    end
    assert.equal("60", put_and_get(nodes[1].url))
    assert.equal("60", put_and_get(nodes[1].url .. "/0"))
    assert.matches("Cluster has only database 0", put_and_get(nodes[1].url .. "/2"))
  end)

  it("is logged in to on each node, and needs no right to list its slots", function()
    local nodes = servers.redis_cluster(box)
    local url = with_login(nodes[1].url, "ann:hunter2")
    on_all(nodes, "acl", "setuser", "ann", "on", ">hunter2", "~kiln:*", "+get", "+set", "+del")
    on_all({ nodes[3] }, "acl", "setuser", "ann", "resetpass", ">other")
    local refused = put_and_get(url)
    assert.matches(("at its node 127.0.0.1:%d, it says WRONGPASS"):format(nodes[3].port), refused)
    assert.is_nil(refused:find "hunter2")
    assert.equal("0", nodes[3]:command "dbsize")
    on_all({ nodes[3] }, "acl", "setuser", "ann", ">hunter2")
    on_all(nodes, "acl", "setuser", "default", "off")
    assert.equal("60", put_and_get(url))
  end)

  it("that never serves a key, or redirects to nonsense, is given up", function()
    local script = 'connection:exchange { { verb = "get", kind = "ac", name = "0" } }'
    for reply, message in pairs {
      ["-TRYAGAIN later"] = "it says TRYAGAIN",
      ["-ASK 1 a b:1"] = "announces no address",
      ["-MOVED 1 127.0.0.1:65536"] = "announces no address",
    } do
      local url = "redis://127.0.0.1:" .. servers.proxy(box, "say", reply .. "\\r\\n").port
      assert.matches(message, start(url, script, { KILN_REMOTE_TIMEOUT = 1 }):output())
    end
  end)

  it("is understood when it names IPv6 nodes, or sends a malformed slot map", function()
    local script = [[
      local seed = require("kiln.remote.redis.nodes").new("seed", 1, {})
      local map = require("kiln.remote.redis.slots").new(seed)
      local node = map:node_in_redirect("MOVED 7 ::1:7000", seed)
      print(node.host, node.port, node == map:node_in_redirect("ASK 7 [::1]:7000", seed))
      map:learn({ { 0, 9, { "::1", 7000 } }, { 10, 19, { false, 2 } }, { 20, 29, { "?", 3 } } }, seed)
      for _, junk in ipairs {
        "x", {}, { "x" }, { { 0, 2 ^ 40, { "a", 1 } } }, { { 0, 9, { "a", 1 } }, { 9, 9, { "a", 1 } } },
      } do map:learn(junk, seed) end
      print(map.owners[9] == node, map.owners[10].host, map.owners[10].port, map.owners[20])]]
    assert.equal("::1\t7000\ttrue\ntrue\tseed\t2\tfalse", box:run(script))
  end)
end)

describe("rediss://", function()
  it("sends a password only to a server whose certificate is trusted, and is its own", function()
    local certificate = servers.trusted_certificate(box, "DNS:localhost")
    local server =
      servers.rediss(box, certificate, "--user", "ann", "on", ">hunter2", "~*", "+@all")
    local url = with_login(server.url, "ann:hunter2")
    local named = url:gsub("127.0.0.1", "localhost")
    assert.matches("%(its certificate is not for 127.0.0.1%)", put_and_get(url))
    for _, authority in ipairs { false, servers.certificate(box, "other").certificate } do
      local refused = put_and_get(named, { KILN_REMOTE_CA = authority })
      assert.matches("%(its certificate is not trusted: .*; see remote_ca%)", refused)
    end
    assert.is_nil(server:command("info", "commandstats"):find "cmdstat_auth")
    assert.equal(COMPILED, build(named))
    local env = { KILN_REMOTE_CA = false, SSL_CERT_FILE = certificate.authority }
    assert.equal(REMOTE, build(named, env))
  end)

  it("tells the server which name it wants", function()
    local certificate = servers.trusted_certificate(box, "DNS:localhost,IP:127.0.0.1")
    local server = servers.proxy(box, "sni", certificate.certificate, certificate.key)
    for _, host in ipairs { "127.0.0.1", "localhost" } do
      put_and_get(("rediss://%s:%d"):format(host, server.port))
    end
    assert.equal("None\nlocalhost\n", server:printed())
  end)

  it("shows a client certificate", function()
    local certificate, authority = servers.trusted_certificate(box)
    local client = servers.certificate(box, "client", authority)
    local both = box:write("both.pem", disk.read(client.certificate) .. disk.read(client.key))
    local server = servers.rediss(box, certificate, "--tls-ca-cert-file", authority.certificate)
    local env = { KILN_REMOTE_CERT = client.certificate, KILN_REMOTE_KEY = client.key }
    on_all({ server }, "config", "set", "tls-auth-clients", "yes")
    for _, protocol in ipairs { "TLSv1.2", "TLSv1.3" } do
      on_all({ server }, "config", "set", "tls-protocols", protocol)
      assert.matches("refuses the TLS handshake.*remote_cert", put_and_get(server.url))
      assert.equal("60", put_and_get(server.url, env))
    end
    assert.equal("60", put_and_get(server.url, { KILN_REMOTE_CERT = both }))

    process.run {
      "openssl",
      "pkey",
      "-in",
      client.key,
      "-aes128",
      "-passout",
      "pass:word",
      "-out",
      "locked",
    }
    for message, mistaken in pairs {
      ["remote_ca names .*/absent, which cannot be read"] = { KILN_REMOTE_CA = "absent" },
      ["client.key has no certificate"] = { KILN_REMOTE_CA = client.key },
      ["remote_key needs remote_cert"] = { KILN_REMOTE_KEY = client.key },
      ["client.pem has no unencrypted key"] = { KILN_REMOTE_CERT = client.certificate },
      ["server.key has no unencrypted key"] = {
        KILN_REMOTE_CERT = both,
        KILN_REMOTE_KEY = certificate.key,
      },
      ["locked has no unencrypted key"] = { KILN_REMOTE_CERT = both, KILN_REMOTE_KEY = "locked" },
    } do
      assert.matches(message, put_and_get(server.url, mistaken))
    end
  end)

  it("says so if the scheme does not suit the port", function()
    local server = servers.rediss(box, (servers.trusted_certificate(box)))
    local env = { KILN_REMOTE_TIMEOUT = 1 }
    assert.matches("write rediss://%)", put_and_get("redis://127.0.0.1:" .. server.port, env))
    for _, port in ipairs {
      server.plain_port,
      servers.proxy(box, "stall").port,
      servers.proxy(box, "close").port,
      servers.proxy(box, "say", "-ERR what\\r\\n").port,
      servers.proxy(box, "drip", "\\x16\\x03\\x03\\x30\\x00").port,
    } do
      assert.matches(
        "TLS handshake.*write redis://%)",
        put_and_get("rediss://127.0.0.1:" .. port, env)
      )
    end
  end)

  it("carries values of many megabytes, and outlives its connection", function()
    local server = servers.rediss(box, (servers.trusted_certificate(box)))
    local script = [[
      local value = ("0123456789\r\n"):rep(2 ^ 21)
      local read = { verb = "get", kind = "cas", name = "0", limit = #value }
      connection:exchange { { verb = "put", kind = "cas", name = "0", value = value } }
      pause()
      connection:exchange { read }
      print(read.answer == value)]]
    local client = start(server.url, script)
    meanwhile(function()
      assert.equal("1", server:command("client", "kill", "type", "normal"))
    end)
    assert.equal("true", client:output())
  end)

  it("reaches a cluster whose certificates have only the URL's name, and no other", function()
    local certificate, authority = servers.trusted_certificate(box, "DNS:localhost")
    local nodes = servers.redis_cluster(box, { tls = certificate })
    local url = nodes[1].url:gsub("127.0.0.1", "localhost")
    assert.equal("60", put_and_get(url))
    local other = servers.certificate(box, "other", authority, "DNS:other.test")
    on_all(
      { nodes[2] },
      "config",
      "set",
      "tls-cert-file",
      other.certificate,
      "tls-key-file",
      other.key
    )
    local message = "at its node 127.0.0.1:%d, its certificate is not for 127.0.0.1 or localhost"
    assert.matches(message:format(nodes[2].port), put_and_get(url))
  end)
end)
