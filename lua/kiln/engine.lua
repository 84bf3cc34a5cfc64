-- The path of a request: plan, key, look up, and on a miss, order from the runner.
local artifacts = require "kiln.artifacts"
local backends = require "kiln.backends"
local caches = require "kiln.cache"
local errors = require "kiln.errors"
local events = require "kiln.events"
local futures = require "kiln.futures"
local options = require "kiln.options"
local plans = require "kiln.plan"
local tasks = require "kiln.tasks"

local M = {}

---@class kiln.Result
---@field cache kiln.Cache
---@field hold kiln.Hold
---@field record string
---@field compiled? boolean

---@param cache kiln.Cache
---@param job kiln.Job
---@return kiln.Result
local function run(cache, job)
  local main, first, first_key = plans.messages(job)
  local hold, first_hold = cache.store:hold(job.key), first_key and cache.store:hold(first_key)
  local order = require("kiln.pool").order(cache, job.request.priority or 0, main, first)
  local answer = tasks.adopt(order):wait() ---@type kiln.Answer
  if first_hold then first_hold:release() end
  cache.unwatchable = cache.unwatchable or answer.unwatchable
  caches.report_damage(cache, answer.repairs)
  return { cache = cache, hold = hold, record = answer.record, compiled = answer.compiled }
end

---@param cache kiln.Cache
---@param job kiln.Job
---@return kiln.Result
local function find_or_run(cache, job)
  local hold = cache.store:hold(job.key)
  local record = caches.find(cache, job)
  if record then return { cache = cache, hold = hold, record = record } end
  local result = cache.writable and run(cache, job) or find_or_run(caches.writable(cache), job)
  hold:release()
  return result
end

---@param job kiln.Job
---@param result kiln.Result
---@param entry kiln.Entry
local function raise_failure(job, result, entry)
  local failure = require("kiln.failures").describe(job, entry)
  events.count("failure", { backend = job.backend.name, name = job.request.name, error = failure })
  result.hold:release()
  error(failure)
end

---@param backend kiln.Backend
---@param request kiln.Request
---@return kiln.Artifact
local function build(backend, request)
  local plan = backend.plan(request) ---@type any
  if futures.is_future(plan) then plan = plan:wait() end
  if artifacts.is_artifact(plan) then return artifacts.handed_back(plan, backend, request) end
  local job = plans.prepare(plan, backend, request)
  local result = find_or_run(caches.current(), job)
  local store = result.cache.store
  local entry = store:describe(result.record)
  if entry.verdict ~= "built" then raise_failure(job, result, entry) end
  -- Holds end when they are collected, so the collector is told what they weigh.
  if result.compiled then collectgarbage("step", entry.bytes / 1024) end
  local artifact = artifacts.new(entry, result.compiled and "compiled" or "cached", {
    store = store,
    record = result.record,
    hold = result.hold,
    folder = entry.folder,
    outputs = entry.outputs,
    backend = backend,
    request = request,
    rebuild = function()
      return M.start(backend, request):wait()
    end,
  })
  events.count(result.compiled and "compile" or "hit", artifact)
  return artifact
end

--- Says whose mistake it was, when a backend's own code fails.
---@param failure any
---@param backend kiln.Backend
---@return kiln.Error
local function blame(failure, backend)
  if errors.is_error(failure) and failure.kind ~= "plugin" then return failure end
  local source = debug.getinfo(backend.plan, "S")
  local place = ("%s:%d"):format(
    source.source:match "^@(.*)" or source.short_src,
    source.linedefined
  )
  return errors.new("plugin", "%s\nin the plan of backend '%s' (%s)", failure, backend.name, place)
end

---@param backend kiln.Backend
---@param request kiln.Request
---@return kiln.Artifact
local function build_or_blame(backend, request)
  local ok, result = pcall(build, backend, request)
  return ok and result or error(blame(result, backend))
end

---@param backend kiln.Backend
---@param request kiln.Request
---@return kiln.Future
function M.start(backend, request)
  return tasks.start(build_or_blame, backend, request)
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
