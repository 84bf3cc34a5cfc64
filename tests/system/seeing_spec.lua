-- Tests the ways to see what a request does: dry runs, the verbose mode, kept scratch folders and
-- commands to paste. It also tests the option only_if_cached, and short timeouts.
local disk = require "support.disk"
local json = require "dkjson"
local kiln = require "kiln"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local function script(text, request)
  request = request or {}
  request.steps = { { "sh", "-c", text } }
  request.outputs = request.outputs or { "out" }
  return request
end

local function paste(command)
  return box:spawn({ "sh", "-c", command }, { env = { TMPDIR = box.folder } }):wait()
end

kiln.backend {
  name = "staged",
  options = { text = { type = "string" }, hands_over = { type = "boolean" } },
  plan = function(request)
    local first = kiln.submit("command", script("echo " .. request.text .. " > out"))
    if request.hands_over then return first end
    local files = { first = first:wait():file() }
    return { files = files, steps = { { "rev", "first", stdout = "out" } }, outputs = { "out" } }
  end,
}

describe("a dry run", function()
  it("builds nothing, and has the key and commands of the later artifact", function()
    box:setenv("TOKEN", "hush")
    local request = {
      name = "copy",
      files = { ["a b"] = "text" },
      steps = { { "cat", stdin = "a b", stdout = "out" } },
      outputs = { "out" },
      env = { "TOKEN", GIVEN = 1 },
    }
    local plan = kiln.plan("command", request)
    assert.same({ false, { ["a b"] = "text" } }, { plan.cached, plan.files })
    assert.same({ "cat < 'a b' > out" }, plan.commands)
    assert.matches('would miss.*a b %(4 bytes%).*GIVEN=1.*TOKEN="%$TOKEN".*cat <', plan.text)
    assert.not_matches("hush", json.encode(plan))
    for _, outcome in ipairs { "compiled", "cached" } do
      local artifact = kiln.build("command", request)
      assert.same({ outcome, plan.key }, { artifact.outcome, artifact.key })
      assert.same(plan.commands, artifact:commands())
    end
    assert.same(plan.commands, kiln.find(plan.key):commands())
    assert.matches("command +cat < 'a b' > out", box:kiln("cache", "show", "copy").stdout)
    assert.is_true(kiln.plan("command", request).cached)
  end)

  it("shows a stage that is not built, and then what follows it", function()
    local plan = kiln.plan("staged", { text = "abc" })
    assert.same({ "command", "staged" }, { plan.backend, plan.stage_of })
    local first = kiln.build("command", script "echo abc > out")
    assert.same({ "compiled", plan.key }, { first.outcome, first.key })
    plan = kiln.plan("staged", { text = "abc" })
    assert.same({ { "rev", "first" } }, plan.steps)
    assert.same({ "first" }, kiln.util.sorted_keys(plan.artifacts))
    assert.equal(first.key, kiln.plan("staged", { text = "abc", hands_over = true }).key)
  end)

  it("is printed by the command, as text or as JSON that is the same each time", function()
    box:write("k.c", "int k;")
    local words = { "build", "c", "k.c", "-s", "flags=-DA=a b", "--dry-run" }
    assert.matches("would miss.*steps +gcc .* '%-DA=a b'", box:kiln(unpack(words)).stdout)
    table.insert(words, "--json")
    local report = box:kiln(unpack(words)).stdout
    assert.is_false(json.decode(report)[1].cached)
    for _ = 1, 3 do
      assert.equal(report, box:kiln(unpack(words)).stdout)
    end
  end)
end)

describe("the verbose mode", function()
  local function heard(settings, request, on_line)
    local lines = {}
    local stop = kiln.on("verbose", function(line)
      table.insert(lines, (line.message:gsub("in [%d.]+ s", "in N s")))
      if on_line then on_line(line.message) end
    end)
    settings.verbose = true
    kiln.config.patch(settings, kiln.submit, "command", request):try()
    stop()
    return lines
  end

  for _, route in ipairs { "locally", "through a remote" } do
    it("tells output while the step still runs " .. route, function()
      local settings = { remote = route ~= "locally" and "file://" .. box:path "remote" or nil }
      local text = "echo ready; until [ -e $GO ]; do sleep 0.01; done; printf done; : > out"
      local request = script(text, { name = "n", env = { GO = box:path "go" }, timeout = 60 })
      local lines = heard(settings, request, function(message)
        if message == "[n] ready" then box:write("go", "") end
      end)
      local command = ("[n] $ sh -c '%s'"):format(text)
      assert.same({ command, "[n] ready", "[n] done", "[n] built in N s" }, lines)
    end)
  end

  it("masks a secret that is printed in two pieces", function()
    box:setenv("TOKEN", "top%secret")
    local text = 'printf %.3s "$TOKEN"; sleep 0.1; echo "${TOKEN#???}"; exit 1'
    local lines = heard({ secret_env = { "TOKEN" } }, script(text, { name = "n" }))
    assert.same({ "[n] ***", "[n] failed" }, { unpack(lines, 2) })
  end)

  it("prints to standard error, and costs no hit", function()
    box:write("k.c", "#warning careful\nint k;")
    local shown = box:kiln("build", "c", "k.c", "-v").stderr
    assert.matches("^%[k%.c%] %$ .*%[k%.c%] [^\n]*careful.*%[k%.c%] built in [^\n]*\n$", shown)
    assert.matches("^cached", box:kiln("build", "c", "k.c").stdout)
    assert.matches("^%[k%.c%] found in the cache", box:kiln("build", "c", "k.c", "-v").stderr)
  end)
end)

describe("keep_scratch", function()
  local function keeping(request)
    return kiln.config.patch({ keep_scratch = "kept" }, kiln.submit, "command", request):try()
  end

  it("builds even what is cached, and keeps all that the steps wrote", function()
    local request = script "mkdir d; echo a > d/a; ln -s / root; echo h > $HOME/h; echo o > out"
    local first = kiln.build("command", request)
    local artifact = assert(keeping(request))
    assert.same(
      { "compiled", first.key, "o\n" },
      { artifact.outcome, artifact.key, artifact:read() }
    )
    local found = process.run { "find", artifact.scratch, "!", "-type", "d", "-printf", "%P %y\n" }
    for _, line in ipairs { "work/d/a f", "work/root l", "work/out f", "home/h f" } do
      assert.matches(line, found, 1, true)
    end
    assert.matches(artifact.scratch, box.warnings[1], 1, true)
    assert.equal("cached", kiln.build("command", request).outcome)
  end)

  it("keeps a failure's folder, even if the failure is cached", function()
    local request = script("echo half > part; exit 1", { side_outputs = true })
    box.failure(kiln.build, "command", request)
    local _, failure = keeping(request)
    assert.equal("half\n", disk.read(failure.scratch .. "/work/part"))
  end)

  it("names the cause if it cannot make its folder", function()
    box:write("kept", "")
    assert.matches("cannot make a folder in .*/kept", select(2, keeping(script ": > out")).message)
  end)
end)

it("a missing output's error lists what was written", function()
  local function message(text)
    local request = script(text, { files = { source = "" }, outputs = { "a", "out" } })
    return box.failure(kiln.build, "command", request).message
  end
  assert.matches("output out; they wrote a, d/out$", message "mkdir d; touch a d/out")
  assert.matches("output a; they wrote nothing$", message ":")
  assert.matches("they wrote 1, 10, .* and 18 more$", message "touch $(seq 30)")
end)

describe("a failure's command", function()
  for _, cache in ipairs { "true", "false" } do
    it("is short, and works after the process has ended, with cache = " .. cache, function()
      local command = box:run(
        [[io.write(select(2, kiln.submit("command", {
          files = { big = ("\0x"):rep(50000) },
          steps = { { "echo", ("word "):rep(500), stdout = "d/words" },
            { "wc", "-c", "../big", "words", "absent", cwd = "d" } },
          outputs = {},
        }):try()).command)]],
        { env = { KILN_CACHE = cache, KILN_KEEP_SCRATCH = cache == "false" and "kept" or nil } }
      )
      assert.is_true(#command < #box.folder + 70, command)
      local pasted = paste(command)
      assert.equal(1, pasted.status)
      assert.matches("100000 ../big%s+2501 words", pasted.stdout)
      box:setenv("TMPDIR", box.folder)
      box:kiln("cache", "clear")
      assert.equal(cache == "false", not not disk.exists(command:match "/.*"))
    end)
  end

  it("gives way to advice, if it is long and nothing may be saved", function()
    local request = script("exit 1", { files = { big = ("x"):rep(2000) } })
    local _, failure = kiln.config.patch({ cache = false }, kiln.submit, "command", request):try()
    assert.is_nil(failure.command)
    assert.matches("set keep_scratch%)$", failure.message)
  end)

  it("finds the caller's files, and writes nothing beside its own folder", function()
    box:write("above", "found\n")
    disk.make_folder(box:path "temporary")
    require("support.posix").unistd.chdir(disk.make_folder(box:path "here"))
    local request = script("cat ../above; exit 1", { side_outputs = true })
    local command = box.failure(kiln.build, "command", request).command
    local pasted = box:spawn({ "sh", "-c", command }, { env = { TMPDIR = box:path "temporary" } })
    assert.equal("found\n", pasted:wait().stdout)
    assert.equal(1, #disk.list(box:path "temporary"))
  end)

  it("gives the tool its caches", function()
    local caches = { a = { env = "A" }, b = { link = "b" } }
    local request = script('test -d "$A" && test -d b && exit 7', { caches = caches })
    assert.equal(7, paste(box.failure(kiln.build, "command", request).command).status)
  end)

  it("passes a secret on without showing it", function()
    box:setenv("TOKEN", "hush")
    box:setenv("KILN_SECRET_ENV", "TOKEN")
    local command = box.failure(kiln.build, "command", script "echo $TOKEN; exit 1").command
    assert.not_matches("hush", box.commands { command = command })
    assert.equal("hush\n", paste(command).stdout)
  end)
end)

describe("only_if_cached", function()
  it("builds neither a request nor its stages, and leaves other requests alone", function()
    local misses = kiln.stats().misses
    local failure = box.failure(kiln.build, "staged", { text = "xy", only_if_cached = true })
    assert.same({ "miss", misses }, { failure.kind, kiln.stats().misses })
    assert.matches("only_if_cached$", failure.message)
    local built = kiln.build("staged", { text = "xy", only_if_cached = false })
    local found = kiln.build("staged", { text = "xy", only_if_cached = true })
    assert.same({ "compiled", "cached", built.key }, { built.outcome, found.outcome, found.key })
  end)

  it("takes what a remote cache or a bundle has", function()
    local ask =
      [[io.write(kiln.build("c", { source = "int n;", only_if_cached = arg[1] == "only" }).outcome)]]
    local function on(node, env, word)
      env.KILN_CACHE_DIR = box:path(node)
      return box:run(ask, { env = env, arguments = { word } })
    end
    local url = "file://" .. box:path "remote"
    assert.equal("compiled", on("a", { KILN_REMOTE = url }))
    assert.equal("remote", on("b", { KILN_REMOTE = url }, "only"))
    local file = box:write("ask.lua", 'kiln = require "kiln" ' .. ask)
    assert.equal(0, box:kiln("bundle", "record", "b.kiln", "--", disk.kiln, "run", file).status)
    assert.equal("bundled", on("c", { KILN_BUNDLE = box:path "b.kiln" }, "only"))
  end)
end)

it("a short timeout is kept", function()
  for i = 1, 5 do
    local request = script("sleep 0.02; : > out", { timeout = 0.002, env = { N = i } })
    assert.equal("timeout", box.failure(kiln.build, "command", request).kind)
  end
end)
