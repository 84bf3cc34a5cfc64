-- Jobs that are queued or running when the cache folder is taken away.
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"
local store = require "support.store"

local box = require "support.sandbox"(before_each, after_each)

local REMOVALS = {
  deleted = function()
    disk.remove(box.cache)
  end,
  ["moved away"] = function()
    assert(os.rename(box.cache, box:path "old"))
  end,
  ["robbed of its outputs"] = function()
    disk.remove(box.cache .. "/v1/objects")
  end,
  ["half deleted"] = function()
    process.run { "find", box.cache, "-name", "in", "-delete" }
  end,
  ["robbed of its scratch"] = function()
    disk.remove(box.cache .. "/v1/live")
  end,
}

--- A job that copies its staged file once the gate is open.
local function gated(file)
  local script = ': > "$0/started"; until [ -e "$0/gate" ]; do sleep 0.02; done; cat in > out'
  return kiln.submit("command", {
    files = { ["in"] = file },
    steps = { { "sh", "-c", script, box.folder } },
    outputs = { "out" },
  })
end

local function await_start(future)
  process.eventually(function()
    future:try(0.01)
    return disk.exists(box:path "started")
  end)
end

for how, remove in pairs(REMOVALS) do
  describe("when the cache is " .. how, function()
    before_each(function()
      box:setenv("KILN_JOBS", 1)
    end)

    it("running and queued jobs are run again, with the artifacts that they stage", function()
      local staged = store.text(3):file()
      local futures = { gated "1", gated "2", gated(staged) }
      await_start(futures[1])
      remove()
      box:write("gate", "")
      for i, future in ipairs(futures) do
        assert.equal(tostring(i), future:wait():read())
      end
      assert.equal("cached", gated("2"):wait().outcome)
    end)

    it("a warm worker's jobs go on", function()
      local worker =
        box:write("worker.lua", 'require("kiln").serve(function(word) io.write(word) end)')
      local function ask(word)
        local steps = { { word, warm = true, stdout = "out" } }
        local plan =
          { worker = { kiln.program, "run", worker }, steps = steps, outputs = { "out" } }
        return kiln.build("command", plan):read()
      end
      box:setenv("KILN_IDLE", 30)
      assert.equal("one", ask "one")
      remove()
      assert.same({ "two", "three" }, { ask "two", ask "three" })
    end)
  end)
end
