-- Work for the pool that is not a build: running a program, and preparing for a request.
local backends = require "kiln.engine.backends"
local caches = require "kiln.store"
local config = require "kiln.base.config"
local contexts = require "kiln.base.context"
local core = require "kiln.base.core"
local engine = require "kiln.engine"
local errors = require "kiln.base.errors"
local extensions = require "kiln.engine.extensions"
local failures = require "kiln.engine.failures"
local files = require "kiln.base.files"
local messages = require "kiln.engine.messages"
local options = require "kiln.engine.options"
local plain = require "kiln.base.plain"
local plans = require "kiln.engine.plan"
local pool = require "kiln.engine.runner"
local tasks = require "kiln.async.tasks"

local M = {}

---@class kiln.Ran
---@field status integer the exit status, or 128 and the number of the signal that ended it
---@field stdout string
---@field stderr string

---@type kiln.Backend
local RUN = {
  name = "kiln.run",
  env = { "*" },
  options = {
    stdin = { type = "string" },
    cwd = { type = "path" },
    worker = { type = "list" },
    alone = { type = "boolean" },
  },
  plan = error,
}

local errand_count = 0

--- Has the runner do one job, and waits for its record. The caller releases the hold.
---@param cache kiln.Cache
---@param key string
---@param message string
---@param request kiln.Request
---@return string record
---@return kiln.Pin
local function await_record(cache, key, message, request)
  local hold = cache.store:pin(key)
  local order = pool.order(cache, request.priority or 0, message, "")
  order.starter = tasks.current()
  return order:wait().record, hold
end

--- A key that no other job has, so that equal errands do not queue behind one claim.
---@return string
local function new_key()
  errand_count = errand_count + 1
  return core.digest(core.pid(), core.now(), errand_count)
end

--- Runs a job that is neither looked up nor kept. Returns its outputs' contents, and its log.
---@param job kiln.Job
---@return table<string, string>
---@return string
local function perform(job)
  local cache = caches.for_misses()
  job.key, job.keep = new_key(), false
  local record, hold = await_record(cache, job.key, (messages.of(job)), job.request)
  local entry, contents = cache.store:describe(record), {}
  for _, output in ipairs(core.decode(entry.outputs)) do
    contents[output[1]] = files.read(entry.folder .. "/" .. output[1])
  end
  cache.store:forget(record)
  hold:release()
  if entry.status == "built" then return contents, entry.log end
  local failure = failures.describe(job, entry)
  failure.command = nil
  error(failure)
end

--- Runs a program in the pool, with the caller's folder and environment, and waits for it.
---@param command table its argument list, and options such as stdin, cwd, env and timeout
---@return kiln.Ran
function M.run(command)
  if type(command) ~= "table" then
    errors.raise("usage", 'kiln.run takes a list of arguments, such as { "uname", "-m" }')
  end
  local step, given = { stdin = "stdin", stdout = "stdout", status = "status" }, {}
  for key, value in pairs(command) do
    (type(key) == "number" and step or given)[key] = value
  end
  local request = options.check(RUN, given)
  step.cwd, step.warm = request.cwd, request.worker ~= nil
  local job = plans.prepare({
    files = { stdin = request.stdin or "" },
    worker = request.worker,
    steps = { step },
    outputs = { "stdout", "status" },
    env = { LC_ALL = os.getenv "LC_ALL" or false },
  }, RUN, request)
  job.alone = request.alone
  local contents, log = perform(job)
  return { status = tonumber(contents.status), stdout = contents.stdout, stderr = log }
end

--- Whether steps are watched here, which only running one can tell.
---@return boolean
function M.can_watch()
  local cache, backend = caches.for_misses(), { name = RUN.name, options = {}, plan = error }
  local plan = { steps = { { core.prefix .. "/bin/kiln", "--version" } }, outputs = {} }
  local job = plans.prepare(plan, backend, options.check(backend, {}))
  job.key, job.keep = new_key(), true
  local record, hold = await_record(cache, job.key, (messages.of(job)), job.request)
  cache.store:forget(record)
  hold:release()
  return cache.store:describe(record).dependency_source == "watched"
end

---@param job kiln.Job
---@return boolean
local function start_worker(job)
  if not job.worker[1] then return false end
  local plan = plain.copy(job.plan)
  plan.files, plan.steps, plan.outputs = nil, {}, {}
  perform(plans.prepare(plan, job.backend, job.request))
  return true
end

--- If it fails, so will the shortcut, and requests go the long way.
---@param job kiln.Job
---@return boolean
local function build_for_shortcut(job)
  local resolver = extensions.resolver(contexts.current())
  if config.values.compile == "never" or resolver and resolver.is_serving() then return false end
  local _, first, key = messages.of(job, true)
  if not key or first == "" then return false end
  local cache = caches.for_misses()
  local record, hold = await_record(cache, key, first, job.request)
  hold:release()
  local entry = cache.store:describe(record)
  return entry.status == "built" and entry.dependency_source ~= "none"
end

--- Starts the worker that requests like this one would need, or builds what their shortcut would.
--- The future says whether either is now ready.
---@param name string
---@param request table
---@return kiln.Future
function M.warm(name, request)
  local backend = backends.get(name)
  request = options.check(backend, request)
  return tasks.start(function()
    local job = engine.plan(backend, request)
    return job ~= nil and (start_worker(job) or build_for_shortcut(job))
  end)
end

return M
