-- A plan's `fallback` gives another plan for the same request, which is built if the first fails.
-- Each plan of such a chain has its own key and dependencies. A failure is cached like any result,
-- so a later request follows the chain by lookups alone, and an edit starts it again.
--
-- Some failures cannot be looked up: an untraced failure is never cached, and remote caches and
-- bundles hold none. So if a `tentative` plan has no entry and its fallback is a cache hit, the
-- fallback's entry is used, and the first plan is not tried.
local backends = require "kiln.engine.backends"
local caches = require "kiln.store"
local errors = require "kiln.base.errors"
local plans = require "kiln.engine.plan"

local M = {}

-- After these failures, another plan would only take as long or as much memory again.
local IS_FINAL = { killed = true, ["timed out"] = true, ["no memory"] = true }

--- A job's entry, and how it was got.
---@class kiln.Obtained
---@field job kiln.Job the job that the entry is for, which differs from the given one after a rerun
---@field outputs kiln.StoredOutputs
---@field reply kiln.Reply
---@field side_outputs? string[] the paths of the side outputs that have been put in place

---@alias kiln.LookUp fun(job: kiln.Job): kiln.StoredOutputs

---@param job kiln.Job
---@param fallback? fun(): kiln.Plan? the `fallback` of the job's plan
---@return kiln.Job?
local function next_job(job, fallback)
  local backend = job.backend
  local plan = fallback and backends.call(backend, fallback)
  return plan and (backends.call(backend, plans.prepare, plan, backend, job.request, job.context))
end

--- Says whether any cache has an entry for a job, even a stale one.
---@param job kiln.Job
---@return boolean
local function is_known(job)
  local function is_cached(entry)
    return entry.dependency_source ~= "none"
  end
  for _, cache in ipairs(caches.readable()) do
    if caches.find_entry(cache.store, job.key, is_cached) then return true end
  end
  return false
end

--- Looks a job up, and builds nothing.
---@param job kiln.Job
---@param look_up kiln.LookUp
---@return string? status of the job's entry, if it has a valid entry
---@return kiln.Job last the job that was looked up, which side outputs may have changed
local function peek(job, look_up)
  if job.side_except then job = require("kiln.engine.side_outputs").last_job(job, look_up) end
  local outputs = look_up(job)
  local status = outputs.record and outputs:describe().status
  outputs.pin:release()
  return status, job
end

--- Gives the fallback's job, if it is built already and may answer for a job that has missed.
---@param job kiln.Job
---@param look_up kiln.LookUp
---@return kiln.Job?
local function built_fallback(job, look_up)
  if not (job.plan.tentative and job.keep) or is_known(job) then return nil end
  local ok, following = pcall(next_job, job, job.plan.fallback)
  if not ok then errors.pass_interrupt(following) end
  if ok and following and peek(following, look_up) == "built" then return following end
  return nil
end

---@param obtained kiln.Obtained? a failure that will not be reported
local function discard(obtained)
  if not obtained then return end
  local outputs = obtained.outputs
  if not obtained.job.keep then outputs.store:forget(outputs.record) end
  outputs.pin:release()
end

--- Plans the fallback of a job that has failed. If that raises an error, the failure may still be
--- what the user has to mend, so its log is added.
---@param failed kiln.Obtained
---@param fallback? fun(): kiln.Plan?
---@return kiln.Job?
local function job_after(failed, fallback)
  local entry = failed.outputs:describe()
  if IS_FINAL[entry.status] then return nil end
  local ok, result = pcall(next_job, failed.job, fallback) ---@type boolean, any
  if ok then return result end
  discard(failed)
  if errors.is_error(result) and entry.log ~= "" then
    local log = entry.log:gsub("\n+$", "")
    result.message = ("%s\nThat was tried after this failure:\n%s"):format(result.message, log)
  end
  error(result, 0)
end

--- Where compiling is forbidden, a plan's miss may hide its failure on the machine that filled the
--- remote cache. So its fallback is sought too, and the miss is raised only if that is not found.
---@param job kiln.Job
---@param failure any what was raised for the job
---@param look_up kiln.LookUp
---@param obtain function
---@return kiln.Obtained
local function obtain_after_miss(job, failure, look_up, obtain)
  local is_miss = errors.is_error(failure) and failure.kind == "miss"
  if not is_miss or is_known(job) then error(failure, 0) end
  local ok, result = pcall(function()
    local following = next_job(job, job.plan.fallback)
    return following and M.obtain(following, look_up, obtain)
  end)
  if not ok then errors.pass_interrupt(result) end
  if ok and result and result.outputs:peek() then return result end
  if ok then discard(result) end
  error(failure, 0)
end

--- Gets the entry of the first plan in a chain that builds. If none does, it gives the first
--- failure that is not a tentative plan's, or else the last.
---@param job kiln.Job
---@param look_up kiln.LookUp
---@param obtain fun(job: kiln.Job, found?: kiln.StoredOutputs): kiln.Obtained? gives nothing if the
---request must start again
---@return kiln.Obtained?
function M.obtain(job, look_up, obtain)
  -- These are read first, since a job drops its plan when it goes to the runner.
  local fallback = job.plan.fallback
  local is_tentative = job.plan.tentative
  local found = is_tentative and look_up(job) or nil
  local built = found and not found.record and built_fallback(job, look_up)
  if built then return obtain(built) end
  if not fallback then return obtain(job, found) end

  local ok, result = pcall(obtain, job, found) ---@type boolean, any
  if not ok then return obtain_after_miss(job, result, look_up, obtain) end
  if not result or result.outputs:peek() then return result end
  local following = job_after(result, fallback)
  if not following then return result end
  if is_tentative then
    discard(result)
    return M.obtain(following, look_up, obtain)
  end
  local later = M.obtain(following, look_up, obtain)
  local has_failed_too = later and not later.outputs:peek()
  discard(has_failed_too and later or result)
  return has_failed_too and result or later
end

--- Follows a chain as far as the cache has it, and builds nothing.
---@param job kiln.Job
---@param look_up kiln.LookUp
---@return kiln.Job job the first that would be built, or else the one whose entry would be given
function M.last_job(job, look_up)
  local status, last = peek(job, look_up)
  if not status then return select(2, peek(built_fallback(job, look_up) or job, look_up)) end
  local following = status ~= "built" and next_job(job, job.plan.fallback)
  if not following then return last end
  local later = M.last_job(following, look_up)
  if job.plan.tentative then return later end
  local later_status = peek(later, look_up)
  local has_failed_too = later_status and later_status ~= "built"
  return has_failed_too and last or later
end

return M
