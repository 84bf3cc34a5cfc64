-- Copies a bundle into the cache. There its entries are checked like any other.
local caches = require "kiln.store"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local texts = require "kiln.store.blobs"

--- As in core/store/archive.h, which checks it. A folder comes before what is in it.
---@param archive kiln.Archive
---@param entry kiln.SealedEntry
---@return string
local function crate_of(archive, entry)
  local folders = { [""] = { entry.record } }
  for _, node in ipairs(entry.tree) do
    local parent, name = node.path:match "^(.-)([^/]*)$"
    local item = node.member and { name, node.is_program and "x" or "f", archive:read(node.member) }
      or { name, "d" }
    folders[node.path .. "/"] = not node.member and item or nil
    table.insert(folders[parent] or {}, item)
  end
  return core.encode(folders[""])
end

---@param archive kiln.Archive
---@param entry kiln.SealedEntry
---@return boolean whether its inputs stand here, and it was taken
local function import_entry(archive, entry)
  local store = caches.for_misses().store
  for _, member in ipairs(entry.facts) do
    if not store:admit_manifest(archive:read(member), os.getenv "PATH" or "") then return false end
  end
  local hold = store:pin(entry.key)
  local ok = store:unpack(entry.key, crate_of(archive, entry))
  hold:release()
  return ok
end

--- Gives how many entries were taken, and how many there were.
---@param archive kiln.Archive
---@return integer
---@return integer
local function import_entries(archive)
  local seen, taken, count = {}, 0, 0
  for _, record in ipairs(archive:records "requests") do
    for _, entry in ipairs(record.entries) do
      if not seen[entry.record] then
        taken, count = taken + (import_entry(archive, entry) and 1 or 0), count + 1
      end
      seen[entry.record] = true
    end
  end
  return taken, count
end

---@param archive kiln.Archive
---@return { taken: integer, entries: integer, memos: integer }
return function(archive)
  archive:verify()
  local memos = archive:records "memos"
  local taken, count = import_entries(archive)
  for _, memo in ipairs(memos) do
    local details = { backend = "memo", log = memo.log, seconds = memo.seconds }
    texts.keep(memo.key, core.hash(memo.log), details, memo.text)
  end
  caches.for_misses().store:keep_within(config.values.max_size, config.values.max_entries)
  return { taken = taken, entries = count, memos = #memos }
end
