-- Puts a failed job into words: the cause first, then the kernel, then a command that repeats it.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"

local M = {}

---@type table<kiln.Error, kiln.Entry> what each error was made from
M.entries = setmetatable({}, { __mode = "k" })

---@type table<string, kiln.ErrorKind>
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

local SPELT_OUT_MAX = 16384 -- bytes of staged files, in a command

local REPLAYED = " (replayed from the cache, as its inputs have not changed)"

---@param word string
---@return string
local function quoted(word)
  return word:find "^[%w_@%%+=:,./-]+$" and word or "'" .. word:gsub("'", [['\'']]) .. "'"
end

---@param words string[]
---@return string
local function joined(words)
  local list = {}
  for i, word in ipairs(words) do
    list[i] = quoted(word)
  end
  return table.concat(list, " ")
end

M.joined = joined

--- A worker runs one job by itself when it is given `--once` and the arguments.
---@param job kiln.Job
---@param step table
---@param prefix string
---@return string
local function step_command(job, step, prefix)
  local argv, stdout, _, stdin, status, cwd, warm, stderr = unpack(step)
  local text = prefix .. (warm ~= "" and joined(job.worker) .. " --once " or "") .. joined(argv)
  if cwd ~= "" then text = ("(cd %s && %s)"):format(quoted(cwd), text) end
  if stdin ~= "" then text = text .. " < " .. quoted(stdin) end
  if stdout ~= "" then text = text .. " > " .. quoted(stdout) end
  if stderr then text = text .. (stderr == stdout and " 2>&1" or " 2> " .. quoted(stderr)) end
  return status ~= "" and ("{ %s; echo $? > %s; }"):format(text, quoted(status)) or text
end

--- A variable as an argument of `env`. An inherited one may hold a token, and reports are pasted
--- into public places, so the shell is left to supply its value.
---@param variables kiln.Environment
---@param name string
---@param value string
---@return string
local function assignment(variables, name, value)
  if not variables.inherited[name] then return quoted(name .. "=" .. value) end
  if name:find "^[%a_][%w_]*$" then return ('%s="$%s"'):format(name, name) end
  return ('%s"$(printenv -- %s)"'):format(quoted(name .. "="), quoted(name))
end

--- The start of a command that runs a program with only a step's variables.
---@param variables kiln.Environment
---@return string
local function env_prefix(variables)
  local words = { "env -i", assignment(variables, "PATH", variables.path), 'HOME="$PWD"' }
  for _, variable in ipairs(variables.keyed) do
    words[#words + 1] = assignment(variables, variable:match "^([^=]*)=(.*)$")
  end
  return table.concat(words, " ") .. " "
end

--- Commands that write an entry's staged files, unless they are not all short texts.
---@param entry kiln.Entry
---@return string?
local function spell_out(entry)
  local parts, room = {}, SPELT_OUT_MAX
  for _, output in ipairs(core.decode(entry.outputs)) do
    local path, name = entry.folder .. "/" .. output[1], "./" .. output[1]
    local text = core.kind(path) == "file" and files.read(path, room + 1)
    if not text or #text > room or text:find "%z" then return nil end
    room = room - #text
    local folder = name:match "^%./.*/"
    if folder then parts[#parts + 1] = "mkdir -p " .. quoted(folder) end
    parts[#parts + 1] = ("printf %%s %s > %s"):format(quoted(text), quoted(name))
  end
  return table.concat(parts, " && ")
end

--- A command that brings the staged files here. With caching off they are about to be deleted.
---@param job kiln.Job
---@param entry kiln.Entry
---@return string?
local function restage(job, entry)
  if not job.keep then return spell_out(entry) end
  return ("cp -R %s . && chmod -R u+w ."):format(quoted(entry.folder .. "/."))
end

--- Runs the steps up to the one that failed, on a copy of the staged files. Secrets are left out.
--- There is no such command without those files.
---@param job kiln.Job
---@param entry kiln.Entry
---@return string?
local function command(job, entry)
  local parts = { 'cd "$(mktemp -d)"' }
  if entry.outputs ~= "" then
    parts[2] = restage(job, entry)
    if not parts[2] then return nil end
  end
  local prefix = env_prefix(job.environment)
  for i = 1, entry.step > 0 and entry.step or #job.steps.list do
    parts[#parts + 1] = step_command(job, job.steps.list[i], prefix)
  end
  return "(" .. table.concat(parts, " && ") .. ")"
end

---@param job kiln.Job
---@param entry kiln.Entry
---@param is_replayed? boolean whether no compile gave it
---@return kiln.Error
function M.describe(job, entry, is_replayed)
  local name, backend = job.request.name, job.backend.name
  local subject = name and ("%s kernel '%s'"):format(backend, name) or backend .. " kernel"
  local advice = not entry.reason:find "^its worker" and ADVICE[entry.status] or ""
  -- A worker's program is only the interpreter that its compiler is loaded in.
  local step, reason = job.steps.list[entry.step], entry.reason
  if step and step[7] ~= "" and reason:find(job.worker[1], 1, true) == 1 then
    reason = "the job in its worker" .. reason:sub(#job.worker[1] + 1)
  end
  local summary = ("%s failed: %s%s"):format(subject, reason, advice)
  -- Only refusals are kept. Other failures may come with no compile, as when a job process dies.
  if is_replayed and entry.status == "refused" then summary = summary .. REPLAYED end
  local message = summary
  if entry.log ~= "" then
    local log = entry.log:sub(-1) == "\n" and entry.log:sub(1, -2) or entry.log
    message = entry.status == "refused" and log .. "\n" .. summary or summary .. "\n" .. log
  end
  local failure = errors.new(KINDS[entry.status], message)
  failure.log, failure.command = entry.log, command(job, entry)
  M.entries[failure] = entry
  return failure
end

return M
