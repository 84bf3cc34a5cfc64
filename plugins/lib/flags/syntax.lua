-- Groups the words of a gcc-style command line into flags and their operands. One flag has many
-- spellings (-Idir, -I dir, --include-directory=dir), so tables give each flag's usual name and the
-- kind of its operand, for the driver and for each tool that the driver runs.
local M = {}

local NONE = {}

--- A flag with its operand, however the two were written.
---@class kiln.Flag
---@field name string its usual spelling, with any "=" or "," before the operand; "" for an input
---@field operand? string
---@field kind? kiln.OperandKind nil if the flag is not known to take an operand
---@field words string[] as on a command line; the last word ends with the operand

--- A "word" is never a path. A tool's name says that the operand is handed on to that tool.
---@alias kiln.OperandKind "word"|"file"|"folder"|"folders"|kiln.Tool
---@alias kiln.Tool "preprocessor"|"compiler"|"assembler"|"linker"

---@class kiln.Syntax
---@field spellings table<string, { name: string, kind: kiln.OperandKind?, is_separate: boolean }>
---@field joined table<string, string[]> the spellings that an operand may follow at once, by their
---first two characters, the longest first

--- Makes a set from a list of words.
---@param words string the words, with white space between them
---@return table<string, true>
function M.set_of(words)
  local set = {}
  for word in words:gmatch "%S+" do
    set[word] = true
  end
  return set
end

---@param joined table<string, string[]> as in kiln.Syntax
---@param text string a spelling
local function add_joined(joined, text)
  local list = joined[text:sub(1, 2)] or {}
  local place = 1
  while list[place] and #list[place] > #text do
    place = place + 1
  end
  table.insert(list, place, text)
  joined[text:sub(1, 2)] = list
end

--- Builds a tool's syntax from its table of flags. Each list in the table follows this grammar:
---
---   list      = entry { " " entry }
---   entry     = spelling { "|" spelling }    the usual spelling comes first
---   spelling  = TEXT "*"                     the operand is joined to it, or is the next word
---             | TEXT "=" | TEXT ","          the operand is joined to it
---             | TEXT "!"                     there is no operand
---             | TEXT                         the operand is the next word
---
--- A long option whose operand may be the next word may also have "=" before its operand.
---@param entries table<kiln.OperandKind, string>
---@return kiln.Syntax
local function compile(entries)
  local spellings = {}
  local joined = {}
  for kind, list in pairs(entries) do
    for entry in list:gmatch "%S+" do
      local name = entry:match "^[^|*!]+"
      for text, mark in entry:gmatch "([^|*!]+)([*!]?)" do
        local is_separate = mark ~= "!" and not text:find "[=,]$"
        spellings[text] = { name = name, kind = mark ~= "!" and kind, is_separate = is_separate }
        if text:find "^%-%-" and is_separate then
          spellings[text .. "="] = { name = name, kind = kind, is_separate = false }
        end
        if mark == "*" or text:find ",$" then add_joined(joined, text) end
      end
    end
  end
  return { spellings = spellings, joined = joined }
end

local DRIVER = {
  word = [[
    -D*|--define-macro -U*|--undefine-macro -A|--assert -l* -u|--force-link -z -e|--entry
    -x*|--language -o|--output -target|--target --param -mllvm -MF* -MT* -MQ* -MJ -std=|--std
    -march=|--machine-arch= -mtune=|--machine-tune= -mcpu=|--machine-cpu= -fsanitize=|--sanitize=
    -iwithprefix*|--include-with-prefix -iwithprefixbefore* -iwithsysroot* -imultilib -dumpbase
    -dumpdir -arch -gencode -I-!|--include-barrier! -g!|--debug! -coverage!|--coverage!
    -static!|--static!
  ]],
  file = [[
    -include*|--include|--pre-include -imacros*|--imacros -include-pch -ivfsoverlay -T*
    -specs=|--specs --config
  ]],
  folder = [[
    -I*|--include-directory|--include-path -iquote* -isystem*|--system-include -isystem-after
    -cxx-isystem* -idirafter*|--include-directory-after -iprefix*|--include-prefix -isysroot*
    --sysroot -L*|--library-directory|--library-path -B*|--prefix
  ]],
  preprocessor = "-Wp, -Xpreprocessor",
  compiler = "-Xclang",
  assembler = "-Wa, -Xassembler|--for-assembler",
  linker = "-Wl, -Xlinker|--for-linker",
}

local LINKER = {
  word = [[
    -l*|--library -z -u|--undefined -e|--entry -m -soname|-soname=|--soname|-h --wrap --defsym
    --exclude-libs -Bstatic!|-dn!|-non_shared!|-static!|--static!
  ]],
  file = "-T*|--script --version-script --dynamic-list",
  folder = "-L*|--library-path --sysroot",
  folders = "-rpath|-rpath=|--rpath|-R -rpath-link|-rpath-link=|--rpath-link",
}

-- These are only the flags that nvcc.lua asks about. DRIVER has those of nvcc's that name paths.
local NVCC = {
  word = [[
    -arch|-arch=|--gpu-architecture -rdc|-rdc=|--relocatable-device-code -dc!|--device-c!
    -dlink!|--device-link! -ccbin|-ccbin=|--compiler-bindir -keep-dir|-keep-dir=|--keep-dir
    -keep!|--keep!|-save-temps!|--save-temps!
  ]],
}

---@alias kiln.FlagReader kiln.Tool|"driver"|"nvcc"

---@type table<kiln.FlagReader, table<kiln.OperandKind, string>>
local ENTRIES = {
  driver = DRIVER,
  preprocessor = DRIVER,
  compiler = DRIVER,
  assembler = { word = "--defsym", folder = "-I*" },
  linker = LINKER,
  nvcc = NVCC,
}

local syntaxes = {} ---@type table<string, kiln.Syntax> by tool

--- Gives a tool's syntax. It is built on first use, since most requests have no flags at all.
---@param tool kiln.FlagReader
---@return kiln.Syntax
local function syntax_of(tool)
  syntaxes[tool] = syntaxes[tool] or compile(ENTRIES[tool])
  return syntaxes[tool]
end

--- Finds the spelling that a word begins with. An unknown flag's spelling ends at its first "=".
---@param known kiln.Syntax
---@param word string
---@return string
local function spelling_of(known, word)
  if known.spellings[word] then return word end
  for _, text in ipairs(known.joined[word:sub(1, 2)] or NONE) do
    if word:sub(1, #text) == text then return text end
  end
  return word:match "^[^=]*=?"
end

--- Parses the flag, or the input, that begins with a word.
---@param tool kiln.FlagReader
---@param word string
---@param following string? the next word, which may be the operand
---@return kiln.Flag
local function first_flag(tool, word, following)
  if not word:find "^%-." then
    return { name = "", operand = word, kind = "file", words = { word } }
  end
  local known = syntax_of(tool)
  local text = spelling_of(known, word)
  local spelling = known.spellings[text] or { name = text }
  local flag = { name = spelling.name, kind = spelling.kind or nil, words = { word } }
  if word == text and spelling.is_separate then
    flag.operand = following
    flag.words[2] = following
  elseif word ~= text or text:find "[=,]$" then
    flag.operand = word:sub(#text + 1)
  end
  return flag
end

--- Splits a response file as gcc does: at white space, minding quotes and backslashes.
---@param text string
---@return string[]
function M.split(text)
  local words = {}
  local word ---@type string[]? the characters of the word that is being read
  local quote ---@type string? the quote that is open
  local is_escaped = false
  for char in (text .. " "):gmatch "." do
    local is_syntax = char == "\\" or char == quote or not quote and char:find "[%s'\"]"
    if is_escaped or not is_syntax then
      word = word or {}
      word[#word + 1] = char
      is_escaped = false
    elseif char == "\\" then
      is_escaped = true
    elseif char:find "['\"]" then
      word = word or {}
      quote = not quote and char or nil
    elseif word then
      words[#words + 1] = table.concat(word)
      word = nil
    end
  end
  return words
end

--- Groups a command line's words into flags.
---@param words string[]
---@param tool kiln.FlagReader the program that would read the words
---@return kiln.Flag[]
function M.parse(words, tool)
  local flags = {}
  local at = 1
  while words[at] do
    local flag = first_flag(tool, words[at], words[at + 1])
    flags[#flags + 1] = flag
    at = at + #flag.words
  end
  return flags
end

--- Lists the words of some flags, in order. This undoes `parse`.
---@param flags kiln.Flag[]
---@return string[]
function M.words(flags)
  local words = {}
  for _, flag in ipairs(flags) do
    table.move(flag.words, 1, #flag.words, #words + 1, words)
  end
  return words
end

return M
