-- A remote cache on an HTTP server: http(s)://[USER:PASSWORD@]HOST[:PORT][/PATH]
--
-- It uses Bazel's cache protocol, which is GET and PUT on PATH/ac/NAME and PATH/cas/NAME. The
-- protocol has no atomic add and no delete, so leases over it are only a best effort (leases.lua).
local native = require "kiln.remote.native"

local M = {}
M.__index = M

local CONNECTIONS = 32
local NO_CONTENT = 204
local NOT_FOUND = 404

--- The setting remote_token is the password if the URL has a user but no password. If the URL has
--- no user, it is a bearer token.
---@param address kiln.Address
---@param settings table
---@return kiln.RemoteStore
function M.open(address, settings)
  if address.path:find "[?#]" then error("its URL cannot have a query", 0) end
  local options = {
    user = address.user,
    password = address.password,
    authorities = settings.remote_ca,
    connections = CONNECTIONS,
  }
  if address.user then
    options.password = address.password or settings.remote_token
  else
    options.token = settings.remote_token
  end
  local new_client = native.load "http"
  local base = address.label -- This is the URL without its user and password.
  return setmetatable({ base = base, client = new_client(options) }, M)
end

--- Bazel takes both 204 and 404 for a cache miss.
---@param operation kiln.Operation
---@param response { status: integer, answer: string }
local function record_response(operation, response)
  local status = response.status
  local is_get = operation.verb == "get"
  if is_get and (status == NO_CONTENT or status == NOT_FOUND) then return end
  if status < 200 or status >= 300 then
    operation.refusal = "it says " .. status
  elseif is_get then
    operation.answer = response.answer
  end
end

---@param operations kiln.Operation[]
---@param patience kiln.Patience the timeouts
function M:exchange(operations, patience)
  local requests = {}
  for i, operation in ipairs(operations) do
    local url = ("%s/%s/%s"):format(self.base, operation.kind, operation.name)
    -- A request with a body is a PUT, and expects no content back.
    requests[i] = { url = url, body = operation.value, limit = operation.limit or 0 }
  end
  -- A connection carries one request at a time, so a large batch takes several round trips.
  local round_trips = math.ceil(#requests / CONNECTIONS)
  local seconds = patience.answer * round_trips + patience.transfer
  local ok, reason = self.client:exchange(requests, seconds, patience.silence)
  if not ok then error(reason, 0) end
  for i, operation in ipairs(operations) do
    record_response(operation, requests[i]) -- The client has added the response to the request.
  end
end

return M
