-- Verdicts that were fair in the company where they were given, and may not be in this one.
local races = require "kiln.tune.benchmark"

local M = {}

--- With no reference, candidates from different contests have never been held to each other. Gives
--- one of each family but the contest's own, which until it has run a trial is the first.
---@param contest kiln.Contest
---@return kiln.Candidate[]
function M.strangers(contest)
  local list, own, seen = {}, contest.family, {}
  for _, candidate in ipairs((contest:judged())) do
    local family = candidate.verdict.seconds and candidate.verdict.family
    own = own or family
    if family and family ~= own and not seen[family] then
      list[#list + 1], seen[family] = candidate, true
    end
  end
  return list
end

--- Those near the lead with few samples: they ran only a heat, or trailed a leader that has gone.
---@param contest kiln.Contest
---@return kiln.Candidate[]
function M.dropped_too_soon(contest)
  local list, judged, best = {}, contest:judged(), math.huge
  for _, candidate in ipairs(judged) do
    best = math.min(best, candidate.verdict.seconds or math.huge)
  end
  for _, candidate in ipairs(judged) do
    local verdict = candidate.verdict --[[@as kiln.Verdict]]
    local is_close = verdict.status == "dropped" and not races.is_behind(verdict, best)
    if is_close and not contest.doubted[candidate] then list[#list + 1] = candidate end
  end
  return list
end

--- Stored losses may have come of mistaken inputs, so if all have lost they are not the last word.
---@param contest kiln.Contest
---@return kiln.Candidate[]
function M.old_losers(contest)
  local list = {}
  for _, candidate in ipairs((contest:judged())) do
    if candidate.verdict.seconds then return {} end
    if candidate.verdict.is_stored then list[#list + 1] = candidate end
  end
  return list
end

return M
