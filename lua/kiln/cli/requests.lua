-- Requests as they are written on a command line.
local backends = require "kiln.backends"
local errors = require "kiln.errors"
local files = require "kiln.files"
local options = require "kiln.options"

local M = {}

local LISTS = { list = true, paths = true, items = true }
local BOOLEANS = { ["true"] = true, ["false"] = false }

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

---@param request table
---@param backend kiln.Backend
---@param assignment string
local function apply(request, backend, assignment)
  local name, text = assignment:match "^([^=]+)=(.*)$"
  if not name then errors.raise("usage", "--set takes name=value, not '%s'", assignment) end
  local kind = (backend.options[name] or options.COMMON[name] or {}).type
  if LISTS[kind] then
    request[name] = request[name] or {}
    table.insert(request[name], text)
  elseif kind == "table" or kind == "functions" then
    local key, value = text:match "^([^=]+)=(.*)$"
    request[name] = request[name] or {}
    request[name][key or #request[name] + 1] = value or text
  elseif kind == "boolean" and BOOLEANS[text] ~= nil then
    request[name] = BOOLEANS[text]
  else
    request[name] = kind == "number" and tonumber(text) or text
  end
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
    apply(request, backend, assignment)
  end
  return request
end

return M
