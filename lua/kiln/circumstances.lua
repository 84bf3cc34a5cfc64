-- What every request runs under: the environment, and the settings that even a hit needs. Reading
-- each of those afresh would be a sixth of a hit's time in Lua.
local config = require "kiln.config"
local core = require "kiln.core"
local scopes = require "kiln.scopes"

local M = {}

---@class kiln.Circumstances
---@field trace string?
---@field has_bundle boolean whether one is served or recorded
---@field salt string
---@field cache boolean
---@field cache_dir string
---@field watch boolean

local last ---@type kiln.Circumstances
local last_environment, last_patch, last_revision ---@type string?, table?, integer?

---@return kiln.Circumstances
local function read()
  local settings = config.values
  return {
    trace = settings.trace,
    has_bundle = (settings.bundle or settings.record) ~= nil,
    salt = settings.salt,
    cache = settings.cache,
    cache_dir = settings.cache_dir,
    watch = settings.watch,
  }
end

--- The same table, for as long as no variable or setting changes.
---@param scope? kiln.Scope the current one, if it is at hand
---@return kiln.Circumstances
function M.now(scope)
  local environment, patch = core.environment(), (scope or scopes.current()).patch
  if environment ~= last_environment or patch ~= last_patch or config.revision ~= last_revision then
    last, last_environment, last_patch, last_revision = read(), environment, patch, config.revision
  end
  return last
end

return M
