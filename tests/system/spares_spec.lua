-- Tests the forks of a warm worker that do several jobs. Each job is Lua text, and its output is
-- how many jobs its fork has begun.
local kiln = require "kiln"

local box = require "support.sandbox"(before_each, after_each)

local WORKER = [[
  local folder = ...
  local unistd = require "posix.unistd"
  function read(name) return assert(io.open(folder .. "/" .. name)):read "*a" end
  function fork_and_wait() if unistd.fork() == 0 then unistd.sleep(100) end end
  function write_pid() io.write(unistd.getpid(), " ") end
  function hang() unistd.sleep(100) end
  local prefix, count = read "prefix", 0
  require("kiln").serve(function(code)
    count = count + 1
    local is_unfit = assert(loadstring(code))()
    io.write(prefix, count)
    return 0, not is_unfit
  end, 4)
]]

local made = 0

local function submit(code, timeout)
  made = made + 1
  return kiln.submit("command", {
    worker = { kiln.program, "run", box:path "worker.lua", box.folder },
    steps = { { (code or "") .. " -- " .. made, warm = true, stdout = "out" } },
    outputs = { "out" },
    timeout = timeout,
  })
end

local function outputs(...)
  local list = {}
  for i, code in ipairs { ... } do
    local artifact, failure = submit(code):try()
    list[i] = artifact and artifact:read() or failure.kind
  end
  return table.concat(list, " ")
end

describe("a worker's fork", function()
  before_each(function()
    box:setenv("KILN_IDLE", 5)
    box:write("worker.lua", WORKER)
    box:write("prefix", "a")
    box:write("header", "")
  end)

  it("does up to its limit of jobs, while each says that it is fit", function()
    assert.equal("a1 a2 a3 a4 a1 a2 a1", outputs("", "", "", "", "", "return true", ""))
  end)

  it("ends after a job that has read more than the worker, or left a process", function()
    local jobs = { "read 'prefix'", "read 'header'", "", "fork_and_wait()", "" }
    assert.equal("a1 a2 a1 a2 a1", outputs(unpack(jobs)))
  end)

  it("gives a later job its own dependencies", function()
    assert.equal("a1 a2", outputs("", "read 'header'"))
    made = made - 2
    box:write("header", "edited")
    assert.same(
      { "cached", "compiled" },
      { submit():wait().outcome, submit("read 'header'"):wait().outcome }
    )
  end)

  it("ends with a stale worker", function()
    assert.equal("a1 a2", outputs("", ""))
    box:write("prefix", "b")
    assert.equal("b1 b2", outputs("", ""))
  end)

  it("is replaced after a failure, a timeout or its own death", function()
    assert.equal("a1 compile a1", outputs("", "error 'no'", ""))
    assert.equal("timeout", select(2, submit("hang()", 0.2):try()).kind)
    local pid = assert(outputs("write_pid()"):match "^(%d+) a1$")
    require("posix.signal").kill(tonumber(pid), 9)
    assert.equal("a1", outputs "")
  end)

  it("serves jobs that run at the same time", function()
    box:setenv("KILN_JOBS", 3)
    local futures = {}
    for i = 1, 40 do
      futures[i] = submit(("io.write %q"):format(i .. ":"))
    end
    for i, future in ipairs(futures) do
      assert.matches("^" .. i .. ":a[1-4]$", future:wait():read())
    end
  end)

  it("does only one job if it is not traced", function()
    box:setenv("KILN_WATCH", 0)
    assert.equal("a1 a1", outputs("", ""))
  end)
end)
