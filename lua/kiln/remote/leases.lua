-- Leases let the nodes of a cluster build each key only once. A node takes a key's lease before it
-- builds, and the others wait for its result. The holder keeps renewing the lease, and any node may
-- take one that has expired. A lease only saves work: if a race is lost, a key is built twice.
-- Where a store has versions, each write names the version that it replaces, and no race is lost.
--
-- A lease is stored under ac/ as an index (indexes.lua), since a Bazel server accepts nothing else
-- there. The index lists the empty blob, under this path:
--
--   lease/HOLDER/EXPIRY    HOLDER is a node's random hexadecimal name.
--                          EXPIRY is in seconds since 1970.
local clients = require "kiln.remote.client"
local core = require "kiln.base.core"
local indexes = require "kiln.remote.indexes"

local M = {}

local RACE_SECONDS = 0.01 -- A rival's put may take this long to arrive, besides its round trips.
local RENEWALS = 3 -- in the life of a lease

--- The search for a key that this node may build, and what is known of its lease.
---@class kiln.LeasedLookup: kiln.RemoteLookup
---@field has_lease? boolean whether this node holds the lease
---@field holder? string the other node that holds the lease
---@field holders table<string, true> all the other nodes that have held it
---@field held_since? number when the first of those was seen
---@field lease? string the lease as last read
---@field lease_version? string|false that value's version, or false if there was no value
---@field lease_since? number when that value was first seen

---@class kiln.Leases
---@field connection kiln.Connection
---@field name string this node's name as a holder
---@field seconds number how long a lease lasts
---@field held table<string, { version: string? }> the leases that this node holds, by key
---@field renewed_at number
local Leases = {}
Leases.__index = Leases

---@param connection kiln.Connection
---@return kiln.Leases
function M.new(connection)
  return setmetatable({
    connection = connection,
    name = core.hex(core.digest(core.pid(), core.now(), core.time(), tostring {})),
    seconds = connection.settings.remote_lease,
    held = {},
    renewed_at = 0,
  }, Leases)
end

--- Returns the operation that writes this node's lease on a key.
---@param verb "put"|"add"|"delete"
---@param key string
---@param replaces? string|false as for a kiln.Operation
---@param expiry? number by default, a full term from now
---@return kiln.Operation
function Leases:write_operation(verb, key, replaces, expiry)
  local path = ("lease/%s/%.3f"):format(self.name, expiry or core.time() + self.seconds)
  return {
    verb = verb,
    kind = "ac",
    name = clients.name_of("lease", key),
    value = indexes.encode { { path = path, hash = indexes.EMPTY_HASH, size = 0 } },
    seconds = self.seconds,
    replaces = replaces,
  }
end

---@param lease string?
---@return string? holder
---@return number expiry 0 if the lease is missing or malformed
local function parse(lease)
  local blobs = indexes.decode(lease or "")
  if not (blobs and blobs[1]) then return nil, 0 end
  local holder, expiry = blobs[1].path:match "^lease/(%x+)/([%d.]+)$"
  return holder, tonumber(expiry) or 0
end

--- Records what the remote says of a lookup's lease. The holder's clock may be ahead of this
--- node's, so a lease also expires if it has stayed the same for a full term.
---@param lookup kiln.LeasedLookup
---@param lease string?
function Leases:observe(lookup, lease)
  if lease ~= lookup.lease then
    lookup.lease = lease
    lookup.lease_since = core.now()
  end
  local holder, expiry = parse(lease)
  local is_live = expiry > core.time() and core.now() - lookup.lease_since < self.seconds
  lookup.has_lease = is_live and holder == self.name
  lookup.holder = nil
  if holder and is_live and not lookup.has_lease then
    lookup.holder = holder
    lookup.holders[holder] = true
    lookup.held_since = lookup.held_since or core.now()
  end
end

--- Reads the lease and then the index of each lookup, in one exchange. A holder uploads its result
--- before it releases its lease, so in that order a finished build is not missed.
---@param lookups kiln.LeasedLookup[]
---@param should_add? boolean whether to try first to add this node's lease
function Leases:refresh(lookups, should_add)
  local operations, lease_gets, index_gets = {}, {}, {}
  for i, lookup in ipairs(lookups) do
    lease_gets[i] = clients.get_operation("lease", lookup.key)
    index_gets[i] = clients.get_operation("index", lookup.key)
    if should_add then table.insert(operations, self:write_operation("add", lookup.key)) end
    table.insert(operations, lease_gets[i])
    table.insert(operations, index_gets[i])
  end
  self.connection:exchange(operations)
  for i, lookup in ipairs(lookups) do
    lookup.index = index_gets[i].answer
    lookup.lease_version = clients.version_of(lease_gets[i])
    self:observe(lookup, lease_gets[i].answer)
  end
end

--- Takes the leases that nobody holds, where an atomic add is unavailable or met an expired lease.
--- Each lease is put, and then read back once any rival's put must have arrived too. That wait is
--- kept even where there are versions, because some servers accept a condition and ignore it.
---@param lookups kiln.LeasedLookup[]
function Leases:put_free(lookups)
  local free, puts = {}, {}
  for _, lookup in ipairs(lookups) do
    if not (lookup.has_lease or lookup.holder) then
      table.insert(free, lookup)
      table.insert(puts, self:write_operation("put", lookup.key, lookup.lease_version))
    end
  end
  if not free[1] then return end
  -- A rival that has just seen the lease free must finish its read, and then send its put.
  local read_seconds = self.connection.round_trip
  self.connection:exchange(puts)
  core.sleep(RACE_SECONDS + read_seconds + self.connection.round_trip)
  self:refresh(free)
end

--- Tries to take the lookups' leases. Their `has_lease` and `holder` then tell the result.
---@param lookups kiln.LeasedLookup[]
function Leases:acquire(lookups)
  local store = self.connection.store
  self:refresh(lookups, store and store.can_add)
  if self.connection:is_writable() then self:put_free(lookups) end
  local won = {}
  for _, lookup in ipairs(lookups) do
    self.held[lookup.key] = lookup.has_lease and { version = lookup.lease_version } or nil
    if lookup.has_lease then table.insert(won, lookup) end
  end
  -- Another server may have read an index just before the last holder uploaded and released it.
  if store and store.is_sharded then self:refresh(won) end
end

--- Gives up the leases that this node holds on these keys. A store that cannot delete is given an
--- expired lease instead.
---@param keys string[]
function Leases:release(keys)
  local operations = {}
  for _, key in ipairs(keys) do
    if self.held[key] then
      local verb = self.connection.store.can_add and "delete" or "put"
      table.insert(operations, self:write_operation(verb, key, self.held[key].version, 0))
    end
    self.held[key] = nil
  end
  self.connection:exchange(operations)
end

--- Renews this node's leases, if that is due.
---@return number seconds until the next renewal
function Leases:renew()
  local period = self.seconds / RENEWALS
  if core.now() >= self.renewed_at + period then
    local keys, puts = {}, {}
    for key, lease in pairs(self.held) do
      table.insert(keys, key)
      table.insert(puts, self:write_operation("put", key, lease.version))
    end
    self.renewed_at = core.now()
    self.connection:exchange(puts)
    for i, put in ipairs(puts) do
      if put.version then self.held[keys[i]].version = put.version end
      if put.is_outdated then self.held[keys[i]] = nil end
    end
  end
  if not next(self.held) then return math.huge end
  return self.renewed_at + period - core.now()
end

return M
