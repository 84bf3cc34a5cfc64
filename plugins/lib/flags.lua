-- A caller's gcc-style flags, made to mean in a scratch folder what they meant in the caller's.
local kiln = require "kiln"

local M = {}

local RESPONSE_DEPTH_MAX = 16

---@param words string
---@return table<string, true>
local function set_of(words)
  local set = {}
  for word in words:gmatch "%S+" do
    set[word] = true
  end
  return set
end

-- These take a folder, joined to them or after them.
local FOLDER_FLAGS =
  { "-isystem", "-iquote", "-idirafter", "-isysroot", "-iprefix", "--sysroot=", "-I", "-L", "-B" }
-- What follows these is no path, whatever files happen to exist.
local TAKES_WORD = set_of "-D -U -l -u -z -e -x -o -target --param -mllvm -MF -MT -MQ"
-- After "=", a bare word such as "all" is a path only for flags whose names hold one of these.
local PATH_WORDS = set_of "plugin specs profile script list file config dir path toolchain"
local LINKER_TAKES_WORD = set_of "-z -u -e -h -m -soname --soname --wrap --defsym"
local LINKER_TAKES_FOLDER = set_of "-rpath --rpath -rpath-link -R -L"

--- What has been read of a list of flags.
---@class kiln.Flags
---@field list string[]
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
---@param words string[]
---@param cwd string?
---@param into string[]
---@param depth integer
---@return string[]
local function expand(words, cwd, into, depth)
  for _, word in ipairs(words) do
    if not word:find "^@." then
      into[#into + 1] = word
    elseif depth == RESPONSE_DEPTH_MAX then
      kiln.fail("limit", "the response file %s includes itself", word:sub(2))
    else
      expand(split(kiln.files.read(kiln.files.absolute(word:sub(2), cwd))), cwd, into, depth + 1)
    end
  end
  return into
end

---@param flags kiln.Flags
---@param path string
---@return string
local function folder(flags, path)
  if path == "" or path == "-" or path:find "^[=$]" then return path end
  flags.folders[#flags.folders + 1] = kiln.files.absolute(path, flags.cwd)
  return flags.folders[#flags.folders]
end

--- Of other words, only those that name something are taken for paths.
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

---@param flag string
---@param value string
---@return boolean
local function names_path(flag, value)
  for word in flag:gmatch "%a+" do
    if PATH_WORDS[word] or PATH_WORDS[word:sub(2)] or word == "T" then return true end
  end
  return value:find "[./]" ~= nil and not flag:find "soname$"
end

---@param flags kiln.Flags
---@param word string
---@return string
local function anchor(flags, word)
  if word:find "^@" then return "@" .. if_present(flags, word:sub(2)) end
  if not word:find "^%-" then return if_present(flags, word) end
  for _, flag in ipairs(FOLDER_FLAGS) do
    if word:sub(1, #flag) == flag then return flag .. folder(flags, word:sub(#flag + 1)) end
  end
  for _, flag in ipairs { "-include", "-imacros" } do
    if word:sub(1, #flag) == flag then return flag .. if_present(flags, word:sub(#flag + 1)) end
  end
  local flag, value = word:match "^(%-[^DW][^=]*)=(.*)$"
  if not flag then
    flag, value = word:match "^(%-T)(.+)$"
  end
  if not flag or not names_path(flag, value) then return word end
  local is_folder = LINKER_TAKES_FOLDER[flag]
  return word:sub(1, -#value - 1) .. (is_folder and folder or if_present)(flags, value)
end

--- A word for the linker, assembler or preprocessor, given the one before it.
---@param flags kiln.Flags
---@param word string
---@param before string?
---@return string
local function anchor_passed(flags, word, before)
  if LINKER_TAKES_WORD[before] then return word end
  return (LINKER_TAKES_FOLDER[before] or before == "-I") and folder(flags, word)
    or anchor(flags, word)
end

---@param word string?
---@return boolean
local function takes_folder(word)
  for _, flag in ipairs(FOLDER_FLAGS) do
    if word == flag:gsub("=$", "") then return true end
  end
  return false
end

---@param words string[]
---@param cwd string?
---@return kiln.Flags
function M.read(words, cwd)
  local flags = { list = expand(words, cwd, {}, 0), files = {}, folders = {}, cwd = cwd }
  flags.has_looked = ("\0" .. table.concat(words, "\0")):find("\0@", 1, true) ~= nil
  local before, passed ---@type string?, string?
  local function pass(word)
    word, passed = anchor_passed(flags, word, passed), word
    return word
  end
  for i, word in ipairs(flags.list) do
    if before == "-Xlinker" then
      flags.list[i] = pass(word)
    elseif takes_folder(before) then
      flags.list[i] = folder(flags, word)
    elseif word == "-MMD" then
      flags.list[i] = "-MD" -- The depfile is kiln's, and must name system headers too.
    elseif word:find "^%-W[lap]," then
      flags.list[i] = word:sub(1, 4) .. word:sub(5):gsub("[^,]+", pass)
    elseif not TAKES_WORD[before] then
      flags.list[i] = anchor(flags, word)
      flags.has_sources = flags.has_sources or word:find "^[^-].*%.[cCS][cpx]*$" ~= nil
    end
    before = word
  end
  return flags
end

--- Whether any flag matches one of some patterns.
---@param flags kiln.Flags
---@param ... string
---@return boolean
function M.has(flags, ...)
  for _, word in ipairs(flags.list) do
    for i = 1, select("#", ...) do
      if word:find((select(i, ...))) then return true end
    end
  end
  return false
end

return M
