-- Turns a file and some --set options on the command line into a request for a backend. The
-- subcommands build, explain and plugin share this.
local backends = require "kiln.engine.backends"
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local options = require "kiln.engine.options"

local M = {}

local SET_HELP =
  "An option of the backend. Repeat it for a list; write a table's entries as defines=N=4."

--- Gives a subcommand the option --set.
---@param command table
function M.declare(command)
  command:option("-s --set", SET_HELP):argname("<name>=<value>"):count "*"
end

--- Returns the request for a file. The file goes in as the option `file` if the backend has that
--- option, and otherwise its text goes in as `source`.
---@param name string the backend's name
---@param path string
---@param assignments string[] each --set, as NAME=VALUE
---@return table
function M.for_file(name, path, assignments)
  local backend = backends.get(name)
  local request = { name = path:match "[^/]*$" }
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
