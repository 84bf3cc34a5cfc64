-- Finds the comments and literals of a C-like text, so that other modules can search the code
-- without being misled by them.
local M = {}

local PREFIX_MAX = 40 -- how many characters before a quote may belong to the same token

--- Finds the quote that closes a literal. An unclosed literal ends with its line.
---@param text string
---@param at integer the position of the opening quote
---@return integer
local function closing_quote(text, at)
  local stops = "[\\\r\n" .. text:sub(at, at) .. "]"
  local stop = text:find(stops, at + 1)
  while stop and text:sub(stop, stop) == "\\" do
    stop = text:find(stops, stop + 2)
  end
  return stop or #text
end

--- Gives the part of a token that precedes a quote, such as the R of a raw string.
---@param text string
---@param at integer the position of the quote
---@return string
local function prefix_of(text, at)
  local first = at
  while first > math.max(at - PREFIX_MAX, 1) and text:find("^[%w_'.]", first - 1) do
    first = first - 1
  end
  return text:sub(first, at - 1)
end

--- Reads the literal that a single or double quote opens. A digit separator, as in 1'000, opens
--- none.
---@param text string
---@param at integer the position of the quote
---@return integer last the position where the literal ends
---@return integer? from where the content begins, if the literal is a raw string
---@return integer? to where that ends
function M.read_literal(text, at)
  local prefix = prefix_of(text, at)
  if text:sub(at, at) == "'" and prefix:find "^%.?%d" then return at end
  local is_raw = prefix:find "^[uUL]?R$" or prefix == "u8R"
  local delimiter, from = text:match('^"([^%s()\\]*)%(()', at)
  if not (is_raw and delimiter) then return closing_quote(text, at) end
  local close, last = text:find(")" .. delimiter .. '"', from, true)
  return last or #text, from, close and close - 1 or #text
end

--- Reads the token that begins with a slash or a quote.
---@param text string
---@param at integer
---@return integer last
---@return boolean is_hidden whether it is a comment or a raw string
local function read_token(text, at)
  local opening = text:sub(at, at + 1)
  if opening == "/*" then return select(2, text:find("*/", at + 2, true)) or #text, true end
  if opening == "//" then return (text:find("[\r\n]", at) or #text + 1) - 1, true end
  if opening:find "^/" then return at, false end
  local last, raw_from = M.read_literal(text, at)
  return last, raw_from ~= nil
end

--- Finds the next comment or raw string.
---@param text string
---@param start integer a position that is in no comment or literal
---@return number first math.huge if there is none
---@return number last
local function find_hidden(text, start)
  local at = text:find("[/\"']", start)
  while at do
    local last, is_hidden = read_token(text, at)
    if is_hidden then return at, last end
    at = text:find("[/\"']", last + 1)
  end
  return math.huge, math.huge
end

--- Tells whether a text's last line break is within a comment or a raw string.
---@param text string a text that ends with a line break, and whose continued lines have been joined
---@return boolean
function M.is_left_open(text)
  local last = 0
  while last < #text do
    last = select(2, find_hidden(text, last + 1))
  end
  return last == #text
end

--- Iterates over the lines that begin with "#" or "%", which may be directives. Spaces replace a
--- line's comments and raw strings, and a line that is within one of those does not count. No other
--- line is copied, as a text may be very large.
---@param text string a text whose continued lines have been joined
---@return fun(): integer?, string? iterator gives the position of that character, and the line from
---there on
function M.directive_lines(text)
  local at = 1
  local first, last = find_hidden(text, 1)
  local function pass_hidden()
    at = last + 1
    first, last = find_hidden(text, at)
  end

  --- Moves to the end of the line.
  ---@param pieces? string[] gains the text that is passed
  local function pass_line(pieces)
    local stop = 0
    while true do
      if stop < at then stop = text:find("[\r\n]", at) or #text + 1 end
      if stop < first then break end
      if pieces then
        table.insert(pieces, text:sub(at, first - 1) .. (" "):rep(last - first + 1))
      end
      pass_hidden()
    end
    if pieces then table.insert(pieces, text:sub(at, stop - 1)) end
    at = stop
  end

  return function()
    while at <= #text do
      at = text:match("^%s*()", at)
      if at == first then
        pass_hidden()
      elseif text:find("^[#%%]", at) then
        local start, pieces = at, {}
        pass_line(pieces)
        return start, pieces[2] and table.concat(pieces) or pieces[1]
      else
        pass_line()
      end
    end
    return nil
  end
end

return M
