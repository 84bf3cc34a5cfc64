-- Reads the option `headers`, which gives a request headers that are in no folder: texts, and the
-- outputs of other requests. They are staged in one folder, so only their contents are in the key.
local includes = require "kiln.plugins.lib.source.includes"
local kiln = require "kiln"
local names = require "kiln.plugins.lib.source.names"
local sources = require "kiln.plugins.lib.source"

local M = {}

local FOLDER = "kiln-headers"

---@param headers table<string, string|kiln.File>
---@param name string
---@param content string|kiln.File
local function add(headers, name, content)
  if name == "" or name:find "%z" or includes.normalize(name) ~= name then
    kiln.fail("usage", "headers: '%s' must be a relative path, with no '.' or '..' in it", name)
  end
  if headers[name] then kiln.fail("usage", "two headers are called '%s'", name) end
  headers[name] = content
end

--- Adds an item that has no name of the caller's, so that its outputs keep their own.
---@param headers table<string, string|kiln.File>
---@param item any
local function add_outputs(headers, item)
  if type(item) == "string" then
    local advice = 'as in { ["a.h"] = text }; for a folder, use include_dirs'
    kiln.fail("usage", "headers: a text needs a name, %s", advice)
  end
  local file = sources.file_of(item, "headers")
  if file == item then return add(headers, file.name, file) end
  for _, name in ipairs(file.artifact:outputs()) do
    add(headers, name, file.artifact:file(name))
  end
end

--- Gives a request's headers, and waits for those that are futures.
---@param request kiln.Request
---@return table<string, string|kiln.File> headers by the names that a source includes them by
function M.of(request)
  local headers = {}
  for key, item in pairs(request.headers or {}) do
    if type(key) ~= "string" then
      add_outputs(headers, item)
    else
      add(headers, key, type(item) == "string" and item or sources.file_of(item, "headers"))
    end
  end
  return headers
end

--- Keeps the headers in the cache, and gives the flags that make debug information name the copies.
---@param request kiln.Request
---@param headers table<string, string|kiln.File>
---@return string[]
local function path_maps(request, headers)
  local flags = {}
  for _, name in ipairs(kiln.util.sorted_keys(headers)) do
    local content = headers[name]
    local path
    if type(content) == "string" then
      path = names.keep(request, name:match "[^/]*$", content)
    elseif kiln.config.keep_sources then
      path = content.path
    end
    if path and not (name .. path):find "=" then
      table.insert(flags, ("-fdebug-prefix-map=%s/%s=%s"):format(FOLDER, name, path))
    end
  end
  return flags
end

--- Makes a unit stage its request's headers, and search for them.
---@param unit kiln.Unit
function M.add_to(unit)
  local headers = M.of(unit.request)
  if not next(headers) then return end
  for name, content in pairs(headers) do
    unit.objects[FOLDER .. "/" .. name] = content
  end
  local maps = unit.has_debug_info and not unit.is_tcc and path_maps(unit.request, headers)
  function unit.header_flags(at)
    return { "-I", at .. FOLDER, maps }
  end
end

return M
