-- Requests as they are written on a command line.
local backends = require "kiln.engine.backends"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local options = require "kiln.engine.options"

local M = {}

---@param command table
function M.declare(command)
  command
    :option(
      "-s --set",
      "An option of the backend. Repeat it for a list; write a table's entries as defines=N=4."
    )
    :argname("<name>=<value>")
    :count "*"
end

--- The request for a file: as `file` if the backend takes that, and otherwise as `source`.
---@param name string the backend's
---@param path string
---@param assignments string[]
---@return table
function M.for_file(name, path, assignments)
  local backend, request = backends.get(name), { name = path:match "[^/]*$" }
  if backend.options.file then
    request.file = path
  elseif backend.options.source then
    request.source = files.read_text(path)
  else
    errors.raise("usage", "%s takes neither a 'file' nor a 'source': use it from a script", name)
  end
  for _, assignment in ipairs(assignments) do
    local option, text = assignment:match "^([^=]+)=(.*)$"
    if not option then errors.raise("usage", "--set takes name=value, not '%s'", assignment) end
    options.add_text(request, backend, option, text)
  end
  return request
end

return M
