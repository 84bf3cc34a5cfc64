-- Reads the options that all C-like backends share: the source text or file, the macros, and the
-- objects and libraries to link.
local includes = require "kiln.plugins.lib.source.includes"
local kiln = require "kiln"

local M = {}

---@param name string
---@return string
local function line_directive(name)
  return '#line 1 "' .. name:gsub('[\\"]', "\\%0"):gsub("\n", "\\n") .. '"\n'
end

--- Puts a #line before a text, so that diagnostics and __FILE__ give it another name.
---@param name string the file name to report
---@param text string
---@return string
function M.placed(name, text)
  return kiln.util.join { line_directive(name), text }
end

--- Gives the value that a request's steps get for one of the backend's variables.
---@param request kiln.Request
---@param name string
---@return string value empty if the variable is unset
function M.variable(request, name)
  local value = request.env and request.env[name]
  if value == nil then value = os.getenv(name) end
  return tostring(value or "")
end

--- Adapts the text of a request's `file` to be staged in a scratch folder.
---@param request kiln.Request
---@param text string the file's text
---@return string text with the file's name, and with its quoted includes made absolute
---@return string? folder the file's folder, if a macro may name a file there
function M.of_file(request, text)
  local folder = request.file:match "^(.*/)"
  local directives = includes.scan(text)
  local pieces, needs_folder = includes.make_absolute(text, directives, folder)
  if next(directives.tested) and not needs_folder then
    local macros = require "kiln.plugins.lib.source.macros"
    needs_folder = macros.may_test_files(directives, request, M.defines(request.defines))
  end
  table.insert(pieces, 1, line_directive(request.file))
  return kiln.util.join(pieces), needs_folder and folder or nil
end

local NONE = {}
local TAKES_OBJECTS = { shared = true, executable = true, static = true }

--- Gives a request's source text, if it has any. A `file` is read now, because a generator may
--- reuse the name for its next kernel.
---@param request kiln.Request
---@param backend string the backend's name, for errors
---@param checks_objects? boolean whether the backend itself decides which outputs take `objects`
---@return string? text
---@return string? folder as `of_file` gives it
---@return string? original the file's text as it was read
function M.of(request, backend, checks_objects)
  local has_objects = request.objects and request.objects[1]
  if request.source and request.file then
    kiln.fail("usage", "%s takes 'source' or 'file', not both", backend)
  elseif not (request.source or request.file or has_objects) then
    kiln.fail("usage", "%s needs 'source', 'file' or 'objects'", backend)
  elseif has_objects and not (checks_objects or TAKES_OBJECTS[request.output]) then
    kiln.fail("usage", "'objects' are linked, so the output must be shared or executable")
  end
  if not request.file then return request.source end
  local original = kiln.files.read(request.file)
  local text, folder = M.of_file(request, original)
  return text, folder, original
end

--- Gives the step that fails if a source, which is compiled in place, is not as it was submitted.
---@param file string
---@param copy string the staged file that has the submitted text
---@return kiln.Step
function M.unchanged_step(file, copy)
  return { kiln.program, "run", kiln.plugin_file "lib/source/unchanged.lua", file, copy }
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

--- Gives the output that an option's item stands for, waiting for it if need be.
---@param item any an artifact:file(), or an artifact or its future, which means the first output
---@param option string the option's name, for errors
---@return kiln.File
function M.file_of(item, option)
  if type(item) == "table" and item.wait then item = item:wait() end
  if type(item) == "table" and item.artifact then return item end
  if type(item) ~= "table" or not item.outcome then
    local format = "'%s' holds %s, artifacts and futures, not a %s"
    kiln.fail("usage", format, option, option == "headers" and "texts" or "paths", type(item))
  end
  return item:file()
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
      local file = M.file_of(item, "objects")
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

--- Tells whether an item of `libs` is a file, and not a name for the linker to search for.
---@param item any
---@return boolean
function M.is_library_file(item)
  return type(item) ~= "string" or item:find "/" ~= nil or item:find "%.a$" ~= nil
end

--- Gives the flags that link one item of `libs`.
---@param item any an artifact, a future, a path, or a name such as "m", "-lm" or "libz.so.1"
---@param cwd string?
---@param lacks_xlinker? boolean
---@return string|table
local function library_flag(item, cwd, lacks_xlinker)
  local path
  if type(item) ~= "string" then
    local file = M.file_of(item, "libs")
    path = file.artifact:path(file.name)
  elseif M.is_library_file(item) then
    path = kiln.files.absolute(item, cwd)
  else
    return "-l" .. item:gsub("^%-l", ""):gsub("^.*%.so[.%d]*$", ":%0")
  end
  return { path, run_path(path:match "^(.*/)", lacks_xlinker) }
end

--- Gives the name under which an item of `libs` is staged, if it is a static library's artifact.
---@param index integer the item's
---@param item any
---@return string? name
---@return kiln.File? file
local function staged_library(index, item)
  local file = type(item) ~= "string" and M.file_of(item, "libs")
  if not (file and file.name:find "%.a$") then return nil end
  return ("kiln-libs/%d/%s"):format(index, file.name:match "[^/]*$"), file
end

--- Stages the static libraries among the artifacts in `libs`. Nothing needs them once they are
--- linked, so their paths in the cache can stay out of the key.
---@param request kiln.Request
---@param files table<string, string|kiln.File> gains them
function M.stage_libraries(request, files)
  for i, item in ipairs(request.libs or NONE) do
    local name, file = staged_library(i, item)
    if name then files[name] = file end
  end
end

--- Gives the flags that link a request's `libs`, and that let the dynamic loader find them.
---@param request kiln.Request
---@param lacks_xlinker? boolean whether the compiler has no -Xlinker flag, as tcc has not
---@param at? string if `stage_libraries` is used, what the command puts before a staged name
---@return table flags nested lists
function M.library_flags(request, lacks_xlinker, at)
  local list = {}
  for i, folder in ipairs(request.lib_dirs or NONE) do
    list[i] = { "-L", folder, run_path(folder, lacks_xlinker) }
  end
  for i, item in ipairs(request.libs or NONE) do
    local staged = at and staged_library(i, item)
    list[#list + 1] = staged and at .. staged or library_flag(item, request.cwd, lacks_xlinker)
  end
  return list
end

return M
