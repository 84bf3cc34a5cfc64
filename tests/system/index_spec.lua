-- The index under many processes: locks that fail, growth, killed readers, forks, stopped holders.
local disk = require "support.disk"
local kiln = require "kiln"
local process = require "support.process"
local store = require "support.store"

local box = require "support.sandbox"(before_each, after_each)

local function start_many(count, script, options)
  local children = {}
  for i = 1, count do
    children[i] = store.start(box, ("local me = %d %s"):format(i, script), options)
  end
  return children
end

it("an index is made where the system's pages are larger than LMDB's", function()
  local options = store.fault(box, "big-pages", "")
  assert.same({ "compiled", "" }, { store.ask(box, 1, options) })
  assert.same({ "cached", "" }, { store.ask(box, 1, options) })
  assert.is_true(disk.exists(box:path "struck"))
end)

local function await_stop(child)
  process.eventually(function()
    return disk.read(("/proc/%d/stat"):format(child.pid)):find "%) T"
  end)
end

describe("locks", function()
  for _, fault in ipairs { "no-locks", "all-locks" } do
    it(("that are faulty (%s) cost 16 writers duplicate work at worst"):format(fault), function()
      store.start(box, "store.texts(5)"):output()
      local options = store.fault(box, fault, box.cache)
      options.env.TMPDIR = disk.make_folder(box:path "tmp")
      for _, writer in ipairs(start_many(16, "store.texts(20) store.text(-me)", options)) do
        writer:output()
        assert.matches("cannot be locked", writer.stderr)
      end
      assert.same({ sound = 5, damaged = 0 }, store.report "verify")
    end)
  end

  it("that fail everywhere give an error, not a hang", function()
    local options = store.fault(box, "no-locks", box.folder)
    options.env.TMPDIR = disk.make_folder(box:path "tmp")
    assert.matches("cannot be locked", store.start(box, "store.text(1)", options):wait(30).stderr)
  end)

  it("held by a stopped process delay others, and stop nobody", function()
    store.ask(box, 1)
    local holder = box:start('print(kiln.store.put("a", "b"))', store.fault(box, "stop", box.cache))
    await_stop(holder)
    assert.same({ "cached", "" }, { store.ask(box, 1) })
    local outcome, warning = store.ask(box, 2)
    assert.equal("compiled", outcome)
    assert.matches("index could not be written", warning)
    holder:signal "CONT"
    assert.equal("true", holder:output())
    assert.same({ "cached", "" }, { store.ask(box, 1) })
  end)
end)

it("eviction deletes without the lock, and spares what is built again meanwhile", function()
  store.start(box, "store.texts(2)"):output()
  local options = store.fault(box, "stall", "/objects/")
  local clearing = box:spawn({ disk.kiln, "cache", "clear" }, options)
  await_stop(clearing)
  local paths, held = {}, {}
  for i = 1, 2 do
    held[i] = kiln.build("text", { text = tostring(i) })
    paths[i] = held[i]:path()
  end
  clearing:signal "CONT"
  clearing:output()
  assert.same({ "1", "2" }, { disk.read(paths[1]), disk.read(paths[2]) })
  assert.same({ 2, {} }, { store.texts(#held), box.warnings })
end)

describe("the index", function()
  it("stays whole as two writers outgrow its map, under an older reader", function()
    local COUNT = 24000
    assert.is_true(kiln.store.put("first", "value"))
    local script = [[for i = 1, %d do
      process.eventually(function() return kiln.store.put(me .. " " .. i, ("x"):rep(1010) .. i) end)
    end]]
    for _, writer in ipairs(start_many(2, script:format(COUNT))) do
      writer:output()
    end
    assert.is_true(tonumber(process.run { "stat", "-c%s", box.cache .. "/v1/index" }) > 64 * 2 ^ 20)
    for i = 1, 2 * COUNT do
      local number = math.ceil(i / 2)
      assert(kiln.store.get(i % 2 + 1 .. " " .. number) == ("x"):rep(1010) .. number)
    end
    store.text(1)
    assert.same({}, box.warnings)
  end)

  it("answers 300 readers, while some are killed", function()
    store.text(1)
    local script = [[
      local function look() assert(store.text(1).outcome == "cached") end
      look()
      print "ready"
      io.stdout:flush()
      repeat
        look()
        process.sleep(me % 30 == 0 and 0.001 or 0.5)
      until disk.exists "gate"
      look()]]
    local readers = start_many(300, script)
    for _, reader in ipairs(readers) do
      process.eventually(function()
        return reader:has_ended() or reader:printed() ~= ""
      end)
    end
    for i = 10, 300, 10 do
      readers[i]:signal "KILL"
    end
    box:write("gate", "")
    for i, reader in ipairs(readers) do
      assert.equal(i % 10 == 0 and 137 or 0, reader:wait().status, reader.stderr)
    end
    assert.equal("compiled", store.text(2).outcome)
    assert.same({ sound = 2, damaged = 0 }, store.report "verify")
  end)

  it("serves both sides of a fork, each with holds of its own", function()
    local script = [[
      local posix = require "support.posix"
      local held = store.text "held"
      store.texts(20)
      local child = posix.unistd.fork()
      assert(store.texts(20) == 20 and store.text(child).outcome == "compiled")
      if child == 0 then os.exit(0, true) end
      assert(select(3, posix.sys.wait.wait(child)) == 0)
      assert(store.text(0).outcome == "cached")
      store.report "clear"
      print(disk.read(held:path()))]]
    assert.equal("held", store.start(box, script):output())
  end)
end)
