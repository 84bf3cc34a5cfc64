-- A search strategy decides which candidates to measure. It is a function of a kiln.Search, and the
-- built-in strategies use nothing that a user's could not. This file has those, and runs any
-- strategy within the session's budget.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local numbers = require "kiln.tune.numbers"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"

local M = {}

local GAIN_MIN = 1.01 -- Descent takes a smaller speed-up for noise.
local BATCH_SIZE = 16
local SAMPLE_SIZE = 1000 -- A sample of this size stands for a large set.
local STARTS_MAX = 100 -- Descent chooses its start in a large set from a sample of this size.
local STREAM_COUNT_MAX = 1e5
local BUDGET_SPENT = {} -- Raising this value ends a strategy.

--- What a strategy is given.
---@class kiln.Search
---@field candidates kiln.Candidate[] all of them, or a sample if there are too many to list
---@field is_large boolean whether candidates are found only as the search comes to them
---@field next kiln.CandidateStream returns the next candidates in their listed order
---@field sample kiln.CandidateStream returns random candidates that it has not returned before
---@field measure fun(candidates: kiln.Candidate[]): number[]
---Returns the seconds of each candidate, or math.huge for one that failed. It ends the strategy
---once the budget is spent.
---@field neighbours fun(candidate: kiln.Candidate, parameter?: string): kiln.Candidate[]
---Returns the candidates that are one step away, along one parameter or along any.
---@field trades fun(candidate: kiln.Candidate): kiln.Candidate[]
---Returns the candidates that have one parameter a step up, and another a step down.
---@field random fun(): number Returns a number between 0 and 1, from a sequence that `seed` fixes.

--- Measures all the candidates of a stream, in batches. In a large set the first batches are small,
--- because `where` may accept so few points that finding a whole batch would spend the budget.
---@param search kiln.Search
---@param stream kiln.CandidateStream
local function measure_all(search, stream)
  local batch = stream(search.is_large and 1 or BATCH_SIZE)
  while batch[1] do
    search.measure(batch)
    batch = stream(math.min(4 * #batch, BATCH_SIZE))
  end
end

---@param search kiln.Search
local function exhaustive(search)
  if search.is_large then return measure_all(search, search.next) end
  search.measure(search.candidates)
end

---@param search kiln.Search
local function random(search)
  measure_all(search, search.sample)
end

--- Returns, for each family, the candidate that is nearest the middle of its space.
---@param pool kiln.Candidate[] the candidates to choose from
---@return kiln.Candidate[]
local function middles(pool)
  local list, indexes, distances = {}, {}, {}
  for _, candidate in ipairs(pool) do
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
---@param pool kiln.Candidate[] the candidates to choose that last from
---@return kiln.Candidate?
local function find_working(search, start, pool)
  if search.measure({ start })[1] < math.huge then return start end
  local neighbour = improve(search, start, search.neighbours(start))
  if neighbour then return neighbour end
  for _, candidate in ipairs(pool) do
    local found = candidate.entrant == start.entrant and improve(search, start, { candidate })
    if found then return found end
  end
  return nil
end

--- Coordinate descent follows one parameter at a time. Where that gains nothing it moves two at
--- once, because tile sizes trade off against each other along a ridge.
---@param search kiln.Search
local function descent(search)
  local pool = search.is_large and search.sample(STARTS_MAX) or search.candidates
  local starts = middles(pool)
  search.measure(starts)
  for _, start in ipairs(starts) do
    local best = find_working(search, start, pool)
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
      if type(candidate) ~= "table" or session.candidates.by_name[candidate.name] ~= candidate then
        errors.raise("usage", "a strategy measures a list of items from search.candidates")
      end
      if not is_counted[candidate] and #new < trials_left then
        is_counted[candidate] = true
        table.insert(new, candidate)
      end
    end
    trials_left = trials_left - #new
    session.first_round_only = #candidates < session.candidates.size
    session:measure(new)
    local times = {}
    for i, candidate in ipairs(candidates) do
      if not (is_counted[candidate] and candidate.result) then error(BUDGET_SPENT) end
      times[i] = candidate.result.seconds or math.huge
    end
    return times
  end
end

--- Makes a search's `next` or `sample`, which checks its argument.
---@param name string
---@param stream kiln.CandidateStream
---@return kiln.CandidateStream
local function checked_stream(name, stream)
  return function(count)
    if not ranges.is_integer(count, 1, STREAM_COUNT_MAX) then
      local format = "a search's `%s` takes a count from 1 to %d, not %s"
      errors.raise("usage", format, name, STREAM_COUNT_MAX, plain.show(count))
    end
    return stream(count)
  end
end

--- Makes the list that is a search's `candidates`. Of a large set it is a sample, if the whole
--- would be too long.
---@param session kiln.TuningSession
---@return kiln.Candidate[]
local function list_candidates(session)
  local set = session.candidates
  local listed = set.list
  if listed then return plain.copy(listed) end
  local count = math.max(SAMPLE_SIZE, math.min(session.spec.budget.trials or 0, STREAM_COUNT_MAX))
  return set:list_all() or set:at_random(numbers.random(plain.hash(session.spec.seed)))(count)
end

---@param session kiln.TuningSession
---@return kiln.Search
local function new_search(session)
  local set = session.candidates
  local search = {
    is_large = not set.list,
    measure = budgeted_measure(session),
    next = checked_stream("next", set:in_order()),
    random = numbers.random(plain.hash(session.spec.seed)),
  }
  search.sample = checked_stream("sample", set:at_random(search.random))
  -- In a large set, only a strategy that reads `candidates` pays for the list.
  local class = {}
  function class.__index(_, field)
    if field == "candidates" then search.candidates = list_candidates(session) end
    return rawget(search, field)
  end
  if set.list then search.candidates = list_candidates(session) end
  function search.neighbours(candidate, parameter)
    local list = {}
    for i, axis in ipairs(candidate.entrant.axes) do
      if not parameter or parameter == axis.name then
        list[#list + 1] = set:step(candidate, { [i] = -1 })
        list[#list + 1] = set:step(candidate, { [i] = 1 })
      end
    end
    return list
  end
  function search.trades(candidate)
    local list = {}
    for up = 1, #candidate.entrant.axes do
      for down = 1, #candidate.entrant.axes do
        if up ~= down then list[#list + 1] = set:step(candidate, { [up] = 1, [down] = -1 }) end
      end
    end
    return list
  end
  return setmetatable(search, class)
end

--- Runs a session's strategy until it returns or the budget is spent.
---@param session kiln.TuningSession
function M.run(session)
  session.deadline = core.now() + (session.spec.budget.seconds or math.huge)
  local set = session.candidates
  function set.check_time()
    if session:is_out_of_time() then error(BUDGET_SPENT) end
  end
  local ok, failure = pcall(session.spec.strategy, new_search(session))
  set.check_time = nil
  session.first_round_only = false
  if not ok and failure ~= BUDGET_SPENT then error(failure, 0) end
  if not (next(set.made) or set:in_order()(1)[1]) then set:raise_empty() end
end

return M
