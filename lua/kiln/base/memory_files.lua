-- Gives bytes a path without putting them on a disk. A backend needs this to load a library that
-- must stay loaded even after its cache entry has been evicted.
local core = require "kiln.base.core"

local M = {}

local LABEL_MAX = 249 -- Linux allows no longer a name for a memfd.

-- A memfd closes when it is collected. These never are, so no path is ever reused for other
-- content.
local memfds = {} ---@type kiln.Memfd[]

--- Makes a read-only file in memory, which lasts as long as this process and is visible only to it.
---@param name string a label, which /proc shows
---@param content string
---@return string? path nil if the file cannot be made
---@return string? reason
function M.create(name, content)
  local memfd, reason = core.sealed_memfd(name:sub(1, LABEL_MAX), content)
  if not memfd then return nil, reason end
  table.insert(memfds, memfd)
  return "/proc/self/fd/" .. memfd:descriptor()
end

return M
