-- Checks what a backend planned, and works out its key.
local circumstances = require "kiln.base.context"
local core = require "kiln.base.core"
local environment = require "kiln.base.environment"
local errors = require "kiln.base.errors"
local parts = require "kiln.engine.plan.parts"
local plain = require "kiln.base.plain"

local M = {}

---@class kiln.Plan
---@field files? table<string, string|kiln.File>
---@field steps kiln.Step[]|kiln.Steps
---@field outputs string[]
---@field env? table
---@field inputs? string[] files and folders that matter, even if no step is seen to use them
---@field search? string[]|fun(): string[] folders where a new file could shadow one in a depfile
---@field worker? string[] a program that loads a compiler once, and forks for each warm step
---@field shortcut? fun(plan: kiln.Plan, expects_more?: boolean): kiln.Shortcut? called on a miss
---@field check? fun(plan: kiln.Plan): kiln.Check called on a miss
---@field elsewhere? kiln.Elsewhere

--- Steps that are run on the plan's files where its own cannot be watched. An entry built there
--- serves only while their outputs, and the files that their depfiles name, are the same.
---@class kiln.Check
---@field steps kiln.Step[]|kiln.Steps
---@field outputs string[]
---@field env? table more variables for its steps

--- Says that other machines do a plan's work, and that its key holds all that they are given.
---@class kiln.Elsewhere
---@field jobs integer how many such plans may run at once
---@field env? table variables that say where the work goes, which are not keyed

--- Quicker steps with the same result. If they fail, the plan's own are run.
---@class kiln.Shortcut
---@field first? kiln.Plan built beforehand, and shared; its outputs are staged too
---@field if_built? boolean `first` is not built for it, so it is taken only if that is there
---@field files? table<string, string|kiln.File> in place of the plan's
---@field worker? string[] in place of the plan's
---@field env? table variables that change only speed, for `first` too; they are not keyed
---@field needs_watching? boolean it declares fewer inputs, so it is not for where watching fails
---@field steps kiln.Step[]|kiln.Steps

--- All of a plan but its files, checked. The plans of a batch mostly share one.
---@class kiln.Frame
---@field steps kiln.Steps
---@field worker string[]
---@field outputs string[]
---@field environment kiln.Environment
---@field circumstances kiln.Circumstances
---@field extra any what the backend keys besides
---@field encoded string
---@field digest string

--- A plan, ready to be looked up or run.
---@class kiln.Job
---@field key string
---@field plan kiln.Plan
---@field files table[] as in core/runner/messages.h
---@field origins string[][]
---@field frame kiln.Frame
---@field keep boolean whether it may be looked up and kept
---@field alone? boolean whether it takes every slot
---@field only_looks? boolean whether it is only checked and looked up, and never built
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
  check = 1,
  worker = 1,
  elsewhere = 1,
}
local ELSEWHERE_FIELDS = { jobs = 1, env = 1 }
local NONE = {}

---@param elsewhere kiln.Elsewhere
---@return string what it adds to the key
local function check_elsewhere(elsewhere)
  parts.check_fields("elsewhere", elsewhere, ELSEWHERE_FIELDS)
  local jobs = elsewhere.jobs
  if type(jobs) ~= "number" or jobs < 1 or jobs % 1 ~= 0 then
    errors.raise("plugin", "elsewhere: jobs must be a whole number above 0, not %s", jobs)
  end
  return "elsewhere"
end

---@param plan kiln.Plan
---@param cwd string?
---@param variables kiln.Environment
---@param extra any
---@return kiln.Frame
local function new_frame(plan, cwd, variables, extra)
  local steps = parts.steps(plan.steps)
  local worker = plan.worker and parts.worker(plan.worker, cwd) or NONE
  if steps.is_warm and not worker[1] then
    errors.raise("plugin", "a step is warm, but the plan has no worker")
  end
  if not plan.outputs then errors.raise("plugin", "a plan must list its outputs") end
  local outputs = parts.names(plan.outputs, "outputs")
  local encoded = core.encode {
    steps.encoded,
    worker,
    outputs,
    variables.keyed,
    parts.paths(plan.inputs, cwd),
    plain.canonical(extra),
    variables.circumstances.salt,
    plan.elsewhere and check_elsewhere(plan.elsewhere) or nil,
  }
  return {
    steps = steps,
    worker = worker,
    outputs = outputs,
    environment = variables,
    circumstances = variables.circumstances,
    extra = extra,
    encoded = encoded,
    digest = core.hash(encoded),
  }
end

local last ---@type kiln.Frame?

--- The last frame serves again for a plan whose other parts are each that frame's very own, and
--- cannot have been changed since. An environment is the same only under the same circumstances.
---@param plan kiln.Plan
---@param backend kiln.Backend
---@param request kiln.Request
---@param now kiln.Circumstances
---@return kiln.Frame
local function frame_of(plan, backend, request, now)
  local variables = environment.of(backend, plan.env, request, now)
  local extra = backend.key and backend.key(request)
  if plan.worker or plan.inputs or plan.elsewhere or (extra ~= nil and type(extra) ~= "string") then
    return new_frame(plan, request.cwd, variables, extra)
  end
  local is_alike = last
    and plan.steps == last.steps
    and variables == last.environment
    and extra == last.extra
    and plain.has_same_fields(plan.outputs, last.outputs)
  last = is_alike and last or new_frame(plan, request.cwd, variables, extra)
  return last
end

---@param plan kiln.Plan
---@param backend kiln.Backend
---@param request kiln.Request
---@param now? kiln.Circumstances no older than the request
---@return kiln.Job
function M.prepare(plan, backend, request, now)
  parts.check_fields("a plan", plan, PLAN_FIELDS)
  local frame = frame_of(plan, backend, request, now or circumstances.now())
  local files, origins = parts.files(plan.files or NONE)
  return {
    key = core.digest(files, frame.digest),
    plan = plan,
    files = files,
    origins = origins,
    frame = frame,
    keep = frame.circumstances.cache,
    backend = backend,
    request = request,
  }
end

return M
