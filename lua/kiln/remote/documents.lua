-- A document is a blob (kiln.store.blobs) that has a name, and whose latest version replaces the
-- earlier ones. It is how a text that is no entry, such as a log of tuning, travels to a remote.
local blobs = require "kiln.store.blobs"
local core = require "kiln.base.core"

local M = {}

--- Returns a document's key, which is also its variant.
---@param name string
---@return string
function M.key(name)
  return core.digest("document", name)
end

--- Returns the text of a document in a local store, if that has it.
---@param store kiln.Store
---@param key string
---@return string?
function M.read(store, key)
  local record = core.decode(store:records(key))[1]
  if not record then return nil end
  return blobs.read(store, record, store:describe(record))
end

--- Replaces a document in the local cache.
---@param key string
---@param text string
---@return boolean is_stored
function M.keep(key, text)
  return blobs.keep(key, key, { backend = "document" }, text)
end

return M
