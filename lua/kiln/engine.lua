-- The path of a request: plan, key, look up, and on a miss, order from the runner. Each request is
-- a task, and each function from `begin` on is one stage of it.
local artifacts = require "kiln.artifacts"
local backends = require "kiln.backends"
local caches = require "kiln.cache"
local core = require "kiln.core"
local errors = require "kiln.errors"
local events = require "kiln.events"
local futures = require "kiln.futures"
local options = require "kiln.options"
local plans = require "kiln.plan"
local tasks = require "kiln.tasks"

local M = {}

--- A job on its way through a cache.
---@class kiln.Attempt
---@field job kiln.Job
---@field cache kiln.Cache
---@field hold kiln.Hold
---@field records string the entries that it had at first
---@field order? kiln.Future
---@field first_hold? kiln.Hold

---@param origin kiln.Origin
---@return kiln.Artifact
local function rebuild(origin)
  return M.start(origin.backend, origin.request):wait()
end

---@param attempt kiln.Attempt
---@param record string
---@param outcome "compiled"|"cached"
---@param intact_at? number
---@return kiln.Artifact
local function conclude(attempt, record, outcome, intact_at)
  local job, store = attempt.job, attempt.cache.store
  local entry = store:describe(record)
  if entry.verdict ~= "built" then
    local failure = require("kiln.failures").describe(job, entry)
    events.count(
      "failure",
      { backend = job.backend.name, name = job.request.name, error = failure }
    )
    attempt.hold:release()
    error(failure)
  end
  -- Holds end when they are collected, so the collector is told what they weigh.
  if outcome == "compiled" then collectgarbage("step", entry.bytes / 1024) end
  local artifact = artifacts.new(entry, outcome, {
    store = store,
    record = record,
    entry = entry,
    intact_at = intact_at,
    hold = attempt.hold,
    backend = job.backend,
    request = job.request,
    rebuild = rebuild,
  })
  events.count(outcome == "compiled" and "compile" or "hit", artifact)
  return artifact
end

---@param attempt kiln.Attempt
---@return kiln.Artifact
local function take_answer(attempt)
  local answer, cache = attempt.order:wait(), attempt.cache ---@type kiln.Answer, kiln.Cache
  if attempt.first_hold then attempt.first_hold:release() end
  cache.unwatchable = cache.unwatchable or answer.unwatchable
  caches.report_damage(cache, answer.repairs)
  return conclude(attempt, answer.record, answer.compiled and "compiled" or "cached")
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
  local source = debug.getinfo(backend.plan, "S")
  local file = source.source:match "^@(.*)" or source.short_src
  local format = "%s\nin the plan of backend '%s' (%s:%d)"
  error(errors.new("plugin", format, result, backend.name, file, source.linedefined))
end

local look_up

---@param attempt kiln.Attempt
---@return kiln.Artifact?
local function miss(attempt)
  local job, cache = attempt.job, attempt.cache
  caches.report_damage(cache)
  if not cache.writable then return look_up(job, caches.writable(cache)) end
  local main, first, first_key = blame(job.backend, pcall(plans.messages, job))
  attempt.first_hold = first_key and cache.store:hold(first_key)
  attempt.order = require("kiln.pool").order(cache, job.request.priority or 0, main, first)
  attempt.order.starter = tasks.current()
  return tasks.continue_after(attempt.order, take_answer, attempt)
end

---@param attempt kiln.Attempt
---@return kiln.Artifact?
local function validate(attempt)
  local time = core.time()
  local record = caches.choose(attempt.cache, attempt.records, attempt.job.environment.path)
  if not record then return miss(attempt) end
  return conclude(attempt, record, "cached", time)
end

---@param job kiln.Job
---@param cache kiln.Cache
---@return kiln.Artifact?
function look_up(job, cache)
  local hold = cache.store:hold(job.key)
  local attempt = { job = job, cache = cache, hold = hold, records = cache.store:records(job.key) }
  if attempt.records == "" then return miss(attempt) end
  return tasks.continue_after(caches.next_batch(), validate, attempt)
end

---@param backend kiln.Backend
---@param request kiln.Request
---@return kiln.Artifact?
local function begin(backend, request)
  local plan = blame(backend, pcall(backend.plan, request))
  if futures.is_future(plan) then plan = plan:wait() end
  if artifacts.is_artifact(plan) then return artifacts.handed_back(plan, backend, request) end
  return look_up(blame(backend, pcall(plans.prepare, plan, backend, request)), caches.current())
end

---@param backend kiln.Backend
---@param request kiln.Request
---@return kiln.Future
function M.start(backend, request)
  return tasks.start(begin, backend, request)
end

--- A future of an artifact, at once. A request that is wrong in itself raises an error here.
---@param name string
---@param request table
---@return kiln.Future
function M.submit(name, request)
  local backend = backends.get(name)
  return M.start(backend, options.check(backend, request))
end

return M
