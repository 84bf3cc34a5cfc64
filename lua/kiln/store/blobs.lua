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
local NAME_MAX = 255

--- Keeps a blob as an entry, in place of any with the same key and variant.
---@param key string
---@param variant string 16 bytes that tell the blobs under one key apart
---@param details { backend: string, log: string?, seconds: number?, file: string? } fields for the
---entry, and the name of its one file
---@param blob string
---@return boolean is_stored
function M.keep(key, variant, details, blob)
  local store = caches.for_misses().store
  local pin = store:pin(key)
  local outputs = core.encode { { details.file or "text", core.hash(blob) } }
  local log = details.log or ""
  local seconds = details.seconds or 0
  local is_stored = store:keep(key, variant, details.backend, log, outputs, blob, seconds)
  caches.evict(store)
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

--- Returns the blob under a key that has only one variant, if the store has it intact.
---@param store kiln.Store
---@param key string
---@return string?
function M.read_by_key(store, key)
  local record = core.decode(store:records(key))[1]
  return record and M.read(store, record, store:describe(record))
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
      return M.read_by_key(cache.store, key)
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
  caches.evict(store)
  return is_stored
end

local pins = setmetatable({}, { __mode = "k" }) ---@type table<table, kiln.Pin[]> by owner

--- Returns the path of a file that `M.file` has kept in a cache, if it is intact.
---@param cache kiln.Cache
---@param key string
---@param name string
---@param owner? table
---@return string?
local function find_file(cache, key, name, owner)
  local store = cache.store
  local pin = store:pin(key)
  local record = core.decode(store:records(key))[1]
  local is_intact = record and store:verify(record)
  if is_intact and owner then
    pins[owner] = pins[owner] or {}
    table.insert(pins[owner], pin)
  else
    pin:release()
  end
  if not is_intact then return nil end
  store:touch(record)
  return store:describe(record).folder .. "/" .. name
end

--- Takes the digest out of any path in a text that `M.file` has given.
---@param text string
---@return string
function M.without_file_digests(text)
  if not text:find("/objects/", 1, true) then return text end
  return (text:gsub("/objects/(%x+)%-%1/", "/objects/.../"))
end

--- Says whether `M.file` has kept any file for an owner.
---@param owner table
---@return boolean
function M.has_files(owner)
  return pins[owner] ~= nil
end

--- Keeps a text as a read-only file in the cache. Its path depends only on the cache's folder, the
--- name and the text, so a file that has been evicted comes back to the same place.
---@param name string the file's name, with no folder
---@param text string its content
---@param owner? table the file is not evicted while this is reachable
---@return string? path nil if the cache cannot take the file
function M.file(name, text, owner)
  if type(name) ~= "string" or name:find "[/%z]" or name:find "^%.?%.?$" or #name > NAME_MAX then
    errors.raise("usage", "a stored file's name is a string with no folder, not '%s'", name)
  end
  if type(text) ~= "string" then errors.raise("usage", "a stored file's text is a string") end
  local key = core.digest("file", name, text)
  local path = config.values.cache and find_file(caches.current(), key, name, owner)
  if path then return path end
  local cache = caches.for_misses()
  local pin = cache.store:pin(key)
  path = find_file(cache, key, name, owner)
  if not path and M.keep(key, key, { backend = "store", file = name }, text) then
    path = find_file(cache, key, name, owner)
  end
  pin:release()
  return path
end

return M
