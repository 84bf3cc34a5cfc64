-- A blob is a string that Lua keeps in the cache without running a job, such as a memo's value or
-- one of kiln.store's. Blobs are evicted like any other entry.
local caches = require "kiln.store"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"

local M = {}

-- The index holds a value of kiln.store in one of two forms. A short value is INLINE followed by
-- its bytes. A longer one would slow the index down, so it is an entry, and the index has IN_ENTRY.
local INLINE_MAX = 1024
local INLINE = "="
local IN_ENTRY = "@"

--- Keeps a blob as an entry, in place of any with the same key and variant.
---@param key string
---@param variant string 16 bytes that tell the blobs under one key apart
---@param details { backend: string, log: string?, seconds: number? } fields for the entry
---@param blob string
---@return boolean is_stored
function M.keep(key, variant, details, blob)
  local store = caches.for_misses().store
  local pin = store:pin(key)
  local outputs = core.encode { { "text", core.hash(blob) } }
  local log = details.log or ""
  local seconds = details.seconds or 0
  local is_stored = store:keep(key, variant, details.backend, log, outputs, blob, seconds)
  store:keep_within(config.values.max_size, config.values.max_entries)
  pin:release()
  return is_stored
end

--- Returns the blob in an entry, unless it is damaged or has just been replaced.
---@param store kiln.Store
---@param record string
---@param entry kiln.Entry the record, decoded
---@return string?
function M.read(store, record, entry)
  local name, digest = unpack(core.decode(entry.outputs)[1])
  local blob = files.read(entry.folder .. "/" .. name, entry.bytes)
  if not blob or core.hash(blob) ~= digest then return nil end
  store:touch(record)
  return blob
end

---@param name any
---@return string
local function key_of(name)
  if type(name) ~= "string" then errors.raise("usage", "a stored value's name is a string") end
  return core.digest("store", name)
end

--- Returns a value that `put` stored, unless it has been evicted.
---@param name string
---@return string?
function M.get(name)
  local key = key_of(name)
  for _, cache in ipairs(caches.readable()) do
    local stored = cache.store:get(key)
    if stored == IN_ENTRY then
      local record = core.decode(cache.store:records(key))[1]
      return record and M.read(cache.store, record, cache.store:describe(record))
    elseif stored then
      return stored:sub(#INLINE + 1)
    end
  end
  return nil
end

--- Keeps a string in the cache, for this process and others.
---@param name string any string; a later value replaces an earlier one of the same name
---@param value string
---@return boolean is_stored
function M.put(name, value)
  local key = key_of(name)
  if type(value) ~= "string" then errors.raise("usage", "a stored value is a string") end
  local is_long = #value > INLINE_MAX
  if is_long and not M.keep(key, key, { backend = "store" }, value) then return false end
  local store = caches.for_misses().store
  local is_stored = store:put(key, is_long and IN_ENTRY or INLINE .. value)
  store:keep_within(config.values.max_size, config.values.max_entries)
  return is_stored
end

return M
