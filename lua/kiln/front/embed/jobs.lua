-- The host's jobs, by id.
local artifacts = require "kiln.engine.artifacts"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local futures = require "kiln.async.futures"
local library = require "kiln.load.library"
local loop = require "kiln.async.loop"
local values = require "kiln.front.embed.values"

local M = {}

local COLLECT_AFTER = 1
local HOLDERS = { table = true, ["function"] = true, cdata = true }

M.upcall = nil ---@type fun(message: string): string

---@class kiln.HostJob
---@field address string of the host's side of it
---@field future kiln.Future
---@field ending? kiln.Future what the host waits for
---@field loaded? any
---@field is_released? boolean
local Job = {}
Job.__index = Job

local jobs = {} ---@type table<number, kiln.HostJob>
local will_collect = false

---@param future kiln.Future
function Job:notify(future)
  if self.is_released then return end
  local ok, failure = pcall(future.wait, future)
  local message = not ok and { "finished", self.address, values.failure_texts(failure) }
  M.upcall(core.encode(message or { "finished", self.address }))
end

---@param job kiln.HostJob
---@param ending kiln.Future
function M.finish_with(job, ending)
  job.ending = ending
  futures.subscribe(ending, job)
end

---@param id number
---@param address string
---@param future kiln.Future
---@param ending? kiln.Future
---@return kiln.HostJob
function M.add(id, address, future, ending)
  jobs[id] = setmetatable({ address = address, future = future }, Job)
  if ending then M.finish_with(jobs[id], ending) end
  return jobs[id]
end

---@param id number
---@return kiln.HostJob
function M.get(id)
  return jobs[id] or errors.raise("usage", "a job has failed, was released, or is another engine's")
end

--- What a job's artifact loads as; or if its result is no artifact, that.
---@param job kiln.HostJob
---@return any
function M.subject(job)
  local result = job.future:wait()
  if not artifacts.is_artifact(result) then return result end
  if job.loaded == nil then job.loaded = result:load() end
  return job.loaded
end

--- The same for a request that has just been made, whose lookup will have verified its outputs.
---@param job kiln.HostJob
---@return any
function M.load(job)
  local artifact = job.future:wait()
  if job.loaded == nil then job.loaded = artifacts.load_verified(artifact) end
  return job.loaded
end

local function collect()
  will_collect = false
  collectgarbage()
  collectgarbage()
end

--- A library is closed now. Other code, such as a GPU's module, goes when it is collected; and an
--- engine that is idle would never get round to that.
---@param id number
function M.release(id)
  local job = jobs[id]
  if not job then return end
  jobs[id], job.is_released = nil, true
  job.future:cancel()
  if job.ending then job.ending:cancel() end
  local held = job.loaded or job.future:try()
  local is_library = type(job.loaded) == "table" and library.behind(held)
  if is_library then return library.close(held) end
  local may_hold_code = HOLDERS[type(held)] and not artifacts.is_artifact(held)
  if may_hold_code and not will_collect then loop.after(COLLECT_AFTER, collect, true) end
  will_collect = will_collect or may_hold_code
end

---@param id number
---@return kiln.Future
local function future_of(id)
  return M.get(id).future
end

--- One of the host's values, in which a job stands for its future.
---@param item any
---@return any
function M.read(item)
  return values.read(item, future_of)
end

---@param item any
---@return any[]
---@return integer count
function M.read_list(item)
  return M.read(item), #item - 1
end

return M
