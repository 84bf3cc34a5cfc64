-- kiln.explain: what a request would find, if it were made now.
local backends = require "kiln.engine.backends"
local caches = require "kiln.store"
local circumstances = require "kiln.base.context"
local config = require "kiln.base.config"
local engine = require "kiln.engine"
local errands = require "kiln.engine.commands"
local errors = require "kiln.base.errors"
local explain = require "kiln.engine.explain"
local options = require "kiln.engine.options"
local rechecks = require "kiln.engine.rechecks"

--- Whether a request would take an entry that has passed its check, and not build a watched one.
---@return boolean
local function takes_checked()
  return caches.takes_declared() or config.values.compile == "never" or not errands.can_watch()
end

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
    if rechecks.find(cache, job) and takes_checked() then return {} end
  end
  return job and explain.job(job) or {}
end
