-- kiln.tune: finds the fastest candidate that is also right, or recalls which that was.
local config = require "kiln.base.config"
local contests = require "kiln.tune.session"
local core = require "kiln.base.core"
local doubts = require "kiln.tune.stale"
local errors = require "kiln.base.errors"
local lineups = require "kiln.tune.candidates"
local plain = require "kiln.base.plain"
local problems = require "kiln.tune.problems"
local progress = require "kiln.async.progress"
local races = require "kiln.tune.benchmark"
local results = require "kiln.tune.results"
local rules_of = require("kiln.tune.spec").read
local searches = require "kiln.tune.searches"
local uses = require "kiln.tune.dependencies"
local winners = require "kiln.tune.winners"

local M = {}

local REASONS_MAX = 50

--- A contest that is to be settled.
---@class kiln.Challenge
---@field rules kiln.Rules
---@field problem kiln.Problem
---@field fillings table<string, kiln.Filling>
---@field topic? string if a winner serves more than this problem: what it serves
---@field pointers_on? kiln.Device

---@param lineup kiln.Lineup
---@return string
local function search_of(lineup)
  local names = {}
  for i, candidate in ipairs(lineup.candidates) do
    names[i] = candidate.name
  end
  return plain.hash { names, lineup.rules.manner }
end

--- A digest of what some candidates run. Under a topic, each call brings a grid of its own.
---@param challenge kiln.Challenge
---@param candidates kiln.Candidate[]
---@return string
local function evidence_of(challenge, candidates)
  local parts = {}
  for i, candidate in ipairs(candidates) do
    parts[i] = candidate.code and { candidate.code, not challenge.topic and candidate.entry.grid }
      or false
  end
  return plain.hash(parts)
end

--- The candidates as they were when a record was made, if the problem may have differed then.
---@param challenge kiln.Challenge
---@param lineup kiln.Lineup
---@param record kiln.Winner
---@return kiln.Lineup
local function lineup_then(challenge, lineup, record)
  if not record.tried_on or plain.hash(record.tried_on) == plain.hash(challenge.problem) then
    return lineup
  end
  local earlier = lineups.new(challenge.rules, record.tried_on)
  earlier.lacks_grid = true
  return earlier
end

--- The candidates that a record rests on, if all is as it was; or else nil, and what is not.
---@param challenge kiln.Challenge
---@param lineup kiln.Lineup
---@param record kiln.Winner
---@param is_strict boolean whether the losers count too
---@return kiln.Candidate[]?
---@return string?
local function confirm(challenge, lineup, record, is_strict)
  local winner, tried = lineup.by_name[record.winner], {}
  if not winner then return nil, "is no longer a candidate" end
  if record.check ~= contests.check_of(challenge.rules, challenge.fillings) then
    return nil, "was verified in another way"
  end
  if is_strict and record.search ~= search_of(lineup) then return nil end
  lineup:build { winner, lineup.reference }
  if record.code ~= evidence_of(challenge, { winner, lineup.reference }) then
    return nil, "or the reference has changed since"
  end
  local used = record.own_uses or record.portable_uses or record.uses or {}
  if not uses.stand(uses.without_system(used)) then
    return nil, "or the reference uses a file that has changed since"
  end
  if not (is_strict and record.tried) then return { winner } end
  for i, place in ipairs(record.tried) do
    tried[i] = lineup.candidates[place]
  end
  lineup:build(tried)
  return record.evidence == evidence_of(challenge, tried) and uses.stand(record.uses) and tried
    or nil
end

---@param lineup kiln.Lineup
---@param name string
---@param role string
---@return kiln.Candidate
local function take_by_name(lineup, name, role)
  local winner = lineup:named(name, role)
  lineup:build { winner }
  if winner.code then return winner end
  return errors.raise(
    "compile",
    "%s: '%s' does not build: %s",
    lineup.rules.name,
    name,
    winner.verdict.reason
  )
end

--- The result that a record stands for; or nil, and what has become of its winner.
---@param challenge kiln.Challenge
---@param lineup kiln.Lineup
---@param record kiln.Winner?
---@return kiln.Tuning?
---@return string?
local function recall(challenge, lineup, record)
  if not (record and record.winner) then return nil end
  if record.pinned then
    return (results.new("pinned", lineup, take_by_name(lineup, record.winner, "pinned winner")))
  end
  if not lineup.by_name[record.winner] then return nil, "is no longer a candidate" end
  local earlier = lineup_then(challenge, lineup, record)
  local tried, change = confirm(challenge, earlier, record, config.values.tune ~= "never")
  if not tried then return nil, change end
  local contest = contests.new(earlier, challenge.fillings)
  for _, candidate in ipairs(tried) do
    candidate.verdict = candidate.verdict or contest:stored_verdict(candidate)
  end
  local winner = earlier.by_name[record.winner]
  winner.verdict = winner.verdict
    or { status = "timed", seconds = record.seconds, is_stored = true }
  return (results.new("recalled", earlier, winner, tried))
end

--- A bundled winner is confirmed as an imported one is. Where nothing may be built, one
--- that cannot be, or that won on another machine, is still the best guess there is.
---@param challenge kiln.Challenge
---@param lineup kiln.Lineup
---@param contest kiln.Winner so far, only which contest it is
---@return kiln.Tuning?
---@return any failure of the best guess, if none could be built
local function recall_bundled(challenge, lineup, contest)
  local guesses, failure = {}, nil
  for _, record in ipairs(require("kiln.bundle").winners(contest)) do
    local is_own = record.key == contest.key
    local result = is_own and config.values.compile ~= "never" and recall(challenge, lineup, record)
    if result then return result end
    table.insert(guesses, is_own and 1 or #guesses + 1, record)
  end
  for _, record in ipairs(config.values.compile == "never" and guesses or {}) do
    local ok, winner = pcall(take_by_name, lineup, record.winner, "bundled winner")
    if ok then
      winner.verdict = { status = "timed", seconds = record.seconds, is_stored = true }
      return (results.new("recalled", lineup, winner))
    end
    errors.pass_interrupt(winner)
    failure = failure or winner
  end
  return nil, failure
end

---@param record kiln.Winner?
local function note_use(record)
  if record and config.values.record then require("kiln.bundle.recorder").winner(record) end
end

---@param contest kiln.Contest
---@return any never
local function give_up(contest)
  local name, judged, lines = contest.rules.name, contest:judged(), {}
  if not judged[1] then errors.raise("usage", "%s: its strategy measured nothing", name) end
  for i = 1, math.min(#judged, REASONS_MAX) do
    local verdict = judged[i].verdict --[[@as kiln.Verdict]]
    local reason = verdict.reason:gsub("\n", "\n    ")
    lines[i] = ("\n  %s: %s: %s"):format(judged[i].name, verdict.status, reason)
  end
  if #judged > REASONS_MAX then
    lines[#lines + 1] = ("\n  and %d more, in `rows`"):format(#judged - REASONS_MAX)
  end
  local failure = errors.new("tune", "%s: every candidate lost%s", name, table.concat(lines))
  failure.rows = results.rows(judged)
  error(failure)
end

--- Runs some candidates again, however late it is. Returns whether there were any.
---@param contest kiln.Contest
---@param candidates kiln.Candidate[]
---@return boolean
local function retry(contest, candidates)
  contest.deadline = math.huge
  contest:doubt(candidates)
  contest:measure(candidates)
  return candidates[1] ~= nil
end

--- One that was dropped has not been checked again, so it runs with no leader to trail.
---@param contest kiln.Contest
---@return kiln.Candidate?
local function choose_winner(contest)
  local winner = races.choose((contest:judged()))
  if not winner or winner.verdict.status ~= "dropped" then return winner end
  contest:doubt { winner }
  contest.leader = math.huge
  contest:measure { winner }
  return choose_winner(contest)
end

---@param contest kiln.Contest
---@return kiln.Candidate
local function search(contest)
  searches.run(contest)
  retry(contest, doubts.strangers(contest))
  repeat
  until not retry(contest, doubts.dropped_too_soon(contest))
  local winner = choose_winner(contest)
  if winner then return winner end
  local losers = doubts.old_losers(contest)
  if not losers[1] then return give_up(contest) end
  contest:doubt(losers)
  return search(contest)
end

---@param challenge kiln.Challenge
---@param lineup kiln.Lineup
---@return kiln.Contest
---@return kiln.Candidate
local function hold_contest(challenge, lineup)
  local contest = contests.new(lineup, challenge.fillings)
  contest.pointers_on = challenge.pointers_on
  local stop_bar = progress.start(function()
    return #contest:judged(),
      math.min(#contest.candidates, challenge.rules.budget.trials or math.huge)
  end)
  local ok, winner = pcall(search, contest)
  contest:close()
  if stop_bar then stop_bar() end
  if not ok then error(winner, 0) end
  return contest, winner
end

---@param challenge kiln.Challenge
---@param contest kiln.Contest
---@param winner kiln.Candidate
---@param record kiln.Winner so far, only which contest it is of
local function fill_in(challenge, contest, winner, record)
  local judged, places = contest:judged()
  record.winner, record.parameters, record.seconds = winner.name, {}, winner.verdict.seconds
  for _, axis in ipairs(winner.entrant.axes) do
    record.parameters[axis.name] = winner.parameters[axis.name]
  end
  record.check, record.search =
    contests.check_of(challenge.rules, challenge.fillings), search_of(contest.lineup)
  record.code = evidence_of(challenge, { winner, contest.lineup.reference })
  record.tried, record.evidence, record.uses = places, evidence_of(challenge, judged), {}
  record.own_uses = winner.verdict.uses or {}
  record.portable_uses = uses.portable(record.own_uses)
  record.tried_on = challenge.topic and challenge.problem
  for _, candidate in ipairs(judged) do
    for path, digest in pairs(candidate.verdict.uses or {}) do
      record.uses[path] = digest
    end
  end
end

---@param record kiln.Winner
---@param previous kiln.Winner?
---@param change string?
local function refuse_miss(record, previous, change)
  local cause = previous
      and change
      and ("its stored winner '%s' %s"):format(previous.winner, change)
    or "it has no stored winner"
  local format = "%s cannot be tuned for %s on %s, as the setting tune is never; and %s"
  errors.raise("miss", format, record.name, record.problem, record.device, cause)
end

---@param challenge kiln.Challenge
---@return kiln.Tuning
function M.settle(challenge)
  local start, rules = core.now(), challenge.rules
  local lineup = lineups.new(rules, challenge.problem)
  if rules.winner then
    return results.new("pinned", lineup, take_by_name(lineup, rules.winner, "winner"))
  end
  local devices, label = lineup:devices()
  local record = {
    name = rules.name,
    device = label,
    problem = challenge.topic or problems.describe(challenge.problem),
  }
  record.key = plain.hash { rules.name, challenge.topic or challenge.problem, devices }
  local previous = winners.current(record.key)
  local bundled, failure
  if config.values.bundle and not (previous and previous.pinned) then
    bundled, failure = recall_bundled(challenge, lineup, record)
  end
  if bundled then return bundled end
  local result, change = recall(challenge, lineup, previous)
  if not result and winners.pull(record.key) then
    previous = winners.current(record.key)
    result, change = recall(challenge, lineup, previous)
  end
  note_use(result and previous)
  if result then return result end
  if errors.is_error(failure) and failure.kind == "miss" then error(failure) end
  if config.values.tune == "never" then refuse_miss(record, previous, change) end

  local contest, winner = hold_contest(challenge, lineup)
  fill_in(challenge, contest, winner, record)
  winners.propose(record, previous)
  local agreed = winners.current(record.key) or record
  result = agreed.id ~= record.id and recall(challenge, lineup, agreed)
    or results.new("tuned", lineup, winner, (contest:judged()))
  note_use(result.outcome == "tuned" and record or agreed)
  result.trials, result.seconds = contest.trials, core.now() - start
  return result
end

---@param spec kiln.TuneSpec
---@return kiln.Tuning
function M.run(spec)
  local rules = rules_of(spec)
  local problem, fillings = problems.read(spec.arguments or {})
  return M.settle { rules = rules, problem = problem, fillings = fillings }
end

return M
