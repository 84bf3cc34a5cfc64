-- A tuning session finds the winner among the candidates of a search space.
--
-- The search strategy asks for candidates to be measured. The session builds each one, and takes
-- its result from the stored timings or from a trial. Before the first trial, it runs the reference
-- to make the golden output that the others must match. When the strategy ends, the session
-- measures again any candidate whose stored result is stale, and picks the winner.
local benchmark = require "kiln.tune.benchmark"
local caches = require "kiln.store"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local futures = require "kiln.async.futures"
local inputs = require "kiln.tune.inputs"
local pickle = require "kiln.pickle"
local plain = require "kiln.base.plain"
local progress = require "kiln.async.progress"
local results = require "kiln.tune.results"
local strategies = require "kiln.tune.strategies"
local tasks = require "kiln.async.tasks"
local timings = require "kiln.tune.timings"
local trials = require "kiln.tune.trials"

local M = {}

local BATCH_MAX = 256 -- This many candidates are built before any of them is timed.
local REASONS_MAX = 50 -- An error lists this many losers.

---@class kiln.TuningSession
---@field space kiln.SearchSpace
---@field spec kiln.CheckedSpec
---@field candidates kiln.CandidateSet those of the search space
---@field initializers table<string, kiln.Initializer>
---@field pointers_on? kiln.Device where the caller's bare pointers point
---@field verification string a digest of all that a result depends on, beside the candidate
---@field timings table<kiln.DeviceGroup, kiln.Timings>
---@field requested table<kiln.Candidate, true> the candidates that the strategy has asked about
---@field invalidated table<kiln.Candidate, true> the candidates whose stored results are not used
---@field has_run table<kiln.Candidate, true> the candidates that have had a trial
---@field trial_count integer how many candidates have had a trial
---@field folder? string holds the arguments and the golden output, once a trial has needed them
---@field cleaner? ffi.cdata* removes the folder when it is collected, should Lua be closed first
---@field golden? kiln.TrialResult the result of the run that made the golden output
---@field golden_source? kiln.Candidate the candidate that made the golden output
---@field agreement_group? string what new results get as their `family`
---@field best_seconds number the best time so far
---@field deadline number when the budget of time ends, on the steady clock
---@field first_round_only? boolean set while the strategy explores; the closest candidates are
---compared in full afterwards
local Session = {}
Session.__index = Session

--- Returns a digest of how candidates are verified, apart from the reference's code.
---@param spec kiln.CheckedSpec
---@param initializers table<string, kiln.Initializer>
---@return string
function M.verification_digest(spec, initializers)
  local fills = {}
  for name, initializer in pairs(initializers) do
    fills[name] = initializer.fill
  end
  return pickle.digest { spec.verify_options, fills }
end

--- Makes a session. This builds the reference, and runs nothing.
---@param space kiln.SearchSpace
---@param initializers table<string, kiln.Initializer>
---@param pointers_on? kiln.Device where the caller's bare pointers point
---@return kiln.TuningSession
function M.new(space, initializers, pointers_on)
  local reference = space.reference
  space:build { reference }
  if reference and not reference.code then
    local format = "%s: its reference did not build: %s"
    errors.raise("usage", format, space.spec.name, reference.result.reason)
  end
  return setmetatable({
    space = space,
    spec = space.spec,
    candidates = space.candidates,
    initializers = initializers,
    pointers_on = pointers_on,
    verification = plain.hash {
      M.verification_digest(space.spec, initializers),
      reference and { reference.code, reference.entry.grid },
    },
    timings = {},
    requested = {},
    invalidated = {},
    has_run = {},
    trial_count = 0,
    best_seconds = math.huge,
    deadline = math.huge,
  }, Session)
end

--- Lists the candidates that the strategy has asked about and that have a result, in their order.
---@return kiln.Candidate[]
function Session:measured()
  local list = {}
  for candidate in pairs(self.requested) do
    if candidate.result then table.insert(list, candidate) end
  end
  table.sort(list, function(a, b)
    return a.order < b.order
  end)
  return list
end

---@param candidates kiln.Candidate[] each with a result
---@return number seconds the best time among them
local function best_time(candidates)
  local best = math.huge
  for _, candidate in ipairs(candidates) do
    best = math.min(best, candidate.result.seconds or math.huge)
  end
  return best
end

--- Says where a built candidate's result is stored.
---@param candidate kiln.Candidate
---@return kiln.Timings
---@return string id
function Session:locate_result(candidate)
  local group = self.space:devices_for(candidate.entrant)
  if not self.timings[group] then
    self.timings[group] = timings.open(self.space.problem, group.identity)
  end
  return self.timings[group], plain.hash { candidate.code, candidate.entry.grid, self.verification }
end

---@param candidate kiln.Candidate
---@return kiln.TrialResult?
function Session:stored_result(candidate)
  local stored, id = self:locate_result(candidate)
  return stored:get(id)
end

--- Returns a candidate's stored result, unless a new trial might end differently.
---@param candidate kiln.Candidate
---@return kiln.TrialResult?
function Session:reusable_result(candidate)
  if self.invalidated[candidate] then return nil end
  local result = self:stored_result(candidate)
  if not result or result.is_chance then return nil end
  if result.timeout and result.timeout < self.spec.timeout then return nil end
  return result
end

--- Discards the results of some candidates, so that the next `measure` gives them a trial.
---@param candidates kiln.Candidate[]
function Session:invalidate(candidates)
  for _, candidate in ipairs(candidates) do
    self.invalidated[candidate] = true
    candidate.result = nil
  end
  self.best_seconds = best_time((self:measured()))
end

--- Gives a candidate the result of its trial, and stores the result.
---@param candidate kiln.Candidate
---@param result kiln.TrialResult
function Session:add_result(candidate, result)
  local has_reference = self.space.reference ~= nil
  if result.status == "wrong" and self.golden_source and not has_reference then
    local format =
      "%s: '%s' and '%s' disagree, and there is no `reference` to say which is right: %s"
    local other = self.golden_source.name
    errors.raise("usage", format, self.spec.name, other, candidate.name, result.reason)
  end
  -- A result depends on the files that the reference used, too.
  local used_by_reference = has_reference and self.golden and self.golden.uses
  for name, digest in pairs(used_by_reference or {}) do
    result.uses = result.uses or {}
    result.uses[name] = digest
  end
  result.family = self.agreement_group
  candidate.result = result
  if not self.has_run[candidate] then self.trial_count = self.trial_count + 1 end
  self.has_run[candidate] = true
  self.best_seconds = math.min(self.best_seconds, result.seconds or math.huge)
  local stored, id = self:locate_result(candidate)
  stored:put(id, result)
end

--- Makes the session's folder and writes the arguments into it, unless that has been done.
function Session:prepare_folder()
  if self.folder then return end
  local scratch, reason = caches.for_misses().store:scratch()
  local folder = scratch and core.temporary_folder(scratch .. "/tune-")
  if not folder then
    return errors.raise("system", "cannot make a folder for trials: %s", reason)
  end
  self.folder = folder
  self.cleaner = ffi.gc(ffi.new "char[1]", function()
    core.remove(folder)
  end)
  inputs.write(self.space.problem, self.initializers, folder, self.pointers_on)
end

---@param device? kiln.Device where the trial runs, if not on the host
---@return kiln.TrialRequest
function Session:trial_request(device)
  self:prepare_folder()
  return {
    problem = self.space.problem,
    folder = self.folder,
    device = device and { kind = device.kind, index = device.index },
    changed = self.golden and self.golden.changed,
    tolerance = self.spec.tolerance,
    timeout = self.spec.timeout,
    best_seconds = self.best_seconds,
    deadline = self.deadline,
    first_round_only = self.first_round_only,
  }
end

--- Runs a candidate once, and keeps what it leaves in its arguments as the golden output.
---@param candidate kiln.Candidate
---@return kiln.TrialResult? failure the candidate's result, if the run failed
function Session:make_golden_with(candidate)
  local request = self:trial_request(self.space:devices_for(candidate.entrant).devices[1])
  request.is_reference = true
  local result ---@type kiln.TrialResult
  trials.run(request, { candidate }, false, function(_, reported)
    result = reported
  end)
  if not result.changed then return result end
  self.golden = result
  self.golden_source = candidate
  if not self.space.reference then
    self.agreement_group = (candidate.result or {}).family or candidate.code
  end
  if not plain.contains(result.changed, true) then
    local format = "%s: %s changes none of its arguments, so no candidate can be checked: "
      .. "mark what it writes with `output = true`, or set `verify = false`"
    local failure = errors.new("usage", format, self.spec.name, candidate.name)
    failure.changes_nothing = candidate ---@diagnostic disable-line: inject-field
    error(failure)
  end
  return nil
end

--- Makes the golden output with the reference. If there is none, a candidate that has passed before
--- is used, or else the first candidate of the batch that runs.
---@param batch kiln.Candidate[]
function Session:make_golden(batch)
  if self.space.reference then
    local failure = self:make_golden_with(self.space.reference)
    if not failure then return end
    errors.raise("usage", "%s: its reference failed: %s", self.spec.name, failure.reason)
  end
  for _, candidate in ipairs((self:measured())) do
    if candidate.result.seconds then self:make_golden_with(candidate) end
    if self.golden then return end
  end
  for _, candidate in ipairs(batch) do
    local failure = self:make_golden_with(candidate)
    if not failure then return end
    self:add_result(candidate, failure)
  end
end

--- Deals some candidates out among their devices, and runs their trials. With fewer than two
--- devices no job may run meanwhile, because a single device may be the host's own cores.
---@param batch kiln.Candidate[] of one family
function Session:run_trials(batch)
  local devices = self.space:devices_for(batch[1].entrant).devices
  local shares = {}
  for i, candidate in ipairs(batch) do
    local index = (i - 1) % math.max(#devices, 1) + 1
    shares[index] = shares[index] or {}
    table.insert(shares[index], candidate)
  end
  local function on_result(candidate, result)
    self:add_result(candidate, result)
  end
  local running = {}
  for i, share in ipairs(shares) do
    local request = self:trial_request(devices[i])
    running[i] = tasks.start(trials.run, request, share, #devices < 2, on_result)
  end
  futures.wait(running)
end

--- Time never runs out before some candidate has passed.
---@return boolean
function Session:is_out_of_time()
  return core.now() > self.deadline and self.best_seconds < math.huge
end

--- Gives candidates their stored results.
---@param batch kiln.Candidate[]
---@return kiln.Candidate[] pending the candidates that need a trial
function Session:load_results(batch)
  local pending = {}
  for _, candidate in ipairs(batch) do
    candidate.result = candidate.result or self:reusable_result(candidate)
    self.requested[candidate] = true
    if candidate.result then
      self.best_seconds = math.min(self.best_seconds, candidate.result.seconds or math.huge)
    else
      table.insert(pending, candidate)
    end
  end
  return pending
end

--- Groups the candidates that still have no result by their family, keeping their order.
---@param candidates kiln.Candidate[]
---@return kiln.Candidate[][]
local function pending_by_family(candidates)
  local groups, by_family = {}, {}
  for _, candidate in ipairs(candidates) do
    local family = candidate.entrant
    if not candidate.result then
      if not by_family[family] then
        by_family[family] = {}
        table.insert(groups, by_family[family])
      end
      table.insert(by_family[family], candidate)
    end
  end
  return groups
end

---@param batch kiln.Candidate[]
function Session:measure_batch(batch)
  self.space:build(batch)
  local pending = self:load_results(batch)
  if pending[1] and self.spec.verify ~= false and not self.golden then self:make_golden(pending) end
  for _, group in ipairs(pending_by_family(pending)) do
    if not self:is_out_of_time() then self:run_trials(group) end
  end
end

--- Gives each candidate a result, until time runs out. Each batch is built and then timed, so the
--- batches are small when there is a deadline.
---@param candidates kiln.Candidate[]
function Session:measure(candidates)
  local size = self.deadline < math.huge and 2 * config.values.jobs or BATCH_MAX
  for first = 1, #candidates, size do
    if self:is_out_of_time() then return end
    self:measure_batch { unpack(candidates, first, math.min(first + size - 1, #candidates)) }
  end
end

--- Gives some candidates new trials, whatever is left of the budget.
---@param candidates kiln.Candidate[]
function Session:measure_again(candidates)
  self.deadline = math.huge
  self:invalidate(candidates)
  self:measure(candidates)
end

--- With no reference, results from different sessions were never compared with each other. Returns
--- one candidate from each other agreement group, to check against this session's golden output.
--- A session that has run no trial takes the first group that it meets for its own.
---@return kiln.Candidate[]
function Session:from_other_groups()
  local own = self.agreement_group
  local list, seen = {}, {}
  for _, candidate in ipairs((self:measured())) do
    local group = candidate.result.seconds and candidate.result.family
    own = own or group
    if group and group ~= own and not seen[group] then
      seen[group] = true
      table.insert(list, candidate)
    end
  end
  return list
end

--- Returns the candidates that are close to the best time but have few samples. Each ran only the
--- first round, or was dropped behind a faster candidate that has since been removed.
---@return kiln.Candidate[]
function Session:dropped_too_soon()
  local measured = self:measured()
  local best = best_time(measured)
  local list = {}
  for _, candidate in ipairs(measured) do
    local result = candidate.result --[[@as kiln.TrialResult]]
    local is_close = result.status == "dropped" and not benchmark.is_behind(result, best)
    if is_close and not self.invalidated[candidate] then table.insert(list, candidate) end
  end
  return list
end

--- If every candidate has failed, returns those whose failures come from the store. A stored
--- failure may have been caused by mistaken inputs, so it is tried again before the session gives
--- up.
---@return kiln.Candidate[]
function Session:stored_losers()
  local list = {}
  for _, candidate in ipairs((self:measured())) do
    if candidate.result.seconds then return {} end
    if candidate.result.is_stored then table.insert(list, candidate) end
  end
  return list
end

--- Picks the winner. A dropped candidate has not had its second verification, so if such a
--- candidate comes first it runs again, with no best time that it could be dropped behind.
---@return kiln.Candidate?
function Session:choose_winner()
  local winner = benchmark.choose((self:measured()))
  if not winner or winner.result.status ~= "dropped" then return winner end
  self:invalidate { winner }
  self.best_seconds = math.huge
  self:measure { winner }
  return self:choose_winner()
end

--- Raises the error that says why each candidate failed.
---@return any never
function Session:raise_no_winner()
  local name = self.spec.name
  local losers = self:measured()
  if not losers[1] then errors.raise("usage", "%s: its strategy measured nothing", name) end
  local lines = {}
  for i = 1, math.min(#losers, REASONS_MAX) do
    local result = losers[i].result --[[@as kiln.TrialResult]]
    local reason = result.reason:gsub("\n", "\n    ")
    lines[i] = ("\n  %s: %s: %s"):format(losers[i].name, result.status, reason)
  end
  if #losers > REASONS_MAX then
    table.insert(lines, ("\n  and %d more, in `rows`"):format(#losers - REASONS_MAX))
  end
  local failure = errors.new("tune", "%s: every candidate lost%s", name, table.concat(lines))
  failure.rows = results.rows(losers)
  error(failure)
end

---@return kiln.Candidate winner
function Session:search()
  strategies.run(self)
  self:measure_again(self:from_other_groups())
  repeat
    local close = self:dropped_too_soon()
    self:measure_again(close)
  until not close[1]
  local winner = self:choose_winner()
  if winner then return winner end
  local losers = self:stored_losers()
  if not losers[1] then return self:raise_no_winner() end
  self:invalidate(losers)
  return self:search()
end

function Session:close()
  if self.folder then core.remove(self.folder) end
  self.folder = nil
  for _, stored in pairs(self.timings) do
    stored:close()
  end
end

--- Runs the session under a progress bar, and cleans up however it ends.
---@return kiln.Candidate winner
function Session:run()
  local total = math.min(self.candidates.size, self.spec.budget.trials or math.huge)
  local stop_bar = progress.count(function()
    return #self:measured(), total
  end)
  local function clean_up()
    if stop_bar then stop_bar() end
    self:close()
  end
  return tasks.with_cleanup(clean_up, self.search, self)
end

return M
