-- Implements kiln.explain and kiln.plan. A dry run plans a request and looks it up as the engine
-- would, but builds nothing. It says why the request would be a cache miss, and what it would run.
local artifacts = require "kiln.engine.artifacts"
local backends = require "kiln.engine.backends"
local caches = require "kiln.store"
local checkouts = require "kiln.engine.checkouts"
local config = require "kiln.base.config"
local contexts = require "kiln.base.context"
local engine = require "kiln.engine"
local errors = require "kiln.base.errors"
local explain = require "kiln.engine.explain"
local extensions = require "kiln.engine.extensions"
local misses = require "kiln.engine.misses"
local options = require "kiln.engine.options"
local uncached = require "kiln.engine.uncached"

local M = {}

--- Says whether a request would accept an untraced entry that has passed its plan's check. Where
--- tracing works, it would build a traced entry instead.
---@return boolean
local function takes_checked()
  return caches.takes_declared() or config.values.compile == "never" or not uncached.can_watch()
end

---@param job kiln.Job
---@return boolean
local function would_hit(job)
  if not job.keep then return false end
  for _, cache in ipairs(caches.readable()) do
    if caches.lookup(cache, job.key, job.environment.path) then return true end
    if misses.find_checked(job, cache) and takes_checked() then return true end
  end
  return checkouts.would_adopt(job)
end

---@param job kiln.Job
---@return string[] reasons empty for a cache hit
local function reasons_for(job)
  return would_hit(job) and {} or explain.job(job)
end

--- Plans a request while compiling is forbidden.
---@param backend kiln.Backend
---@param request kiln.Request
---@return kiln.Job? job
---@return kiln.Artifact? handed_back as engine.plan gives it
---@return kiln.Error? miss of a request that the plan made, and that is not cached
local function plan_only(backend, request)
  local never = { compile = "never" }
  ---@type boolean, any, any
  local ok, result, handed_back = pcall(config.overlay, never, engine.plan, backend, request)
  if ok and result and result.plan.fallback then
    return require("kiln.engine.fallbacks").last_job(result, engine.look_up)
  elseif ok and result and result.side_except then
    return require("kiln.engine.side_outputs").last_job(result, engine.look_up)
  end
  if ok then return result, handed_back end
  if errors.is_error(result) and result.reasons then return nil, nil, result end
  error(result, 0)
end

---@param backend kiln.Backend
---@param given table the request as the caller wrote it
---@param cwd? string where relative paths start
---@return kiln.Request
local function check(backend, given, cwd)
  local request = options.check(backend, given, cwd)
  request.only_if_cached = nil
  engine.read_inputs(request)
  return request
end

--- If the plan makes a request of its own that misses, that request is explained instead.
---@param name string the backend's name
---@param request table the backend's options
---@return string[] reasons empty for a cache hit
function M.explain(name, request)
  local backend = backends.get(name)
  request = check(backend, request)
  local resolver = extensions.resolver(contexts.current())
  if resolver and resolver.has(backend, request) then return {} end

  local job, _, miss = plan_only(backend, request)
  if miss then return assert(miss.reasons) end
  return job and reasons_for(job) or {}
end

--- A plan that hands its request over is described by the other backend's plan. One that waits for
--- a request that misses cannot be finished, so that request is described instead.
---@param backend kiln.Backend
---@param request kiln.Request
---@return kiln.PlanView
local function view(backend, request)
  local views = require "kiln.engine.plan_views"
  local job, handed_back, miss = plan_only(backend, request)
  if job then return views.of(job, reasons_for(job)) end
  if miss then
    local reasons = assert(miss.reasons)
    return views.of(misses.jobs[reasons] or error(miss, 0), reasons, backend.name)
  end
  local inner = artifacts.origin(assert(artifacts.origin(assert(handed_back)).inner))
  if not inner.backend.plan then
    errors.raise("usage", "%s has no plan for this request: it found an artifact", backend.name)
  end
  return view(inner.backend, inner.request)
end

--- Says what a request would do.
---@param name string the backend's name
---@param request table the backend's options
---@param cwd? string where relative paths start; the current folder by default
---@return kiln.PlanView
function M.plan(name, request, cwd)
  local backend = backends.get(name)
  return view(backend, check(backend, request, cwd))
end

return M
