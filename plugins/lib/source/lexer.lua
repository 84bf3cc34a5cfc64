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

--- Reads the literal that a single or double quote opens. A digit separator, as in 1'000, opens
--- none.
---@param text string
---@param at integer the position of the quote
---@return integer last the position where the literal ends
---@return string? raw the content, if the literal is a raw string
function M.read_literal(text, at)
  local prefix = text:sub(math.max(at - PREFIX_MAX, 1), at - 1):match "[%w_'.]*$"
  if text:sub(at, at) == "'" and prefix:find "^%.?%d" then return at end
  local is_raw = prefix:find "^[uUL]?R$" or prefix == "u8R"
  local delimiter, from = text:match('^"([^%s()\\]*)%(()', at)
  if not (is_raw and delimiter) then return closing_quote(text, at) end
  local close, last = text:find(")" .. delimiter .. '"', from, true)
  return last or #text, text:sub(from, (close or 0) - 1)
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
  local last, raw = M.read_literal(text, at)
  return last, raw ~= nil
end

--- Replaces comments and raw strings with spaces, since their lines may look like directives.
---@param text string a text whose continued lines have been joined
---@return string
function M.without_comments(text)
  local pieces = {}
  local kept = 1
  local at = text:find "[/\"']"
  while at do
    local last, is_hidden = read_token(text, at)
    if is_hidden then
      pieces[#pieces + 1] = text:sub(kept, at - 1) .. (" "):rep(last - at + 1)
      kept = last + 1
    end
    at = text:find("[/\"']", last + 1)
  end
  return table.concat(pieces) .. text:sub(kept)
end

return M
