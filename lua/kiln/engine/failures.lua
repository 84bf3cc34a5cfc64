-- Turns a failed job into an error for the user. The message gives the cause first and then names
-- the kernel. The error also carries a shell command that repeats the failure, for the user to
-- paste; kiln itself never runs that command.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"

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
}

local ADVICE = {
  missing = "; install it, put it on PATH, or name another program in the request",
  killed = ", also when run alone; the machine may be out of memory",
  ["timed out"] = "; raise the request's timeout if it needs longer",
}

local REPLAYED = " (replayed from the cache, as its inputs have not changed)"

local INLINE_BYTES_MAX = 16384 -- A command spells out at most this much of the staged files.

---@param word string
---@return string
local function shell_quote(word)
  if word:find "^[%w_@%%+=:,./-]+$" then return word end
  return "'" .. word:gsub("'", [['\'']]) .. "'"
end

--- Writes an argument vector as a shell would read it.
---@param words string[]
---@return string
function M.joined(words)
  local quoted = {}
  for i, word in ipairs(words) do
    quoted[i] = shell_quote(word)
  end
  return table.concat(quoted, " ")
end

---@param job kiln.Job
---@param step kiln.CheckedStep
---@param prefix string sets the step's variables
---@return string
local function step_command(job, step, prefix)
  local text = M.joined(step.argv)
  -- A worker runs one job and exits when it is given --once before the job's arguments.
  if step.is_warm then text = M.joined(job.worker) .. " --once " .. text end
  text = prefix .. text
  if step.cwd then text = ("(cd %s && %s)"):format(shell_quote(step.cwd), text) end
  if step.stdin then text = text .. " < " .. shell_quote(step.stdin) end
  if step.stdout then text = text .. " > " .. shell_quote(step.stdout) end
  if step.stderr and step.stderr == step.stdout then
    text = text .. " 2>&1"
  elseif step.stderr then
    text = text .. " 2> " .. shell_quote(step.stderr)
  end
  if step.status then text = ("{ %s; echo $? > %s; }"):format(text, shell_quote(step.status)) end
  return text
end

--- Writes a variable as an argument of `env`. An inherited variable may hold a token, and reports
--- are pasted into public places, so the shell is left to supply its value.
---@param variables kiln.Environment
---@param name string
---@param value string
---@return string
local function assignment(variables, name, value)
  if not variables.inherited[name] then return shell_quote(name .. "=" .. value) end
  if name:find "^[%a_][%w_]*$" then return ('%s="$%s"'):format(name, name) end
  return ('%s"$(printenv -- %s)"'):format(shell_quote(name .. "="), shell_quote(name))
end

--- Returns the start of a command that runs a program with only a step's variables, less secrets.
---@param variables kiln.Environment
---@return string
local function env_prefix(variables)
  local words = { "env -i", assignment(variables, "PATH", variables.path), 'HOME="$PWD"' }
  for _, variable in ipairs(variables.keyed) do
    local name, value = variable:match "^([^=]*)=(.*)$"
    table.insert(words, assignment(variables, name, value))
  end
  return table.concat(words, " ") .. " "
end

--- Returns commands that write a failure's staged files, unless they are not all short texts.
---@param entry kiln.Entry a failure, whose outputs are the files that were staged
---@return string?
local function write_inline(entry)
  local commands = {}
  local room = INLINE_BYTES_MAX
  for _, output in ipairs(core.decode(entry.outputs)) do
    local name = "./" .. output[1]
    local path = entry.folder .. "/" .. output[1]
    local text = core.kind(path) == "file" and files.read(path, room + 1)
    if not text or #text > room or text:find "%z" then return nil end
    room = room - #text
    local folder = name:match "^%./.*/"
    if folder then table.insert(commands, "mkdir -p " .. shell_quote(folder)) end
    table.insert(commands, ("printf %%s %s > %s"):format(shell_quote(text), shell_quote(name)))
  end
  return table.concat(commands, " && ")
end

--- Returns a command that puts the staged files in the current folder. With caching off the entry
--- is about to be deleted, so the command cannot copy them from there.
---@param job kiln.Job
---@param entry kiln.Entry
---@return string?
local function stage_command(job, entry)
  if not job.keep then return write_inline(entry) end
  return ("cp -R %s . && chmod -R u+w ."):format(shell_quote(entry.folder .. "/."))
end

--- Returns a command that runs the steps up to the one that failed, on a copy of the staged files.
--- There is none if those files cannot be had.
---@param job kiln.Job
---@param entry kiln.Entry
---@return string?
local function repeat_command(job, entry)
  local commands = { 'cd "$(mktemp -d)"' }
  if entry.outputs ~= "" then
    local stage = stage_command(job, entry)
    if not stage then return nil end
    table.insert(commands, stage)
  end
  local prefix = env_prefix(job.environment)
  local last = entry.step > 0 and entry.step or #job.steps.list
  for i = 1, last do
    table.insert(commands, step_command(job, job.steps.list[i], prefix))
  end
  return "(" .. table.concat(commands, " && ") .. ")"
end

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
  failure.command = repeat_command(job, entry)
  M.entries[failure] = entry
  return failure
end

return M
