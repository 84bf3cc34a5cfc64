-- Tests how candidates are timed, chosen and searched for, on made-up clocks.
local benchmark = require "kiln.tune.benchmark"
local candidates = require "kiln.tune.candidates"
local ffi = require "ffi"
local numbers = require "kiln.tune.numbers"
local parameters = require "kiln.tune.parameters"
local strategies = require "kiln.tune.strategies"

--- Benchmarks kernels that take so many seconds, times `noise(index, count of its runs)`.
local function time_all(times, noise)
  local running, list = benchmark.new(math.huge, true), {}
  for i, seconds in ipairs(times) do
    local candidate = { runs = 0 }
    function candidate.sample()
      candidate.runs = candidate.runs + 1
      return seconds * noise(i, candidate.runs)
    end
    candidate.first, list[i] = candidate.sample(), candidate
    running:add(candidate)
  end
  running:run()
  for i, candidate in ipairs(list) do
    candidate.result, candidate.index = benchmark.result(candidate), i
  end
  return list, benchmark.choose(list).index
end

local function steady()
  return 1
end

describe("a benchmark", function()
  it("breaks a near tie the same way ten times, despite jitter", function()
    for seed = 1, 10 do
      local random = numbers.random(("%x"):format(seed * 7919))
      local _, winner = time_all({ 1.005e-3, 1e-3 }, function()
        return 1 + 0.06 * random()
      end)
      assert.equal(1, winner)
    end
  end)

  it("takes a later candidate that is plainly faster", function()
    assert.equal(2, select(2, time_all({ 1.06e-3, 1e-3 }, steady)))
  end)

  it("is not swayed by a few stalls", function()
    local list, winner = time_all({ 1.1e-3, 1e-3 }, function(index, run)
      return index == 2 and run % 4 == 0 and 50 or 1
    end)
    assert.same({ 2, 1e-3 }, { winner, list[2].result.seconds })
  end)

  it("runs a slow candidate once, and a close one many times", function()
    local list = time_all({ 0.02, 0.2, 0.032, 0.0205 }, steady)
    assert.same(
      { 1, "dropped", 0.2 },
      { list[2].runs, list[2].result.status, list[2].result.seconds }
    )
    assert.equal(2, list[3].runs)
    assert.equal(1, time_all({ 0.03, 0.2, 0.1, 0.02 }, steady)[3].runs)
    assert.same({ "timed", 7 }, { list[4].result.status, list[4].result.samples })
  end)

  it("forgives a cold first run", function()
    assert.equal(
      2,
      select(
        2,
        time_all({ 2e-5, 1e-5 }, function(index, run)
          return index == 2 and run == 1 and 300 or 1
        end)
      )
    )
  end)

  it("forgives a short kernel a cold first run and a stall together", function()
    for stalled = 2, 12 do
      local _, winner = time_all({ 2e-5, 1e-5 }, function(index, run)
        return index == 2 and (run == 1 or run == stalled) and 300 or 1
      end)
      assert.equal(2, winner)
    end
  end)

  it("times many calls at once, unless they use up their input", function()
    for repeats, calls in pairs { [true] = 200, [false] = 1 } do
      local candidate = { first = 1e-6 }
      function candidate.sample()
        return 1e-6
      end
      benchmark.new(math.huge, repeats):run_first_round(candidate)
      assert.near(calls, candidate.calls, 1)
    end
  end)
end)

describe("a strategy", function()
  local SPACE = { a = { 1, 2, 3, 4, 5, 6, 7, 8, 9 }, b = { 1, 2, 3, 4, 5, 6, 7, 8, 9 } }

  --- Gives the best name that it measured, and all in order.
  local function search(strategy, cost, budget, where, space)
    local axes = parameters.axes("k", space or SPACE)
    local family = { name = "k", axes = axes, parameters = {}, where = where }
    local spec = { name = "s", strategy = strategy, budget = budget or {}, families = { family } }
    local session = { candidates = candidates.new(spec, {}), spec = spec }
    local names, measured = {}, {}
    function session.is_out_of_time()
      return spec.budget.seconds == 0 and names[1] ~= nil
    end
    function session.measure(_, list)
      for _, candidate in ipairs(list) do
        names[#names + 1] = candidate.name
        measured[#measured + 1] = candidate
        candidate.result = { seconds = cost(candidate.parameters), spread = 0 }
      end
    end
    strategies.run(session)
    return benchmark.choose(measured).name, names
  end

  local function bowl(p)
    return 1 + math.abs(p.a - 8) + math.abs(p.b - 2)
  end

  it("exhaustive measures all once", function()
    local best, names = search(strategies.BUILT_IN.exhaustive, bowl)
    assert.same({ "k a=8 b=2", 81 }, { best, #names })
  end)

  it("descent finds the bottom of a bowl in a third of that, over gaps in the space", function()
    local best, names = search(strategies.BUILT_IN.descent, bowl, nil, function(p)
      return p.a ~= 6 and p.b ~= 3
    end)
    assert.equal("k a=8 b=2", best)
    assert.is_true(#names <= 27)
  end)

  it("descent follows a ridge, and finds a way out from among losers", function()
    assert.equal("k a=9 b=1", (search(strategies.BUILT_IN.descent, function(p)
      return 1 + 10 * math.abs(p.a + p.b - 10) + p.b / 2
    end)))
    assert.equal("k a=8 b=2", (search(strategies.BUILT_IN.descent, function(p)
      return p.b <= 2 and bowl(p) or nil
    end)))
  end)

  it("random keeps to its budget, repeats itself, and leaves math.random alone", function()
    math.randomseed(1)
    local next_number = math.random()
    math.randomseed(1)
    local _, names = search(strategies.BUILT_IN.random, bowl, { trials = 20 })
    assert.equal(20, #names)
    assert.are_not.equal("k a=1 b=2", names[2])
    assert.same(names, select(2, search(strategies.BUILT_IN.random, bowl, { trials = 20 })))
    assert.equal(next_number, math.random())
  end)

  it("random comes to every candidate once", function()
    local _, names = search(strategies.BUILT_IN.random, bowl)
    local _, all = search(strategies.BUILT_IN.exhaustive, bowl)
    table.sort(names)
    assert.same(all, names)
  end)

  describe("in a large space", function()
    local values = {}
    for i = 1, 100 do
      values[i] = i
    end
    local LARGE = { a = values, b = values, c = values }

    it("tests only the points that it comes to", function()
      local function cost(p)
        return 1.1 ^ (math.abs(p.a - 8) + math.abs(p.b - 72) + math.abs(p.c - 30))
      end
      local best = {}
      for name, strategy in pairs(strategies.BUILT_IN) do
        local tested = 0
        local function where(p)
          tested = tested + 1
          return p.c % 3 == 0
        end
        local names
        best[name], names = search(strategy, cost, { trials = 200 }, where, LARGE)
        assert.is_true(tested < 10000 and #names <= 200, name)
        for _, each in ipairs(names) do
          assert.equal(0, each:match "c=(%d+)" % 3)
        end
      end
      assert.same({ "k a=8 b=72 c=30", "k a=1 b=6 c=30" }, { best.descent, best.exhaustive })
    end)

    it("stops testing points when its time is spent", function()
      local tested = 0
      local _, names = search(strategies.BUILT_IN.exhaustive, bowl, { seconds = 0 }, function()
        tested = tested + 1
        return tested == 1
      end, LARGE)
      assert.same({ 1, 1 }, { #names, tested })
    end)

    it("is given all the candidates if they can be listed, and otherwise a sample", function()
      local counts = {}
      local function count(given)
        table.insert(counts, #given.candidates)
        given.measure { given.candidates[1] }
      end
      search(count, bowl, { trials = 1 }, nil, LARGE)
      search(count, bowl, { trials = 1 }, function(p)
        return p.a == 5 and p.b < 20
      end, { a = values, b = values, c = { unpack(values, 1, 11) } })
      assert.same({ 1000, 209 }, counts)
    end)

    it("needs a budget, and a candidate", function()
      local _, failure = pcall(search, strategies.BUILT_IN.random, bowl, nil, nil, LARGE)
      assert.matches("give it a `budget`", failure.message)
      local space = { a = values, b = values, c = { unpack(values, 1, 11) } }
      _, failure = pcall(
        search,
        strategies.BUILT_IN.random,
        bowl,
        { trials = 1 },
        function() end,
        space
      )
      assert.matches("`where` leaves no candidate", failure.message)
    end)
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
