-- Splits a C or C++ source into preprocessing tokens, and sets its directives apart from its code.
--
-- Some spellings are read differently under different flags: trigraphs, digraphs, raw strings,
-- universal character names and lines that are joined within a token. A source with one of those
-- has no tokens here, and so is compiled alone.
local M = {}

---@class kiln.Directive
---@field name string such as "define", or "" for a lone "#"
---@field words string[] the tokens after the name
---@field starts integer[] where each of those begins in the source
---@field from integer where the "#" is
---@field to integer where the directive ends, before its newline
---@field position integer how many tokens of code precede it

---@class kiln.Tokens
---@field words string[] the tokens of the code
---@field starts integer[] where each begins in the source
---@field directives kiln.Directive[]

local byte, find, sub = string.byte, string.find, string.sub

local NEWLINE, SLASH, BACKSLASH, STAR = byte("\n/\\*", 1, 4)
local PAIRS = { ["::"] = true, ["->"] = true, ["##"] = true }
local DIGRAPHS = { ["<%"] = true, ["%>"] = true, ["%:"] = true, ["<:"] = true, [":>"] = true }

--- The kind of token that each byte begins. Any other byte is allowed only in comments and
--- literals.
local KINDS = {} ---@type table<integer, string>
for kind, pattern in pairs {
  name = "[A-Za-z_]",
  number = "[0-9]",
  quote = "[\"']",
  blank = "[ \t\r]",
  punctuator = "[][(){}<>.,;:?!~#%%^&|*/+=-]",
} do
  for code = 1, 127 do
    if find(string.char(code), pattern) then KINDS[code] = kind end
  end
end

--- Tells whether a text has a trigraph, a NUL, or a carriage return that could end or join a line.
---@param text string
---@return boolean
local function has_odd_characters(text)
  if find(text, "\0", 1, true) then return true end
  if find(text, "??", 1, true) and find(text, "%?%?[=/'()!<>-]") then return true end
  return find(text, "\r", 1, true) ~= nil and (find(text, "\r[^\n]") or find(text, "\\\r")) ~= nil
end

--- Finds the end of the comment, or the joining of lines, that begins at a position.
---@param text string
---@param at integer
---@return integer? last nil if compilers may disagree, or if a token would be joined
local function end_of_gap(text, at)
  if byte(text, at) == BACKSLASH then
    local is_between_tokens = find(text, "^\\\n[ \t]", at) or find(text, "^[ \t]\\\n", at - 1)
    return is_between_tokens and at + 1 or nil
  end
  if byte(text, at + 1) == STAR then
    local _, last = find(text, "*/", at + 2, true)
    return last and not find(sub(text, at, last), "%*\\%s") and last or nil
  end
  local last = (find(text, "\n", at, true) or #text + 1) - 1
  return not find(sub(text, at, last), "\\%s*$") and last or nil
end

--- Finds the quote that closes a literal on the same line.
---@param text string
---@param at integer the position of the opening quote
---@return integer?
local function end_of_literal(text, at)
  local quote = byte(text, at)
  while true do
    at = at + 1
    local code = byte(text, at)
    if code == quote then return at end
    if code == BACKSLASH then
      at = at + 1
      code = byte(text, at)
    end
    if not code or code == NEWLINE then return nil end
  end
end

--- Finds the end of a preprocessing number, which may hold signs and digit separators.
---@param text string
---@param at integer
---@param is_cpp boolean
---@return integer?
local function end_of_number(text, at, is_cpp)
  local _, last = find(text, "^[%w_.]+", at)
  while find(text, "^[eEpP][+-]", last) or find(text, "^.'[%w_]", last) do
    if not is_cpp and find(text, "^.'", last) then return nil end
    _, last = find(text, "^[%w_.]*", last + 2)
  end
  return last
end

--- Finds the end of the token that begins at a position.
---@param text string
---@param at integer
---@param is_cpp boolean
---@return integer? last
local function end_of_token(text, at, is_cpp)
  local kind = KINDS[byte(text, at)]
  if kind == "name" then
    local last = at
    repeat
      last = last + 1
      kind = KINDS[byte(text, last)]
    until kind ~= "name" and kind ~= "number"
    if kind == "quote" and find(text, '^R"', last - 1) then return nil end
    return last - 1
  end
  if kind == "number" then return end_of_number(text, at, is_cpp) end
  if kind == "quote" then return end_of_literal(text, at) end
  local pair = sub(text, at, at + 1)
  if not kind or DIGRAPHS[pair] then return nil end
  return PAIRS[pair] and at + 1 or at
end

--- Tells whether a token is an identifier or a keyword.
---@param word string?
---@return boolean
function M.is_name(word)
  return word ~= nil and KINDS[byte(word)] == "name"
end

--- Splits a source into tokens, or returns nil if its tokens may depend on the compiler's flags.
---@param text string
---@param is_cpp boolean
---@return kiln.Tokens?
function M.read(text, is_cpp)
  if has_odd_characters(text) then return nil end
  local tokens = { words = {}, starts = {}, directives = {} }
  local directive ---@type kiln.Directive? the one that is being read
  local begins_line = true
  local at = 1
  while at <= #text do
    local code, following = byte(text, at, at + 1)
    local last = at ---@type integer?
    if code == NEWLINE then
      if directive then directive.to = at - 1 end
      directive = nil
      begins_line = true
    elseif code == BACKSLASH or code == SLASH and (following == SLASH or following == STAR) then
      last = end_of_gap(text, at)
    elseif KINDS[code] ~= "blank" then
      local is_header = directive and directive.name == "include" and find(text, "^<", at)
      last = is_header and select(2, find(text, "^<[^>\n\\]*>", at))
        or end_of_token(text, at, is_cpp)
      local word = sub(text, at, last or at)
      if word == "#" and begins_line then
        directive =
          { name = "", words = {}, starts = {}, from = at, to = #text, position = #tokens.words }
        table.insert(tokens.directives, directive)
      elseif directive and directive.name == "" then
        directive.name = word
      else
        local owner = directive or tokens
        owner.words[#owner.words + 1] = word
        owner.starts[#owner.starts + 1] = at
      end
      begins_line = false
    end
    if not last then return nil end
    at = last + 1
  end
  return tokens
end

return M
