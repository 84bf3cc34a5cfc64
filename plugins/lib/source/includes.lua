-- The files that a C-like source asks for in quotes. A compiler seeks those first in the source's
-- own folder, which for a staged source is not the user's.
local kiln = require "kiln"

local M = {}

local INCLUDES = { include = true, include_next = true, import = true, embed = true }
local ASKS_FOR_FILE = { __has_include = true, __has_include_next = true, __has_embed = true }
local OPERATORS = { defined = true, ["and"] = true, ["or"] = true, ["not"] = true }
local SPLICE = "\\[ \t]*\r?\n"

--- A name in quotes, and where it stands once continued lines are joined.
---@class kiln.QuotedName
---@field name string
---@field from integer its opening quote

--- What a text's directives say, whether or not a condition skips them.
---@class kiln.Survey
---@field names kiln.QuotedName[] those in quotes
---@field headers string[] those that it includes, in quotes or not
---@field tested table<string, true> the macros that its conditions expand, but for the compiler's
---@field includes_more boolean whether it may include a file whose name a macro gives
---@field asks_more? boolean whether a condition may ask for such a file
---@field defines_question? boolean whether it defines a macro that asks for a file in quotes

--- Adds the name that an operand gives in quotes, if it does.
---@param names kiln.QuotedName[]
---@param line string
---@param at integer where in it the operand is
---@param offset integer how much of the text is before the line
---@return boolean is_computed whether a macro gives the name
local function add_operand(names, line, at, offset)
  local from, name = line:match('^%s*()"([^"]*)"', at)
  names[#names + 1] = name and { name = name, from = offset + from }
  return not (name or line:find("^%s*<", at))
end

--- Adds the names that a condition asks for, and the macros that it expands. One that is given more
--- than numbers may ask too, if a header can have defined it.
---@param survey kiln.Survey
---@param line string
---@param offset integer
local function add_condition(survey, line, offset)
  for word, at in line:gmatch "([%w_]+)%s*%(()" do
    if ASKS_FOR_FILE[word] then
      survey.asks_more = add_operand(survey.names, line, at, offset) or survey.asks_more
    elseif not (OPERATORS[word] or word:find "^__has_" or line:find("^[%d%s,]*%)", at)) then
      survey.asks_more = survey.asks_more or survey.headers[1] ~= nil
    end
  end
  local expanded =
    line:gsub("%f[%w_]defined%f[^%w_][%s(]*[%w_]+", ""):gsub("__has_[%w_]+%s*%b()", "")
  for word in expanded:gmatch "%f[%w_][%a_][%w_]*" do
    if not (OPERATORS[word] or word:find "^__") then survey.tested[word] = true end
  end
end

--- Whether a macro would ask for a file wherever it is used, and not in angle brackets.
---@param line string what follows #define
---@return boolean
local function defines_question(line)
  for word, after in line:gsub("^%s*[%w_]+", ""):gmatch "([%w_]+)%s*%(?%s*(<?)" do
    if ASKS_FOR_FILE[word] and after == "" then return true end
  end
  return false
end

---@param text string
---@return kiln.Survey
function M.survey(text)
  local survey =
    { names = {}, headers = {}, tested = {}, includes_more = text:find "%?%?[=/]" ~= nil }
  local code = require("kiln.plugins.lib.source.lexer").without_comments((text:gsub(SPLICE, "")))
  for start, line in code:gmatch "()([^\r\n]+)" do
    local directive, at = line:match "^%s*#%s*([%w_]+)()"
    if not directive then
      directive, at = line:match "^%s*%%:%s*([%w_]+)()"
    end
    if INCLUDES[directive] then
      survey.includes_more = add_operand(survey.names, line, at, start - 1) or survey.includes_more
      survey.headers[#survey.headers + 1] = line:match('^%s*"([^"]*)"', at)
        or line:match("^%s*<([^>]*)>", at)
    elseif directive == "if" or directive == "elif" then
      add_condition(survey, line:sub(at), start + at - 2)
    elseif directive == "define" then
      survey.defines_question = survey.defines_question or defines_question(line:sub(at))
    end
  end
  return survey
end

--- Gives a function that turns rising places in a text's joined lines into places in the text.
---@param text string
---@return fun(place: integer): integer
local function unjoiner(text)
  local removed, from, to = 0, text:find(SPLICE)
  return function(place)
    while from and from <= place + removed do
      removed = removed + to - from + 1
      from, to = text:find(SPLICE, to + 1)
    end
    return place + removed
  end
end

--- A text in which each quoted name of a file in `folder` is that file's path. Its lines stay where
--- they were.
---@param text string
---@param survey kiln.Survey
---@param folder string with a closing slash
---@return string
---@return boolean needs_folder whether the text may still ask for something there
function M.anchored(text, survey, folder)
  local names = survey.names
  if names[1] and (folder:find '["\\%c]' or folder:find "%?%?") then return text, true end
  local pieces, kept, unjoin = {}, 1, unjoiner(text)
  for _, quoted in ipairs(names) do
    local kind = not quoted.name:find "^/" and kiln.files.kind(folder .. quoted.name)
    if kind == "file" or kind == "program" then
      local quote = unjoin(quoted.from)
      pieces[#pieces + 1], kept = text:sub(kept, quote) .. folder, quote + 1
    elseif kind ~= false and kiln.files.kind(folder .. quoted.name .. ".gch") then
      return text, true -- Only gcc can tell if it will take that in place of the missing header.
    end
  end
  local needs_folder = survey.includes_more or survey.asks_more or survey.defines_question or false
  return table.concat(pieces) .. text:sub(kept), needs_folder
end

--- Whether each "include" in a text is followed by a name, so that no macro gives one. This is much
--- quicker to tell than where the directives are.
---@param text string
---@return boolean
local function names_all(text)
  local _, at = text:find("include", 1, true)
  while at and text:find('^[ \t]*["<]', at + 1) do
    _, at = text:find("include", at, true)
  end
  return at == nil
end

--- Whether a text may include a file of some name from its own folder.
---@param text string
---@param name string
---@return boolean
function M.may_include(text, name)
  if not text:find(name, 1, true) and names_all(text) then return false end
  local survey = M.survey(text)
  for _, quoted in ipairs(survey.names) do
    if quoted.name:gsub("%f[^/%z]%./+", "") == name then return true end
  end
  return survey.includes_more
end

return M
