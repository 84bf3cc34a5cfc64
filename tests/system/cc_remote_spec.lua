-- Tests kiln-cc with remote caches. A machine is a local cache of its own.
local cc = require "support.cc"
local core = require "kiln.base.core"
local disk = require "support.disk"
local needing = require("support.toolchains").needing(it, pending)
local process = require "support.process"
local servers = require "support.servers"
local store = require "support.store"

local box = require "support.sandbox"(before_each, after_each)

local COMPILE = { "gcc", "-c", "a.c", "-o", "a.o" }

local machines = 0

local function new_machine()
  machines = machines + 1
  box:setenv("KILN_CACHE_DIR", box:path("machines/" .. machines))
end

before_each(function()
  disk.make_folder(box:path "machines")
  box:write("a.h", "#define VALUE 1\n")
  box:write("a.c", '#include "a.h"\nint value = VALUE;\n')
  new_machine()
end)

--- Runs a command, which must succeed and print no complaint, and says how it was counted.
local function run(argv)
  local outcome = cc.outcome(box, function()
    local child = cc.run(box, argv or COMPILE)
    child:output()
    assert.equal("", child.stderr)
  end)
  return cc.stats(box).remote_hits > 0 and "remote " .. outcome or outcome
end

local function flush()
  box:kiln("cache", "flush"):output()
end

--- Runs a command on a new machine, and waits for its upload.
local function run_elsewhere(argv)
  new_machine()
  os.remove "a.o"
  local outcome = run(argv)
  flush()
  return outcome
end

for name, new_url in pairs(servers.URLS) do
  needing(name)("kiln-cc gets through " .. name .. " what another machine built", function()
    box:setenv("KILN_REMOTE", new_url(box))
    assert.equal("miss", run_elsewhere())
    local object = disk.read "a.o"
    assert.equal("remote hit", run_elsewhere())
    assert.equal(object, disk.read "a.o")
    assert.equal("hit", run())
    assert.matches("a.c: gcc %-c a.c %-o a.o %-> a.o\n", box:kiln("cache", "list").stdout)
    assert.same({}, disk.list(os.getenv "KILN_CACHE_DIR" .. "/v1/live"))
    box:write("a.h", "#define VALUE 2\n")
    assert.equal("miss", run_elsewhere())
    assert.are_not.equal(object, disk.read "a.o")
  end)
end

it("kiln-cc shares a cache folder that is on a network", function()
  local env = store.fault(box, "nfs", "/home").env
  env.KILN_CACHE_DIR = disk.make_folder(box:path "home") .. "/cache"
  env.KILN_VERBOSE = "1"
  for i, expected in ipairs { "miss", "remote hit" } do
    os.rename(box:path "tmp", box:path("machines/tmp" .. i)) -- Each machine's disk has this path.
    env.TMPDIR = disk.make_folder(box:path "tmp")
    os.remove "a.o"
    assert.matches("a.c: " .. expected, cc.run(box, COMPILE, { env = env }).stderr)
    os.remove "a.o"
    assert.matches("a.c: hit", cc.run(box, COMPILE, { env = env }).stderr)
    box:spawn({ disk.kiln, "cache", "flush" }, { env = env }):output()
  end
  assert.same({ box:path "home/cache/shared" }, disk.list(box:path "home/cache"))
end)

describe("kiln-cc's remote", function()
  before_each(function()
    box:setenv("KILN_REMOTE", servers.URLS.folder(box))
  end)

  it("serves what printed, and what a script made", function()
    box:write("b.c", "#warning mind\n")
    local warns, script = { "gcc", "-c", "b.c" }, { "sh", "-c", "cat a.h >a.o" }
    local warning = cc.run(box, warns).stderr
    assert.equal("miss", run_elsewhere(script))
    assert.equal("remote hit", run_elsewhere(script))
    assert.equal("#define VALUE 1\n", disk.read "a.o")
    process.eventually(function() -- Nothing has waited for this upload.
      new_machine()
      return cc.run(box, warns, { env = { KILN_COMPILE = "never" } }).stderr == warning
    end, "the upload")
  end)

  it("is only read when read-only", function()
    run_elsewhere()
    box:setenv("KILN_REMOTE_READ_ONLY", "1")
    assert.equal("remote hit", run_elsewhere())
    box:write("a.h", "#define VALUE 2\n")
    assert.same({ "miss", "miss" }, { run_elsewhere(), run_elsewhere() })
  end)

  it("serves only what is signed with the same secret", function()
    run_elsewhere()
    box:setenv("KILN_REMOTE_SECRET", "sesame")
    assert.equal("miss", run_elsewhere())
    assert.matches("not signed with remote_secret", cc.stats(box).remote_error)
    assert.equal("remote hit", run_elsewhere())
  end)

  it("writes outside the command's folder only what an argument names", function()
    disk.make_folder(box:path "out")
    local named = { "gcc", "-MD", "-c", "../a.c", "-o../out/a.o" }
    local script = { "sh", "-c", "cd ..; cd out; : >stray" }
    disk.make_folder(box:path "work")
    require("support.posix").unistd.chdir(box:path "work")
    for _, expected in ipairs { "miss", "remote hit" } do
      assert.equal(expected, run_elsewhere(named))
      assert.equal("miss", run_elsewhere(script))
      for _, name in ipairs { "a.o", "a.d", "stray" } do
        assert(os.remove("../out/" .. name))
      end
    end
    assert.matches("changes /.*/out/stray, which the command", cc.stats(box).remote_error)
  end)

  it("judges each path of a result by the command", function()
    local work = disk.make_folder(box:path "work")
    process.run { "ln", "-s", box.folder, work .. "/up" }
    disk.make_folder(work .. "/.git")
    local invocation = { folder = work, argv = { "cc", "-Wl,-Map,../m.map", "-o", ".git/a.o" } }
    local function is_taken(...)
      local archive = core.encode { "", { "effects", "f", core.encode { 0, {}, { ... } } } }
      return not require("kiln.front.cc.effects").reject_reason(invocation, archive)
    end
    for _, path in ipairs { "a.out", work .. "/b", "../m.map", ".git/a.dwo" } do
      assert.is_true(is_taken { path, "f", 0, "" }, path)
    end
    for _, path in ipairs { "../x", "up/x", box:path "work2", ".git/config", ".profile", "no/x" } do
      assert.is_false(is_taken { path, "a", 0, "" }, path)
    end
    assert.is_true(is_taken({ "new", "d", 0, "" }, { "new/x", "f", 0, "" }, { "l", "l", 0, "x" }))
    assert.is_false(is_taken({ "new", "d", 0, "" }, { "new/../../x", "f", 0, "" }))
    assert.is_false(is_taken { "l", "l", 0, "../x" })
    assert.is_false(is_taken { "up", "l", 0, "x" })
    assert.is_false(is_taken { "l", "link", 0, "../x" })
    assert.is_false(is_taken "junk")
  end)

  it("that cannot be named breaks nothing", function()
    box:setenv("KILN_REMOTE", "nonsense")
    assert.equal("miss", run())
    assert.matches("\nerrors   1: the setting remote must be", box:kiln("cache", "stats").stdout)
  end)

  it("that is dead is waited for by only one command", function()
    local server = servers.proxy(box, "stall")
    box:setenv("KILN_REMOTE", "redis://127.0.0.1:" .. server.port)
    box:setenv("KILN_REMOTE_TIMEOUT", 0.2)
    assert.equal("miss", run())
    assert.matches("does not answer%)$", cc.stats(box).remote_error)
    assert.equal("miss", run { "gcc", "-S", "a.c" })
    assert.equal(0, cc.stats(box).remote_errors)
    assert.matches("%d results could not be uploaded", box:kiln("cache", "flush").stderr)
  end)

  it("that is slow is left alone", function()
    local server = servers.proxy(box, "lag", 1100, ("$-1\r\n"):rep(3))
    box:setenv("KILN_REMOTE", "redis://127.0.0.1:" .. server.port)
    box:setenv("KILN_REMOTE_TIMEOUT", 2)
    assert.equal("miss", run())
    assert.is_true(cc.stats(box).remote_errors > 0)
    assert.equal("miss", run { "gcc", "-S", "a.c" })
    assert.equal(0, cc.stats(box).remote_errors)
  end)

  needing "redis"("gets what was built during an outage", function()
    local server = servers.redis(box)
    box:setenv("KILN_REMOTE", server.url)
    box:setenv("KILN_REMOTE_TIMEOUT", 0.2)
    server:signal "STOP"
    assert.equal("miss", run())
    server:signal "CONT"
    box:setenv "KILN_REMOTE_TIMEOUT"
    flush()
    assert.equal("remote hit", run_elsewhere())
  end)

  needing "redis"("takes an upload after kiln-cc and its pipes have gone", function()
    local server = servers.redis(box)
    local function tell(...)
      process.run { "redis-cli", "-h", "127.0.0.1", "-p", server.port, "client", ... }
    end
    box:setenv("KILN_REMOTE", server.url)
    box:setenv("KILN_REMOTE_TIMEOUT", 600)
    box:setenv("PWD", box.folder) -- The shell would set it, and compilers read it.
    tell("pause", 600000, "write")
    box:spawn({ "sh", "-c", '"$0" "$@" 3>&1 | cat', cc.program, unpack(COMPILE) }):output()
    tell "unpause"
    process.eventually(function()
      new_machine()
      os.remove "a.o"
      return cc.run(box, COMPILE, { env = { KILN_COMPILE = "never" } }).stderr == ""
    end, "the upload")
  end)
end)
