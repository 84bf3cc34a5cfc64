-- What every request runs under: the environment, and the settings that even a hit needs. Reading
-- each of those afresh would be a seventh of the Lua that a hit runs.
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local scopes = require "kiln.base.scopes"

local M = {}

---@class kiln.Circumstances
---@field environment string
---@field patch table?
---@field revision integer
---@field trace string?
---@field has_bundle boolean whether one is served or recorded
---@field salt string
---@field cache boolean
---@field cache_dir string
---@field watch boolean

local last = {} ---@type any

---@param environment string
---@param patch table?
---@return kiln.Circumstances
local function read(environment, patch)
  local settings = config.values
  return {
    environment = environment,
    patch = patch,
    revision = config.revision,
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
  if environment ~= last.environment or patch ~= last.patch or config.revision ~= last.revision then
    last = read(environment, patch)
  end
  return last
end

return M
