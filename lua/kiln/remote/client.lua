-- Entries in a remote store. docs/internals/formats.md has the layout: under each key an index, which lists
-- for each variant its crate and its sets of facts.
local core = require "kiln.base.core"
local indexes = require "kiln.remote.indexes"
local native = require "kiln.remote.native"

local M = {}

local FORMAT = "kiln 1 "
local VARIANTS_MAX, SETS_MAX, SETS_KEPT = 8, 8, 256
local INDEX_MAX, SET_MAX, CRATE_MAX = 2 ^ 16, 2 ^ 24, 2 ^ 29
local DOWNLOAD_BYTES = 2 ^ 24

---@class kiln.RemoteVariant
---@field name string
---@field crate kiln.Blob
---@field sets kiln.Blob[]

--- A key that is sought.
---@class kiln.Want
---@field key string
---@field search_path string
---@field index? string what the remote last said of it
---@field seen table<string, true> the crates that have been considered
---@field has_news? boolean whether an entry has come for it

---@class kiln.Shelf
---@field link kiln.Link
---@field store kiln.Store
---@field sets table<string, string> by the hashes of their blobs
---@field set_count integer
local Shelf = {}
Shelf.__index = Shelf

---@param link kiln.Link
---@param store kiln.Store
---@return kiln.Shelf
function M.new(link, store)
  return setmetatable({ link = link, store = store, sets = {}, set_count = 0 }, Shelf)
end

--- The operation that gets a key's "index" or "lease".
---@param what string
---@param key string
---@return kiln.Operation
function M.getter(what, key)
  return {
    verb = "get",
    kind = "ac",
    name = native.sha256(FORMAT .. what .. " " .. core.hex(key)),
    limit = INDEX_MAX,
  }
end

--- Where a variant's crate is listed. With a secret, that holds its signature.
---@param key string
---@param variant kiln.RemoteVariant
---@return string
function Shelf:crate_path(key, variant)
  local secret, path = self.link.settings.remote_secret, variant.name .. "/crate"
  if not secret then return path end
  local words = { FORMAT .. core.hex(key), variant.name, variant.crate.hash }
  for _, set in ipairs(variant.sets) do
    words[#words + 1] = set.hash
  end
  return path .. "-" .. native.sign(secret, table.concat(words, " "))
end

--- Those in an index, the newest first.
---@param index string?
---@return kiln.RemoteVariant[]
function Shelf:variants_in(index)
  local blobs, variants = indexes.decode(index or ""), {}
  if not blobs then self.link:complain "holds junk, which is passed over" end
  for _, blob in ipairs(blobs or {}) do
    local name, part = blob.path:match "^(%x+)/(%l+)"
    local last = variants[#variants]
    if part == "crate" and #variants < VARIANTS_MAX and blob.size <= CRATE_MAX then
      variants[#variants + 1] = { name = name, crate = blob, sets = {} }
    elseif
      part == "facts"
      and last
      and last.name == name
      and #last.sets < SETS_MAX
      and blob.size <= SET_MAX
    then
      table.insert(last.sets, blob)
    end
  end
  return variants
end

---@param want kiln.Want
---@return kiln.RemoteVariant[]
function Shelf:offers_for(want)
  local offers = {}
  for _, variant in ipairs(self:variants_in(want.index)) do
    local is_vouched = not self.link.settings.remote_secret
      or variant.crate.path == self:crate_path(want.key, variant)
    if not is_vouched then
      self.link:complain "has entries that are not signed with remote_secret"
    end
    if is_vouched and not want.seen[variant.crate.hash] then
      offers[#offers + 1], want.seen[variant.crate.hash] = variant, true
    end
  end
  return offers
end

--- Calls `take(blob, content)` for those that arrive sound, a few megabytes at a time.
---@param blobs kiln.Blob[]
---@param limit integer of each one's content
---@param take fun(blob: kiln.Blob, content: string)
function Shelf:download(blobs, limit, take)
  local operations, bytes = {}, 0
  for i, blob in ipairs(blobs) do
    operations[#operations + 1] =
      { verb = "get", kind = "cas", name = blob.hash, limit = blob.size, blob = blob }
    bytes = bytes + blob.size
    if i == #blobs or bytes > DOWNLOAD_BYTES then
      self.link:exchange(operations)
      for _, operation in ipairs(operations) do
        local answer = operation.answer
        local content = answer
          and native.sha256(answer) == operation.name
          and native.decompress(answer, limit)
        if answer and not content then self.link:complain "holds junk, which is passed over" end
        if content then take(operation.blob, content) end
      end
      operations, bytes = {}, 0
    end
  end
end

---@param offers table<kiln.Want, kiln.RemoteVariant[]>
function Shelf:download_sets(offers)
  local blobs, asked = {}, {}
  if self.set_count > SETS_KEPT then
    self.sets, self.set_count = {}, 0
  end
  for _, variants in pairs(offers) do
    for _, variant in ipairs(variants) do
      for _, set in ipairs(variant.sets) do
        blobs[#blobs + 1] = not (self.sets[set.hash] or asked[set.hash]) and set or nil
        asked[set.hash] = true
      end
    end
  end
  self:download(blobs, SET_MAX, function(blob, content)
    self.sets[blob.hash], self.set_count = content, self.set_count + 1
  end)
end

---@param variant kiln.RemoteVariant
---@param search_path string
---@param verdicts table<string, boolean>
---@return boolean
function Shelf:holds_here(variant, search_path, verdicts)
  for _, set in ipairs(variant.sets) do
    local question, content = set.hash .. search_path, self.sets[set.hash]
    if verdicts[question] == nil then
      verdicts[question] = content ~= nil and self.store:admit_manifest(content, search_path)
    end
    if not verdicts[question] then return false end
  end
  return true
end

--- Brings into the store what the wants' indexes offer, if its inputs are as they are here.
---@param wants kiln.Want[]
function Shelf:import(wants)
  local offers, crates, wanted_by, verdicts = {}, {}, {}, {}
  for _, want in ipairs(wants) do
    offers[want] = want.index and self:offers_for(want)
  end
  self:download_sets(offers)
  self.store:clear_snapshot()
  for _, want in ipairs(wants) do
    for _, variant in ipairs(offers[want] or {}) do
      if self:holds_here(variant, want.search_path, verdicts) then
        crates[#crates + 1], wanted_by[variant.crate] = variant.crate, want
      end
    end
  end
  self:download(crates, CRATE_MAX, function(blob, crate)
    local want = wanted_by[blob]
    local ok, is_malformed = self.store:unpack(want.key, crate)
    if is_malformed then self.link:complain "holds junk, which is passed over" end
    want.has_news = want.has_news or ok
  end)
end

--- Adds the operation that puts a blob, unless that is there already.
---@param puts table<string, kiln.Operation>
---@param path string
---@param content string
---@return kiln.Blob
local function add_blob(puts, path, content)
  local value = native.compress(content)
  local hash = native.sha256(value)
  puts[hash] = { verb = "put", kind = "cas", name = hash, value = value }
  return { path = path, hash = hash, size = #value }
end

---@param record string
---@param puts table<string, kiln.Operation>
---@return kiln.RemoteVariant? none if it is not one to share
function Shelf:pack(record, puts)
  local entry, crate, sets =
    self.store:describe(record), self.store:pack(record), self.store:export_manifests(record)
  if not (crate and sets) then return nil end
  local variant = { name = core.hex(entry.variant), crate = add_blob(puts, "", crate), sets = {} }
  for i, set in ipairs(core.decode(sets)) do
    variant.sets[i] = add_blob(puts, ("%s/facts-%d"):format(variant.name, i), set)
  end
  variant.crate.path = self:crate_path(entry.key, variant)
  return variant
end

--- The index that lists some variants first.
---@param newest kiln.RemoteVariant[]
---@param index string?
---@return string
function Shelf:extend(newest, index)
  local blobs, names, count = {}, {}, 0
  for _, variants in ipairs { newest, self:variants_in(index) } do
    for _, variant in ipairs(variants) do
      if not names[variant.name] and count < VARIANTS_MAX then
        names[variant.name], count, blobs[#blobs + 1] = true, count + 1, variant.crate
        table.move(variant.sets, 1, #variant.sets, #blobs + 1, blobs)
      end
    end
  end
  return indexes.encode(blobs)
end

--- Blobs go first, so that no index names one that is not there.
---@param records string[]
function Shelf:export(records)
  local blobs, getters, operations = {}, {}, {}
  for _, record in ipairs(records) do
    local key, variant = self.store:describe(record).key, self:pack(record, blobs)
    if variant then
      getters[key] = getters[key] or M.getter("index", key)
      table.insert(getters[key], 1, variant)
    end
  end
  for _, group in ipairs { blobs, getters } do
    for _, operation in pairs(group) do
      operations[#operations + 1] = operation
    end
  end
  self.link:exchange(operations)
  operations = {}
  for _, getter in pairs(self.link:is_writable() and getters or {}) do
    operations[#operations + 1] =
      { verb = "put", kind = "ac", name = getter.name, value = self:extend(getter, getter.answer) }
  end
  self.link:exchange(operations)
end

return M
