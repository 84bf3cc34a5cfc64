-- Reads the options that all C-like backends share: the source text or file, the macros, and the
-- objects and libraries to link.
local includes = require "kiln.plugins.lib.source.includes"
local kiln = require "kiln"

local M = {}

--- Puts a #line before a text, so that diagnostics and __FILE__ give it another name.
---@param name string the file name to report
---@param text string
---@return string
function M.placed(name, text)
  return '#line 1 "' .. name:gsub('[\\"]', "\\%0"):gsub("\n", "\\n") .. '"\n' .. text
end

--- Adapts the text of a request's `file` to be staged in a scratch folder.
---@param request kiln.Request
---@param text string the file's text
---@return string text with the file's name, and with its quoted includes made absolute
---@return string? folder the file's folder, if a macro may name a file there
function M.of_file(request, text)
  local folder = request.file:match "^(.*/)"
  local directives = includes.scan(text)
  local adapted, needs_folder = includes.make_absolute(text, directives, folder)
  if next(directives.tested) and not needs_folder then
    local macros = require "kiln.plugins.lib.source.macros"
    needs_folder = macros.may_test_files(directives, request, M.defines(request.defines))
  end
  return M.placed(request.file, adapted), needs_folder and folder or nil
end

local NONE = {}

--- Gives a request's source text, if it has any. A `file` is read now, because a generator may
--- reuse the name for its next kernel.
---@param request kiln.Request
---@param backend string the backend's name, for errors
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

--- Writes a number so that the compiler reads the same value.
---@param number number
---@return string
local function exact_text(number)
  if number == 0 and 1 / number < 0 then return "-0.0" end -- As an integer, it would lose its sign.
  local text = tostring(number)
  return tonumber(text) == number and text or ("%.17g"):format(number)
end

--- Lists macros as NAME or NAME=VALUE: first the list items in order, then the named ones, sorted.
---@param defines table? a request's `defines`
---@return string[]
function M.defines(defines)
  defines = defines or NONE
  local named = {}
  for name, value in pairs(defines) do
    local kind = type(value)
    local is_named = type(name) ~= "number"
    local is_allowed = kind == "string" or is_named and (kind == "number" or kind == "boolean")
    if not is_allowed then kiln.fail("usage", "defines: %s cannot be a %s", name, kind) end
    if kind == "number" then value = exact_text(value) end
    if is_named and value then
      named[#named + 1] = name .. (value == true and "" or "=" .. value)
    end
  end
  table.sort(named)
  local list = {}
  for i = 1, table.maxn(defines) do
    list[#list + 1] = defines[i]
  end
  return table.move(named, 1, #named, #list + 1, list)
end

--- Gives the artifact that an item of `libs` or `objects` stands for, waiting for it if need be.
---@param item any
---@param option string the option's name, for errors
---@return kiln.Artifact
local function artifact_of(item, option)
  if type(item) == "table" and item.wait then item = item:wait() end
  if type(item) ~= "table" or not item.outcome then
    kiln.fail("usage", "'%s' holds paths, artifacts and futures, not a %s", option, type(item))
  end
  return item
end

--- Gives a request's objects to link.
---@param request kiln.Request
---@return string[] names all the objects, as a command line names them
---@return table<string, kiln.File> staged the objects that are artifacts, by those names
function M.objects(request)
  local names = {}
  local staged = {}
  for i, item in ipairs(request.objects or NONE) do
    if type(item) == "string" then
      names[i] = kiln.files.absolute(item, request.cwd)
    else
      local is_file = type(item) == "table" and item.artifact
      local file = is_file and item or artifact_of(item, "objects"):file()
      names[i] = ("%d-%s"):format(i, file.name:match "[^/]*$")
      staged[names[i]] = file
    end
  end
  return names, staged
end

--- Gives the flags that make the dynamic loader search a folder.
---@param folder string
---@param lacks_xlinker? boolean
---@return string[]
local function run_path(folder, lacks_xlinker)
  if lacks_xlinker then return { "-Wl,-rpath=" .. folder } end
  return { "-Xlinker", "-rpath", "-Xlinker", folder } -- -Wl would split the path at a comma.
end

--- Gives the flags that link one item of `libs`.
---@param item any an artifact, a future, a path, or a name such as "m", "-lm" or "libz.so.1"
---@param cwd string?
---@param lacks_xlinker? boolean
---@return string|table
local function library_flag(item, cwd, lacks_xlinker)
  local path
  if type(item) ~= "string" then
    path = artifact_of(item, "libs"):path()
  elseif item:find "/" or item:find "%.a$" then
    path = kiln.files.absolute(item, cwd)
  else
    return "-l" .. item:gsub("^%-l", ""):gsub("^.*%.so[.%d]*$", ":%0")
  end
  return { path, run_path(path:match "^(.*/)", lacks_xlinker) }
end

--- Gives the flags that link a request's `libs`, and that let the dynamic loader find them.
---@param request kiln.Request
---@param lacks_xlinker? boolean whether the compiler has no -Xlinker flag, as tcc has not
---@return table flags nested lists
function M.library_flags(request, lacks_xlinker)
  local list = {}
  for i, folder in ipairs(request.lib_dirs or NONE) do
    list[i] = { "-L", folder, run_path(folder, lacks_xlinker) }
  end
  for _, item in ipairs(request.libs or NONE) do
    list[#list + 1] = library_flag(item, request.cwd, lacks_xlinker)
  end
  return list
end

return M
