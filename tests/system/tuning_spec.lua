-- Tests what tuning stores: across processes, edits and eviction, and from one cache to another.
local disk = require "support.disk"
local json = require "dkjson"
local kiln = require "kiln"

local box = require "support.sandbox"(before_each, after_each)

local PRELUDE = [[
  tuning = require "support.tuning"
  function tell(result)
    print(result.outcome, result.winner.name, result.trials .. " trials", kiln.stats().compiles .. " compiles")
  end ]]

local function run(script, env)
  return (box:run(PRELUDE .. script, { env = env }):gsub("\t", ", "))
end

local function failing(script, env)
  return box:start(PRELUDE .. script, { env = env }):wait().stderr
end

local TWO = "tell(tuning.run { NAP = { 20, 0 } })"
local NEVER = { KILN_TUNE = "never" }

describe("stored timings", function()
  it("make a repeat free, and a new candidate cost only itself", function()
    local ten = "tell(tuning.run { NAP = { 0, 11, 12, 13, 14, 15, 16, 17, 18, 19 %s } })"
    assert.equal("tuned, double NAP=0, 10 trials, 10 compiles", run(ten:format ""))
    assert.equal("recalled, double NAP=0, 0 trials, 0 compiles", run(ten:format ""))
    assert.equal("tuned, double NAP=0, 1 trials, 1 compiles", run(ten:format ", 20"))
  end)

  it("make a repeat start no process, with losers and a budget too", function()
    local script =
      [[local result = tuning.run({ HOW = { 1, 2, 5, 0 }, NAP = { 0, 1, 2 } }, { budget = { seconds = 0 } })
      print(#result.rows, result.rows[#result.rows].reason, #process.children(require("kiln.base.core").pid()))]]
    local first = run(script)
    assert.equal(first:gsub("1$", "0"), run(script))
  end)

  it("are taken again for those that were dropped behind a candidate that has gone", function()
    local script = "print(tuning.run({ NAP = { %s 20, 200 } }).winner.status)"
    run(script:format "0,")
    assert.equal("timed", run(script:format ""))
  end)

  it("outlive the code", function()
    run(TWO)
    box:kiln("cache", "clear"):output()
    assert.equal("recalled, double NAP=0, 0 trials, 2 compiles", run(TWO))
  end)

  it("are for one problem and one number of threads", function()
    run(TWO)
    assert.matches(
      "2 trials",
      run "local spec = tuning.spec { NAP = { 20, 0 } } spec.arguments.n = 32 tell(kiln.tune(spec))"
    )
    assert.matches("2 trials", run(TWO, { OMP_NUM_THREADS = 1 }))
  end)

  it("go stale with an edit to a header, for the candidates that it changes", function()
    local script = [[
      local kernel = tuning.kernel { header = '#include "nap.h"', include_dirs = { "." },
        source = "usleep(LENGTH(NAP)); *y = *x;" }
      local family = { kernel = kernel, grid = 1, space = { NAP = { 1, 2 } } }
      tell(tuning.run(nil, { reference = false, candidates = { family } }))]]
    box:write("nap.h", "#include <unistd.h>\n#define LENGTH(n) (n == 1 ? 10000 : 50000)")
    assert.matches("NAP=1, 2 trials", run(script))
    box:write("nap.h", "#include <unistd.h>\n#define LENGTH(n) (n == 1 ? 10000 : 1)")
    assert.matches("NAP=2, 1 trials", run(script))
  end)

  it("go stale with an edit to a grid, a tolerance or the reference", function()
    run(TWO)
    local edited = "local spec = tuning.spec { NAP = { 20, 0 } } %s tell(kiln.tune(spec))"
    assert.matches("every candidate lost", failing(edited:format "spec.candidates[1].grid = 0"))
    assert.matches("2 trials", run(edited:format "spec.tolerance = 0.5"))
    assert.matches(
      "every candidate lost",
      failing(edited:format "function spec.reference(a) a.y:pointer()[0] = 9 end")
    )
  end)

  it("go stale with an edit to what a function requires, loads or calls", function()
    local script = [[
      local kernel = tuning.kernel { header = '#include "by.h"', include_dirs = { "." },
        source = "while (n--) y[n] = BY * x[n];" }
      local function dawdle() local start = os.clock() repeat until os.clock() > start + 0.01 end
      local result = tuning.run(nil, { candidates = {
        { name = "module", call = function(a) dawdle() require "edited"(a) end },
        { name = "kernel", call = function(a) dawdle() kernel[1](a.x, a.y, a.n) end },
        { name = "steady", call = tuning.reference } } })
      local statuses = tuning.by_name(result.rows, "status")
      print(result.trials, statuses.module == "wrong", statuses.kernel == "wrong")]]
    box:write("edited.lua", "return require('support.tuning').reference")
    box:write("by.h", "#define BY 2")
    assert.equal("3, false, false", run(script))
    assert.equal("0, false, false", run(script))
    box:write("edited.lua", "return function() end")
    assert.equal("1, true, false", run(script))
    box:write("by.h", "#define BY 3")
    assert.equal("1, true, true", run(script))
  end)

  it("do not hold a hang against a candidate that is given longer", function()
    local script = "tell(tuning.run({ NAP = { 0, 400 } }, { timeout = %s }))"
    run(script:format(0.2))
    assert.matches("1 trials", run(script:format(5)))
  end)

  it("survive damage to their logs", function()
    run(TWO)
    for _, kind in ipairs { "timings", "winners" } do
      local path = disk.list(box.cache .. "/v1/logs/" .. kind)[1]
      disk.write(path, disk.read(path):sub(1, -9))
    end
    assert.equal("tuned, double NAP=0, 1 trials, 0 compiles", run(TWO))
    assert.matches("^recalled", run(TWO))
  end)

  it("are neither used nor kept with caching off", function()
    for _ = 1, 2 do
      assert.matches(
        "^tuned, double NAP=0, 2 trials",
        run(TWO, { KILN_CACHE = "false", TMPDIR = box.folder })
      )
    end
    assert.same({}, kiln.winners.list())
  end)
end)

describe("winners", function()
  it("are agreed on by processes that tune at once, and would each choose another", function()
    local hosts = {}
    for i = 1, 3 do
      hosts[i] = box:start(
        PRELUDE
          .. [[
        local function call(a, p)
          if p.RANK ~= os.getenv "RANK" then process.sleep(0.02) end
          tuning.reference(a)
        end
        local function together(search)
          disk.write("./ready" .. os.getenv "RANK", "")
          for rank = 1, 3 do process.eventually(function() return disk.exists("ready" .. rank) end) end
          search.measure(search.candidates)
        end
        local family = { call = call, space = { RANK = { "1", "2", "3" } } }
        print(tuning.run(nil, { strategy = together, candidates = { family } }).winner.name)]],
        { env = { RANK = i } }
      )
    end
    for _, host in ipairs(hosts) do
      assert.equal(host:output(), kiln.winners.list()[1].winner)
    end
  end)

  it("are only looked up when the setting tune is never", function()
    assert.matches("tune is never; and it has no stored winner", failing(TWO, NEVER))
    run(TWO)
    assert.equal(
      "recalled, double NAP=0, 0 trials, 0 compiles",
      run("tell(tuning.run { NAP = { 5, 0, 6 } })", NEVER)
    )
    assert.matches(
      "'double NAP=0' is no longer a candidate",
      failing("tuning.run { NAP = { 5 } }", NEVER)
    )
    assert.matches(
      "verified in another way",
      failing("tuning.run({ NAP = { 0 } }, { tolerance = 0 })", NEVER)
    )
    assert.matches("has changed since", failing("tuning.SOURCE = '*y = 1;' " .. TWO, NEVER))
  end)

  it("are listed, pinned, unpinned and forgotten", function()
    run(TWO)
    assert.matches(
      "^%x+  doubling %(n=64 .*%): double NAP=0, [%d.]+ [nu]s$",
      box:kiln("tune", "list"):output()
    )
    local key = json.decode(box:kiln("tune", "list", "--json"):output())[1].key
    assert.equal("pin: 1 winner", box:kiln("tune", "pin", key:sub(1, 8), "double NAP=7"):output())
    assert.equal(
      "pinned, double NAP=7, 0 trials, 1 compiles",
      run "tell(tuning.run { NAP = { 20, 0, 7 } })"
    )
    assert.matches("pinned winner 'double NAP=7' is no candidate", failing(TWO))
    kiln.winners.unpin "doubling"
    assert.equal("tuned, double NAP=0, 0 trials, 0 compiles", run(TWO))
    kiln.winners.forget "doubling"
    assert.same({}, kiln.winners.list())
    assert.matches("0 trials", run(TWO))
    box:kiln("tune", "clear"):output()
    assert.matches("2 trials", run(TWO))
    assert.matches(
      "no stored winner has the name or key 'other'",
      box:kiln("tune", "pin", "other").stderr
    )
  end)

  it("are not imported with a field of the wrong type", function()
    run(TWO)
    for field, value in pairs { pinned = "false", seconds = "0.1" } do
      local saved = json.decode(kiln.winners.export()) --[[@as table]]
      saved.winners[1][field] = value
      local failure = box.failure(kiln.winners.import, json.encode(saved))
      assert.matches("winner 1 has no proper '" .. field, failure.message)
    end
    assert.matches("'format' must be", box.failure(kiln.winners.import, '{"winners":[]}').message)
  end)

  it("are exported, and imported as Windows would save them", function()
    run(TWO)
    local text = box:kiln("tune", "export"):output()
    box:setenv("KILN_CACHE_DIR", box:path "other")
    for message, broken in pairs {
      ["as they were exported"] = text:sub(1, -20),
      ["no proper 'key'"] = text:gsub('"key":"%x+"', '"key":"../../x"'),
      ["UTF%-16"] = "\255\254{\0",
    } do
      assert.matches(message, box:kiln("tune", "import", box:write("bad.json", broken)).stderr)
    end
    box
      :kiln("tune", "import", box:write("winners.json", "\239\187\191" .. text:gsub("\n", "\r\n")))
      :output()
    assert.equal("recalled, double NAP=0, 0 trials, 1 compiles", run(TWO))
    assert.matches("^tuned", run("tuning.SOURCE = tuning.SOURCE .. 'usleep(1);' " .. TWO))
  end)
end)

it("a tuning session shows a bar on a terminal, and leaves no files behind", function()
  local script = box:write("bar.lua", 'require("support.tuning").run { NAP = { 100, 101 } }')
  local shown = box:spawn(
    { "script", "-qec", disk.kiln .. " run " .. script, "/dev/null" },
    { env = { TERM = "xterm" } }
  )
  assert.matches("kiln %[[#.]+%] %d/2", shown:output())
  assert.equal("", box:spawn({ "find", box.cache, "-name", "initial-*" }):output())
end)
