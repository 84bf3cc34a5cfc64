-- Turns a failed job into an error for the user. The message gives the cause first and then names
-- the kernel.
local errors = require "kiln.base.errors"

local M = {}

---@type table<kiln.Error, kiln.Entry> the entry that each error was made from
M.entries = setmetatable({}, { __mode = "k" })

---@type table<string, kiln.ErrorKind> by an entry's status
local KINDS = {
  refused = "compile",
  failed = "system",
  missing = "toolchain",
  killed = "killed",
  ["timed out"] = "timeout",
  ["no memory"] = "system",
}

local ADVICE = {
  missing = "; install it, put it on PATH, or name another program in the request",
  killed = ", also when run alone; the machine may be out of memory",
  ["timed out"] = "; raise the request's timeout if it needs longer",
}

local REPLAYED = " (replayed from the cache, as its inputs have not changed)"

--- Returns the entry's reason, with advice. A worker's program is only the interpreter that its
--- compiler is loaded in, so the reason does not blame that program.
---@param job kiln.Job
---@param entry kiln.Entry
---@return string
local function reason_of(job, entry)
  local reason = entry.reason
  if reason:find "^its worker" then return reason end
  local step = job.steps.list[entry.step]
  if step and step.is_warm and reason:find(job.worker[1], 1, true) == 1 then
    reason = "the job in its worker" .. reason:sub(#job.worker[1] + 1)
  end
  return reason .. (ADVICE[entry.status] or "")
end

--- Makes the error for a failed job.
---@param job kiln.Job
---@param entry kiln.Entry the entry that records the failure
---@param is_replayed? boolean whether the entry came without a compile
---@return kiln.Error
function M.describe(job, entry, is_replayed)
  local subject = job.backend.name .. " kernel"
  if job.request.name then subject = ("%s '%s'"):format(subject, job.request.name) end
  local message = ("%s failed: %s"):format(subject, reason_of(job, entry))

  -- Only compile errors are cached. Others may come without a compile too, as when a job dies.
  local is_compile_error = entry.status == "refused"
  if is_replayed and is_compile_error then message = message .. REPLAYED end
  if entry.log ~= "" then
    local log = entry.log:sub(-1) == "\n" and entry.log:sub(1, -2) or entry.log
    message = is_compile_error and log .. "\n" .. message or message .. "\n" .. log
  end

  local failure = errors.new(KINDS[entry.status], message)
  failure.log = entry.log
  M.entries[failure] = entry
  return failure
end

return M
