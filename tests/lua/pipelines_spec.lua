-- Tests requests that use the results of other requests, and the ways to watch them.
local disk = require "support.disk"
local json = require "dkjson"
local kiln = require "kiln"

local box = require "support.sandbox"(before_each, after_each)

--- Submits a generator whose one output has this name and text. `salt` changes only its key.
local function generate(name, text, salt)
  return kiln.submit("command", {
    files = { text = text, salt = salt },
    steps = { { "cp", "text", name } },
    outputs = { name },
  })
end

local function broken(name)
  return kiln.submit("c", { name = name, source = "int x = no_" .. name .. ";", output = "object" })
end

local function count(text, pattern)
  return select(2, text:gsub(pattern, ""))
end

describe("an artifact as a source", function()
  local TEXT = "int f(void) { return 7; }"

  it("may be a future, an artifact or an output, and only its text and name count", function()
    local function build(source)
      return kiln.build("c", { source = source, functions = { f = "int (void)" } })
    end
    local first = build(generate("seven.c", TEXT))
    assert.equal(7, first:load().f())
    assert.equal("seven.c", first.name)
    assert.equal("cached", build(generate("seven.c", TEXT, "a"):wait()).outcome)
    assert.equal("cached", build(generate("seven.c", TEXT, "b"):wait():file "seven.c").outcome)
    assert.same({}, kiln.explain("c", { source = generate("seven.c", TEXT) }))
    assert.equal(8, build(generate("seven.c", (TEXT:gsub("7", "8")))):load().f())
  end)

  it("works in any backend that takes text", function()
    assert.equal(3, kiln.load("lua", { source = generate("three.lua", "return 3") }))
  end)

  it("is replayed by a memo", function()
    local function remembered()
      return kiln.memo("seven", function()
        return kiln.build("lua", { source = generate("seven.lua", "return 7") })
      end)
    end
    remembered()
    local artifact, report = remembered()
    assert.equal("hit", report.outcome)
    assert.equal(7, artifact:load())
  end)

  it("is served from a bundle", function()
    local script = box:write(
      "program.lua",
      [[local kiln = require "kiln"
      local steps = { { "echo", "return 5", stdout = "five.lua" } }
      local made = kiln.submit("command", { steps = steps, outputs = { "five.lua" } })
      local artifact = kiln.build("lua", { source = made })
      print(artifact.outcome, artifact:load())]]
    )
    local recorded = box:kiln("bundle", "record", "b.kiln", "--", disk.kiln, "run", script)
    assert.equal(0, recorded.status, recorded.stderr)
    local env = { KILN_BUNDLE = "b.kiln", KILN_CACHE_DIR = box:path "empty" }
    assert.equal("bundled\t5", box:spawn({ disk.kiln, "run", script }, { env = env }):output())
  end)

  it("is refused, with the reason, where it cannot be one", function()
    local as_file = box.failure(kiln.submit, "c", { file = generate("a.c", TEXT) })
    assert.matches("give an artifact as 'source'", as_file.message)
    local no_artifact = box.failure(kiln.build, "c", { source = kiln.task(os.time) })
    assert.matches("'source' is a future whose result is not an artifact", no_artifact.message)
  end)
end)

describe("a failed stage", function()
  it("reports every error once, through later stages too", function()
    local one, two, three = broken "one", broken "two", broken "three"
    local link = kiln.submit("c", { objects = { one, two } })
    local last =
      kiln.submit("command", { files = { a = link, b = one, c = three }, steps = {}, outputs = {} })

    local _, failure = link:try()
    assert.equal("compile", failure.kind)
    assert.matches(
      "'one' failed.*'two' failed.*2 errors in all\nto repeat the first",
      tostring(failure)
    )
    assert.matches("no_two", failure.errors.objects[2].log)
    _, failure = last:try()
    assert.equal(3, #failure.all)
    for _, name in ipairs { "one", "two", "three" } do
      assert.equal(1, count(failure.message, "'" .. name .. "' failed"))
    end
    assert.matches("no_one.*no_two", box.failure(kiln.wait, { one, two }).message)
  end)

  it("reports a failed source beside a failed object, and a lone error as it is", function()
    local one, two = broken "one", broken "two"
    assert.equal(2, #box.failure(kiln.build, "c", { source = one, objects = { two } }).all)
    assert.equal(select(2, one:try()), box.failure(kiln.build, "c", { objects = { one, one } }))
  end)
end)

describe("the progress bar", function()
  --- Runs a script on a terminal. Its job `slow` ends once the terminal has shown the text.
  local function run_until_shown(text, script)
    local terminal = box:write("terminal", '#!/bin/sh\nexec script -qefc "$*" /dev/null')
    local jobs = [[
      kiln.on("warning", function() end)
      local wait = "until [ -e " .. kiln.files.absolute "gate" .. " ]; do sleep 0.05; done"
      local slow = { name = "slow", steps = { { "sh", "-c", wait .. "; : >out" } }, outputs = { "out" } }
    ]]
    local host = box:start(jobs .. script, { wrapper = { terminal }, env = { TERM = "xterm" } })
    require("support.jobs").await_text(host, text)
    box:write("gate", "")
    return host:output()
  end

  it("counts and names the earlier stages of the one request that is waited for", function()
    local shown = run_until_shown(
      "1/2 slow",
      [[local quick = kiln.submit("command", { files = { a = "" }, steps = {}, outputs = { "a" } })
      local files = { quick = quick, slow = kiln.submit("command", slow) }
      kiln.build("command", { files = files, steps = {}, outputs = {} })
      io.write "done"]]
    )
    assert.matches("\r\27%[Kdone$", shown)
  end)

  it("names a program that kiln.run waits for", function()
    run_until_shown("0/1 sh", [[kiln.run { "sh", "-c", wait }]])
  end)

  it("fits on a line whatever the names are, and is erased when a wait times out", function()
    local shown = run_until_shown(
      "timed out",
      [[slow.name = "a\nb" .. ("é"):rep(100)
      local future = kiln.submit("command", slow)
      while not disk.exists "gate" do
        local drawn, display = false, require("kiln.async.progress").display
        local draw = display.draw
        display.draw = function(text) drawn = true draw(text) end
        future:try(0.5)
        if drawn then io.stderr:write "timed out" end
      end]]
    )
    local line = shown:match "(kiln %[[^\r]*)\r\27%[Ktimed out"
    assert.equal("kiln [....................] 0/1 a b...", (line:gsub("é", "")))
    assert.is_true(#line <= 70)
  end)
end)

describe("the trace", function()
  it("has an arrow to each job from each job whose artifact it used", function()
    box:run(
      [[local function stage(name, files)
        local steps = { { "echo", name, stdout = "out" } }
        return kiln.submit("command", { name = name, files = files, steps = steps, outputs = { "out" } })
      end
      local a, b = stage("a", {}), stage("b", {})
      kiln.build("lua", { name = "d", source = stage("return", { a = a, b = b:wait():file() }) })]],
      { env = { KILN_TRACE = "trace.json" } }
    )
    local events = json.decode(disk.read "trace.json").traceEvents
    local function slice_at(place)
      for _, event in ipairs(events) do
        local is_in_lane = event.ph == "X" and event.tid == place.tid
        if is_in_lane and event.ts <= place.ts and place.ts <= event.ts + event.dur then
          return event.name
        end
      end
    end
    local arrows = {}
    for _, event in ipairs(events) do
      if event.ph == "s" then arrows[event.id] = slice_at(event) end
      if event.ph == "f" then arrows[event.id] = arrows[event.id] .. ">" .. slice_at(event) end
    end
    table.sort(arrows)
    assert.same({ "a>return", "b>return", "return>d" }, arrows)
  end)
end)
