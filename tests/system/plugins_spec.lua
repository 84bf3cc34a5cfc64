-- These tests check the tools for backend authors, and the commands that go with them.
local disk = require "support.disk"
local json = require "dkjson"
local kiln = require "kiln"
local needing = require("support.toolchains").needing(it, pending)
local process = require "support.process"
local toolchains = require "support.toolchains"

local box = require "support.sandbox"(before_each, after_each)

local function marks(...)
  local ran, found = box:kiln(...), {}
  for _, finding in ipairs(json.decode(ran.stdout) or error(ran.stderr)) do
    found[finding.subject] = finding.mark
    found[finding.subject .. " says"] = finding.detail
    found[finding.subject .. " remedy"] = finding.remedy
  end
  return found, ran.status
end

describe("kiln plugin check", function()
  local paths = disk.list(disk.root .. "/examples/backends")
  for _, path in ipairs(disk.list(disk.root .. "/plugins")) do
    local name = path:match "[^/]*$":gsub("%.lua$", "")
    if name ~= "lib" and name ~= "compilers" then paths[#paths + 1] = name end
  end
  for _, path in ipairs(paths) do
    needing(path:match "([^/.]*)[^/]*$")("passes " .. path:match "[^/]*$", function()
      box:setenv("PATH", toolchains.path)
      box:setenv("KILN_PYTHON", toolchains.python(path))
      local ran = box:kiln("plugin", "check", path)
      assert.equal(0, ran.status, ran.stdout .. ran.stderr)
      assert.matches("ok +surfaces errors", ran.stdout)
      assert.is_true(not path:find "/" or select(2, disk.read(path):gsub("\n", "")) < 40)
    end)
  end

  it("passes what kiln plugin new writes, which never overwrites", function()
    assert.equal(0, box:kiln("plugin", "new", "my-lang").status)
    assert.equal(0, box:kiln("plugin", "check", "my-lang").status)
    box:write("my-lang.lua", "mine")
    assert.equal(2, box:kiln("plugin", "new", "my-lang").status)
    assert.equal("mine", disk.read(box:path "my-lang.lua"))
  end)

  it("is spared a new plugin with the name of a built-in backend or setting", function()
    for _, name in ipairs { "cpp", "jobs", "max-size", "patch" } do
      assert.equal(2, box:kiln("plugin", "new", name).status)
      assert.is_falsy(disk.exists(box:path(name .. ".lua")))
    end
  end)

  for subject, script in pairs {
    ["hits on repeat"] = '"cmp in /dev/null > out # " .. os.clock()',
    ["has stable keys"] = '"cmp in /dev/null > out # " .. require("posix.unistd").getpid()',
    ["leaks no paths"] = '"cmp in /dev/null && pwd > out"',
    ["overlaps builds"] = [['cmp in /dev/null && mkdir "$LOCK" && sleep 1 && rmdir "$LOCK" && : > out']],
    ["surfaces errors"] = '"cmp in /dev/null > out; true"',
  } do
    it("fails a backend unless it " .. subject, function()
      box:write(
        "poor.lua",
        ([[return { name = "poor", options = { source = { type = "text" } },
        plan = function(request)
          return { files = { ["in"] = request.source }, steps = { { "sh", "-c", %s } }, outputs = { "out" },
            env = { "LOCK" } }
        end }]]):format(script)
      )
      box:setenv("LOCK", box:path "lock")
      box:setenv("TMPDIR", box.folder)
      local found, status = marks("plugin", "check", "poor", "--json")
      assert.same({ "ok", "FAIL", 1 }, { found.builds, found[subject], status })
      assert.is_string(found[subject .. " remedy"])
      assert.is_nil(found["builds remedy"])
    end)
  end

  it("prints a remedy, and a command that works after it has exited", function()
    box:setenv("TMPDIR", box.folder)
    box:write(
      "poor.lua",
      [[return { name = "poor", options = { source = { type = "text" } }, plan = function()
        return { files = { ["in"] = "staged" }, steps = { { "cat", "in" } }, outputs = { "out" } }
      end }]]
    )
    local report = box:kiln("plugin", "check", "poor").stdout
    assert.matches("to mend it: Run the steps by hand", report)
    local command = report:match "to repeat it: ([^\n]*)"
    assert.equal("staged", box:spawn({ "sh", "-c", command }):output())
  end)
end)

describe("a mistake in a plugin", function()
  for _, case in ipairs {
    { "bad.lua:2: unexpected symbol", "return {\n name = = }" },
    {
      "bad.lua:3: the backend has no field 'laod'; did you mean 'load'",
      'return {\n name = "bad", plan = error,\n laod = print }',
    },
    {
      "bad.lua:2: the backend: 'plan' must be a function, not a table",
      'return { name = "bad",\n plan = {} }',
    },
    {
      "bad.lua:3: the option 'n' needs a type; did you mean 'number'",
      'return { name = "bad",\n plan = error, options = {\n n = { type = "numbr" } } }',
    },
    {
      "bad.lua:2: the option 'n' has no field 'defualt'",
      'return { name = "bad", plan = error,\n options = { n = { type = "number", defualt = 1 } } }',
    },
    {
      "bad.lua:2: the setting 'n' needs a default that is a whole number",
      'return { name = "bad", plan = error,\n settings = { n = { type = "count", default = 0 } } }',
    },
    { "bad.lua:2: 'name' must be 'bad'", 'return {\n name = "other", plan = error }' },
    {
      "bad.lua:2: attempt to index",
      'return { name = "bad", plan = function(request)\n return request.a.b end }',
    },
    {
      "did you mean 'outputs'?\nin the plan of backend 'bad' (BOX/bad.lua:3)",
      'return { name = "bad", plan = function()\n return { steps = {},\n output = {} } end }',
    },
  } do
    local message, text = unpack(case)
    it("is reported as " .. message:gsub("\n", " "), function()
      box:write("bad.lua", text)
      local script =
        'local _, e = pcall(kiln.build, "bad", {}) print(e.kind, e, kiln.build("c", { source = "" }).outcome)'
      local said = box:run(script, { env = { KILN_PLUGIN_PATH = box.folder } })
      assert.matches((message:gsub("BOX", box.folder)), said, 1, true)
      assert.matches("^plugin\t.*\tcompiled$", said)
    end)
  end
end)

describe("kiln doctor", function()
  it("tries the cache, tracing and each backend, and says what to install", function()
    local found, status = marks("doctor", "--json")
    assert.same(
      { "ok", "ok", "ok", 0 },
      { found.cache, found.watching, found["backend cpp"], status }
    )
    assert.matches("^g%+%+", found["backend cpp says"])
    box:setenv("CXX", "no-such-compiler")
    box:setenv("KILN_PLUGIN_PATH", box:write("plugins/bad.lua", "return 1"):match "^(.*)/")
    found, status = marks("doctor", "--json")
    assert.same(
      { "warn", "FAIL", "ok", 1 },
      { found["backend cpp"], found["backend bad"], found["backend c"], status }
    )
    assert.matches("apt install g++", found["backend cpp says"], 1, true)
  end)

  it("uses colour only on a terminal, and not under NO_COLOR", function()
    local function has_colour(env, argv)
      env.TERM = "xterm"
      return process
        .run(argv or { "script", "-qec", disk.kiln .. " doctor", "/dev/null" }, { env = env })
        :find "\27%[32m" ~= nil
    end
    assert.same({ true, false }, { has_colour { NO_COLOR = false }, has_colour { NO_COLOR = 1 } })
    assert.is_false(has_colour({ NO_COLOR = false }, { disk.kiln, "doctor" }))
  end)
end)

describe("kiln build", function()
  it("builds each file with the options given, and copies the results out", function()
    box:write("a.c", "int f(void) { return N + M; }")
    box:write("sub/b c.c", "int f(void) { return N; }")
    local ran = box:kiln(
      "build",
      "c",
      "a.c",
      "sub/b c.c",
      "-s",
      "defines=N=4",
      "-s",
      "flags=-DM=1",
      "-o",
      "out"
    )
    assert.equal(
      (("compiled  @/out/a.so\ncompiled  @/out/b c.so\n"):gsub("@", box.folder)),
      ran.stdout
    )
    assert.equal(5, kiln.library(box:path "out/a.so", { f = "int ()" }).f())
  end)

  it("reports a failure beside the other results", function()
    local ran = box:kiln(
      "build",
      "c",
      box:write("good.c", "int n;"),
      box:write("bad.c", "\200 oops"),
      "--json"
    )
    local results = json.decode(ran.stdout)
    assert.same(
      { 1, "compiled", "compile" },
      { ran.status, results[1].outcome, results[2].error.kind }
    )
    assert.is_nil(ran.stdout:find "\200")
  end)

  it("rejects a mistaken command line, and never loses a file", function()
    box:write("a.c", "int main(void) {}")
    box:write("x/a.c", "")
    box:write("main", "int main(void) {}")
    for message, arguments in pairs {
      ["did you mean 'flags'"] = { "c", "a.c", "-s", "flag=-g" },
      ["would have one name"] = { "c", "a.c", "x/a.c", "-o", "out" },
      ["would overwrite main"] = { "c", "main", "-s", "output=executable", "-o", "." },
      ["cannot read"] = { "c", "nothing.c" },
      ["missing argument 'files'"] = { "c" },
    } do
      local ran = box:kiln("build", unpack(arguments))
      assert.equal(2, ran.status, message)
      assert.matches(message, ran.stderr)
    end
  end)
end)
