-- Texts that Lua keeps in the cache by itself, with no job: kiln.store's values, and memos.
local caches = require "kiln.store"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"

local M = {}

-- A short value stands in the index. A longer one is an entry.
local SHORT, INLINE, ELSEWHERE = 1024, "=", "@"

--- Keeps a text as an entry, in place of any with the same key and variant.
---@param key string
---@param variant string
---@param details { backend: string, log: string?, seconds: number? }
---@param text string
---@return boolean stored
function M.keep(key, variant, details, text)
  local store, settings = caches.for_misses().store, config.values
  local hold, outputs = store:hold(key), core.encode { { "text", core.hash(text) } }
  local backend, log, seconds = details.backend, details.log or "", details.seconds or 0
  local ok = store:keep(key, variant, backend, log, outputs, text, seconds)
  store:keep_within(settings.max_size, settings.max_entries)
  hold:release()
  return ok
end

--- The text of such an entry, unless it is damaged or has just been replaced.
---@param store kiln.Store
---@param record string
---@param entry kiln.Entry
---@return string?
function M.read(store, record, entry)
  local text = files.read(entry.folder .. "/text", entry.bytes)
  if not text or core.hash(text) ~= core.decode(entry.outputs)[1][2] then return nil end
  store:touch(record)
  return text
end

---@param name any
---@return string
local function key_of(name)
  if type(name) ~= "string" then errors.raise("usage", "a stored value's name is a string") end
  return core.digest("store", name)
end

--- A value that `put` stored, unless it has been evicted.
---@param name string
---@return string?
function M.get(name)
  local key = key_of(name)
  for _, cache in ipairs(caches.readable()) do
    local stored = cache.store:get(key)
    if stored and stored ~= ELSEWHERE then return stored:sub(2) end
    local record = stored and core.decode(cache.store:records(key))[1]
    if stored then return record and M.read(cache.store, record, cache.store:describe(record)) end
  end
  return nil
end

--- Keeps a string in the cache, for this process and others.
---@param name string
---@param value string
---@return boolean stored
function M.put(name, value)
  local key = key_of(name)
  if type(value) ~= "string" then errors.raise("usage", "a stored value is a string") end
  local is_elsewhere = #value > SHORT
  if is_elsewhere and not M.keep(key, key, { backend = "store" }, value) then return false end
  local store = caches.for_misses().store
  local is_stored = store:put(key, is_elsewhere and ELSEWHERE or INLINE .. value)
  store:keep_within(config.values.max_size, config.values.max_entries)
  return is_stored
end

return M
