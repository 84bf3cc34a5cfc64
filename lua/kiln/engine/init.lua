-- The engine turns a request into an artifact. Each request runs as a task, which plans it, looks
-- the plan's key up in the cache, and on a cache miss submits it to the runner. This file follows a
-- request in that order.
local artifacts = require "kiln.engine.artifacts"
local backends = require "kiln.engine.backends"
local caches = require "kiln.store"
local config = require "kiln.base.config"
local contexts = require "kiln.base.context"
local errors = require "kiln.base.errors"
local extensions = require "kiln.engine.extensions"
local futures = require "kiln.async.futures"
local options = require "kiln.engine.options"
local plain = require "kiln.base.plain"
local plans = require "kiln.engine.plan"
local results = require "kiln.engine.results"
local scopes = require "kiln.base.scopes"
local stored = require "kiln.engine.stored"
local tasks = require "kiln.async.tasks"

local M = {}

local HIT = { outcome = "cached", record = "" } ---@type kiln.Reply

--- Starts a request and returns at once. A request that the backend's options reject raises an
--- error here; any later failure is the future's.
---@param name string the backend's name, such as "cpp"
---@param request table the backend's options, such as `source` and `flags`
---@return kiln.Future future of a kiln.Artifact
function M.submit(name, request)
  local backend = backends.get(name)
  return M.start(backend, options.check(backend, request), request)
end

--- Starts the task for a request whose options have been checked.
---@param backend kiln.Backend
---@param request kiln.Request
---@param given? table the request as the caller wrote it, for a memo to replay
---@return kiln.Future future of a kiln.Artifact
function M.start(backend, request, given)
  local scope = scopes.current()
  local context = contexts.current(scope)
  if context.trace then require "kiln.base.chrome_trace" end
  if context.verbose then require "kiln.engine.verbose" end
  if not scope.used then return tasks.start_in(scope, M.resolve, backend, request, context) end

  -- A memo collects this request, but not the requests that its plan makes in turn.
  local made = {
    backend = backend,
    request = request,
    given = plain.deep_copy(given),
    patch = scope.patch,
  }
  local inner_scope = scopes.detached(scope)
  inner_scope.patch = scope.patch
  made.future = tasks.start_in(inner_scope, M.resolve, backend, request, context)
  table.insert(scope.used, made)
  return made.future
end

--- Waits for the artifacts that a request has in place of text, and reads them.
---@param request kiln.Request
function M.read_inputs(request)
  if request.made_from then require("kiln.engine.inputs").read_texts(request) end
end

--- Carries out the option only_if_cached. Compiling is then forbidden to the request, and to those
--- that its plan makes. The option is removed, so that no backend or bundle takes it for an input.
---@param backend kiln.Backend
---@param request kiln.Request
---@return kiln.Artifact
local function resolve_with_option(backend, request)
  local is_set = request.only_if_cached
  request.only_if_cached = nil
  local function resolve()
    return M.resolve(backend, request, contexts.current())
  end
  if not is_set then return resolve() end
  return config.overlay({ compile = "never" }, scopes.with, "only_if_cached", true, resolve)
end

--- Offers a request to the registered resolver, if the settings enable one, or else builds it.
---@param backend kiln.Backend
---@param request kiln.Request
---@param context kiln.Context
---@return kiln.Artifact
function M.resolve(backend, request, context)
  if request.only_if_cached ~= nil then return resolve_with_option(backend, request) end
  M.read_inputs(request)
  local resolver = extensions.resolver(context)
  if resolver then return resolver.request(backend, request, M.build) end
  return M.build(backend, request, context)
end

--- Describes a job in the trace and in the compilation database, if the settings ask for those.
---@param job kiln.Job
local function report(job)
  local context = job.context
  if context.trace then
    local inputs = require("kiln.engine.inputs").keys(job)
    require("kiln.base.chrome_trace").describe(
      results.event_details(job).key,
      results.label(job),
      inputs
    )
  end
  if context.compile_commands then
    require("kiln.engine.compile_commands").add(job, context.compile_commands)
  end
end

--- Looks a job up, and on a cache miss has it built. It gives nothing if the job's request must be
--- planned again.
---@param job kiln.Job
---@param found? kiln.StoredOutputs the result of looking it up, if that has been done
---@return kiln.StoredOutputs? outputs
---@return kiln.Reply? reply
local function obtain_entry(job, found)
  local outputs = found or M.look_up(job)
  if outputs.record then return outputs, HIT end

  local misses = require "kiln.engine.misses"
  local reply = misses.submit(job, outputs.cache)
  if misses.should_start_again(job, outputs.cache, reply) then return nil end
  outputs.record = reply.record
  return outputs, reply
end

--- Gets a job's entry, and puts its side outputs in place.
---@param job kiln.Job
---@param found? kiln.StoredOutputs the result of looking it up, if that has been done
---@return kiln.Obtained? obtained nil if the request must be planned again
local function obtain(job, found)
  report(job)
  local outputs, reply, paths
  if job.side_except then
    job, outputs, reply, paths = require("kiln.engine.side_outputs").obtain(job, obtain_entry)
  else
    outputs, reply = obtain_entry(job, found)
  end
  return outputs and reply and { job = job, outputs = outputs, reply = reply, side_outputs = paths }
end

--- Plans a request, and gives the artifact of the plan's entry.
---@param backend kiln.Backend
---@param request kiln.Request
---@param context? kiln.Context
---@return kiln.Artifact
local function build(backend, request, context)
  local job, handed_back = M.plan(backend, request, context)
  if not job then return assert(handed_back) end
  local got
  if job.plan.fallback then
    got = require("kiln.engine.fallbacks").obtain(job, M.look_up, obtain)
  else
    got = obtain(job)
  end
  if not got then return M.start(backend, request):wait() end
  return results.artifact(got.job, got.outputs, got.reply, M.rebuild, got.side_outputs)
end

--- Builds a request. If its steps fail, the backend may change its options and have it built again.
--- This must run in a task.
---@param backend kiln.Backend
---@param request kiln.Request
---@param context? kiln.Context the current context, if the caller has it at hand
---@return kiln.Artifact
function M.build(backend, request, context)
  if not backend.retry then return build(backend, request, context) end
  local ok, result = pcall(build, backend, request, context) ---@type boolean, any
  if ok then return result end
  local is_rejected = errors.is_error(result) and result.kind == "compile"
  local changes = is_rejected and backends.call(backend, backend.retry, request, result)
  if not changes then error(result, 0) end
  local revised = plain.copy(request)
  for name, value in pairs(changes) do
    revised[name] = value
  end
  return M.build(backend, revised, context)
end

--- Asks a backend for its plan, and checks and hashes the plan. A backend may instead hand back the
--- artifact of another backend's request, and then there is no job.
---@param backend kiln.Backend
---@param request kiln.Request
---@param context? kiln.Context the current context, if the caller has it at hand
---@return kiln.Job? job
---@return kiln.Artifact? handed_back
function M.plan(backend, request, context)
  M.read_inputs(request)
  local ok, plan = pcall(backends.call, backend, backend.plan, request)
  if not ok then require("kiln.engine.inputs").raise(request, plan) end
  if getmetatable(plan) then
    if futures.is_future(plan) then plan = plan:wait() end
    if artifacts.is_artifact(plan) then
      return nil, artifacts.handed_back(plan, backend, request)
    end
  end
  return (backends.call(backend, plans.prepare, plan, backend, request, context))
end

--- Pins a job's key and looks it up. On a cache miss the result has no `record`, and its cache is
--- the one to build in. That differs from the configured cache if the latter is read-only.
---@param job kiln.Job
---@return kiln.StoredOutputs
function M.look_up(job)
  if not job.keep or job.context.keep_scratch then
    return stored.pin(caches.for_misses(), job.key)
  end
  local search_path = job.environment.path
  local outputs = stored.find(caches.current(job.context), job.key, search_path, job.context)
  if outputs.record or outputs.cache == caches.for_misses() then return outputs end
  return stored.find(caches.for_misses(), job.key, search_path, job.context)
end

--- Repeats the request of an artifact whose files have been damaged, under the same settings.
---@param origin kiln.Origin
---@return kiln.Artifact
function M.rebuild(origin)
  return scopes.with("patch", origin.patch, M.start, origin.backend, origin.request):wait()
end

local function refuse_load()
  errors.raise(
    "usage",
    "an artifact from kiln.find has no request to say how to load it: use its :path(), "
      .. 'or for a Lua module, kiln.load("lua", { key = key })'
  )
end

--- Returns the artifact with a key, if the cache has one whose dependencies are still valid.
---@param key string 32 hexadecimal digits, as in `artifact.key`
---@return kiln.Artifact?
function M.find(key)
  if type(key) ~= "string" or not key:find("^" .. ("%x"):rep(32) .. "$") then
    errors.raise("usage", "a key is 32 hexadecimal digits, not '%s'", key)
  end
  for _, cache in ipairs(caches.readable()) do
    local outputs = stored.find(cache, plain.from_hex(key), os.getenv "PATH" or "")
    local entry = outputs.record and outputs:describe()
    if entry and entry.status == "built" then
      return artifacts.new("cached", {
        source = outputs,
        backend = { name = entry.backend, load = refuse_load } --[[@as any]],
        request = { name = entry.name ~= "" and entry.name or nil },
      })
    end
  end
  return nil
end

return M
