-- A plan's tool caches and noise: with shell scripts as the tools, and then with real toolchains.
local disk = require "support.disk"
local json = require "dkjson"
local kiln = require "kiln"
local probe = require "support.probe"
local toolchains = require "support.toolchains"

local box = require "support.sandbox"(before_each, after_each)
local needing = toolchains.needing(it, pending)

local OWN = { tool = { env = "CACHE" } }
local SHARED = { tool = { env = "CACHE", shared = true } }
local COUNT = "echo >> $CACHE/runs; wc -l < $CACHE/runs"

--- Submits a shell script. `fields` are added to the request.
local function submit(script, fields)
  local request = { steps = { { "sh", "-c", script, stdout = "out" } }, outputs = { "out" } }
  for name, value in pairs(fields) do
    request[name] = value
  end
  return kiln.submit("command", request)
end

local function run(script, fields)
  return probe.report(submit(script, fields))
end

local runs = 0

--- Runs a script that no earlier request has had, with some tool caches.
local function run_anew(script, caches)
  runs = runs + 1
  return run(script .. " #" .. runs, { caches = caches })
end

local function stats()
  return json.decode(box:kiln("cache", "stats", "--json").stdout)
end

local function fill(kilobytes)
  return ("head -c %dK /dev/urandom >> $CACHE/data; "):format(kilobytes)
end

describe("a tool cache", function()
  it("persists, and is no input", function()
    assert.equal("1 compiled", run(COUNT, { caches = OWN }))
    assert.equal("2 compiled", run_anew(COUNT, OWN))
    assert.equal("1 cached", run(COUNT, { caches = OWN }))
    assert.same({}, box.warnings)
  end)

  it("is another folder for another name or salt", function()
    run_anew(COUNT, OWN)
    assert.equal("1 compiled", run_anew(COUNT, { other = OWN.tool }))
    assert.equal("1 compiled", kiln.config.patch({ salt = "new" }, run_anew, COUNT, OWN))
  end)

  it("hides no file that the tool reaches through it", function()
    local script = ("ln -sf %s $CACHE/link; cat $CACHE/link"):format(box:write("in", "1"))
    probe.notices(
      function()
        return run(script, { caches = OWN })
      end,
      1,
      function()
        box:write("in", "2")
      end,
      2
    )
  end)

  it("can be HOME, and replaces a variable that would be passed on", function()
    local home = { tool = { env = "HOME" } }
    box:setenv("KILN_PASS_ENV", "CACHE")
    box:setenv("CACHE", box.folder)
    run_anew("echo kept > ~/file", home)
    assert.equal("kept compiled", run_anew("cat $CACHE/file", OWN))
  end)

  it("can be a link, with outputs below it", function()
    local function build(text)
      local steps = { { "sh", "-c", ("echo %s >> a/target/list"):format(text) } }
      local caches = { tool = { link = "a/target" } }
      return kiln.build(
        "command",
        { steps = steps, outputs = { "a/target/list" }, caches = caches }
      )
    end
    local first = build "x"
    assert.equal("x\ny\n", build("y"):read())
    assert.equal("x\n", first:read())
  end)

  for title, case in pairs {
    ["is never used by two jobs at once"] = { OWN, "1 compiled" },
    ["is used by jobs that overlap, if it is shared"] = { SHARED, "2 compiled" },
  } do
    it(title, function()
      box:setenv("KILN_JOBS", 2)
      local gate = probe.gate():shut()
      local slow = submit(COUNT .. "; " .. gate.command, { caches = case[1] })
      gate:await(slow)
      assert.equal(case[2], run_anew(COUNT, case[1]))
      gate:open()
      assert.equal("1 compiled", probe.report(slow))
    end)
  end

  it("keeps a failure out of the cache, since it may be the cause", function()
    local script = "test ! -e $CACHE/damage && echo sound"
    run_anew(": > $CACHE/damage", OWN)
    assert.equal("compile error", run(script, { caches = OWN }))
    run_anew("rm $CACHE/damage", OWN)
    assert.equal("sound compiled", run(script, { caches = OWN }))
  end)

  it("counts towards the cache's size, and is cleared unless it is in use", function()
    run_anew(fill(300) .. COUNT, OWN)
    assert.is_true(stats().bytes >= 300 * 1024 and stats().tool_caches.tool >= 300 * 1024)
    local gate = probe.gate():shut()
    local slow = submit(gate.command .. "; " .. COUNT, { caches = OWN })
    gate:await(slow)
    assert.equal(0, box:kiln("cache", "clear").status)
    gate:open()
    assert.equal("2 compiled", probe.report(slow))
    assert.equal(0, box:kiln("cache", "verify").status)
    assert.equal("3 compiled", run_anew(COUNT, OWN))
    assert.equal(0, box:kiln("cache", "clear").status)
    assert.is_nil(stats().tool_caches)
    assert.equal("1 compiled", run_anew(COUNT, OWN))
  end)

  it("is evicted when it is the least recently used", function()
    box:setenv("KILN_MAX_SIZE", "1M")
    for i = 1, 6 do
      run_anew(fill(200), { ["tool" .. i] = OWN.tool })
    end
    local found = stats()
    assert.is_true(found.bytes <= 2 ^ 20)
    assert.is_nil(found.tool_caches.tool1)
    assert.is_number(found.tool_caches.tool6)
  end)

  it("is emptied when it outgrows its share", function()
    box:setenv("KILN_MAX_SIZE", "1M")
    assert.equal("1 compiled", run_anew(fill(300) .. COUNT, OWN))
    assert.is_nil(stats().tool_caches)
    assert.equal("1 compiled", run_anew(COUNT, OWN))
  end)

  it("takes no new job once it is too large, and is emptied by its last", function()
    box:setenv("KILN_MAX_SIZE", "1M")
    box:setenv("KILN_JOBS", 2)
    local gate = probe.gate():shut()
    local slow = submit(gate.command .. "; " .. COUNT, { caches = SHARED })
    gate:await(slow)
    assert.equal("1 compiled", run_anew(fill(300) .. COUNT, SHARED))
    assert.equal("1 compiled", run_anew(COUNT, SHARED))
    gate:open()
    assert.equal("2 compiled", probe.report(slow))
    assert.is_true(stats().tool_caches.tool < 100 * 1024)
  end)

  it("is declared with care", function()
    for message, fields in pairs {
      ["'1' is not a short, plain name"] = { caches = { "GOCACHE" } },
      ["'../a' is not a short, plain name"] = { caches = { ["../a"] = OWN.tool } },
      ["tool cache 'a' must be a table"] = { caches = { a = "GOCACHE" } },
      ["did you mean"] = { caches = { a = { env = "A", share = true } } },
      ["needs an env or a link"] = { caches = { a = {} } },
      ["cannot have 'A=1' as its variable"] = { caches = { a = { env = "A=1" } } },
      ["inside the scratch folder"] = { caches = { a = { link = "../a" } } },
      ["where the file t/x is staged"] = {
        caches = { a = { link = "t" } },
        files = { ["t/x"] = "" },
      },
      ["'tool' sets the variable CACHE"] = { caches = OWN, env = { CACHE = "/elsewhere" } },
      ["'b' sets the variable CACHE"] = { caches = { a = OWN.tool, b = OWN.tool } },
      ["needs a link, not an env"] = { caches = OWN, worker = { "true" } },
      ["cannot set up the tool cache b"] = { caches = { a = { link = "t" }, b = { link = "t" } } },
    } do
      local _, failure = submit("true", fields):try()
      assert.matches(message, tostring(failure), 1, true)
    end
  end)
end)

describe("noise", function()
  it("is no input, while its neighbours still are", function()
    box:write("real [1]/in", "1")
    probe.link("real [1]", box:path "link")
    local script = "cd %s/link; mkdir -p stats-$$/a; date +%%N >> log; cat log > /dev/null; cat in"
    probe.notices(
      function()
        return run(script:format(box.folder), { noise = { "link/stats-*/", "link/log" } })
      end,
      1,
      function()
        box:write("real [1]/in", "2")
      end,
      2
    )
  end)

  it("has a star that matches within one name", function()
    local script = "cat " .. box:write("a/b/log", "1")
    probe.notices(
      function()
        return run(script, { noise = "*/log" })
      end,
      1,
      function()
        box:write("a/b/log", "2")
      end,
      2
    )
  end)

  it("gives no hit to a plan that does not declare it", function()
    local script = "cat " .. box:write("in", "1")
    run(script, { noise = "in" })
    box:write("in", "2")
    assert.equal("1 cached", run(script, { noise = "in" }))
    local plain = submit(script, {})
    assert.equal("2 compiled", probe.report(plain))
    assert.matches("tool caches or noise changed", table.concat(plain:wait():explain()))
  end)

  it("is ignored in a warm worker too", function()
    local worker = box:write(
      "worker.lua",
      [[local log = ...
      local function note()
        local file = io.open(log, "a+")
        file:write "x"
        file:close()
      end
      note()
      require("kiln").serve(note)]]
    )
    local request = {
      worker = { disk.kiln, "run", worker, box:path "log" },
      steps = { { warm = true } },
      outputs = {},
      noise = "log",
    }
    kiln.build("command", request)
    assert.equal("cached", kiln.build("command", request).outcome)
    assert.equal("xx", disk.read(box:path "log"))
  end)
end)

describe("a real toolchain", function()
  before_each(function()
    box:setenv("PATH", toolchains.path)
    box:setenv("KILN_PLUGIN_PATH", disk.root .. "/examples/backends")
    box:setenv("KILN_JOBS", 2)
  end)

  --- Builds some requests at once, checks that each then hits, and returns the artifacts.
  local function build_all(backend, count, request_for)
    local futures = {}
    for i = 1, count do
      futures[i] = kiln.submit(backend, request_for(i))
    end
    local artifacts = kiln.wait(futures)
    for i = 1, count do
      assert.equal("cached", kiln.build(backend, request_for(i)).outcome)
    end
    return artifacts
  end

  needing "zig"("hits with zig, whose cache is kept", function()
    local artifacts = build_all("zig", 2, function(i)
      return {
        source = ("export fn f() i32 { return %d; }"):format(i),
        flags = { "-OReleaseFast", "-fstrip", "-fno-compiler-rt" },
        functions = { f = "int (void)" },
      }
    end)
    assert.same({ 1, 2 }, { artifacts[1]:load().f(), artifacts[2]:load().f() })
    assert.is_true(stats().tool_caches.zig > 2 ^ 20)
  end)

  needing "go"("sees an edit to a package that go did not compile again", function()
    box:write("shared/go.mod", "module shared\n")
    box:write("shared/shared.go", "package shared\nconst N = 1\n")
    local function build(number)
      return kiln.build("command", {
        files = {
          ["go.mod"] = "module k\nrequire shared v0.0.0\nreplace shared => " .. box:path "shared",
          ["k.go"] = ('package k\nimport "shared"\nconst N = shared.N + %d\n'):format(number),
        },
        steps = { { "go", "build", "-v", "-trimpath", "-o", "k.a" } },
        outputs = { "k.a" },
        caches = { go = { env = "GOCACHE", shared = true } },
      })
    end
    assert.equal("shared\nk\n", build(1).log)
    assert.equal("k\n", build(2).log)
    assert.equal("cached", build(2).outcome)
    box:write("shared/shared.go", "package shared\nconst N = 22\n")
    assert.equal("shared\nk\n", build(2).log)
  end)

  needing "rust"(
    "gives each of cargo's builds its own result, and sees an edit to a crate",
    function()
      box:write("shared/Cargo.toml", '[package]\nname = "shared"\nversion = "0.0.0"\n')
      box:write("shared/src/lib.rs", "pub const N: i32 = 10;")
      local function request_for(i)
        return {
          source = ('#[no_mangle] pub extern "C" fn f() -> i32 { shared::N + %d }'):format(i),
          dependencies = ("shared = { path = %q }"):format(box:path "shared"),
          functions = { f = "int (void)" },
        }
      end
      for i, artifact in ipairs(build_all("rust", 4, request_for)) do
        assert.equal(10 + i, artifact:load().f())
      end
      box:write("shared/src/lib.rs", "pub const N: i32 = 20;")
      assert.equal(24, kiln.load("rust", request_for(4)).f())
    end
  )

  needing "java"("hits with javac, although JVMs overlap", function()
    build_all("command", 2, function(i)
      return {
        files = { ["K.java"] = ("class K { int x = %d; }"):format(i) },
        steps = { { "javac", "K.java" } },
        outputs = { "K.class" },
        noise = "/tmp/hsperfdata_*",
      }
    end)
  end)
end)
