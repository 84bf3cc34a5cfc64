-- The string literals of preprocessed C or C++, which are all that can reach its assembler as text.
local lexer = require "kiln.plugins.lib.source.lexer"

local M = {}

-- An assembler reads files by the first two directives, and can put those together by the others.
local READING_DIRECTIVES = { ".incbin", ".include", ".macro", ".irp" }
local SIMPLE_ESCAPES = { n = "\n", t = "\t" }

--- The characters that an escape stands for, and whatever was matched after its end.
---@param first string the character after the backslash
---@param digits string the hexadecimal digits and braces after that
---@return string
local function unescape(first, digits)
  local code, rest = nil, digits
  if first:find "[0-7]" then
    local octal, after = (first .. digits):match "^([0-7][0-7]?[0-7]?)(.*)$"
    code, rest = tonumber(octal, 8), after
  elseif first:find "[xuUo]" then
    local width = first == "u" and 4 or first == "U" and 8 or #digits
    local number, after = digits:match "^{(%x+)}(.*)$"
    code = tonumber(number or digits:sub(1, width), first == "o" and 8 or 16)
    rest = after or digits:sub(width + 1)
  end
  return (code and string.char(code % 256) or SIMPLE_ESCAPES[first] or first) .. rest
end

--- The values of all string literals, joined as adjacent ones would be.
---@param text string
---@return string
function M.joined(text)
  text = text:gsub('\n# %d+ "[^\n]*', "\n") -- A line marker may come between two literals.
  local values, at = {}, text:find "[\"']"
  while at do
    local last, raw = lexer.read_literal(text, at)
    if text:sub(at, at) == '"' then
      values[#values + 1] = raw or text:sub(at + 1, last - 1):gsub("\\(.)([%x{}]*)", unescape)
    end
    at = text:find("[\"']", last + 1)
  end
  return table.concat(values)
end

--- A directive in some literal by which the assembler may read a file.
---@param text string
---@return string?
function M.find_reading_directive(text)
  local assembly = M.joined(text):lower()
  for _, directive in ipairs(READING_DIRECTIVES) do
    if assembly:find(directive, 1, true) then return directive end
  end
  return nil
end

return M
