-- What the C-like backends do alike with a request's source, macros and things to link.
local includes = require "kiln.plugins.lib.source.includes"
local kiln = require "kiln"

local M = {}

--- A text under a name, as errors and __FILE__ give it.
---@param name string
---@param text string
---@return string
function M.placed(name, text)
  return '#line 1 "' .. name:gsub('[\\"]', "\\%0"):gsub("\n", "\\n") .. '"\n' .. text
end

--- The text of a request's `file`, to be staged elsewhere.
---@param request kiln.Request
---@param text string
---@return string
---@return string? folder the file's, if the text may seek a name there that a macro gives
function M.of_file(request, text)
  local folder, survey = request.file:match "^(.*/)", includes.survey(text)
  local anchored, needs_folder = includes.anchored(text, survey, folder)
  if next(survey.tested) and not needs_folder then
    local macros = require "kiln.plugins.lib.source.macros"
    needs_folder = macros.may_ask(survey, request, M.defines(request.defines))
  end
  return M.placed(request.file, anchored), needs_folder and folder or nil
end

local NONE = {}

--- A request's text, if it has any. A file is read now, as a generator may reuse its name for the
--- next kernel.
---@param request kiln.Request
---@param backend string
---@return string? text
---@return string? folder as `of_file` gives it
---@return string? original the file's text as it was read
function M.of(request, backend)
  local has_objects = request.objects and request.objects[1]
  if request.source and request.file then
    kiln.fail("usage", "%s takes 'source' or 'file', not both", backend)
  elseif not (request.source or request.file or has_objects) then
    kiln.fail("usage", "%s needs 'source', 'file' or 'objects'", backend)
  elseif has_objects and request.output ~= "shared" and request.output ~= "executable" then
    kiln.fail("usage", "'objects' are linked, so the output must be shared or executable")
  end
  if not request.file then return request.source end
  local original = kiln.files.read(request.file)
  local text, folder = M.of_file(request, original)
  return text, folder, original
end

--- Macros as NAME or NAME=VALUE: those listed, and then the rest by name.
---@param defines table?
---@return string[]
function M.defines(defines)
  local list, named = {}, {}
  for name, value in pairs(defines or NONE) do
    local kind = type(value)
    if kind == "number" and tonumber(tostring(value)) ~= value then
      value = ("%.17g"):format(value)
    elseif kind == "number" and 1 / value == -math.huge and value == 0 then
      value = "-0.0" -- As an integer, it would lose its sign.
    end
    if
      kind ~= "string" and (type(name) == "number" or (kind ~= "number" and kind ~= "boolean"))
    then
      kiln.fail("usage", "defines: %s cannot be a %s", name, kind)
    elseif type(name) ~= "number" and value then
      named[#named + 1] = name .. (value == true and "" or "=" .. value)
    end
  end
  table.sort(named)
  for i = 1, table.maxn(defines or NONE) do
    list[#list + 1] = (defines or NONE)[i]
  end
  for _, define in ipairs(named) do
    list[#list + 1] = define
  end
  return list
end

--- Another build's result, waited for if need be.
---@param item any
---@param option string
---@return kiln.Artifact
local function artifact_of(item, option)
  if type(item) == "table" and item.wait then item = item:wait() end
  if type(item) ~= "table" or not item.outcome then
    kiln.fail("usage", "'%s' holds paths, artifacts and futures, not a %s", option, type(item))
  end
  return item
end

--- The objects to link: their names for a command line, and those of them to stage.
---@param request kiln.Request
---@return string[]
---@return table<string, kiln.File>
function M.objects(request)
  local names, staged = {}, {}
  for i, item in ipairs(request.objects or NONE) do
    if type(item) == "string" then
      names[i] = kiln.files.absolute(item, request.cwd)
    else
      local file = type(item) == "table" and item.artifact and item
        or artifact_of(item, "objects"):file()
      names[i] = ("%d-%s"):format(i, file.name:match "[^/]*$")
      staged[names[i]] = file
    end
  end
  return names, staged
end

---@param folder string
---@return string[]
local function run_path(folder)
  return { "-Xlinker", "-rpath", "-Xlinker", folder } -- -Wl would split it at a comma.
end

--- The flags that link `libs`, and find them again when loading.
---@param request kiln.Request
---@return table
function M.library_flags(request)
  local list = {}
  for i, folder in ipairs(request.lib_dirs or NONE) do
    list[i] = { "-L", folder, run_path(folder) }
  end
  for _, item in ipairs(request.libs or NONE) do
    local path = type(item) ~= "string" and artifact_of(item, "libs"):path()
      or (item:find "/" or item:find "%.a$") and kiln.files.absolute(item, request.cwd)
    local name = not path and item:gsub("^%-l", ""):gsub("^.*%.so[.%d]*$", ":%0")
    list[#list + 1] = path and { path, run_path(path:match "^(.*/)") } or "-l" .. name
  end
  return list
end

return M
