-- Autotuning (docs/guides/tuning.md): finds the fastest candidate that also gives the right answer,
-- and stores that winner so that later processes need not search again.
--
-- This file decides whether a stored winner is still valid, and otherwise runs a tuning session.
-- The rest of the folder, in the order in which a session uses it:
--   spec, problems, shapes               check the caller's input, and describe the arguments
--   families, parameters, candidates,    expand `candidates`, and build them
--     search_space
--   session, strategies                  choose which candidates to measure
--   inputs, trials                       write the arguments, and start trial processes
--   trial_process, workspaces, compare,  verify and time candidates, in a process that may crash
--     benchmark, dependencies
--   timings, winners, winner_log, logs   store what was found
--   results, reports, html               present it
-- tuned_kernels and dispatchers build kernel:tune, kiln.multi and kiln.nearest on top of this file,
-- and callbacks says how the functions of a host such as Python take part.
local artifacts = require "kiln.engine.artifacts"
local candidate_sets = require "kiln.tune.candidates"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local dependencies = require "kiln.tune.dependencies"
local errors = require "kiln.base.errors"
local futures = require "kiln.async.futures"
local grouping = require "kiln.engine.grouping"
local parameters = require "kiln.tune.parameters"
local plain = require "kiln.base.plain"
local problems = require "kiln.tune.problems"
local results = require "kiln.tune.results"
local search_spaces = require "kiln.tune.search_space"
local sessions = require "kiln.tune.session"
local specs = require "kiln.tune.spec"
local tasks = require "kiln.async.tasks"
local winners = require "kiln.tune.winners"

local M = {}

--- A request for the best candidate for one problem.
---@class kiln.TuneRequest
---@field spec kiln.CheckedSpec
---@field problem kiln.Problem
---@field initializers table<string, kiln.Initializer> by the name of a tensor argument
---@field tuning_key? string names the calls that share a winner, if more than this problem does
---@field pointers_on? kiln.Device where the caller's bare pointers point

--- Returns a digest of the code that some candidates run. With a tuning key the grids are left out,
--- because each call that shares the winner brings its own.
---@param request kiln.TuneRequest
---@param candidates kiln.Candidate[]
---@return string
local function code_digest(request, candidates)
  local parts = {}
  for i, candidate in ipairs(candidates) do
    if not candidate.code then
      parts[i] = false
    elseif request.tuning_key then
      parts[i] = { candidate.code, false }
    else
      parts[i] = { candidate.code, candidate.entry.grid }
    end
  end
  return plain.hash(parts)
end

--- Returns a digest of the code that a winner and the reference have when each is compiled alone.
---@param request kiln.TuneRequest
---@param space kiln.SearchSpace
---@param winner kiln.Candidate
---@return string
local function ungrouped_digest(request, space, winner)
  local builds = { tasks.start(space.rebuilt_alone, space, winner) }
  if space.reference then builds[2] = tasks.start(space.rebuilt_alone, space, space.reference) end
  return code_digest(request, futures.wait(builds))
end

--- Tells whether a winner and the reference have the code that a record has.
---@param request kiln.TuneRequest
---@param space kiln.SearchSpace
---@param record kiln.Winner
---@param winner kiln.Candidate
---@return boolean
local function has_same_code(request, space, record, winner)
  local digest = code_digest(request, { winner, space.reference })
  if digest == record.code or digest == record.grouped_code then return true end
  return ungrouped_digest(request, space, winner) == record.code
end

--- Describes what some candidates were built from. Unlike their code, this is the same whichever
--- groups they were compiled in.
---@param request kiln.TuneRequest
---@param candidates kiln.Candidate[]
---@return kiln.CandidateSources
local function sources_of(request, candidates)
  local keyed = {}
  local values = {}
  for i, candidate in ipairs(candidates) do
    local artifact = candidate.artifact
    local has_groups = artifact and artifacts.origin(artifact).request.group == true
    keyed[i] =
      { code = has_groups and candidate.keyed_code or candidate.code, entry = candidate.entry }
    if artifact and has_groups then grouping.add_dependencies(values, artifact) end
  end
  return { digest = code_digest(request, keyed), dependencies = values }
end

--- Tells whether the candidates that a session measured are as they were.
---@param request kiln.TuneRequest
---@param record kiln.Winner
---@param tried kiln.Candidate[]
---@return boolean
local function has_same_evidence(request, record, tried)
  if record.evidence == code_digest(request, tried) then return true end
  local before = record.sources
  if not before then return false end
  local now = sources_of(request, tried)
  return now.digest == before.digest
    and grouping.have_same_inputs(before.dependencies, now.dependencies)
end

--- Returns the search space that a stored winner was chosen from. With a tuning key, the session
--- may have run on another problem than this one. And kiln 0.1.0 listed the candidates of even a
--- large space.
---@param request kiln.TuneRequest
---@param space kiln.SearchSpace the search space for this request's problem
---@param record kiln.Winner
---@return kiln.SearchSpace
local function original_space(request, space, record)
  local problem = record.tried_on or request.problem
  local is_other_problem = record.tried_on and plain.hash(problem) ~= plain.hash(request.problem)
  local original = is_other_problem and search_spaces.new(request.spec, problem) or space
  if not original.candidates.list and candidate_sets.was_listed(record.search) then
    local ok, listed = pcall(search_spaces.new, request.spec, problem, true) ---@type boolean, any
    if not (ok or errors.is_error(listed) and listed.kind == "limit") then error(listed, 0) end
    if ok then original = listed end
  end
  original.lacks_grid = is_other_problem
  return original
end

--- Checks that a stored winner is still valid. This builds the candidates that are compared.
---@param request kiln.TuneRequest
---@param space kiln.SearchSpace
---@param record kiln.Winner
---@param is_strict boolean whether a change to a loser or to the search makes the winner stale too
---@return kiln.Candidate[]? checked the candidates that were checked, or nil if the winner is stale
---@return string? change what has happened to the winner itself, for an error message
local function validate(request, space, record, is_strict)
  local winner = space.candidates:find(record.winner)
  if not winner then return nil, "is no longer a candidate" end
  if record.check ~= sessions.verification_digest(request.spec, request.initializers) then
    return nil, "was verified in another way"
  end
  if is_strict and record.search ~= space.candidates.digest then return nil end
  space:build { winner, space.reference }
  if not has_same_code(request, space, record, winner) then
    return nil, "or the reference has changed since"
  end
  local used = record.own_uses or record.portable_uses or record.uses or {}
  if not dependencies.are_valid(dependencies.without_system(used)) then
    return nil, "or the reference uses a file that has changed since"
  end
  if not (is_strict and record.tried) then return { winner } end

  local tried = {}
  for i, number in ipairs(record.tried) do
    tried[i] = space.candidates:numbered(number)
  end
  space:build(tried)
  if not has_same_evidence(request, record, tried) then return nil end
  if not dependencies.are_valid(record.uses) then return nil end
  return tried
end

--- Builds a candidate that is taken by its name, with no trial.
---@param space kiln.SearchSpace
---@param name string
---@param role string what an error calls the candidate
---@return kiln.Candidate
local function build_named(space, name, role)
  local winner = space:named(name, role)
  space:build { winner }
  if not winner.code then
    local format = "%s: '%s' does not build: %s"
    errors.raise("compile", format, space.spec.name, name, winner.result.reason)
  end
  return winner
end

--- Returns the trial result that a stored winner implies, for when the timing itself is not kept.
---@param record kiln.Winner
---@return kiln.TrialResult
local function implied_result(record)
  return { status = "timed", seconds = record.seconds, is_stored = true }
end

--- Turns a stored winner into what kiln.tune returns, if the winner is pinned or still valid.
---@param request kiln.TuneRequest
---@param space kiln.SearchSpace
---@param record kiln.Winner?
---@return kiln.Tuning?
---@return string? change what has happened to a stale winner, for an error message
local function recall(request, space, record)
  if not (record and record.winner) then return nil end
  if record.pinned then
    return (results.new("pinned", space, build_named(space, record.winner, "pinned winner")))
  end
  if not space.candidates:find(record.winner) then return nil, "is no longer a candidate" end
  local original = original_space(request, space, record)
  local tried, change = validate(request, original, record, config.values.tune ~= "never")
  if not tried then return nil, change end
  local session = sessions.new(original, request.initializers)
  for _, candidate in ipairs(tried) do
    candidate.result = candidate.result or session:stored_result(candidate)
  end
  local winner = original:named(record.winner, "winner")
  winner.result = winner.result or implied_result(record)
  return (results.new("recalled", original, winner, tried))
end

--- Takes the first of some bundled winners that can be served, by its name and unchecked. Where
--- nothing may be compiled, a winner that cannot be validated, or that won on another device, is
--- still the best guess there is.
---@param space kiln.SearchSpace
---@param records kiln.Winner[]
---@param key string the key that this device's own winner would have; that winner is tried first
---@return kiln.Tuning?
---@return any failure why the first winner cannot be served, if none can
local function guess_from_bundle(space, records, key)
  local guesses = {}
  for _, record in ipairs(records) do
    table.insert(guesses, record.key == key and 1 or #guesses + 1, record)
  end
  local first_failure
  for _, record in ipairs(guesses) do
    local ok, winner = pcall(build_named, space, record.winner, "bundled winner")
    if ok then
      winner.result = implied_result(record)
      return (results.new("recalled", space, winner))
    end
    errors.pass_interrupt(winner)
    first_failure = first_failure or winner
  end
  return nil, first_failure
end

--- Looks for a winner in the bundle. A bundled winner is validated as an imported one is.
---@param request kiln.TuneRequest
---@param space kiln.SearchSpace
---@param wanted kiln.Winner only its key, name and problem are set
---@return kiln.Tuning?
---@return any failure
local function recall_bundled(request, space, wanted)
  local records = require("kiln.bundle").winners(wanted)
  if config.values.compile == "never" then return guess_from_bundle(space, records, wanted.key) end
  for _, record in ipairs(records) do
    local tuning = record.key == wanted.key and recall(request, space, record)
    if tuning then return tuning end
  end
  return nil
end

--- Adds a winner to the bundle that is being recorded, if any is.
---@param record kiln.Winner?
local function record_for_bundle(record)
  if record and config.values.record then require("kiln.bundle.recorder").winner(record) end
end

--- Completes a winner's record with all that `validate` will compare.
---@param record kiln.Winner so far with only the fields that identify it
---@param request kiln.TuneRequest
---@param session kiln.TuningSession
---@param winner kiln.Candidate
local function complete_record(record, request, session, winner)
  record.winner = winner.name
  record.seconds = winner.result.seconds
  record.parameters = {}
  for _, axis in ipairs(winner.entrant.axes) do
    record.parameters[axis.name] = parameters.as_plain(winner.parameters[axis.name])
  end
  record.check = sessions.verification_digest(request.spec, request.initializers)
  record.search = session.candidates.digest
  record.code = ungrouped_digest(request, session.space, winner)
  local timed_code = code_digest(request, { winner, session.space.reference })
  if timed_code ~= record.code then record.grouped_code = timed_code end
  record.own_uses = winner.result.uses or {}
  record.portable_uses = dependencies.portable(record.own_uses)
  record.tried_on = request.tuning_key and request.problem

  local measured = session:measured()
  record.tried = {}
  for i, candidate in ipairs(measured) do
    record.tried[i] = session.candidates:number_of(candidate)
  end
  record.evidence = code_digest(request, measured)
  local sources = sources_of(request, measured)
  if next(sources.dependencies) then record.sources = sources end
  record.uses = {}
  for _, candidate in ipairs(measured) do
    for name, digest in pairs(candidate.result.uses or {}) do
      record.uses[name] = digest
    end
  end
end

--- Runs a tuning session and stores its winner. If another process has stored a valid winner in the
--- meantime, that winner is taken, so that all processes agree.
---@param request kiln.TuneRequest
---@param space kiln.SearchSpace
---@param record kiln.Winner so far with only the fields that identify it
---@param stale kiln.Winner? the stored winner that the new one replaces
---@return kiln.Tuning
local function tune(request, space, record, stale)
  local session = sessions.new(space, request.initializers, request.pointers_on)
  local winner = session:run()
  complete_record(record, request, session, winner)
  winners.propose(record, stale)
  local agreed = winners.current(record.key) or record
  local tuning = agreed.id ~= record.id and recall(request, space, agreed)
  if tuning then
    record_for_bundle(agreed)
  else
    tuning = results.new("tuned", space, winner, session:measured())
    record_for_bundle(record)
  end
  tuning.trials = session.trial_count
  return tuning
end

--- Raises the error for a request that needs a tuning session while the setting `tune` is "never".
---@param wanted kiln.Winner
---@param stale kiln.Winner?
---@param change string?
local function raise_miss(wanted, stale, change)
  local cause = "it has no stored winner"
  if stale and change then cause = ("its stored winner '%s' %s"):format(stale.winner, change) end
  local format = "%s cannot be tuned for %s on %s, as the setting tune is never; and %s"
  errors.raise("miss", format, wanted.name, wanted.problem, wanted.device, cause)
end

--- Returns the winner for a request. In order, that is the winner that the spec names, a pinned
--- winner, the bundle's, the cache's, the remote cache's, or the winner of a new tuning session.
---@param request kiln.TuneRequest
---@return kiln.Tuning
function M.resolve(request)
  local start = core.now()
  local spec = request.spec
  local space = search_spaces.new(spec, request.problem)
  if spec.winner then
    return results.new("pinned", space, build_named(space, spec.winner, "winner"))
  end
  local device_identities, device_label = space:describe_devices()
  local wanted = {
    key = plain.hash { spec.name, request.tuning_key or request.problem, device_identities },
    name = spec.name,
    problem = request.tuning_key or problems.describe(request.problem),
    device = device_label,
  }
  local stored = winners.current(wanted.key)

  local tuning, bundle_failure, change
  if config.values.bundle and not (stored and stored.pinned) then
    tuning, bundle_failure = recall_bundled(request, space, wanted)
    if tuning then return tuning end
  end
  tuning, change = recall(request, space, stored)
  if not tuning and winners.pull(wanted.key) then
    stored = winners.current(wanted.key)
    tuning, change = recall(request, space, stored)
  end
  if tuning then
    record_for_bundle(stored)
    return tuning
  end

  if errors.is_error(bundle_failure) and bundle_failure.kind == "miss" then
    error(bundle_failure)
  end
  if config.values.tune == "never" then raise_miss(wanted, stored, change) end
  tuning = tune(request, space, wanted, stored)
  tuning.seconds = core.now() - start
  return tuning
end

--- Implements kiln.tune.
---@param given kiln.TuneSpec
---@return kiln.Tuning
function M.run(given)
  local spec = specs.read(given)
  local problem, initializers = problems.read(given.arguments or {})
  return M.resolve { spec = spec, problem = problem, initializers = initializers }
end

return M
