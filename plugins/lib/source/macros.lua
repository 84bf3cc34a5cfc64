-- Whether a source's conditions may ask for a file through a macro that is defined elsewhere. A
-- quoted __has_include looks beside the file that expands it, not the one that defines it.
local flag_reader = require "kiln.plugins.lib.flags"
local includes = require "kiln.plugins.lib.source.includes"
local kiln = require "kiln"

local M = {}

local READS_HEADER = flag_reader.set_of "-include -imacros"
local SYSTEM_FOLDERS = { "/usr/local/include", "/usr/include" }
local VARIABLES = { "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH" }
local NONE = {}

-- To survey a header takes much longer than to read it.
local surveys = setmetatable({}, { __mode = "v" }) ---@type table<string, kiln.Survey>

---@param path string
---@return kiln.Survey?
local function survey_file(path)
  local file = io.open(path, "rb")
  if not file then return nil end
  local text = file:read "*a" or ""
  file:close()
  local survey = surveys[text] or includes.survey(text)
  surveys[text] = survey
  return survey
end

--- The directives that a request's macros and flags stand for.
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
      local form = flag.name == "-D" and "#define %s" or READS_HEADER[flag.name] and '#include "%s"'
      if form and flag.operand then lines[#lines + 1] = form:format(flag.operand) end
    end
  end
  return table.concat(lines, "\n")
end

--- Where headers are sought, but for the compiler's own.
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

--- One spelling for a path, or else headers that include each other by ".." would have no end.
---@param path string
---@return string
local function normalized(path)
  local names = {}
  for name in path:gmatch "[^/]+" do
    if name == ".." then
      table.remove(names)
    elseif name ~= "." then
      table.insert(names, name)
    end
  end
  return table.concat(names, "/")
end

--- Follows every include to every file that it could mean, whatever the conditions around it.
---@param survey kiln.Survey
---@param own_folder string
---@param folders string[]
---@param seen table<string, true>
---@return boolean
local function reaches_question(survey, own_folder, folders, seen)
  if survey.defines_question or survey.includes_more then return true end
  for _, name in ipairs(survey.headers) do
    for i = 0, #folders do
      local path = kiln.files.absolute(name, folders[i] or own_folder)
      local spelling = normalized(path)
      local kind = not seen[spelling] and kiln.files.kind(path)
      local header = (kind == "file" or kind == "program") and survey_file(path)
      seen[spelling] = true
      if header and reaches_question(header, path:match "^(.*/)", folders, seen) then
        return true
      end
    end
  end
  return false
end

---@param survey kiln.Survey
---@param request kiln.Request
---@return boolean
local function tests_unknown_macro(survey, request)
  for name in pairs(survey.tested) do
    if type((request.defines or NONE)[name]) ~= "number" then return true end
  end
  return false
end

---@param survey kiln.Survey of the request's `file`
---@param request kiln.Request
---@param defines string[] as NAME or NAME=VALUE
---@return boolean
function M.may_ask(survey, request, defines)
  if not tests_unknown_macro(survey, request) then return false end
  local compiler = type(request.compiler) == "table" and request.compiler or NONE
  local flags = flag_reader.read({ { unpack(compiler, 2) }, request.flags or NONE }, request.cwd)
  local folders, folder, seen = search_folders(request, flags), request.file:match "^(.*/)", {}
  return reaches_question(includes.survey(prelude(defines, flags)), folder, folders, seen)
    or reaches_question(survey, folder, folders, seen)
end

return M
