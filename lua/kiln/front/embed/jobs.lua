-- Keeps Lua's side of each kiln_job, under the id that libkiln gave it. A job holds its result, and
-- the code that it loaded, until the host releases it. When the job ends, libkiln is told.
local artifacts = require "kiln.engine.artifacts"
local errors = require "kiln.base.errors"
local futures = require "kiln.async.futures"
local library = require "kiln.load.library"
local link = require "kiln.front.embed.link"
local loop = require "kiln.async.loop"
local tasks = require "kiln.async.tasks"
local values = require "kiln.front.embed.values"

local M = {}

local COLLECT_AFTER_SECONDS = 1
local IS_SCALAR = { ["nil"] = true, boolean = true, number = true, string = true }
local MAY_HOLD_CODE = { table = true, ["function"] = true, cdata = true }

---@class kiln.HostJob
---@field address lightuserdata the address of the kiln_job
---@field future kiln.Future the future of its result
---@field awaited? kiln.Future what the host waits for, which for kiln_load includes the loading
---@field loaded? any what its artifact has loaded as
---@field text? string an answer that libkiln points to
---@field kernels? table[] those that the host has bound, by their numbers
---@field is_released? boolean
local Job = {}
Job.__index = Job

local jobs = {} ---@type table<number, kiln.HostJob>
local will_collect = false

--- The form and the bytes of what kiln_result is to give for the job of a task.
local answers = setmetatable({}, { __mode = "k" }) ---@type table<kiln.Future, any[]>

--- Says what kiln_result gives for the job of the running task, in place of the task's result. The
--- job still stands for that result wherever the host passes it.
---@param form kiln.HostForm
---@param bytes string
function M.answer(form, bytes)
  answers[assert(tasks.current())] = { form, bytes }
end

--- Tells libkiln that the job has ended. A future calls this on its subscribers. A result that
--- cannot change goes with the news, which saves the host a message.
---@param future kiln.Future
function Job:notify(future)
  local answer = answers[future]
  if answer then answers[future] = nil end
  if self.is_released then return end
  local ok, result = pcall(future.wait, future)
  if not ok then
    link.finish(self.address, values.failed_ending(result))
  elseif answer then
    if answer[1] == link.TEXT then self.text = answer[2] end
    link.finish(self.address, answer[1], answer[2])
  elseif future == self.future and IS_SCALAR[type(result)] then
    link.finish(self.address, values.ending(result))
  else
    link.finish(self.address, link.ENCODED, "")
  end
end

--- Adds a job, which does not end for the host until `finish_with` is called.
---@param id number
---@param address lightuserdata the address of the kiln_job
---@param future kiln.Future the future of its result
---@return kiln.HostJob
function M.add(id, address, future)
  local job = setmetatable({ address = address, future = future }, Job)
  jobs[id] = job
  return job
end

--- Makes a job end, for the host, when a future does.
---@param job kiln.HostJob
---@param awaited kiln.Future
function M.finish_with(job, awaited)
  job.awaited = awaited
  futures.subscribe(awaited, job)
end

--- Adds a job that ends as soon as it has its result.
---@param id number
---@param address lightuserdata the address of the kiln_job
---@param future kiln.Future
function M.start(id, address, future)
  M.finish_with(M.add(id, address, future), future)
end

---@param id number
---@return kiln.HostJob
function M.get(id)
  return jobs[id] or errors.raise("usage", "a job has failed, was released, or is another engine's")
end

--- Returns what kiln_call and kiln_symbol act on: what the job's artifact loads as, or the job's
--- result if that is not an artifact.
---@param job kiln.HostJob
---@return any
function M.subject(job)
  local result = job.future:wait()
  if not artifacts.is_artifact(result) then return result end
  if job.loaded == nil then job.loaded = result:load() end
  return job.loaded
end

--- Returns a member of a job's subject.
---@param job kiln.HostJob
---@param path string fields, such as "a.b"; or empty for the subject itself
---@return any
function M.member(job, path)
  local member = M.subject(job)
  for name in path:gmatch "[^.]+" do
    member = member[name] or errors.raise("usage", "there is no member '%s' to call", path)
  end
  return member
end

--- Loads the artifact of a request that was just made, whose lookup will have verified its outputs.
---@param job kiln.HostJob
---@return any
function M.load(job)
  local artifact = job.future:wait()
  if job.loaded == nil then job.loaded = artifacts.load_verified(artifact) end
  return job.loaded
end

--- The second collection frees what the finalisers of the first have let go of.
local function collect()
  will_collect = false
  collectgarbage()
  collectgarbage()
end

--- Cancels a job, and unloads its code. A library is closed at once. Other code, such as a GPU
--- module, is unloaded when it is collected, and an idle engine would never collect it. So a
--- collection is scheduled.
---@param id number
function M.release(id)
  local job = jobs[id]
  if not job then return end
  jobs[id] = nil
  job.is_released = true
  job.future:cancel()
  if job.awaited then job.awaited:cancel() end
  local result = job.loaded or futures.result(job.future)
  if not MAY_HOLD_CODE[type(result)] then return end
  if type(job.loaded) == "table" and library.behind(result) then
    library.close(result)
  elseif not artifacts.is_artifact(result) and not will_collect then
    will_collect = true
    loop.after(COLLECT_AFTER_SECONDS, collect, true)
  end
end

--- Makes a Lua value from one of the host's extensions, for `core.decode_message`. A job becomes
--- its future.
---@param name string the extension's name
---@param ... any its items
---@return any
function M.revive(name, ...)
  if name == "job" then return M.get(...).future end
  return values.REVIVERS[name](...)
end

return M
