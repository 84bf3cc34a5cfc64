-- Does a store's operations as HTTP requests, many at once, and repeats those that a busy server
-- turns away. The stores for http:// and s3:// each supply a protocol, which makes the request for
-- an operation and reads the response.
local core = require "kiln.base.core"
local native = require "kiln.remote.native"

local M = {}

-- Without HTTP/2, a connection carries one request at a time, so a large batch needs many to be
-- quick. A server that a whole cluster uses may not have that many to give, and hangs up on some.
local CONNECTIONS_MAX = 128
local TLS_CONNECTIONS_MAX = 32 -- More handshakes would take longer than the round trips they save.
local STREAMS_MAX = 100 -- libcurl opens a further HTTP/2 connection for each request beyond these.
local CONNECTIONS_MIN = 8
local CONNECTIONS_DIVISOR = 4 -- The limit is divided by this after a crowded attempt has failed.
local REQUESTS_PER_TIMEOUT = 32 -- A server gets the time of a round trip for each so many requests.
local ATTEMPTS_MAX = 6
local FIRST_PAUSE_SECONDS = 0.05 -- The pause before a repeat is random, up to a bound that doubles.
local IS_BUSY = { [429] = true, [500] = true, [502] = true, [503] = true, [504] = true }

--- core/lua/http/http.c describes the fields. Those from `status` on are the response.
---@class kiln.HttpRequest
---@field method "GET"|"HEAD"|"PUT"
---@field url string
---@field headers string[]
---@field limit integer
---@field body? string
---@field scope? string
---@field key? string
---@field secret? string
---@field status integer
---@field answer string
---@field head string
---@field failure? string

---@class kiln.HttpProtocol
---@field request fun(self: any, operation: kiln.Operation): kiln.HttpRequest
---@field record fun(self: any, operation: kiln.Operation, response: kiln.HttpRequest): boolean?
---Sets the operation's result, and says whether another attempt may do better.

---@class kiln.HttpClient
---@field native any
---@field connections integer the most that it opens
local Client = {}
Client.__index = Client

---@param options table as core/lua/http/http.c describes them
---@return kiln.HttpClient
function M.new(options)
  local new_client = native.load "http"
  return setmetatable({ native = new_client(options), connections = CONNECTIONS_MAX }, Client)
end

--- Returns the plain request for an operation, whose value is at BASE/KIND/NAME.
---@param base string
---@param operation kiln.Operation a get or a put
---@return kiln.HttpRequest
function M.request(base, operation)
  local request = {
    method = operation.is_probe and "HEAD" or "GET",
    url = ("%s/%s/%s"):format(base, operation.kind, operation.name),
    headers = {},
    limit = operation.limit or 0,
  }
  if operation.value then
    request.method = "PUT"
    request.body = operation.value
    request.headers[1] = "Content-Type: application/octet-stream"
  end
  return request --[[@as kiln.HttpRequest]]
end

---@param response kiln.HttpRequest
---@return boolean
function M.is_success(response)
  return response.status >= 200 and response.status < 300
end

--- Returns the value of one of a response's headers.
---@param response kiln.HttpRequest
---@param name string in lower case
---@return string?
function M.field(response, name)
  for each, value in response.head:gmatch "\n([%w-]+):[ \t]*([^\r\n]*)" do
    if each:lower() == name then return value:match "^.*%S" end
  end
  return nil
end

--- Sends requests and sets their responses, or raises a string.
---@param requests kiln.HttpRequest[]
---@param deadline number
---@param silence number
function Client:send(requests, deadline, silence)
  local width = #requests
  if requests[1].url:find "^https:" then
    self.connections = math.min(self.connections, TLS_CONNECTIONS_MAX)
    width = STREAMS_MAX
  end
  for first = 1, #requests, width do
    local some = { unpack(requests, first, math.min(first + width - 1, #requests)) }
    local ok, reason = self.native:exchange(some, deadline - core.now(), silence, self.connections)
    if not ok then error(reason, 0) end
  end
end

--- Makes one attempt at each operation.
---@param protocol kiln.HttpProtocol
---@param operations kiln.Operation[]
---@param deadline number
---@param silence number
---@return kiln.Operation[] unsettled those that are worth another attempt
---@return string? failure how the server hung up on one of those, if it did
function Client:attempt(protocol, operations, deadline, silence)
  local requests = {}
  for i, operation in ipairs(operations) do
    operation.refusal = nil
    operation.is_outdated = nil
    requests[i] = protocol:request(operation)
  end
  if requests[1] then self:send(requests, deadline, silence) end
  local unsettled = {}
  local failure
  for i, response in ipairs(requests) do
    failure = failure or response.failure
    local should_repeat = response.failure or protocol:record(operations[i], response)
    if should_repeat or IS_BUSY[response.status] then table.insert(unsettled, operations[i]) end
  end
  local fewer = math.max(self.connections / CONNECTIONS_DIVISOR, CONNECTIONS_MIN)
  if failure and #requests > fewer then self.connections = fewer end
  return unsettled, failure
end

--- Does the operations, or raises a string. One that the server keeps refusing keeps its refusal.
---@param protocol kiln.HttpProtocol
---@param operations kiln.Operation[]
---@param patience kiln.Patience the timeouts
function Client:exchange(protocol, operations, patience)
  local round_trips = math.ceil(#operations / REQUESTS_PER_TIMEOUT)
  local deadline = core.now() + patience.answer * round_trips + patience.transfer
  local failure
  for attempt = 1, ATTEMPTS_MAX do
    operations, failure = self:attempt(protocol, operations, deadline, patience.silence)
    local longest_pause = FIRST_PAUSE_SECONDS * 2 ^ (attempt - 1)
    local has_time = attempt < ATTEMPTS_MAX and core.now() + 2 * longest_pause < deadline
    if not (operations[1] and has_time) then break end
    core.sleep(math.random() * longest_pause)
  end
  if failure then error(failure, 0) end
end

return M
