-- Tests child workers: that plans share them as far as their preloads agree, that a step depends on
-- what its own ancestors loaded and on nothing else, and that a child's fault costs only speed.
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"
local python = require "kiln.plugins.lib.python"

local box = require "support.sandbox"(before_each, after_each)

-- Each preload and each job is Python text. A child logs its preload and its process id.
local SCRIPT = [[
import os, time
loaded = []

def read(name):
    with open(os.path.join(os.environ["BOX"], name)) as file:
        loaded.append(file.read())

def preload(text):
    with open(os.path.join(os.environ["BOX"], "children"), "a") as log:
        print(os.getpid(), text[:40], file=log)
    exec(text, globals())

def job(text):
    exec(text, globals())
    print(*loaded, end="")
]]

kiln.backend {
  name = "preloading",
  options = { preloads = { type = "list" }, job = { type = "string", default = "" } },
  plan = function(request)
    local env = python.variables()
    env.BOX = box.folder
    return {
      worker = python.worker(box:path "tool/script.py"),
      preloads = function()
        return request.preloads
      end,
      files = { key = table.concat(request.preloads, "\n") },
      steps = { { request.job, warm = true, stdout = "out" } },
      outputs = { "out" },
      env = env,
    }
  end,
}

local A, B, C = 'read("a")', 'read("b")', 'read("c")'

local function submit(preloads, job, timeout)
  return kiln.submit("preloading", { preloads = preloads, job = job, timeout = timeout })
end

local function result(...)
  local artifact = submit(...):wait()
  return artifact:read() .. ": " .. artifact.outcome
end

local function children()
  local texts, pids = {}, {}
  for pid, text in (disk.read(box:path "children") or ""):gmatch "(%d+) ([^\n]*)" do
    table.insert(texts, text)
    table.insert(pids, tonumber(pid))
  end
  return texts, pids
end

local function count_alive()
  local count = 0
  for _, pid in ipairs(select(2, children())) do
    if disk.exists("/proc/" .. pid) then count = count + 1 end
  end
  return count
end

describe("a worker's children", function()
  before_each(function()
    box:setenv("KILN_PYTHON", "/usr/bin/python3")
    box:setenv("KILN_JOBS", 3)
    box:setenv("KILN_IDLE", 3)
    box:write("tool/script.py", SCRIPT)
    for _, name in ipairs { "a", "b", "c", "children" } do
      box:write(name, name == "children" and "" or name)
    end
  end)

  it("load once, and are shared as far as the preloads agree", function()
    local futures = {}
    for i = 1, 12 do
      futures[i] = submit({ A, i % 2 == 0 and B or C }, ("loaded.append(%d)"):format(i))
    end
    for i, artifact in ipairs(kiln.wait(futures)) do
      assert.equal(("a %s %d"):format(i % 2 == 0 and "b" or "c", i), artifact:read())
    end
    assert.equal("a: compiled", result { A })
    assert.equal("b: compiled", result { B })
    local texts = children()
    table.sort(texts)
    assert.same({ A, B, B, C }, texts)
  end)

  it("give a step its ancestors' dependencies, and are replaced only when stale", function()
    assert.same({ "a b: compiled", "a c: compiled" }, { result { A, B }, result { A, C } })
    box:write("b", "B")
    assert.same({ "a B: compiled", "a c: cached" }, { result { A, B }, result { A, C } })
    assert.same({ A, B, C, B }, (children()))
    box:write("a", "A")
    assert.same({ "A B: compiled", "A c: compiled" }, { result { A, B }, result { A, C } })
    assert.same({ A, B, C, B, A, B, C }, (children()))
    assert.is_true(process.eventually(function()
      return count_alive() == 3
    end))
  end)

  it("do not get the dependencies of their steps", function()
    assert.equal("a b: compiled", result({ A }, B))
    assert.equal("a: compiled", result { A })
    box:write("b", "B")
    assert.equal("a: cached", result { A })
    assert.equal("a B: compiled", result({ A }, B))
    assert.same({ A }, (children()))
  end)

  it("are skipped if they fail, until what they read has changed", function()
    local fussy = C .. "; assert loaded[-1] == 'C'"
    for _, fault in ipairs { fussy, "os.abort()", "os._exit(0)" } do
      assert.equal("a b: compiled", result { A, fault, B })
      assert.equal("a b: compiled", result({ A, fault, B }, "pass"))
    end
    assert.equal(5, #children())
    box:write("c", "C")
    assert.equal("a C b: compiled", result({ A, fussy, B }, "0"))
  end)

  it("are skipped if a later one writes in their folder", function()
    local preloads = { A, "home = os.getcwd()", 'open(globals().get("home", ".") + "/x", "w")' }
    assert.same({ "a: compiled", "a: cached" }, { result(preloads), result(preloads) })
    assert.equal("a: compiled", result(preloads, "pass"))
    assert.equal(4, #children())
  end)

  it("are killed if they hang, and hold up no other step", function()
    assert.equal("a: compiled", result { A })
    local hung = submit({ A, "time.sleep(600)" }, "", 2)
    assert.equal("a b: compiled", result { A, B })
    assert.equal("timeout", box.failure(hung.wait, hung).kind)
    assert.is_true(process.eventually(function()
      return count_alive() == 2
    end))
    assert.equal("a b c: compiled", result({ A, B }, C))
    assert.equal(3, #children())
  end)

  it("are started again if they are killed, even during a step", function()
    local once = 'open(os.environ["BOX"] + "/children").read().count("\\n") == 2'
    assert.equal(
      "a b: compiled",
      result({ A, B }, ("if %s: os.kill(os.getppid(), 9)"):format(once))
    )
    assert.equal("a b c: compiled", result({ A, B }, C))
    assert.same({ A, B, B }, (children()))
  end)

  it("are not cached if a step changes their folder", function()
    local preloads = { "shared = os.getcwd()" }
    local artifact = submit(preloads, 'open(shared + "/x", "w").close()'):wait()
    assert.matches("changed the folder that all jobs share", artifact.not_kept)
    assert.equal("[]: compiled", result(preloads, "loaded.append(os.listdir(shared))"))
    assert.equal("[]: cached", result(preloads, "loaded.append(os.listdir(shared))"))
  end)

  it("take a long text, are limited in number, and end with the runner", function()
    local slow = "time.sleep(0.5) #" .. ("x"):rep(2 ^ 21)
    assert.equal(": compiled", result { slow })
    for i = 1, 40 do
      assert.equal(i .. ": compiled", result { ("loaded.append(%d)"):format(i) })
    end
    assert.is_true(process.eventually(function()
      return count_alive() <= 32
    end))
    assert.equal("a: compiled", result({ slow }, A))
    assert.equal(41, #children())
    assert.is_true(process.eventually(function()
      return count_alive() == 0
    end))
  end)

  it("are not used without tracing, which alone would show that one is stale", function()
    box:setenv("KILN_WATCH", "0")
    assert.equal("b: compiled", result({ A }, B))
    assert.same({}, (children()))
  end)
end)
