-- redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]
local native = require "kiln.remote.native"

local M = { can_add = true }
M.__index = M

local PORT, FRAMING = 6379, 512

---@param address kiln.Address
---@param settings table
---@return kiln.RemoteStore
function M.open(address, settings)
  local host, port = address.authority:match "^(.-):(%d+)$"
  local database = address.path:match "^/0*(%d+)$"
  if address.path ~= "" and not database then error("its path must be a database's number", 0) end
  local password = address.password or settings.remote_token or address.user
  local user = (address.password or settings.remote_token) and address.user
  local greetings = { password and (user and { "AUTH", user, password } or { "AUTH", password }) }
  greetings[#greetings + 1] = database and database ~= "0" and { "SELECT", database } or nil
  host = (host or address.authority):gsub("^%[(.*)%]$", "%1")
  return setmetatable({ host = host, port = tonumber(port) or PORT, greetings = greetings }, M)
end

---@param operation kiln.Operation
---@return string[]
local function command_for(operation)
  local key = ("kiln:%s:%s"):format(operation.kind, operation.name)
  if operation.verb == "get" then return { "GET", key } end
  if operation.verb == "delete" then return { "DEL", key } end
  local command = { "SET", key, operation.value }
  if operation.seconds then
    command[4], command[5] = "PX", ("%d"):format(math.ceil(operation.seconds * 1000))
  end
  command[#command + 1] = operation.verb == "add" and "NX" or nil
  return command
end

--- A server's words may quote the command, and so its password.
---@param reply table
---@return string
local function refusal_in(reply)
  return "it says " .. (reply.error:match "^%u+" or "no")
end

--- The greetings go with the first commands only if those change nothing, lest they be carried out
--- in the wrong database.
---@param commands string[][]
---@param limits { seconds: number, silence: number, bytes: number }
---@param only_reads boolean
---@return any[]? replies
---@return string? reason
function M:send(commands, limits, only_reads)
  if self.connection then return self.connection:exchange(commands, limits) end
  local connection, reason = native.load "redis"(self.host, self.port, limits.silence)
  if not connection then error(reason, 0) end
  local all = { unpack(self.greetings) }
  for _, command in ipairs(only_reads and commands or {}) do
    all[#all + 1] = command
  end
  local replies, failure = connection:exchange(all, limits)
  for _, greeting in ipairs(replies and self.greetings or {}) do
    local reply = table.remove(replies, 1)
    if type(reply) == "table" then error(refusal_in(reply) .. " to " .. greeting[1], 0) end
  end
  self.connection = replies and connection or error(failure, 0)
  if only_reads then return replies end
  return connection:exchange(commands, limits)
end

---@param operations kiln.Operation[]
---@param patience kiln.Patience
function M:exchange(operations, patience)
  local commands, only_reads, was_connected = {}, true, self.connection ~= nil
  local limits = {
    seconds = patience.answer + patience.transfer,
    silence = patience.silence,
    bytes = FRAMING * (#self.greetings + #operations),
  }
  for i, operation in ipairs(operations) do
    commands[i], limits.bytes = command_for(operation), limits.bytes + (operation.limit or 0)
    only_reads = only_reads and operation.verb == "get"
  end
  local replies, reason = self:send(commands, limits, only_reads)
  if not replies then
    self.connection:close()
    self.connection = nil
    -- A server may close a connection that has been idle.
    if not was_connected or tostring(reason):find "answer" then error(reason, 0) end
    return self:exchange(operations, patience)
  end
  for i, operation in ipairs(operations) do
    operation.refusal = type(replies[i]) == "table" and refusal_in(replies[i]) or nil
    operation.answer = operation.verb == "get" and type(replies[i]) == "string" and replies[i]
      or nil
  end
end

return M
