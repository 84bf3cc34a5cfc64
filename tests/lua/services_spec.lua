-- Tests kiln.run, the command and lua backends, statistics and events.
local disk = require "support.disk"
local json = require "dkjson"
local kiln = require "kiln"

local box = require "support.sandbox"(before_each, after_each)

describe("kiln.run", function()
  it("gives status and both outputs, in the caller's folder and environment, each time", function()
    box:setenv("MINE", "yes")
    for count = 1, 2 do
      local script = 'echo >> runs; cat; echo "$MINE $GIVEN"; echo bad >&2; exit 3'
      local ran = kiln.run { "sh", "-c", script, stdin = "in\0", env = { GIVEN = 1 } }
      assert.same({ status = 3, stdout = "in\0yes 1\n", stderr = "bad\n" }, ran)
      assert.equal(count, #disk.read(box:path "runs"))
    end
    assert.same({}, disk.list(box.cache .. "/v1/objects"))
    assert.equal("/usr\n", kiln.run({ "pwd", cwd = "/usr" }).stdout)
  end)

  it("reports a signal as a shell does, and runs the program only once", function()
    assert.equal(137, kiln.run({ "sh", "-c", "echo >> runs; kill -9 $$" }).status)
    assert.equal("\n", disk.read(box:path "runs"))
  end)

  it("raises an error if it cannot run it to its end", function()
    assert.equal("toolchain", box.failure(kiln.run, { "no-such-program" }).kind)
    assert.equal("timeout", box.failure(kiln.run, { "sleep", 100, timeout = 0.1 }).kind)
    assert.matches(
      "cannot enter /nowhere",
      box.failure(kiln.run, { "true", cwd = "/nowhere" }).message
    )
    assert.matches("list of arguments", box.failure(kiln.run, "ls -l").message)
  end)

  it("runs in parallel from tasks", function()
    box:setenv("KILN_JOBS", 2)
    box:setenv("KILN_MEMORY", "100G")
    local function meet(mine, other)
      return kiln.run {
        "sh",
        "-c",
        ': > "$0"; until [ -e "$1" ]; do sleep 0.01; done',
        mine,
        other,
        timeout = 60,
      }
    end
    assert.equal(2, #kiln.wait { kiln.task(meet, "a", "b"), kiln.task(meet, "b", "a") })
  end)
end)

describe("the command backend", function()
  it("may keep a step's status, and run it in a folder", function()
    local plan = {
      files = { ["sub/in"] = "text" },
      steps = { { "sh", "-c", "cat in; exit 4", cwd = "sub", stdout = "out", status = "status" } },
      outputs = { "out", "status" },
    }
    local artifact = kiln.build("command", plan)
    assert.same(
      { "text", "4\n" },
      { disk.read(artifact:path()), disk.read(artifact:path "status") }
    )
    assert.equal("cached", kiln.build("command", plan).outcome)
  end)

  it("passes on the failure of a future that it stages", function()
    local files = { object = kiln.submit("c", { source = "oops", output = "object" }) }
    assert.equal(
      "compile",
      box.failure(kiln.build, "command", { files = files, steps = {}, outputs = {} }).kind
    )
  end)
end)

describe("the lua backend", function()
  local COUNTER = "local n = START or 0\nreturn function() n = n + 1 return n end"

  it("shares a module, unless it is given values", function()
    local shared = kiln.load("lua", { source = COUNTER })
    assert.same({ 1, 2 }, { shared(), kiln.load("lua", { source = COUNTER })() })
    assert.equal(11, kiln.load("lua", { source = COUNTER, values = { START = 10 } })())
    assert.equal(11, kiln.load("lua", { source = COUNTER, values = { START = 10 } })())
    assert.equal(1, kiln.load("lua", { source = "leaked = 1" }).leaked)
    assert.is_nil(rawget(_G, "leaked"))
  end)

  it("reloads by key in another process, line map and all", function()
    local lines = { [2] = "generator.lua:70", [4] = "other.lua:9" }
    local key =
      kiln.build("lua", { source = "return function()\n\n  error(WORD)\nend", lines = lines }).key
    local script = 'kiln.load("lua", { key = ..., values = { WORD = "boom" } })()'
    local failed = box:start(script, { arguments = { key } }):wait()
    assert.matches(
      "^generator.lua:70 %(generated line 3%): boom\nstack traceback:\n\tgenerator.lua:70",
      failed.stderr
    )
    assert.matches(
      "no module in the cache",
      box.failure(kiln.load, "lua", { key = ("0"):rep(32) }).message
    )
  end)

  it("maps the line of a syntax error", function()
    local failure =
      box.failure(kiln.build, "lua", { source = "\nlocal %s", lines = { [2] = "gen.lua:5" } })
    assert.equal("compile", failure.kind)
    assert.matches("^gen.lua:5 .*near '%%'", failure.message)
  end)
end)

describe("an event", function()
  local WORK = [[
    local function sleeper(name, seconds)
      return kiln.submit("command", { name = name, steps = { { "sleep", seconds } }, outputs = {} })
    end
    kiln.wait { sleeper("quick", 0), sleeper('slow "\255one"', 0.5), sleeper("middling", 0.01) }
    sleeper("again", 0.5):wait()
    kiln.submit("c", { name = "broken", source = "oops" }):try()
    kiln.load("lua", { source = "return 1" })
    kiln.memo("k", os.clock)
  ]]

  it("is counted", function()
    local stats = json.decode(box:run(WORK .. 'print(require("dkjson").encode(kiln.stats()))'))
    assert.same(
      { 1, 5, 4, 1, 1 },
      { stats.hits, stats.misses, stats.compiles, stats.failures, stats.memo.miss }
    )
    assert.is_true(stats.time_saved >= 0.5 and stats.time_spent > stats.time_saved)
    for i = 2, 5 do
      assert.is_true(stats.slowest[i - 1].seconds >= stats.slowest[i].seconds)
    end
  end)

  it("reaches listeners until they stop, and their errors harm nothing", function()
    local heard, stops = {}, { kiln.on("compile", error) }
    for _, event in ipairs { "miss", "compile", "hit", "load", "failure" } do
      stops[#stops + 1] = kiln.on(event, function(details)
        heard[#heard + 1] = event .. " " .. details.name
      end)
    end
    kiln.build("c", { name = "a", source = "int a;" })
    kiln.load("c", { name = "a", source = "int a;" })
    kiln.submit("c", { name = "c", source = "oops" }):try()
    for _, stop in ipairs(stops) do
      stop()
    end
    kiln.build("c", { name = "d", source = "int a;" })
    assert.same({ "miss a", "compile a", "hit a", "load a", "miss c", "failure c" }, heard)
    assert.matches("a compile listener failed", box.warnings[1])
    assert.matches("did you mean 'compile'", box.failure(kiln.on, "compiled", print).message)
  end)

  it(
    "is traced as JSON, with slices that never overlap in a lane, even if the host dies",
    function()
      local env = { KILN_TRACE = "trace-%p.json", KILN_JOBS = 2 }
      local host = box
        :start(WORK .. 'process.signal(require("posix.unistd").getpid(), "KILL")', { env = env })
        :wait()
      local text = disk.read(box:path(("trace-%d.json"):format(host.pid)))
      local slices, ends = {}, {}
      for _, event in ipairs(json.decode(text).traceEvents) do
        if event.ph == "X" then
          assert.is_true(event.ts >= (ends[event.tid] or 0))
          slices[event.name], ends[event.tid] = event.dur, event.ts + event.dur - 1
        end
      end
      assert.is_true(
        slices['slow "\239\191\189one"'] >= 5e5 and slices.broken > 0 and not slices.again
      )
    end
  )

  it("is shown as a bar on a terminal, and nowhere else", function()
    local terminal = box:write("terminal", '#!/bin/sh\nexec script -qec "$*" /dev/null')
    local shown = box:run(WORK, { wrapper = { terminal }, env = { TERM = "xterm" } })
    assert.matches("kiln %[[#.]+%] %d/3", shown)
    assert.equal("\r\27[K", shown:sub(-4))
    assert.equal(
      "",
      box:run(WORK, { wrapper = { terminal }, env = { KILN_PROGRESS = "no", KILN_SALT = 1 } })
    )
    assert.equal("", box:start(WORK, { env = { KILN_SALT = 2 } }):wait().stderr)
  end)
end)
