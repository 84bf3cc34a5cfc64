-- What is left behind when the setting cache is false.
local disk = require "support.disk"
local process = require "support.process"
local store = require "support.store"

local box = require "support.sandbox"(before_each, after_each)

local OFF = { env = { KILN_CACHE = "false" } }

-- Its word is in a source, an output, a failure's log, and what a program reads and writes.
local WORK = [[
  local word = "CONFID" .. "ENTIAL"
  artifact = kiln.build("c", { source = ('char k[] = "%s";'):format(word) })
  failure = select(2, kiln.submit("c", { source = word }):try())
  assert(kiln.run({ "tee", "/dev/stderr", stdin = word }).stdout == word)
]]

local function traces()
  return process.start({ "grep", "-rl", "CONFIDENTIAL", box:path "tmp", box.cache }):wait().stdout
end

local function start_and_await(script, options)
  local child = box:start(script .. ' disk.write("./ready", "") process.sleep(600)', options)
  store.await_file(box:path "ready")
  return child
end

before_each(function()
  box:setenv("TMPDIR", disk.make_folder(box:path "tmp"))
end)

describe("nothing is left", function()
  for name, ending in pairs { ["the script ends"] = "", ["it calls os.exit"] = "os.exit(0)" } do
    it("when " .. name, function()
      box:run(WORK .. ending, OFF)
      assert.equal("", traces())
    end)
  end

  it("when the host is killed, once its runner has noticed", function()
    local child = start_and_await(WORK, { env = { KILN_CACHE = "false", KILN_IDLE = 600 } })
    assert.not_equal("", traces())
    child:signal "KILL"
    process.eventually(function()
      return traces() == ""
    end)
  end)

  it("when the host is killed, and its runner notices before it has finished dying", function()
    local script = 'artifact = require("support.store").text("CONFID" .. "ENTIAL")'
    local cpu = disk.read("/proc/self/status"):match "Cpus_allowed_list:%s*(%d+)"
    local env = { KILN_CACHE = "false", KILN_IDLE = 600 }
    for _ = 1, 10 do -- On one processor, the runner often displaces the host that wakes it.
      os.remove(box:path "ready")
      local child = start_and_await(script, { env = env, wrapper = { "taskset", "-c", cpu } })
      assert.not_equal("", traces())
      child:signal "KILL"
      process.eventually(function()
        return traces() == ""
      end)
    end
  end)

  it("when the host is killed with no runner, once any kiln has opened a cache", function()
    local child = start_and_await(WORK, OFF)
    process.eventually(function()
      return not process.is_alive(process.children(child.pid)[1])
    end)
    child:signal "KILL"
    child:wait()
    assert.not_equal("", traces())
    store.report "stats"
    assert.equal("", traces())
  end)

  it("of an artifact that is dropped, but a loaded one stays", function()
    local script = [[
      local path, loaded = store.kernel(1):path(), store.kernel(2)
      local kept, library = loaded:path(), loaded:load()
      assert(not kiln.submit("c", { source = "wrong" }):try())
      loaded = nil
      for _ = 1, 3 do collectgarbage() end
      local objects = kept:match "(.*/objects)/"
      print(disk.exists(path), disk.exists(kept), #disk.list(objects), library.value())]]
    assert.equal("false\ttrue\t1\t2", store.start(box, script, OFF):output())
  end)
end)

it("a failure's command still repeats it", function()
  local script = [[
    local source = "#error it's 100% \\wrong\n"
    io.write(select(2, kiln.submit("c", { source = source }):try()).command)]]
  local repeated = process.start({ "sh", "-c", box:run(script, OFF) }):wait()
  assert.matches("#error it's 100% \\wrong", repeated.stderr, 1, true)
end)

it("kiln build names no file that is about to go", function()
  box:setenv("KILN_CACHE", "false")
  box:write("k.c", "int k;")
  assert.matches("^compiled +%(not kept", box:kiln("build", "c", "k.c").stdout)
  assert.is_true(disk.exists(box:kiln("build", "c", "k.c", "-o", "out").stdout:match "/[^\n]*"))
end)

it("kiln cache clear empties the private cache too", function()
  store.ask(box, 1, { env = { KILN_CACHE_DIR = "/dev/null/x" } })
  assert.matches("removed 1 more from", box:kiln("cache", "clear").stdout)
  assert.equal("", process.run { "find", box:path "tmp", "-name", "kernel.*" })
end)
