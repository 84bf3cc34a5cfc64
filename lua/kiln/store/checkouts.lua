-- Lists the builds of other checkouts, so that a cache miss can adopt one (core/deps/adoption.h).
--
-- A key holds the paths of its checkout. Hashing the same things without the checkout's folder
-- gives a "portable key", under which the store lists the ordinary keys that have been built.
-- A remote cache has the same list, as one blob (kiln.store.blobs) for each ordinary key. The
-- blob's variant is that key, and its log is the folder. With no remote, the store only notes the
-- portable key of each ordinary key, so that the blob can be made if the cache is pushed to one
-- later.
local core = require "kiln.base.core"
local files = require "kiln.base.files"

local M = {}

local KEYS_MAX = 8 -- A portable key lists this many ordinary keys, the latest first.

--- Splits a text at each mention of a folder, other than as the start of a longer name.
---@param text string
---@param folder string
---@return string[] pieces
function M.split(text, folder)
  local pieces = {}
  local kept = 1
  local first, last = text:find(folder, 1, true)
  while first do
    if not text:find("^[%w_.+-]", last + 1) then
      table.insert(pieces, text:sub(kept, first - 1))
      kept = last + 1
    end
    first, last = text:find(folder, last + 1, true)
  end
  table.insert(pieces, text:sub(kept))
  return pieces
end

--- Says whether a folder can be a command's checkout. The command must not name a folder above it,
--- as `-I /home` does. A step could put a path in the checkout together from that, which would
--- look as if it came from the command.
---@param folder string an absolute path with no slash at its end
---@param words string the command's words and variables, each with a NUL after it
---@return boolean
function M.is_usable(folder, words)
  if folder == "" or files.is_system(folder) or core.real_path(folder) ~= folder then
    return false
  end
  local above = folder:match "^(.+)/"
  while above do
    if words:find(above:gsub("%p", "%%%0") .. "/*[%z:]") then return false end
    above = above:match "^(.+)/"
  end
  return true
end

--- Lists the builds that were made on this machine, or adopted.
---@param store kiln.Store
---@param portable_key string
---@return string[][] builds the key and the folder of each
function M.local_builds(store, portable_key)
  return core.decode(store:get(portable_key) or "")
end

--- Lists the builds of a remote cache, once the portable key has been fetched from it.
---@param store kiln.Store
---@param portable_key string
---@return string[][] builds the key and the folder of each
function M.remote_builds(store, portable_key)
  local builds = {}
  for i, record in ipairs(core.decode(store:records(portable_key))) do
    local blob = store:describe(record)
    builds[i] = { blob.variant, blob.log }
  end
  return builds
end

---@param portable_key string
---@param key string
---@param folder string
---@return boolean is_stored
local function keep_blob(portable_key, key, folder)
  local details = { backend = "checkout", log = folder }
  return require("kiln.store.blobs").keep(portable_key, key, details, "")
end

---@param key string
---@return string
local function note_name(key)
  return core.digest("portable key", key)
end

--- Makes the blob that lists a key in a remote cache, if the key was offered when there was none.
---@param store kiln.Store
---@param key string
function M.prepare_sharing(store, key)
  local portable_key, folder = unpack(core.decode(store:get(note_name(key)) or ""))
  if portable_key then keep_blob(portable_key, key, folder) end
end

--- Lists an entry's key under its portable key, if others may adopt the entry.
---@param store kiln.Store
---@param portable_key string
---@param entry kiln.Entry
---@param folder string its checkout
---@param remote? kiln.Remote|kiln.DirectRemote|false is told too
function M.offer(store, portable_key, entry, folder, remote)
  if entry.status ~= "built" or entry.dependency_source ~= "watched" then return end
  local builds = { { entry.key, folder } }
  for _, build in ipairs(M.local_builds(store, portable_key)) do
    if build[1] ~= entry.key and #builds < KEYS_MAX then table.insert(builds, build) end
  end
  store:put(portable_key, core.encode(builds))
  if not remote then
    store:put(note_name(entry.key), core.encode { portable_key, folder })
  elseif keep_blob(portable_key, entry.key, folder) then
    remote:share(portable_key, entry.key)
  end
end

return M
