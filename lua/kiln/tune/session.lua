-- A contest: gets a verdict on each candidate that is asked about, from the store or a trial.
local caches = require "kiln.store"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local futures = require "kiln.async.futures"
local inputs = require "kiln.tune.inputs"
local parcels = require "kiln.pickle"
local plain = require "kiln.base.plain"
local tasks = require "kiln.async.tasks"
local timings = require "kiln.tune.timings"
local trials = require "kiln.tune.trials"

local M = {}

local BATCH_MAX = 256 -- built before any of them is timed

---@class kiln.Contest
---@field lineup kiln.Lineup
---@field rules kiln.Rules
---@field candidates kiln.Candidate[]
---@field by_name table<string, kiln.Candidate>
---@field fillings table<string, kiln.Filling>
---@field check string a digest of all that a verdict rests on, beside the candidate
---@field tried table<kiln.Candidate, true>
---@field timings table<kiln.Site, kiln.Timings>
---@field folder? string
---@field cleaner? ffi.cdata* removes the folder, even if the contest's task is cancelled
---@field expected? kiln.Verdict the reference's
---@field standard? kiln.Candidate what left the expected results
---@field family? string as in a kiln.Verdict
---@field leader number
---@field deadline number
---@field heats_only? boolean while a strategy feels its way; the finalists meet afterwards
---@field has_run table<kiln.Candidate, true>
---@field trials integer how many those are
---@field doubted table<kiln.Candidate, true> those whose stored verdicts will not do
---@field pointers_on? kiln.Device where the caller's bare pointers point
local Contest = {}
Contest.__index = Contest

--- A digest of how candidates are verified, but for the reference's code.
---@param rules kiln.Rules
---@param fillings table<string, kiln.Filling>
---@return string
function M.check_of(rules, fillings)
  local fills = {}
  for name, filling in pairs(fillings) do
    fills[name] = filling.fill
  end
  return parcels.digest { rules.check, fills }
end

---@param lineup kiln.Lineup
---@param fillings table<string, kiln.Filling>
---@return kiln.Contest
function M.new(lineup, fillings)
  local reference, rules = lineup.reference, lineup.rules
  lineup:build { reference }
  if reference and not reference.code then
    errors.raise(
      "usage",
      "%s: its reference did not build: %s",
      rules.name,
      reference.verdict.reason
    )
  end
  return setmetatable({
    lineup = lineup,
    rules = rules,
    candidates = lineup.candidates,
    by_name = lineup.by_name,
    fillings = fillings,
    check = plain.hash {
      M.check_of(rules, fillings),
      reference and { reference.code, reference.entry.grid },
    },
    tried = {},
    doubted = {},
    has_run = {},
    timings = {},
    leader = math.huge,
    deadline = math.huge,
    trials = 0,
  }, Contest)
end

---@param candidate kiln.Candidate
---@return kiln.Timings
---@return string id
function Contest:slot_of(candidate)
  local site = self.lineup:site_of(candidate.entrant)
  self.timings[site] = self.timings[site] or timings.open(self.lineup.problem, site.identity)
  return self.timings[site], plain.hash { candidate.code, candidate.entry.grid, self.check }
end

---@param candidate kiln.Candidate
---@return kiln.Verdict?
function Contest:stored_verdict(candidate)
  local stored, id = self:slot_of(candidate)
  return stored:get(id)
end

--- Its stored verdict, unless a trial might now go otherwise.
---@param candidate kiln.Candidate
---@return kiln.Verdict?
function Contest:trusted_verdict(candidate)
  local verdict = not self.doubted[candidate] and self:stored_verdict(candidate)
  if not verdict or verdict.is_chance then return nil end
  return (verdict.timeout or math.huge) >= self.rules.timeout and verdict or nil
end

--- Sets aside some verdicts, so that their candidates are run when they are next measured.
---@param candidates kiln.Candidate[]
function Contest:doubt(candidates)
  for _, candidate in ipairs(candidates) do
    self.doubted[candidate], candidate.verdict = true, nil
  end
  self.leader = math.huge
  for _, candidate in ipairs((self:judged())) do
    self.leader = math.min(self.leader, candidate.verdict.seconds or math.huge)
  end
end

--- Makes the inputs, when they are first needed.
function Contest:open_folder()
  if self.folder then return end
  local scratch, reason = caches.for_misses().store:scratch()
  local folder = scratch and core.temporary_folder(scratch .. "/tune-")
  if not folder then
    return errors.raise("system", "cannot make a folder for trials: %s", reason)
  end
  self.folder, self.cleaner =
    folder, ffi.gc(ffi.new "char[1]", function()
      core.remove(folder)
    end)
  inputs.write(self.lineup.problem, self.fillings, folder, self.pointers_on)
end

function Contest:close()
  if self.folder then core.remove(self.folder) end
  self.folder = nil
  for _, stored in pairs(self.timings) do
    stored:close()
  end
end

---@param device? kiln.Device
---@return kiln.TrialOrder
function Contest:order_for(device)
  self:open_folder()
  return {
    problem = self.lineup.problem,
    folder = self.folder,
    device = device and { kind = device.kind, index = device.index },
    changed = self.expected and self.expected.changed,
    tolerance = self.rules.tolerance,
    timeout = self.rules.timeout,
    leader = self.leader,
    deadline = self.deadline,
    heats_only = self.heats_only,
  }
end

--- Has a candidate leave the results that the others are held to. Gives its verdict if it cannot.
---@param candidate kiln.Candidate
---@return kiln.Verdict? loss
function Contest:take_standard(candidate)
  local order = self:order_for(self.lineup:site_of(candidate.entrant).devices[1])
  local outcome ---@type kiln.Verdict
  order.is_reference = true
  trials.run(order, { candidate }, false, function(_, verdict)
    outcome = verdict
  end)
  if not outcome.changed then return outcome end
  self.expected, self.standard = outcome, candidate
  if not self.lineup.reference then
    self.family = (candidate.verdict or {}).family or candidate.code
  end
  if not plain.contains(outcome.changed, true) then
    local format = "%s: %s changes none of its arguments, so no candidate can be checked: "
      .. "mark what it writes with `output = true`, or set `verify = false`"
    local failure = errors.new("usage", format, self.rules.name, candidate.name)
    failure.changes_nothing = candidate ---@diagnostic disable-line: inject-field
    error(failure)
  end
  return nil
end

--- With no reference, the standard is a candidate that has passed before, or else the first to run.
---@param batch kiln.Candidate[]
function Contest:find_standard(batch)
  local reference = self.lineup.reference
  local loss = reference and self:take_standard(reference)
  if loss then
    errors.raise("usage", "%s: its reference failed: %s", self.rules.name, loss.reason)
  end
  for _, candidate in ipairs(self.candidates) do
    local has_passed = self.tried[candidate] and (candidate.verdict or {}).seconds
    if has_passed and not self.expected then self:take_standard(candidate) end
  end
  for _, candidate in ipairs(batch) do
    if self.expected then return end
    loss = self:take_standard(candidate)
    if loss then self:judge(candidate, loss) end
  end
end

---@param candidate kiln.Candidate
---@param verdict kiln.Verdict
function Contest:judge(candidate, verdict)
  if verdict.status == "wrong" and self.standard and not self.lineup.reference then
    local format =
      "%s: '%s' and '%s' disagree, and there is no `reference` to say which is right: %s"
    errors.raise(
      "usage",
      format,
      self.rules.name,
      self.standard.name,
      candidate.name,
      verdict.reason
    )
  end
  local used = self.lineup.reference and self.expected and self.expected.uses
  for path, digest in pairs(used or {}) do
    verdict.uses = verdict.uses or {}
    verdict.uses[path] = digest
  end
  verdict.family = self.family
  if not self.has_run[candidate] then self.trials = self.trials + 1 end
  candidate.verdict, self.has_run[candidate] = verdict, true
  self.leader = math.min(self.leader, verdict.seconds or math.huge)
  local stored, id = self:slot_of(candidate)
  stored:put(id, verdict)
end

--- On the host, and on one device, which may be the host's cores too, nothing runs meanwhile.
---@param batch kiln.Candidate[] of one entrant
function Contest:run_trials(batch)
  local devices, shares = self.lineup:site_of(batch[1].entrant).devices, {}
  local function judge(candidate, verdict)
    self:judge(candidate, verdict)
  end
  for i, candidate in ipairs(batch) do
    local place = (i - 1) % math.max(#devices, 1) + 1
    shares[place] = shares[place] or {}
    table.insert(shares[place], candidate)
  end
  for i, share in ipairs(shares) do
    shares[i] = tasks.start(trials.run, self:order_for(devices[i]), share, #devices < 2, judge)
  end
  futures.wait(shares)
end

---@return boolean
function Contest:is_out_of_time()
  return core.now() > self.deadline and self.leader < math.huge
end

--- Gives candidates the verdicts that are stored. Returns those that are left with none.
---@param batch kiln.Candidate[]
---@return kiln.Candidate[]
function Contest:recall(batch)
  local pending = {}
  for _, candidate in ipairs(batch) do
    local verdict = candidate.verdict or self:trusted_verdict(candidate)
    candidate.verdict, self.tried[candidate] = verdict, true
    if verdict then
      self.leader = math.min(self.leader, verdict.seconds or math.huge)
    else
      pending[#pending + 1] = candidate
    end
  end
  return pending
end

--- Those with no verdict yet, in a list for each entrant.
---@param candidates kiln.Candidate[]
---@return kiln.Candidate[][]
local function unjudged_by_entrant(candidates)
  local groups, places = {}, {}
  for _, candidate in ipairs(candidates) do
    if not candidate.verdict then
      local place = places[candidate.entrant] or #groups + 1
      places[candidate.entrant], groups[place] = place, groups[place] or {}
      table.insert(groups[place], candidate)
    end
  end
  return groups
end

---@param batch kiln.Candidate[]
function Contest:measure_batch(batch)
  self.lineup:build(batch)
  local pending = self:recall(batch)
  if pending[1] and self.rules.verify ~= false and not self.expected then
    self:find_standard(pending)
  end
  for _, group in ipairs(unjudged_by_entrant(pending)) do
    if not self:is_out_of_time() then self:run_trials(group) end
  end
end

--- Gives each candidate a verdict, until the time is up. A batch is built before it is timed.
---@param candidates kiln.Candidate[]
function Contest:measure(candidates)
  local size = self.deadline < math.huge and 2 * config.values.jobs or BATCH_MAX
  for first = 1, #candidates, size do
    if self:is_out_of_time() then return end
    self:measure_batch { unpack(candidates, first, math.min(first + size - 1, #candidates)) }
  end
end

--- The candidates that have been asked about and have a verdict, and their places among all.
---@return kiln.Candidate[]
---@return integer[]
function Contest:judged()
  local list, places = {}, {}
  for i, candidate in ipairs(self.candidates) do
    if self.tried[candidate] and candidate.verdict then
      list[#list + 1], places[#places + 1] = candidate, i
    end
  end
  return list, places
end

return M
