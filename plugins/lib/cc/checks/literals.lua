-- Tells whether preprocessed C or C++ may make the assembler read a file, which no depfile would
-- list. Only string literals reach the assembler as text, so this module decodes and searches them.
local lexer = require "kiln.plugins.lib.source.lexer"

local M = {}

-- An assembler reads files through .incbin and .include, and its macros can spell either of them.
local READING_DIRECTIVES = { ".incbin", ".include", ".macro", ".irp" }
local SIMPLE_ESCAPES = { n = "\n", t = "\t" }
local UNICODE_WIDTHS = { u = 4, U = 8 }

--- Decodes one escape sequence.
---@param first string the character after the backslash
---@param digits string the hexadecimal digits and braces that follow `first`
---@return string text the escape's character, and then any of `digits` that were not part of it
local function unescape(first, digits)
  local code
  local rest = digits
  if first:find "[0-7]" then
    local octal, after = (first .. digits):match "^([0-7][0-7]?[0-7]?)(.*)$"
    code = tonumber(octal, 8)
    rest = after
  elseif first:find "[xuUo]" then
    local width = UNICODE_WIDTHS[first] or #digits
    local braced, after = digits:match "^{(%x+)}(.*)$"
    code = tonumber(braced or digits:sub(1, width), first == "o" and 8 or 16)
    rest = after or digits:sub(width + 1)
  end
  if code then return string.char(code % 256) .. rest end
  return (SIMPLE_ESCAPES[first] or first) .. rest
end

--- Joins the values of all string literals, as the compiler would join adjacent ones.
---@param text string preprocessed source
---@return string
function M.joined(text)
  text = text:gsub('\n# %d+ "[^\n]*', "\n") -- A line marker may come between two literals.
  local values = {}
  local at = text:find "[\"']"
  while at do
    local last, raw_from, raw_to = lexer.read_literal(text, at)
    if raw_from then
      values[#values + 1] = text:sub(raw_from, raw_to)
    elseif text:sub(at, at) == '"' then
      values[#values + 1] = text:sub(at + 1, last - 1):gsub("\\(.)([%x{}]*)", unescape)
    end
    at = text:find("[\"']", last + 1)
  end
  return table.concat(values)
end

--- Finds a directive, in any string literal, through which the assembler may read a file.
---@param text string preprocessed source
---@return string?
function M.find_reading_directive(text)
  local assembly = M.joined(text):lower()
  for _, directive in ipairs(READING_DIRECTIVES) do
    if assembly:find(directive, 1, true) then return directive end
  end
  return nil
end

return M
