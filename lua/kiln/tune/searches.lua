-- Runs a strategy over a contest's candidates, within its budget.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local numbers = require "kiln.tune.numbers"
local plain = require "kiln.base.plain"
local spaces = require "kiln.tune.spaces"

local M = {}

local SPENT = {} -- raised to end a strategy

--- What a strategy is given.
---@class kiln.Search
---@field candidates kiln.Candidate[]
---@field measure fun(candidates: kiln.Candidate[]): number[] seconds; math.huge for a loser
---@field neighbours fun(candidate: kiln.Candidate, parameter?: string): kiln.Candidate[]
---@field trades fun(candidate: kiln.Candidate): kiln.Candidate[] one parameter up and another down
---@field random fun(): number

---@param contest kiln.Contest
---@return fun(candidates: kiln.Candidate[]): number[]
local function measurer(contest)
  local left, asked = contest.rules.budget.trials or math.huge, {}
  return function(candidates)
    local fresh, times, is_cut = {}, {}, false
    for _, candidate in ipairs(candidates) do
      if type(candidate) ~= "table" or contest.by_name[candidate.name] ~= candidate then
        errors.raise("usage", "a strategy measures a list of items from search.candidates")
      end
      is_cut = is_cut or not asked[candidate] and #fresh >= left
      if not (is_cut or asked[candidate]) then
        fresh[#fresh + 1], asked[candidate] = candidate, true
      end
    end
    left = left - #fresh
    contest.heats_only = #candidates < #contest.candidates
    contest:measure(fresh)
    for i, candidate in ipairs(candidates) do
      if not (asked[candidate] and candidate.verdict) then error(SPENT) end
      times[i] = candidate.verdict.seconds or math.huge
    end
    return times
  end
end

---@param contest kiln.Contest
---@return kiln.Search
local function new_search(contest)
  local step = spaces.navigator(contest.candidates)
  local search = { candidates = plain.copy(contest.candidates), measure = measurer(contest) }
  search.random = numbers.random(plain.hash(contest.rules.seed))
  function search.neighbours(candidate, parameter)
    local list = {}
    for i, axis in ipairs(candidate.entrant.axes) do
      for direction = -1, (parameter or axis.name) == axis.name and 1 or -2, 2 do
        list[#list + 1] = step(candidate, { [i] = direction })
      end
    end
    return list
  end
  function search.trades(candidate)
    local list, count = {}, #candidate.entrant.axes
    for up = 1, count do
      for down = 1, count do
        list[#list + 1] = up ~= down and step(candidate, { [up] = 1, [down] = -1 }) or nil
      end
    end
    return list
  end
  return search
end

---@param contest kiln.Contest
function M.run(contest)
  contest.deadline = core.now() + (contest.rules.budget.seconds or math.huge)
  local ok, failure = pcall(contest.rules.strategy, new_search(contest))
  contest.heats_only = false
  if not ok and failure ~= SPENT then error(failure, 0) end
end

return M
