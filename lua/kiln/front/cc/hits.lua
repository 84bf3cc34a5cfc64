-- Looks an invocation of kiln-cc up, and restores its result. Most hits are served in C before Lua
-- starts, and this file serves the rest.
local config = require "kiln.base.config"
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
  if not seconds then return false end
  counters.hit(cache, seconds, is_remote)
  if is_remote then require("kiln.front.cc.explain").remember(invocation, cache, record) end
  if config.values.verbose then
    invocations.tell(cache.store:describe(record).name, is_remote and "remote hit" or "hit")
  end
  return true
end

--- Finds a valid entry under one of an invocation's keys, from the key with the fewest variables.
---@param invocation kiln.Invocation
---@param cache kiln.Cache
---@param accept? fun(record: string): boolean returns false to go on to the next key
---@return string? record
function M.find(invocation, cache, accept)
  for _, level in ipairs(invocations.LEVELS) do
    local key = invocations.key(invocation, level)
    local record = native.find(cache.store, key, invocation.variables.PATH)
    if record and (not accept or accept(record)) then return record end
  end
  return nil
end

--- Restores an invocation's result if a cache has it, and says whether it did.
---@param invocation kiln.Invocation
---@param cache kiln.Cache
---@param is_remote? boolean as for `restore`
---@return boolean
function M.serve(invocation, cache, is_remote)
  local function restore(record)
    return M.restore(invocation, cache, record, is_remote)
  end
  return M.find(invocation, cache, restore) ~= nil
end

return M
