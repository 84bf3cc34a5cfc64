-- Finds kiln's own modules as the bytecode that the build leaves beside the library. Parsing them
-- would take as long as loading thirty kernels.
local core = require "kiln.base.core"

local pack = core.open_pack(core.prefix .. "/lib/kiln/modules.pack")

--- The runtime is branchy and calls C at every turn, so tracing it costs more than it saves. A
--- module whose functions stand for kernels turns it on again, with `jit.on(true, true)`.
---@param name string
---@return function?
local function search(name)
  local chunk = pack:load(name)
  if chunk then jit.off(chunk, true) end
  return chunk
end

table.insert(package.loaders, 2, search)
