-- Tests how many jobs run at once, and which go first. That depends on cores, memory, priorities
-- and make's jobserver.
local disk = require "support.disk"
local jobs = require "support.jobs"
local machine = require "kiln.base.machine"
local posix = require "support.posix"
local process = require "support.process"

local box = jobs.sandbox(before_each, after_each)

describe("the default limit on jobs and memory", function()
  it("follows CPU affinity", function()
    local cpu = disk.read("/proc/self/status"):match "Cpus_allowed_list:%s*(%d+)"
    local options = { wrapper = { "taskset", "-c", cpu }, env = { KILN_JOBS = false } }
    local script = [[kiln.wait(jobs.batch("a", 4, "sleep 0.02")) print(kiln.config.jobs)]]
    assert.equal("1", box:host(script, options):output())
    assert.equal(1, jobs.peak())
  end)

  local function limits(memberships, files)
    box:write("proc/self/cgroup", memberships)
    box:write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n")
    for name, text in pairs(files) do
      box:write("sys/fs/cgroup/" .. name, text .. "\n")
    end
    return { machine.cores(box.folder), machine.memory(box.folder) }
  end

  it("follows the tightest cgroup above it (v2)", function()
    local found = limits("0::/a/b\n", {
      ["a/cpu.max"] = "50000 100000",
      ["a/b/cpu.max"] = "max 100000",
      ["a/memory.max"] = "5000",
      ["a/b/memory.max"] = "7000",
    })
    assert.same({ 1, 5000 }, found)
  end)

  it("stays under the memory at which its cgroup is throttled", function()
    assert.equal(3000, limits("0::/\n", { ["memory.max"] = "max", ["memory.high"] = "3000" })[2])
  end)

  for _, mount in ipairs { "cpuacct,cpu", "cpu" } do
    it("follows a container's cgroup (v1, at " .. mount .. ")", function()
      local found = limits("5:cpuset:/\n4:cpuacct,cpu:/docker/1\n3:memory:/docker/1\n", {
        [mount .. "/cpu.cfs_quota_us"] = "100000",
        [mount .. "/cpu.cfs_period_us"] = "100000",
        ["memory/memory.limit_in_bytes"] = "6000",
      })
      assert.same({ 1, 6000 }, found)
    end)
  end

  it("is the machine's where cgroups set no limit", function()
    local found = limits("4:cpu:/\n3:memory:/\n0::/\n", {
      ["cpu/cpu.cfs_quota_us"] = "-1",
      ["cpu/cpu.cfs_period_us"] = "100000",
      ["memory/memory.limit_in_bytes"] = "9223372036854771712",
      ["cpu.max"] = "max 100000",
    })
    assert.same({ machine.cores(box:path "nowhere"), 8000 * 1024 }, found)
  end)
end)

describe("memory", function()
  it("keeps 20 jobs of 100 MB within a budget of 400 MB", function()
    local host = box:host [[
      kiln.config.jobs, kiln.config.memory = 16, "400M"
      local eat = "dd if=/dev/zero of=/dev/null bs=100M count=1 status=none; [ $name = a1 ] || pass go"
      kiln.wait(jobs.batch("a", 20, eat))]]
    jobs.await("start", 4)
    jobs.open "go"
    host:output()
    assert.equal(3, jobs.peak())
  end)

  it("lets a job that is over the budget run", function()
    local host = box:host [[kiln.config.memory = 1 print(#kiln.wait(jobs.batch("a", 3)))]]
    assert.same({ "3", 1 }, { host:output(), jobs.peak() })
  end)
end)

describe("a program that runs alone", function()
  it("waits for other processes' jobs, and they for it", function()
    local others = box:host [[kiln.wait(jobs.batch("a", 6, "pass go"))]]
    jobs.await("start", 4)
    local host = box:host [[
      local script = "echo start alone 0 0 >> log; sleep 0.2; echo end alone 0 0 >> log"
      local ran = kiln.task(kiln.run, { "sh", "-c", script, alone = true })
      local later = jobs.batch("b", 3)
      print "asked" kiln.wait { ran, later }]]
    jobs.await_text(host, "asked")
    jobs.open "go"
    others:output()
    host:output()
    local before, after = disk.read("log"):match "^(.*)start alone[^\n]*\n(.*)$"
    assert.matches("^end alone", after)
    assert.equal(select(2, before:gsub("start", "")), select(2, before:gsub("end", "")))
  end)
end)

describe("a killed step", function()
  it("runs again alone", function()
    local host = box:host [[
      local victim = jobs.submit("victim", 'if mkdir "$0/once"; then pass never; fi; sleep 0.1')
      jobs.await "start"
      kiln.wait(jobs.batch("a", 8, "pass go"))
      print(jobs.fate(victim))]]
    jobs.await("start", 4)
    process.eventually(function()
      return disk.exists "once"
    end)
    local victim = jobs.await "start"
    process.signal(victim.pid, "KILL")
    process.eventually(function()
      return not disk.exists("/proc/" .. victim.job)
    end)
    jobs.open "go"
    assert.equal("compiled", host:output())
    local story = disk.read("log"):gsub("(%a+) (%a+)[^\n]*\n", "%1 %2,")
    assert.matches("end a,end a,end a,start victim,end victim,", story)
  end)

  it("is reported as such in the end, and is not cached", function()
    local script = [[local _, failure = jobs.submit("a", "kill -9 $$"):try()
      print(failure.kind, failure.message)]]
    for round = 1, 2 do
      assert.matches("^killed\t.*signal 9.*out of memory", box:host(script):output())
      assert.equal(3 * round, #jobs.log "start")
    end
  end)
end)

describe("the queue", function()
  before_each(function()
    box:setenv("KILN_JOBS", 1)
  end)

  it("goes by priority, then by age", function()
    local host = box:host [[
      local batch = { jobs.submit("first", "pass go") }
      jobs.await "start"
      for i, priority in ipairs { 0, -1, 5, 0, 5, 9.5, -1 } do
        batch[i + 1] = jobs.submit("p" .. i, "", { priority = priority })
      end
      print "asked" kiln.wait(batch)]]
    jobs.await_text(host, "asked")
    jobs.open "go"
    host:output()
    assert.equal("first p6 p3 p5 p1 p4 p2 p7", jobs.started())
  end)

  it("takes thousands of jobs, and drops them unrun", function()
    local host = box:host [[
      local batch = { jobs.submit("first", "pass never") }
      jobs.await "start"
      for i = 2, 20000 do batch[i] = jobs.submit("a" .. i, "", { priority = i * 7919 % 10007 }) end
      for i = #batch, 1, -1 do batch[i]:cancel() end
      jobs.submit("last", "", { priority = -1 }):wait()]]
    host:output()
    assert.equal("first last", jobs.started())
  end)
end)

describe("make's jobserver", function()
  local BATCH = [[kiln.wait(jobs.batch("a" .. (arg[1] or ""), 6, "pass go; sleep 0.02"))]]

  local function make(width, recipe, script, option)
    box:write("s.lua", 'kiln = require "kiln" ' .. jobs.PRELUDE .. script)
    box:write("Makefile", ("all: x y\nx y:\n\t%s%q run s.lua $@\n"):format(recipe, disk.kiln))
    return box:spawn { "make", "-s", "-j" .. width, option }
  end

  local function assert_width(width, host)
    jobs.await("start", width)
    jobs.open "go"
    host:output()
    assert.same({ width, "" }, { jobs.peak(), host.stderr }) -- make complains of lost tokens.
  end

  before_each(function()
    box:setenv("KILN_JOBS", 8)
  end)

  it("bounds the jobs of all recipes, and gets its tokens back", function()
    assert_width(3, make(3, "+", BATCH))
  end)

  -- From make 4.4 on, the jobserver is by default a named pipe, which every recipe can open.
  local has_styles = process.run({ "make", "--help" }):find "%-%-jobserver%-style"

  it("is not used in a recipe that make has closed it for", function()
    assert_width(8, make(2, "", BATCH, has_styles and "--jobserver-style=pipe"))
  end)

  it("is not confused with the host's own pipe under the same numbers", function()
    local host = box:host [[
      local unistd = require "posix.unistd"
      local from, to = unistd.pipe()
      require("posix.stdlib").setenv("MAKEFLAGS", ("-j2 --jobserver-auth=%d,%d"):format(from, to))
      kiln.wait(jobs.batch("a", 6, "pass go"))]]
    assert_width(6, host)
  end)

  describe("as a FIFO", function()
    local fifo
    before_each(function()
      posix.sys.stat.mkfifo "tokens"
      fifo = posix.fcntl.open("tokens", posix.fcntl.O_RDWR + posix.fcntl.O_NONBLOCK)
      posix.unistd.write(fifo, "ab")
      box:setenv("MAKEFLAGS", "-j3 --jobserver-auth=fifo:" .. box:path "tokens" .. " -- A=1")
    end)

    local function assert_returned()
      local tokens = posix.unistd.read(fifo, 10)
      posix.unistd.close(fifo)
      assert.is_true(tokens == "ab" or tokens == "ba")
    end

    it("bounds the jobs, and gets the same tokens back", function()
      assert_width(3, box:host(BATCH))
      assert_returned()
    end)

    it("gets its tokens back from a host that is killed", function()
      local host = box:host(BATCH)
      jobs.await("start", 3)
      local runner = jobs.runner_of(host.pid)
      host:signal "KILL"
      jobs.await_death(runner)
      assert_returned()
    end)
  end)
end)
