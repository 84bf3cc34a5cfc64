-- Turns a job into the message that tells the runner how to build it. core/runner/messages.h has
-- the grammar. The parts of a plan that only a cache miss needs, such as its shortcut, group
-- and check, are worked out here, so that a cache hit never pays for them.
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local environment = require "kiln.base.environment"
local errors = require "kiln.base.errors"
local named_fields = require "kiln.base.named_fields"
local parts = require "kiln.engine.plan.parts"
local plain = require "kiln.base.plain"
local plans = require "kiln.engine.plan"
local spools = require "kiln.engine.spool"
local summaries = require "kiln.engine.explain.summaries"
local time_macros = require "kiln.engine.time_macros"

local M = {}

local NONE = {}
local CHECK_FIELDS = { steps = true, outputs = true, env = true }
local GROUP_FIELDS = { unit = "table", files = "table", text = "string", steps = "table" }
local NAME_DIGITS = 16 -- A member of a group is named after this much of its key.
-- One member that never ends holds up the others until their unit runs out of time.
local UNIT_SHARE_OF_TIMEOUT = 0.1

---@param job kiln.Job
---@return string[]
local function search_folders(job)
  local search = job.plan.search
  if type(search) == "function" then search = search() end
  return parts.paths(search, job.request.cwd)
end

--- Tracing has a cost, so it is done only if something will use the dependencies: the cache, a
--- worker that must notice when it is stale, a bundle that is being recorded, or side outputs.
---@param job kiln.Job
---@return boolean
local function wants_tracing(job)
  if not config.values.watch or job.lookup_only then return false end
  if config.values.record then return true end
  return job.keep or job.worker[1] ~= nil or job.side_except ~= nil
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

--- The parts of a job's message that make a miss quicker, and are not in its key.
---@class kiln.FastPaths
---@field files table[] the plan's own, without the texts that the job's spool has taken
---@field origins string[][] the digest and path of each file that is staged by its digest
---@field shortcut? string the encoded shortcut
---@field env? table the shortcut's variables
---@field first? kiln.Job the shortcut's prerequisite
---@field builds_first? boolean whether that is to be built if it is not in the cache
---@field on_built? fun(build: kiln.Measurement) the shortcut's
---@field group? string the encoded group

---@param job kiln.Job
---@param fast kiln.FastPaths
---@return string
local function encode_job(job, fast)
  local settings = config.values
  local elsewhere = job.plan.elsewhere or NONE
  local tool_state = job.tool_state
  return named_fields.encode {
    key = job.key,
    plan = core.encode { fast.files } .. job.encoded,
    preloads = job.plan.preloads and parts.arguments(job.plan.preloads(), "preloads"),
    shortcut = fast.shortcut,
    group = fast.group,
    tool_caches = tool_state and tool_state.caches,
    noise = tool_state and require("kiln.engine.plan.tool_state").patterns(tool_state.noise),
    side_except = job.side_except,
    search = search_folders(job),
    origins = fast.origins,
    unkeyed = environment.unkeyed(job.environment, elsewhere.env or NONE, fast.env or NONE),
    secrets = job.environment.secrets,
    search_path = job.environment.path,
    backend = job.backend.name,
    name = job.request.name or "",
    timeout = job.request.timeout or settings.timeout,
    max_size = settings.max_size,
    max_entries = settings.max_entries,
    summary = job.keep and not job.is_unit and summaries.summary(job) or "",
    remote_jobs = elsewhere.jobs or 0,
    background = job.background,
    check = encode_check(job),
    source_suffixes = time_macros.SOURCE_SUFFIXES,
    zone_paths = time_macros.zone_paths(job.environment.keyed),
    checkout = job.checkout,
    watch = wants_tracing(job),
    keep = job.keep,
    alone = job.alone,
    lookup_only = job.lookup_only,
    verbose = settings.verbose or nil,
    keep_scratch = job.keep_scratch,
  }
end

--- Asks a job's plan for its shortcut.
---@param job kiln.Job
---@param expects_more? boolean
---@return kiln.FastPaths
local function shortcut_of(job, expects_more)
  local has_shortcut = job.keep and job.plan.shortcut and not (job.lookup_only or job.keep_scratch)
  local shortcut = has_shortcut and job.plan.shortcut(job.plan, expects_more)
  local origins = plain.copy(job.origins)
  local own_files = spools.files(job.spool, job.files, origins)
  if not shortcut then return { files = own_files, origins = origins } end

  local first = shortcut.first and plans.prepare(shortcut.first, job.backend, job.request)
  if first then
    first.checkout = job.checkout
    first.is_prerequisite = true
  end
  local files = own_files
  if shortcut.files then
    files = spools.files(job.spool, parts.files(shortcut.files, origins, true), origins)
  end
  local payback = shortcut.payback or NONE
  local encoded = named_fields.encode {
    first_key = first and first.key,
    files = files,
    steps = parts.steps(shortcut.steps).encoded,
    worker = shortcut.worker and parts.worker(shortcut.worker, job.request.cwd) or job.worker,
    needs_watching = not not shortcut.needs_watching,
    fails_alike = shortcut.fails_alike and true or nil,
    min_waiting = payback.waiting or 1,
    cost = payback.cost or 0,
    saving = payback.saving or 0,
  }
  return {
    files = own_files,
    origins = origins,
    shortcut = encoded,
    env = shortcut.env,
    first = first,
    builds_first = first and not shortcut.if_built,
    on_built = shortcut.on_built,
  }
end

--- The runner groups jobs whose units have equal messages, so a unit's has nothing of one request
--- alone, such as its name.
---@param job kiln.Job
---@param plan kiln.Plan
---@return string
local function encode_unit(job, plan)
  local unit = plans.prepare(plan, job.backend, job.request, job.context)
  unit.request = plain.copy(job.request)
  unit.request.name = nil
  unit.request.timeout = (job.request.timeout or config.values.timeout) * UNIT_SHARE_OF_TIMEOUT
  unit.is_unit = true
  -- A checkout that only the member names would keep it apart from the members of other folders.
  if job.checkout and unit.encoded:find(job.checkout, 1, true) then unit.checkout = job.checkout end
  return encode_job(unit, shortcut_of(unit))
end

--- The unit that was last encoded, with all that its message came from.
---@type { backend: kiln.Backend?, context: kiln.Context?, inputs: table?, message: string? }
local last_unit = {}

--- Gives a unit's message. The requests of a batch have equal units, so the last message is reused.
---@param job kiln.Job
---@param plan kiln.Plan
---@return string
local function unit_message(job, plan)
  local backend, request = job.backend, job.request
  -- A plan's functions could answer differently each time.
  if type(plan) ~= "table" or plan.shortcut or plan.search then return encode_unit(job, plan) end
  local key = backend.key and backend.key(request)
  local inputs =
    { plan, key = key, env = request.env, cwd = request.cwd, timeout = request.timeout }
  inputs.checkout = job.checkout
  local is_like_last = backend == last_unit.backend and job.context == last_unit.context
  if not (is_like_last and plain.is_equal(last_unit.inputs, inputs)) then
    last_unit = {
      message = encode_unit(job, plan),
      backend = backend,
      context = job.context,
      inputs = plain.deep_copy(inputs),
    }
  end
  return last_unit.message
end

--- Asks a job's plan how it may be built in a group.
---@param job kiln.Job
---@return string?
local function encode_group(job)
  if job.keep_scratch or not (job.keep and job.plan.group and wants_tracing(job)) then
    return nil
  end
  if job.side_except then return nil end -- Nothing would show which member a side output is for.
  local name = "kiln_" .. core.hex(job.key):sub(1, NAME_DIGITS)
  local group = job.plan.group(job.plan, name)
  if not group then return nil end
  parts.check_fields("a group", group, GROUP_FIELDS)
  local files, origins = parts.files(group.files or NONE)
  if origins[1] then errors.raise("plugin", "a group's files must be strings") end
  if not group.unit then errors.raise("plugin", "a group needs a unit") end
  return named_fields.encode {
    unit = unit_message(job, group.unit),
    name = name,
    files = files,
    text = group.text or "",
    steps = parts.steps(group.steps).encoded,
  }
end

--- Returns the messages for a job, and for the prerequisite of its shortcut.
---@param job kiln.Job
---@param expects_more? boolean whether the caller has said that similar requests will follow
---@return string main the job itself
---@return string? first the prerequisite, if the runner is to build it
---@return string? first_key the prerequisite's key, if there is a prerequisite
---@return fun(build: kiln.Measurement)? on_built the shortcut's
function M.of(job, expects_more)
  local fast = shortcut_of(job, expects_more)
  fast.group = not expects_more and encode_group(job) or nil
  local main = encode_job(job, fast)
  local first = fast.first
  if not first then return main, nil, nil, fast.on_built end
  if not fast.builds_first then return main, nil, first.key, fast.on_built end
  local of_first = { files = first.files, origins = first.origins, env = fast.env }
  return main, encode_job(first, of_first), first.key, fast.on_built
end

return M
