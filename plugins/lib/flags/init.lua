-- A caller's gcc-style flags, parsed once, and made to mean in a scratch folder what they meant in
-- the caller's.
local kiln = require "kiln"
local syntax = require "kiln.plugins.lib.flags.syntax"

local M = { words = syntax.words }

local RESPONSE_DEPTH_MAX = 16

---@param words string
---@return table<string, true>
function M.set_of(words)
  local set = {}
  for word in words:gmatch "%S+" do
    set[word] = true
  end
  return set
end

-- A bare operand such as "all" is a path only for an unknown flag whose name has one of these.
local PATH_WORDS = M.set_of [[
  plugin specs profile script list allowlist blacklist ignorelist file config dir path toolchain
]]
-- The driver preprocesses inputs that have these suffixes.
local SOURCE_SUFFIXES = M.set_of "c cc cp cpp cxx c++ C CPP S sx"
-- These hand one word on to a tool, whatever commas it holds.
local PASSES_WORD = {
  preprocessor = "-Xpreprocessor",
  compiler = "-Xclang",
  assembler = "-Xassembler",
  linker = "-Xlinker",
}
local TOOLS = { "preprocessor", "compiler", "assembler", "linker" }

--- What has been read of a list of flags.
---@class kiln.Flags
---@field list string[] their words, for a command line
---@field driver kiln.Flag[] all of them, in order
---@field preprocessor kiln.Flag[] what they hand on to that tool
---@field compiler kiln.Flag[]
---@field assembler kiln.Flag[]
---@field linker kiln.Flag[]
---@field files string[] those that the flags name
---@field folders string[] those that they add to a search
---@field cwd? string
---@field has_sources? boolean
---@field has_looked? boolean at any file, so that the same words may read differently next time

--- Splits a response file as gcc does: at white space, minding quotes and backslashes.
---@param text string
---@return string[]
local function split(text)
  local words, word, quote, escaped = {}, nil, nil, false
  for char in (text .. " "):gmatch "." do
    if
      escaped or (char ~= "\\" and (quote and char ~= quote or not quote and char:find "[^%s'\"]"))
    then
      word, escaped = word or {}, false
      word[#word + 1] = char
    elseif char == "\\" then
      escaped = true
    elseif char:find "['\"]" then
      word, quote = word or {}, not quote and char or nil
    elseif word then
      words[#words + 1], word = table.concat(word), nil
    end
  end
  return words
end

--- Response files are read here, since the paths in them are relative too.
---@param flags kiln.Flags
---@param words table nested lists, in which `false` stands for nothing
---@param into string[]
---@param depth integer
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
      flags.has_looked = true
      expand(flags, split(kiln.files.read(kiln.files.absolute(name, flags.cwd))), into, depth + 1)
    end
  end
  return into
end

--- A path that begins with "=" or "$" is from the sysroot or the library's own folder.
---@param flags kiln.Flags
---@param path string
---@return string
local function folder(flags, path)
  if path == "" or path == "-" or path:find "^[=$]" then return path end
  flags.folders[#flags.folders + 1] = kiln.files.absolute(path, flags.cwd)
  return flags.folders[#flags.folders]
end

--- A name that is not in the caller's folder is left for the tool to search for.
---@param flags kiln.Flags
---@param word string
---@return string
local function if_present(flags, word)
  local path = kiln.files.absolute(word, flags.cwd)
  local kind = word ~= "" and kiln.files.kind(path)
  flags.has_looked = true
  if kind == "file" or kind == "program" then flags.files[#flags.files + 1] = path end
  return kind and path or word
end

---@param flag kiln.Flag that the syntax does not know
---@return boolean
local function may_name_path(flag)
  if flag.name:find "^%-W" then return false end
  for word in flag.name:gmatch "%a+" do
    if PATH_WORDS[word] or PATH_WORDS[word:sub(2)] then return true end
  end
  return flag.operand:find "[./]" ~= nil
end

--- Makes a flag's operand absolute, if it is a path.
---@param flags kiln.Flags
---@param flag kiln.Flag
local function anchor(flags, flag)
  local given, words = flag.operand, flag.words
  if not given then return end
  if flag.kind == "folder" then
    flag.operand = folder(flags, given)
  elseif flag.kind == "folders" then
    flag.operand = given:gsub("[^:]+", function(path)
      return folder(flags, path)
    end)
  elseif flag.kind == "file" or not flag.kind and may_name_path(flag) then
    flag.operand = if_present(flags, given)
  end
  words[#words] = words[#words]:sub(1, -#given - 1) .. flag.operand
end

---@param flags kiln.Flags
---@param carrier kiln.Flag such as -Wl, or -Xlinker
---@return string[] what it hands on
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

--- A comma in a path would split it, so then each word is handed on by itself.
---@param carrier kiln.Flag
---@param words string[] what it is to hand on
local function refill(carrier, words)
  if not carrier.name:find ",$" then
    carrier.words = { PASSES_WORD[carrier.kind], words[1] }
  elseif table.concat(words):find "," or not words[1] then
    carrier.words = {}
    for i, word in ipairs(words) do
      carrier.words[2 * i - 1], carrier.words[2 * i] = PASSES_WORD[carrier.kind], word
    end
  else
    carrier.words = { carrier.name .. table.concat(words, ",") }
  end
end

--- Parses what is handed on to a tool. A flag of its may be in one carrier and the operand in the
--- next.
---@param flags kiln.Flags
---@param tool kiln.Tool
---@return kiln.Flag[]
local function read_passed(flags, tool)
  local carriers, ends, words = {}, { [0] = 0 }, {}
  for _, flag in ipairs(flags.driver) do
    if flag.kind == tool and flag.operand then
      for _, word in ipairs(carried_by(flags, flag)) do
        words[#words + 1] = word
      end
      carriers[#carriers + 1], ends[#ends + 1] = flag, #words
    end
  end
  local parsed = syntax.parse(words, tool)
  for _, flag in ipairs(parsed) do
    anchor(flags, flag)
  end
  words = syntax.words(parsed)
  for i, carrier in ipairs(carriers) do
    refill(carrier, table.move(words, ends[i - 1] + 1, ends[i], 1, {}))
  end
  return parsed
end

---@param words table nested lists
---@param cwd string?
---@return kiln.Flags
function M.read(words, cwd)
  local flags = { files = {}, folders = {}, cwd = cwd }
  flags.driver = syntax.parse(expand(flags, words, {}, 0), "driver")
  for _, flag in ipairs(flags.driver) do
    anchor(flags, flag)
    -- The depfile is kiln's, and must name system headers too.
    if flag.name == "-MMD" then flag.words[1] = "-MD" end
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

--- Divides a compiler's words into the programs to run, such as `ccache gcc`, and the flags that
--- follow the last of those. A response file holds flags.
---@param words string[]
---@return integer count of the words before the flags
function M.count_programs(words)
  local count, at = 1, 0
  for _, flag in ipairs(syntax.parse(words, "driver")) do
    at = at + #flag.words
    if flag.name == "" and not flag.operand:find "^@" then count = at end
  end
  return count
end

--- The sanitizers that some lists of flags leave on.
---@param ... kiln.Flags
---@return table<string, true>
function M.sanitizers(...)
  local on = {}
  for _, flags in ipairs { ... } do
    for _, flag in ipairs(flags.driver) do
      local is_on = flag.name == "-fsanitize=" or nil
      local names = (is_on or flag.name == "-fno-sanitize=") and flag.operand or ""
      for name in names:gmatch "[^,]+" do
        on = name == "all" and {} or on
        on[name] = is_on
      end
    end
  end
  return on
end

--- The last of some flags that has one of the names.
---@param flags kiln.Flag[]
---@param names table<string, true>
---@return kiln.Flag?
function M.find(flags, names)
  for i = #flags, 1, -1 do
    if names[flags[i].name] then return flags[i] end
  end
  return nil
end

return M
