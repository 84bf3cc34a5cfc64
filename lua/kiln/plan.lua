-- Checks what a backend planned, and puts it in the form that is hashed and run
-- (core/runner/messages.h).
local artifacts = require "kiln.artifacts"
local circumstances = require "kiln.circumstances"
local config = require "kiln.config"
local core = require "kiln.core"
local environment = require "kiln.environment"
local errors = require "kiln.errors"
local files = require "kiln.files"
local plain = require "kiln.plain"

local M = {}

---@class kiln.Step
---@field [integer] string|number|table|false the program and its arguments
---@field stdin? string a file to read from
---@field stdout? string a file to write to
---@field status? string a file to write its exit status to; then any status will do
---@field cwd? string where to run it, in place of the scratch folder itself
---@field warm? boolean whether the plan's worker runs it; then all its words are arguments
---@field depfile? string|string[]

---@class kiln.Plan
---@field files? table<string, string|kiln.File>
---@field steps kiln.Step[]|kiln.Steps
---@field outputs string[]
---@field env? table
---@field inputs? string[] files and folders that matter, even if no step is seen to use them
---@field search? string[]|fun(): string[] folders where a new file could shadow one in a depfile
---@field worker? string[] a program that loads a compiler once, and forks for each warm step
---@field shortcut? fun(): kiln.Shortcut? called on a miss
---@field elsewhere? kiln.Elsewhere

--- Says that other machines do a plan's work, and that its key holds all that they are given.
---@class kiln.Elsewhere
---@field jobs integer how many such plans may run at once
---@field env? table variables that say where the work goes, which are not keyed

--- Quicker steps with the same result. If they fail, the plan's own are run.
---@class kiln.Shortcut
---@field first? kiln.Plan built beforehand, and shared; its outputs are staged too
---@field files? table<string, string|kiln.File> in place of the plan's
---@field worker? string[] in place of the plan's
---@field env? table variables that change only speed, for `first` too; they are not keyed
---@field needs_watching? boolean it declares fewer inputs, so it is not for where watching fails
---@field steps kiln.Step[]|kiln.Steps

--- A plan, ready to be looked up or run.
---@class kiln.Job
---@field key string
---@field encoded string
---@field plan kiln.Plan
---@field steps kiln.Steps
---@field origins string[][]
---@field worker string[]
---@field keep boolean whether it may be looked up and kept
---@field alone? boolean whether it takes every slot
---@field circumstances kiln.Circumstances
---@field environment kiln.Environment
---@field backend kiln.Backend
---@field request kiln.Request

local PLAN_FIELDS = {
  files = 1,
  steps = 1,
  outputs = 1,
  env = 1,
  inputs = 1,
  search = 1,
  shortcut = 1,
  worker = 1,
  elsewhere = 1,
}
local ELSEWHERE_FIELDS = { jobs = 1, env = 1 }
local STEP_FIELDS = { stdin = 1, stdout = 1, status = 1, cwd = 1, depfile = 1, warm = 1 }
local NONE = {}

local good_names = setmetatable({}, { __mode = "v" }) -- Most plans repeat the last one's.

---@param format string
local function mistake(format, ...)
  errors.raise("plugin", format, ...)
end

---@param what string
---@param value table
---@param fields table<string, any>
local function check_fields(what, value, fields)
  if type(value) ~= "table" then mistake("%s must be a table, not %s", what, type(value)) end
  for field in pairs(value) do
    if not fields[field] and (type(field) ~= "number" or fields == PLAN_FIELDS) then
      mistake("%s has no field '%s'; %s", what, field, errors.suggest(field, fields))
    end
  end
end

---@param name any
---@param field string
---@return string
local function inner_name(name, field)
  if good_names[name] then return name end
  if type(name) ~= "string" or name:find "%z" or ("/" .. name .. "/"):find "/%.?%.?/" then
    mistake("%s: '%s' must be a plain name inside the scratch folder", field, name)
  end
  good_names[name] = {}
  return name
end

---@param names any
---@param field string
---@return string[]
local function inner_names(names, field)
  local list = core.flatten(names)
  for i = 1, #list do
    inner_name(list[i], field)
  end
  return list
end

---@param staged table<string, string|kiln.File>
---@param origins string[][]
---@return table
local function file_list(staged, origins)
  if type(staged) ~= "table" then mistake "files must be a table of names and contents" end
  local list, size = {}, 0
  for i, name in ipairs(plain.sorted_keys(staged)) do
    local content = staged[inner_name(name, "files")]
    if type(content) == "string" then
      list[i], size = { name, content }, size + #content
    elseif artifacts.is_file(content) then
      list[i], origins[#origins + 1] =
        { name, "", content.digest }, { content.digest, content.path }
    else
      mistake("files: '%s' must be a string or an artifact:file(), not %s", name, type(content))
    end
  end
  if size > files.TEXT_MAX then errors.raise("limit", "the source is over the limit of 256 MB") end
  return list
end

---@param step kiln.Step
---@return string[]
local function arguments(step)
  local argv, all_words = core.flatten(step)
  for i = 1, all_words and 0 or #argv do
    local kind = type(argv[i])
    if kind == "number" then
      argv[i] = plain.digits(argv[i])
    elseif kind ~= "string" then
      mistake("steps: argument %d must be a string, not a %s", i, kind)
    elseif argv[i]:find("\0", 1, true) then
      errors.raise("usage", "an argument holds a NUL byte: %q", argv[i])
    end
  end
  return argv
end

---@param step kiln.Step
---@return table
local function step_fields(step)
  local function name(field)
    return step[field] and inner_name(step[field], field) or ""
  end
  local cwd = type(step.cwd) == "string" and step.cwd:match "^/%Z*$" or name "cwd"
  local argv = arguments(step)
  if not (argv[1] or step.warm) then mistake "steps: a step names no program" end
  local depfiles = inner_names(step.depfile, "depfile")
  return {
    argv,
    name "stdout",
    depfiles,
    name "stdin",
    name "status",
    cwd,
    step.warm and "warm" or "",
  }
end

---@param steps kiln.Step[]
---@return table
local function step_list(steps)
  if type(steps) ~= "table" then mistake "steps must be a list of argument lists" end
  local list = {}
  for i = 1, table.maxn(steps) do
    local step = steps[i]
    if step then
      check_fields("a step", step, STEP_FIELDS)
      list[#list + 1] = step_fields(step)
    end
  end
  return list
end

--- Steps that have been checked and encoded.
---@class kiln.Steps
---@field list table[] as in core/runner/messages.h
---@field is_warm? boolean whether any needs a worker
---@field encoded string
local Steps = {}

--- Prepares a list of steps once, for a backend to use in many plans.
---@param steps kiln.Step[]|kiln.Steps
---@return kiln.Steps
function M.steps(steps)
  if getmetatable(steps) == Steps then return steps end
  local list = step_list(steps)
  local prepared = setmetatable({ list = list, encoded = core.encode(list) }, Steps)
  for _, step in ipairs(list) do
    prepared.is_warm = prepared.is_warm or step[7] ~= ""
  end
  return prepared
end

---@param paths any
---@param cwd string?
---@return string[]
local function path_list(paths, cwd)
  local list = paths and core.flatten(paths) or NONE
  for i, path in ipairs(list) do
    if type(path) ~= "string" then mistake("inputs and search hold paths, not a %s", type(path)) end
    list[i] = files.absolute(path, cwd)
  end
  return list
end

--- A worker runs in a folder of its own, where no relative path could name its program.
---@param words string[]
---@param cwd string?
---@return string[]
local function worker_command(words, cwd)
  local argv = arguments(words)
  if argv[1] and argv[1]:find("/", 1, true) then argv[1] = files.absolute(argv[1], cwd) end
  return argv
end

---@param elsewhere kiln.Elsewhere
---@return string what it adds to the key
local function check_elsewhere(elsewhere)
  check_fields("elsewhere", elsewhere, ELSEWHERE_FIELDS)
  local jobs = elsewhere.jobs
  if type(jobs) ~= "number" or jobs < 1 or jobs % 1 ~= 0 then
    mistake("elsewhere: jobs must be a whole number above 0, not %s", jobs)
  end
  return "elsewhere"
end

---@param plan kiln.Plan
---@param backend kiln.Backend
---@param request kiln.Request
---@return kiln.Job
function M.prepare(plan, backend, request)
  check_fields("a plan", plan, PLAN_FIELDS)
  local origins, steps, now = {}, M.steps(plan.steps), circumstances.now()
  local variables = environment.of(backend, plan.env, request, now)
  local worker = plan.worker and worker_command(plan.worker, request.cwd) or NONE
  if steps.is_warm and not worker[1] then mistake "a step is warm, but the plan has no worker" end
  local encoded = core.encode {
    file_list(plan.files or NONE, origins),
    steps.encoded,
    worker,
    inner_names(plan.outputs or mistake "a plan must list its outputs", "outputs"),
    variables.keyed,
    path_list(plan.inputs, request.cwd),
    plain.canonical(backend.key and backend.key(request)),
    now.salt,
    plan.elsewhere and check_elsewhere(plan.elsewhere) or nil,
  }
  return {
    key = core.hash(encoded),
    encoded = encoded,
    plan = plan,
    steps = steps,
    origins = origins,
    worker = worker,
    keep = now.cache,
    circumstances = now,
    environment = variables,
    backend = backend,
    request = request,
  }
end

---@param job kiln.Job
---@param shortcut table
---@param hints? table more variables that are not keyed
---@return string
local function message(job, shortcut, hints)
  local settings, variables, search = config.values, job.environment, job.plan.search
  local elsewhere = job.plan.elsewhere or NONE
  return core.encode {
    job.key,
    job.encoded,
    shortcut,
    path_list(type(search) == "function" and search() or search, job.request.cwd),
    job.origins,
    environment.unkeyed(variables, elsewhere.env or NONE, hints or NONE),
    variables.secrets,
    variables.path,
    job.backend.name,
    job.request.name or "",
    job.request.timeout or settings.timeout,
    settings.max_size,
    settings.max_entries,
    settings.watch and (job.keep or job.worker[1]) and 1 or 0,
    job.keep and 1 or 0,
    job.alone and 1 or 0,
    job.keep and require("kiln.recipes").summary(job) or "",
    elsewhere.jobs or 0,
  }
end

--- What the runner is sent for a miss.
---@param job kiln.Job
---@return string main
---@return string first the job that its shortcut builds on, or ""
---@return string? first_key
function M.messages(job)
  local shortcut = job.keep and job.plan.shortcut and job.plan.shortcut()
  if not shortcut then return message(job, NONE), "" end
  local first = shortcut.first and M.prepare(shortcut.first, job.backend, job.request)
  local worker = shortcut.worker and worker_command(shortcut.worker, job.request.cwd) or job.worker
  local staged = file_list(shortcut.files or job.plan.files or NONE, job.origins)
  local main = message(job, {
    first and first.key or "",
    staged,
    M.steps(shortcut.steps).encoded,
    worker,
    shortcut.needs_watching and 1 or 0,
  }, shortcut.env)
  return main, first and message(first, NONE, shortcut.env) or "", first and first.key
end

return M
