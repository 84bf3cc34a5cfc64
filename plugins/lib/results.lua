-- What a step that is written in Lua leaves in its folder.
local M = {}

---@param name string
---@param bytes string
function M.write(name, bytes)
  local file = assert(io.open(name, "wb"))
  assert(file:write(bytes))
  assert(file:close())
end

--- Writes a depfile, in make's syntax.
---@param name string
---@param paths string[] of the files that the step has used
function M.write_depfile(name, paths)
  local words = { "result:" }
  for _, path in ipairs(paths) do
    words[#words + 1] = path:gsub("[ \t#]", "\\%0"):gsub("%$", "$$")
  end
  M.write(name, table.concat(words, " ") .. "\n")
end

--- Has the step's result delivered, but not kept.
---@param reason string
function M.forbid_keeping(reason)
  M.write("kiln-not-kept", reason)
end

return M
