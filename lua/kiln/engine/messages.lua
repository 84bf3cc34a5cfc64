-- What the runner is sent for a miss (core/runner/messages.h).
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local environment = require "kiln.base.environment"
local parts = require "kiln.engine.plan.parts"
local plain = require "kiln.base.plain"
local plans = require "kiln.engine.plan"
local recipes = require "kiln.engine.explain.summaries"

local M = {}

local NONE = {}
local CHECK_FIELDS = { steps = 1, outputs = 1, env = 1 }

-- Files that are given to a C preprocessor, which has macros for the date and time.
local SOURCE_SUFFIXES = {}
for suffix in ("c h cc cp cpp cxx c++ C hh hpp hxx cu cuh hip cl m mm S F F90"):gmatch "%S+" do
  SOURCE_SUFFIXES[#SOURCE_SUFFIXES + 1] = "." .. suffix
end

--- Where the C library looks for a step's time zone, as tzset(3) has it.
---@param variables kiln.Environment
---@return string[]
local function zone_paths(variables)
  local paths = { "/etc/localtime", "/usr/share/zoneinfo" }
  for _, variable in ipairs(variables.keyed) do
    paths[#paths + 1] = variable:match "^TZ=:?(/.+)" or variable:match "^TZDIR=(/.-)/*$"
  end
  return paths
end

---@param job kiln.Job
---@return table
local function check_of(job)
  if not (job.keep and job.plan.check) then return NONE end
  local check = job.plan.check(job.plan)
  parts.check_fields("a check", check, CHECK_FIELDS)
  return {
    parts.steps(check.steps).encoded,
    parts.names(check.outputs, "a check's outputs"),
    environment.unkeyed(job.environment, check.env or NONE),
  }
end

---@param job kiln.Job
---@param shortcut table
---@param origins string[][]
---@param hints? table more variables that are not keyed
---@return string
local function message(job, shortcut, origins, hints)
  local settings, search = config.values, job.plan.search
  local elsewhere = job.plan.elsewhere or NONE
  local needs_inputs = job.keep or job.worker[1] or settings.record
  local is_watched = settings.watch and needs_inputs and not job.only_looks
  return core.encode {
    job.key,
    core.encode { job.files } .. job.encoded,
    shortcut,
    parts.paths(type(search) == "function" and search() or search, job.request.cwd),
    origins,
    environment.unkeyed(job.environment, elsewhere.env or NONE, hints or NONE),
    job.environment.secrets,
    job.environment.path,
    job.backend.name,
    job.request.name or "",
    job.request.timeout or settings.timeout,
    settings.max_size,
    settings.max_entries,
    is_watched and 1 or 0,
    job.keep and 1 or 0,
    job.alone and 1 or 0,
    job.keep and recipes.summary(job) or "",
    elsewhere.jobs or 0,
    check_of(job),
    SOURCE_SUFFIXES,
    zone_paths(job.environment),
    job.only_looks and 1 or 0,
  }
end

---@param job kiln.Job
---@param expects_more? boolean whether the caller has said that requests like it are coming
---@return string main
---@return string first the job to build before it for its shortcut, or ""
---@return string? first_key
function M.of(job, expects_more)
  local has_shortcut = job.keep and not job.only_looks and job.plan.shortcut
  local shortcut = has_shortcut and job.plan.shortcut(job.plan, expects_more)
  if not shortcut then return message(job, NONE, job.origins), "" end
  local first = shortcut.first and plans.prepare(shortcut.first, job.backend, job.request)
  local staged, origins = job.files, plain.copy(job.origins)
  if shortcut.files then
    staged, origins = parts.files(shortcut.files, origins)
  end
  local main = message(job, {
    first and first.key or "",
    staged,
    parts.steps(shortcut.steps).encoded,
    shortcut.worker and parts.worker(shortcut.worker, job.request.cwd) or job.worker,
    shortcut.needs_watching and 1 or 0,
  }, origins, shortcut.env)
  if not first then return main, "" end
  return main,
    shortcut.if_built and "" or message(first, NONE, first.origins, shortcut.env),
    first.key
end

return M
