-- Recognises a command that could use a precompiled header: gcc compiling one source to an object,
-- with only flags under which the object is known to stay the same, byte for byte.
--
-- gcc's header is an image of its memory, so it goes on as if it had just read the text. clang
-- replays its header's declarations in another order, which can move code and static initialisers,
-- and it loses some warnings. So clang gets no header.
local compilers = require "kiln.plugins.compilers.variables"
local flag_reader = require "kiln.plugins.lib.flags"
local kiln = require "kiln"
local prefix = require "kiln.plugins.lib.source.prefix"
local programs = require "kiln.plugins.compilers.programs"
local stages = require "kiln.plugins.lib.flags.stages"
local syntax = require "kiln.plugins.lib.flags.syntax"

local M = {}

local set_of = flag_reader.set_of
local DRIVERS = { cc = "c", gcc = "c", ["c++"] = "c++", ["g++"] = "c++" }
local CXX_SUFFIXES = set_of "cc cp cpp cxx c++ C CPP"
local DEPFILE_FLAGS = set_of "-MD -MMD -MP -MF -MT -MQ"
local HARMLESS_LOCAL_FLAGS = set_of "-pipe -fno-lto -fno-ident"
-- These put text before the source's own, or give a result that depends on more than its tokens.
local UNSAFE_FLAGS = set_of "-include -imacros -fsanitize= -Wunused-macros"
-- These variables add flags or outputs that the command does not show.
local UNSAFE_VARIABLES = set_of "DEPENDENCIES_OUTPUT SUNPRO_DEPENDENCIES GCC_COMPARE_DEBUG"

---@class kiln.Compile
---@field compiler string
---@field flags kiln.Flag[] without -c, the source, the object and the depfile
---@field depfile_flags string[] those that make a preprocessor write the command's depfile
---@field source string
---@field object string
---@field text string the source's content
---@field includes kiln.Include[] its leading includes
---@field context kiln.HeaderContext

--- All that a header depends on, besides its includes and the command's macros.
---@class kiln.HeaderContext
---@field command string[] the compiler and its flags, with absolute paths
---@field relative_folders string[] those of its folders that were given as relative paths
---@field language string as for -x
---@field variables table<string, string>
---@field cpu string the processor, if the flags ask about it

--- With debug information, gcc writes another object when a header is precompiled.
---@param flag kiln.Flag
---@return boolean
local function is_safe(flag)
  local name = flag.name
  if UNSAFE_FLAGS[name] or name:find "^%-g" and name ~= "-g0" then return false end
  if name == "-Werror=" and UNSAFE_FLAGS["-W" .. flag.operand] then return false end
  local stage = stages.of(flag)
  return stage == "preprocess" or stage == "compile" or HARMLESS_LOCAL_FLAGS[name] == true
end

---@param compiler string
---@param source string
---@return string?
local function language_of(compiler, source)
  local _, name = programs.kind_by_name(compiler)
  local suffix = source:match "%.([^./]*)$"
  if DRIVERS[name] and CXX_SUFFIXES[suffix] then return "c++" end
  if DRIVERS[name] == "c" and suffix == "c" then return "c" end
  return nil
end

--- A driver names the depfile and its target after the object, so a preprocessor must be told both.
---@param flags kiln.Flag[] the command's flags for its depfile
---@param object string
---@return string[]? words nil if they cannot be told
local function depfile_words(flags, object)
  local words = syntax.words(flags)
  if not flag_reader.find(flags, set_of "-MD -MMD") then return not words[1] and words or nil end
  if not flag_reader.find(flags, set_of "-MT -MQ") then
    table.insert(words, "-MQ")
    table.insert(words, object)
  end
  if flag_reader.find(flags, set_of "-MF") then return words end
  local stem = object:match "^(.*[^/.])%.[^./]+$"
  return stem and { "-MF", stem .. ".d", unpack(words) }
end

--- Sorts a command's flags by their purpose, or gives nil if one is not safe.
---@param argv string[]
---@return table<string, kiln.Flag[]>?
local function sort_flags(argv)
  -- A word that is no flag, such as the source, has the name "".
  local sorted = { [""] = {}, ["-c"] = {}, ["-o"] = {}, depfile = {}, others = {} }
  for _, flag in ipairs(syntax.parse({ unpack(argv, 2) }, "driver")) do
    local list = DEPFILE_FLAGS[flag.name] and sorted.depfile or sorted[flag.name]
    local is_hidden = flag.kind and (flag.operand or "@"):find "^@"
    if is_hidden or not (list or is_safe(flag)) then return nil end
    table.insert(list or sorted.others, flag)
  end
  return sorted
end

--- Lists the flags other than those that define a macro.
---@param flags kiln.Flag[]
---@return string[]
local function without_macros(flags)
  local kept = {}
  for _, flag in ipairs(flags) do
    if flag.name ~= "-D" and flag.name ~= "-U" then table.insert(kept, flag) end
  end
  return syntax.words(kept)
end

---@param invocation kiln.Invocation
---@param flags kiln.Flag[]
---@param language string
---@return kiln.HeaderContext?
local function context_of(invocation, flags, language)
  local variables = {}
  for name, value in pairs(invocation.variables) do
    if UNSAFE_VARIABLES[name] then return nil end
    local is_read = name ~= "PWD" and compilers.variable(name, invocation) == "result"
    if is_read then variables[name] = value end
  end
  local relative_folders = {}
  for _, flag in ipairs(flags) do
    local folder = flag.kind == "folder" and flag.operand or "/"
    if folder:find "^[^/]" then table.insert(relative_folders, kiln.files.absolute(folder)) end
  end
  local compiler = invocation.argv[1]
  if compiler:find "/" then compiler = kiln.files.absolute(compiler) end
  return {
    command = { compiler, unpack(flag_reader.read(without_macros(flags)).list) },
    relative_folders = relative_folders,
    language = language,
    variables = variables,
    cpu = compilers.depends_on_cpu(invocation) and kiln.cpu.signature or "",
  }
end

--- Describes an invocation, or gives nil if no header is safe for it.
---@param invocation kiln.Invocation
---@return kiln.Compile?
function M.of(invocation)
  local sorted = sort_flags(invocation.argv)
  if not (sorted and sorted["-c"][1] and #sorted[""] == 1 and #sorted["-o"] == 1) then
    return nil
  end
  local source = sorted[""][1].operand --[[@as string]]
  local object = sorted["-o"][1].operand --[[@as string]]
  local language = language_of(invocation.argv[1], source)
  local depfile_flags = depfile_words(sorted.depfile, object)
  -- A wrong object is removed, so it must not be a device or a name such as /dev/stdout.
  local is_removable = object:find "%.%w+$" and (kiln.files.kind(object) or "file") == "file"
  if not (language and depfile_flags and is_removable) then return nil end
  if kiln.files.kind(source) ~= "file" then return nil end
  local is_readable, text = pcall(kiln.files.read, source)
  local includes = is_readable and prefix.leading_includes(text) or {}
  local context = includes[1] and context_of(invocation, sorted.others, language)
  if not context then return nil end
  return {
    compiler = invocation.argv[1],
    flags = sorted.others,
    depfile_flags = depfile_flags,
    source = source,
    object = object,
    text = text,
    includes = includes,
    context = context,
  }
end

return M
