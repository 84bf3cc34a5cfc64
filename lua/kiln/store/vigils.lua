-- Asking again: a key that keeps hitting by itself is checked with a stat of each input, and
-- without the index. A batch is not, since it shares the work of one snapshot.
local M = {}

local KEYS_MAX = 256

---@class kiln.Vigil
---@field cache kiln.Cache
---@field record string
---@field conditions string all else that the entry was chosen under
---@field signs string as in core/deps/vigil.h

local vigils, count = {}, 0 ---@type table<string, kiln.Vigil|true>, integer

---@param cache kiln.Cache
---@param key string
---@return kiln.Vigil?
function M.of(cache, key)
  local vigil = vigils[key]
  return vigil ~= true and vigil and vigil.cache == cache and vigil or nil
end

--- The record that a vigil is for, if that stands.
---@param vigil kiln.Vigil
---@param conditions string
---@return string?
function M.check(vigil, conditions)
  local store = vigil.cache.store
  if vigil.conditions ~= conditions or not store:vigil_stands(vigil.signs) then return nil end
  if not store:verify(vigil.record) then return nil end
  store:touch(vigil.record)
  return vigil.record
end

--- Notes a hit that had a snapshot to itself. Most keys are asked for once, and get no vigil.
---@param cache kiln.Cache
---@param key string
---@param record string
---@param conditions string
function M.note(cache, key, record, conditions)
  local signs = vigils[key] and cache.store:vigil()
  if not vigils[key] then count = count + 1 end
  if count > KEYS_MAX then
    vigils, count = {}, 1
  end
  vigils[key] = not signs
    or {
      cache = cache,
      record = record,
      conditions = conditions,
      signs = signs,
    }
end

return M
