-- Tests that no process, file or descriptor is left behind, however a job or its host ends.
local disk = require "support.disk"
local jobs = require "support.jobs"
local process = require "support.process"

local box = jobs.sandbox(before_each, after_each)

local function scratch_folders()
  return process.run { "find", box.cache .. "/v1/live", "-mindepth", 1, "-type", "d" }
end

local function assert_nothing_left()
  assert.same({}, jobs.survivors())
  assert.equal("", scratch_folders())
end

for watch = 0, 1 do
  describe(("a process tree (watch=%d)"):format(watch), function()
    before_each(function()
      box:setenv("KILN_WATCH", watch)
      box:setenv("KILN_JOBS", 1)
    end)

    it("ends at its timeout, and the slot is used again", function()
      local host = box:host [[
        local _, failure = jobs.submit("a", jobs.TREE, { timeout = 2 }):try()
        print(failure.kind, #jobs.survivors(), jobs.fate(jobs.submit "b"), failure.message)]]
      assert.matches("^timeout\t0\tcompiled\t.*within 2 s", host:output(30))
      assert_nothing_left()
    end)

    it("ends when it is cancelled", function()
      local host = box:host [[
        local job = jobs.submit("a", jobs.TREE)
        jobs.await "grown"
        job:cancel()
        print(jobs.fate(job), jobs.fate(jobs.submit "b"), #jobs.survivors())]]
      assert.equal("cancelled\tcompiled\t0", host:output(30))
      assert_nothing_left()
    end)

    it("ends with its step", function()
      local host =
        box:host [[print(jobs.fate(jobs.submit("a", (jobs.TREE:gsub("pass never", "")))))]]
      assert.equal("compiled", host:output(30))
      assert_nothing_left()
    end)

    it("ends when its job process is killed", function()
      local host = box:host [[
        local job = jobs.submit("a", 'if mkdir "$0/once"; then ' .. jobs.TREE .. "; fi")
        process.signal(jobs.await("grown").job, "KILL")
        print(jobs.fate(job), #jobs.survivors())]]
      assert.equal("compiled\t0", host:output(30))
      assert_nothing_left()
    end)

    it("ends when its runner is killed", function()
      local host = box:host [[jobs.submit("a", jobs.TREE) jobs.pass "go"]]
      local job = jobs.await("grown").job
      process.signal(jobs.runner_of(host.pid), "KILL")
      jobs.await_death(job)
      assert_nothing_left()
    end)
  end)
end

describe("a stopped job process", function()
  it("still times out", function()
    local host = box:host [[print(jobs.fate(jobs.submit("a", jobs.TREE, { timeout = 2 })))]]
    jobs.stop(jobs.await("start").job)
    assert.equal("timeout", host:output(30))
    assert_nothing_left()
  end)

  it("can be cancelled", function()
    local host = box:host [[jobs.submit("a", jobs.TREE) jobs.pass "go"]]
    jobs.stop(jobs.await("grown").job)
    jobs.open "go"
    host:output(30)
    assert_nothing_left()
  end)
end)

describe("a host leaves nothing behind", function()
  local BUSY = [[local batch = jobs.batch("a", 6, jobs.TREE) jobs.await("grown", 4) ]]

  local function check(host, finish)
    jobs.await("grown", 4)
    local runner = jobs.runner_of(host.pid)
    finish()
    assert.is_number(host:wait(30).status)
    jobs.await_death(runner)
    assert_nothing_left()
    assert.equal(4, #jobs.log "start")
    return runner
  end

  for title, ending in pairs { ["its end"] = "", ["an error"] = "error()", exit = "os.exit(0)" } do
    it("at " .. title, function()
      local runner = check(box:host(BUSY .. 'jobs.pass "go" ' .. ending), function()
        jobs.open "go"
      end)
      if title ~= "exit" then assert.is_false(disk.exists("/proc/" .. runner)) end
    end)
  end

  for _, signal in ipairs { "INT", "TERM", "KILL" } do
    it("at SIG" .. signal, function()
      local host = box:host(BUSY .. "kiln.wait(batch)", { wrapper = { "env", "--default-signal" } })
      check(host, function()
        host:signal(signal)
      end)
      assert.is_true(host.status > 128)
    end)
  end

  it("at Ctrl-C in stock luajit", function()
    local script = 'kiln = require "kiln" ' .. jobs.PRELUDE .. BUSY .. 'print "in" kiln.wait(batch)'
    local env = { LUA_PATH = disk.tree .. "/share/lua/5.1/?.lua;" .. package.path }
    local host = box:spawn({ "luajit", box:write("s.lua", script) }, { env = env })
    jobs.await_text(host, "in")
    check(host, function()
      host:signal "INT"
    end)
    assert.matches("interrupted", host.stderr)
  end)

  it("at Ctrl-C in stock luajit, while a backend is planning", function()
    local script = [[
      local kiln = require "kiln"
      kiln.backend { name = "slow", plan = function()
        print "in" io.stdout:flush()
        while true do os.getenv "HOME" end
      end }
      jit.off()
      kiln.submit("slow", {})
      print "went on"]]
    local env = { LUA_PATH = disk.tree .. "/share/lua/5.1/?.lua" }
    local host = box:spawn({ "luajit", box:write("s.lua", script) }, { env = env })
    jobs.await_text(host, "in")
    host:signal "INT"
    assert.same({ 1, "in\n" }, { host:wait().status, host.stdout })
  end)

  it("when it is killed, though a fork of it holds the socket", function()
    local host = box:host(BUSY .. [[
      if require("posix.unistd").fork() == 0 then jobs.pass "go" os.exit(0) end
      print "forked" kiln.wait(batch)]])
    jobs.await_text(host, "forked")
    check(host, function()
      host:signal "KILL"
    end)
  end)
end)

describe("descriptors", function()
  it("do not pile up in the host or the runner", function()
    local host = box:host [[
      local self = require("posix.unistd").getpid()
      local function round(name)
        local cancelled = jobs.submit(name .. "c", "pass never")
        jobs.fate(jobs.submit(name .. "f", "exit 1"))
        jobs.fate(jobs.submit(name .. "t", "pass never", { timeout = 0.01 }))
        cancelled:cancel()
        kiln.wait(jobs.batch(name, 10))
        local runner = jobs.runner_of(self)
        process.eventually(function() return #process.children(runner) == 0 end)
        jobs.submit(name .. "last"):wait()
        print(#disk.list "/proc/self/fd", #disk.list("/proc/" .. runner .. "/fd"))
        return runner
      end
      kiln.config.idle = 600
      round "a"
      process.signal(round "b", "KILL")
      round "c"]]
    assert.matches("^(%d+\t%d+)\n%1\n%1$", host:output())
  end)

  it("of the host and of kiln do not reach a step", function()
    local host = box:host [[
      local file = io.open("/dev/null")
      io.write(disk.read(jobs.submit("a", "ls /proc/self/fd"):wait():path()))]]
    assert.equal("0\n1\n2\n3\na", host:output()) -- The fourth is the listing's own.
  end)
end)
