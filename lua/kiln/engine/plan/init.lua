-- A plan is what a backend returns for a request: files to stage, steps to run, outputs to keep.
-- This file checks a plan and turns it into a job, whose cache key is the hash of all of those.
local contexts = require "kiln.base.context"
local core = require "kiln.base.core"
local environment = require "kiln.base.environment"
local errors = require "kiln.base.errors"
local parts = require "kiln.engine.plan.parts"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"

local M = {}

---@class kiln.Plan
---@field files? table<string, string|kiln.File> what to stage in the scratch folder, by name
---@field steps kiln.Step[]|kiln.Steps
---@field outputs string[] the names of the files and folders to keep
---@field env? table variables for the steps
---@field inputs? table files and folders that matter, even if no step is seen to use them
---@field search? string[]|fun(): string[] folders where a new file could shadow one in a depfile
---@field worker? string[] a program that loads a compiler once, and forks for each warm step
---@field preloads? fun(): string[] called on a miss, for what forks of the worker should load first
---@field shortcut? fun(plan: kiln.Plan, expects_more?: boolean): kiln.Shortcut? called on a miss
---@field fallback? fun(): kiln.Plan? gives the plan to build if this one fails
---@field tentative? boolean whether this plan is only a quicker way to what its fallback makes
---@field group? fun(plan: kiln.Plan, name: string): kiln.Group? called on a miss
---@field check? fun(plan: kiln.Plan): kiln.Check called on a miss
---@field checkout? fun(plan: kiln.Plan): kiln.Checkout? called on a miss
---@field elsewhere? kiln.Elsewhere
---@field background? boolean whether it runs beside the `jobs` compiles, and not as one of them
---@field side_outputs? kiln.SideOutputs|true makes the scratch folder stand for the caller's
---@field caches? table<string, kiln.ToolCache> folders that its tools keep from build to build
---@field noise? string[] paths that its tools use, and that do not affect the result

--- A check is run on the plan's files where the plan's own steps cannot be traced. An entry built
--- there is a hit only while the check's outputs, and the files in its depfiles, are unchanged.
---@class kiln.Check
---@field steps kiln.Step[]|kiln.Steps
---@field outputs string[]
---@field env? table more variables for its steps

--- Says which files in the scratch folder do not stand for the caller's.
---@class kiln.SideOutputs
---@field except? table files and folders that the steps write for their own use, in nested lists
---@field may_find? fun(path: string): boolean whether a relative path may lead to the caller's file
---@field guesses? string[] relative paths that the steps may use, for where they are not traced

--- Declares that other machines do a plan's work, and that its key covers all that they are given.
---@class kiln.Elsewhere
---@field jobs integer how many such plans may run at once
---@field env? table variables that say where the work goes, which are not keyed

--- A shortcut is a fast path: quicker steps with the same result. If they fail, the plan's own run.
---@class kiln.Shortcut
---@field first? kiln.Plan a shared prerequisite, whose outputs are staged too
---@field if_built? boolean whether to take the shortcut only if `first` is already in the cache
---@field payback? kiln.Payback when `first` is worth building; by default it always is
---@field on_built? fun(build: kiln.Measurement) called once the request is compiled, by any route
---@field files? table<string, string|kiln.File|kiln.Piece[]> replaces the plan's
---@field worker? string[] replaces the plan's
---@field env? table variables that change only speed, for `first` too; they are not keyed
---@field needs_watching? boolean whether it declares too few dependencies to run untraced
---@field fails_alike? boolean whether its failure is the plan's, whose own steps then do not run
---@field steps kiln.Step[]|kiln.Steps

--- Says when a shortcut's prerequisite is worth building, and worth waiting for.
---@class kiln.Payback
---@field waiting? integer it is built only once this many requests wait for it
---@field cost? number the seconds that it is expected to take
---@field saving? number the seconds that it is expected to save each request

--- How long a request took to compile.
---@class kiln.Measurement
---@field seconds number
---@field first_seconds? number how long the shortcut's prerequisite took, if that was used
---@field group_size? integer how many requests were built together, if it was built in a group

--- Says how a request may be built together with others, with the same result. Requests whose units
--- are equal share one run of the unit. A request whose `name` appears in the unit's log, or whose
--- own `steps` fail or print anything, is built alone instead.
---@class kiln.Group
---@field unit kiln.Plan the shared work
---@field files? table<string, string> staged for the unit and for `steps`, under unique names
---@field text? string this request's part of the file "kiln-members", which the unit gets
---@field steps kiln.Step[]|kiln.Steps make the plan's outputs from the unit's, which are staged

--- A job is a checked plan, ready to be looked up or run.
---@class kiln.Job
---@field key string
---@field plan kiln.Plan
---@field files table[] the staged files, as in core/runner/messages.h
---@field origins string[][] the digest and path of each staged file that is an artifact's
---@field steps kiln.Steps
---@field worker string[]
---@field environment kiln.Environment
---@field tool_state? kiln.ToolState present if the plan has `caches` or `noise`
---@field side_except? string[] present if the plan has `side_outputs`
---@field encoded string everything in the key but the files
---@field context kiln.Context
---@field keep boolean whether it may be looked up and kept
---@field checkout? string the folder of its checkout, once a miss has asked for that
---@field unshared? string why the result of another checkout does not serve, if one was tried
---@field alone? boolean whether it takes every slot
---@field background? boolean the plan's
---@field is_prerequisite? boolean whether it is the prerequisite of another job's shortcut
---@field lookup_only? boolean whether it is only checked and looked up, and never built
---@field keep_scratch? string the folder that its scratch folder is to be copied to
---@field spool? kiln.Spool takes the large texts of its message
---@field has_files? boolean whether it stages any file; this is set when it lets go of `files`
---@field is_unit? boolean whether it is a group's shared work, which leaves no entry
---@field backend kiln.Backend
---@field request kiln.Request

local PLAN_FIELDS = {
  files = true,
  steps = true,
  outputs = true,
  env = true,
  inputs = true,
  search = true,
  shortcut = true,
  fallback = true,
  tentative = true,
  group = true,
  check = true,
  checkout = true,
  worker = true,
  preloads = true,
  caches = true,
  noise = true,
  elsewhere = true,
  background = true,
  side_outputs = true,
}
local ELSEWHERE_FIELDS = { jobs = true, env = true }
local SIDE_OUTPUT_FIELDS = { except = "table", may_find = "function", guesses = "table" }
local NONE = {}

---@param elsewhere kiln.Elsewhere
local function check_elsewhere(elsewhere)
  parts.check_fields("elsewhere", elsewhere, ELSEWHERE_FIELDS)
  local jobs = elsewhere.jobs
  if not ranges.is_integer(jobs, 1) then
    errors.raise("plugin", "elsewhere: jobs must be a whole number above 0, not %s", jobs)
  end
end

--- Lists the names that are no side outputs, though the steps may write them.
---@param side kiln.SideOutputs|true
---@param steps kiln.Steps
---@return string[]
local function side_except(side, steps)
  if side == true then side = NONE end
  parts.check_fields("side_outputs", side, SIDE_OUTPUT_FIELDS)
  local names = { side.except or NONE }
  for _, step in ipairs(steps.list) do
    table.insert(names, { step.stdout, step.stderr, step.status, step.depfiles })
  end
  return parts.names(names, "side_outputs")
end

--- Checks a plan and works out its key.
---@param plan kiln.Plan
---@param backend kiln.Backend
---@param request kiln.Request
---@param context? kiln.Context a context that is no older than the request
---@return kiln.Job
function M.prepare(plan, backend, request, context)
  parts.check_fields("a plan", plan, PLAN_FIELDS)
  context = context or contexts.current()
  local tool_state
  if plan.caches or plan.noise then
    tool_state = require("kiln.engine.plan.tool_state").check(plan, request, context.salt)
  end
  local variables = environment.of(backend, (tool_state or plan).env, request, context)
  local extra_key = backend.key and backend.key(request)
  local steps = parts.steps(plan.steps)
  local worker = plan.worker and parts.worker(plan.worker, request.cwd) or NONE
  if steps.is_warm and not worker[1] then
    errors.raise("plugin", "a step is warm, but the plan has no worker")
  end
  if steps.is_for_shortcut then
    errors.raise("plugin", "a plan's own steps cannot have a command or be a fallback")
  end
  if not plan.outputs then errors.raise("plugin", "a plan must list its outputs") end
  if plan.elsewhere then check_elsewhere(plan.elsewhere) end

  -- Stored keys are hashes of this list, so its order and encoding must not change.
  local encoded = core.encode {
    steps.encoded,
    worker,
    parts.names(plan.outputs, "outputs"),
    variables.keyed,
    parts.paths(plan.inputs, request.cwd),
    plain.canonical(extra_key),
    variables.context.salt,
    plan.elsewhere and "elsewhere" or nil,
  }
  if tool_state then encoded = encoded .. core.encode { tool_state.caches, tool_state.noise } end
  local except = plan.side_outputs and side_except(plan.side_outputs, steps) or nil
  if except then encoded = encoded .. core.encode { "side outputs", except } end
  local files, origins = parts.files(plan.files or NONE)
  return {
    key = core.digest(files, core.hash(encoded)),
    plan = plan,
    files = files,
    origins = origins,
    steps = steps,
    worker = worker,
    environment = variables,
    tool_state = tool_state,
    side_except = except,
    background = plan.background,
    encoded = encoded,
    context = variables.context,
    keep = variables.context.cache,
    backend = backend,
    request = request,
  }
end

return M
