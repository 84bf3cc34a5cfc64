-- kiln.explain: what a request would find, if it were made now.
local backends = require "kiln.backends"
local caches = require "kiln.cache"
local circumstances = require "kiln.circumstances"
local config = require "kiln.config"
local engine = require "kiln.engine"
local errors = require "kiln.errors"
local explain = require "kiln.explain"
local options = require "kiln.options"
local rechecks = require "kiln.rechecks"

--- Nothing is built to find out: a request that the plan makes first is explained instead.
---@param name string
---@param request table
---@return string[]
return function(name, request)
  local backend = backends.get(name)
  request = options.check(backend, request)
  local has_bundle = circumstances.now().has_bundle
  if has_bundle and require("kiln.bundle").has(backend, request) then return {} end
  local ok, job = pcall(config.values.patch, { compile = "never" }, engine.plan, backend, request)
  if not ok and errors.is_error(job) and job.reasons then return job.reasons end
  if not ok then error(job, 0) end
  for _, cache in ipairs(job and job.keep and caches.readable() or {}) do
    if caches.find(cache, job.key, job.frame.environment.path) then return {} end
    if caches.takes_declared() and rechecks.find(cache, job) then return {} end
  end
  return job and explain.job(job) or {}
end
