-- The remote cache client copies entries between the local store and a remote one. The layout is
-- that of Bazel's remote cache, so that existing servers accept it:
--
--   cas/HASH   a blob, compressed with zstd. HASH is the SHA-256 of the compressed bytes.
--   ac/NAME    the index of a key (indexes.lua). NAME is the SHA-256 of "kiln 1 index KEY".
--
-- An index lists the key's variants, the newest first. Each variant is these items:
--
--   VARIANT/crate[-SIGNATURE]   the result archive, which holds the entry and its outputs
--   VARIANT/facts-N             each of its manifests, counted from 1
--
-- The manifests are separate blobs because they are small and many entries share them. A node
-- downloads them first, and downloads the archive only if its own files match the manifests. With
-- the setting remote_secret, SIGNATURE is an HMAC of the key, the variant and all these hashes.
--
-- A remote may hold anything, so every size is bounded and every hash is verified.
local core = require "kiln.base.core"
local indexes = require "kiln.remote.indexes"
local native = require "kiln.remote.native"

local M = {}

local FORMAT = "kiln 1 "
local VARIANTS_MAX = 8 -- in an index
local MANIFESTS_MAX = 8 -- of a variant
local MANIFESTS_KEPT = 256 -- in memory, to spare downloading them again
local INDEX_BYTES_MAX = 2 ^ 16
local MANIFEST_BYTES_MAX = 2 ^ 24
local ARCHIVE_BYTES_MAX = 2 ^ 29
local DOWNLOAD_BYTES = 2 ^ 24 -- About this much is downloaded before it is processed.
local JUNK = "holds junk, which is passed over"

---@class kiln.RemoteVariant
---@field name string the variant's digest, in hexadecimal
---@field archive kiln.RemoteBlob
---@field manifests kiln.RemoteBlob[]

--- The search for one key in the remote.
---@class kiln.RemoteLookup
---@field key string
---@field search_path string the PATH that the job's steps would get
---@field checkout? string where entries are to be valid, in place of their own checkouts
---@field index? string the key's index, as last read from the remote
---@field seen table<string, true> the hashes of the archives that have been considered already

---@class kiln.RemoteClient
---@field connection kiln.Connection
---@field store kiln.Store
---@field manifests table<string, string> those that have been downloaded, by their blobs' hashes
---@field manifest_count integer
---@field objection? fun(archive: string): string? says what is wrong with an archive, if anything
local Client = {}
Client.__index = Client

---@param connection kiln.Connection
---@param store kiln.Store the local store
---@return kiln.RemoteClient
function M.new(connection, store)
  local client = { connection = connection, store = store, manifests = {}, manifest_count = 0 }
  return setmetatable(client, Client)
end

--- Returns the name under ac/ of a key's index or lease.
---@param what "index"|"lease"
---@param key string the 16-byte cache key
---@return string
function M.name_of(what, key)
  return native.sha256(FORMAT .. what .. " " .. core.hex(key))
end

--- Returns the operation that gets a key's index or lease.
---@param what "index"|"lease"
---@param key string the 16-byte cache key
---@return kiln.Operation
function M.get_operation(what, key)
  return { verb = "get", kind = "ac", name = M.name_of(what, key), limit = INDEX_BYTES_MAX }
end

--- Returns the path under which an index lists a variant's archive. It includes any signature.
---@param key string
---@param variant kiln.RemoteVariant
---@return string
function Client:archive_path(key, variant)
  local path = variant.name .. "/crate"
  local secret = self.connection.settings.remote_secret
  if not secret then return path end
  local words = { FORMAT .. core.hex(key), variant.name, variant.archive.hash }
  for _, manifest in ipairs(variant.manifests) do
    table.insert(words, manifest.hash)
  end
  return path .. "-" .. native.sign(secret, table.concat(words, " "))
end

--- Returns the variants in an index, the newest first. Items beyond the limits are ignored.
---@param index string?
---@return kiln.RemoteVariant[]
function Client:variants_in(index)
  local blobs = indexes.decode(index or "")
  if not blobs then self.connection:warn_once(JUNK) end
  local variants = {}
  for _, blob in ipairs(blobs or {}) do
    local name, part = blob.path:match "^(%x+)/(%l+)"
    local last = variants[#variants]
    if part == "crate" then
      local fits = #variants < VARIANTS_MAX and blob.size <= ARCHIVE_BYTES_MAX
      if fits then table.insert(variants, { name = name, archive = blob, manifests = {} }) end
    elseif part == "facts" and last and last.name == name then
      local fits = #last.manifests < MANIFESTS_MAX and blob.size <= MANIFEST_BYTES_MAX
      if fits then table.insert(last.manifests, blob) end
    end
  end
  return variants
end

--- Returns the variants in a lookup's index that are properly signed and have not been seen before.
---@param lookup kiln.RemoteLookup
---@return kiln.RemoteVariant[]
function Client:new_variants(lookup)
  local needs_signature = self.connection.settings.remote_secret
  local variants = {}
  for _, variant in ipairs(self:variants_in(lookup.index)) do
    if needs_signature and variant.archive.path ~= self:archive_path(lookup.key, variant) then
      self.connection:warn_once "has entries that are not signed with remote_secret"
    elseif not lookup.seen[variant.archive.hash] then
      lookup.seen[variant.archive.hash] = true
      table.insert(variants, variant)
    end
  end
  return variants
end

--- Returns the content of a blob that was downloaded, or nil if it is missing or damaged.
---@param get kiln.Operation
---@param limit integer the most bytes that the content may have
---@return string?
function Client:content_of(get, limit)
  if not get.answer then return nil end
  local content
  if native.sha256(get.answer) == get.name then content = native.decompress(get.answer, limit) end
  if not content then self.connection:warn_once(JUNK) end
  return content
end

--- Downloads blobs, a few megabytes at a time, and calls `take` for each that arrives intact.
---@param blobs kiln.RemoteBlob[]
---@param limit integer the most bytes that each may have when decompressed
---@param take fun(blob: kiln.RemoteBlob, content: string)
function Client:download(blobs, limit, take)
  local gets = {}
  local bytes = 0
  for i, blob in ipairs(blobs) do
    local get = { verb = "get", kind = "cas", name = blob.hash, limit = blob.size, blob = blob }
    table.insert(gets, get)
    bytes = bytes + blob.size
    if i == #blobs or bytes > DOWNLOAD_BYTES then
      self.connection:exchange(gets)
      for _, done in ipairs(gets) do
        local content = self:content_of(done, limit)
        if content then take(done.blob, content) end
      end
      gets = {}
      bytes = 0
    end
  end
end

--- Downloads those of the variants' manifests that are not in memory already.
---@param variants kiln.RemoteVariant[]
function Client:download_manifests(variants)
  if self.manifest_count > MANIFESTS_KEPT then
    self.manifests = {}
    self.manifest_count = 0
  end
  local blobs = {}
  local is_listed = {}
  for _, variant in ipairs(variants) do
    for _, blob in ipairs(variant.manifests) do
      if not self.manifests[blob.hash] and not is_listed[blob.hash] then
        is_listed[blob.hash] = true
        table.insert(blobs, blob)
      end
    end
  end
  self:download(blobs, MANIFEST_BYTES_MAX, function(blob, content)
    self.manifests[blob.hash] = content
    self.manifest_count = self.manifest_count + 1
  end)
end

--- Says whether this machine's files match all of a variant's manifests. The store keeps each
--- manifest that they match.
---@param variant kiln.RemoteVariant
---@param lookup kiln.RemoteLookup
---@param validity table<string, boolean> remembers the results for one batch
---@return boolean
function Client:is_valid_here(variant, lookup, validity)
  local search_path, checkout = lookup.search_path, lookup.checkout
  for _, blob in ipairs(variant.manifests) do
    local query = blob.hash .. search_path .. "\0" .. (checkout or "")
    if validity[query] == nil then
      local manifest = self.manifests[blob.hash]
      validity[query] = manifest ~= nil
        and self.store:admit_manifest(manifest, search_path, checkout)
    end
    if not validity[query] then return false end
  end
  return true
end

--- Reads the index of each lookup's key from the remote, in one exchange.
---@param lookups kiln.RemoteLookup[]
function Client:get_indexes(lookups)
  local gets = {}
  for i, lookup in ipairs(lookups) do
    gets[i] = M.get_operation("index", lookup.key)
  end
  self.connection:exchange(gets)
  for i, lookup in ipairs(lookups) do
    lookup.index = gets[i].answer
  end
end

--- Copies into the store the variants in the lookups' indexes that are valid on this machine.
---@generic T: kiln.RemoteLookup
---@param lookups T[]
---@return T[] imported the lookups for which the store has gained an entry
function Client:import(lookups)
  local variants = {}
  local lookup_of = {} ---@type table<kiln.RemoteBlob, kiln.RemoteLookup> by archive
  for _, lookup in ipairs(lookups) do
    for _, variant in ipairs(self:new_variants(lookup)) do
      table.insert(variants, variant)
      lookup_of[variant.archive] = lookup
    end
  end
  self:download_manifests(variants)

  self.store:clear_snapshot()
  local archives = {}
  local validity = {}
  for _, variant in ipairs(variants) do
    if self:is_valid_here(variant, lookup_of[variant.archive], validity) then
      table.insert(archives, variant.archive)
    end
  end

  local imported = {}
  self:download(archives, ARCHIVE_BYTES_MAX, function(blob, archive)
    local lookup = lookup_of[blob]
    local objection = self.objection and self.objection(archive)
    if objection then return self.connection:warn_once(objection) end
    local ok, is_malformed = self.store:unpack(lookup.key, archive)
    if is_malformed then self.connection:warn_once(JUNK) end
    -- A lookup's archives are adjacent, so this lists it only once.
    if ok and imported[#imported] ~= lookup then table.insert(imported, lookup) end
  end)
  return imported
end

--- Compresses a blob, and adds the operation that uploads it.
---@param puts table<string, kiln.Operation> by hash, so that a shared blob is sent once
---@param path string
---@param content string
---@return kiln.RemoteBlob
local function add_blob(puts, path, content)
  local value = native.compress(content)
  local hash = native.sha256(value)
  puts[hash] = { verb = "put", kind = "cas", name = hash, value = value }
  return { path = path, hash = hash, size = #value }
end

--- Adds the operations that upload an entry's blobs.
---@param record string
---@param puts table<string, kiln.Operation>
---@return kiln.RemoteVariant? variant nil if the entry is not of a kind that is shared
function Client:pack(record, puts)
  local archive = self.store:pack(record)
  local manifests = self.store:export_manifests(record)
  if not (archive and manifests) then return nil end
  local entry = self.store:describe(record)
  local name = core.hex(entry.variant)
  local variant = { name = name, archive = add_blob(puts, "", archive), manifests = {} }
  for i, manifest in ipairs(core.decode(manifests)) do
    variant.manifests[i] = add_blob(puts, ("%s/facts-%d"):format(name, i), manifest)
  end
  variant.archive.path = self:archive_path(entry.key, variant)
  return variant
end

--- Returns an index that lists new variants, followed by as many of the old index's as fit.
---@param newest kiln.RemoteVariant[]
---@param old_index string?
---@return string
function Client:extend_index(newest, old_index)
  local blobs = {}
  local is_listed = {}
  local count = 0
  for _, variants in ipairs { newest, self:variants_in(old_index) } do
    for _, variant in ipairs(variants) do
      if not is_listed[variant.name] and count < VARIANTS_MAX then
        is_listed[variant.name] = true
        count = count + 1
        table.insert(blobs, variant.archive)
        table.move(variant.manifests, 1, #variant.manifests, #blobs + 1, blobs)
      end
    end
  end
  return indexes.encode(blobs)
end

--- Uploads entries. The first exchange puts the blobs and reads the old indexes, and the second
--- puts the new indexes, so that no index ever names a blob that is missing.
---@param records string[] the entries, with the oldest first
function Client:export(records)
  local blob_puts = {}
  local new_variants = {} ---@type table<string, kiln.RemoteVariant[]> by key, the newest first
  for _, record in ipairs(records) do
    local variant = self:pack(record, blob_puts)
    if variant then
      local key = self.store:describe(record).key
      new_variants[key] = new_variants[key] or {}
      table.insert(new_variants[key], 1, variant)
    end
  end

  local operations = {}
  for _, put in pairs(blob_puts) do
    table.insert(operations, put)
  end
  local index_gets = {}
  for key in pairs(new_variants) do
    index_gets[key] = M.get_operation("index", key)
    table.insert(operations, index_gets[key])
  end
  self.connection:exchange(operations)
  if not self.connection:is_writable() then return end

  local index_puts = {}
  for key, get in pairs(index_gets) do
    local index = self:extend_index(new_variants[key], get.answer)
    table.insert(index_puts, { verb = "put", kind = "ac", name = get.name, value = index })
  end
  self.connection:exchange(index_puts)
end

return M
