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
local MANIFESTS_MAX = 8 -- of a variant
local MANIFESTS_KEPT = 256 -- in memory, to spare downloading them again
local INDEX_BYTES_MAX = 2 ^ 16
local MANIFEST_BYTES_MAX = 2 ^ 24
local ARCHIVE_BYTES_MAX = 2 ^ 29
local UPDATES_MAX = 8 -- attempts to write an index that other nodes are writing too
local UPDATE_SECONDS = 0.05 -- The pause between those is random, and no longer than this.
local DOWNLOAD_BYTES = 2 ^ 24 -- About this much is downloaded before it is processed.
local JUNK = "holds junk, which is passed over"

--- The most variants that an index lists.
M.VARIANTS_MAX = 8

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
---@field reject_reason? fun(archive: string): string? says why an archive must not be imported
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

--- Returns what a put's `replaces` must be, if the put is to replace only what a get has found.
---@param get kiln.Operation
---@return string|false|nil
function M.version_of(get)
  if not get.answer then return false end
  return get.version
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

--- Says whether a variant has the signature that this node requires, if it requires one.
---@param key string
---@param variant kiln.RemoteVariant
---@return boolean
function Client:is_trusted(key, variant)
  if not self.connection.settings.remote_secret then return true end
  return variant.archive.path == self:archive_path(key, variant)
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
      local fits = #variants < M.VARIANTS_MAX and blob.size <= ARCHIVE_BYTES_MAX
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
  local variants = {}
  for _, variant in ipairs(self:variants_in(lookup.index)) do
    if not self:is_trusted(lookup.key, variant) then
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
    local reason = self.reject_reason and self.reject_reason(archive)
    if reason then return self.connection:warn_once(reason) end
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

--- Returns an index that lists new variants, followed by as many of the old index's as fit. It is
--- indirect only where the loss of one variant would hide others, as 0.1.0 cannot read that form.
---@param newest kiln.RemoteVariant[]
---@param old_index string?
---@return string
function Client:extend_index(newest, old_index)
  local blobs = {}
  local is_listed = {}
  local count = 0
  for _, variants in ipairs { newest, self:variants_in(old_index) } do
    for _, variant in ipairs(variants) do
      if not is_listed[variant.name] and count < M.VARIANTS_MAX then
        is_listed[variant.name] = true
        count = count + 1
        table.insert(blobs, variant.archive)
        table.move(variant.manifests, 1, #variant.manifests, #blobs + 1, blobs)
      end
    end
  end
  return indexes.encode(blobs, count > 1 and self.connection.store.checks_blobs)
end

--- Reads some keys' indexes, after any other operations and in the same exchange.
---@param keys table<string, any>
---@param operations kiln.Operation[]
---@return table<string, kiln.Operation> gets by key
function Client:read_indexes(keys, operations)
  local gets = {}
  for key in pairs(keys) do
    gets[key] = M.get_operation("index", key)
    table.insert(operations, gets[key])
  end
  self.connection:exchange(operations)
  return gets
end

--- Adds variants to the indexes that have been read. Where a store has versions, an index that
--- another node has changed since is read and extended again. The last attempt has no condition,
--- in case the server's conditions do not work.
---@param variants table<string, kiln.RemoteVariant[]> by key, the newest first
---@param gets table<string, kiln.Operation> by key
---@return integer count how many of the variants are now listed
function Client:update_indexes(variants, gets)
  local count = 0
  for attempt = 1, UPDATES_MAX do
    if not self.connection:is_writable() then break end
    local keys, puts, outdated = {}, {}, {}
    for key, get in pairs(gets) do
      local put = { verb = "put", kind = "ac", name = get.name }
      if attempt < UPDATES_MAX then put.replaces = M.version_of(get) end
      put.value = self:extend_index(variants[key], get.answer)
      table.insert(keys, key)
      table.insert(puts, put)
    end
    self.connection:exchange(puts)
    if not self.connection:is_up() then break end
    for i, put in ipairs(puts) do
      outdated[keys[i]] = put.is_outdated
      if not (put.is_outdated or put.refusal) then count = count + #variants[keys[i]] end
    end
    if not next(outdated) then break end
    core.sleep(math.random() * UPDATE_SECONDS)
    gets = self:read_indexes(outdated, {})
  end
  return count
end

---@param variant kiln.RemoteVariant
---@return kiln.RemoteBlob[]
local function blobs_of(variant)
  return { variant.archive, unpack(variant.manifests) }
end

--- Returns the blobs with which an index lists an entry, if it lists the entry and is trusted.
---@param entry kiln.Entry
---@param index string?
---@return kiln.RemoteBlob[]?
function Client:listed_blobs(entry, index)
  for _, variant in ipairs(self:variants_in(index)) do
    local is_same = variant.name == core.hex(entry.variant)
    if is_same and self:is_trusted(entry.key, variant) then return blobs_of(variant) end
  end
  return nil
end

--- Returns those of some entries that the remote lacks. An index may outlive its blobs, so a second
--- exchange asks for those.
---@param records string[]
---@return string[] records
function Client:lacking(records)
  local entries, keys = {}, {}
  for i, record in ipairs(records) do
    entries[i] = self.store:describe(record)
    keys[entries[i].key] = true
  end
  local index_gets = self:read_indexes(keys, {})
  local listed, probes, probe_of = {}, {}, {}
  for i, entry in ipairs(entries) do
    listed[i] = self:listed_blobs(entry, index_gets[entry.key].answer)
    for _, blob in ipairs(listed[i] or {}) do
      if not probe_of[blob.hash] then
        probe_of[blob.hash] =
          { verb = "get", kind = "cas", name = blob.hash, limit = blob.size, is_probe = true }
        table.insert(probes, probe_of[blob.hash])
      end
    end
  end
  self.connection:exchange(probes)
  local lacking = {}
  for i, record in ipairs(records) do
    local is_whole = listed[i] ~= nil
    for _, blob in ipairs(listed[i] or {}) do
      if not probe_of[blob.hash].answer then is_whole = false end
    end
    if not is_whole then table.insert(lacking, record) end
  end
  return lacking
end

--- Takes out of a list the variants that have a blob which the remote has refused.
---@param variants kiln.RemoteVariant[]
---@param puts table<string, kiln.Operation> by hash
---@return kiln.Operation? refused one of those blobs' puts
local function drop_refused(variants, puts)
  local refused
  for i = #variants, 1, -1 do
    for _, blob in ipairs(blobs_of(variants[i])) do
      if puts[blob.hash].refusal then
        refused = puts[blob.hash]
        table.remove(variants, i)
        break
      end
    end
  end
  return refused
end

--- Uploads entries. The first exchange puts the blobs and reads the old indexes, and the second
--- puts the new indexes, so that no index ever names a blob that is missing. An index is put even
--- if its new variants were refused, which shows whether the remote refuses all writes.
---@param records string[] the entries, with the oldest first
---@return integer uploaded how many of the entries the remote now has
---@return integer failed how many it lacks, not counting those of a kind that is not shared
function Client:export(records)
  local blob_puts = {}
  local new_variants = {} ---@type table<string, kiln.RemoteVariant[]> by key, the newest first
  local count = 0
  for _, record in ipairs(records) do
    local variant = self:pack(record, blob_puts)
    if variant then
      local key = self.store:describe(record).key
      new_variants[key] = new_variants[key] or {}
      table.insert(new_variants[key], 1, variant)
      count = count + 1
    end
  end

  local operations = {}
  for _, put in pairs(blob_puts) do
    table.insert(operations, put)
  end
  local index_gets = self:read_indexes(new_variants, operations)
  local refused
  for _, variants in pairs(new_variants) do
    refused = drop_refused(variants, blob_puts) or refused
  end
  local uploaded = self:update_indexes(new_variants, index_gets)
  if refused and self.connection:is_writable() then
    local format = "refuses an upload of %d bytes (%s), so that result stays here"
    self.connection:warn_once(format:format(#refused.value, refused.refusal), "upload")
  end
  return uploaded, count - uploaded
end

return M
