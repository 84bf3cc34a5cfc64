-- The Lua side of the C API. libkiln sends these messages, with values as in kiln.embed.values:
--
--   "open", setting...                                  "release", id
--   "submit" or "load", id, address, backend, edit..., folder
--   "run", id, address, text, arguments                 "symbol", "path" or "bytes", id, [name]
--   "call", id, address, callee's id, member, arguments "result", id
--   "define" or "on", name, callback, context             "environment", when that has changed
--
-- Each is answered with 1 and a value, or with 0 and the texts of an error. An empty message turns
-- the loop, and is answered with 1, the seconds until it is next due, and the descriptors to watch.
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
local loop = require "kiln.async.loop"
local options = require "kiln.engine.options"
local tasks = require "kiln.async.tasks"
local values = require "kiln.front.embed.values"
local variables = require "kiln.front.embed.variables"

local M = {}

local upcall ---@type fun(message: string): string
local VERBS = {} ---@type table<string, fun(message: any[]): any>

VERBS.environment = variables.refresh

function VERBS.open(message)
  local settings = { progress = false }
  for i = 2, #message do
    local name, text = message[i]:match "^([^=]+)=(.*)$"
    if not name then errors.raise("usage", "a setting is like \"jobs=4\", not '%s'", message[i]) end
    settings[name] = text
  end
  config.assign_all(settings, "kiln_open")
end

---@param message any[]
---@return kiln.Future
local function submit(message)
  local backend, given, folder = backends.get(jobs.read(message[4])), {}, message[#message]
  for i = 5, #message - 1, 3 do
    local verb, name, value = message[i], jobs.read(message[i + 1]), jobs.read(message[i + 2])
    if verb == "set" then given[name] = nil end
    if verb == "put" then
      given[name] = value
    else
      options.add_text(given, backend, name, value)
    end
  end
  return engine.start(backend, options.check(backend, given, folder ~= "" and folder or nil))
end

function VERBS.submit(message)
  local future = submit(message)
  jobs.add(message[2], message[3], future, future)
end

function VERBS.load(message)
  local future = submit(message)
  local job = jobs.add(message[2], message[3], future)
  jobs.finish_with(job, tasks.start(jobs.load, job))
end

function VERBS.run(message)
  local script, reason = load(files.as_text(jobs.read(message[4]), "the script"), "=script", "t")
  if not script then return errors.raise("script", "%s", reason) end
  local arguments, count = jobs.read_list(message[5])
  local future = tasks.start(script, unpack(arguments, 1, count))
  jobs.add(message[2], message[3], future, future)
end

---@param job kiln.HostJob
---@param member string such as "a.b:c"
---@return any
local function call_member(job, member, ...)
  local subject, path, method = jobs.subject(job), member:match "^([^:]*):?(.*)$"
  for name in path:gmatch "[^.]+" do
    subject = subject[name] or errors.raise("usage", "there is no member '%s' to call", path)
  end
  if method == "" then return subject(...) end
  return (subject[method] or errors.raise("usage", "there is no method '%s'", member))(subject, ...)
end

function VERBS.call(message)
  local arguments, count = jobs.read_list(message[6])
  local future =
    tasks.start(call_member, jobs.get(message[4]), message[5], unpack(arguments, 1, count))
  jobs.add(message[2], message[3], future, future)
end

function VERBS.release(message)
  jobs.release(message[2])
end

function VERBS.result(message)
  return (jobs.get(message[2]).future:wait())
end

function VERBS.symbol(message)
  return library.address(jobs.subject(jobs.get(message[2])), message[3])
end

function VERBS.path(message)
  local artifact = VERBS.result(message)
  if not artifacts.is_artifact(artifact) then errors.raise("usage", "this job has no artifact") end
  return artifact:file(message[3]).path
end

function VERBS.bytes(message)
  local bytes, reason = files.read(VERBS.path(message))
  return bytes or errors.raise("usage", "cannot read %s", reason)
end

---@param message any[]
---@return function
local function callback_in(message)
  return function(...)
    local answer = core.decode(
      upcall(core.encode { "callback", message[3], message[4], values.write_list(...) })
    )
    if answer[1] == 1 then return jobs.read(answer[2]) end
    error(answer[2] and jobs.read(answer[2]) or "not enough memory", 2)
  end
end

function VERBS.define(message)
  kiln.host[message[2]] = callback_in(message)
end

function VERBS.on(message)
  kiln.on(message[2], callback_in(message))
end

---@param text string
---@return string
local function obey(text)
  if text == "" then return core.encode { 1, loop.step() } end
  local message = core.decode(text)
  return core.encode { 1, values.write(VERBS[message[1]](message)) }
end

---@param host fun(message: string): string
---@return fun(message: string): string
function M.attach(host)
  upcall, jobs.upcall = host, host
  variables.install()
  function library.on_fork_locks()
    host(core.encode { "forks" })
  end
  kiln.on("warning", function() end) -- With no listener, it would be printed.
  rawset(os, "exit", function()
    error("a script may not end its host", 2)
  end)
  return function(text)
    local ok, answer = xpcall(obey, lines.traceback, text)
    return ok and answer or core.encode { 0, values.failure_texts(answer) }
  end
end

return M
