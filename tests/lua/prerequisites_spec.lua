-- These tests check when the runner builds a shortcut's prerequisite, and who waits for it.
local disk = require "support.disk"
local kiln = require "kiln"

local box = require "support.sandbox"(before_each, after_each)

kiln.backend {
  name = "given",
  options = { plan = { type = "any", required = true } },
  plan = function(request)
    return request.plan
  end,
}

local function build(plan)
  return kiln.build("given", { plan = plan })
end

local function shell(script, files)
  return { files = files, steps = { { "sh", "-c", script } }, outputs = { "out" } }
end

describe("the engine", function()
  it("tells a shortcut how long a build took, and skips a prerequisite too few wait for", function()
    local function measured(waiting)
      local plan = shell("echo plain > out", { salt = tostring(waiting) })
      local measurement
      function plan.shortcut()
        return {
          first = { steps = { { "true", stdout = "made" } }, outputs = { "made" } },
          payback = { waiting = waiting },
          on_built = function(given)
            measurement = given
          end,
          steps = { { "sh", "-c", "echo quick > out" } },
        }
      end
      local text = disk.read(build(plan):path())
      return { text, type(measurement.seconds), type(measurement.first_seconds) }
    end
    assert.same({ "plain\n", "number", "nil" }, measured(2))
    assert.same({ "quick\n", "number", "number" }, measured(1))
  end)

  it("uses a free slot while a prerequisite is being built", function()
    if kiln.config.jobs < 2 then return pending "optional: needs two cores" end
    local gate = box:path "gate"
    local futures = {}
    for i = 1, 2 do
      local plan = shell("echo plain > out", { salt = tostring(i) })
      function plan.shortcut()
        local script = ("until [ -e %s ]; do sleep 0.01; done; : > out"):format(gate)
        return { first = shell(script), steps = { { "false" } } }
      end
      futures[i] = kiln.submit("given", { plan = plan })
    end
    assert.equal("plain\n", disk.read(futures[2]:wait():path()))
    box:write("gate", "")
    futures[1]:wait()
  end)
end)
