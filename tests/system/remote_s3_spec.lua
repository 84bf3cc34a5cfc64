-- Tests s3:// against MinIO, which checks signatures, and against a mock for what only AWS does.
-- Every endpoint is on loopback. AWS's own are only computed, and never contacted.
local cc = require "support.cc"
local disk = require "support.disk"
local fleet = require "support.fleet"
local needing = require("support.toolchains").needing(it, pending)
local process = require "support.process"
local servers = require "support.servers"

local box = require "support.sandbox"(before_each, after_each)
local build = fleet.set_up(box, before_each)

local COMPILED, REMOTE = fleet.COMPILED, fleet.REMOTE
local URL = "s3://bucket/kiln"

before_each(function()
  servers.use_s3(box, "http://127.0.0.1:" .. servers.free_port())
end)

--- Returns what `kiln doctor` would say of a remote, without the cost of compiling.
local function trouble(url, env)
  local node = fleet.start(box, url, 'require("kiln.remote").fetch(("k"):rep(16))', env)
  node:output()
  assert.is_nil(node.stderr:find "hunter2")
  return node.stderr
end

--- Runs `kiln doctor`, and returns its mark and its detail for the bucket.
local function diagnosis(env)
  local argv = { "env", "KILN_REMOTE=" .. URL, disk.kiln, "doctor", "--json", "lua" }
  local printed = box:spawn(argv, { env = env }):wait().stdout
  for _, finding in ipairs(require("kiln").util.json.decode(printed)) do
    if finding.subject == "remote" then return finding.mark .. ": " .. finding.detail end
  end
end

--- Makes a signed request of the test's own.
local function administer(service, url, ...)
  local user = os.getenv "AWS_ACCESS_KEY_ID" .. ":" .. os.getenv "AWS_SECRET_ACCESS_KEY"
  local signing = ("aws:amz:us-east-1:%s"):format(service)
  return process.run { "curl", "-qfsS", "--aws-sigv4", signing, "-u", user, url, ... }
end

local function policy(actions, principal)
  local statement = '{"Effect":"Allow",%s"Action":[%s],"Resource":["arn:aws:s3:::bucket/kiln/*"]}'
  statement = statement:format(principal and '"Principal":{"AWS":["*"]},' or "", actions)
  return ('{"Version":"2012-10-17","Statement":[%s]}'):format(statement)
end

--- Returns the variables of temporary credentials that allow only some actions.
local function session(server, actions)
  local form = "Action=AssumeRole&Version=2011-06-15&Policy="
    .. policy(actions):gsub("%W", function(character)
      return ("%%%02X"):format(character:byte())
    end)
  local reply = administer("sts", server.endpoint .. "/", "-d", form)
  return {
    AWS_ACCESS_KEY_ID = reply:match "<AccessKeyId>(.-)<",
    AWS_SECRET_ACCESS_KEY = reply:match "<SecretAccessKey>(.-)<",
    AWS_SESSION_TOKEN = reply:match "<SessionToken>(.-)<",
  }
end

describe("a bucket", function()
  local it = needing "s3"

  it("is reached by path and by host, with any prefix, and with a profile", function()
    local server = servers.s3(box)
    local url = "s3://bucket/a b+c=d,é(1)~/x%40y/"
    assert.equal(COMPILED, build(url))
    assert.is_true(disk.exists(server.folder .. "/a b+c=d,é(1)~/x@y/cas"))
    local by_host = { AWS_ENDPOINT_URL_S3 = "http://localhost:" .. server.port }
    assert.equal(REMOTE, build(url .. "?addressing_style=virtual", by_host))
    box:write(
      "aws/credentials",
      "[default]\naws_access_key_id = no\naws_secret_access_key = no\n\n[work]\r\n"
        .. ("aws_access_key_id=%s\r\n"):format(os.getenv "AWS_ACCESS_KEY_ID")
        .. ("aws_secret_access_key = %s\r\n"):format(os.getenv "AWS_SECRET_ACCESS_KEY")
    )
    local env = { AWS_PROFILE = "work", AWS_ACCESS_KEY_ID = false, AWS_SECRET_ACCESS_KEY = false }
    assert.equal(REMOTE, build(url, env))

    assert.matches("NoSuchBucket: the bucket does not exist", trouble "s3://other")
    assert.matches("does not know the access key", trouble(URL, { AWS_ACCESS_KEY_ID = "other" }))
    assert.matches("the secret key is wrong", trouble(URL, { AWS_SECRET_ACCESS_KEY = "hunter2" }))
    assert.matches("session token is wrong", trouble(URL, { AWS_SESSION_TOKEN = "hunter2" }))
  end)

  it("needs only GetObject and PutObject, and may be read by anyone if it is public", function()
    local server = servers.s3(box)
    local anonymous = { AWS_ACCESS_KEY_ID = false, AWS_SECRET_ACCESS_KEY = false }
    assert.matches("^1 compiled.*cannot be written.*found no credentials", build(URL, anonymous))
    assert.matches("^warn.*found no credentials", diagnosis(anonymous))
    local writer = session(server, '"s3:GetObject","s3:PutObject"')
    assert.equal(COMPILED, build(URL, writer))
    assert.equal("ok: it answers, and can be written", diagnosis(writer))
    local reader = fleet.start(box, URL, fleet.BATCH, session(server, '"s3:GetObject"'), 2)
    assert.equal("1 compiled, 1 remote, sum 3", reader:output())
    assert.matches("^[^\n]*cannot be written %(it says AccessDenied%)[^\n]*\n$", reader.stderr)
    local hash = "x-amz-content-sha256: UNSIGNED-PAYLOAD"
    local public = policy('"s3:GetObject"', true)
    administer("s3", server.endpoint .. "/bucket?policy=", "-XPUT", "-H", hash, "-d", public)
    anonymous.KILN_REMOTE_READ_ONLY = 1
    assert.equal("ok: it answers", diagnosis(anonymous))
    reader = fleet.start(box, URL, fleet.BATCH, anonymous, 2)
    assert.same({ "1 compiled, 1 remote, sum 3", "" }, { reader:output(), reader.stderr })
  end)

  it("is found in another region, over TLS, and takes megabytes", function()
    local certificate = servers.trusted_certificate(box)
    box:setenv "KILN_REMOTE_CA"
    servers.s3(box, { MINIO_SITE_REGION = "eu-west-3" }, certificate)
    assert.matches("127.0.0.1:%d+: .*certificate", trouble(URL))
    box:setenv("AWS_CA_BUNDLE", certificate.authority)
    local script = [[
      local artifact = kiln.build("command", { outputs = { "noise" },
        steps = { { "head", "-c", "3M", "/dev/urandom", stdout = "noise" } } })
      print(artifact.outcome, artifact.digest)
      require("kiln.remote").fetch(("k"):rep(16))]]
    local digest = fleet.start(box, URL, script):output():match "^compiled\t(.+)"
    assert.equal("remote\t" .. digest, fleet.start(box, URL, script):output())
  end)

  it("loses no variant and no lease when two nodes write at once", function()
    servers.s3(box)
    local script = [[
      local clients, leases = require "kiln.remote.client", require "kiln.remote.leases"
      local function connect()
        return require("kiln.remote.connection").new(require("kiln.remote.settings").current(), print)
      end
      local key, hash = ("k"):rep(16), ("0"):rep(64)
      local client = clients.new(connect())
      local function add(name, gets)
        local variant = { name = name, archive = { path = name .. "/crate", hash = hash, size = 1 }, manifests = {} }
        client:update_indexes({ [key] = { variant } }, gets)
      end
      local function read() return client:read_indexes({ [key] = true }, {}) end
      for _, names in ipairs { { "a", "b" }, { "c", "d" } } do
        local stale = read()
        add(names[1], read())
        add(names[2], stale)
      end
      for _, variant in ipairs(client:variants_in(read()[key].answer)) do io.write(variant.name) end

      local first, second = leases.new(connect()), leases.new(connect())
      for _ = 1, 2 do -- The lease is missing at first, and then released.
        local mine, theirs = { key = key, holders = {} }, { key = key, holders = {} }
        second:refresh { theirs }
        first:acquire { mine }
        second:put_free { theirs }
        first.renewed_at = 0
        first:renew()
        io.write(" ", tostring(mine.has_lease and theirs.holder == first.name))
        first:release { key }
      end]]
    assert.equal("dcba true true", fleet.start(box, URL, script):output())
  end)
end)

describe("S3, as a mock has it,", function()
  local function start(...)
    local server = servers.mock_store(box, "s3", ...)
    servers.use_s3(box, server.url)
    box:setenv("AWS_SESSION_TOKEN", "hunter2token")
    return server
  end

  it("is asked again after SlowDown, a conflict or a hang-up", function()
    start(
      "GET:2:503:SlowDown",
      "GET:1:0:hangup",
      "CONDITIONAL:1:409:ConditionalRequestConflict",
      "PUT:1:400:RequestTimeout",
      "PUT:1:500:InternalError"
    )
    assert.same({ COMPILED, REMOTE }, { build(URL), (build(URL)) })
  end)

  it("may lack conditional writes, or deny access to what is missing", function()
    start("CONDITIONAL:999:501:NotImplemented", "GET:3:403:AccessDenied")
    assert.same({ COMPILED, REMOTE }, { build(URL), (build(URL)) })
  end)

  it("gets its index even if it never meets a condition", function()
    box:run 'kiln.memo("key", function() return 1 end)'
    start "CONDITIONAL:99:412:PreconditionFailed"
    box:setenv("KILN_REMOTE", URL)
    assert.matches("^entries  1 uploaded", box:kiln("cache", "push"):output())
    assert.matches("^entries  0 uploaded, 1 already", box:kiln("cache", "push"):output())
  end)

  it("has its errors explained, and never quoted", function()
    start("GET:1:403:RequestTimeTooSkewed", "GET:1:400:ExpiredToken", "GET:99:503:SlowDown")
    assert.matches("RequestTimeTooSkewed: this machine's clock is wrong", trouble(URL))
    assert.matches("ExpiredToken: the session token has expired", trouble(URL))
    assert.matches("SlowDown: it has too many requests", trouble(URL))
  end)

  it("may name another region, but cannot send kiln to another host", function()
    local other = servers.mock_store(box, "s3")
    local server = start(
      "GET:1:307:TemporaryRedirect:Location=" .. other.url .. "/ac/x",
      "GET:1:301:PermanentRedirect:x-amz-bucket-region=example.com/",
      "GET:1:301:PermanentRedirect:x-amz-bucket-region=eu-north-1"
    )
    assert.matches("it says TemporaryRedirect", trouble(URL))
    assert.matches("the bucket is at another endpoint", trouble(URL))
    assert.equal("", trouble(URL))
    assert.matches(
      "301 [^\n]*/us%-east%-1/s3/[^\n]*\n[^\n]*404 [^\n]*/eu%-north%-1/",
      server:printed()
    )
    assert.equal("", other:printed())
  end)

  it("has credentials that reach no step, no key of kiln-cc and no cache", function()
    local server = start()
    local script = [[
      local artifact = kiln.build("command", { outputs = { "env" }, steps = { { "env", stdout = "env" } } })
      io.write(disk.read(artifact:path()))]]
    assert.is_nil(fleet.start(box, URL, script):output():find "AWS_")
    box:setenv("KILN_REMOTE", URL)
    local function run(machine, command)
      box:setenv("KILN_CACHE_DIR", box:path("nodes/" .. machine))
      box:setenv("AWS_SESSION_TOKEN", "hunter2" .. machine)
      os.remove "out"
      local told = cc.run(box, { "sh", "-c", command }, { env = { KILN_VERBOSE = 1 } }).stderr
      box:kiln("cache", "flush"):output()
      return told
    end
    assert.matches("miss", run("one", "cat value.h >out"))
    assert.matches("remote hit", run("two", "cat value.h >out"))
    assert.matches("wrote a secret", run("two", "env >out"))
    local found =
      'grep -rl hunter2 nodes; for f in "$0"/cas/*; do zstd -dc "$f"; done | grep -a hunter2'
    assert.equal("", box:spawn({ "sh", "-c", found, server.folder }):wait().stdout)
  end)
end)

it("a bucket's URL and settings are worked out as AWS's tools do it", function()
  local script = [[
    local settings = require("kiln.remote.settings").current()
    local address = require("kiln.remote.addresses").parse(settings.remote)
    local ok, store = pcall(require("kiln.remote.stores.s3").open, address, settings) -- It sends nothing.
    print(ok and store.base .. " " .. (store.credentials or { key = "anonymous" }).key or tostring(store))]]
  box:write(
    "aws/config",
    [[
# A comment
[default]
region = eu-west-1
[profile near]
services = mine
s3 =
  addressing_style = virtual
aws_access_key_id = NEAR
aws_secret_access_key = hunter2
[services mine]
sts =
  endpoint_url = http://localhost:1
s3 =
  endpoint_url = http://localhost:2/
[profile role]
role_arn = arn:aws:iam::1:role/r
]]
  )
  box:write("windows", "\239\187\191[default]\r\nendpoint_url = http://localhost:3\r\n")
  box:write("utf-16", "\255\254[\0")
  box:setenv "AWS_ENDPOINT_URL"
  box:setenv "AWS_ACCESS_KEY_ID"
  box:setenv "AWS_SECRET_ACCESS_KEY"
  for _, case in ipairs {
    { "https://b.s3.eu-west-1.amazonaws.com/p/q anonymous", "s3://b/p/q/" },
    { "https://s3.eu-west-1.amazonaws.com/a.b anonymous", "s3://a.b" },
    { "https://s3.eu-west-1.amazonaws.com/b anonymous", "s3://b?addressing_style=path" },
    { "https://b.s3.cn-north-1.amazonaws.com.cn ", AWS_DEFAULT_REGION = "cn-north-1" },
    { "https://b.s3.one.amazonaws.com ", AWS_REGION = "one", AWS_DEFAULT_REGION = "two" },
    { "https://b.s3.us-east-1.amazonaws.com ", AWS_CONFIG_FILE = "none", AWS_REGION = "" },
    { "http://localhost:3/b ", AWS_CONFIG_FILE = "windows" },
    { "utf-16 is UTF-16", AWS_CONFIG_FILE = "utf-16" },
    { "http://b.localhost:2 NEAR", AWS_PROFILE = "near" },
    { " ENV", AWS_PROFILE = "near", AWS_ACCESS_KEY_ID = "ENV\n", AWS_SECRET_ACCESS_KEY = "s" },
    { "does not fetch credentials as role_arn asks", AWS_PROFILE = "role" },
    { "as AWS_WEB_IDENTITY_TOKEN_FILE asks", AWS_WEB_IDENTITY_TOKEN_FILE = "token" },
    { "in neither of AWS's shared files", AWS_PROFILE = "hunter2" },
    { "only one of AWS_ACCESS_KEY_ID and", AWS_SECRET_ACCESS_KEY = "hunter2" },
    { "a line break", AWS_ACCESS_KEY_ID = "a\nb", AWS_SECRET_ACCESS_KEY = "hunter2" },
    { "its endpoint must be a URL", AWS_ENDPOINT_URL = "localhost:1" },
    { "its endpoint must be a URL", AWS_ENDPOINT_URL = "http://a:hunter2@localhost:1" },
    { "its region must be a name", AWS_REGION = "example.com/" },
    { "cannot have credentials", "s3://key:hunter2@b" },
    { "with any server in AWS_ENDPOINT_URL", "s3://localhost:1/b" },
    { "its prefix cannot have", "s3://b/p/../q" },
    { "its only option is addressing_style", "s3://b/p?region=x" },
  } do
    local expected, url = table.remove(case, 1), table.remove(case, 1)
    local printed = fleet.start(box, url or "s3://b", script, case):output()
    assert.matches(expected, printed, 1, true)
    assert.is_nil(printed:find "hunter2")
  end
end)
