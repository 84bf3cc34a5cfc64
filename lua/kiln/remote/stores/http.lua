-- http(s)://[USER:PASSWORD@]HOST[:PORT][/PATH]: Bazel's cache protocol. It cannot add or delete.
local native = require "kiln.remote.native"

local M = {}
M.__index = M

local NO_CONTENT, NOT_FOUND, CONNECTIONS = 204, 404, 32

---@param address kiln.Address
---@param settings table
---@return kiln.RemoteStore
function M.open(address, settings)
  if address.path:find "[?#]" then error("its URL cannot have a query", 0) end
  local client = native.load "http" {
    user = address.user,
    password = address.password or address.user and settings.remote_token,
    token = not address.user and settings.remote_token or nil,
    authorities = settings.remote_ca,
    connections = CONNECTIONS,
  }
  return setmetatable({ base = address.label, client = client }, M)
end

--- A connection carries one request at a time, so many requests take several round trips.
---@param operations kiln.Operation[]
---@param patience kiln.Patience
function M:exchange(operations, patience)
  local requests = {}
  for i, operation in ipairs(operations) do
    local url = ("%s/%s/%s"):format(self.base, operation.kind, operation.name)
    requests[i] = { url = url, body = operation.value, limit = operation.limit or 0 }
  end
  local seconds = patience.answer * math.ceil(#requests / CONNECTIONS) + patience.transfer
  local ok, reason = self.client:exchange(requests, seconds, patience.silence)
  if not ok then error(reason, 0) end
  for i, operation in ipairs(operations) do
    local status, is_get = requests[i].status, operation.verb == "get"
    local is_done = status >= 200 and status < 300
    -- Bazel takes either status for a miss.
    operation.answer = is_get and is_done and status ~= NO_CONTENT and requests[i].answer or nil
    operation.refusal = not (is_done or is_get and status == NOT_FOUND) and "it says " .. status
      or nil
  end
end

return M
