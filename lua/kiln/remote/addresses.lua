-- Parses the URL of a remote cache, and finds the file that implements its scheme. A scheme is a
-- file stores/SCHEME.lua, either in a folder of the plugin path or beside this file.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"

local M = {}

local BUILT_IN = core.prefix .. "/share/lua/5.1/kiln/remote"

---@class kiln.Address
---@field scheme string
---@field user? string
---@field password? string
---@field authority string the host and port
---@field path string with any query, and without any final slash
---@field label string the URL without its credentials or query, which is safe to show

--- Undoes a URL's percent-encoding. Returns nil for an empty text.
---@param text string?
---@return string?
function M.decode(text)
  if not text or text == "" then return nil end
  local decoded = text:gsub("%%(%x%x)", function(digits)
    return string.char(tonumber(digits, 16))
  end)
  return decoded
end

--- Everything before the last "@" counts as credentials, so that a password with a slash in it is
--- never mistaken for a path and shown. A URL with no host, such as file:///a@b, has none.
---@param text string a URL without its scheme
---@return string credentials
---@return string location
local function split_credentials(text)
  local credentials, location = text:match "^(.*)@(.*)$"
  if not credentials or text:find "^/" then return "", text end
  return credentials, location
end

--- Parses SCHEME://[USER[:PASSWORD]@]AUTHORITY[/PATH], or raises a usage error.
---@param url string
---@return kiln.Address
function M.parse(url)
  local scheme, rest = url:match "^%s*(%a%w*)://(.-)%s*$"
  if url:find "^%s*[\"']" then
    errors.raise("usage", "the setting remote has quotes in its value; remove them")
  elseif not scheme then
    errors.raise(
      "usage",
      "the setting remote must be a URL that begins like redis://, https:// or file:///"
    )
  end
  local credentials, location = split_credentials(rest)
  local user, password = credentials:match "^([^:]*):?(.*)$"
  local authority, path = location:match "^([^/?#]*)(.-)/*$"
  return {
    scheme = scheme:lower(),
    user = M.decode(user),
    password = M.decode(password),
    authority = authority,
    path = path,
    label = ("%s://%s%s"):format(scheme, authority, path:match "^[^?#]*"),
  }
end

--- Returns the path of the file that implements the remote's scheme, or raises a usage error.
---@param settings { remote: string, plugin_path: string[]? }
---@return string
function M.store_of(settings)
  local scheme = M.parse(settings.remote).scheme
  local known = {}
  for _, folder in ipairs(core.flatten { settings.plugin_path or {}, BUILT_IN }) do
    for _, file in ipairs(files.list(folder .. "/stores")) do
      local name = file:match "^(.*)%.lua$"
      if name == scheme then return folder .. "/stores/" .. file end
      if name then table.insert(known, name) end
    end
  end
  local format = "the setting remote cannot begin with %s://; %s"
  return errors.raise("usage", format, scheme, errors.suggest(scheme, known))
end

return M
