-- A remote cache in Redis or a Redis Cluster: redis(s)://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]
--
-- Each value is a string under the key kiln:KIND:NAME, and an exchange is one pipeline of commands
-- for each server. The servers' own eviction policy bounds the size.
local nodes = require "kiln.remote.redis.nodes"
local streams = require "kiln.remote.streams"

local M = { can_add = true }
M.__index = M

local DEFAULT_PORT = 6379
local PORT_MAX = 65535
local CLUSTER_ERRORS = { MOVED = true, ASK = true, TRYAGAIN = true, CLUSTERDOWN = true }
local NEEDS_PASSWORD = "; put a password in the URL or in remote_token"
-- A cluster replaces a dead node within seconds, so it is left alone only briefly at first.
local FAILOVER_SECONDS = 5

---@class kiln.RedisRequest
---@field command string[] its second word is its only key
---@field limit integer the most bytes that the value in its reply may have
---@field reply? any

--- Returns the commands that start a connection. A lone name before the URL's "@" is a password.
---@param address kiln.Address
---@param settings table
---@return string[][]
local function handshake_for(address, settings)
  if address.path:find "[?#]" then error("its URL cannot have a query", 0) end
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
  local host, digits = address.authority:match "^(.-):(%d+)$"
  host = host or address.authority
  host = host:match "^%[(.*)%]$" or host -- An IPv6 address comes in brackets.
  local port = tonumber(digits or DEFAULT_PORT) --[[@as integer]]
  if port > PORT_MAX then error("its port must be at most " .. PORT_MAX, 0) end
  local access = { host = host, handshake = handshake_for(address, settings) }
  if address.scheme == "rediss" then access.tls = streams.tls_context(settings) end
  return setmetatable({ seed = nodes.new(host, port, access) }, M)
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

--- Sends all the requests to the server in the URL, and sets their replies.
---@param requests kiln.RedisRequest[]
---@param patience kiln.Patience
---@return boolean is_cluster whether a reply shows that the server is part of a cluster
function M:ask_seed(requests, patience)
  local commands, replies = {}, {}
  local bytes = 0
  for i, request in ipairs(requests) do
    commands[i] = request.command
    bytes = bytes + request.limit
  end
  local failure = streams.run({
    function()
      replies = self.seed:call(commands, bytes, patience)
    end,
  })[1]
  if failure then error(type(failure) == "table" and failure.reason or failure, 0) end

  local is_cluster = false
  for i, request in ipairs(requests) do
    request.reply = replies[i]
    local code = nodes.error_code(replies[i])
    if CLUSTER_ERRORS[code] then is_cluster = true end
    -- After a failover, the server's name leads a new connection to the new primary.
    if code == "READONLY" then self.seed:disconnect() end
  end
  return is_cluster
end

---@param operations kiln.Operation[]
---@param patience kiln.Patience
function M:exchange(operations, patience)
  local requests = {}
  for i, operation in ipairs(operations) do
    requests[i] = { command = command_for(operation), limit = operation.limit or 0 }
  end
  if not self.cluster and self:ask_seed(requests, patience) then
    self.cluster = require("kiln.remote.redis.cluster").new(self.seed)
    self.is_sharded = true
    self.recovery_seconds = FAILOVER_SECONDS
  end
  if self.cluster then self.cluster:exchange(requests, patience) end

  for i, operation in ipairs(operations) do
    local reply = requests[i].reply
    local code = nodes.error_code(reply)
    if code then
      operation.refusal = "it says " .. code .. (code == "NOAUTH" and NEEDS_PASSWORD or "")
    elseif type(reply) == "string" and operation.verb == "get" then
      operation.answer = reply
    end
  end
end

return M
