-- Looks up an entry that was built unwatched, for a caller that may not build. Such an entry is
-- valid only if its plan's check gives the same fingerprint, and only a job process can run that.
local core = require "kiln.base.core"
local messages = require "kiln.engine.messages"
local plain = require "kiln.base.plain"
local pool = require "kiln.engine.runner"
local tasks = require "kiln.async.tasks"

local M = {}

---@param cache kiln.Cache
---@param key string
---@return boolean
local function has_fingerprint(cache, key)
  for _, record in ipairs(core.decode(cache.store:records(key))) do
    if cache.store:describe(record).fingerprint then return true end
  end
  return false
end

--- The record of a job's entry that passes the check, if there is one.
---@param cache kiln.Cache
---@param job kiln.Job
---@return string?
function M.find(cache, job)
  if not (job.plan.check and cache.writable and has_fingerprint(cache, job.key)) then return nil end
  local lookup = plain.copy(job)
  lookup.only_looks = true
  local order = pool.order(cache, job.request.priority or 0, (messages.of(lookup)), "")
  order.starter = tasks.current()
  local record = order:wait().record
  return cache.store:describe(record).basis ~= "none" and record or nil
end

return M
