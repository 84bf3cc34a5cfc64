-- Property tests: whatever the history, kiln gives what the bare compiler gives, and changes that
-- cannot matter hit.
local probe = require "support.probe"
local seeds = require "support.seeds"

local box = require "support.sandbox"(before_each, after_each)

local SCRIPT = [[require("support.history").run { seed = %d, steps = %d, client = %q, twin = %s }]]

local seed = seeds.of(0)

for _, setting in ipairs {
  { name = "watched", steps = 16 },
  { name = "with watching turned off", env = { KILN_WATCH = 0 }, steps = 12 },
  { name = "where watching is impossible", wrapper = probe.TRACED, steps = 6 },
} do
  describe(setting.name .. ", a random history", function()
    for _, anew in ipairs { false, true } do
      local function run(steps, twin)
        seed = seed + 1
        local script = SCRIPT:format(seed, steps, anew and "anew" or "here", twin)
        return function()
          box:run(script, setting)
        end
      end
      local place = anew and "across processes" or "in one process"
      it("is never stale " .. place, run(setting.steps, false))
      it("hits after harmless changes " .. place, run(setting.wrapper and 2 or 5, true))
    end
  end)
end

for _, client in ipairs { "compiler", "script" } do
  describe(("through kiln-cc and a %s, a random history"):format(client), function()
    local function run(steps, twin)
      seed = seed + 1
      local script = SCRIPT:format(seed, steps, client, twin)
      return function()
        box:run(script)
      end
    end
    it("is never stale", run(24, false))
    it("hits after harmless changes", run(5, true))
  end)
end
