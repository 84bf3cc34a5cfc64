-- Implements the setting `verbose`. It shows each command as it starts, each line that the command
-- prints, and how each request ended. The commands come in notes from the job process, so they
-- are those that really run, which for a shortcut or a group are not the plan's own.
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local environment = require "kiln.base.environment"
local events = require "kiln.base.events"
local progress = require "kiln.async.progress"
local shell = require "kiln.engine.shell"

local M = {}

local KEY_DIGITS = 6

--- Sends a line to the listeners of the event "verbose", or else shows it to the user.
---@param subject { key: string, backend: string, name: string? } the request that it is about
---@param text string
local function tell(subject, text)
  local label = subject.name or subject.backend .. " " .. subject.key:sub(1, KEY_DIGITS)
  local message = ("[%s] %s"):format(label, text)
  if not events.has_listeners "verbose" then
    progress.erase()
    events.show_warning(message)
  end
  local details = { key = subject.key, backend = subject.backend, name = subject.name }
  details.message = message
  events.emit("verbose", details)
end

--- Lists the texts to mask. Output is shown by lines, so each line of a secret is masked by itself.
---@param job kiln.Job
---@return string[]
local function secret_lines(job)
  local lines = {}
  for _, secret in ipairs(job.environment.secrets) do
    for line in secret:match("=(.*)"):gmatch "[^\n]+" do
      table.insert(lines, line)
    end
  end
  return lines
end

--- Shows what a job does while it runs.
---@param job kiln.Job
---@param future kiln.ReplyFuture
---@return fun() finish shows a last line that has no newline
function M.follow(job, future)
  local subject = { key = core.hex(job.key), backend = job.backend.name, name = job.request.name }
  local secrets = secret_lines(job)
  local unfinished = ""

  local function tell_masked(text)
    tell(subject, environment.masked(text, secrets))
  end
  local function finish()
    if unfinished ~= "" then tell_masked(unfinished) end
    unfinished = ""
  end
  function future.on_note(note)
    if note.step then
      finish()
      local step = shell.read_step(note.step)
      step.argv = note.argv
      tell_masked("$ " .. shell.command(step, note.worker))
      return
    end
    for text, newline in note.output:gmatch "([^\n]*)(\n?)" do
      unfinished = unfinished .. text
      if newline ~= "" then
        tell_masked(unfinished)
        unfinished = ""
      end
    end
  end
  return finish
end

local HITS = {
  cached = "found in the cache",
  remote = "fetched from the remote cache",
  bundled = "found in the bundle",
}

---@param event kiln.Event
---@param describe fun(details: table): string
local function tell_each(event, describe)
  events.on(event, function(details)
    if config.values.verbose then tell(details, describe(details)) end
  end)
end

tell_each("hit", function(artifact)
  return HITS[artifact.outcome]
end)
tell_each("compile", function(artifact)
  local group = artifact.group_size and (", in a group of %d"):format(artifact.group_size) or ""
  return ("built in %.3f s%s"):format(artifact.seconds, group)
end)
tell_each("failure", function(details)
  return details.outcome == "compiled" and "failed" or "failed, without being run again"
end)

return M
