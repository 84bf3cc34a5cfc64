-- Sends a job straight to the runner, without a lookup.
local caches = require "kiln.store"
local core = require "kiln.base.core"
local files = require "kiln.base.files"
local futures = require "kiln.async.futures"
local messages = require "kiln.engine.messages"
local options = require "kiln.engine.options"
local plans = require "kiln.engine.plan"
local results = require "kiln.engine.results"
local runner = require "kiln.engine.runner"
local tasks = require "kiln.async.tasks"

local M = {}

local key_count = 0

--- Returns a key that no other job has, so that equal commands do not wait for one build lock.
---@return string
local function unique_key()
  key_count = key_count + 1
  return core.digest(core.pid(), core.now(), key_count)
end

--- Has the runner do one job, and waits for the result.
---@param cache kiln.Cache
---@param key string the job's key
---@param message string the job's message
---@param job kiln.Job what the work is for
---@return string record
---@return kiln.Pin pin keeps the entry's files until the caller releases it
function M.await_record(cache, key, message, job)
  local pin = cache.store:pin(key)
  local future = runner.of(cache):submit(job.request.priority or 0, message)
  futures.show_progress(future, results.label(job))
  future.starter = tasks.current()
  return future:wait().record, pin
end

--- Runs a job, and keeps nothing of it in the cache.
---@param job kiln.Job
---@return kiln.Entry entry its files are gone
---@return table<string, string> contents of its outputs, by name
function M.run(job)
  local cache = caches.for_misses()
  job.key = unique_key()
  job.keep = false
  local record, pin = M.await_record(cache, job.key, messages.of(job), job)
  local entry = cache.store:describe(record)
  local contents = {}
  for _, output in ipairs(core.decode(entry.outputs)) do
    local name = unpack(output)
    contents[name] = files.read(entry.folder .. "/" .. name)
  end
  cache.store:forget(record)
  pin:release()
  return entry, contents
end

--- Says whether steps can be traced on this machine. Only running a step can tell.
---@return boolean
function M.can_watch()
  if caches.is_untraceable then return false end
  local cache = caches.for_misses()
  local backend = { name = "kiln.run", options = {}, plan = error }
  local plan = { steps = { { core.prefix .. "/bin/kiln", "--version" } }, outputs = {} }
  local job = plans.prepare(plan, backend, options.check(backend, {}))
  job.key = unique_key()
  job.keep = true
  local record, pin = M.await_record(cache, job.key, messages.of(job), job)
  cache.store:forget(record)
  pin:release()
  return cache.store:describe(record).dependency_source == "watched"
end

return M
