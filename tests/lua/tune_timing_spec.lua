-- How candidates are timed, chosen and searched for, on clocks that the tests make up.
local ffi = require "ffi"
local numbers = require "kiln.tune.numbers"
local races = require "kiln.tune.benchmark"
local searches = require "kiln.tune.searches"
local spaces = require "kiln.tune.spaces"
local strategies = require "kiln.tune.strategies"

--- Races kernels that take so many seconds, times `noise(index, count of its runs)`.
local function race(times, noise)
  local running, list = races.new(math.huge, true), {}
  for i, seconds in ipairs(times) do
    local racer = { runs = 0 }
    function racer.sample()
      racer.runs = racer.runs + 1
      return seconds * noise(i, racer.runs)
    end
    racer.first, list[i] = racer.sample(), racer
    running:enter(racer)
  end
  running:run()
  for i, racer in ipairs(list) do
    racer.verdict, racer.index = races.verdict(racer), i
  end
  return list, races.choose(list).index
end

local function steady()
  return 1
end

describe("a race", function()
  it("breaks a near tie the same way ten times, despite jitter", function()
    for seed = 1, 10 do
      local random = numbers.random(("%x"):format(seed * 7919))
      local _, winner = race({ 1.005e-3, 1e-3 }, function()
        return 1 + 0.06 * random()
      end)
      assert.equal(1, winner)
    end
  end)

  it("takes a later candidate that is plainly faster", function()
    assert.equal(2, select(2, race({ 1.06e-3, 1e-3 }, steady)))
  end)

  it("is not swayed by a few stalls", function()
    local list, winner = race({ 1.1e-3, 1e-3 }, function(index, run)
      return index == 2 and run % 4 == 0 and 50 or 1
    end)
    assert.same({ 2, 1e-3 }, { winner, list[2].verdict.seconds })
  end)

  it("runs a slow candidate once, and a close one many times", function()
    local list = race({ 0.02, 0.2, 0.032, 0.0205 }, steady)
    assert.same(
      { 1, "dropped", 0.2 },
      { list[2].runs, list[2].verdict.status, list[2].verdict.seconds }
    )
    assert.equal(2, list[3].runs)
    assert.equal(1, race({ 0.03, 0.2, 0.1, 0.02 }, steady)[3].runs)
    assert.same({ "timed", 7 }, { list[4].verdict.status, list[4].verdict.samples })
  end)

  it("forgives a cold first run", function()
    assert.equal(
      2,
      select(
        2,
        race({ 2e-5, 1e-5 }, function(index, run)
          return index == 2 and run == 1 and 300 or 1
        end)
      )
    )
  end)

  it("forgives a short kernel a cold first run and a stall together", function()
    for stalled = 2, 12 do
      local _, winner = race({ 2e-5, 1e-5 }, function(index, run)
        return index == 2 and (run == 1 or run == stalled) and 300 or 1
      end)
      assert.equal(2, winner)
    end
  end)

  it("times many calls at once, unless they use up their input", function()
    for repeats, calls in pairs { [true] = 200, [false] = 1 } do
      local racer = { first = 1e-6 }
      function racer.sample()
        return 1e-6
      end
      races.new(math.huge, repeats):heat(racer)
      assert.near(calls, racer.calls, 1)
    end
  end)
end)

describe("a strategy", function()
  local SPACE = { a = { 1, 2, 3, 4, 5, 6, 7, 8, 9 }, b = { 1, 2, 3, 4, 5, 6, 7, 8, 9 } }

  --- Gives the best name that it measured, and all in order.
  local function search(strategy, cost, budget, where)
    local contest =
      { candidates = {}, by_name = {}, rules = { strategy = strategy, budget = budget or {} } }
    local entrant = { name = "k", axes = spaces.axes("k", SPACE), parameters = {}, where = where }
    spaces.enumerate(contest.candidates, entrant, {})
    local names = {}
    for _, candidate in ipairs(contest.candidates) do
      contest.by_name[candidate.name] = candidate
    end
    function contest.measure(_, list)
      for _, candidate in ipairs(list) do
        names[#names + 1] = candidate.name
        candidate.verdict = { seconds = cost(candidate.parameters), spread = 0 }
      end
    end
    searches.run(contest)
    return races.choose(contest.candidates).name, names
  end

  local function bowl(p)
    return 1 + math.abs(p.a - 8) + math.abs(p.b - 2)
  end

  it("exhaustive measures all once", function()
    local best, names = search(strategies.exhaustive, bowl)
    assert.same({ "k a=8 b=2", 81 }, { best, #names })
  end)

  it("descent finds the bottom of a bowl in a third of that, over gaps in the space", function()
    local best, names = search(strategies.descent, bowl, nil, function(p)
      return p.a ~= 6 and p.b ~= 3
    end)
    assert.equal("k a=8 b=2", best)
    assert.is_true(#names <= 27)
  end)

  it("descent follows a ridge, and finds a way out from among losers", function()
    assert.equal("k a=9 b=1", (search(strategies.descent, function(p)
      return 1 + 10 * math.abs(p.a + p.b - 10) + p.b / 2
    end)))
    assert.equal("k a=8 b=2", (search(strategies.descent, function(p)
      return p.b <= 2 and bowl(p) or nil
    end)))
  end)

  it("random keeps to its budget, repeats itself, and leaves math.random alone", function()
    math.randomseed(1)
    local next_number = math.random()
    math.randomseed(1)
    local _, names = search(strategies.random, bowl, { trials = 20 })
    assert.equal(20, #names)
    assert.are_not.equal("k a=1 b=2", names[2])
    assert.same(names, select(2, search(strategies.random, bowl, { trials = 20 })))
    assert.equal(next_number, math.random())
  end)
end)

describe("narrow floats", function()
  it("have the values that their formats give them", function()
    for name, codes in pairs {
      fp16 = {
        [0x3c00] = 1,
        [0xc100] = -2.5,
        [0x7bff] = 65504,
        [1] = 2 ^ -24,
        [0xfc00] = -math.huge,
      },
      bf16 = { [0x3f80] = 1, [0xc020] = -2.5, [0x7f80] = math.huge },
      fp8e4nv = { [0x38] = 1, [0x7e] = 448, [1] = 2 ^ -9 },
      fp8e4b8 = { [0x40] = 1, [0x7f] = 240 },
      fp8e5 = { [0x3c] = 1, [0x7b] = 57344 },
      fp8e5b16 = { [0x40] = 1, [0x7f] = 57344 },
    } do
      local memory = ffi.new "uint16_t[1]"
      local get, set = numbers.access(name, memory)
      for code, value in pairs(codes) do
        set(0, value)
        assert.same({ code, value }, { memory[0], get(0) }, name)
      end
      set(0, 0 / 0)
      assert.is_true(get(0) ~= get(0))
    end
  end)
end)
