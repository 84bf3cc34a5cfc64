-- Joins kiln-cc to a remote cache. A build without one loads none of the remote's other files.
local effects = require "kiln.front.cc.effects"
local hits = require "kiln.front.cc.hits"
local invocations = require "kiln.front.cc.invocations"
local remote_settings = require "kiln.remote.settings"

local M = {}

--- Returns the remote that is behind a cache, if there is one.
---@param invocation kiln.Invocation
---@param cache kiln.Cache a writable cache
---@return kiln.DirectRemote?
function M.select(invocation, cache)
  local remote = remote_settings.current() and require("kiln.remote.direct").select(cache)
  if not remote then return nil end
  function remote.reject_reason(archive)
    return effects.reject_reason(invocation, archive)
  end
  return remote
end

--- Restores an invocation's result if the remote has it, and says whether it did.
---@param invocation kiln.Invocation
---@param remote kiln.DirectRemote
---@return boolean
function M.serve(invocation, remote)
  local keys, pins = {}, {}
  for i, level in ipairs(invocations.LEVELS) do
    keys[i] = invocations.key(invocation, level)
    pins[i] = remote.cache.store:pin(keys[i])
  end
  local is_served = remote:import(keys, invocation.variables.PATH)
    and hits.serve(invocation, remote.cache, true)
  for _, pin in ipairs(pins) do
    pin:release()
  end
  return is_served
end

--- Has an entry uploaded, unless it is a failure.
---@param remote kiln.DirectRemote
---@param record string
function M.share(remote, record)
  local entry = remote.cache.store:describe(record)
  if entry.status == "built" then remote:share(entry.key, entry.variant) end
end

return M
