-- Tests that a cache hit does no more work than it needs, by counting and not by timing.
local disk = require "support.disk"
local probe = require "support.probe"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local function count(text, pattern)
  return select(2, text:gsub(pattern, ""))
end

--- Runs a script, and returns what it printed, and the system calls after it opened "/begin".
local function trace(script)
  local output = box:run(script, { wrapper = { "strace", "-v", "-o", "trace" } })
  return output, disk.read(box:path "trace"):match "/begin.*"
end

describe("a request that is made alone", function()
  local FILES = 40
  local SCRIPT = [[
    local build = require("support.probe").script "cat $BOX/inputs/* | wc -c"
    build()
    build()
    io.open "/begin"
    print(build())]]

  it("reads the index once, and examines each input once, mostly from its folder", function()
    for i = 1, FILES do
      box:write(("inputs/input-%02d"):format(i), "1")
    end
    probe.age()
    local output, calls = trace(SCRIPT)
    assert.equal(FILES .. " cached", output)
    assert.equal(1, count(calls, "LOCK_SH"))
    assert.equal(FILES, count(calls, 'statx%([^"]*"[^"]*input%-%d+"'))
    assert.is_true(count(calls, 'statx%(%d+, "input%-%d+"') > FILES / 2)
    local has_unique_mounts = calls:find "stx_mask=[^,]*0x4000" or calls:find "stx_mask=[^,]*UNIQUE"
    if has_unique_mounts then assert.equal(0, count(calls, "fstatfs")) end
  end)
end)

describe("a process that makes one cached call", function()
  local SCRIPT = [[
    local traces = 0
    jit.attach(function(event) traces = traces + (event == "stop" and 1 or 0) end, "trace")
    local request = { source = "int one(void) { return 1; }", functions = { one = "int (void)" } }
    local artifact = require("kiln").build("c", request)
    print(artifact:load().one(), artifact.outcome, traces)]]

  it("has the JIT compile nothing", function()
    local argv = { disk.kiln, "run", box:write("call.lua", SCRIPT) }
    -- Unrelated functions may share one of LuaJIT's counters, so now and then one seems to be hot.
    process.eventually(function()
      return process.run(argv) == "1\tcached\t0"
    end, "a hit with no trace")
  end)
end)

describe("the kiln command", function()
  it("runs every finaliser before it exits, even those that finalisers add", function()
    local script = [[
      local ffi = require "ffi"
      local function chain(depth)
        KEPT = newproxy(true)
        getmetatable(KEPT).__gc = function() io.write(depth) return depth < 5 and chain(depth + 1) end
      end
      chain(1)
      DATA = ffi.gc(ffi.new "int[1]", function() io.open("finalised", "w") end)
      error "failing"]]
    local ended = box:kiln("run", box:write("script.lua", script))
    assert.same({ 1, "12345" }, { ended.status, ended.stdout })
    assert.is_true(disk.exists(box:path "finalised"))
  end)
end)

describe("the variables of the last request", function()
  it("are reused only for the same `env`", function()
    local env = { VALUE = 1 }
    local build = probe.script("echo $VALUE", { env = env })
    assert.equal("1 compiled", build())
    assert.equal("1 cached", build())
    env.VALUE = 2
    assert.equal("2 compiled", build())
    assert.equal(" compiled", probe.script "echo $VALUE"())
    assert.equal("2 cached", build())
  end)

  it("are not confused by the fields that an `env` inherits, which set nothing", function()
    local inheriting = setmetatable({}, { __index = { VALUE = 1 } })
    assert.equal(" compiled", probe.script("echo $VALUE", { env = inheriting })())
    assert.equal("1 compiled", probe.script("echo $VALUE", { env = { VALUE = 1 } })())
    assert.equal(" cached", probe.script("echo $VALUE", { env = inheriting })())
  end)
end)
