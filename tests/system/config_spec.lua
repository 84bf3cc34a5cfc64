-- Tests settings: where their values come from, patches, and the errors for wrong values.
local disk = require "support.disk"
local json = require "dkjson"
local kiln = require "kiln"

local box = require "support.sandbox"(before_each, after_each)

local function user_file(text)
  return box:write("config/kiln/config.lua", text)
end

local function shown(name)
  local setting = json.decode(box:spawn({ disk.kiln, "config", name, "--json" }):output())
  return { setting.value, setting.source }
end

local PLUGIN = [[return { name = "my-tool", plan = error,
  settings = { level = { type = "count", default = 1 }, flags = { type = "list", default = {} } } }]]

describe("a setting", function()
  it("comes from code, else the environment, else the user's file, else its default", function()
    assert.same({ 3600, "default" }, shown "timeout")
    local path = user_file "timeout = 1"
    assert.same({ 1, path }, shown "timeout")
    box:setenv("KILN_TIMEOUT", 2)
    assert.same({ 2, "KILN_TIMEOUT" }, shown "timeout")
    assert.equal(
      "3\n2",
      box:run [[
      kiln.config.timeout = 3 print(kiln.config.timeout)
      kiln.config.timeout = nil print(kiln.config.timeout)]]
    )
  end)

  it("is never read from the current folder", function()
    for _, name in ipairs {
      "config.lua",
      "kiln.lua",
      ".kiln/config.lua",
      "kiln/config.lua",
      "argparse.lua",
    } do
      box:write(name, "timeout = 1")
    end
    box:setenv("XDG_CONFIG_HOME", ".")
    box:setenv("HOME", box:path "home")
    assert.same({ 3600, "default" }, shown "timeout")
  end)

  it("of a backend is nested under its name, wherever it comes from", function()
    box:write("plugins/my-tool.lua", PLUGIN)
    local path = user_file(("plugin_path = %q\nmy_tool.level = 2"):format(box:path "plugins"))
    assert.same({ 2, path }, shown "my_tool.level")
    box:setenv("KILN_MY_TOOL_FLAGS", "-a  -b")
    assert.equal(
      "-b\t5\t6",
      box:run [[
      kiln.config.my_tool.level = "5"
      print(kiln.config.my_tool.flags[2], kiln.config.my_tool.level,
        kiln.config.patch({ my_tool = { level = 6 } }, function() return kiln.config.my_tool.level end))]]
    )
  end)

  it("may be saved and loaded", function()
    box:write("plugins/my-tool.lua", PLUGIN)
    box:run [[
      kiln.config.plugin_path = "plugins"
      kiln.config.salt, kiln.config.watch, kiln.config.max_size = 'a"\nb', false, "1.5 GB"
      kiln.config.my_tool.flags = { "one two", "three" }
      kiln.config.save "saved/settings.lua"]]
    assert.equal(
      'a"\nb\tfalse\t1610612736\tone two',
      box:run [[
      kiln.config.load "saved/settings.lua"
      print(kiln.config.salt, kiln.config.watch, kiln.config.max_size, kiln.config.my_tool.flags[1])]]
    )
  end)

  it("is in the manual", function()
    local manual = disk.read(disk.root .. "/docs/reference/settings.md")
    for name in pairs(require "kiln.base.config.builtin") do
      assert.matches("\n| `" .. name .. "` |", manual, 1, true)
    end
  end)
end)

describe("the user's file", function()
  for how, text in pairs {
    ["with a byte-order mark and CRLF"] = '\239\187\191-- mine\r\nmax_size = "2G"\r\n',
    ["as a returned table"] = "return { max_size = 2 * 1024 ^ 3 }",
  } do
    it("is read " .. how, function()
      user_file(text)
      assert.equal(2 ^ 31, shown("max_size")[1])
    end)
  end

  it("may name a broken plugin, which is only warned of", function()
    box:setenv("KILN_PLUGIN_PATH", box:write("plugins/bad.lua", "return = ="):match "^(.*)/")
    user_file "bad.level = 1 timeout = 7"
    local ran = box:kiln("config", "timeout")
    assert.equal(0, ran.status)
    assert.matches("^timeout +7 ", ran.stdout)
    assert.matches("^kiln: cannot load the backend 'bad': [^ ]*bad.lua:1: [^\n]*\n$", ran.stderr)
  end)

  for text, message in pairs {
    ["job = 4"] = "config.lua: kiln has no setting 'job'; did you mean 'jobs'",
    ['jobs = "many"'] = "config.lua: jobs must be a whole number from 1, not 'many'",
    ["\nmax_size = 5G"] = "config.lua:2: malformed number near '5G'; settings are written as in Lua",
    ["compile = never"] = 'config.lua: put quotes around the text "never"',
    ["cpp.compiler = 'x'"] = "config.lua: kiln has no setting 'cpp.compiler'",
    ["os.remove 'x'"] = "config.lua:1: attempt to call",
  } do
    it("is rejected with: " .. message, function()
      user_file(text)
      local refused = box:kiln "config"
      assert.equal(2, refused.status)
      assert.matches(message, refused.stderr, 1, true)
    end)
  end
end)

describe("a wrong", function()
  it("name or value gets the nearest valid one as a hint", function()
    local function assign(name, value)
      kiln.config[name] = value
    end
    assert.matches("did you mean 'max_size'", box.failure(assign, "maxsize", 1).message)
    assert.matches("did you mean 'never'", box.failure(assign, "compile", "nevre").message)
    assert.matches(
      "did you mean 'jobs'",
      box.failure(kiln.config.patch, { josb = 1 }, print).message
    )
    local host = box:start('kiln.build("lua", { source = "" })', { env = { KILN_JBOS = 1 } }):wait()
    assert.same(
      { 0, "kiln: KILN_JBOS is no setting; did you mean KILN_JOBS?\n" },
      { host.status, host.stderr }
    )
  end)
end)

describe("a patch", function()
  it("applies to its own tasks and coroutines, and for no others", function()
    local function salt_after_waiting(number)
      kiln.build("lua", { source = "return " .. number })
      return kiln.config.salt
        .. coroutine.wrap(function()
          return kiln.config.salt
        end)()
    end
    local outside = kiln.task(salt_after_waiting, 1)
    local inside = kiln.task(kiln.config.patch, { salt = "a" }, function()
      return kiln.task(salt_after_waiting, 2):wait() .. salt_after_waiting(3)
    end)
    local escaped = kiln.config.patch({ salt = "b" }, kiln.task, salt_after_waiting, 4)
    local results = kiln.config.patch({ salt = "c" }, kiln.wait, { outside, inside, escaped })
    assert.same({ "", "aaaa", "bb" }, results)
  end)

  it("ends with its function, even by an error", function()
    assert.matches(
      "^broken\nstack traceback",
      box.failure(kiln.config.patch, { salt = "a" }, error, "broken", 0)
    )
    assert.equal("", kiln.config.salt)
  end)
end)

describe("with caching off", function()
  it("everything is built afresh, and the cache is left alone", function()
    assert.equal(
      "compiled\t1\ncompiled\t1",
      box:run(
        [[
      for _ = 1, 2 do
        local artifact = kiln.build("c", { source = "int f(void) { return 1; }", functions = { f = "int ()" } })
        print(artifact.outcome, artifact:load().f())
      end]],
        { env = { KILN_CACHE = 0, TMPDIR = box.folder } }
      )
    )
    assert.is_false(disk.exists(box.cache))
  end)
end)
