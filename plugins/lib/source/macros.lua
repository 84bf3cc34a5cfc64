-- Tells whether a source's #if may test for a file through a macro that a header or a flag defines.
-- A quoted __has_include looks beside the file that expands it, not the file that defines it. Such
-- a source must be compiled in its own folder, so this module follows its includes to find out.
local flag_reader = require "kiln.plugins.lib.flags"
local includes = require "kiln.plugins.lib.source.includes"
local kiln = require "kiln"

local M = {}

local READS_HEADER = flag_reader.set_of "-include -imacros"
local SYSTEM_FOLDERS = { "/usr/local/include", "/usr/include" }
local VARIABLES = { "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH" }
local NONE = {}

---@param path string
---@return kiln.Directives?
local function scan_file(path)
  local file = io.open(path, "rb")
  if not file then return nil end
  local text = file:read "*a" or ""
  file:close()
  return includes.scan(text)
end

--- Writes the directives that a request's macros and flags stand for.
---@param defines string[]
---@param flags kiln.Flags
---@return string
local function prelude(defines, flags)
  local lines = {}
  for i, define in ipairs(defines) do
    lines[i] = "#define " .. define
  end
  for _, list in ipairs { flags.driver, flags.preprocessor, flags.compiler } do
    for _, flag in ipairs(list) do
      if flag.operand and flag.name == "-D" then
        lines[#lines + 1] = "#define " .. flag.operand
      elseif flag.operand and READS_HEADER[flag.name] then
        lines[#lines + 1] = ('#include "%s"'):format(flag.operand)
      end
    end
  end
  return table.concat(lines, "\n")
end

--- Lists the folders where headers are sought, apart from the compiler's own.
---@param request kiln.Request
---@param flags kiln.Flags
---@return string[]
local function search_folders(request, flags)
  local folders = {}
  for _, list in ipairs { request.include_dirs or NONE, flags.folders, SYSTEM_FOLDERS } do
    table.move(list, 1, #list, #folders + 1, folders)
  end
  for _, name in ipairs(VARIABLES) do
    for folder in ((request.env or NONE)[name] or os.getenv(name) or ""):gmatch "[^:]+" do
      folders[#folders + 1] = kiln.files.absolute(folder, request.cwd)
    end
  end
  return folders
end

--- Tells whether a text, or any header that it reaches, may define a file test. The search follows
--- every include to every file that it could mean, whatever the conditions around it.
---@param directives kiln.Directives
---@param own_folder string the text's folder
---@param folders string[] the search path
---@param seen table<string, true> the paths that have been visited
---@return boolean
local function reaches_file_test(directives, own_folder, folders, seen)
  if directives.defines_file_test or directives.has_computed_include then return true end
  for _, name in ipairs(directives.headers) do
    for i = 0, #folders do
      local path = kiln.files.absolute(name, folders[i] or own_folder)
      -- Headers that include each other by ".." would otherwise get ever longer paths.
      local spelling = includes.normalize(path)
      local kind = not seen[spelling] and kiln.files.kind(path)
      local header = (kind == "file" or kind == "program") and scan_file(path)
      seen[spelling] = true
      if header and reaches_file_test(header, path:match "^(.*/)", folders, seen) then
        return true
      end
    end
  end
  return false
end

--- Tells whether a condition expands any macro that the request does not define as a number.
---@param directives kiln.Directives
---@param request kiln.Request
---@return boolean
local function tests_unknown_macro(directives, request)
  for name in pairs(directives.tested) do
    if type((request.defines or NONE)[name]) ~= "number" then return true end
  end
  return false
end

--- Tells whether the conditions in a request's `file` may expand to a file test.
---@param directives kiln.Directives what includes.scan found in the file
---@param request kiln.Request
---@param defines string[] as NAME or NAME=VALUE
---@return boolean
function M.may_test_files(directives, request, defines)
  if not tests_unknown_macro(directives, request) then return false end
  local compiler = type(request.compiler) == "table" and request.compiler or NONE
  local flags = flag_reader.read({ { unpack(compiler, 2) }, request.flags or NONE }, request.cwd)
  local folders = search_folders(request, flags)
  local folder = request.file:match "^(.*/)"
  local seen = {}
  return reaches_file_test(includes.scan(prelude(defines, flags)), folder, folders, seen)
    or reaches_file_test(directives, folder, folders, seen)
end

return M
