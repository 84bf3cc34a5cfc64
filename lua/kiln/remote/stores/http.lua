-- A remote cache on an HTTP server: http(s)://[USER:PASSWORD@]HOST[:PORT][/PATH]
--
-- It uses Bazel's cache protocol, which is GET, HEAD and PUT on PATH/ac/NAME and PATH/cas/NAME. The
-- protocol has no conditional write and no delete, so leases over it are only a best effort
-- (leases.lua).
local certificates = require "kiln.remote.certificates"
local http = require "kiln.remote.http"

local M = { checks_blobs = true }
M.__index = M

local NO_CONTENT = 204
local NOT_FOUND = 404

--- The setting remote_token is the password if the URL has a user but no password. If the URL has
--- no user, it is a bearer token.
---@param address kiln.Address
---@param settings table
---@return kiln.RemoteStore
function M.open(address, settings)
  if address.path:find "[?#]" then error("its URL cannot have a query", 0) end
  local options = address.scheme == "https" and certificates.options(settings) or {} ---@type table
  options.user = address.user
  if address.user then
    options.password = address.password or settings.remote_token
  elseif settings.remote_token then
    -- libcurl puts the token in a header as it is, where a line break would end the headers early.
    options.token = settings.remote_token:match "^%s*(.-)%s*$"
    if options.token:find "%c" then error("remote_token has a line break in it", 0) end
  end
  local base = address.label -- This is the URL without its user and password.
  return setmetatable({ base = base, client = http.new(options) }, M)
end

---@param operation kiln.Operation
---@return kiln.HttpRequest
function M:request(operation)
  return http.request(self.base, operation)
end

--- Bazel takes both 204 and 404 for a cache miss. It never sends HEAD, which a server may reject.
---@param operation kiln.Operation
---@param response kiln.HttpRequest
function M.record(_, operation, response)
  local status = response.status
  local is_get = operation.verb == "get"
  if is_get and (status == NO_CONTENT or status == NOT_FOUND) then return end
  if not http.is_success(response) then
    if operation.is_probe then return end
    operation.refusal = "it says " .. status
  elseif is_get then
    operation.answer = response.answer
  end
end

---@param operations kiln.Operation[]
---@param patience kiln.Patience the timeouts
function M:exchange(operations, patience)
  self.client:exchange(self, operations, patience)
end

return M
