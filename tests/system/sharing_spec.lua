-- Many processes, one cache: build locks, shared slots, and holders that die or stop.
local jobs = require "support.jobs"
local process = require "support.process"

local box = jobs.sandbox(before_each, after_each)

local function asking_for(name, script, options)
  local text = 'local job = jobs.submit(%q, %q) print "asked" print(jobs.fate(job))'
  local host = box:host(text:format(name, script or ""), options)
  jobs.await_text(host, "asked")
  return host
end

local function fate(host)
  return host:output(30):match "%S+$"
end

local function tally(hosts)
  local counts = {}
  for _, host in ipairs(hosts) do
    local last_line = host:output():match "[^\n]*$"
    counts[last_line] = (counts[last_line] or 0) + 1
  end
  return counts
end

describe("a cold key", function()
  it("is compiled once for 16 processes released together", function()
    local hosts = {}
    for i = 1, 16 do
      hosts[i] = box:host [[print "ready" jobs.pass "go"
        local artifact = kiln.build("c", { source = "int f(void) { return 42; }",
          functions = { f = "int (void)" } })
        print(artifact:load().f(), artifact.outcome)]]
    end
    for _, host in ipairs(hosts) do
      jobs.await_text(host, "ready")
    end
    jobs.open "go"
    assert.same({ ["42\tcompiled"] = 1, ["42\tcached"] = 15 }, tally(hosts))
  end)

  it("takes no slot from those who wait for it", function()
    box:setenv("KILN_JOBS", 2)
    local hosts = { asking_for("a", "pass go"), asking_for("a", "pass go") }
    jobs.await "start"
    local other = box:host [[jobs.submit("a", "pass go") print(jobs.fate(jobs.submit "b"))]]
    assert.equal("compiled", fate(other))
    jobs.open "go"
    assert.same({ compiled = 1, cached = 1 }, tally(hosts))
  end)

  it(
    "reaches one who waits for it while all slots are taken, even with no presence filter",
    function()
      box:setenv("KILN_JOBS", 1)
      require("support.disk").make_folder(box.cache .. "/v1/roster")
      box:host [[kiln.wait { jobs.submit("a", "pass go"), jobs.submit("long", "pass never") }]]
      jobs.await "start"
      local waiter = asking_for("a", "pass go")
      jobs.open "go"
      assert.equal("cached", fate(waiter))
    end
  )
end)

describe("the slots", function()
  it("are shared by all processes, which split the work", function()
    box:setenv("KILN_JOBS", 3)
    local hosts = {}
    for i = 1, 6 do
      hosts[i] = box:host [[local batch = jobs.batch("a", 40, "pass go; sleep 0.01")
        print "asked" print(#kiln.wait(batch))]]
      jobs.await_text(hosts[i], "asked")
    end
    jobs.await("start", 3)
    jobs.open "go"
    assert.same({ ["40"] = 6 }, tally(hosts))
    assert.same({ 3, 40 }, { jobs.peak(), #jobs.log "start" })
  end)

  for width, title in ipairs { "the only one", "the one that a long job leaves" } do
    it("go round when a busy process wants " .. title, function()
      box:setenv("KILN_JOBS", width)
      if width == 2 then asking_for("long", "pass never") end
      box:host [[kiln.wait(jobs.batch("busy", 2000, "sleep 0.05"))]]
      jobs.await("end", 2)
      local newcomer = asking_for "new"
      local before = #jobs.log "start"
      assert.equal("compiled", fate(newcomer))
      assert.is_true(select(2, jobs.started():match("^(.*)new"):gsub(" ", "")) < before + 20)
    end)
  end

  it("are lent to a kiln inside a step", function()
    box:setenv("KILN_JOBS", 1)
    box:write("inner.lua", [[require("kiln").build("c", { source = "int n;" })]])
    local script = ('KILN_JOBS=1 KILN_CACHE_DIR="$0/cache" %q run "$0/inner.lua" || exit 1'):format(
      require("support.disk").kiln
    )
    assert.equal("compiled", fate(asking_for("outer", script)))
  end)
end)

describe("a live builder", function()
  it("keeps its build lock and its slot however slow it is, and delays no reader", function()
    box:setenv("KILN_JOBS", 1)
    fate(asking_for "warm")
    local builder = asking_for("slow", "sleep 3; note slept; pass go")
    jobs.await("start", 2)
    local rival, other = asking_for("slow", "sleep 3; note slept; pass go"), asking_for "other"
    local readers = {}
    for i = 1, 64 do
      readers[i] = box:host [[print(jobs.fate(jobs.submit "warm"))]]
    end
    assert.same({ cached = 64 }, tally(readers))
    jobs.await "slept" -- Longer than a stopped holder is waited for.
    assert.equal("warm slow", jobs.started())
    jobs.open "go"
    assert.same({ "compiled", "cached", "compiled" }, { fate(builder), fate(rival), fate(other) })
  end)
end)

describe("a holder", function()
  -- Only the first run waits, and does so in a child of the step.
  local ONCE = [[if mkdir "$0/once"; then
    flock -s "$0/go.gate" true & note child $!; wait $! || kill -9 $$; fi]]

  local function start_holder(watch)
    box:setenv("KILN_JOBS", 1)
    box:setenv("KILN_WATCH", watch)
    local host = asking_for("a", ONCE)
    local step, child = jobs.await "start", jobs.await "child"
    return host,
      {
        host = host.pid,
        runner = jobs.runner_of(host.pid),
        ["job process"] = step.job,
        compiler = step.pid,
        ["compiler's child"] = child.pid,
      }
  end

  for _, victim in ipairs { "host", "runner", "job process", "compiler" } do
    it("is taken over from when its " .. victim .. " is killed", function()
      local holder, pids = start_holder(1)
      local waiter = asking_for("a", ONCE)
      process.signal(pids[victim], "KILL")
      assert.matches("^c[oa]", fate(waiter))
      if victim ~= "host" then assert.matches("^c[oa]", fate(holder)) end
    end)
  end

  for _, case in ipairs {
    { "job process", 1 },
    { "compiler", 1 },
    { "compiler's child", 1 },
    { "compiler", 0 },
    { "compiler's child", 0 },
  } do
    local victim, watch = unpack(case)
    it(("is passed over while its %s is stopped (watch=%d)"):format(victim, watch), function()
      local holder, pids = start_holder(watch)
      jobs.stop(pids[victim])
      local same_key, same_slot = asking_for("a", ONCE), asking_for "b"
      assert.same({ "compiled", "compiled" }, { fate(same_key), fate(same_slot) })
      jobs.resume()
      jobs.open "go"
      assert.equal("compiled", fate(holder))
    end)
  end

  for _, victim in ipairs { "host", "runner" } do
    it("finishes and lets go while its " .. victim .. " is stopped", function()
      box:setenv("KILN_JOBS", 1)
      local script = "pass go; head -c 900000 /dev/zero >&2" -- More than a socket holds.
      local holder = asking_for("a", script)
      jobs.await "start"
      jobs.stop(victim == "host" and holder.pid or jobs.runner_of(holder.pid))
      local same_key, same_slot = asking_for("a", script), asking_for "b"
      jobs.open "go"
      assert.same({ "cached", "compiled" }, { fate(same_key), fate(same_slot) })
      jobs.resume()
      assert.equal("compiled", fate(holder))
    end)
  end

  it("of the next turn is passed over while it is stopped", function()
    box:setenv("KILN_JOBS", 1)
    asking_for("a", "pass go")
    jobs.await "start"
    local runner = jobs.runner_of(asking_for("b").pid)
    process.eventually(function()
      return box:spawn({ "ls", "-l", "/proc/" .. runner .. "/fd/" }):wait().stdout:find "/slots"
    end)
    jobs.stop(runner)
    jobs.open "go"
    assert.equal("compiled", fate(asking_for "c"))
  end)
end)
