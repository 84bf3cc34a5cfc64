-- Tests warm workers: that they are reused, replaced when stale, and cleaned up, and that each job
-- gets only its own dependencies and its worker's.
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

-- This worker loads its "compiler", which is a prefix, once. Each job is Lua text, and the value
-- that the text returns is the job's output.
local WORKER = [[
local folder = ...
disk = { read = function(name) return assert(io.open(folder .. "/" .. name)):read "*a" end }
local starts = assert(io.open(folder .. "/starts", "a"))
starts:write(require("posix.unistd").getpid(), "\n") starts:close()
prefix = disk.read "prefix"
if prefix == "hang" then while true do require("posix.unistd").sleep(1) end end
require("kiln").serve(function(code) io.write(prefix, (assert(loadstring(code))())) end)
]]

local function request(code, timeout)
  return {
    worker = { kiln.program, "run", box:path "worker.lua", box.folder },
    steps = { { code, warm = true, stdout = "out" } },
    outputs = { "out" },
    inputs = os.getenv "KILN_WATCH" and { "prefix" } or nil,
    timeout = timeout,
  }
end

--- Returns the same request as Lua text for another process.
local function request_text(inputs)
  local text = "{ worker = { kiln.program, 'run', %q, %q }, inputs = { %s }, outputs = { 'out' },"
  return text:format(box:path "worker.lua", box.folder, inputs or "")
    .. "steps = { { 'return 1', warm = true, stdout = 'out' } } }"
end

local function submit(...)
  return kiln.submit("command", request(...))
end

local function result(future)
  local artifact = future:wait()
  return disk.read(artifact:path()) .. " " .. artifact.outcome
end

local function starts()
  local pids = {}
  for pid in (disk.read(box:path "starts") or ""):gmatch "%d+" do
    pids[#pids + 1] = tonumber(pid)
  end
  return pids
end

for _, watch in ipairs { true, false } do
  describe(watch and "a traced worker" or "an untraced worker", function()
    before_each(function()
      box:setenv("KILN_WATCH", not watch and "0" or nil)
      box:setenv("KILN_JOBS", 3)
      box:setenv("KILN_MEMORY", "100G")
      box:setenv("KILN_IDLE", 3)
      box:write("worker.lua", WORKER)
      box:write("prefix", "a")
    end)

    it("starts once for many jobs, each in a fork of its own", function()
      local futures = {}
      for i = 1, 20 do
        futures[i] = submit(("count = (count or 0) + %d return count"):format(i))
      end
      for i, future in ipairs(futures) do
        assert.equal("a" .. i .. " compiled", result(future))
      end
      assert.equal("a1 cached", result(submit "count = (count or 0) + 1 return count"))
      assert.equal(1, #starts())
    end)

    it("is replaced when what it loaded changes", function()
      assert.equal("a1 compiled", result(submit "return 1"))
      box:write("prefix", "b")
      assert.equal("b1 compiled", result(submit "return 1"))
      assert.equal("b2 compiled", result(submit "return 2"))
      box:write("prefix", "a")
      assert.equal("a1 cached", result(submit "return 1"))
      assert.equal(2, #starts())
    end)

    it("can be warmed ahead of need", function()
      assert.is_true(kiln.warm("command", request "return 1"):wait())
      assert.equal(1, #starts())
      assert.equal("a1 compiled", result(submit "return 1"))
      assert.equal(1, #starts())
    end)

    it("outlives jobs that fail, crash or hang", function()
      local futures = {
        submit "error('bad kernel', 0)",
        submit "require('ffi').cast('int *', 8)[0] = 1",
        submit("os.execute('echo $$ > ' .. arg[1] .. '/sleeper; exec sleep 1000')", 2),
        submit "return 1",
      }
      local failure = box.failure(kiln.wait, futures)
      assert.same({ "compile", "bad kernel\n" }, { failure.errors[1].kind, failure.errors[1].log })
      assert.matches("signal 11", failure.errors[2].message)
      assert.equal("timeout", failure.errors[3].kind)
      assert.equal("a2 compiled", result(submit "return 2"))
      assert.equal(1, #starts())
      process.eventually(function()
        return not process.is_alive(tonumber(disk.read(box:path "sleeper")))
      end)
      local pasted = process
        .start({ "sh", "-c", failure.errors[1].command }, { env = { TMPDIR = box.folder } })
        :wait()
      assert.same({ 1, "bad kernel\n" }, { pasted.status, pasted.stderr })
    end)

    it("that is killed is replaced, and its jobs are run again", function()
      local code = [[
        if io.open(arg[1] .. "/go") then return 1 end
        io.open(arg[1] .. "/in", "w"):close()
        os.execute "sleep 1000"]]
      local future = submit(code)
      process.eventually(function()
        return disk.exists(box:path "in")
      end)
      box:write("go", "")
      process.signal(starts()[1], "KILL")
      assert.equal("a1 compiled", result(future))
      assert.equal(2, #starts())
    end)

    it("leaves no process behind when its supervisor is killed", function()
      assert.equal("a1 compiled", result(submit "return 1"))
      local folder = "/proc/" .. starts()[1]
      process.signal(tonumber(disk.read(folder .. "/status"):match "PPid:%s*(%d+)"), "KILL")
      process.eventually(function()
        return not disk.exists(folder)
      end, "the worker's end", 10)
      assert.equal("a2 compiled", result(submit "return 2"))
    end)

    it("that cannot start says why, and is tried again", function()
      os.remove(box:path "prefix")
      local failure = box.failure(kiln.wait, { submit "return 1", submit "return 2" })
      assert.equal("toolchain", failure.errors[2].kind)
      assert.matches(
        "its worker ended before it was ready\n.*prefix: No such file",
        failure.message
      )
      box:write("prefix", "hang")
      assert.equal("timeout", select(2, submit("return 1", 1):try()).kind)
      box:write("prefix", "a")
      assert.equal("a1 compiled", result(submit "return 1"))
      local missing = request "return 1"
      missing.worker = { "no-such-worker" }
      assert.matches(
        "cannot run no%-such%-worker",
        box.failure(kiln.build, "command", missing).message
      )
    end)

    it(
      "is replaced when a job leaves something in its folder, and no cache hit depends on that",
      function()
        box:write("worker.lua", 'home = os.getenv "HOME" ' .. WORKER)
        local read = "local file = io.open(home .. '/note') return file and file:read() or 'none'"
        local write = "local file = io.open(home .. '/note', 'w') file:write 'left' file:close()"
        assert.equal("a1 compiled", result(submit(write .. " return 1")))
        assert.equal("anone compiled", result(submit(read)))
        assert.equal("anone cached", result(submit(read)))
        assert.equal(2, #starts())
        assert.matches(
          "changed the folder",
          kiln.explain("command", request(write .. " return 1"))[1]
        )
      end
    )

    for what, code in pairs {
      ["makes a file and removes it"] = "io.open(home .. '/a', 'w'):close() os.remove(home .. '/a')",
      ["does so in a subfolder"] = "io.open(home .. '/in/a', 'w'):close() os.remove(home .. '/in/a')",
      ["changes a file and changes it back"] = "os.execute('sleep 0.05; echo 1 >' .. home .. '/b')"
        .. " io.open(home .. '/b', 'w'):close()",
    } do
      it("is replaced when a job " .. what .. " in its folder", function()
        box:write("worker.lua", 'home = os.getenv "HOME" os.execute "mkdir in; : >b" ' .. WORKER)
        assert.equal("a0 compiled", result(submit "return 0"))
        local artifact = submit(code .. " return 1"):wait()
        assert.matches("changed the folder", artifact.not_kept)
        assert.equal("a0 cached", result(submit "return 0"))
        assert.equal("a2 compiled", result(submit "return 2"))
        assert.equal(2, #starts())
      end)
    end

    it("ends a job's children, whatever their group", function()
      local code =
        [[os.execute("setsid -w sh -c 'echo $$ > $0/sleeper; exec sleep 60' " .. arg[1])]]
      kiln.warm("command", request(code)):wait()
      assert.equal("timeout", select(2, submit(code, 1):try()).kind)
      process.eventually(function()
        return not process.is_alive(tonumber(disk.read(box:path "sleeper")))
      end)
      assert.equal("a1 compiled", result(submit "return 1"))
      assert.equal(1, #starts())
    end)

    for script, expected in pairs {
      ["echo ready >&3; head -c1 <&3 >/dev/null; exit 7"] = { "toolchain", "exited with status 7" },
      ["echo ready >&3; exec 3>&- sleep 60"] = { "toolchain", "closed its channel", 20 },
      ["echo ready >&3; echo what >&3; sleep 60"] = { "toolchain", "gave an answer that is not" },
      ["echo hello >&3; sleep 60"] = { "toolchain", "wrote another line in place of 'ready'" },
      ["sleep 60"] = { "timeout", "had not said 'ready' when its 1 s ran out", 1 },
    } do
      it("is reported, with its log, if it " .. expected[2], function()
        local faulty = request("return 1", expected[3])
        faulty.worker = { "sh", "-c", "echo loading; " .. script }
        local failure = box.failure(kiln.build, "command", faulty)
        assert.same({ expected[1], "loading\n" }, { failure.kind, failure.log })
        assert.matches("its worker " .. expected[2], failure.message, 1, true)
      end)
    end

    it("may be named from the caller's folder", function()
      require("support.probe").wrapper(box:path "bin/worker", kiln.program)
      local relative = request "return 1"
      relative.worker[1] = "bin/worker"
      assert.equal("a1 compiled", result(kiln.submit("command", relative)))
    end)

    it("exits with its host, and leaves nothing", function()
      local script = "kiln.build('command', %s) print 'built' io.flush() process.sleep(1000)"
      local host = box:start(script:format(request_text()))
      process.eventually(function()
        return host:printed() ~= ""
      end)
      host:signal "KILL"
      process.eventually(function()
        return not process.is_alive(starts()[1]) and #disk.list(box.cache .. "/v1/live") == 0
      end)
    end)
  end)
end

describe("a supervisor that is stopped", function()
  it("does not hold up a request that comes after its runner has gone idle", function()
    box:write("worker.lua", WORKER)
    box:write("prefix", "a")
    box:setenv("KILN_IDLE", 0.3)
    local script = [[kiln.build("command", %s)
      local runner = process.children(require("posix.unistd").getpid())[1]
      local supervisor = process.children(runner)[1]
      process.signal(supervisor, "STOP")
      process.sleep(1.5)
      local future = kiln.submit("command", { steps = { { "touch", "out" } }, outputs = { "out" } })
      local ok = pcall(future.wait, future, 30)
      process.signal(supervisor, "CONT")
      print(ok)]]
    assert.equal("true", box:run(script:format(request_text())))
  end)
end)

describe("a job's inputs", function()
  before_each(function()
    box:write("worker.lua", WORKER)
    box:write("prefix", "a")
  end)

  it("are its own, and not its siblings' or the worker's", function()
    box:write("x", "1")
    box:write("y", "1")
    local function both()
      local x, y =
        submit "return disk.read 'x'", submit "return io.popen('cat ' .. arg[1] .. '/y'):read()"
      return result(x) .. ", " .. result(y)
    end
    assert.equal("a1 compiled, a1 compiled", both())
    box:write("y", "2")
    assert.equal("a1 cached, a2 compiled", both())
    box:write("x", "3")
    assert.equal("a3 compiled, a2 cached", both())
    assert.equal(1, #starts())
  end)

  it("include those of a child that has left its group and lost its parent", function()
    local code =
      [[return io.popen("(setsid sh -c 'sleep 0.1; cat $0/x' " .. arg[1] .. " &)"):read()]]
    local function wrapped(text) -- The worker is then not the process that was started.
      local changed = request(text)
      changed.worker = { "sh", "-c", '"$@"; exit', "sh", changed.worker }
      return result(kiln.submit("command", changed))
    end
    box:write("x", "1")
    assert.equal("a1 compiled", wrapped(code))
    assert.equal("a5 compiled", wrapped "return 5")
    box:write("x", "2")
    assert.equal("a5 cached", wrapped "return 5")
    assert.equal("a2 compiled", wrapped(code))
    assert.equal(1, #starts())
  end)

  it("are not trusted where tracing turns out to be impossible", function()
    local script = ("local a = kiln.build('command', %s) print(disk.read(a:path()), a.outcome)"):format(
      request_text "'prefix'"
    )
    local options = {

      wrapper = { "strace", "-f", "-o", "/dev/null" },
    }
    assert.equal("a1\tcompiled", box:run(script, options))
    assert.equal("a1\tcompiled", box:run(script, options))
    box:write("prefix", "b")
    assert.equal("b1\tcompiled", box:run(script, options))
  end)
end)
