-- A spool keeps a job's large texts out of its message. Every process that a message passes
-- through holds a copy of it, so such a text is written to a file in the host's scratch folder. The
-- message then names it by its digest and path, as it does an artifact's file.
local core = require "kiln.base.core"

local M = {}

local LARGE_BYTES = 256 * 2 ^ 10

local file_count = 0

--- The files that one job's message names.
---@class kiln.Spool
---@field store kiln.Store whose scratch folder has them
---@field paths string[]
---@field was_lost? boolean whether a file was gone before the reply, as when the cache is deleted

---@param spool kiln.Spool
---@param pieces kiln.Piece[]
---@return string[]? origin the new file's digest and path, or nil if it cannot be written
local function write(spool, pieces)
  local folder = spool.store:scratch()
  if not folder then return nil end
  file_count = file_count + 1
  local path = ("%s/text-%d"):format(folder, file_count)
  local digest = core.write_joined(pieces, path)
  if not digest then
    os.remove(path)
    return nil
  end
  table.insert(spool.paths, path)
  return { digest, path }
end

--- Gives a list of files as a message has it. A text stays in the list if it is small, or if it
--- cannot be written.
---@param spool kiln.Spool?
---@param files table[] as `parts.files` gives them
---@param origins string[][] gains the digest and path of each text that is written
---@return table[]
function M.files(spool, files, origins)
  local sent = {}
  for i, file in ipairs(files) do
    local name, content = unpack(file)
    local is_text = type(content) == "string"
    local size = is_text and #content or core.joined_size(content)
    local origin = spool
      and size >= LARGE_BYTES
      and write(spool, is_text and { content } or content)
    if origin then
      table.insert(origins, origin)
      sent[i] = { name, "", origin[1] }
    else
      sent[i] = is_text and file or { name, core.join(content) }
    end
  end
  return sent
end

--- Deletes a spool's files, and notes whether any had gone before.
---@param spool kiln.Spool
function M.remove(spool)
  for _, path in ipairs(spool.paths) do
    if not os.remove(path) then spool.was_lost = true end
  end
end

return M
