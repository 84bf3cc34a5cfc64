-- The URL of a remote cache.
local errors = require "kiln.errors"

local M = {}

---@class kiln.Address
---@field scheme string
---@field user? string
---@field password? string
---@field authority string the host and port
---@field path string
---@field label string the URL without its credentials

---@param text string?
---@return string?
function M.decode(text)
  return text
      and text ~= ""
      and text:gsub("%%(%x%x)", function(digits)
        return string.char(tonumber(digits, 16))
      end)
    or nil
end

--- All before the last "@" is taken for credentials, so that no password is mistaken for a path,
--- whatever it holds.
---@param url string
---@return kiln.Address
function M.parse(url)
  local scheme, rest = url:match "^%s*(%a%w*)://(.-)%s*$"
  if not scheme then
    errors.raise(
      "usage",
      "the setting remote must be a URL that begins like redis://, https:// or file:///"
    )
  end
  local credentials, place = (rest:find "^/" and "" or rest):match "^(.*)@(.*)$"
  local user, password = (credentials or ""):match "^([^:]*):?(.*)$"
  local authority, path = (place or rest):match "^([^/]*)(.-)/*$"
  return {
    scheme = scheme:lower(),
    user = M.decode(user),
    password = M.decode(password),
    authority = authority,
    path = path,
    label = ("%s://%s%s"):format(scheme, authority, path:gsub("[?#].*", "")),
  }
end

return M
