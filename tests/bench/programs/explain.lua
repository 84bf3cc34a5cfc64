-- explain [COUNT]: fills the cache with kernels, or gives the CPU seconds of explanations in it.
local json = require "dkjson"
local kiln = require "kiln"

local ROUNDS, BATCH = 10, 100

kiln.backend {
  name = "text",
  options = { text = { type = "string", required = true } },
  plan = function(request)
    return { files = { out = request.text }, steps = {}, outputs = { "out" } }
  end,
}

local function fill(count)
  for first = 1, count, BATCH do
    local futures = {}
    for i = first, math.min(first + BATCH - 1, count) do
      futures[#futures + 1] = kiln.submit("text", { text = "kernel " .. i })
    end
    kiln.wait(futures)
  end
end

local function seconds_of(action)
  local start = os.clock()
  for _ = 1, ROUNDS do
    action()
  end
  return (os.clock() - start) / ROUNDS
end

local function measure()
  local absent, latest = { text = "absent" }, kiln.build("text", { text = "latest" })
  kiln.config.compile = "never"
  return {
    ["a refused miss"] = seconds_of(function()
      assert(not kiln.submit("text", absent):try())
    end),
    ["kiln.explain"] = seconds_of(function()
      assert(kiln.explain("text", absent)[1])
    end),
    ["kiln explain KEY"] = seconds_of(function()
      require("kiln.front.cli.explain").past_builds(latest.key)
    end),
    ["artifact:explain"] = seconds_of(function()
      assert(latest:explain()[1])
    end),
  }
end

if arg[1] then fill(tonumber(arg[1])) end
print(json.encode(arg[1] and {} or measure()))
