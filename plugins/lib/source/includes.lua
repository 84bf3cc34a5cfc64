-- Keeps quoted includes working when a C-like source is staged in a scratch folder. A compiler
-- first seeks `#include "x.h"` in the source's own folder, which is then no longer the user's. This
-- module scans the source's directives, and rewrites such names as absolute paths. If a macro may
-- give a name, it reports that the source must be compiled in its own folder.
local kiln = require "kiln"

local M = {}

local INCLUDES = { include = true, include_next = true, import = true, embed = true }
local FILE_TESTS = { __has_include = true, __has_include_next = true, __has_embed = true }
local OPERATORS = { defined = true, ["and"] = true, ["or"] = true, ["not"] = true }
local REMEMBERED_BYTES_MIN = 2048 -- A shorter text is scanned about as quickly as it is recalled.
local PART_BYTES = 2 ^ 18
local SPLICE = "\\[ \t]*\r?\n" -- a backslash that continues a line

--- Most requests scan nothing, so the lexer is loaded at first use.
local function lexer()
  return require "kiln.plugins.lib.source.lexer"
end

--- A file's name in quotes.
---@class kiln.QuotedName
---@field name string
---@field from integer the position of the opening quote, once continued lines are joined

--- What a text's directives say, whether or not a condition skips them. A "file test" is
--- __has_include or its like.
---@class kiln.Directives
---@field names kiln.QuotedName[] the quoted names in includes and file tests
---@field headers string[] the names that the text includes, in quotes or angle brackets
---@field tested table<string, true> the macros that conditions expand, apart from the compiler's
---@field has_computed_include boolean whether the text may include a file that a macro names
---@field has_computed_test? boolean whether a condition may test for a file that a macro names
---@field defines_file_test? boolean whether the text defines a macro that tests for a quoted name

--- Adds a directive's operand to `names`, if it is in quotes.
---@param names kiln.QuotedName[]
---@param line string
---@param at integer where the operand is in the line
---@param offset integer how much of the text is before the line
---@return boolean is_computed whether a macro gives the name
local function add_operand(names, line, at, offset)
  local from, name = line:match('^%s*()"([^"]*)"', at)
  names[#names + 1] = name and { name = name, from = offset + from }
  return not (name or line:find("^%s*<", at))
end

--- Notes the files that an #if tests for, and the macros that it expands. A macro that is called
--- with more than numbers may hide a file test, if a header can have defined it.
---@param directives kiln.Directives
---@param line string what follows #if or #elif
---@param offset integer how much of the text is before `line`
local function add_condition(directives, line, offset)
  for word, at in line:gmatch "%f[%w_]([%w_]+)%s*%(()" do
    if FILE_TESTS[word] then
      local is_computed = add_operand(directives.names, line, at, offset)
      if is_computed then directives.has_computed_test = true end
    elseif not (OPERATORS[word] or word:find "^__has_" or line:find("^[%d%s,]*%)", at)) then
      if directives.headers[1] then directives.has_computed_test = true end
    end
  end
  local expanded =
    line:gsub("%f[%w_]defined%f[^%w_][%s(]*[%w_]+", ""):gsub("__has_[%w_]+%s*%b()", "")
  for word in expanded:gmatch "%f[%w_][%a_][%w_]*" do
    if not (OPERATORS[word] or word:find "^__") then directives.tested[word] = true end
  end
end

--- Tells whether a macro's body has a file test whose name is not in angle brackets.
---@param line string what follows #define
---@return boolean
local function defines_file_test(line)
  for word, after in line:gsub("^%s*[%w_]+", ""):gmatch "([%w_]+)%s*%(?%s*(<?)" do
    if FILE_TESTS[word] and after == "" then return true end
  end
  return false
end

--- Finds the next splice. A plain search for its backslash is many times quicker than a pattern's.
---@param text string
---@param start integer
---@return integer? from
---@return integer? to
local function find_splice(text, start)
  local at = text:find("\\", start, true)
  while at do
    local from, to = text:find("^" .. SPLICE, at)
    if from then return from, to end
    at = text:find("\\", at + 1, true)
  end
  return nil
end

--- Joins a text's continued lines.
---@param text string
---@return string
local function without_splices(text)
  local from, to = find_splice(text, 1)
  if not from then return text end
  local pieces = {}
  local kept = 1
  while from do
    pieces[#pieces + 1] = { text, kept, from - 1 }
    kept = to + 1
    from, to = find_splice(text, kept)
  end
  pieces[#pieces + 1] = { text, kept }
  return kiln.util.join(pieces)
end

--- Returns the next part of a text with its continued lines joined, as joining all of a large text
--- would copy it twice. A part ends after a statement's line, and outside any comment.
---@param text string
---@param from integer where the part begins
---@return string part
---@return integer to where the part ends in `text`
local function next_part(text, from)
  local size = PART_BYTES
  while true do
    local to = select(2, text:find(";\r?\n", from + size)) or #text
    local part = without_splices(text:sub(from, to))
    if to == #text or not lexer().is_left_open(part) then return part, to end
    size = 2 * (to - from)
  end
end

---@param directives kiln.Directives
---@param line string a line that may be a directive
---@param offset integer how much of the text is before the line
local function add_line(directives, line, offset)
  local directive, at = line:match "^%s*#%s*([%w_]+)()"
  if not directive then
    directive, at = line:match "^%s*%%:%s*([%w_]+)()" -- "%:" is the digraph for "#".
  end
  if INCLUDES[directive] then
    local is_computed = add_operand(directives.names, line, at, offset)
    if is_computed then directives.has_computed_include = true end
    directives.headers[#directives.headers + 1] = line:match('^%s*"([^"]*)"', at)
      or line:match("^%s*<([^>]*)>", at)
  elseif directive == "if" or directive == "elif" then
    add_condition(directives, line:sub(at), offset + at - 1)
  elseif directive == "define" and line:find("__has_", at, true) then
    directives.defines_file_test = directives.defines_file_test or defines_file_test(line:sub(at))
  end
end

---@param text string
---@return kiln.Directives
local function scan(text)
  local directives = { names = {}, headers = {}, tested = {} }
  directives.has_computed_include = text:find "%?%?[=/]" ~= nil -- A trigraph may hide a directive.
  local has_splices = find_splice(text, 1) ~= nil
  local scanned = 0
  local offset = 0 -- This is `scanned` less the splices.
  while scanned < #text do
    local part, to = text, #text
    if has_splices then
      part, to = next_part(text, scanned + 1)
    end
    for start, line in lexer().directive_lines(part) do
      add_line(directives, line, offset + start - 1)
    end
    scanned = to
    offset = offset + #part
  end
  return directives
end

--- Scans a text's preprocessor directives.
---@param text string
---@return kiln.Directives
function M.scan(text)
  if #text < REMEMBERED_BYTES_MIN then return scan(text) end
  return require("kiln.plugins.lib.source.scans").recall(text, scan)
end

--- Makes a function that maps a position in the text with its continued lines joined to a position
--- in the original text. The function must be given positions in rising order.
---@param text string
---@return fun(place: integer): integer
local function unjoiner(text)
  local removed = 0
  local from, to = find_splice(text, 1)
  return function(place)
    while from and from <= place + removed do
      removed = removed + to - from + 1
      from, to = find_splice(text, to + 1)
    end
    return place + removed
  end
end

--- Replaces each quoted name of a file in `folder` by that file's path. No line moves.
---@param text string
---@param directives kiln.Directives what `scan` found in the text
---@param folder string the source's folder, with a closing slash
---@return kiln.Piece[] pieces the new text
---@return boolean needs_folder whether the text may still refer to a file in the folder
function M.make_absolute(text, directives, folder)
  local names = directives.names
  -- An include has no way to escape these characters.
  if names[1] and (folder:find '["\\%c]' or folder:find "%?%?") then return { text }, true end
  local pieces = {}
  local kept = 1
  local unjoin = unjoiner(text)
  for _, quoted in ipairs(names) do
    local kind = not quoted.name:find "^/" and kiln.files.kind(folder .. quoted.name)
    if kind == "file" or kind == "program" then
      local quote = unjoin(quoted.from)
      table.insert(pieces, { text, kept, quote })
      table.insert(pieces, folder)
      kept = quote + 1
    elseif kind ~= false and kiln.files.kind(folder .. quoted.name .. ".gch") then
      return { text }, true -- Only gcc can tell if it will use the .gch for the missing header.
    end
  end
  local needs_folder = directives.has_computed_include
    or directives.has_computed_test
    or directives.defines_file_test
    or false
  table.insert(pieces, { text, kept })
  return pieces, needs_folder
end

--- Tells whether every "include" in a text is followed by a name, so that no macro gives one. This
--- test is much quicker than a scan.
---@param text string
---@return boolean
local function names_all(text)
  local _, at = text:find("include", 1, true)
  while at and text:find('^[ \t]*["<]', at + 1) do
    _, at = text:find("include", at, true)
  end
  return at == nil
end

--- Tells whether a text may include a file of a certain name from its own folder.
---@param text string
---@param name string
---@return boolean
function M.may_include(text, name)
  local start = text:match '^#line 1 "[^\n]*"\n()' or 1
  if not text:find(name, start, true) and names_all(text) then return false end
  local directives = M.scan(text)
  for _, quoted in ipairs(directives.names) do
    if quoted.name:gsub("%f[^/%z]%./+", "") == name then return true end
  end
  return directives.has_computed_include
end

--- Removes "." and ".." from a path, and any leading slash, without looking at the file system.
---@param path string
---@return string normalized
---@return boolean is_within false if a ".." would have left the folder that the path starts in
function M.normalize(path)
  local names = {}
  local is_within = true
  for name in path:gmatch "[^/]+" do
    if name == ".." then
      is_within = is_within and names[1] ~= nil
      table.remove(names)
    elseif name ~= "." then
      table.insert(names, name)
    end
  end
  return table.concat(names, "/"), is_within
end

return M
