-- Tests remote caches against real Redis and nginx servers, and against a shared folder.
local disk = require "support.disk"
local fleet = require "support.fleet"
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)
local probe = require "support.probe"
local process = require "support.process"
local seeds = require "support.seeds"
local servers = require "support.servers"
local store = require "support.store"

local box = require "support.sandbox"(before_each, after_each)
local build = fleet.set_up(box, before_each)

local COMPILED, REMOTE = fleet.COMPILED, fleet.REMOTE

local function run(...)
  return fleet.start(box, ...):output()
end

local function files_in(folder)
  local list = {}
  for path in process.run({ "find", folder, "-type", "f", "-size", "+0" }):gmatch "[^\n]+" do
    list[#list + 1] = path
  end
  return list
end

for name, new_url in pairs(servers.URLS) do
  describe("through " .. name, function()
    local it = needing(name)

    it("a node gets what another built, if its inputs are the same", function()
      local url, env = new_url(box), { KILN_CACHE_DIR = box:path "nodes/one" }
      assert.equal(COMPILED, build(url))
      assert.equal(REMOTE, build(url, env))
      assert.equal("1 cached, sum 1", build(url, env))
      probe.define(box:path "value.h", 2)
      assert.equal("1 compiled, sum 2", build(url))
      assert.equal("1 remote, sum 2", build(url, env))
      probe.define(box:path "value.h", 1)
      assert.equal(REMOTE, build(url, { KILN_COMPILE = "never" }))
    end)

    it("nodes that start cold together build each kernel about once", function()
      local url, nodes, compiled = new_url(box), {}, 0
      for i = 1, 4 do
        nodes[i] = fleet.start(box, url, fleet.BATCH, { KILN_JOBS = 1 }, 20)
      end
      for _, node in ipairs(nodes) do
        assert.matches("sum 210$", node:output())
        compiled = compiled + tonumber(node.stdout:match "(%d+) compiled" or 0)
      end
      assert.near(20, compiled, name == "nginx" and 10 or 0)
    end)

    it("a node waits for a lease's live holder, and not for a dead one", function()
      local url, env = new_url(box), { KILN_REMOTE_LEASE = 1 }
      local script = [[
        local jobs = require "support.jobs"
        local future = jobs.submit("slow", "pass go")
        print "asked" io.stdout:flush() print(jobs.fate(future))]]
      local jobs = require "support.jobs"
      jobs.close "go"
      local holder = fleet.start(box, url, script, env)
      jobs.await "start"
      local waiter = fleet.start(box, url, script, env)
      jobs.await_text(waiter, "asked")
      process.sleep(2)
      assert.equal(1, #jobs.log "start")
      process.signal(process.children(holder.pid)[1], "KILL")
      holder:signal "KILL"
      jobs.await("start", 2)
      jobs.open "go"
      assert.equal("asked\ncompiled", waiter:output())
    end)
  end)
end

describe("a remote", function()
  local url
  before_each(function()
    url = "file://" .. box:path "share"
  end)

  it("carries folders and programs", function()
    local script = [[
      local make = "mkdir -p out/a/b && echo 'echo hi' > out/a/b/x && chmod +x out/a/b/x && ln -s a/b/x out/l"
      local artifact = kiln.build("command", { steps = { { "sh", "-c", make } }, outputs = { "out" } })
      print(artifact.outcome, kiln.run { "sh", "-c", artifact:path() .. "/l" }.stdout)]]
    assert.equal("compiled\thi\n", run(url, script))
    assert.equal("remote\thi\n", run(url, script))
  end)

  it("carries no failure, and leaves no lease on one", function()
    local script = 'print(select(2, kiln.submit("c", { source = "oops" }):try()).kind)'
    assert.equal("compile", run(url, script))
    assert.same({}, files_in(box:path "share"))
  end)

  it("carries memos with their artifacts, but none that holds a variable's value", function()
    local script = [[
      local artifact, report = kiln.memo("key" .. arg[1], { n = tonumber(arg[2]) }, function()
        local env = { TOKEN = arg[1] ~= "" and arg[1] or nil }
        return kiln.build("c", { source = "int n;", env = env }), { n = { max = 8 } }
      end)
      print(report.outcome, artifact.outcome)]]
    assert.equal("miss\tcompiled", run(url, script, {}, "", 4))
    assert.equal("hit\tremote", run(url, script, {}, "", 8))
    assert.equal("miss\tcompiled", run(url, script, {}, "hunter2", 4))
    assert.equal("miss\tremote", run(url, script, {}, "hunter2", 4))
  end)

  it("carries winners and timings", function()
    local script = [[
      local result = require("support.tuning").run { NAP = { 20, 0, tonumber(arg[1]) } }
      print(result.outcome, result.winner.name, result.trials, #result.rows, kiln.stats().compiles)]]
    assert.equal("tuned\tdouble NAP=0\t2\t2\t2", run(url, script))
    assert.equal("recalled\tdouble NAP=0\t0\t2\t0", run(url, script))
    assert.equal("tuned\tdouble NAP=0\t1\t3\t1", run(url, script, {}, 30))
  end)

  it("gets what a host leaves behind, whether it is busy or gone", function()
    local script =
      [[kiln.submit("c", { source = "int n;" }) process.eventually(function() return disk.exists "go" end)]]
    local busy = fleet.start(box, url, script)
    assert.equal(
      "remote",
      process.eventually(function()
        local node = fleet.start(
          box,
          url,
          'print(kiln.build("c", { source = "int n;" }).outcome)',
          { KILN_COMPILE = "never" }
        )
        return node:wait().stdout:match "remote"
      end)
    )
    box:write("go", "")
    busy:output()
    run(url, fleet.BATCH .. " os.exit(0)", {}, 1)
    assert.equal(REMOTE, build(url))
  end)

  it("that is read-only is not written to", function()
    assert.equal(COMPILED, build(url))
    local before = files_in(box:path "share")
    assert.equal(
      "1 compiled, 1 remote, sum 3",
      run(url, fleet.BATCH, { KILN_REMOTE_READ_ONLY = 1 }, 2)
    )
    assert.same(before, files_in(box:path "share"))
  end)

  it("with a secret serves only what is signed with it", function()
    assert.equal(COMPILED, build(url))
    for _, secret in ipairs { "one", "two" } do
      assert.matches("^1 compiled.*not signed", build(url, { KILN_REMOTE_SECRET = secret }))
      assert.equal(REMOTE, build(url, { KILN_REMOTE_SECRET = secret }))
    end
  end)

  it("whose every file is damaged in turn costs one warning, and is repaired", function()
    assert.equal(COMPILED, build(url))
    local sound = {}
    for _, path in ipairs(files_in(box:path "share")) do
      sound[path] = disk.read(path)
    end
    local needed = 0
    for path, text in pairs(sound) do
      for other, its_text in pairs(sound) do -- A repair leaves an index that names another archive.
        disk.write(other, its_text)
      end
      disk.write(path, text .. "\255")
      local result = build(url)
      if result ~= REMOTE then -- The other files are for other checkouts.
        assert.matches(
          "^1 compiled, sum 1; kiln: the remote cache [^\n]* holds junk[^\n]*\n$",
          result
        )
        assert.equal(REMOTE, build(url))
        needed = needed + 1
      end
    end
    assert.equal(3, needed)
  end)

  it("that strangers can write to is not used, unless entries are signed", function()
    process.run { "chmod", "777", disk.make_folder(box:path "share") }
    assert.matches("^1 compiled.*strangers can write", build(url))
    assert.equal(COMPILED, build(url, { KILN_REMOTE_SECRET = "s" }))
  end)

  it("that is a folder keeps within max_size", function()
    run(url, fleet.BATCH, { KILN_MAX_SIZE = "100K" }, 40)
    local kilobytes =
      process.run { "du", "-k", "--apparent-size", "-c", unpack(files_in(box:path "share")) }
    assert.is_true(tonumber(kilobytes:match "(%d+)%s+total") <= 100)
  end)

  it("is not asked about a cache hit, and loads no library into the host", function()
    local env = { KILN_CACHE_DIR = box:path "nodes/one" }
    local script = fleet.BATCH
      .. [[ print(#process.children(require("kiln.base.core").pid()),
      disk.read("/proc/self/maps"):find "libcrypto" or disk.read("/proc/self/maps"):find "libzstd")]]
    assert.equal(COMPILED .. "\n1\tnil", run(url, script, env, 1))
    assert.equal("1 cached, sum 1\n0\tnil", run(url, script, env, 1))
  end)

  it("with a mistaken URL is an error that does not quote it", function()
    for given, message in pairs {
      ["redsi://:hunter2@host"] = "did you mean 'redis'",
      hunter2 = "must be a URL",
      ['"redis://:hunter2@host"'] = "has quotes in its value",
    } do
      local ended = fleet.start(box, given, fleet.BATCH, {}, 1):wait()
      assert.matches(message, ended.stderr)
      assert.is_nil(ended.stderr:find "hunter2")
    end
  end)
end)

describe("credentials", function()
  needing "redis"("open a Redis database, and are never shown or stored", function()
    local server = servers.redis(
      box,
      "--requirepass",
      "p@ss/word",
      "--user",
      "ann",
      "on",
      ">hers",
      "~*",
      "+@all"
    )
    local url, env =
      server.url:gsub("//", "//%%s@") .. "/3",
      { CPATH = "/no/hunter2", KILN_PASS_ENV = "PRIVATE", PRIVATE = "p@ss" }
    assert.equal(COMPILED, build(url:format ":p%40ss/word", env))
    assert.equal(REMOTE, build(url:format "ann:hers", env))
    env.KILN_REMOTE_TOKEN = "p@ss/word"
    assert.equal(REMOTE, build(server.url .. "/3", env))
    assert.equal(COMPILED, build(server.url, env))
    local refused = build(url:format "ann:hunter2")
    assert.matches(
      "^1 compiled.*redis://127.0.0.1:%d+/3 cannot be used %(it says WRONGPASS to AUTH%)",
      refused
    )
    box:setenv("KILN_REMOTE", url:format "ann:hunter2")
    box:setenv("KILN_REMOTE_SECRET", "hunter2")
    assert.is_nil(
      (refused .. box:kiln("config"):output() .. box:kiln("config", "--json"):output()):find "hunter2"
    )
    assert.equal(COMPILED, build("file://" .. box:path "share", env))
    for _, path in ipairs(files_in(box:path "share/shared/cas")) do
      local content = kiln.run({ "zstd", "-dc", path }).stdout
      assert.is_true(#content > 0 and not content:find "hunter2" and not content:find "p@ss")
    end
  end)

  it("need not allow SELECT for Redis's first database", function()
    local server = servers.redis(box, "--user", "ann", "on", ">hers", "~*", "+get", "+set", "+del")
    local url = server.url:gsub("//", "//ann:hers@") .. "/0"
    assert.same({ COMPILED, REMOTE }, { build(url), build(url) })
  end)

  needing "redis"("that are missing, misplaced or end in a line break are explained", function()
    local url = servers.redis(box, "--requirepass", "hunter2").url
    assert.matches("NOAUTH; put a password in the URL", build(url))
    assert.matches("ends with a line break", build(url, { KILN_REMOTE_TOKEN = "hunter2\n" }))
    for _, scheme in ipairs { "redis", "http" } do
      local refused = build(url:gsub("^redis", scheme) .. "?password=hunter2")
      assert.matches("cannot have a query", refused)
      assert.is_nil(refused:find "hunter2")
    end
  end)

  needing "nginx"("are sent as a bearer token without the line break of their file", function()
    local url = servers.http(box, 'if ($http_authorization != "Bearer mine") { return 401; }').url
    assert.equal(COMPILED, build(url, { KILN_REMOTE_TOKEN = "mine\r\n" }))
    assert.equal(REMOTE, build(url, { KILN_REMOTE_TOKEN = "mine" }))
    assert.matches("has a line break", build(url, { KILN_REMOTE_TOKEN = "mi\nne" }))
  end)

  needing "nginx"("open an HTTP server, and a node that may only read goes on reading", function()
    box:write("users", "ann:{PLAIN}hers\n")
    local url = servers.http(
      box,
      ([[
      set $who $http_authorization$request_method;
      if ($who = "Bearer readerPUT") { return 403; }
      set $realm kiln; if ($who ~ "^Bearer reader") { set $realm off; }
      auth_basic $realm; auth_basic_user_file %s;]]):format(box:path "users")
    ).url
    assert.matches("^1 compiled.*cannot be used %(it says 401%)", build(url))
    assert.equal(COMPILED, build((url:gsub("//", "//ann:hers@"))))
    local reader = fleet.start(box, url, fleet.BATCH, { KILN_REMOTE_TOKEN = "reader" }, 2)
    assert.equal("1 compiled, 1 remote, sum 3", reader:output())
    assert.matches("^[^\n]*cannot be written %(it says 403%)[^\n]*\n$", reader.stderr)
  end)

  needing "nginx"("go only to a server whose certificate is trusted, and is its own", function()
    local files, authority = servers.trusted_certificate(box)
    local client = servers.certificate(box, "client", authority)
    local directives = [[ssl_certificate %s; ssl_certificate_key %s;
      ssl_client_certificate %s; ssl_verify_client on;]]
    local url =
      servers.http(box, directives:format(files.certificate, files.key, files.authority)).url
    assert.matches("^1 compiled.*it says 400", build(url))
    box:setenv("KILN_REMOTE_CERT", client.certificate)
    box:setenv("KILN_REMOTE_KEY", client.key)
    assert.matches("^1 compiled.*certificate", build(url, { KILN_REMOTE_CA = false }))
    assert.matches("^1 compiled.*certificate", build((url:gsub("127.0.0.1", "localhost"))))
    assert.equal(COMPILED, build(url))
    assert.equal(REMOTE, build(url, { KILN_REMOTE_CA = false, SSL_CERT_FILE = files.authority }))
  end)
end)

needing "nginx"("an HTTP cache may report a miss as 204 No Content, as Bazel allows", function()
  local url = servers.http(box, "location ~ /cas/ { return 204; }").url
  assert.same({ COMPILED, COMPILED }, { build(url), (build(url)) })
end)

needing "nginx"("an HTTP cache holds valid Bazel messages, according to protoc", function()
  local server = servers.http(box)
  build(server.url)
  box:write(
    "bazel.proto",
    [[syntax = "proto3";
    message Digest { string hash = 1; int64 size_bytes = 2; }
    message OutputFile { string path = 1; Digest digest = 2; }
    message ActionResult { repeated OutputFile output_files = 2; }]]
  )
  local blobs, root = 0, server.folder .. "/files/cache/"
  for _, path in ipairs(disk.list(root .. "ac")) do
    assert.matches("/" .. ("%x"):rep(64) .. "$", path)
    local decoded =
      kiln.run { "protoc", "--decode=ActionResult", "bazel.proto", stdin = disk.read(path) }.stdout
    local rest = decoded:gsub(
      'output_files {%s*path: "%w[^"]*"%s*digest {%s*hash: "(%x+)"%D*(%d*)%s*}%s*}\n',
      function(hash, size)
        local blob = size == "" and "/dev/null" or root .. "cas/" .. hash
        assert.same(
          { hash, tonumber(size) or 0 },
          { process.run({ "sha256sum", blob }):sub(1, 64), #disk.read(blob) }
        )
        blobs = blobs + 1
        return ""
      end
    )
    assert.equal("", rest)
  end
  assert.equal(4, blobs)
  assert.is_nil(disk.read(server.folder .. "/access.log"):find '"DELETE')
end)

needing "redis"(
  "a batch is looked up in a few round trips, and an idle connection may be closed",
  function()
    local server = servers.redis(box, "--timeout", 1)
    run(server.url, fleet.BATCH, {}, 40)
    local proxy = servers.proxy(box, "delay", server.port, 20)
    assert.equal("40 remote, sum 820", run("redis://127.0.0.1:" .. proxy.port, fleet.BATCH, {}, 40))
    assert.is_true(select(2, proxy:printed():gsub("\n", "")) < 20)
    local node = fleet.start(
      box,
      server.url,
      fleet.BATCH .. " arg[1] = 2 process.sleep(2.5) " .. fleet.BATCH,
      { KILN_IDLE = 30 },
      1
    )
    assert.same({ REMOTE .. "\n1 remote, 1 cached, sum 3", "" }, { node:output(), node.stderr })
  end
)

describe("a remote that", function()
  for _, case in ipairs {
    { "refuses", "redis" },
    { "refuses", "http" },
    { "stalls", "redis", "stall" },
    { "stalls", "http", "stall" },
    { "hangs up", "redis", "close" },
    { "hangs up", "http", "close" },
    { "talks nonsense", "redis", "say", "\\xff\\x00junk\\r\\n" },
    { "talks nonsense", "http", "say", "\\xff\\x00junk\\r\\n" },
    { "claims a vast array", "redis", "say", "*2000000000\\r\\n" },
    { "says yes to all", "http", "say", "HTTP/1.1 200 OK\\r\\nContent-Length: 3\\r\\n\\r\\nyes" },
    {
      "redirects",
      "http",
      "say",
      "HTTP/1.1 302 Found\\r\\nLocation: /x\\r\\nContent-Length: 0\\r\\n\\r\\n",
    },
    { "floods", "redis", "flood", "$2000000000\\r\\n" },
    { "floods", "http", "flood", "HTTP/1.1 200 OK\\r\\n\\r\\n" },
    { "drips", "redis", "drip", "$60000\\r\\n" },
    { "drips", "http", "drip", "HTTP/1.1 200 OK\\r\\n\\r\\n" },
  } do
    it(("%s, over %s, costs one warning"):format(case[1], case[2]), function()
      local port = case[3] and servers.proxy(box, unpack(case, 3)).port or servers.free_port()
      local script = fleet.BATCH .. " arg[1] = 3 " .. fleet.BATCH
      local node = fleet.start(
        box,
        ("%s://127.0.0.1:%d"):format(case[2], port),
        script,
        { KILN_REMOTE_TIMEOUT = 0.3 },
        2
      )
      assert.equal("2 compiled, sum 3\n1 compiled, 2 cached, sum 6", node:output())
      assert.matches("^kiln: the remote cache [^\n]*\n$", node.stderr)
    end)
  end
end)

it("a folder whose mount hangs costs one warning", function()
  local env = store.fault(box, "hang", "/share/shared/").env
  env.KILN_REMOTE_TIMEOUT = 0.5
  assert.matches(
    "^1 compiled, sum 1; kiln: the remote cache [^\n]*%(it does not answer%)[^\n]*\n$",
    build("file://" .. box:path "share", env)
  )
end)

it("a cache folder on NFS is shared, with each node's index on its own disk", function()
  disk.make_folder(box:path "home")
  for i, expected in ipairs { COMPILED, REMOTE } do
    local env = store.fault(box, "nfs", "/home").env
    env.KILN_CACHE_DIR, env.TMPDIR =
      box:path "home/.cache/100%", disk.make_folder(box:path("nodes/tmp" .. i))
    assert.equal(expected, build(false, env))
  end
  assert.same({ box:path "home/.cache/100%/shared" }, disk.list(box:path "home/.cache/100%"))
end)

it("an index's parser takes any input, and a server's own fields", function()
  local indexes = require "kiln.remote.indexes"
  local blobs = {
    { path = "a/crate", hash = ("0f"):rep(32), size = 300000 },
    { path = "b", hash = ("a1"):rep(32), size = 0 },
  }
  local sound, survivors = indexes.encode(blobs), 0
  assert.same(blobs, indexes.decode("\32\0" .. sound .. "\74\8\10\6worker"))
  seeds.start(1)
  for _ = 1, 30000 do
    local at = math.random(#sound)
    local text = sound:sub(1, at - 1)
      .. string.char(math.random(0, 255)):rep(math.random(0, 12))
      .. sound:sub(at + math.random(0, 3))
    for _, blob in ipairs(indexes.decode(text) or {}) do
      survivors = survivors + 1
      assert(
        type(blob.path) == "string"
          and blob.size >= 0
          and blob.hash:find("^" .. ("[0-9a-f]"):rep(64) .. "$")
      )
    end
  end
  assert.is_true(survivors > 100)
end)
