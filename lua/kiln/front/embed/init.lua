-- The Lua side of the C API. libkiln turns each call of kiln.h into a message, and this module
-- carries it out. A message names a function in VERBS and has that function's arguments, and the
-- reply is the function's result or error. core/embed/interpreter.h gives the forms of both.
local kiln = require "kiln"

local artifacts = require "kiln.engine.artifacts"
local backends = require "kiln.engine.backends"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local engine = require "kiln.engine"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local jobs = require "kiln.front.embed.jobs"
local library = require "kiln.load.library"
local lines = require "kiln.base.lines"
local link = require "kiln.front.embed.link"
local loop = require "kiln.async.loop"
local options = require "kiln.engine.options"
local scopes = require "kiln.base.scopes"
local tasks = require "kiln.async.tasks"
local values = require "kiln.front.embed.values"

local M = {}

--- In the verbs that start a job, `id` and `address` are those of the new kiln_job.
local VERBS = {} ---@type table<string, function>

--- Gives libkiln's newest copy of the host's environment to the work that starts from now on. Work
--- that has started keeps the environment of its own scope, however long it waits.
function VERBS.environment()
  local text = core.environment()
  local by_name = {}
  for name, value in text:gmatch "([^=%z]*)=(%Z*)" do
    by_name[name] = by_name[name] or value
  end
  scopes.set_outermost("variables", { text = text, by_name = by_name })
end

--- Gives the work that starts from now on the GPUs of the thread that has asked for it.
---@param notes number[][] as core/embed/callers.h describes them
function VERBS.caller(notes)
  local gpus = {}
  for _, note in ipairs(notes) do
    local driver, context, index = unpack(note)
    gpus[driver] =
      { index = index >= 0 and index or nil, address = context ~= 0 and context or nil }
  end
  scopes.set_outermost("gpus", gpus)
end

---@param assignments string[] the settings given to kiln_open, such as "jobs=4"
function VERBS.open(assignments)
  local settings = { progress = false }
  for _, assignment in ipairs(assignments) do
    local name, text = assignment:match "^([^=]+)=(.*)$"
    if not name then errors.raise("usage", "a setting is like \"jobs=4\", not '%s'", assignment) end
    settings[name] = text
  end
  config.assign_all(settings, "kiln_open")
end

--- Runs one iteration of the event loop.
---@return number[]? due the seconds until the next, and then the descriptors that it waits for;
---nil if the loop has nothing to wait for
function VERBS.step()
  if loop.is_empty() then return nil end
  return { loop.step() }
end

--- Returns the options of a kiln_request. core/embed/requests.c describes its parts.
---@param backend kiln.Backend
---@param edits any[][]
---@return table
local function options_of(backend, edits)
  local given = {}
  for _, edit in ipairs(edits) do
    local verb, option, value = unpack(edit, 1, 3)
    if verb == "put" then
      given[option] = value
    else
      if verb == "set" then given[option] = nil end
      options.add_text(given, backend, option, value)
    end
  end
  return given
end

---@param backend_name string
---@param edits any[][]
---@param folder string?
---@return kiln.Future
local function submit(backend_name, edits, folder)
  local backend = backends.get(backend_name)
  return engine.start(backend, options.check(backend, options_of(backend, edits), folder))
end

function VERBS.plan(id, address, backend_name, edits, folder)
  local given = options_of(backends.get(backend_name), edits)
  local plan = require("kiln.engine.dry_run").plan
  jobs.start(id, address, tasks.start(plan, backend_name, given, folder))
end

function VERBS.submit(id, address, ...)
  jobs.start(id, address, submit(...))
end

function VERBS.load(id, address, ...)
  local job = jobs.add(id, address, submit(...))
  jobs.finish_with(job, tasks.start(jobs.load, job))
end

function VERBS.run(id, address, text, arguments, count)
  local script, reason = load(files.as_text(text, "the script"), "=script", "t")
  if not script then return errors.raise("script", "%s", reason) end
  jobs.start(id, address, tasks.start(script, unpack(arguments, 1, count)))
end

---@param job kiln.HostJob
---@param member string a path of fields and perhaps a method, such as "a.b:c"; or empty
---@return any
local function call_member(job, member, ...)
  if member == "" then return jobs.subject(job)(...) end
  local path, method_name = member:match "^([^:]*):?(.*)$"
  local subject = jobs.member(job, path)
  if method_name == "" then return subject(...) end
  local method = subject[method_name] or errors.raise("usage", "there is no method '%s'", member)
  return method(subject, ...)
end

function VERBS.call(id, address, callee_id, member, arguments, count)
  local callee = jobs.get(callee_id)
  jobs.start(id, address, tasks.start(call_member, callee, member, unpack(arguments, 1, count)))
end

-- Most hosts launch nothing, so the module is loaded when it is first needed.
for _, verb in ipairs { "bind", "launch", "resume" } do
  VERBS[verb] = function(...)
    return require("kiln.front.embed.launchers")[verb](...)
  end
end

VERBS.release = jobs.release

function VERBS.result(id)
  return (jobs.get(id).future:wait())
end

function VERBS.symbol(id, name)
  return library.address(jobs.subject(jobs.get(id)), name)
end

---@param id number
---@return kiln.Artifact
local function artifact_of(id)
  local artifact = VERBS.result(id)
  if not artifacts.is_artifact(artifact) then errors.raise("usage", "this job has no artifact") end
  return artifact
end

function VERBS.path(id, output)
  return artifact_of(id):file(output).path
end

function VERBS.commands(id)
  return artifact_of(id):commands()
end

function VERBS.bytes(id, output)
  local bytes, reason = files.read(VERBS.path(id, output))
  return bytes or errors.raise("usage", "cannot read %s", reason)
end

--- Returns a Lua function that calls a kiln_callback.
---@param callback string the address of the C function
---@param context string the address to give it
---@return function
local function wrap_callback(callback, context)
  return function(...)
    local call = { core.encode { callback, context } }
    for i = 1, select("#", ...) do
      call[i + 1] = values.encode((select(i, ...)))
    end
    local ok, result = core.decode_message(link.call_back(table.concat(call)), jobs.revive)
    if not ok then error(result or "not enough memory", 2) end
    return result
  end
end

function VERBS.define(name, callback, context)
  kiln.host[name] = wrap_callback(callback, context)
end

function VERBS.on(event, callback, context)
  kiln.on(event, wrap_callback(callback, context))
end

---@param verb string
---@return any
local function dispatch(verb, ...)
  return (VERBS[verb](...))
end

---@return kiln.HostForm
---@return string bytes
local function carry_out()
  local result = dispatch(link.receive(jobs.revive))
  if type(result) == "nil" then return link.ENCODED, "" end
  return values.ending(result)
end

---@return kiln.HostForm
---@return string bytes
local function handle()
  local ok, form, bytes = xpcall(carry_out, lines.traceback)
  if ok then return form, bytes end
  return values.failed_ending(form)
end

---@param name string
---@return string?
local function get_variable(name)
  return scopes.current().variables.by_name[name]
end

--- Connects this Lua state to libkiln. core/embed/interpreter/interpreter.c calls this once.
---@param functions table<string, function> those of a kiln.HostLink
---@return (fun(): kiln.HostForm, string) handle receives a message from libkiln, and replies
---@return fun(name: string): string? get_variable reads the environment of the running work
function M.attach(functions)
  for name, bound in pairs(functions) do
    link[name] = bound
  end
  VERBS.environment()
  VERBS.caller {}
  library.on_fork_locks = link.on_fork_locks
  kiln.on("warning", function() end) -- A warning with no listener would be printed.
  return handle, get_variable
end

return M
