-- Puts a failed job into words: the cause first, then the kernel, then a command that repeats it.
local errors = require "kiln.errors"

local M = {}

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
  local argv, stdout, _, stdin, status, cwd, warm = unpack(step)
  local text = prefix
    .. (warm ~= "" and joined(job.frame.worker) .. " --once " or "")
    .. joined(argv)
  if cwd ~= "" then text = ("(cd %s && %s)"):format(quoted(cwd), text) end
  if stdin ~= "" then text = text .. " < " .. quoted(stdin) end
  if stdout ~= "" then text = text .. " > " .. quoted(stdout) end
  return status ~= "" and ("{ %s; echo $? > %s; }"):format(text, quoted(status)) or text
end

--- Runs the steps up to the one that failed, on a copy of the staged files. Secrets are left out.
---@param job kiln.Job
---@param entry kiln.Entry
---@return string
local function command(job, entry)
  local parts, path = { 'cd "$(mktemp -d)"' }, job.frame.environment.path
  if entry.outputs ~= "" then
    parts[2] = ("cp -R %s . && chmod -R u+w ."):format(quoted(entry.folder .. "/."))
  end
  local search = path == os.getenv "PATH" and '"$PATH"' or quoted(path)
  local prefix = ('env -i PATH=%s HOME="$PWD" %s '):format(
    search,
    joined(job.frame.environment.keyed)
  )
  for i = 1, entry.step > 0 and entry.step or #job.frame.steps.list do
    parts[#parts + 1] = step_command(job, job.frame.steps.list[i], prefix)
  end
  return "(" .. table.concat(parts, " && ") .. ")"
end

---@param job kiln.Job
---@param entry kiln.Entry
---@return kiln.Error
function M.describe(job, entry)
  local name, backend = job.request.name, job.backend.name
  local subject = name and ("%s kernel '%s'"):format(backend, name) or backend .. " kernel"
  local advice = not entry.reason:find "^its worker" and ADVICE[entry.verdict] or ""
  -- A worker's program is only the interpreter that its compiler is loaded in.
  local step, reason = job.frame.steps.list[entry.step], entry.reason
  if step and step[7] ~= "" and reason:find(job.frame.worker[1], 1, true) == 1 then
    reason = "the job in its worker" .. reason:sub(#job.frame.worker[1] + 1)
  end
  local summary = ("%s failed: %s%s"):format(subject, reason, advice)
  local message = summary
  if entry.log ~= "" then
    local log = entry.log:sub(-1) == "\n" and entry.log:sub(1, -2) or entry.log
    message = entry.verdict == "refused" and log .. "\n" .. summary or summary .. "\n" .. log
  end
  local failure = errors.new(KINDS[entry.verdict], message)
  failure.log, failure.command = entry.log, command(job, entry)
  return failure
end

return M
