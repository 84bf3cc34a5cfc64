-- Tests that tuning's logs stay within their bounds, and that no winner is lost in compacting them.
local core = require "kiln.base.core"
local disk = require "support.disk"
local json = require "dkjson"
local kiln = require "kiln"
local plain = require "kiln.base.plain"
local timings = require "kiln.tune.timings"
local tuning = require "support.tuning"
local winners = require "kiln.tune.winners"

local box = require "support.sandbox"(before_each, after_each)

local function record(number, winner)
  local key, name = plain.hash(number), "spec " .. number
  return { key = key, name = name, problem = "", device = "", winner = winner }
end

local function import(first, last, winner)
  local list = {}
  for number = first, last do
    list[#list + 1] = record(number, winner .. " " .. number)
  end
  winners.import(json.encode { format = 1, winners = list })
end

local function current(number)
  return winners.current(plain.hash(number))
end

local function log_of(number)
  return ("%s/v1/logs/winners/%s"):format(box.cache, plain.hash(number))
end

--- A record as the first release writes it.
local function released_line(number, winner, id, replaces)
  local fields = record(number, winner)
  fields.id, fields.replaces = id, replaces
  local text = json.encode(fields) --[[@as string]]
  return ("\n%s %s"):format(core.hex(core.hash(text)):sub(1, 8), text)
end

--- The files in the logs, and their bytes.
local function usage()
  local count, bytes = 0, 0
  local sizes = box:spawn { "find", box.cache .. "/v1/logs", "-type", "f", "-printf", "%s\n" }
  for size in sizes:output():gmatch "%d+" do
    count, bytes = count + 1, bytes + tonumber(size)
  end
  return count, bytes
end

describe("a log of winners", function()
  it("stays short however often its winner changes", function()
    for turn = 1, 100 do
      winners.propose(record(1, "w" .. turn), current(1))
      assert.equal("w" .. turn, current(1).winner)
    end
    local count, bytes = usage()
    assert.equal(1, count)
    assert.is_true(bytes < 3000, bytes)
  end)

  it("is shortened when it is read, if the first release has left it long", function()
    local lines = { released_line(1, "w1", "1") }
    for turn = 2, 500 do
      lines[turn] = released_line(1, "w" .. turn, tostring(turn), tostring(turn - 1))
    end
    import(2, 2, "other")
    disk.write(
      log_of(1),
      table.concat(lines) .. released_line(1, "too late", "x", "499") .. "\ncut"
    )
    assert.equal("w500", current(1).winner)
    assert.is_true(#disk.read(log_of(1)) < 300)
    assert.equal("w500", current(1).winner)
  end)

  it("keeps what a writer with no lock adds after it has been replaced", function()
    import(1, 1, "first")
    local late = assert(io.open(log_of(1), "ab"))
    for _ = 1, 30 do
      winners.pin "spec 1"
    end
    assert(late:write(released_line(1, "late", "x", current(1).id)))
    assert(late:close())
    assert.equal("late", current(1).winner)
    assert.equal(1, (usage()))
  end)

  it("survives a death at each step of being shortened", function()
    for _, call in ipairs { "fsync", "link", "rename", "unlink" } do
      winners.clear()
      import(1, 1, "first")
      local script = [[local winners = require "kiln.tune.winners"
        kiln.winners.list()
        for turn = 1, 20 do print(turn) io.flush() winners.pin("spec 1", "w" .. turn) end]]
      local calls = ("/^%s(at2?)?$"):format(call)
      local when = call == "unlink" and 2 or 1 -- The first is of an earlier draft.
      local wrapper = { "strace", "-o", "/dev/null", "-e" }
      table.insert(wrapper, ("inject=%s:signal=KILL:when=%d"):format(calls, when))
      local ended = box:start(script, { wrapper = wrapper }):wait()
      assert.equal("8", ended.stdout:match "(%d+)%s*$", call)
      assert.equal("w8", current(1).winner, call)
      winners.pin("spec 1", "next")
      assert.equal("next", current(1).winner, call)
      assert.equal(1, (usage()), call)
    end
  end)

  it("loses no step of processes that race to replace its winner", function()
    import(1, 1, "0")
    local script = [[local winners = require "kiln.tune.winners"
      local key, me = ...
      for _ = 1, 40 do
        repeat
          local previous = winners.current(key)
          local next = { key = key, winner = previous.winner .. me }
          winners.propose(next, previous)
        until winners.current(key).winner:sub(1, #next.winner) == next.winner
      end]]
    local hosts = {}
    for _, name in ipairs { "a", "b", "c" } do
      hosts[name] = box:start(script, { arguments = { plain.hash(1), name } })
    end
    for name, host in pairs(hosts) do
      host:output()
      assert.equal(40, select(2, current(1).winner:gsub(name, "")))
    end
  end)

  it("does not go back to what a remote cache had before it was shortened", function()
    box:setenv("KILN_REMOTE", "file://" .. disk.make_folder(box:path "remote"))
    local pin = [[for turn = 1, %d do kiln.winners.pin("spec 1", "%s" .. turn) end]]
    local exported = json.encode { format = 1, winners = { record(1, "first") } }
    box:run(("kiln.winners.import(%q) "):format(exported) .. pin:format(2, "shared"))
    local pull = ([[local winners = require "kiln.tune.winners"
      winners.pull %q print(kiln.winners.list()[1].winner)]]):format(plain.hash(1))
    local elsewhere = { env = { KILN_CACHE_DIR = box:path "other" } }
    assert.equal("shared2", box:run(pull, elsewhere))
    local read_only = { env = { KILN_REMOTE_READ_ONLY = 1 } }
    assert.equal("own30", box:run(pin:format(30, "own") .. " " .. pull, read_only))
    box:run(pin:format(1, "last"))
    assert.equal("last1", box:run(pull, elsewhere))
  end)
end)

describe("many winners", function()
  it("take few files, and none is lost", function()
    local spec = tuning.spec { NAP = { 20, 0 } }
    kiln.tune(spec)
    import(1, 20, "old")
    winners.forget "spec 2"
    winners.pin "spec 3"
    box:spawn({ "find", box.cache .. "/v1/logs", "-exec", "touch", "-d", "@1", "{}", "+" }):output()
    import(21, 2000, "old")
    assert.is_true(usage() < 1000)
    assert.is_false(disk.exists(log_of(1)))
    assert.equal("recalled", kiln.tune(spec).outcome)
    assert.equal(2000, #winners.list())
    assert.same({ "old 1", nil, true }, { current(1).winner, current(2), current(3).pinned })

    local previous = current(1)
    winners.propose(record(1, "first"), previous)
    winners.propose(record(1, "second"), previous)
    disk.write(log_of(4), released_line(4, "released", "x"))
    winners.forget "spec 5"
    import(2001, 3000, "new")
    assert.is_false(disk.exists(log_of(1)))
    assert.same({ "first", "released" }, { current(1).winner, current(4).winner, current(5) })
    assert.equal(2999, #winners.list())
    winners.clear()
    assert.same({}, winners.list())
  end)
end)

describe("timings", function()
  local function store(problem, first, last, uses)
    local log = timings.open(problem, "device")
    for candidate = first, last do
      log:put(plain.hash(candidate), { status = "timed", seconds = candidate, uses = uses })
    end
    log:close()
  end

  local function seconds(problem, candidate)
    return (timings.open(problem, "device"):get(plain.hash(candidate)) or {}).seconds
  end

  it("keep their newest results within a share of max_size, in one log and in all", function()
    box:setenv("KILN_MAX_SIZE", "2M")
    for edit = 0, 99 do
      store("edited", 10 * edit + 1, 10 * edit + 10, { ["/absent"] = "" })
    end
    assert.is_true(select(2, usage()) <= 2 ^ 14)
    assert.same(
      { 1000, 980 },
      { seconds("edited", 1000), seconds("edited", 980), seconds("edited", 1) }
    )
    for problem = 1, 100 do
      store(problem, 1, 1)
    end
    assert.equal(16, (usage()))
    assert.same({ 1 }, { seconds(100, 1), seconds(1, 1) })
  end)

  it("keep all of the last session, however large", function()
    box:setenv("KILN_MAX_SIZE", "1M")
    store("large", 1, 1000)
    assert.same({ 1, 1000 }, { seconds("large", 1), seconds("large", 1000) })
  end)

  it("keep few results for one candidate", function()
    for edit = 1, 100 do
      store("same", 1, 1, { ["/absent" .. edit] = "" })
      store("same", 2, 2)
    end
    assert.is_true(select(2, usage()) < 3000)
    assert.same({ 1, 2 }, { seconds("same", 1), seconds("same", 2) })
  end)
end)
