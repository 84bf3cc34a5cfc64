-- Files that kiln did not make, in a folder that it is told to use as a cache.
local disk = require "support.disk"
local fleet = require "support.fleet"
local probe = require "support.probe"
local process = require "support.process"
local store = require "support.store"

local box = require "support.sandbox"(before_each, after_each)

local TEXT = "precious"

local COMMANDS = {
  { "cache", "stats" },
  { "cache", "verify" },
  { "cache", "prune", "--max-entries", 1 },
  { "cache", "clear" },
  { "tune", "clear" },
  { "bundle", "misses", "--clear" },
}

local function run_every_command()
  for _, command in ipairs(COMMANDS) do
    assert.equal(0, box:kiln(unpack(command)).status)
  end
end

local function listing(folder)
  return process.run { "find", folder, "-printf", "%p %s %T@\n" }
end

before_each(function()
  box:setenv("TMPDIR", disk.make_folder(box:path "tmp"))
end)

describe("a folder that was never a cache is left as it is, with", function()
  for _, name in ipairs {
    "objects/2024/a.json",
    "objects",
    "live/config.yaml",
    "live/" .. ("0"):rep(32) .. ".txt",
    "index",
    "index/page.html",
    "roster",
    "slots",
    "far-slots",
    "boot",
    "logs/winners/2024.txt",
    "logs/misses/monday",
  } do
    it("v1/" .. name, function()
      box:write("cache/v1/" .. name, TEXT)
      local before = listing(box.cache)
      local outcome, warning = store.ask(box, 1)
      assert.equal("compiled", outcome)
      assert.matches("^kiln: cannot use [^\n]*is not a cache[^\n]*\n$", warning)
      run_every_command()
      assert.equal(before, listing(box.cache))
    end)
  end
end)

it("files that are in nothing's way stay beside a cache, and within it", function()
  local paths = { box:write("cache/notes", TEXT), box:write("cache/v1/schema.json", TEXT) }
  assert.same({ "compiled", "" }, { store.ask(box, 1) })
  for _, name in ipairs { "objects/a.bin", "objects/2024/a", "live/a", "live/conf.d/a" } do
    paths[#paths + 1] = box:write("cache/v1/" .. name, TEXT)
  end
  run_every_command()
  assert.equal(0, store.report("stats").entries)
  for _, path in ipairs(paths) do
    assert.equal(TEXT, disk.read(path))
  end
end)

describe("a cache still opens when all is gone but", function()
  for _, kept in ipairs { "boot", "index", "live", "objects", "roster", "slots" } do
    it(kept, function()
      store.ask(box, 1)
      store.await_quiet(box.cache)
      for _, path in ipairs(disk.list(box.cache .. "/v1")) do
        if path:match "[^/]*$" ~= kept then disk.remove(path) end
      end
      assert.same({ "compiled", "" }, { store.ask(box, 2) })
      assert.equal("cached", (store.ask(box, 2)))
      assert.same({}, disk.list(box:path "tmp"))
    end)
  end
end)

it("a cache whose link is gone and whose files are ruined is still repaired", function()
  store.ask(box, 1)
  store.await_quiet(box.cache)
  os.remove(box.cache .. "/v1/boot")
  for _, name in ipairs { "index", "roster", "slots" } do
    box:write("cache/v1/" .. name, "ruined")
  end
  assert.matches("was damaged", select(2, store.ask(box, 1)))
  assert.same({ "cached", "" }, { store.ask(box, 1) })
end)

describe("a remote folder", function()
  local url

  before_each(function()
    url = "file://" .. box:path "share"
    probe.define(box:path "value.h", 1)
    disk.make_folder(box:path "nodes")
  end)

  it("loses only kiln's own files when it outgrows its bound", function()
    local path = box:write("share/shared/cas/ab/photo.jpg", TEXT:rep(20000))
    fleet.start(box, url, fleet.BATCH, { KILN_MAX_SIZE = "100K" }, 2):output()
    assert.is_true(disk.exists(box:path "share/shared/swept"))
    assert.equal(TEXT:rep(20000), disk.read(path))
  end)

  it("is not used if a file is in the way", function()
    local path = box:write("share/shared/swept", TEXT)
    assert.matches("is not a cache", fleet.start(box, url, fleet.BATCH, {}, 1):wait().stderr)
    assert.equal(TEXT, disk.read(path))
  end)
end)
