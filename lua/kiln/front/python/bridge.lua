-- Carries out what the Python package asks of Lua. The package is an ordinary client of kiln.h: it
-- loads this module with kiln_run, and core/python/kiln/_bridge.py calls its verbs with kiln_call.
--
-- Python keeps a Lua object alive by holding a job whose result it is. So an object that comes from
-- Python arrives as a future. A verb that returns objects replies with handles in their places (see
-- kiln.front.python.descriptors), and Python calls `take` for a job of each that is in a table.
local kiln = require "kiln"

local callables = require "kiln.front.python.callables"
local config = require "kiln.base.config"
local descriptors = require "kiln.front.python.descriptors"
local events = require "kiln.front.python.events"
local jobs = require "kiln.front.embed.jobs"
local launches = require "kiln.front.python.launches"
local link = require "kiln.front.embed.link"
local marks = require "kiln.front.python.marks"
local plain = require "kiln.base.plain"
local scopes = require "kiln.base.scopes"

local VERBS = {
  address = kiln.address,
  device = kiln.device.open,
  explain = kiln.explain,
  find = kiln.find,
  jit = launches.define,
  plan = kiln.plan,
  reply = callables.reply,
  stats = kiln.stats,
  store_get = kiln.store.get,
  store_put = kiln.store.put,
  template = kiln.template,
  types_of = descriptors.types_of,
  listen = events.listen,
  unlisten = events.unlisten,
  take_events = events.take,
  launch = launches.launch,
  run_jit = launches.run_jit,
  transfer = launches.transfer,
  warm = launches.warm,
}

function VERBS.run(text, ...)
  local script, reason = load(text, "=script", "t")
  if not script then return kiln.fail("script", "%s", reason) end
  return script(...)
end

function VERBS.call(subject, ...)
  return subject(...)
end

function VERBS.call_method(subject, name, ...)
  return subject[name](subject, ...)
end

--- Returns true for a method. For any other field it returns a list of the value, which is empty if
--- the field is nil. It returns false if the lookup raises an error.
function VERBS.get(subject, name)
  local ok, value = pcall(function()
    return subject[name]
  end)
  if not ok then return false end
  if type(value) == "function" then return true end
  return { value }
end

function VERBS.path(artifact, output)
  return artifact:file(output).path
end

--- The future is not returned, because releasing its job would cancel it.
function VERBS.warm_for(backend, request)
  kiln.warm(backend, request)
end

---@param is_held boolean whether the requests that miss from now on wait to be sent together
function VERBS.hold_misses(is_held)
  local runner = require "kiln.engine.runner"
  if is_held then return runner.hold() end
  runner.release()
end

---@param settings table
---@param unset? string[] the settings whose assignments are to be undone
function VERBS.configure(settings, unset)
  for _, name in ipairs(unset or {}) do
    config.resolve(name) -- An unknown name is an error before anything has changed.
  end
  config.assign_all(settings, "the engine's settings")
  for _, name in ipairs(unset or {}) do
    config.values[name] = nil
  end
end

function VERBS.instantiate(template, spec)
  return require("kiln.front.python.templates").instantiate(template, spec)
end

function VERBS.bind_instance(instance, named)
  return require("kiln.front.python.templates").bind(instance, named)
end

function VERBS.parameters_of(kernel)
  return require("kiln.front.python.operators").parameters_of(kernel)
end

--- Calls a function of kiln.front.python.tuning, which most programs never load.
function VERBS.tuning(name, ...)
  return require("kiln.front.python.tuning")[name](...)
end

function VERBS.setting(name)
  return (config.resolve(name))
end

--- Returns the text for an object's `repr`.
function VERBS.show(value)
  local what = type(value) == "table" and rawget(getmetatable(value) or {}, "what")
  return what and "kiln " .. what or tostring(value)
end

--- Gives Python a call's result, and returns what the call's job is to keep: the result if that is
--- an object, and otherwise the objects in it.
---@param result any
---@return any
local function reply_with(result)
  if descriptors.passes_as_is(result) then return result end
  local encoded, objects = descriptors.encode(result)
  jobs.answer(link.ENCODED, encoded)
  if type(result) == "table" and not plain.is_object(result) then return objects end
  return result
end

--- Wraps a verb for Python.
---@param verb function
---@return function
local function export(verb)
  return function(...)
    callables.begin_call()
    local arguments = marks.resolve { ... }
    return reply_with((verb(unpack(arguments, 1, select("#", ...)))))
  end
end

local exports = {}
for name, verb in pairs(VERBS) do
  exports[name] = export(verb)
end

--- Returns one of the objects of an earlier call, so that it gets a job of its own.
---@param call kiln.Future
---@param index integer the `index` of the object's handle
---@return any
function exports.take(call, index)
  return call:wait()[index]
end

--- Gives Lua the outcome of the last Python function that a call needed, if there was one, and
--- returns the call's next request. Returns nil once the call has ended.
---@param call kiln.Future? nil for the requests that belong to no call
---@param id? integer the request that is answered; this and the rest are as for `callables.reply`
---@param ok? boolean
---@param value? any
---@return table?
function exports.exchange(call, id, ok, value)
  if id then callables.reply(id, ok == true, marks.resolve(value)) end
  return reply_with(callables.next_request(call))
end

exports.has_dropped = callables.has_dropped
exports.take_dropped = callables.take_dropped

--- Returns a request's table, from the name and the value of each option. An input that is a future
--- stays one, as it does through kiln_submit.
---@return table
local function request_of(...)
  local listed = { ... }
  local request = {}
  for i = 1, select("#", ...), 2 do
    request[listed[i]] = listed[i + 1]
  end
  return request
end

--- Builds and loads in one call, which for a cache hit ends without leaving the caller's thread.
---@param backend string
---@return any
function exports.load(backend, ...)
  callables.begin_call()
  return reply_with(kiln.load(backend, request_of(...)))
end

--- Makes a request within a scope, which kiln_submit cannot do. The artifact is not given a handle,
--- so that Python can treat this job as it does a request's.
---@param backend string
---@return kiln.Artifact
function exports.build(backend, ...)
  return kiln.build(backend, request_of(...))
end

--- Returns a table like `exports`, whose members run with the present settings, and give their
--- requests to the present memo. Python calls through such a table inside a `with kiln.settings`.
---@return table<string, function>
local function exports_in_scope()
  local scope = scopes.current()
  local function index(_, name)
    return function(...)
      return scopes.with("used", scope.used, scopes.with, "patch", scope.patch, exports[name], ...)
    end
  end
  return setmetatable({}, { __index = index })
end

---@param settings table
---@return table<string, function>
function exports.patch(settings)
  return config.patch_all(settings, "kiln.settings", exports_in_scope)
end

--- Gives Python the pickle of a memo's value, or nil if Python has just computed the value. The job
--- keeps the value's artifacts, which Python fetches with `get`.
---@return kiln.Artifact[]?
function exports.memo(...)
  callables.begin_call()
  local arguments = marks.resolve { ... }
  local stored = require("kiln.front.python.memos").run(exports_in_scope, unpack(arguments))
  if not stored then return nil end
  jobs.answer(link.TEXT, stored.text)
  return stored.artifacts[1] and stored.artifacts
end

--- Waits for a variant, and returns its artifact as `build` does.
---@param warming kiln.Future the job of what the verb `warm` returned
---@return kiln.Artifact
function exports.await_variant(warming)
  return warming:wait():wait().artifact
end

exports.has_events = events.has_events
exports.bar = events.bar

--- Sets up an engine for Python, and returns the table whose members Python calls.
---@param python string the running interpreter, which becomes the default of the setting `python`
---@param settings table the engine's settings, by name
---@param catcher_slot integer the address of kiln__catch, in core/python/native/frames.h
---@return table
return function(python, settings, catcher_slot)
  require("kiln.load.calls").catcher_slot = require("ffi").cast("void **", catcher_slot)
  events.listen(0, "warning")
  events.show_progress()
  config.values.progress = nil -- kiln_open has turned it off, since libkiln must not print.
  local setting = plain.copy(require("kiln.base.config.builtin").python)
  setting.default = python
  config.declare { python = setting }
  VERBS.configure(settings)
  return exports
end
