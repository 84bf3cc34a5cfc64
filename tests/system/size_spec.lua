-- The cache's bounds, and the commands that inspect and tend it.
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"
local store = require "support.store"

local box = require "support.sandbox"(before_each, after_each)

local MB = 2 ^ 20

local function names()
  local list = {}
  for i, entry in ipairs(store.report "list") do
    list[i] = entry.name
  end
  return list
end

describe("the cache", function()
  it("keeps under its size, oldest unused out first, sparing what is loaded", function()
    box:setenv("KILN_MAX_SIZE", "10M")
    local artifact = store.kernel(7)
    local library, path = artifact:load(), artifact:path()
    local script = [[for i = 1, 100 do
      store.text(("%-20d"):format(i) .. ("x"):rep(2 ^ 19))
      assert(store.text("favourite").outcome == (i == 1 and "compiled" or "cached"))
      collectgarbage()
    end]]
    store.start(box, script):output()
    local kept = {}
    for _, name in ipairs(names()) do
      kept[#kept + 1] = tonumber(name)
    end
    assert.is_true(#kept >= 15 and math.min(unpack(kept)) == 101 - #kept, table.concat(kept, " "))
    local on_disk = tonumber(process.run({ "du", "-sb", box.cache .. "/v1/objects" }):match "%d+")
    assert.is_true(on_disk <= 10 * MB and store.report("stats").bytes <= 10 * MB)
    assert.same({ 7, true }, { library.value(), disk.exists(path) })
  end)

  it("keeps under its count of entries, and leaves nothing else behind", function()
    box:setenv("KILN_MAX_ENTRIES", 200)
    store.start(box, "store.texts(2000)"):output()
    store.await_quiet(box.cache)
    local entries = store.report("stats").entries
    assert.is_true(entries >= 180 and entries <= 200, entries)
    local _, files = process.run({ "find", box.cache .. "/v1", "-mindepth", 1 }):gsub("[^\n]+", "")
    local fixed = { "boot", "counters", "totals", "index", "live", "objects", "roster", "slots" }
    assert.equal(2 * entries + #fixed, files)
  end)

  it("counts short values, and drops them only when it outgrows its size", function()
    local function count_values()
      local count = 0
      for i = 1, 25000 do
        count = count + (kiln.store.get(tostring(i)) and 1 or 0)
      end
      return count
    end
    for i = 1, 25000 do
      kiln.store.put(tostring(i), "value")
    end
    store.report "verify"
    assert.equal(25000, count_values())
    box:setenv("KILN_MAX_SIZE", "1M")
    kiln.store.put("one", "more")
    assert.is_true(count_values() > 1000 and count_values() < 2000)
    assert.is_true(store.report("stats").bytes < MB)
  end)

  it("counts an entry's inputs, once for all that have the same", function()
    store.start(box, "store.kernel(1) store.kernel(2)"):output()
    local list = store.report "list"
    assert.is_true(list[2].bytes > list[1].bytes + 1000)
  end)
end)

describe("kiln cache", function()
  local function fill()
    local script =
      'for _, text in ipairs { "a", "b", "c", "a" } do store.text(text) process.sleep(0.02) end'
    store.start(box, script):output()
  end

  local function printed(...)
    return box:spawn({ disk.kiln, "cache", ... }):output()
  end

  it("reports on an empty cache", function()
    assert.equal("[]", printed("list", "--json"))
    assert.equal(0, store.report("stats").entries)
    assert.same({ sound = 0, damaged = 0 }, store.report "verify")
    assert.same({ removed = 0, freed = 0, entries = 0, bytes = 0 }, store.report "clear")
  end)

  it("stats gives the size and the bounds", function()
    fill()
    local stats = store.report "stats"
    assert.same({ box.cache, 3, 5 * 2 ^ 30 }, { stats.folder, stats.entries, stats.max_size })
    assert.equal(3 * store.report("list")[1].bytes, stats.bytes)
    assert.matches("entries  3 of 200000\nsize .* of 5 GB$", printed "stats")
  end)

  it("list puts the latest used first", function()
    fill()
    assert.same({ "a", "c", "b" }, names())
    assert.matches("^%x+ .* built +text +a\n.* c\n.* b$", printed "list")
  end)

  it("show gives outputs, inputs and log, by name or by key", function()
    local header = box:write("loud.h", "#warning loud")
    local artifact = kiln.build("c", { name = "k", source = ('#include "%s"'):format(header) })
    local shown = store.report("show", artifact.key:sub(1, 8):upper())[1]
    assert.same(
      { artifact.key, { artifact:path() }, artifact.log },
      { shown.key, shown.outputs, shown.log }
    )
    local text = printed("show", "k")
    assert.truthy(text:find("\nfile     " .. header, 1, true))
    assert.matches("\nlog [^\n]*#warning loud", text)
    assert.matches("no entry has the key or name 'nope'", box:kiln("cache", "show", "nope").stderr)
  end)

  it("verify deletes what is damaged, and only that", function()
    fill()
    store.rewrite(store.report("show", "b")[1].outputs[1], string.upper)
    assert.same({ sound = 2, damaged = 1 }, store.report "verify")
    assert.same({ "a", "c" }, names())
    assert.same({ 2, 2 }, { store.report("stats").entries, #disk.list(box.cache .. "/v1/objects") })
    assert.matches("2 entries are sound, and 0 damaged", printed "verify")
  end)

  it("prune evicts down to the settings, or to its options", function()
    fill()
    assert.equal(0, store.report("prune").removed)
    assert.equal(1, store.report("prune", "--max-entries", 2).removed)
    assert.same({ "a", "c" }, names())
    local bytes = store.report("stats").bytes
    assert.equal(bytes / 2, store.report("prune", "--max-size", bytes - 1).freed)
    box:setenv("KILN_MAX_SIZE", "1")
    assert.matches("^removed 1 entries.*0 remain", printed "prune")
  end)

  it("clear spares only what is in use", function()
    fill()
    local held = store.text "b"
    assert.equal(2, store.report("clear").removed)
    assert.same({ held:path():match "(.*)/" }, disk.list(box.cache .. "/v1/objects"))
  end)
end)

describe("a size", function()
  it("may be typed as people do", function()
    local sizes =
      { ["5G"] = 5120, ["5 GB"] = 5120, ["500mb"] = 500, [" 1.5 GiB "] = 1536, [MB] = 1 }
    for text, megabytes in pairs(sizes) do
      box:setenv("KILN_MAX_SIZE", text)
      assert.equal(megabytes * MB, store.report("stats").max_size)
    end
  end)

  it("that is not one is refused, and evicts nothing", function()
    store.start(box, "store.text(1)"):output()
    for _, text in ipairs { "lots", "5X", "-1G", "0", "G", "1.2.3M", "5 G B", "1,5G" } do
      local pruning = box:kiln("cache", "prune", "--max-size=" .. text)
      assert.matches("must be a size such as 5G", pruning.stderr)
      local stats = box:spawn({ disk.kiln, "cache", "stats" }, { env = { KILN_MAX_SIZE = text } })
      assert.matches("KILN_MAX_SIZE must be a size", stats:wait().stderr)
    end
    assert.equal(1, store.report("stats").entries)
  end)
end)
