-- Leases, so that a fleet builds each key once. One is an index that lists the empty blob as
-- "lease/HOLDER/EXPIRY". Its holder keeps renewing it; anyone may take one that has run out.
local core = require "kiln.base.core"
local indexes = require "kiln.remote.indexes"
local native = require "kiln.remote.native"
local shelves = require "kiln.remote.client"

local M = {}

local EMPTY = native.sha256 ""
local SETTLE_SECONDS = 0.01

--- A want that may be built here.
---@class kiln.Claim: kiln.Want
---@field holder? string who else has its lease
---@field holders table<string, true> all who have had it
---@field held_since? number when the first of them was seen
---@field lease? string that lease's text
---@field lease_since? number when that was first seen
---@field is_ours? boolean

---@class kiln.Leases
---@field link kiln.Link
---@field name string
---@field seconds number
---@field held table<string, true> keys
---@field renewed number
local Leases = {}
Leases.__index = Leases

---@param link kiln.Link
---@return kiln.Leases
function M.new(link)
  local name = core.hex(core.digest(core.pid(), core.now(), core.time(), tostring {}))
  return setmetatable(
    { link = link, name = name, seconds = link.settings.remote_lease, held = {}, renewed = 0 },
    Leases
  )
end

---@param verb string
---@param key string
---@param expiry number
---@return kiln.Operation
function Leases:writer(verb, key, expiry)
  local value = indexes.encode {
    { path = ("lease/%s/%.3f"):format(self.name, expiry), hash = EMPTY, size = 0 },
  }
  return {
    verb = verb,
    kind = "ac",
    name = shelves.getter("lease", key).name,
    value = value,
    seconds = self.seconds,
  }
end

--- A holder's clock may be ahead of this one's, so a lease that stays the same runs out too.
---@param claim kiln.Claim
---@param text string?
function Leases:read(claim, text)
  local blob = (indexes.decode(text or "") or {})[1]
  local holder, expiry = (blob and blob.path or ""):match "^lease/(%x+)/([%d.]+)$"
  if text ~= claim.lease then
    claim.lease, claim.lease_since = text, core.now()
  end
  local is_live = (tonumber(expiry) or 0) > core.time()
    and core.now() - claim.lease_since < self.seconds
  claim.is_ours, claim.holder = is_live and holder == self.name, nil
  if not is_live or claim.is_ours then return end
  claim.holder, claim.holders[holder] = holder, true
  claim.held_since = claim.held_since or core.now()
end

--- Learns who holds each lease, and then what each index has; perhaps after trying for the lease.
---@param claims kiln.Claim[]
---@param verb? string
function Leases:survey(claims, verb)
  local operations, leases, found = {}, {}, {}
  for i, claim in ipairs(claims) do
    leases[i], found[i] = shelves.getter("lease", claim.key), shelves.getter("index", claim.key)
    operations[#operations + 1] = verb and self:writer(verb, claim.key, core.time() + self.seconds)
    operations[#operations + 1] = leases[i]
    operations[#operations + 1] = found[i]
  end
  self.link:exchange(operations)
  for i, claim in ipairs(claims) do
    claim.index = found[i].answer
    self:read(claim, leases[i].answer)
  end
end

--- Tries for some leases. Where none can be added in one step, it is put, and read back once any
--- rival's put must have arrived too. The worst that a race can do is have a key built twice.
---@param claims kiln.Claim[]
function Leases:claim(claims)
  local free, puts = {}, {}
  self:survey(claims, self.link.store and self.link.store.can_add and "add" or nil)
  for _, claim in ipairs(self.link:is_writable() and claims or {}) do
    if not (claim.is_ours or claim.holder) then
      free[#free + 1], puts[#puts + 1] =
        claim, self:writer("put", claim.key, core.time() + self.seconds)
    end
  end
  if free[1] then
    self.link:exchange(puts)
    core.sleep(SETTLE_SECONDS + self.link.round_trip)
    self:survey(free)
  end
  for _, claim in ipairs(claims) do
    self.held[claim.key] = claim.is_ours or nil
  end
end

---@param keys string[]
function Leases:release(keys)
  local operations = {}
  for _, key in ipairs(keys) do
    if self.held[key] then
      operations[#operations + 1] =
        self:writer(self.link.store.can_add and "delete" or "put", key, 0)
    end
    self.held[key] = nil
  end
  self.link:exchange(operations)
end

--- Renews them if that is due, and returns the seconds until it next is.
---@return number
function Leases:renew()
  local period, operations = self.seconds / 3, {}
  if core.now() >= self.renewed + period then
    for key in pairs(self.held) do
      operations[#operations + 1] = self:writer("put", key, core.time() + self.seconds)
    end
    self.renewed = core.now()
    self.link:exchange(operations)
  end
  return next(self.held) and self.renewed + period - core.now() or math.huge
end

return M
