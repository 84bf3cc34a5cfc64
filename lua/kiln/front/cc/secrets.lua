-- Keeps secrets out of what kiln-cc stores. They are the values of the variables in the setting
-- secret_env, and the remote's credentials. The engine masks a secret in a log, but a hit of
-- kiln-cc must print what the command would, so a result that has a secret is not cached at all.
local config = require "kiln.base.config"
local environment = require "kiln.base.environment"

local M = {}

local CREDENTIALS = { KILN_REMOTE_TOKEN = true, KILN_REMOTE_SECRET = true }

--- Says whether a variable holds credentials for the remote.
---@param name string
---@return boolean
function M.is_credential(name)
  if not name:find "^AWS_" then return CREDENTIALS[name] == true end
  return require("kiln.remote.settings").is_s3(config.values.remote)
    and require("kiln.remote.aws").CREDENTIALS[name] == true
end

---@param invocation kiln.Invocation
---@return string[] values
---@return boolean has_named whether secret_env names any of them
local function values_in(invocation)
  local values = {}
  local has_named = false
  for name, value in pairs(invocation.variables) do
    local is_named = environment.is_secret(name)
    local has_password = name == "KILN_REMOTE" and value:find("@", 1, true)
    if value ~= "" and (is_named or has_password or M.is_credential(name)) then
      table.insert(values, value)
    end
    has_named = has_named or is_named
  end
  return values, has_named
end

--- Replaces the secrets in some texts by asterisks.
---@param invocation kiln.Invocation
---@param texts string[]
---@return string[]
function M.masked(invocation, texts)
  local values = values_in(invocation)
  local masked = {}
  for i, text in ipairs(texts) do
    masked[i] = environment.masked(text, values)
  end
  return masked
end

--- Says why secrets keep a run out of the cache, if they do.
---@param invocation kiln.Invocation
---@param run kiln.Run
---@return string? reason
function M.uncacheable_reason(invocation, run)
  local values, has_named = values_in(invocation)
  if has_named and not run.has_succeeded then
    return "a failure may be due to a secret, which is not keyed"
  end
  for _, value in ipairs(values) do
    if run.native:has_text(value) then return "the command printed or wrote a secret" end
  end
  return nil
end

return M
