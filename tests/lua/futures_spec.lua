-- Futures and tasks.
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

-- Writes its name, once a file of that name is in the test's folder.
kiln.backend {
  name = "gated",
  plan = function(request)
    local script =
      'echo "$1" >> "$0/runs"; until [ -e "$0/$1" ]; do sleep 0.01; done; printf %s "$1"'
    return {
      steps = { { "sh", "-c", script, box.folder, request.name, stdout = "out" } },
      outputs = { "out" },
    }
  end,
}

local function gated(name, is_open)
  if is_open then box:write(name, "") end
  return kiln.submit("gated", { name = name })
end

local function text(future)
  return disk.read(future:wait():path())
end

before_each(function()
  box:setenv("KILN_JOBS", 4)
  box:setenv("KILN_MEMORY", "100G")
end)

describe("a future", function()
  it("is returned at once, and may be polled or waited on for a time", function()
    local future = gated "a"
    assert.is_false(future:ready())
    assert.equal("timeout", box.failure(future.wait, future, 0.02).kind)
    box:write("a", "")
    process.eventually(function()
      return future:ready()
    end)
    assert.equal("a", text(future))
  end)

  it("is built and published while its host does something else", function()
    local future = kiln.submit("c", { source = "int n;" })
    process.eventually(function()
      return box:kiln("cache", "list").stdout ~= ""
    end)
    assert.equal("cached", box:run [[print(kiln.build("c", { source = "int n;" }).outcome)]])
    assert.equal("compiled", future:wait().outcome)
  end)

  it("shares one job with equal requests", function()
    box:write("a", "")
    local futures = {}
    for i = 1, 20 do
      futures[i] = gated "a"
    end
    assert.equal(20, #kiln.wait(futures))
    assert.equal("a\n", disk.read(box:path "runs"))
  end)

  it("that is cancelled leaves an equal request alone", function()
    local first, second = gated "a", gated "a"
    process.eventually(function()
      return disk.read(box:path "runs")
    end)
    first:cancel()
    assert.equal("cancelled", select(2, first:try()).kind)
    box:write("a", "")
    assert.equal("a", text(second))
    second:cancel()
    assert.equal("a", text(second))
  end)
end)

describe("kiln.wait", function()
  it("keeps the table's shape", function()
    local results = kiln.wait { gated("a", true), deep = { b = gated("b", true) }, plain = 5 }
    assert.same({ "a", "b", 5 }, { results[1].name, results.deep.b.name, results.plain })
    assert.same({}, kiln.wait {})
  end)

  it("gives errors in that shape too, and a task's own as it was raised", function()
    local one, two = { code = 1 }, { code = 2 }
    local failure = box.failure(kiln.wait, {
      { kiln.task(error, one) },
      { kiln.task(error, two), kiln.task(tostring, 3) },
      { kiln.task(tostring, 4) },
    })
    assert.same({ { one }, { two } }, failure.errors)
    assert.same({ {}, { [2] = "3" }, { "4" } }, failure.results)
    assert.equal("task", failure.kind)
    assert.equal(one, failure.cause)
    assert.is_nil(failure.message:find "0x")
  end)
end)

describe("kiln.completed", function()
  it("goes in the order of finishing", function()
    local order, after = {}, { b = "c", c = "a", a = "end" }
    for key, future in kiln.completed { a = gated "a", b = gated("b", true), c = gated "c" } do
      order[#order + 1] = key .. text(future)
      box:write(after[key], "")
    end
    assert.same({ "bb", "cc", "aa" }, order)
  end)
end)

describe("a task", function()
  it("yields where it waits, so others go on", function()
    local waiting = kiln.task(function(name)
      return text(gated(name)) .. "!"
    end, "late")
    local opener = kiln.task(function()
      box:write("late", text(gated("early", true)))
      return false
    end)
    assert.same({ "late!", false }, kiln.wait { waiting, opener })
  end)

  it("may wait through pcall, in a comparison and in a coroutine of its own", function()
    local task = kiln.task(function()
      local names = { "b", "a" }
      table.sort(names, function(left, right)
        return text(gated(left, true)) < text(gated(right, true))
      end)
      local _, third = pcall(text, gated("c", true))
      return table.concat(names) .. third .. coroutine.wrap(text)(gated("d", true))
    end)
    assert.equal("abcd", task:wait())
  end)

  it("can stop waiting after a time, and wait again", function()
    local task = kiln.task(function()
      local future = gated "a"
      local _, failure = future:try(0.01)
      box:write("a", "")
      return failure.kind .. " " .. text(future)
    end)
    assert.equal("timeout a", task:wait())
  end)

  it("fails with its error, and where that was raised", function()
    local task = kiln.task(function()
      gated("a", true):wait()
      error "broken"
    end)
    assert.matches("futures_spec.lua:%d+: broken\nstack traceback", select(2, task:try()))
    local value = {}
    assert.equal(value, select(2, kiln.task(error, value):try()))
  end)

  it("that is cancelled goes no further", function()
    local went_on, future = false, nil
    local task = kiln.task(function()
      future = gated "never"
      pcall(future.wait, future)
      went_on = true
    end)
    task:cancel()
    assert.equal("cancelled", select(2, future:try()).kind)
    assert.equal("a", text(gated("a", true)))
    assert.is_false(went_on)
  end)

  for name, wait in pairs {
    wait = kiln.wait,
    completed = function(futures)
      return kiln.completed(futures)()
    end,
  } do
    it("that is cancelled in kiln." .. name .. " cancels all that it started", function()
      local futures = { (gated "another's") }
      local task = kiln.task(function()
        futures[2], futures[3] = gated "a", gated "b"
        wait(futures)
      end)
      task:cancel()
      assert.equal("cancelled", select(2, futures[2]:try(0)).kind)
      assert.equal("cancelled", select(2, futures[3]:try(0)).kind)
      box:write("another's", "")
      assert.equal("another's", text(futures[1]))
    end)
  end

  it("that keeps yielding holds up neither jobs nor timeouts", function()
    local deadline = os.time() + 20
    local spinner = kiln.task(function()
      while os.time() < deadline do
        coroutine.yield()
      end
    end)
    assert.equal("timeout", select(2, spinner:try(0.01)).kind)
    assert.equal("a", text(gated("a", true)))
    assert.is_false(spinner:ready())
    deadline = 0
    spinner:wait()
  end)

  it("in a cycle is an error, not a hang", function()
    local tasks, start = {}, gated("a", true)
    for i = 1, 3 do
      tasks[i] = kiln.task(function()
        start:wait()
        return tasks[i % 3 + 1]:wait()
      end)
    end
    assert.equal("cycle", box.failure(kiln.wait, tasks).kind)
  end)

  it("is refused beyond the limit of nesting", function()
    local function nest()
      return kiln.task(nest):wait()
    end
    assert.matches("nested more than 100 deep", box.failure(nest).message)
  end)
end)

it("an interrupt at any instruction of a hit is raised, and spoils no later hit", function()
  local script = [[
    local request = { source = "int interrupted;" }
    kiln.build("c", request)
    kiln.build("c", request)
    local has_fired
    local function interrupt()
      debug.sethook()
      has_fired = true
      error("interrupted!", 0)
    end
    local count, lost = 0, 0
    repeat
      count, has_fired = count + 1, false
      local ok, failure = pcall(function()
        debug.sethook(interrupt, "", count)
        kiln.build("c", request)
        debug.sethook()
      end)
      if has_fired and (ok or not tostring(failure):find "interrupted!") then lost = lost + 1 end
      assert(kiln.build("c", request).outcome == "cached")
    until not has_fired
    print(count > 500, lost)]]
  assert.equal("true\t0", box:run(script))
end)

it("a batch goes on after an interrupt while it is looked up", function()
  local request = { source = "int interrupted;" }
  kiln.build("c", request)
  local methods = getmetatable(require("kiln.store").current().store).__index
  local lookup = methods.lookup
  function methods.lookup()
    methods.lookup = lookup
    error "interrupted!"
  end
  local future = kiln.config.patch({ compile = "never" }, kiln.submit, "c", request)
  assert.matches("interrupted!", select(2, pcall(future.wait, future)))
  assert.equal("cached", future:wait().outcome)
end)
