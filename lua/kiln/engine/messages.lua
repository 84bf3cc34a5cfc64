-- Turns a job into the message that tells the runner how to build it. core/runner/messages.h has
-- the grammar. The parts of a plan that only a cache miss needs, such as its shortcut and its
-- check, are worked out here, so that a cache hit never pays for them.
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local environment = require "kiln.base.environment"
local named_fields = require "kiln.base.named_fields"
local parts = require "kiln.engine.plan.parts"
local plain = require "kiln.base.plain"
local plans = require "kiln.engine.plan"
local summaries = require "kiln.engine.explain.summaries"

local M = {}

local NONE = {}
local CHECK_FIELDS = { steps = true, outputs = true, env = true }

-- Files with these suffixes go through a C preprocessor, which has macros for the date and time.
-- core/deps/time_macros.h says how the tracer notices that those were used.
local SOURCE_SUFFIXES = {}
for suffix in ("c h cc cp cpp cxx c++ C hh hpp hxx cu cuh hip cl m mm S F F90"):gmatch "%S+" do
  table.insert(SOURCE_SUFFIXES, "." .. suffix)
end

--- Returns the paths where the C library looks for a step's time zone, according to tzset(3).
---@param variables kiln.Environment
---@return string[]
local function zone_paths(variables)
  local paths = { "/etc/localtime", "/usr/share/zoneinfo" }
  for _, variable in ipairs(variables.keyed) do
    local path = variable:match "^TZ=:?(/.+)" or variable:match "^TZDIR=(/.-)/*$"
    if path then table.insert(paths, path) end
  end
  return paths
end

---@param job kiln.Job
---@return string[]
local function search_folders(job)
  local search = job.plan.search
  if type(search) == "function" then search = search() end
  return parts.paths(search, job.request.cwd)
end

--- Tracing has a cost, so it is done only if something will use the dependencies: the cache, a
--- worker that must notice when it is stale, or a bundle that is being recorded.
---@param job kiln.Job
---@return boolean
local function wants_tracing(job)
  if not config.values.watch or job.lookup_only then return false end
  if config.values.record then return true end
  return job.keep or job.worker[1] ~= nil
end

---@param job kiln.Job
---@return string?
local function encode_check(job)
  if not (job.keep and job.plan.check) then return nil end
  local check = job.plan.check(job.plan)
  parts.check_fields("a check", check, CHECK_FIELDS)
  return named_fields.encode {
    steps = parts.steps(check.steps).encoded,
    outputs = parts.names(check.outputs, "a check's outputs"),
    unkeyed = environment.unkeyed(job.environment, check.env or NONE),
  }
end

---@param job kiln.Job
---@param origins string[][] the digest and path of each artifact's file that is staged
---@param shortcut? string the encoded shortcut
---@param shortcut_env? table variables that only affect speed, and are not keyed
---@return string
local function encode_job(job, origins, shortcut, shortcut_env)
  local settings = config.values
  local elsewhere = job.plan.elsewhere or NONE
  return named_fields.encode {
    key = job.key,
    plan = core.encode { job.files } .. job.encoded,
    shortcut = shortcut,
    search = search_folders(job),
    origins = origins,
    unkeyed = environment.unkeyed(job.environment, elsewhere.env or NONE, shortcut_env or NONE),
    secrets = job.environment.secrets,
    search_path = job.environment.path,
    backend = job.backend.name,
    name = job.request.name or "",
    timeout = job.request.timeout or settings.timeout,
    max_size = settings.max_size,
    max_entries = settings.max_entries,
    summary = job.keep and summaries.summary(job) or "",
    remote_jobs = elsewhere.jobs or 0,
    check = encode_check(job),
    source_suffixes = SOURCE_SUFFIXES,
    zone_paths = zone_paths(job.environment),
    watch = wants_tracing(job),
    keep = job.keep,
    alone = job.alone,
    lookup_only = job.lookup_only,
  }
end

---@param job kiln.Job
---@param shortcut kiln.Shortcut
---@param first_key? string the key of the shortcut's prerequisite
---@return string
local function encode_job_with_shortcut(job, shortcut, first_key)
  local files = job.files
  local origins = plain.copy(job.origins)
  if shortcut.files then
    files, origins = parts.files(shortcut.files, origins)
  end
  local encoded = named_fields.encode {
    first_key = first_key,
    files = files,
    steps = parts.steps(shortcut.steps).encoded,
    worker = shortcut.worker and parts.worker(shortcut.worker, job.request.cwd) or job.worker,
    needs_watching = not not shortcut.needs_watching,
  }
  return encode_job(job, origins, encoded, shortcut.env)
end

--- Returns the messages for a job, and for the prerequisite of its shortcut.
---@param job kiln.Job
---@param expects_more? boolean whether the caller has said that similar requests will follow
---@return string main the job itself
---@return string? first the prerequisite, if the runner is to build it
---@return string? first_key the prerequisite's key, if there is a prerequisite
function M.of(job, expects_more)
  local shortcut
  if job.keep and job.plan.shortcut and not job.lookup_only then
    shortcut = job.plan.shortcut(job.plan, expects_more)
  end
  if not shortcut then return encode_job(job, job.origins) end
  if not shortcut.first then return encode_job_with_shortcut(job, shortcut) end

  local first = plans.prepare(shortcut.first, job.backend, job.request)
  local main = encode_job_with_shortcut(job, shortcut, first.key)
  if shortcut.if_built then return main, nil, first.key end
  return main, encode_job(first, first.origins, nil, shortcut.env), first.key
end

return M
