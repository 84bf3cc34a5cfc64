-- Makes the command that repeats a failed build, for the user to paste. It runs the plan's steps up
-- to the one that failed, in a new folder with a copy of the staged files.
--
-- A command that would be too long to read is saved as a script, and the user gets `sh SCRIPT`. The
-- script is v1/repeats/DAY/HASH.sh, where DAY is counted from 1970, and is kept for a few days. It
-- may hold a request's variables, so if others share the cache it goes in the private one.
--
-- With caching off, nothing may outlast the process. The command then has to spell out the files
-- too, unless the setting keep_scratch has given the job a folder to save them in.
local artifacts = require "kiln.engine.artifacts"
local caches = require "kiln.store"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local shell = require "kiln.engine.shell"

local M = {}

local COMMAND_BYTES_MAX = 300
local UNSAVED_BYTES_MAX = 1000 -- This is the limit where no script can be saved.
local NO_COMMAND = "(for a command that repeats it, turn the cache on or set keep_scratch)"
local VIEW = "1/2/3/4/5/6/7/8" -- This is as deep as the view of core/deps/side_uses.h.
local DAYS_KEPT = 3
local DAY_SECONDS = 86400
local HASH_DIGITS = 12

--- Returns the start of a command that runs a program with only a step's variables. Each tool cache
--- gets an empty folder, since the real one may be in use.
---@param job kiln.Job
---@param work string the shell's word for the folder that has the staged files
---@param commands string[] receives the commands that make those folders
---@return string
local function env_prefix(job, work, commands)
  local words = { "env -i", "HOME=" .. work, unpack(shell.variables(job.environment)) }
  for _, cache in ipairs(job.tool_state and job.tool_state.caches or {}) do
    local name, _, _, variable, link = unpack(cache)
    local folder = link ~= "" and link or "kiln-" .. name
    table.insert(commands, "mkdir -p " .. shell.quote("./" .. folder))
    if variable ~= "" then
      table.insert(words, shell.quote(variable .. "=") .. work .. shell.quote("/" .. folder))
    end
  end
  return table.concat(words, " ") .. " "
end

--- Returns the commands that run the steps. They begin in the folder that has the staged files.
---@param job kiln.Job
---@param last integer the last step to run
---@return string[]
local function step_commands(job, last)
  local first = job.steps.list[1]
  local needs_function = last > 1 or (first and first.cwd)
  local commands = {}
  local prefix = env_prefix(job, needs_function and '"$work"' or '"$PWD"', commands)
  if needs_function then
    table.insert(commands, ('work="$PWD" && step() { %s"$@"; }'):format(prefix))
    prefix = "step "
  end
  for i = 1, last do
    local step = job.steps.list[i]
    for _, name in ipairs(core.flatten { step.stdout, step.stderr, step.status }) do
      local folder = name:match "^.*/"
      if folder then table.insert(commands, "mkdir -p " .. shell.quote("./" .. folder)) end
    end
    table.insert(commands, shell.command(step, job.worker, prefix))
  end
  return commands
end

--- Returns commands that write a failure's staged files, unless they are not all short texts.
---@param entry kiln.Entry a failure, whose outputs are the files that were staged
---@return string[]?
local function write_inline(entry)
  local commands = {}
  for _, output in ipairs(artifacts.outputs_of(entry)) do
    local name = "./" .. output[1]
    local path = entry.folder .. "/" .. output[1]
    local text = core.kind(path) == "file" and files.read(path, UNSAVED_BYTES_MAX + 1)
    if not text or #text > UNSAVED_BYTES_MAX or text:find "[%z\1-\9\11-\31]" then return nil end
    local folder = name:match "^%./.*/"
    if folder then table.insert(commands, "mkdir -p " .. shell.quote(folder)) end
    table.insert(commands, ("printf %%s %s > %s"):format(shell.quote(text), shell.quote(name)))
  end
  return commands
end

---@param folder string
---@return string[]
local function copy_from(folder)
  return { "cp -R " .. shell.quote(folder .. "/.") .. " .", "chmod -R u+w ." }
end

--- Joins all the commands into one. The steps of a plan with side outputs may use "../", which must
--- stay within the new folder.
---@param job kiln.Job
---@param stage string[] the commands that put the staged files in the current folder
---@param steps string[]
---@param separator string
---@return string
local function chain(job, stage, steps, separator)
  local descend = job.side_except and { "mkdir -p " .. VIEW, "cd " .. VIEW }
  return table.concat(core.flatten { 'cd "$(mktemp -d)"', descend, stage, steps }, separator)
end

--- Returns the folder for today's scripts, after deleting those of earlier days that have expired.
---@return string
local function todays_folder()
  local cache = caches.current()
  if not (cache.writable and cache.store:is_private()) then cache = caches.private() end
  local today = math.floor(core.time() / DAY_SECONDS)
  for _, day in ipairs(files.list(cache.repeats)) do
    local has_expired = (tonumber(day) or today) < today - DAYS_KEPT
    if has_expired then core.remove(cache.repeats .. "/" .. day) end
  end
  return ("%s/%d"):format(cache.repeats, today)
end

--- Saves a script, unless an equal failure has saved it already, and returns its path.
---@param job kiln.Job one that is cached, or has a folder from keep_scratch
---@param entry kiln.Entry
---@param steps string[]
---@return string
local function save_script(job, entry, steps)
  local staged = entry.folder
  local path
  if job.keep_scratch then
    staged = job.keep_scratch .. "/staged"
    path = job.keep_scratch .. "/repeat.sh"
    if entry.outputs ~= "" then assert(core.copy(entry.folder, staged)) end
  else
    local hash = core.hex(core.digest(staged, steps)):sub(1, HASH_DIGITS)
    path = ("%s/%s.sh"):format(todays_folder(), hash)
  end
  if core.kind(path) then return path end
  local stage = entry.outputs ~= "" and copy_from(staged) or {}
  assert(core.make_parents(path))
  files.write(path, "exec < /dev/null\n" .. chain(job, stage, steps, " &&\n") .. "\n", true)
  return path
end

--- Gives a failure the command that repeats it, or says in its message why there is none.
---@param failure kiln.Error
---@param job kiln.Job
---@param entry kiln.Entry the entry that records the failure
function M.add_command(failure, job, entry)
  local has_files = entry.outputs ~= ""
  if job.has_files and not has_files then return end -- The machine failed to keep them.
  local steps = step_commands(job, entry.step > 0 and entry.step or #job.steps.list)
  local stage = has_files and job.keep and copy_from(entry.folder) or write_inline(entry)
  local inline = stage and ("(%s) < /dev/null"):format(chain(job, stage, steps, " && "))
  local can_save = job.keep or job.keep_scratch
  if inline and #inline <= (can_save and COMMAND_BYTES_MAX or UNSAVED_BYTES_MAX) then
    failure.command = inline
  elseif can_save then
    local is_saved, path = pcall(save_script, job, entry, steps)
    if not is_saved then errors.pass_interrupt(path) end
    failure.command = is_saved and "sh " .. shell.quote(path) or inline
  else
    failure.message = failure.message .. "\n" .. NO_COMMAND
  end
end

return M
