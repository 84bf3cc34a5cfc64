-- A context is a snapshot of the environment and of the settings that even a cache hit needs.
-- Requests share one context until a variable or a setting changes, so whatever is derived from
-- those can be reused for as long as the context is the same table.
local config = require "kiln.base.config"
local scopes = require "kiln.base.scopes"

local M = {}

--- The fields from `trace` on are the settings of those names.
---@class kiln.Context
---@field environment string all variables, each ended by a NUL
---@field patch table? the settings that the scope has patched
---@field revision integer counts the changes to the settings
---@field trace string?
---@field compile_commands string?
---@field verbose boolean
---@field keep_scratch string? nil where compiling is forbidden
---@field salt string
---@field cache boolean
---@field cache_dir string
---@field watch boolean

local last = {} ---@type any

---@param environment string
---@param patch table?
---@return kiln.Context
local function take_snapshot(environment, patch)
  local settings = config.values
  local keep_scratch = settings.keep_scratch
  if keep_scratch and settings.compile == "never" then keep_scratch = nil end
  return {
    environment = environment,
    patch = patch,
    revision = config.revision,
    trace = settings.trace,
    compile_commands = settings.compile_commands,
    verbose = settings.verbose,
    keep_scratch = keep_scratch,
    salt = settings.salt,
    cache = settings.cache,
    cache_dir = settings.cache_dir,
    watch = settings.watch,
  }
end

--- Returns the current context.
---@param scope? kiln.Scope the current scope, if the caller has it at hand
---@return kiln.Context
function M.current(scope)
  scope = scope or scopes.current()
  local environment = scopes.environment(scope)
  local patch = scope.patch
  if environment ~= last.environment or patch ~= last.patch or config.revision ~= last.revision then
    last = take_snapshot(environment, patch)
  end
  return last
end

return M
