-- A document is a blob (kiln.store.blobs) that has a name, and whose latest version replaces the
-- earlier ones. Texts that are not build results, such as a log of tuning, are shared with a remote
-- cache as documents.
local blobs = require "kiln.store.blobs"
local core = require "kiln.base.core"

local M = {}

--- Returns a document's key, which is also its variant.
---@param name string
---@return string
function M.key(name)
  return core.digest("document", name)
end

--- Returns the text of a document in a local store, given the store and the document's key.
M.read = blobs.read_by_key

--- Replaces a document in the local cache.
---@param key string
---@param text string
---@return boolean is_stored
function M.keep(key, text)
  return blobs.keep(key, key, { backend = "document" }, text)
end

return M
