-- Looks an invocation of kiln-cc up, and restores its result. A build runs this file for every
-- command, so it loads as little as it can.
local counters = require "kiln.store.counters"
local invocations = require "kiln.front.cc.invocations"
local native = require "kiln.front.cc.native"

local M = {}

--- Restores an entry, and says whether it could.
---@param invocation kiln.Invocation
---@param cache kiln.Cache
---@param record string
---@param is_remote? boolean whether the entry has just come from a remote cache
---@return boolean
function M.restore(invocation, cache, record, is_remote)
  local seconds = native.restore(cache.store, record, invocation.folder)
  if seconds then counters.hit(cache, seconds, is_remote or false) end
  return seconds ~= nil
end

--- Restores an invocation's result if a cache has it, and says whether it did.
---@param invocation kiln.Invocation
---@param cache kiln.Cache
---@return boolean
function M.serve(invocation, cache)
  for _, level in ipairs(invocations.LEVELS) do
    local key = invocations.key(invocation, level)
    local record = native.find(cache.store, key, invocation.variables.PATH)
    if record and M.restore(invocation, cache, record) then return true end
  end
  return false
end

return M
