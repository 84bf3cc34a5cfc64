-- Helpers for a step that is written in Lua, to write its outputs and its depfile in its scratch
-- folder.
local M = {}

--- Writes a file, and raises an error if that fails.
---@param name string
---@param bytes string
function M.write(name, bytes)
  local file = assert(io.open(name, "wb"))
  assert(file:write(bytes))
  assert(file:close())
end

--- Writes a depfile in make's syntax, to declare the step's dependencies where it is not traced.
---@param name string the depfile's name
---@param paths string[] the files that the step has used
function M.write_depfile(name, paths)
  local words = { "result:" }
  for _, path in ipairs(paths) do
    words[#words + 1] = path:gsub("[ \t#]", "\\%0"):gsub("%$", "$$")
  end
  M.write(name, table.concat(words, " ") .. "\n")
end

--- Marks the step's result as uncacheable. The caller still gets the result.
---@param reason string why the result would not repeat
function M.forbid_keeping(reason)
  M.write("kiln-not-kept", reason)
end

return M
