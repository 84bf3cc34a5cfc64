-- Says which remote cache a process is to use, and with which settings.
local caches = require "kiln.store"
local config = require "kiln.base.config"
local environment = require "kiln.base.environment"

local M = {}

-- A connection has these settings, together with the URL.
local NAMES = {
  "remote_read_only",
  "remote_token",
  "remote_secret",
  "remote_ca",
  "remote_cert",
  "remote_key",
  "remote_timeout",
  "remote_lease",
  "max_size",
  "max_entries",
  "plugin_path",
}

--- Says whether a remote's URL is that of a bucket, which also takes settings from AWS's variables.
---@param url string?
---@return boolean
function M.is_s3(url)
  return url ~= nil and url:find "^%s*[sS]3://" ~= nil
end

--- Returns the current remote's settings, if there is a remote. A kiln inside another kiln's step
--- has none, because using a socket would make that step uncacheable.
---@return table?
function M.current()
  if not config.values.cache or environment.depth > 0 then return nil end
  local url = config.values.remote or caches.shared_folder()
  if not url or url == "" then return nil end
  local settings = { remote = url }
  for _, name in ipairs(NAMES) do
    if config.values[name] ~= "" then settings[name] = config.values[name] end
  end
  if M.is_s3(url) then settings.aws = require("kiln.remote.aws").variables() end
  return settings
end

return M
