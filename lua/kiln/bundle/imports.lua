-- `kiln bundle import` copies a bundle's entries and memos into the cache. From then on they are
-- ordinary entries, which are checked against all their dependencies. The bundle's winners are
-- imported by kiln.tune.winners.
local blobs = require "kiln.store.blobs"
local caches = require "kiln.store"
local core = require "kiln.base.core"

--- Converts a bundled entry to a result archive (core/store/archive.h), which the store checks as
--- it unpacks it. An entry's tree lists each folder before what is in it.
---@param archive kiln.Archive
---@param entry kiln.BundledEntry
---@return string
local function result_archive_of(archive, entry)
  local root = { entry.record }
  local folders = { [""] = root }
  for _, node in ipairs(entry.tree) do
    local parent, name = node.path:match "^(.-)([^/]*)$"
    local item
    if node.member then
      item = { name, node.is_program and "x" or "f", archive:read(node.member) }
    else
      item = { name, "d" }
      folders[node.path .. "/"] = item
    end
    table.insert(folders[parent] or {}, item)
  end
  return core.encode(root)
end

---@param archive kiln.Archive
---@param entry kiln.BundledEntry
---@return boolean is_taken false if its dependencies are not valid here, or it cannot be stored
local function import_entry(archive, entry)
  local store = caches.for_misses().store
  for _, member in ipairs(entry.facts) do
    local is_valid = store:admit_manifest(archive:read(member), os.getenv "PATH" or "")
    if not is_valid then return false end
  end
  local pin = store:pin(entry.key)
  local ok = store:unpack(entry.key, result_archive_of(archive, entry))
  pin:release()
  return ok
end

--- Lists a bundle's entries, each once. Several requests may share an entry.
---@param archive kiln.Archive
---@return kiln.BundledEntry[]
local function distinct_entries(archive)
  local list, seen = {}, {}
  for _, record in ipairs(archive:records "requests") do
    for _, entry in ipairs(record.entries) do
      if not seen[entry.record] then table.insert(list, entry) end
      seen[entry.record] = true
    end
  end
  return list
end

--- Checks a whole bundle, and imports it.
---@param archive kiln.Archive
---@return { taken: integer, entries: integer, memos: integer } counts
return function(archive)
  archive:verify()
  local entries = distinct_entries(archive)
  local taken = 0
  for _, entry in ipairs(entries) do
    local is_taken = import_entry(archive, entry)
    if is_taken then taken = taken + 1 end
  end
  local memos = archive:records "memos"
  for _, memo in ipairs(memos) do
    local details = { backend = "memo", log = memo.log, seconds = memo.seconds }
    blobs.keep(memo.key, core.hash(memo.log), details, memo.text)
  end
  caches.evict(caches.for_misses().store)
  return { taken = taken, entries = #entries, memos = #memos }
end
