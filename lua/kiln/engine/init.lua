-- The path of a request: plan, key, look up, and on a miss, order from the runner. Each request is
-- a task, and each function from `build` on is one stage of it.
local artifacts = require "kiln.engine.artifacts"
local backends = require "kiln.engine.backends"
local caches = require "kiln.store"
local circumstances = require "kiln.base.context"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local futures = require "kiln.async.futures"
local options = require "kiln.engine.options"
local plain = require "kiln.base.plain"
local plans = require "kiln.engine.plan"
local scopes = require "kiln.base.scopes"
local tasks = require "kiln.async.tasks"
local vigils = require "kiln.store.vigils"

local M = {}

local MISS_KILOBYTES, RESTARTS_MAX = 64, 3

--- A job on its way through a cache.
---@class kiln.Attempt
---@field job kiln.Job
---@field cache kiln.Cache
---@field hold kiln.Hold
---@field vigil? kiln.Vigil
---@field record? string|false of the entry that stood when its batch began
---@field order? kiln.Future
---@field first_hold? kiln.Hold
---@field finished? number when its job ended

---@param origin kiln.Origin
---@return kiln.Artifact
local function rebuild(origin)
  return scopes.with("patch", origin.patch, M.start, origin.backend, origin.request):wait()
end

---@param job kiln.Job
---@return table
local function summary(job)
  return { key = core.hex(job.key), backend = job.backend.name, name = job.request.name }
end

---@param attempt kiln.Attempt
---@param record string
---@param outcome string
---@return kiln.Error
local function report_failure(attempt, record, outcome)
  local entry, details = attempt.cache.store:describe(record), summary(attempt.job)
  details.error =
    require("kiln.engine.failures").describe(attempt.job, entry, outcome ~= "compiled")
  details.outcome = outcome
  details.seconds, details.finished = entry.seconds, attempt.finished
  if not attempt.job.keep then attempt.cache.store:forget(record) end
  local failure = details.error
  events.emit("failure", details)
  attempt.hold:release()
  return failure
end

--- A result that is not kept will be built again at every request, which its user should know.
--- Reasons that differ only in their paths have one cause, and get one warning.
---@param artifact kiln.Artifact
---@param reason string
local function report_not_kept(artifact, reason)
  artifact.not_kept = reason
  local subject = artifact.name or ("a %s kernel"):format(artifact.backend)
  local cause = reason:gsub("/%S*", "")
  events.warn_of(cause, "%s was built but not kept in the cache: %s", subject, reason)
end

---@param attempt kiln.Attempt
---@param record string
---@param outcome "compiled"|"cached"|"remote"
---@return kiln.Artifact
local function conclude(attempt, record, outcome)
  local job, store = attempt.job, attempt.cache.store
  local patch = job.frame.circumstances.patch
  local origin = {
    store = store,
    record = record,
    hold = attempt.hold,
    backend = job.backend,
    request = job.request,
    rebuild = rebuild,
  }
  if patch then origin.patch = patch end
  local artifact = artifacts.stored(outcome, origin)
  if not artifact then error(report_failure(attempt, record, outcome)) end
  if outcome ~= "cached" then
    local entry = store:describe(record)
    if not job.keep then origin.disposer = caches.disposer(store, record) end
    if job.keep and entry.basis == "none" then report_not_kept(artifact, entry.reason) end
    -- Holds end when they are collected, so the collector is told what they weigh.
    collectgarbage("step", entry.bytes / 1024)
  end
  if attempt.finished then artifact.finished = attempt.finished end
  events.emit(outcome == "compiled" and "compile" or "hit", artifact)
  return artifact
end

--- Ends a request that may not be built, unless it has an unwatched entry that passes its check.
---@param attempt kiln.Attempt
---@return kiln.Artifact
local function refuse_miss(attempt)
  local job = attempt.job
  local record = job.keep and require("kiln.engine.rechecks").find(attempt.cache, job)
  if record then return conclude(attempt, record, "cached") end
  local reasons = require("kiln.engine.explain").job(job)
  local subject = job.request.name or job.backend.name .. " kernel"
  local format = "%s is not in the cache, and the setting compile is never:\n  %s"
  local failure = errors.new("miss", format, subject, table.concat(reasons, "\n  "))
  failure.reasons = reasons
  error(failure)
end

--- Whether a job failed after an artifact that it stages was deleted, as with the whole cache.
---@param attempt kiln.Attempt
---@param record string
---@return boolean
local function has_lost_input(attempt, record)
  for _, origin in ipairs(attempt.job.origins) do
    if not core.kind(origin[2]) then return not attempt.cache.store:glance(record) end
  end
  return false
end

local restarts = setmetatable({}, { __mode = "k" }) ---@type table<kiln.Request, integer>

--- Counts a request's new start, unless it has had too many: its own steps may be what deletes.
---@param request kiln.Request
---@return boolean
local function may_restart(request)
  restarts[request] = (restarts[request] or 0) + 1
  return restarts[request] <= RESTARTS_MAX
end

---@param attempt kiln.Attempt
---@return kiln.Artifact
local function take_answer(attempt)
  local answer, cache = attempt.order:wait(), attempt.cache ---@type kiln.Answer, kiln.Cache
  if answer.record == "" then return refuse_miss(attempt) end
  if attempt.first_hold then attempt.first_hold:release() end
  caches.report_damage(cache, answer.repairs)
  if has_lost_input(attempt, answer.record) and may_restart(attempt.job.request) then
    return M.start(attempt.job.backend, attempt.job.request):wait()
  end
  attempt.finished = answer.finished
  return conclude(attempt, answer.record, answer.outcome)
end

--- Says whose mistake it was, when a backend's own code fails.
---@param backend kiln.Backend
---@param ok boolean
---@param result any
---@return any ...
local function blame(backend, ok, result, ...)
  if ok then return result, ... end
  errors.pass_interrupt(result)
  if errors.is_error(result) and result.kind ~= "plugin" then error(result) end
  error(backends.blame(backend, result))
end

---@param attempt kiln.Attempt
---@param courier? kiln.Pool
---@return kiln.Future
local function order_build(attempt, courier)
  local job, cache = attempt.job, attempt.cache
  events.emit("miss", summary(job))
  local main, first, first_key = blame(job.backend, pcall(require("kiln.engine.messages").of, job))
  attempt.first_hold = first_key and cache.store:hold(first_key)
  local priority = job.request.priority or 0
  local order = courier and courier:send("submit", priority, main, first)
    or require("kiln.engine.runner").order(cache, priority, main, first)
  -- Thousands may be waiting, so what the order has replaced is collected as they come.
  job.plan, job.files = nil, nil
  collectgarbage("step", MISS_KILOBYTES)
  return order
end

local look_up

---@param attempt kiln.Attempt
---@return kiln.Artifact?
local function miss(attempt)
  local job, cache = attempt.job, attempt.cache
  caches.report_damage(cache)
  if attempt.cache ~= caches.for_misses() then return look_up(job, caches.for_misses()) end
  local courier = require("kiln.remote").courier(cache)
  if config.values.compile ~= "never" then
    attempt.order = order_build(attempt, courier)
  elseif courier then
    local declared = caches.takes_declared() and 1 or 0
    attempt.order = courier:send("fetch", job.key, job.frame.environment.path, declared)
  else
    return refuse_miss(attempt)
  end
  attempt.order.starter = tasks.current()
  return tasks.continue_after(attempt.order, take_answer, attempt)
end

--- All else that an entry is chosen under.
---@param attempt kiln.Attempt
---@return string
local function conditions_of(attempt)
  local frame = attempt.job.frame
  local declared = caches.takes_declared(frame.circumstances)
  return declared and "declared " .. frame.environment.path or frame.environment.path
end

---@param attempt kiln.Attempt
---@return kiln.Artifact?
local function take_record(attempt)
  local cache, job, record = attempt.cache, attempt.job, attempt.record
  if record == nil then -- It was not looked up with its batch.
    local declared = caches.takes_declared(job.frame.circumstances)
    record = cache.store:choose(job.key, job.frame.environment.path, declared)
  end
  if not record then return miss(attempt) end
  if caches.is_lone then vigils.note(cache, job.key, record, conditions_of(attempt)) end
  return conclude(attempt, record, "cached")
end

---@param attempt kiln.Attempt
---@return kiln.Artifact?
local function check_vigil(attempt)
  local record = caches.is_lone and vigils.check(attempt.vigil, conditions_of(attempt))
  if not record then return take_record(attempt) end
  return conclude(attempt, record, "cached")
end

---@param job kiln.Job
---@param cache kiln.Cache
---@return kiln.Artifact?
function look_up(job, cache)
  local key, frame = job.key, job.frame
  local vigil = job.keep and vigils.of(cache, key)
  local hold = cache.store:hold(key, job.keep and not vigil)
  local attempt = { job = job, cache = cache, hold = hold, record = nil }
  if vigil then
    attempt.vigil = vigil
    return tasks.continue_after(caches.next_batch(), check_vigil, attempt)
  end
  local declared = caches.takes_declared(frame.circumstances)
  if not (job.keep and cache.lookups:ask(attempt, key, frame.environment.path, declared)) then
    return miss(attempt)
  end
  return tasks.continue_after(caches.next_batch(), take_record, attempt)
end

--- The job that a backend plans for a request, or the artifact that it hands back instead.
---@param backend kiln.Backend
---@param request kiln.Request
---@param now? kiln.Circumstances
---@return kiln.Job?
---@return kiln.Artifact?
function M.plan(backend, request, now)
  local plan = blame(backend, pcall(backend.plan, request))
  if getmetatable(plan) then
    if futures.is_future(plan) then plan = plan:wait() end
    if artifacts.is_artifact(plan) then
      return nil, artifacts.handed_back(plan, backend, request)
    end
  end
  return (blame(backend, pcall(plans.prepare, plan, backend, request, now)))
end

---@param backend kiln.Backend
---@param request kiln.Request
---@param now? kiln.Circumstances
---@return kiln.Artifact?
local function build(backend, request, now)
  local job, artifact = M.plan(backend, request, now)
  if not job then return artifact end
  return look_up(job, job.keep and caches.current(job.frame.circumstances) or caches.for_misses())
end

---@param backend kiln.Backend
---@param request kiln.Request
---@return kiln.Artifact?
local function build_with_bundle(backend, request)
  return require("kiln.bundle").request(backend, request, build)
end

--- A memo collects the request, but not those that its plan makes in turn.
---@param backend kiln.Backend
---@param request kiln.Request
---@param given? table what the request was checked from
---@return kiln.Future
function M.start(backend, request, given)
  local scope = scopes.current()
  local now = circumstances.now(scope)
  local begin = now.has_bundle and build_with_bundle or build
  if now.trace then require "kiln.base.chrome_trace" end
  if not scope.used then return tasks.start_in(scope, begin, backend, request, now) end
  local made =
    { backend = backend, request = request, given = plain.deep_copy(given), patch = scope.patch }
  local uncollected = { patch = scope.patch, variables = scope.variables }
  made.future = tasks.start_in(uncollected, begin, backend, request, now)
  table.insert(scope.used, made)
  return made.future
end

--- A future of an artifact, at once. A request that is wrong in itself raises an error here.
---@param name string
---@param request table
---@return kiln.Future
function M.submit(name, request)
  local backend = backends.get(name)
  return M.start(backend, options.check(backend, request), request)
end

local function refuse_load()
  errors.raise(
    "usage",
    "an artifact from kiln.find has no request to say how to load it: use its :path(), "
      .. 'or for a Lua module, kiln.load("lua", { key = key })'
  )
end

--- The artifact with this key, if the cache has one whose inputs stand.
---@param key string in hexadecimal, as in `artifact.key`
---@return kiln.Artifact?
function M.find(key)
  if type(key) ~= "string" or not key:find("^" .. ("%x"):rep(32) .. "$") then
    errors.raise("usage", "a key is 32 hexadecimal digits, not '%s'", key)
  end
  key = plain.from_hex(key)
  for _, cache in ipairs(caches.readable()) do
    local hold, record = cache.store:hold(key), caches.find(cache, key, os.getenv "PATH" or "")
    local entry = record and cache.store:describe(record)
    if entry and entry.verdict == "built" then
      local origin = { store = cache.store, record = record, hold = hold }
      origin.backend, origin.request =
        { name = entry.backend, load = refuse_load },
        { name = entry.name ~= "" and entry.name or nil }
      return artifacts.stored("cached", origin)
    end
  end
  return nil
end

return M
