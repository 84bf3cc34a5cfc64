-- Tests that a runner is replaced when it dies, exits when it is idle, and works in any host.
local disk = require "support.disk"
local jobs = require "support.jobs"
local process = require "support.process"

local box = jobs.sandbox(before_each, after_each)

local SELF = [[local unistd = require "posix.unistd" local self = unistd.getpid() ]]

describe("in the middle of a batch", function()
  local function kill_one(victim)
    local host = box:host [[
      for i, artifact in ipairs(kiln.wait(jobs.batch("a", 20, "pass go"))) do
        assert(disk.read(artifact:path()) == "a" .. i)
      end
      print(jobs.fate(jobs.submit "later"))]]
    local pid = victim(host, jobs.await("start", 4))
    process.signal(pid, "KILL")
    jobs.await_death(pid)
    jobs.open "go"
    assert.equal("compiled", host:output())
  end

  it("a dead runner is replaced", function()
    kill_one(function(host)
      return jobs.runner_of(host.pid)
    end)
  end)

  it("a dead job process is replaced, and its peers run on", function()
    kill_one(function(_, step)
      return step.job
    end)
    assert.equal(22, #jobs.log "start")
  end)
end)

describe("retries are bounded for", function()
  it("a job process that always dies", function()
    local host = box:host [[
      print(jobs.fate(jobs.submit("a", "kill -9 $PPID; pass never")), jobs.fate(jobs.submit "b"))]]
    assert.equal("killed\tcompiled", host:output(30))
    assert.equal("a a a b", jobs.started())
  end)

  it("equal requests whose failure leaves no entry", function()
    local host = box:host [[
      local futures = {}
      for i = 1, 10 do futures[i] = jobs.submit("a", "pass go; kill -TERM $$") end
      jobs.submit("b"):wait()
      print "asked"
      for _, future in ipairs(futures) do assert(jobs.fate(future) == "system") end]]
    jobs.await_text(host, "asked")
    jobs.open "go"
    host:output()
    assert.is_true(#jobs.log "start" <= 3)
  end)

  it("a runner that always dies", function()
    local host = box:host [[
      local _, failure = jobs.submit("a", "kill -9 $(cut -d' ' -f4 /proc/$PPID/stat); pass never"):try()
      print(failure.kind, jobs.fate(jobs.submit "b"), failure.message)]]
    assert.matches("^system\tcompiled\t.*keeps dying", host:output(30))
  end)
end)

describe("an idle runner", function()
  before_each(function()
    box:setenv("KILN_IDLE", 0.05)
  end)

  it("goes away, and is reaped and replaced at the next miss", function()
    local host = box:host(SELF .. [[
      jobs.submit("a"):wait()
      local runner = jobs.runner_of(self)
      jobs.await_death(runner)
      print(jobs.fate(jobs.submit "b"), disk.exists("/proc/" .. runner))]])
    assert.equal("compiled\tfalse", host:output())
  end)

  it("leaves replies that are still read", function()
    local host = box:host(
      SELF
        .. [[
      local built, crashed = jobs.submit "a", jobs.submit("b", "kill -TERM $$")
      jobs.await_death(jobs.runner_of(self))
      print(jobs.fate(jobs.submit "c"), jobs.fate(built), jobs.fate(crashed), #jobs.log "start")]]
    )
    assert.equal("compiled\tcompiled\tsystem\t3", host:output())
  end)

  it("is not taken for one that keeps dying", function()
    local host = box:host(SELF .. [[
      for i = 1, 7 do
        local job = jobs.submit("a", "pass never")
        assert(not job:ready())
        job:cancel()
        jobs.await_death(jobs.runner_of(self))
      end
      print(jobs.fate(jobs.submit "b"))]])
    assert.equal("compiled", host:output())
  end)
end)

describe("a host that forks mid-compile", function()
  for title, ending in pairs { closing = "os.exit(0, true)", abrupt = "os.exit(0)" } do
    it("compiles in both, and keeps its runner after the child's " .. title .. " exit", function()
      local host = box:host(SELF .. [[
        local held = jobs.submit("held", "pass go")
        jobs.await "start"
        local runner, child = jobs.runner_of(self), unistd.fork()
        if child == 0 then
          print(jobs.fate(jobs.submit "child"))
          held:cancel() ]] .. ending .. [[
        end
        local own = jobs.fate(jobs.submit "parent")
        require("posix.sys.wait").wait(child)
        print(own, "reaped")
        print(jobs.fate(held), jobs.runner_of(self) == runner, #jobs.log "start")]])
      jobs.await_text(host, "reaped")
      jobs.open "go"
      assert.equal("compiled\ncompiled\treaped\ncompiled\ttrue\t3", host:output())
    end)
  end

  it("can wait in the child for what the parent began and abandoned", function()
    local host = box:host(SELF .. [[
      local held = jobs.submit("held", "pass go")
      jobs.await "start"
      if unistd.fork() ~= 0 then os.exit(0, true) end
      disk.write("./fate", jobs.fate(held))]])
    host:wait()
    jobs.open "go"
    process.eventually(function()
      return disk.read "fate" == "compiled"
    end)
  end)
end)

describe("the runner serves a host that", function()
  local WORK = [[
    local sum = kiln.load("c", { source = "int f(void) { return 42; }", functions = { f = "int (void)" } }).f()
    print "noise" io.stderr:write "noise"
    disk.write("./result", sum .. jobs.fate(jobs.submit("a", "exit 1")) .. #kiln.wait(jobs.batch("b", 5)))]]

  for title, wrapper in pairs {
    ["ignores SIGCHLD"] = { "env", "--ignore-signal=CHLD" },
    ["blocks every signal"] = { "env", "--block-signal" },
    ["has closed its standard descriptors"] = { "sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh" },
  } do
    it(title, function()
      box:host(WORK, { wrapper = wrapper }):output(30)
      assert.equal("42compile5", disk.read "result")
    end)
  end

  it("reaps every child itself", function()
    local host = box:host(SELF .. [[
      kiln.config.idle = 0.05
      jobs.submit("a"):wait()
      require("posix.sys.wait").wait(-1)
      print(jobs.fate(jobs.submit "b"))]])
    assert.equal("compiled", host:output(30))
  end)

  it("has run out of descriptors, once it has some again", function()
    local script = SELF
      .. [[
      jobs.submit("a"):wait()
      kiln.config.idle = 0.05
      jobs.submit("b"):wait()
      jobs.await_death(jobs.runner_of(self))
      local resource = require "posix.sys.resource"
      resource.setrlimit(resource.RLIMIT_NOFILE, { rlim_cur = 4, rlim_max = 64 })
      unistd.close(0) unistd.close(2)
      local starved = jobs.fate(jobs.submit "c")
      resource.setrlimit(resource.RLIMIT_NOFILE, { rlim_cur = 64, rlim_max = 64 })
      print(starved, jobs.fate(jobs.submit "d"))]]
    local host = box:host(script)
    assert.equal("system\tcompiled", host:output(30))
  end)
end)
