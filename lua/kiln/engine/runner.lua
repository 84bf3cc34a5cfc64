-- The host's client of the runner, the process that does its builds (core/runner/server.h). The
-- client sends requests and settles a future for each reply. It starts the runner at the first
-- cache miss. It remembers every open request, so if the runner dies or exits when idle, the client
-- starts another and sends those requests again.
--
-- The remote helper speaks the same protocol, so it is reached through the same class. It may also
-- send these messages, which a runner never does:
--
--   kind="warning" text    The host shows the text to the user.
--   kind="fatal" text      The process is exiting, and starting another would not help.
local caches = require "kiln.store"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local environment = require "kiln.base.environment"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local futures = require "kiln.async.futures"
local loop = require "kiln.async.loop"
local named_fields = require "kiln.base.named_fields"
local plain = require "kiln.base.plain"

local M = {}

local STARTS_MAX = 5 -- The client gives up after this many starts with no reply in between.

--- The process that the jobs are for, if it is not this one. The remote helper sets it.
M.client_pid = nil ---@type integer?

--- The result of a job. core/runner/messages.h lists all of its fields.
---@class kiln.Reply
---@field record string the entry, or "" if a remote had nothing to fetch
---@field outcome "cached"|"compiled"|"remote"
---@field id? integer the id of the request
---@field untraceable? boolean whether the job found that steps cannot be traced on this machine
---@field repairs? integer how many times the job process had to repair the store
---@field finished? number when the job ended, on the monotonic clock
---@field first_seconds? number how long the shortcut's prerequisite took, if the job used it
---@field group_size? integer how many requests were built together, if it was built in a group

---@class kiln.ReplyFuture: kiln.Future
---@field on_note? fun(note: table) is called with each note of a verbose job, before the reply

---@class kiln.OpenRequest
---@field pieces string[] its message, in a form that shares what a batch has in common
---@field future kiln.ReplyFuture
---@field is_held? boolean whether it waits for M.release

---@class kiln.RunnerClient: kiln.Source
---@field argv string[] the command that starts the process
---@field remote_settings? any for a remote helper, in canonical form
---@field on_lost? fun(failure: kiln.Error) may take over the open requests when the client gives up
---@field runner? kiln.Runner the connection to the process
---@field configuration? string the latest "configure" message
---@field requests table<integer, kiln.OpenRequest> by id
---@field request_count integer
---@field starts integer how many processes have been started since the last reply
---@field fatal_error? string
local Client = {}
Client.__index = Client

local clients = {} ---@type table<kiln.Cache, kiln.RunnerClient>
local last_id = 0
local holders ---@type table<kiln.RunnerClient, true>? while M.hold is in force, those that hold any

function Client:is_busy()
  return self.request_count > 0
end

function Client:descriptor()
  return self.runner:descriptor()
end

--- Closes a request, and returns its future unless it was closed already.
---@param id integer
---@return kiln.Future?
function Client:take(id)
  local request = self.requests[id]
  if not request then return nil end
  self.requests[id] = nil
  self.request_count = self.request_count - 1
  return request.future
end

--- Closes all open requests, and returns them with the oldest first.
---@return kiln.OpenRequest[]
function Client:take_all()
  local taken = {}
  for i, id in ipairs(plain.sorted_keys(self.requests)) do
    taken[i] = self.requests[id]
    self:take(id)
  end
  return taken
end

---@param encoded string
function Client:handle_message(encoded)
  local message = named_fields.decode(encoded)
  if message.kind == "warning" then
    events.warn("%s", message.text)
  elseif message.kind == "fatal" then
    self.fatal_error = message.text
  elseif message.kind == "note" then
    local request = self.requests[message.id]
    if request and request.future.on_note then request.future.on_note(message) end
  else
    self.starts = 0
    if message.untraceable then caches.is_untraceable = true end
    local future = self:take(message.id)
    if future then futures.settle(future, true, message) end
  end
end

--- A runner that exited when idle may have left replies that have not been read yet.
function Client:disconnect()
  repeat
    local message = self.runner:receive(0)
    if message then self:handle_message(message) end
  until not message
  self.runner:stop()
  self.runner = nil
end

--- Fails the open requests, unless `on_lost` takes them over.
---@param reason string why no process can be started
function Client:give_up(reason)
  local cause = self.fatal_error or ("cannot run %s: %s"):format(self.argv[1], reason)
  local failure = errors.new("system", "%s", cause)
  if self.on_lost then self.on_lost(failure) end
  self.starts = 0
  for _, request in ipairs(self:take_all()) do
    futures.settle(request.future, false, failure)
  end
end

--- Starts a new process, and sends it every request that is still open.
function Client:restart()
  if self.runner then self:disconnect() end
  self.starts = self.starts + 1
  if self.starts > STARTS_MAX or self.fatal_error then return self:give_up "it keeps dying" end

  local argv = core.flatten { self.argv, M.client_pid or core.pid() }
  local runner, reason = core.start_runner(unpack(argv))
  if not runner then return self:give_up(reason) end

  self.runner = runner
  runner:send(self.configuration)
  for _, id in ipairs(plain.sorted_keys(self.requests)) do
    local request = self.requests[id]
    if not request.is_held then runner:send(core.join(request.pieces)) end
  end
end

function Client:poll()
  local had_news = false
  while self.runner and self.request_count > 0 do
    local message, is_lost = self.runner:receive(0)
    if is_lost then self:restart() end
    if not message then return had_news or is_lost end
    self:handle_message(message)
    had_news = true
  end
  return had_news
end

--- Tells a running process of any change in the settings.
function Client:configure()
  local configuration = named_fields.encode {
    kind = "configure",
    jobs = config.values.jobs,
    memory = config.values.memory,
    idle = config.values.idle,
    nested = environment.depth > 0,
    remote = self.remote_settings,
  }
  if self.runner and configuration ~= self.configuration then self.runner:send(configuration) end
  self.configuration = configuration
end

---@param id integer
function Client:cancel(id)
  local was_open = self:take(id)
  if was_open and self.runner then
    self.runner:send(named_fields.encode { kind = "cancel", id = id })
  end
end

--- Sends a request, starting the process if need be.
---@param request table its `kind` and other fields; this function adds the `id`
---@return kiln.ReplyFuture future of a kiln.Reply
function Client:send(request)
  -- A runner with nothing to do is free to exit, so that does not count as dying.
  if self.request_count == 0 then self.starts = 0 end
  self:configure()

  last_id = last_id + 1
  local id = last_id
  request.id = id
  local message = named_fields.encode(request)
  local future = futures.new() --[[@as kiln.ReplyFuture]]
  function future.on_cancel()
    self:cancel(id)
  end
  self.requests[id] = { pieces = core.cut(message), future = future, is_held = holders ~= nil }
  self.request_count = self.request_count + 1
  if holders then holders[self] = true end

  local is_sent = self.runner and (holders or self.runner:send(message))
  if not is_sent then self:restart() end
  return future
end

function Client:send_held()
  local is_sent = self.runner ~= nil
  for _, id in ipairs(plain.sorted_keys(self.requests)) do
    local request = self.requests[id]
    if request.is_held then is_sent = is_sent and self.runner:send(core.join(request.pieces)) end
    request.is_held = false
  end
  if not is_sent and self:is_busy() then self:restart() end
end

--- Keeps new requests from their runners until M.release. A runner waits only some milliseconds for
--- a request's company, and a busy host may take longer than that to plan the next request.
function M.hold()
  holders = holders or {}
end

--- Sends the requests that have been held, one straight after another.
function M.release()
  local released = holders or {}
  holders = nil
  for client in pairs(released) do
    client:send_held()
  end
end

--- Asks for a job to be found or built.
---@param priority number higher priorities start sooner
---@param main string the job's message, from kiln.engine.messages
---@param first? string the message of a prerequisite that is to be built before it
---@return kiln.ReplyFuture future of a kiln.Reply
function Client:submit(priority, main, first)
  return self:send { kind = "submit", priority = priority, job = main, first = first }
end

--- Returns a client that starts its process at the first request.
---@param argv string[] the process's command, to which the client's pid is appended
---@param remote_settings? any for a remote helper, in canonical form
---@return kiln.RunnerClient
function M.new(argv, remote_settings)
  local client = setmetatable({
    argv = argv,
    remote_settings = remote_settings,
    requests = {},
    request_count = 0,
    starts = 0,
  }, Client)
  loop.add_source(client)
  return client
end

--- Returns the client of this process's runner for a cache.
---@param cache kiln.Cache a writable cache, which receives the entries
---@return kiln.RunnerClient
function M.of(cache)
  clients[cache] = clients[cache] or M.new { core.helper, "serve", cache.folder, cache.outer or "" }
  return clients[cache]
end

return M
