-- Copies to a remote cache what a local cache has and the remote lacks, and counts the results. The
-- caller chooses what to copy. This runs in a process of its own, as all use of a connection does.
local caches = require "kiln.store"
local clients = require "kiln.remote.client"
local connections = require "kiln.remote.connection"
local core = require "kiln.base.core"
local documents = require "kiln.remote.documents"
local native = require "kiln.remote.native"
local outages = require "kiln.remote.outages"

local M = {}

local BATCH_BYTES = 16 * 2 ^ 20
local BATCH_ITEMS = 256

--- The field names are those of `kiln cache push --json`, and so are public.
---@class kiln.PushCounts
---@field uploaded integer
---@field present integer how many the remote already had
---@field unshared integer how many are of a kind that is not shared
---@field failed integer

--- A text that is merged with the remote's document of the same name.
---@class kiln.PushedDocument
---@field name string
---@field merge fun(remote_text: string): string? returns nil if there is nothing to add

---@class kiln.Push
---@field connection kiln.Connection
---@field troubles string[] what has gone wrong
local Push = {}
Push.__index = Push

---@param settings table
---@return kiln.Push
function M.new(settings)
  local troubles = {}
  local connection = connections.new(settings, function(warning)
    table.insert(troubles, outages.cause(warning))
  end)
  return setmetatable({ connection = connection, troubles = troubles }, Push)
end

---@return kiln.PushCounts
function M.new_counts()
  return { uploaded = 0, present = 0, unshared = 0, failed = 0 }
end

--- Calls `action` on each batch of a list's items, with their keys pinned. It stops the process if
--- the one that waits for it has gone.
---@generic T: { key: string, bytes: number }
---@param store kiln.Store
---@param items T[]
---@param action fun(batch: T[])
local function each_batch(store, items, action)
  local batch, pins = {}, {}
  local bytes = 0
  for i, item in ipairs(items) do
    table.insert(batch, item)
    table.insert(pins, store:pin(item.key))
    bytes = bytes + item.bytes
    if i == #items or #batch == BATCH_ITEMS or bytes > BATCH_BYTES then
      local _, is_abandoned = native.receive(0)
      if is_abandoned then error("it was interrupted", 0) end
      action(batch)
      for _, pin in ipairs(pins) do
        pin:release()
      end
      batch, pins = {}, {}
      bytes = 0
    end
  end
end

---@param client kiln.RemoteClient
---@param records string[]
---@param counts kiln.PushCounts
local function upload(client, records, counts)
  local uploaded, failed = 0, #records
  if client.connection:is_writable() then
    uploaded, failed = client:export(records)
  end
  counts.uploaded = counts.uploaded + uploaded
  counts.failed = counts.failed + failed
  counts.unshared = counts.unshared + #records - uploaded - failed
end

--- Lists entries in the order for uploading. The most recently used come last, so that a full
--- remote evicts them last. A key has no more entries here than an index can list.
---@param store kiln.Store
---@param records string[]
---@return { record: string, key: string, bytes: number }[]
local function in_order(store, records)
  local items = {}
  local left_under = {} ---@type table<string, integer> by key
  for i, record in ipairs(records) do
    local entry = store:describe(record)
    local used = store:last_used(record)
    items[i] = { record = record, key = entry.key, bytes = entry.bytes, used = used }
    left_under[entry.key] = (left_under[entry.key] or 0) + 1
  end
  table.sort(items, function(a, b)
    if a.used ~= b.used then return a.used < b.used end
    return a.record < b.record
  end)
  local chosen = {}
  for _, item in ipairs(items) do
    if left_under[item.key] <= clients.VARIANTS_MAX then table.insert(chosen, item) end
    left_under[item.key] = left_under[item.key] - 1
  end
  return chosen
end

--- Uploads those of some entries that the remote lacks.
---@param store kiln.Store
---@param records string[]
---@param counts kiln.PushCounts is added to
function Push:entries(store, records, counts)
  local client = clients.new(self.connection, store)
  local items = in_order(store, records)
  counts.unshared = counts.unshared + #records - #items
  each_batch(store, items, function(batch)
    local candidates = {}
    for i, item in ipairs(batch) do
      candidates[i] = item.record
    end
    local lacking = client:lacking(candidates)
    counts.present = counts.present + #batch - #lacking
    upload(client, lacking, counts)
  end)
end

--- Merges texts into the remote's documents.
---@param list kiln.PushedDocument[]
---@param counts kiln.PushCounts is added to
function Push:documents(list, counts)
  local store = caches.for_misses().store
  local client = clients.new(self.connection, store)
  local lookups = {}
  for i, document in ipairs(list) do
    local key = documents.key(document.name)
    lookups[i] = { key = key, bytes = 0, search_path = "", seen = {}, merge = document.merge }
  end
  each_batch(store, lookups, function(batch)
    local start = core.now()
    client:get_indexes(batch)
    for _, lookup in ipairs(client:import(batch)) do
      lookup.text = documents.read(store, lookup.key)
    end
    -- A document that an outage kept from being read must not be replaced.
    if self.connection.down_until > start then
      counts.failed = counts.failed + #batch
      return
    end
    local records = {}
    for _, lookup in ipairs(batch) do
      local text = lookup.merge(lookup.text or "")
      if not text then
        counts.present = counts.present + 1
      elseif documents.keep(lookup.key, text) then
        table.insert(records, core.decode(store:records(lookup.key))[1])
      else
        counts.failed = counts.failed + 1
      end
      lookup.text = nil
    end
    upload(client, records, counts)
  end)
end

return M
