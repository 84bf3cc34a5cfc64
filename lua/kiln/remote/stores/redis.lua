-- A remote cache in Redis: redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]
--
-- Each value is a string under the key kiln:KIND:NAME, and an exchange is one pipeline of commands.
-- The server's own eviction policy bounds the size.
local native = require "kiln.remote.native"

local M = { can_add = true }
M.__index = M

local DEFAULT_PORT = 6379
local FRAMING_BYTES = 512 -- Each reply may be this much larger than the value that it carries.

--- Returns the commands that start a connection. A lone name before the URL's "@" is a password.
---@param address kiln.Address
---@param settings table
---@return string[][]
local function handshake_for(address, settings)
  local commands = {}
  local password = address.password or settings.remote_token
  if password and address.user then
    table.insert(commands, { "AUTH", address.user, password })
  elseif password or address.user then
    table.insert(commands, { "AUTH", password or address.user })
  end
  local database = address.path:match "^/0*(%d+)$"
  if address.path ~= "" and not database then error("its path must be a database's number", 0) end
  if database and database ~= "0" then table.insert(commands, { "SELECT", database }) end
  return commands
end

---@param address kiln.Address
---@param settings table
---@return kiln.RemoteStore
function M.open(address, settings)
  local host, port = address.authority:match "^(.-):(%d+)$"
  host = host or address.authority
  return setmetatable({
    host = host:match "^%[(.*)%]$" or host, -- An IPv6 address comes in brackets.
    port = tonumber(port) or DEFAULT_PORT,
    handshake = handshake_for(address, settings),
  }, M)
end

---@param operation kiln.Operation
---@return string[]
local function command_for(operation)
  local key = ("kiln:%s:%s"):format(operation.kind, operation.name)
  if operation.verb == "get" then return { "GET", key } end
  if operation.verb == "delete" then return { "DEL", key } end
  local command = { "SET", key, operation.value }
  if operation.seconds then
    table.insert(command, "PX")
    table.insert(command, ("%d"):format(math.ceil(operation.seconds * 1000)))
  end
  if operation.verb == "add" then table.insert(command, "NX") end
  return command
end

--- Describes an error reply by its code alone, since its text may quote a command and a password.
---@param reply { error: string }
---@return string
local function describe_error(reply)
  return "it says " .. (reply.error:match "^%u+" or "no")
end

--- Connects, and sends the handshake followed by some commands. Raises an error if that fails.
---@param commands string[][]
---@param limits { seconds: number, silence: number, bytes: number }
---@return any[] replies to `commands`
function M:connect(commands, limits)
  local connect = native.load "redis"
  local connection, reason = connect(self.host, self.port, limits.silence)
  if not connection then error(reason, 0) end
  local pipeline = { unpack(self.handshake) }
  table.move(commands, 1, #commands, #pipeline + 1, pipeline)
  local replies, failure = connection:exchange(pipeline, limits)
  if not replies then error(failure, 0) end
  for _, command in ipairs(self.handshake) do
    local reply = table.remove(replies, 1)
    if type(reply) == "table" then error(describe_error(reply) .. " to " .. command[1], 0) end
  end
  self.connection = connection
  return replies
end

--- Reads go in the same pipeline as the handshake, which saves a round trip. Writes wait for the
--- handshake to succeed, because they might otherwise go to the wrong database.
---@param commands string[][]
---@param limits { seconds: number, silence: number, bytes: number }
---@param only_reads boolean
---@return any[]? replies
---@return string? reason
function M:send(commands, limits, only_reads)
  if not self.connection then
    if only_reads then return self:connect(commands, limits) end
    self:connect({}, limits)
  end
  return self.connection:exchange(commands, limits)
end

---@param operations kiln.Operation[]
---@param patience kiln.Patience
function M:exchange(operations, patience)
  local limits = {
    seconds = patience.answer + patience.transfer,
    silence = patience.silence,
    bytes = FRAMING_BYTES * (#self.handshake + #operations),
  }
  local commands = {}
  local only_reads = true
  for i, operation in ipairs(operations) do
    commands[i] = command_for(operation)
    limits.bytes = limits.bytes + (operation.limit or 0)
    if operation.verb ~= "get" then only_reads = false end
  end

  local was_connected = self.connection ~= nil
  local replies, reason = self:send(commands, limits, only_reads)
  if not replies then
    self.connection:close()
    self.connection = nil
    -- A server may close an idle connection, so an old connection is replaced unless it timed out.
    local timed_out = tostring(reason):find "does not answer"
    if not was_connected or timed_out then error(reason, 0) end
    return self:exchange(operations, patience)
  end

  for i, operation in ipairs(operations) do
    local reply = replies[i]
    if type(reply) == "table" then
      operation.refusal = describe_error(reply)
    elseif type(reply) == "string" and operation.verb == "get" then
      operation.answer = reply
    end
  end
end

return M
