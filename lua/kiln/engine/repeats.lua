-- Makes the command that repeats a failed build, for the user to paste. It runs the plan's steps up
-- to the one that failed, in a new folder with a copy of the staged files.
--
-- A command that would be too long to read is saved as a script, and the user gets `sh SCRIPT`. A
-- script may hold a request's variables, so it goes in the user's private cache, and never in one
-- that others share. There it is kept for a few days:
--
--   repeats/DAY/HASH.sh   a script; DAY is counted from 1970
--   repeats/DAY/HASH/     its staged files, if the entry that has them is about to be deleted
local artifacts = require "kiln.engine.artifacts"
local caches = require "kiln.store"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local shell = require "kiln.engine.shell"

local M = {}

local COMMAND_BYTES_MAX = 500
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
    local text = core.kind(path) == "file" and files.read(path, COMMAND_BYTES_MAX + 1)
    if not text or #text > COMMAND_BYTES_MAX or text:find "[%z\1-\9\11-\31]" then return nil end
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

---@param stage string[] the commands that put the staged files in the current folder
---@param steps string[]
---@param separator string
---@return string
local function chain(stage, steps, separator)
  return table.concat(core.flatten { 'cd "$(mktemp -d)"', stage, steps }, separator)
end

--- Returns the folder of saved scripts in a private cache.
---@param cache kiln.Cache
---@return string
function M.folder(cache)
  return cache.folder .. "/repeats"
end

--- Returns the folder for today's scripts, after deleting those of earlier days that have expired.
---@return string
local function todays_folder()
  local folder = M.folder(caches.private())
  local today = math.floor(core.time() / DAY_SECONDS)
  for _, day in ipairs(files.list(folder)) do
    if (tonumber(day) or today) < today - DAYS_KEPT then core.remove(folder .. "/" .. day) end
  end
  return ("%s/%d"):format(folder, today)
end

--- Saves a script, unless an equal failure has saved it already, and returns its path.
---@param entry kiln.Entry
---@param steps string[]
---@param is_lasting boolean whether the entry's files will stay where they are
---@return string
local function save_script(entry, steps, is_lasting)
  local hash = core.hex(core.digest(is_lasting and entry.folder or entry.outputs, steps))
  local base = todays_folder() .. "/" .. hash:sub(1, HASH_DIGITS)
  local path = base .. ".sh"
  if core.kind(path) then return path end
  assert(core.make_parents(path))
  local stage = {}
  if entry.outputs ~= "" then
    if not is_lasting then assert(core.copy(entry.folder, base)) end
    stage = copy_from(is_lasting and entry.folder or base)
  end
  files.write(path, "exec < /dev/null\n" .. chain(stage, steps, " &&\n") .. "\n", true)
  return path
end

--- Returns the command that repeats a failure. There is none if the staged files cannot be had.
---@param job kiln.Job
---@param entry kiln.Entry the entry that records the failure
---@return string?
function M.command(job, entry)
  local has_files = entry.outputs ~= ""
  if job.has_files and not has_files then return nil end
  local steps = step_commands(job, entry.step > 0 and entry.step or #job.steps.list)
  -- With caching off the entry is about to be deleted, so the command cannot copy from there.
  local stage = has_files and job.keep and copy_from(entry.folder) or write_inline(entry)
  local inline = stage and ("(%s) < /dev/null"):format(chain(stage, steps, " && "))
  if inline and #inline <= COMMAND_BYTES_MAX then return inline end
  local is_saved, path = pcall(save_script, entry, steps, job.keep)
  if is_saved then return "sh " .. shell.quote(path) end
  errors.pass_interrupt(path)
  return inline
end

return M
