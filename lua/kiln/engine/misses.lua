-- Handles a cache miss: the job goes to a remote if one is registered, or else to the local runner.
-- Where compiling is forbidden, the miss becomes an error that says what changed. A process that
-- has only cache hits never loads this file.
local backends = require "kiln.engine.backends"
local caches = require "kiln.store"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local extensions = require "kiln.engine.extensions"
local futures = require "kiln.async.futures"
local messages = require "kiln.engine.messages"
local plain = require "kiln.base.plain"
local results = require "kiln.engine.results"
local runner = require "kiln.engine.runner"
local scopes = require "kiln.base.scopes"
local spools = require "kiln.engine.spool"
local tasks = require "kiln.async.tasks"
local uncached = require "kiln.engine.uncached"

local M = {}

local PLAN_KILOBYTES = 64 -- This is about how much garbage a miss leaves.
local SMALL_HEAP_KILOBYTES = 8 * 1024
local RESTARTS_MAX = 3

local restarts = setmetatable({}, { __mode = "k" }) ---@type table<kiln.Request, integer>

--- The job that each "miss" error is about, by the error's `reasons`, which its copies share.
---@type table<string[], kiln.Job>
M.jobs = setmetatable({}, { __mode = "k" })

--- Says what forbids compiling, for the message of a "miss" error.
---@return string
function M.prohibition()
  if scopes.current().only_if_cached then return "the request has only_if_cached" end
  return "the setting compile is never"
end

--- Waits for the runner's reply. Cancelling the current task cancels the runner's work too.
---@param future kiln.Future
---@return kiln.Reply
local function await_reply(future)
  future.starter = tasks.current()
  return future:wait()
end

---@param cache kiln.Cache
---@param key string
---@param field string
---@return boolean
local function has_entry_with(cache, key, field)
  local record = caches.find_entry(cache.store, key, function(entry)
    return entry[field]
  end)
  return record ~= nil
end

--- Looks for an entry that was built without tracing, and builds nothing. Such an entry may
--- need its plan's check, which only the runner can run. Or it rests on a worker's report, and
--- serves only once a step has shown that tracing is impossible.
---@param job kiln.Job
---@param cache kiln.Cache
---@return string? record
function M.find_checked(job, cache)
  if job.worker[1] and has_entry_with(cache, job.key, "is_reported") then
    if not config.values.watch or uncached.can_watch() then return nil end
    return caches.lookup(cache, job.key, job.environment.path)
  end
  if not (job.plan.check and cache.writable) then return nil end
  if not has_entry_with(cache, job.key, "fingerprint") then return nil end
  local lookup = plain.copy(job)
  lookup.lookup_only = true
  local message = messages.of(lookup)
  local record = await_reply(runner.of(cache):submit(job.request.priority or 0, message)).record
  if cache.store:describe(record).dependency_source == "none" then return nil end
  return record
end

--- A caller who asks "only if cached" expects misses and is in a hurry, so none is explained.
---@param job kiln.Job
local function raise_miss(job)
  local subject = job.request.name or job.backend.name .. " kernel"
  local failure = errors.new("miss", "%s is not in the cache, and %s", subject, M.prohibition())
  if scopes.current().only_if_cached then error(failure) end
  local reasons = require("kiln.engine.explain").job(job)
  failure.message = failure.message .. ":\n  " .. table.concat(reasons, "\n  ")
  failure.reasons = reasons
  M.jobs[reasons] = job
  error(failure)
end

--- Finds an entry without compiling: in the remote, or among those that need their check.
---@param job kiln.Job
---@param cache kiln.Cache
---@param remote kiln.Remote|false
---@return kiln.Reply
local function fetch(job, cache, remote)
  if remote then
    local reply = await_reply(remote:fetch(job.key, job.environment.path, caches.takes_declared()))
    if reply.record ~= "" then return reply end
  end
  local record = job.keep and M.find_checked(job, cache)
  if not record then raise_miss(job) end
  return { record = record, outcome = "cached" }
end

--- Sends a job off, with the prerequisite of its shortcut if it has one.
---@param job kiln.Job
---@param cache kiln.Cache
---@param remote kiln.Remote|false
---@return kiln.ReplyFuture future of the reply
---@return kiln.Pin? first_pin keeps the prerequisite in the cache
---@return fun(build: kiln.Measurement)? on_built the shortcut's
local function send(job, cache, remote)
  local main, first, first_key, on_built = backends.call(job.backend, messages.of, job)
  local first_pin = first_key and cache.store:pin(first_key)
  local priority = job.request.priority or 0
  local builder = remote or runner.of(cache)
  return builder:submit(priority, main, first), first_pin, on_built
end

--- Says how long a job took, if it has just been compiled here without error.
---@param cache kiln.Cache
---@param reply kiln.Reply
---@return kiln.Measurement?
local function measure(cache, reply)
  if reply.outcome ~= "compiled" then return nil end
  local entry = cache.store:describe(reply.record)
  if entry.status ~= "built" then return nil end
  return {
    seconds = entry.seconds,
    first_seconds = reply.first_seconds,
    group_size = reply.group_size,
  }
end

--- Makes a new folder, within the setting keep_scratch, for a copy of a job's scratch folder.
---@param job kiln.Job
---@return string
local function make_kept_folder(job)
  local label = job.request.name or job.backend.name
  local prefix = ("%s/%.80s-"):format(job.context.keep_scratch, (label:gsub("[^%w_.-]", "_")))
  local _, obstacle = core.make_parents(prefix)
  local folder, reason = core.temporary_folder(prefix)
  if not folder then
    local format = "cannot make a folder in %s, which the setting keep_scratch names: %s"
    return errors.raise("system", format, job.context.keep_scratch, obstacle or reason)
  end
  events.warn("the scratch folder of %s will be kept in %s/work", label, folder)
  return folder
end

--- Lets go of what a job's message has replaced, since thousands of jobs may be waiting. A job
--- whose spool has files keeps its plan instead, in case it must be sent again.
---@param job kiln.Job
---@param future kiln.Future of its reply
local function shed(job, future)
  local spool = job.spool
  job.has_files = job.files[1] ~= nil
  if spool and spool.paths[1] then
    local function notify()
      spools.remove(spool)
    end
    futures.subscribe(future, { notify = notify })
    return
  end
  job.spool = nil
  job.plan = nil
  job.files = nil
  -- At its own pace the collector lets the heap double, and the process then keeps that memory.
  if collectgarbage "count" > SMALL_HEAP_KILOBYTES then collectgarbage("step", PLAN_KILOBYTES) end
end

--- Sends a job, and waits for its reply. If it fails for want of its spool, it is sent again whole.
---@param job kiln.Job
---@param cache kiln.Cache
---@param remote kiln.Remote|false
---@return kiln.Reply
local function send_and_wait(job, cache, remote)
  local future, first_pin, on_built = send(job, cache, remote)
  local finish_telling = job.context.verbose and require("kiln.engine.verbose").follow(job, future)
  shed(job, future)
  futures.show_progress(future, results.label(job))
  local reply = await_reply(future)
  if finish_telling then finish_telling() end
  if first_pin then first_pin:release() end
  local measurement = on_built and measure(cache, reply)
  if on_built and measurement then backends.call(job.backend, on_built, measurement) end

  local was_lost = job.spool and job.spool.was_lost
  job.spool = nil
  if not was_lost or cache.store:describe(reply.record).status == "built" then return reply end
  return send_and_wait(job, cache, remote)
end

---@param job kiln.Job
---@param cache kiln.Cache
---@param remote kiln.Remote|false
---@return kiln.Reply
local function build(job, cache, remote)
  events.emit("miss", results.event_details(job))
  if job.context.keep_scratch then job.keep_scratch = make_kept_folder(job) end
  job.spool = { store = cache.store, paths = {} }
  return send_and_wait(job, cache, remote)
end

--- Gets an entry for a job that missed, and waits for it. The caller has pinned the job's key.
---@param job kiln.Job
---@param cache kiln.Cache a writable cache, which receives the entry
---@return kiln.Reply
function M.submit(job, cache)
  local must_build = job.context.keep_scratch
  local remote = not must_build and extensions.remote(cache)
  ---@type any
  local checkouts = job.plan.checkout and not must_build and require "kiln.engine.checkouts"
  local search = checkouts and checkouts.search(job, cache)
  local reply = search and checkouts.adopt(search, remote)
  if not reply and config.values.compile == "never" then
    reply = fetch(job, cache, remote)
  elseif not reply then
    reply = build(job, cache, remote)
  end
  if search then checkouts.offer(search, reply, remote) end
  caches.report_damage(cache, reply.repairs)
  return reply
end

---@param job kiln.Job
---@return boolean
local function has_lost_staged_artifact(job)
  for _, staged in ipairs(job.origins) do
    local _, path = unpack(staged)
    if not core.kind(path) then return true end
  end
  return false
end

--- Says whether a job failed after an artifact that it stages was deleted, as happens when the
--- whole cache is. Planning the request again rebuilds that artifact. Restarts are counted, since
--- the request's own steps may be what deletes it.
---@param job kiln.Job
---@param cache kiln.Cache
---@param reply kiln.Reply
---@return boolean
function M.should_start_again(job, cache, reply)
  if not has_lost_staged_artifact(job) then return false end
  if cache.store:describe(reply.record).status == "built" then return false end
  restarts[job.request] = (restarts[job.request] or 0) + 1
  return restarts[job.request] <= RESTARTS_MAX
end

return M
