-- Ends a request whose cache entry is known. The entry becomes an artifact or an error, and
-- listeners are told which.
local artifacts = require "kiln.engine.artifacts"
local core = require "kiln.base.core"
local counters = require "kiln.store.counters"
local events = require "kiln.base.events"
local loop = require "kiln.async.loop"

local M = {}

-- A batch's hits are added to the cache's counters together, so that they share one write.
local uncounted = { cache = nil, hits = 0, seconds = 0 }

local function flush_hits()
  local cache, hits, seconds = uncounted.cache, uncounted.hits, uncounted.seconds
  uncounted.hits = 0
  uncounted.seconds = 0
  if cache and hits > 0 then counters.hit(cache, seconds, false, hits) end
end

--- Adds a finished request to the counters that all of the cache's processes share.
---@param job kiln.Job
---@param outputs kiln.StoredOutputs
---@param outcome string
---@param seconds number how long its entry took to build
local function count(job, outputs, outcome, seconds)
  if job.background then return end
  local cache = outputs.cache
  if outcome == "cached" then
    if cache ~= uncounted.cache then flush_hits() end
    if not loop.is_queued_for_idle(flush_hits) then loop.when_idle(flush_hits) end
    uncounted.cache = cache
    uncounted.hits = uncounted.hits + 1
    uncounted.seconds = uncounted.seconds + seconds
  elseif outcome ~= "compiled" then
    counters.hit(cache, seconds, true)
  elseif not job.keep then
    counters.uncached(cache, "its plan or the settings ask that it not be kept")
  else
    local entry = outputs.store:describe(outputs.record)
    if entry.dependency_source ~= "none" then return counters.miss(cache) end
    counters.uncached(cache, entry.reason)
  end
end

--- Returns what a person would call a job: its name, or else its source file's or its program's.
---@param job kiln.Job
---@return string
function M.label(job)
  local request = job.request
  if request.name then return request.name end
  if type(request.file) == "string" then return request.file:match "[^/]*$" end
  local step = job.steps.list[1]
  if not step or step.is_warm then return job.backend.name end
  return step.argv[1]:match "[^/]*$"
end

--- Returns the fields that identify a job in a "miss" or "failure" event.
---@param job kiln.Job
---@return table
function M.event_details(job)
  return { key = core.hex(job.key), backend = job.backend.name, name = job.request.name }
end

---@param job kiln.Job
---@param outputs kiln.StoredOutputs
---@param outcome string
---@param finished? number
---@return any never
local function raise_failure(job, outputs, outcome, finished)
  local entry = outputs:describe()
  local is_replayed = outcome ~= "compiled"
  local failure = require("kiln.engine.failures").describe(job, entry, is_replayed)
  require("kiln.engine.repeats").add_command(failure, job, entry)
  failure.scratch = job.keep_scratch
  count(job, outputs, outcome, entry.seconds)
  if not job.keep then outputs.store:forget(outputs.record) end
  local details = M.event_details(job)
  details.error = failure
  details.outcome = outcome
  details.seconds = entry.seconds
  details.finished = finished
  events.emit("failure", details)
  outputs.pin:release()
  error(failure)
end

--- A result that is not kept will be built again at every request, which its user should know.
--- Reasons that differ only in their paths have one cause, and get one warning.
---@param artifact kiln.Artifact
---@param reason string
local function report_not_kept(artifact, reason)
  artifact.not_kept = reason
  local subject = artifact.name or ("a %s kernel"):format(artifact.backend)
  local cause = reason:gsub("/%S*", "")
  events.warn_of(cause, "%s was built but not kept in the cache: %s", subject, reason)
end

--- Does the bookkeeping for an entry that has only just been built or downloaded.
---@param job kiln.Job
---@param outputs kiln.StoredOutputs
---@param artifact kiln.Artifact
local function note_new_entry(job, outputs, artifact)
  local entry = outputs.store:describe(outputs.record)
  artifact.scratch = job.keep_scratch
  if not job.keep then
    outputs:delete_when_collected()
  elseif entry.dependency_source == "none" then
    report_not_kept(artifact, entry.reason)
  end
  -- A pin ends only when it is collected, so the collector is told how much disk it keeps in use.
  collectgarbage("step", entry.bytes / 1024)
end

--- Returns the artifact for a job's entry, or raises the failure that the entry records.
---@param job kiln.Job
---@param outputs kiln.StoredOutputs with the entry's record
---@param reply { outcome: string, finished: number?, group_size: integer? } how the entry was got
---@param rebuild fun(origin: kiln.Origin): kiln.Artifact repeats the request, after damage
---@param side_outputs? string[] the paths of the side outputs that have been put in place
---@return kiln.Artifact
function M.artifact(job, outputs, reply, rebuild, side_outputs)
  local outcome = reply.outcome
  local artifact = artifacts.new(outcome, {
    source = outputs,
    backend = job.backend,
    request = job.request,
    patch = job.context.patch,
    rebuild = rebuild,
    steps = job.steps,
  })
  if not artifact then return raise_failure(job, outputs, outcome, reply.finished) end
  if job.worker[1] then artifacts.origin(artifact).worker = job.worker end
  if outcome ~= "cached" then note_new_entry(job, outputs, artifact) end
  if side_outputs then artifact.side_outputs = side_outputs end
  if reply.finished then artifact.finished = reply.finished end
  if reply.group_size then artifact.group_size = reply.group_size end
  count(job, outputs, outcome, artifact.seconds)
  events.emit(outcome == "compiled" and "compile" or "hit", artifact)
  return artifact
end

return M
