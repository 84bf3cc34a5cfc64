-- Parses a caller's gcc-style flags. Steps run in a scratch folder, so this module makes the
-- relative paths in the flags absolute, including those in response files and those that the driver
-- passes on to its tools. It also notes the files and folders that the flags name.
--
-- Whether an unknown flag's operand is a path can only be guessed. A plan with side outputs has no
-- need to guess, since the engine watches which relative paths its steps use.
local kiln = require "kiln"
local syntax = require "kiln.plugins.lib.flags.syntax"

local M = { words = syntax.words, set_of = syntax.set_of }

local RESPONSE_DEPTH_MAX = 16

-- An unknown flag's bare operand, such as "all", may be a path only if its name has one of these.
local PATH_WORDS = M.set_of [[
  plugin specs profile script list allowlist blacklist ignorelist file config dir path toolchain
]]
-- The driver preprocesses inputs that have these suffixes.
local SOURCE_SUFFIXES = M.set_of "c cc cp cpp cxx c++ C CPP S sx"
local OTHER_INPUT_SUFFIXES = M.set_of "a o so s cu"
-- These flags pass one word on to a tool, whatever commas the word holds.
local PASSES_WORD = {
  preprocessor = "-Xpreprocessor",
  compiler = "-Xclang",
  assembler = "-Xassembler",
  linker = "-Xlinker",
}
local TOOLS = { "preprocessor", "compiler", "assembler", "linker" }

--- A parsed list of flags.
---@class kiln.Flags
---@field list string[] the flags' words, for a command line
---@field driver kiln.Flag[] all the flags, in order
---@field preprocessor kiln.Flag[] the flags that the driver passes on to the preprocessor
---@field compiler kiln.Flag[] likewise for clang's compiler proper
---@field assembler kiln.Flag[] likewise for the assembler
---@field linker kiln.Flag[] likewise for the linker
---@field files string[] the files that the flags name
---@field folders string[] the folders that the flags add to a search path
---@field guesses string[] the operands that may be relative paths, and were left as they are
---@field allows_side_outputs? boolean whether the flags are for a plan that can have side outputs
---@field cwd? string the caller's folder
---@field has_sources? boolean whether the flags name source files to compile
---@field depends_on_files? boolean whether parsing looked at a file, and so may differ next time

--- Flattens words, and replaces each @FILE by its words. The compiler cannot be left to read a
--- response file, since the paths in it are relative too.
---@param flags kiln.Flags
---@param words table nested lists, in which `false` stands for nothing
---@param into string[] the list to append to, which is returned
---@param depth integer how many response files are open
---@return string[]
local function expand(flags, words, into, depth)
  for i = 1, table.maxn(words) do
    local word = words[i]
    local name = type(word) == "string" and word:match "^@(.+)"
    if type(word) == "table" then
      expand(flags, word, into, depth)
    elseif not name then
      into[#into + 1] = word or nil
    elseif depth == RESPONSE_DEPTH_MAX then
      kiln.fail("limit", "the response file %s includes itself", name)
    else
      flags.depends_on_files = true
      expand(
        flags,
        syntax.split(kiln.files.read(kiln.files.absolute(name, flags.cwd))),
        into,
        depth + 1
      )
    end
  end
  return into
end

--- Notes a search folder, and returns its absolute path. A path that begins with "=" or "$" is
--- relative to the sysroot or to the library's own folder, so it stays as it is.
---@param flags kiln.Flags
---@param path string
---@return string
local function folder(flags, path)
  if path == "" or path == "-" or path:find "^[=$]" then return path end
  flags.folders[#flags.folders + 1] = kiln.files.absolute(path, flags.cwd)
  return flags.folders[#flags.folders]
end

--- Returns the absolute path of a word that names something in the caller's folder. Any other word
--- stays as it is, for the tool to search for.
---@param flags kiln.Flags
---@param word string
---@return string
local function if_present(flags, word)
  local path = kiln.files.absolute(word, flags.cwd)
  local kind = word ~= "" and kiln.files.kind(path)
  flags.depends_on_files = true
  if kind == "file" or kind == "program" then flags.files[#flags.files + 1] = path end
  return kind and path or word
end

--- Guesses whether an unknown flag's operand is a path.
---@param flag kiln.Flag a flag that syntax.lua does not know
---@return boolean
local function may_name_path(flag)
  if flag.name:find "^%-W" then return false end
  for word in flag.name:gmatch "%a+" do
    if PATH_WORDS[word] or PATH_WORDS[word:sub(2)] then return true end
  end
  return flag.operand:find "[./]" ~= nil
end

--- Tells whether a word that seems to be an input could be the operand of the flag before it, as in
--- `-Map k.map`.
---@param flag kiln.Flag
---@param before kiln.Flag?
---@return boolean
local function may_be_operand(flag, before)
  if flag.name ~= "" or not before or before.operand then return false end
  local suffix = flag.operand:gsub("%.so%.[%d.]+$", ".so"):match "%.([^.]*)$"
  return not (SOURCE_SUFFIXES[suffix] or OTHER_INPUT_SUFFIXES[suffix])
end

--- Makes a flag's operand absolute, if it is a path.
---@param flags kiln.Flags
---@param flag kiln.Flag
---@param before kiln.Flag? the flag before it
local function make_absolute(flags, flag, before)
  local given = flag.operand
  if not given then return end
  local is_guess = may_be_operand(flag, before) or not flag.kind and may_name_path(flag)
  if is_guess and flags.allows_side_outputs then
    if given:find "^[^/]" then table.insert(flags.guesses, given) end
  elseif flag.kind == "folder" then
    flag.operand = folder(flags, given)
  elseif flag.kind == "folders" then
    flag.operand = given:gsub("[^:]+", function(path)
      return folder(flags, path)
    end)
  elseif flag.kind == "file" or is_guess then
    flag.operand = if_present(flags, given)
  end
  local words = flag.words
  words[#words] = words[#words]:sub(1, -#given - 1) .. flag.operand
end

--- Lists the words that a flag passes on to a tool.
---@param flags kiln.Flags
---@param carrier kiln.Flag a flag such as -Wl, or -Xlinker
---@return string[]
local function carried_by(flags, carrier)
  if not carrier.name:find ",$" then return { carrier.operand } end
  local words = {}
  for word in carrier.operand:gmatch "[^,]+" do
    -- To a tool, a name after "@" that is no file is a word like any other.
    local is_response = word:find "^@."
      and kiln.files.kind(kiln.files.absolute(word:sub(2), flags.cwd))
    if is_response then
      expand(flags, { word }, words, 0)
    else
      words[#words + 1] = word
    end
  end
  return words
end

--- Rewrites a flag such as -Wl, to pass on other words. A comma in a path would split the path, so
--- then each word gets a flag of its own.
---@param carrier kiln.Flag
---@param words string[] the words to pass on
local function refill(carrier, words)
  if not carrier.name:find ",$" then
    carrier.words = { PASSES_WORD[carrier.kind], words[1] }
  elseif table.concat(words):find "," or not words[1] then
    carrier.words = {}
    for _, word in ipairs(words) do
      table.insert(carrier.words, PASSES_WORD[carrier.kind])
      table.insert(carrier.words, word)
    end
  else
    carrier.words = { carrier.name .. table.concat(words, ",") }
  end
end

--- Parses the flags that are passed on to a tool, and makes their paths absolute. A flag may be in
--- one carrier and its operand in the next, so the words of all carriers are parsed together.
---@param flags kiln.Flags
---@param tool kiln.Tool
---@return kiln.Flag[]
local function read_passed(flags, tool)
  local carriers = {}
  local words = {}
  local ends = { [0] = 0 } -- the index in `words` of each carrier's last word
  for _, flag in ipairs(flags.driver) do
    if flag.kind == tool and flag.operand then
      for _, word in ipairs(carried_by(flags, flag)) do
        words[#words + 1] = word
      end
      carriers[#carriers + 1] = flag
      ends[#carriers] = #words
    end
  end
  local parsed = syntax.parse(words, tool)
  for i, flag in ipairs(parsed) do
    make_absolute(flags, flag, parsed[i - 1])
  end
  words = syntax.words(parsed)
  for i, carrier in ipairs(carriers) do
    refill(carrier, table.move(words, ends[i - 1] + 1, ends[i], 1, {}))
  end
  return parsed
end

--- Parses flags, and makes the paths in them absolute.
---@param words table nested lists
---@param cwd string? the folder that relative paths start from; by default the current one
---@param allows_side_outputs? boolean whether they are for a plan that uses side_outputs.lua
---@return kiln.Flags
function M.read(words, cwd, allows_side_outputs)
  local flags =
    { files = {}, folders = {}, guesses = {}, cwd = cwd, allows_side_outputs = allows_side_outputs }
  flags.driver = syntax.parse(expand(flags, words, {}, 0), "driver")
  for i, flag in ipairs(flags.driver) do
    make_absolute(flags, flag, flags.driver[i - 1])
    -- With no side outputs the depfile is kiln's, and must name system headers too.
    if flag.name == "-MMD" and not allows_side_outputs then flag.words[1] = "-MD" end
    if flag.name == "" and SOURCE_SUFFIXES[flag.operand:match "%.([^.]*)$"] then
      flags.has_sources = true
    end
  end
  for _, tool in ipairs(TOOLS) do
    flags[tool] = read_passed(flags, tool)
  end
  flags.list = syntax.words(flags.driver)
  return flags
end

--- Finds where a compiler's words change from programs, such as `ccache gcc`, to flags. A response
--- file counts as flags.
---@param words string[]
---@return integer count the number of words before the flags
function M.count_programs(words)
  local count = 1
  local at = 0
  for _, flag in ipairs(syntax.parse(words, "driver")) do
    at = at + #flag.words
    if flag.name == "" and not flag.operand:find "^@" then count = at end
  end
  return count
end

--- Gives the set of sanitizers that are on after some lists of flags.
---@param ... kiln.Flags
---@return table<string, true>
function M.sanitizers(...)
  local on = {}
  for _, flags in ipairs { ... } do
    for _, flag in ipairs(flags.driver) do
      local turns_on = flag.name == "-fsanitize="
      if turns_on or flag.name == "-fno-sanitize=" then
        for name in (flag.operand or ""):gmatch "[^,]+" do
          if name == "all" then on = {} end
          on[name] = turns_on or nil
        end
      end
    end
  end
  return on
end

--- Finds the last flag that has one of some names.
---@param flags kiln.Flag[]
---@param names table<string, true> usual spellings, as in kiln.Flag
---@return kiln.Flag?
function M.find(flags, names)
  for i = #flags, 1, -1 do
    if names[flags[i].name] then return flags[i] end
  end
  return nil
end

return M
