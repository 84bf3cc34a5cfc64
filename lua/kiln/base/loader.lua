-- Makes `require` load kiln's own modules from the bytecode that the build packs into one file.
-- Parsing their sources would take as long as loading thirty kernels.
local core = require "kiln.base.core"

local pack = core.open_pack(core.prefix .. "/lib/kiln/modules.pack")

--- kiln's own code branches and calls C so often that compiling it costs more than it saves, so the
--- JIT is turned off for these modules alone. A module whose functions call kernels turns it on
--- again for itself, with `jit.on(true, true)`.
---@param name string
---@return function?
local function search(name)
  local chunk = pack:load(name)
  if chunk then jit.off(chunk, true) end
  return chunk
end

table.insert(package.loaders, 2, search)
