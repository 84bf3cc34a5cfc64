-- A stream is a TCP connection to a server, with or without TLS. The code that uses a stream reads
-- as if it blocked, but it runs in a coroutine. `run` drives many of those at once, so talking to
-- every node of a cluster takes no longer than talking to one.
--
-- A server may be slow or may send anything, so every wait and every read is bounded.
local core = require "kiln.base.core"
local native = require "kiln.remote.native"

local M = {}

local LINE_BYTES_MAX = 2 ^ 16
local ADDRESS_SHARE = 0.5 -- of the time to connect, for an address that is not the last
local SILENT = "it does not answer"

---@class kiln.TlsContext
---@field start fun(self: any, descriptor: integer, server_name: string?): kiln.TlsSession

--- A session sends and receives as a socket does. If a call fails, it returns nil, a reason, and
--- "certificate" or "protocol". If the connection has ended, it returns nothing.
---@class kiln.TlsSession: kiln.Transport
---@field shake_hands fun(self: any): ("done"|"sending"|"receiving")?, string?, string?
---@field is_certified_for fun(self: any, host: string): boolean

--- Streams raise these. Any other error means that trying again would not help.
---@class kiln.StreamFailure
---@field kind "refused"|"lost"|"timeout"
---@field reason string

---@class kiln.StreamLimits
---@field seconds number in all
---@field silence number the most seconds with no sign of life
---@field bytes number the most that may be received

---@class kiln.SocketStream
---@field socket? kiln.Socket
---@field session? kiln.TlsSession
---@field descriptor integer
---@field is_sending boolean whether it waits for room to send, as well as for something to receive
---@field wakes_at number when it stops waiting
---@field deadline number
---@field silence number
---@field bytes_left number
---@field output string
---@field sent integer how much of `output` has gone
---@field input string
---@field position integer of the first unread byte of `input`
---@field has_received? boolean whether the server has ever sent anything
local Stream = {}
Stream.__index = Stream

---@return kiln.SocketStream
function M.new()
  return setmetatable({ output = "", sent = 0, input = "", position = 1 }, Stream)
end

--- Returns what all the TLS connections to a remote share. Raises a string if a file is unusable.
---@param settings table
---@return kiln.TlsContext
function M.tls_context(settings)
  local certificates = require "kiln.remote.certificates"
  local options = certificates.options(settings)
  local context, reason, culprit = native.load "tls"(options)
  if context then return context end
  local wanted = culprit == "key" and "unencrypted key for remote_cert" or "certificate"
  local path = options[culprit] or options.certificate
  error(("%s has no %s in PEM format: %s"):format(path, wanted, reason), 0)
end

--- Sets the limits of whatever the stream does next.
---@param limits kiln.StreamLimits
function Stream:limit(limits)
  self.deadline = core.now() + limits.seconds
  self.silence = limits.silence
  self.bytes_left = limits.bytes
end

--- Waits until the socket is ready, and says whether that came in time.
---@param is_sending boolean
---@param share number how much of the time that is left it may take, at most 1
---@return boolean
function Stream:poll(is_sending, share)
  local now = core.now()
  self.is_sending = is_sending
  self.wakes_at = now + share * math.min(self.deadline - now, self.silence)
  return now < self.deadline and coroutine.yield(self)
end

--- Waits until the socket is ready, or raises a timeout.
---@param is_sending boolean
---@param reason? string
function Stream:wait(is_sending, reason)
  if not self:poll(is_sending, 1) then error { kind = "timeout", reason = reason or SILENT } end
end

--- Connects to the first of a host's addresses that accepts. One that is silent leaves time for the
--- next, since a cluster's name may still lead to a node that has died.
---@param host string
---@param port integer
function Stream:connect(host, port)
  local start = core.now()
  local addresses, reason = native.resolve(host, port)
  self.deadline = self.deadline + core.now() - start -- The resolver has its own timeouts.
  addresses = addresses or {}
  for i, address in ipairs(addresses) do
    local socket, refusal = native.connect(address)
    reason = refusal
    if socket then
      self.socket = socket
      self.descriptor = socket:descriptor()
      local has_answered = self:poll(true, i < #addresses and ADDRESS_SHARE or 1)
      reason = SILENT
      if has_answered then reason = select(2, socket:is_connected()) end
      if not reason then return end
      socket:close()
    end
  end
  error { kind = reason == SILENT and "timeout" or "refused", reason = reason }
end

---@param host string
---@return boolean
local function is_ip_address(host)
  return host:find "^[%d.]+$" ~= nil or host:find ":" ~= nil
end

--- Starts TLS. The server's certificate must be trusted, and must be for one of the hosts.
---@param context kiln.TlsContext
---@param hosts string[] the first that is a name is sent to the server, for SNI
---@param advice string what to add to the reason, if the server does not seem to speak TLS
function Stream:secure(context, hosts, advice)
  local server_name
  for _, host in ipairs(hosts) do
    if not (server_name or is_ip_address(host)) then server_name = host end
  end
  local session = context:start(self.descriptor, server_name)
  self.session = session
  while true do
    local state, reason, culprit = session:shake_hands()
    if state == "done" then break end
    if state then
      self:wait(state == "sending", "it does not answer a TLS handshake" .. advice)
    elseif culprit == "certificate" then
      error(("its certificate is not trusted: %s; see remote_ca"):format(reason), 0)
    elseif reason and reason:find "alert" then
      error(("it refuses the TLS handshake: %s; it may need remote_cert"):format(reason), 0)
    elseif reason then
      error(("the TLS handshake fails: %s%s"):format(reason, advice), 0)
    else
      error { kind = "lost", reason = "it hangs up on a TLS handshake" .. advice }
    end
  end
  for _, host in ipairs(hosts) do
    if session:is_certified_for(host) then return end
  end
  error("its certificate is not for " .. table.concat(hosts, " or "), 0)
end

--- Queues bytes, which are sent while the stream waits for the answer to them.
---@param bytes string
function Stream:write(bytes)
  self.output = bytes
  self.sent = 0
end

--- Sends as much as there is room for. A failure is left for the next read to report, since the
--- server may have said why it hung up.
---@param transport kiln.Transport
function Stream:send_some(transport)
  while self.sent < #self.output do
    local count = transport:send(self.output, self.sent)
    if not count or count == 0 then return end
    self.sent = self.sent + count
  end
  self:write ""
end

--- Returns the next bytes that arrive.
---@return string
function Stream:receive_some()
  local transport = self.session or self.socket --[[@as kiln.Transport]]
  local chunk, reason
  repeat
    self:send_some(transport)
    self:wait(self.output ~= "")
    chunk, reason = transport:receive()
  until chunk ~= ""
  if not chunk then
    -- In TLS 1.3, a server judges the client's certificate after the client's handshake is done.
    if reason and reason:find "alert" and not self.has_received then
      error(("it refuses the TLS handshake: %s; see remote_cert"):format(reason), 0)
    end
    error { kind = "lost", reason = reason or "it has closed the connection" }
  end
  self.has_received = true
  self.bytes_left = self.bytes_left - #chunk
  if self.bytes_left < 0 then error("it sends too much", 0) end
  return chunk
end

--- Reads up to the next CR LF, and returns what came before it.
---@return string
function Stream:read_line()
  while true do
    local start = self.position
    local finish = self.input:find("\r\n", start, true)
    if finish then
      self.position = finish + 2
      return self.input:sub(start, finish - 1)
    end
    if #self.input - start > LINE_BYTES_MAX then error("it sends junk", 0) end
    self.input = self.input:sub(start) .. self:receive_some()
    self.position = 1
  end
end

---@param count integer
---@return string bytes exactly that many
function Stream:read(count)
  local parts = {}
  while true do
    local part = self.input:sub(self.position, math.min(self.position + count - 1, #self.input))
    table.insert(parts, part)
    self.position = self.position + #part
    count = count - #part
    if count == 0 then return table.concat(parts) end
    self.input = self:receive_some()
    self.position = 1
  end
end

--- Says whether all that was written has been sent, and all that was received has been read.
---@return boolean
function Stream:is_drained()
  return self.output == "" and self.position > #self.input
end

function Stream:close()
  if self.session then self.session:close() end
  if self.socket then self.socket:close() end
end

--- Runs functions that use streams, all at once, until each has returned or raised an error.
---@generic K
---@param functions table<K, fun()>
---@return table<K, kiln.StreamFailure|string> failures the errors that were raised
function M.run(functions)
  local failures, waiting, streams = {}, {}, {}
  local function resume(routine, is_ready)
    local ok, result = coroutine.resume(routine.thread, is_ready)
    if not ok then
      failures[routine.key] = result
    elseif coroutine.status(routine.thread) == "suspended" then
      table.insert(waiting, routine)
      table.insert(streams, result)
    end
  end
  for key, body in pairs(functions) do
    resume { key = key, thread = coroutine.create(body) }
  end

  while waiting[1] do
    local wakes_at = math.huge
    for _, stream in ipairs(streams) do
      wakes_at = math.min(wakes_at, stream.wakes_at)
    end
    local is_ready = native.poll(streams, math.max(0, wakes_at - core.now()))
    local now = core.now()
    local polled_routines, polled_streams = waiting, streams
    waiting, streams = {}, {}
    for i, routine in ipairs(polled_routines) do
      if is_ready[i] or now >= polled_streams[i].wakes_at then
        resume(routine, is_ready[i])
      else
        table.insert(waiting, routine)
        table.insert(streams, polled_streams[i])
      end
    end
  end
  return failures
end

return M
