-- Fetching keys' records from the index. A transaction costs more than the rest of a lookup, and a
-- request needs to know at once only whether it has an entry. So a process that looks up a fair
-- share of the index reads all its keys, and then fetches the records of a whole batch together.
local core = require "kiln.core"

local M = {}

local FIRST_CENSUS, GROWTH, KEYS_PER_LOOKUP = 8, 4, 50

---@class kiln.Lookups
---@field store kiln.Store
---@field count integer
---@field next_census integer
---@field known table<string, true> keys that have had entries
---@field deferred string[]
---@field fetched table<string, string>
local Lookups = {}
Lookups.__index = Lookups

---@param store kiln.Store
---@return kiln.Lookups
function M.new(store)
  local self = { store = store, count = 0, next_census = FIRST_CENSUS }
  self.known, self.deferred, self.fetched = {}, {}, {}
  return setmetatable(self, Lookups)
end

function Lookups:take_census()
  self.next_census = self.count * GROWTH
  if select(2, self.store:totals()) > self.count * KEYS_PER_LOOKUP then return end
  for _, key in ipairs(core.decode(self.store:keys())) do
    self.known[key] = true
  end
end

--- A key's records; or nil if it has some, which `later` gives once the batch has begun.
---@param key string
---@return string?
function Lookups:now(key)
  if self.known[key] then
    self.deferred[#self.deferred + 1], self.known[key] = key, nil
    return nil
  end
  local records = self.store:records(key)
  self.count = self.count + (records ~= "" and 1 or 0)
  if self.count == self.next_census then self:take_census() end
  return records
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
