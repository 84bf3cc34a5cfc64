-- Implements kiln.explain. A dry run plans a request and looks it up as the engine would, but
-- builds nothing, and says why the request would be a cache miss.
local backends = require "kiln.engine.backends"
local caches = require "kiln.store"
local commands = require "kiln.engine.commands"
local config = require "kiln.base.config"
local contexts = require "kiln.base.context"
local engine = require "kiln.engine"
local errors = require "kiln.base.errors"
local explain = require "kiln.engine.explain"
local extensions = require "kiln.engine.extensions"
local misses = require "kiln.engine.misses"
local options = require "kiln.engine.options"

--- Says whether a request would accept an untraced entry that has passed its plan's check. Where
--- tracing works, it would build a traced entry instead.
---@return boolean
local function takes_checked()
  return caches.takes_declared() or config.values.compile == "never" or not commands.can_watch()
end

---@param job kiln.Job
---@return boolean
local function would_hit(job)
  if not job.keep then return false end
  for _, cache in ipairs(caches.readable()) do
    if caches.lookup(cache, job.key, job.environment.path) then return true end
    if misses.find_checked(job, cache) and takes_checked() then return true end
  end
  return false
end

--- If the plan makes a request of its own that misses, that request is explained instead.
---@param name string the backend's name
---@param request table the backend's options
---@return string[] reasons empty for a cache hit
return function(name, request)
  local backend = backends.get(name)
  request = options.check(backend, request)
  engine.read_inputs(request)
  local resolver = extensions.resolver(contexts.current())
  if resolver and resolver.has(backend, request) then return {} end

  local ok, job = pcall(config.values.patch, { compile = "never" }, engine.plan, backend, request)
  if not ok and errors.is_error(job) and job.reasons then return job.reasons end
  if not ok then error(job, 0) end
  if not job or would_hit(job) then return {} end
  return explain.job(job)
end
