-- A node is one Redis server, which may be part of a cluster. This file connects to a node, logs
-- in, and sends it pipelines of commands. It speaks RESP2, in which a value is one of these lines:
--
--   +TEXT    -ERROR    :INTEGER
--   $SIZE    A string of that size follows, and then CR LF. A size of -1 means nil.
--   *COUNT   That many values follow. A command is an array of strings.
local streams = require "kiln.remote.streams"

local M = {}

local FRAMING_BYTES = 512 -- Each reply may be this much larger than the value that it carries.
local DEPTH_MAX = 8 -- of arrays within arrays
local JUNK = "it sends junk"
local TRY_PLAIN = "; if it has no TLS, write redis://"
local TRY_TLS = "; if it uses TLS, write rediss://"

--- What all the nodes of a remote have in common.
---@class kiln.RedisAccess
---@field host string the one in the URL
---@field handshake string[][] the commands that start a connection
---@field tls? kiln.TlsContext

---@class kiln.RedisNode
---@field host string
---@field port integer
---@field access kiln.RedisAccess
---@field stream? kiln.SocketStream
---@field has_answered? boolean whether it has ever spoken Redis's protocol
---@field failed_at number when it last failed, or 0 if it has answered since
local Node = {}
Node.__index = Node

---@param host string
---@param port integer
---@param access kiln.RedisAccess
---@return kiln.RedisNode
function M.new(host, port, access)
  return setmetatable({ host = host, port = port, access = access, failed_at = 0 }, Node)
end

--- Returns the code of an error reply. The rest is never shown, since it may quote a password.
---@param reply any
---@return string? code nil if the reply is not an error
function M.error_code(reply)
  if type(reply) ~= "table" or not reply.error then return nil end
  return reply.error:match "^%u+" or "no"
end

---@param commands string[][]
---@return string
local function encode(commands)
  local lines = {}
  for _, command in ipairs(commands) do
    table.insert(lines, "*" .. #command)
    for _, word in ipairs(command) do
      table.insert(lines, "$" .. #word)
      table.insert(lines, word)
    end
  end
  table.insert(lines, "")
  return table.concat(lines, "\r\n")
end

---@param stream kiln.SocketStream
---@param depth integer
---@return any reply a string, a number, a list, false for nil, or { error = text }
local function read_reply(stream, depth)
  local line = stream:read_line()
  local kind, text = line:sub(1, 1), line:sub(2)
  if kind == "+" then return text end
  if kind == "-" then return { error = text } end
  local number = tonumber(text:match "^%-?%d+$" or "") or error(JUNK, 0)
  if kind == ":" then return number end
  if kind ~= "$" and kind ~= "*" or depth > DEPTH_MAX then error(JUNK, 0) end
  if number < 0 then return false end
  if kind == "$" then
    local bytes = stream:read(number)
    return stream:read_line() == "" and bytes or error(JUNK, 0)
  end
  local items = {}
  while #items < number do
    table.insert(items, read_reply(stream, depth + 1))
  end
  return items
end

--- Raises an error if a command of the handshake has failed.
---@param command string[]
---@param reply any
local function check_handshake(command, reply)
  local code = M.error_code(reply)
  if not code then return end
  if command[1] == "SELECT" and reply.error:find "cluster mode" then
    error("a Redis Cluster has only database 0, so remove the number from the URL", 0)
  elseif command[1] == "SELECT" and reply.error:find "out of range" then
    error("it has no database " .. command[2], 0)
  elseif command[1] == "AUTH" and command[#command]:find "[\r\n]$" then
    error(("it says %s to AUTH; the password ends with a line break"):format(code), 0)
  end
  error(("it says %s to %s"):format(code, command[1]), 0)
end

--- Connects. Some services announce their nodes by IP address but certify only the name in the URL,
--- so a certificate for that name will do for any node.
---@param stream kiln.SocketStream
function Node:connect(stream)
  stream:connect(self.host, self.port)
  if not self.access.tls then return end
  local hosts = { self.host }
  if self.access.host ~= self.host then table.insert(hosts, self.access.host) end
  for i, host in ipairs(hosts) do
    hosts[i] = host:gsub("%.$", "") -- A name's final dot is only for the resolver.
  end
  stream:secure(self.access.tls, hosts, TRY_PLAIN)
end

--- Sends commands and reads their replies, in one round trip. It first connects, if need be.
---@param handshake string[][] commands that go first, and must succeed
---@param commands string[][]
---@param limits kiln.StreamLimits
---@return any[] replies to `commands`
function Node:round_trip(handshake, commands, limits)
  local is_new = not self.stream
  local stream = self.stream or streams.new()
  self.stream = stream
  stream:limit(limits)
  if is_new then self:connect(stream) end

  stream:write(encode(table.move(commands, 1, #commands, #handshake + 1, { unpack(handshake) })))
  for _, command in ipairs(handshake) do
    check_handshake(command, read_reply(stream, 1))
  end
  local replies = {}
  for i = 1, #commands do
    replies[i] = read_reply(stream, 1)
  end
  -- A real server answers each command once, and only after it has been sent.
  if not stream:is_drained() then error(JUNK, 0) end
  self.has_answered = true
  return replies
end

--- Reads go in the same pipeline as the handshake, which saves a round trip. Writes wait for the
--- handshake to succeed, because they might otherwise go to the wrong database.
---@param commands string[][]
---@param limits kiln.StreamLimits
---@return any[] replies
function Node:send(commands, limits)
  local handshake = self.stream and {} or self.access.handshake
  for _, command in ipairs(commands) do
    if handshake[1] and (command[1] == "SET" or command[1] == "DEL") then
      self:round_trip(handshake, {}, limits)
      handshake = {}
    end
  end
  return self:round_trip(handshake, commands, limits)
end

function Node:disconnect()
  if self.stream then self.stream:close() end
  self.stream = nil
end

--- Sends a pipeline of commands, from a coroutine of `streams.run`. Raises a kiln.StreamFailure if
--- the node cannot be reached, and a string if it cannot be used.
---@param commands string[][]
---@param bytes number the most that the values in the replies may have
---@param patience kiln.Patience
---@return any[] replies
function Node:call(commands, bytes, patience)
  local limits = {
    seconds = patience.answer + patience.transfer,
    silence = patience.silence,
    bytes = bytes + FRAMING_BYTES * (#self.access.handshake + #commands),
  }
  local was_connected = self.stream ~= nil
  local ok, result = pcall(self.send, self, commands, limits) ---@type boolean, any
  if ok then return result end
  self:disconnect()
  -- A server may close a connection that is idle.
  if was_connected and result.kind == "lost" then return self:call(commands, bytes, patience) end
  if result.kind == "lost" and not (self.has_answered or self.access.tls) then
    result.reason = result.reason .. TRY_TLS
  end
  error(result, 0)
end

return M
