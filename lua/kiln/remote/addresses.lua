-- The URL of a remote cache, and the store that serves it.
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

--- The file of the store that the remote's scheme names.
---@param settings { remote: string, plugin_path: string[]? }
---@return string
function M.store_of(settings)
  local scheme, known = M.parse(settings.remote).scheme, {}
  for _, folder in ipairs(core.flatten { settings.plugin_path or {}, BUILT_IN }) do
    for _, file in ipairs(files.list(folder .. "/stores")) do
      if file == scheme .. ".lua" then return folder .. "/stores/" .. file end
      known[#known + 1] = file:match "^(.*)%.lua$"
    end
  end
  local format = "the setting remote cannot begin with %s://; %s"
  return errors.raise("usage", format, scheme, errors.suggest(scheme, known))
end

return M
