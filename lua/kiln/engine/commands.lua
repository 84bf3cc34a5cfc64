-- Work for the runner that is not a cached build. kiln.run runs a program in a compile slot, and
-- kiln.warm prepares for requests that are still to come. Each makes a plan of its own and sends it
-- straight to the runner, without a lookup.
local backends = require "kiln.engine.backends"
local caches = require "kiln.store"
local config = require "kiln.base.config"
local contexts = require "kiln.base.context"
local engine = require "kiln.engine"
local errors = require "kiln.base.errors"
local extensions = require "kiln.engine.extensions"
local failures = require "kiln.engine.failures"
local messages = require "kiln.engine.messages"
local options = require "kiln.engine.options"
local plain = require "kiln.base.plain"
local plans = require "kiln.engine.plan"
local tasks = require "kiln.async.tasks"
local uncached = require "kiln.engine.uncached"

local M = {}

---@class kiln.Ran
---@field status integer the exit status, or 128 plus the number of the signal that ended it
---@field stdout string
---@field stderr string

--- This backend only supplies kiln.run's options and environment. It is never asked for a plan.
---@type kiln.Backend
local RUN = {
  name = "kiln.run",
  env = { "*" },
  options = {
    stdin = { type = "string" },
    cwd = { type = "path" },
    worker = { type = "list" },
    preloads = { type = "list" },
    alone = { type = "boolean" },
  },
  plan = error,
}

--- Runs a job that is neither looked up nor cached. A failure is raised.
---@param job kiln.Job
---@return table<string, string> contents of its outputs, by name
---@return string log
local function run_uncached(job)
  local entry, contents = uncached.run(job)
  if entry.status == "built" then return contents, entry.log end
  error(failures.describe(job, entry))
end

--- Runs a program in a compile slot, with the caller's folder and environment, and waits for it.
---@param command table its argument list, and options such as stdin, cwd, env and timeout
---@return kiln.Ran
function M.run(command)
  if type(command) ~= "table" then
    errors.raise("usage", 'kiln.run takes a list of arguments, such as { "uname", "-m" }')
  end
  local step = { stdin = "stdin", stdout = "stdout", status = "status" }
  local given_options = {}
  for key, value in pairs(command) do
    if type(key) == "number" then
      step[key] = value
    else
      given_options[key] = value
    end
  end
  local request = options.check(RUN, given_options)
  if request.only_if_cached then errors.raise("usage", "kiln.run is never cached") end
  step.cwd = request.cwd
  step.warm = request.worker ~= nil
  local job = plans.prepare({
    files = { stdin = request.stdin or "" },
    worker = request.worker,
    preloads = request.preloads and function()
      return request.preloads
    end,
    steps = { step },
    outputs = { "stdout", "status" },
    env = { LC_ALL = os.getenv "LC_ALL" or false },
  }, RUN, request)
  job.alone = request.alone
  local contents, log = run_uncached(job)
  return { status = tonumber(contents.status), stdout = contents.stdout, stderr = log }
end

--- Starts a job's worker, by running the same plan with no steps.
---@param job kiln.Job
local function start_worker(job)
  local plan = plain.copy(job.plan)
  plan.files = nil
  plan.steps = {}
  plan.outputs = {}
  run_uncached(plans.prepare(plan, job.backend, job.request))
end

--- Builds the prerequisite of a job's shortcut. A failure is not an error, because requests then
--- run their plans' own steps.
---@param job kiln.Job
---@return boolean is_cached
local function build_prerequisite(job)
  if config.values.compile == "never" then return false end
  local resolver = extensions.resolver(contexts.current())
  if resolver and resolver.is_serving() then return false end
  -- Entries that inherit the prerequisite's manifest can be shared only if that has the checkout.
  require("kiln.engine.checkouts").search(job, caches.for_misses())
  local _, first, first_key = messages.of(job, true)
  if not (first and first_key) then return false end
  local cache = caches.for_misses()
  local record, pin = uncached.await_record(cache, first_key, first, job)
  pin:release()
  local entry = cache.store:describe(record)
  return entry.status == "built" and entry.dependency_source ~= "none"
end

--- Starts the worker that requests like this one will need, or builds their shortcut's
--- prerequisite.
---@param name string the backend
---@param request table a request like those that will follow
---@return kiln.Future future of whether a worker or a prerequisite is now ready
function M.warm(name, request)
  local backend = backends.get(name)
  request = options.check(backend, request)
  request.only_if_cached = nil -- It is about the requests that follow.
  return tasks.start(function()
    local job = engine.plan(backend, request)
    if not job then return false end
    if not job.worker[1] then return build_prerequisite(job) end
    start_worker(job)
    return true
  end)
end

return M
