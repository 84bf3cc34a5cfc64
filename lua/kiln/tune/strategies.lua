-- A search strategy decides which candidates to measure. It is a function of a kiln.Search, and the
-- built-in strategies use nothing that a user's could not. This file has those, and runs any
-- strategy within the session's budget.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local numbers = require "kiln.tune.numbers"
local parameters = require "kiln.tune.parameters"
local plain = require "kiln.base.plain"

local M = {}

local GAIN_MIN = 1.01 -- Descent takes a smaller speed-up for noise.
local RANDOM_BATCH = 16
local BUDGET_SPENT = {} -- Raising this value ends a strategy.

--- What a strategy is given.
---@class kiln.Search
---@field candidates kiln.Candidate[]
---@field measure fun(candidates: kiln.Candidate[]): number[]
---Returns the seconds of each candidate, or math.huge for one that failed. It ends the strategy
---once the budget is spent.
---@field neighbours fun(candidate: kiln.Candidate, parameter?: string): kiln.Candidate[]
---Returns the candidates that are one step away, along one parameter or along any.
---@field trades fun(candidate: kiln.Candidate): kiln.Candidate[]
---Returns the candidates that have one parameter a step up, and another a step down.
---@field random fun(): number Returns a number between 0 and 1, from a sequence that `seed` fixes.

---@param search kiln.Search
local function exhaustive(search)
  search.measure(search.candidates)
end

--- Measures the candidates in the order of a Fisher-Yates shuffle.
---@param search kiln.Search
local function random(search)
  local shuffled = {}
  for i, candidate in ipairs(search.candidates) do
    local index = math.ceil(search.random() * i)
    shuffled[i] = shuffled[index]
    shuffled[index] = candidate
  end
  for first = 1, #shuffled, RANDOM_BATCH do
    search.measure { unpack(shuffled, first, math.min(first + RANDOM_BATCH - 1, #shuffled)) }
  end
end

--- Returns, for each family, the candidate that is nearest the middle of its space.
---@param search kiln.Search
---@return kiln.Candidate[]
local function middles(search)
  local list, indexes, distances = {}, {}, {}
  for _, candidate in ipairs(search.candidates) do
    local family = candidate.entrant
    local distance = 0
    for i, axis in ipairs(family.axes) do
      distance = distance + math.abs(candidate.point[i] - (#axis.values + 1) / 2)
    end
    indexes[family] = indexes[family] or #list + 1
    if distance < (distances[family] or math.huge) then
      distances[family] = distance
      list[indexes[family]] = candidate
    end
  end
  return list
end

--- Returns the fastest of `others`, if it beats `best`.
---@param search kiln.Search
---@param best kiln.Candidate
---@param others kiln.Candidate[]
---@return kiln.Candidate?
local function improve(search, best, others)
  local to_beat = search.measure({ best })[1] / GAIN_MIN
  local found
  for i, seconds in ipairs(search.measure(others)) do
    if seconds < to_beat then
      to_beat = seconds
      found = others[i]
    end
  end
  return found
end

--- A candidate that failed has no time to descend from. Returns `start` if it works, or else its
--- best neighbour, or else the first candidate of its family that works.
---@param search kiln.Search
---@param start kiln.Candidate
---@return kiln.Candidate?
local function find_working(search, start)
  if search.measure({ start })[1] < math.huge then return start end
  local neighbour = improve(search, start, search.neighbours(start))
  if neighbour then return neighbour end
  for _, candidate in ipairs(search.candidates) do
    local found = candidate.entrant == start.entrant and improve(search, start, { candidate })
    if found then return found end
  end
  return nil
end

--- Coordinate descent follows one parameter at a time. Where that gains nothing it moves two at
--- once, because tile sizes trade off against each other along a ridge.
---@param search kiln.Search
local function descent(search)
  local starts = middles(search)
  search.measure(starts)
  for _, start in ipairs(starts) do
    local best = find_working(search, start)
    while best do
      local before = best
      for _, axis in ipairs(start.entrant.axes) do
        repeat
          local better = improve(search, best, search.neighbours(best, axis.name))
          best = better or best
        until not better
      end
      if best == before then best = improve(search, best, search.trades(best)) end
    end
  end
end

---@type table<string, fun(search: kiln.Search)>
M.BUILT_IN = { exhaustive = exhaustive, random = random, descent = descent }

--- Makes a search's `measure`. Only the first request for a candidate counts against the budget.
---@param session kiln.TuningSession
---@return fun(candidates: kiln.Candidate[]): number[]
local function budgeted_measure(session)
  local trials_left = session.spec.budget.trials or math.huge
  local is_counted = {}
  return function(candidates)
    local new = {}
    for _, candidate in ipairs(candidates) do
      if type(candidate) ~= "table" or session.by_name[candidate.name] ~= candidate then
        errors.raise("usage", "a strategy measures a list of items from search.candidates")
      end
      if not is_counted[candidate] and #new < trials_left then
        is_counted[candidate] = true
        table.insert(new, candidate)
      end
    end
    trials_left = trials_left - #new
    session.first_round_only = #candidates < #session.candidates
    session:measure(new)
    local times = {}
    for i, candidate in ipairs(candidates) do
      if not (is_counted[candidate] and candidate.result) then error(BUDGET_SPENT) end
      times[i] = candidate.result.seconds or math.huge
    end
    return times
  end
end

---@param session kiln.TuningSession
---@return kiln.Search
local function new_search(session)
  local step = parameters.navigator(session.candidates)
  local search = {
    candidates = plain.copy(session.candidates),
    measure = budgeted_measure(session),
    random = numbers.random(plain.hash(session.spec.seed)),
  }
  function search.neighbours(candidate, parameter)
    local list = {}
    for i, axis in ipairs(candidate.entrant.axes) do
      if not parameter or parameter == axis.name then
        list[#list + 1] = step(candidate, { [i] = -1 })
        list[#list + 1] = step(candidate, { [i] = 1 })
      end
    end
    return list
  end
  function search.trades(candidate)
    local list = {}
    for up = 1, #candidate.entrant.axes do
      for down = 1, #candidate.entrant.axes do
        if up ~= down then list[#list + 1] = step(candidate, { [up] = 1, [down] = -1 }) end
      end
    end
    return list
  end
  return search
end

--- Runs a session's strategy until it returns or the budget is spent.
---@param session kiln.TuningSession
function M.run(session)
  session.deadline = core.now() + (session.spec.budget.seconds or math.huge)
  local ok, failure = pcall(session.spec.strategy, new_search(session))
  session.first_round_only = false
  if not ok and failure ~= BUDGET_SPENT then error(failure, 0) end
end

return M
