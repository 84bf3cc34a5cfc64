-- Tests that the bundle commands lose nothing that a user's file or cache held.
local disk = require "support.disk"
local dkjson = require "dkjson"
local files = require "kiln.base.files"
local posix = require "support.posix"
local process = require "support.process"

local box = require "support.sandbox"(before_each, after_each)

local function request(name)
  return ('kiln.submit("lua", { name = %q, source = "return 1" }):try()'):format(name)
end

local function record(path, script)
  local file = box:write("main.lua", 'kiln = require "kiln" ' .. script)
  return box:kiln("bundle", "record", path, "--", disk.kiln, "run", file)
end

local function names(...)
  local list = {}
  for i, row in ipairs(dkjson.decode(box:kiln("bundle", ...):output())) do
    list[i] = row.name
  end
  table.sort(list)
  return table.concat(list, " ")
end

local function held(path)
  return names("list", path, "--json")
end

local function miss(name, env)
  env = env or {}
  env.KILN_BUNDLE, env.KILN_COMPILE = box:path "a.tar", "never"
  local script = 'print(select(2, kiln.submit("c", { name = %q, source = "int n;" }):try()))'
  return box:run(script:format(name), { env = env })
end

before_each(function()
  record("a.tar", request "a"):output()
end)

describe("merge", function()
  before_each(function()
    record("b.tar", request "b"):output()
    record("c.tar", request "c"):output()
  end)

  it("keeps what its first file held, through a link too", function()
    posix.unistd.link("a.tar", "link.tar", true)
    box:kiln("bundle", "merge", "a.tar", "b.tar", "b.tar"):output()
    assert.equal("a b", held "a.tar")
    box:kiln("bundle", "merge", "link.tar", "c.tar", "a.tar"):output()
    assert.equal("a b c", held "a.tar")
  end)

  it("leaves alone a first file that it cannot read whole, or that is no bundle", function()
    box:write("format", "mine")
    process.run { "tar", "-cf", "mine.tar", "format" }
    box:write("a.tar", (disk.read("a.tar"):gsub("return 1", "return 2")))
    box:write("b.tar", disk.read("b.tar"):sub(1, 2000))
    record("other.tar", 'kiln.build("lua", { source = "return 3" })'):output()
    for _, path in ipairs { "a.tar", "b.tar", "mine.tar" } do
      local before = disk.read(path)
      assert.are_not.equal(0, box:kiln("bundle", "merge", path, "other.tar").status)
      assert.equal(before, disk.read(path))
    end
    assert.matches("mine.tar is no bundle", record("mine.tar", request "d").stderr)
  end)
end)

describe("misses", function()
  it("are not recorded over", function()
    miss "one"
    box:kiln("bundle", "misses", "-o", "missed.tar", "--clear"):output()
    assert.matches("missed.tar holds misses", record("missed.tar", request "b").stderr)
    assert.equal("one", held "missed.tar")
  end)

  it("that are noted while others are being cleared stay", function()
    local misses = require "kiln.bundle.misses"
    miss "one"
    local listed = misses.archives()
    miss "two"
    misses.forget(listed)
    assert.equal("two", names("misses", "--json"))
  end)

  it("are listed and cleared though one is damaged", function()
    miss "one"
    local note = process.run { "find", box.cache .. "/v1/logs/misses", "-type", "f" }
    disk.write(note, "junk")
    miss "two"
    assert.equal("two", names("misses", "--json", "--clear"))
    assert.is_false(disk.exists(note))
  end)

  it("leave no source behind with the cache off", function()
    local said = miss("one", { KILN_CACHE = "false", TMPDIR = disk.make_folder(box:path "tmp") })
    assert.matches("not noted for the next bundle: the setting cache is false", said)
    assert.equal("", box:spawn({ "grep", "-rl", "int n;", "tmp", box.cache }):wait().stdout)
  end)
end)

it("import keeps a winner that is pinned here", function()
  local script = 'print(require("support.tuning").run({ NAP = { 20, 0 } }).winner.parameters.NAP)'
  assert.equal("0", record("tuned.tar", script):output())
  box:kiln("tune", "pin", "doubling", "double NAP=20"):output()
  box:kiln("bundle", "import", "tuned.tar"):output()
  assert.equal("20", box:run(script))
end)

it("an interrupted write leaves the old file, and no draft", function()
  local path = box:write("out/file", "old")
  local failure = box.failure(files.replace, path, function(draft)
    disk.write(draft, "half")
    error("interrupted!", 0)
  end)
  assert.equal("interrupted!", failure)
  assert.same({ { path }, "old" }, { disk.list(box:path "out"), disk.read(path) })
end)
