-- Damage to the cache, and a file system's passing failures, cost a rebuild at most.
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"
local seeds = require "support.seeds"
local store = require "support.store"

local box = require "support.sandbox"(before_each, after_each)

local PAGE = 4096

local function splice(bytes, at, new)
  return bytes:sub(1, at - 1) .. new .. bytes:sub(at + #new)
end

local DAMAGE = {
  emptied = function()
    return ""
  end,
  truncated = function(bytes)
    return bytes:sub(1, 2 * PAGE + 100)
  end,
  -- An index holds old copies of its pages too, so this flips each mention of the kernel.
  ["bit-flipped"] = function(bytes)
    return (bytes:gsub("value", "walue"):gsub("kernel%.so", "jernel.so"))
  end,
}

describe("a warning, a rebuild and then hits follow", function()
  for how, damage in pairs(DAMAGE) do
    for _, what in ipairs { "artifact", "index" } do
      it(("an %s that is %s"):format(what, how), function()
        assert.same({ "compiled", "" }, { store.ask(box, 7) })
        local artifact = disk.list(box.cache .. "/v1/objects")[1] .. "/kernel.so"
        store.rewrite(what == "index" and box.cache .. "/v1/index" or artifact, damage)
        local outcome, warning = store.ask(box, 7)
        assert.equal("compiled", outcome)
        assert.matches("^kiln: [^\n]*was damaged[^\n]*\n$", warning)
        assert.same({ "cached", "" }, { store.ask(box, 7) })
      end)
    end

    it(("an artifact that is %s after hits, with its mtime put back"):format(how), function()
      store.ask(box, 7)
      process.sleep(0.1) -- Old enough for its stamp to be trusted.
      assert.same({ "cached", "" }, { store.ask(box, 7) })
      local artifact = disk.list(box.cache .. "/v1/objects")[1] .. "/kernel.so"
      process.run { "touch", "-r", artifact, box.cache .. "/mtime" }
      store.rewrite(artifact, damage)
      process.run { "touch", "-r", box.cache .. "/mtime", artifact }
      process.sleep(0.1)
      assert.equal("compiled", (store.ask(box, 7)))
    end)

    it(("an artifact that is %s between finding and loading it"):format(how), function()
      store.ask(box, 7)
      process.sleep(0.1) -- Old enough for its stamp to be trusted.
      local artifact = store.kernel(7)
      assert.equal("cached", artifact.outcome)
      store.rewrite(artifact:path(), damage)
      assert.equal(7, artifact:load().value())
      assert.matches("was damaged", box.warnings[1])
      assert.same({ "cached", "" }, { store.ask(box, 7) })
    end)
  end
end)

describe("a live process", function()
  for _, part in ipairs { "", "/v1", "/v1/objects", "/v1/live", "/v1/index" } do
    it("outlives the deletion of cache" .. part, function()
      local loaded, found = store.kernel(1):load(), store.kernel(2)
      disk.remove(box.cache .. part)
      assert.is_true(kiln.store.put("name", "value"))
      assert.same(
        { 1, 2, 3 },
        { loaded.value(), found:load().value(), store.kernel(3):load().value() }
      )
      assert.equal("cached", store.kernel(3).outcome)
      store.report "clear"
      assert.is_true(disk.exists(found:path()))
    end)
  end
end)

describe("a large index", function()
  local COUNT = 300

  local function fill()
    store.start(box, ("store.texts(%d)"):format(COUNT)):output()
    store.await_quiet(box.cache)
    store.report "verify" -- Leaves few unused pages for damage to miss.
    process.run { "cp", "-a", box.cache, box:path "sound" }
  end

  --- Leaves the headers of the file and of the page alone, which is all that LMDB checks.
  local function restore_with_damage(seed)
    disk.remove(box.cache)
    process.run { "cp", "-a", box:path "sound", box.cache }
    seeds.start(seed)
    store.rewrite(box.cache .. "/v1/index", function(bytes)
      for _ = 1, 3 do
        local noise = ("."):rep(seed % 2 == 0 and 40 or 2000):gsub(".", function()
          return string.char(math.random(0, 255))
        end)
        bytes = splice(bytes, math.random(2, #bytes / PAGE - 1) * PAGE + 17, noise)
      end
      return bytes
    end)
  end

  local function count_hits()
    return store.start(box, ("print(store.texts(%d))"):format(COUNT))
  end

  it("kills at most one reader with damage to its inner pages", function()
    fill()
    local deaths = 0
    for seed = 1, 12 do
      restore_with_damage(seed)
      local first = box:kiln("cache", "list")
      deaths = deaths + (first.status > 128 and 1 or 0)
      assert.is_true(first.status == 0 or first.status > 128, first.stderr)
      assert.equal(0, box:kiln("cache", "list").status, "seed " .. seed)
    end
    assert.is_true(deaths > 0, "no damage was deep enough to test anything")
    count_hits():wait() -- It reads pages that a listing does not.
    count_hits():output()
  end)

  it("is repaired by verify, whatever the damage", function()
    fill()
    for seed = 21, 24 do
      restore_with_damage(seed)
      local sound = store.report("verify").sound
      assert.same(
        { sound, sound },
        { store.report("stats").entries, #disk.list(box.cache .. "/v1/objects") }
      )
      assert.equal("", count_hits():wait().stderr)
      assert.equal(COUNT, tonumber(count_hits():output()))
      store.await_quiet(box.cache)
    end
  end)
end)

describe("a build succeeds, and is kept, when", function()
  local function build(options)
    local child = store.start(box, "print(store.text(1).outcome)", options)
    local outcome = child:output()
    assert.equal("", child.stderr)
    assert.is_true(not options or disk.exists(box:path "struck"))
    return outcome
  end

  it("clean-up is busy; the next process clears up", function()
    assert.equal("compiled", build(store.fault(box, "busy", ".d/")))
    process.eventually(function()
      return build() == "cached" and #disk.list(box.cache .. "/v1/live") == 0
    end)
  end)

  for _, fault in ipairs { "absent", "stale" } do
    it("one read-back fails as " .. fault, function()
      local options = store.fault(box, fault, box.cache)
      assert.equal("compiled", build(options))
      assert.equal("cached", build(options))
    end)
  end

  it("its place is taken by what cannot be seen", function()
    assert.equal("compiled", build(store.fault(box, "exists", "/objects/")))
    assert.equal("cached", build())
  end)
end)
