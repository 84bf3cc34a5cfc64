-- What a step that is written in Lua leaves in its folder.
local M = {}

---@param name string
---@param bytes string
function M.write(name, bytes)
  local file = assert(io.open(name, "wb"))
  assert(file:write(bytes))
  assert(file:close())
end

--- Has the step's result delivered, but not kept.
---@param reason string
function M.forbid_keeping(reason)
  M.write("kiln-not-kept", reason)
end

return M
