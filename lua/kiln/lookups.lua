-- Fetching keys' records from the index. A transaction costs more than the rest of a lookup, and a
-- request needs to know at once only if it has no entry, so that its build can start. So keys that
-- are likely to have one are looked up together, when their batch begins.
local core = require "kiln.core"

local M = {}

---@class kiln.Lookups
---@field store kiln.Store
---@field deferred string[]
---@field fetched table<string, string>
local Lookups = {}
Lookups.__index = Lookups

---@param store kiln.Store
---@return kiln.Lookups
function M.new(store)
  return setmetatable({ store = store, deferred = {}, fetched = {} }, Lookups)
end

--- A key's records; or nil, if `later` is to give them once the batch has begun.
---@param key string
---@return string?
function Lookups:now(key)
  if not self.store:likely_has(key) then return self.store:records(key) end
  self.deferred[#self.deferred + 1] = key
  return nil
end

function Lookups:begin_batch()
  local keys = self.deferred
  self.deferred, self.fetched = {}, {}
  for i, records in
    ipairs(keys[1] and core.decode(self.store:records_of(core.encode(keys))) or keys)
  do
    self.fetched[keys[i]] = records ~= "" and records or nil
  end
end

---@param key string
---@return string
function Lookups:later(key)
  return self.fetched[key] or self.store:records(key)
end

return M
