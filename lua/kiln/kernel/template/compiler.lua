-- Translates a template into a Lua chunk that renders it. Line N of the template becomes line N of
-- the chunk, so that Lua's own line numbers are the ones to show in an error.
--
--   template   = { lua line | text line }
--   lua line   = { space | tab } "%" Lua newline
--   text line  = { character | "$(" Lua expression ")" } newline
--
-- An expression ends at its matching bracket, and may run over several lines. For example:
--
--   % for i = 1, N / 2 do         for i = 1, N / kiln_divisor ^ 2 do
--   x[$(i)] = 0;           -->    kiln_line(2, { "x[", kiln_show(i), "] = 0;" });
--   % end                         end
--
-- The chunk takes `kiln_line`, `kiln_show` and `kiln_divisor` as arguments: see render.lua.
local plain = require "kiln.base.plain"

local M = {}

local PROLOGUE = "local kiln_line, kiln_show, kiln_divisor = ...; "

-- The tokens of Lua in which a "/" or a "%" is no division to check, apart from quoted strings.
local OPAQUE_TOKENS = {
  "^%-%-%[(=*)%[.-%]%1%]", -- a long comment
  "^%-%-[^\n]*", -- a line comment
  "^%[(=*)%[.-%]%1%]", -- a long string
  "^1%s*/%s*0%f[^%w.]", -- Lua's idiom for infinity
  "^[%w_.]+", -- a name or a number, so that 21 / 0 is not taken for that idiom
}

--- Finds the last character of the Lua token that begins at `first`.
---@param code string
---@param first integer
---@return integer
local function token_end(code, first)
  local quote = code:match("^[\"']", first)
  if quote then
    local last = first + 1
    while last < #code and code:sub(last, last) ~= quote do
      last = last + (code:sub(last, last) == "\\" and 2 or 1)
    end
    return last
  end
  for _, pattern in ipairs(OPAQUE_TOKENS) do
    local _, last = code:find(pattern, first)
    if last then return last end
  end
  return first
end

--- Puts a check before each divisor. Lua gives an infinity or a NaN for a division by zero, which
--- could decide a condition without ever reaching the output. `^` binds more tightly than `/` and
--- `%`, so in `a / kiln_divisor ^ b` the check gets the whole divisor, and nothing need be parsed.
---@param code string
---@return string
local function check_divisors(code)
  local tokens = {}
  local first = 1
  while first <= #code do
    local last = token_end(code, first)
    local token = code:sub(first, last)
    local is_division = token == "/" or token == "%"
    table.insert(tokens, is_division and token .. " kiln_divisor ^ " or token)
    first = last + 1
  end
  return table.concat(tokens)
end

--- Translates one `$(…)`. A literal -0.0 keeps its sign, which a computed one may lose. A lone name
--- is passed beside its value, so that a parameter that is a whole float is written as a float.
---@param bracketed string the expression, with its brackets
---@return string code
local function translate_expression(bracketed)
  if plain.is_negative_zero(tonumber(bracketed:sub(2, -2))) then return '"(-0.0)"' end
  local name = bracketed:match "^%( *([%a_][%w_]*) *%)$"
  if name then return ("kiln_show(%s, %q)"):format(name, name) end
  return "kiln_show" .. bracketed
end

--- Makes a function that finds the next `$(…)` from a position. It remembers its last answer, so
--- that many lines without an expression do not each search the rest of the template.
---@param source string
---@return fun(first: integer): number, integer, string find gives the expression's first and last
---positions, or math.huge, and its text with its brackets
local function expression_finder(source)
  local dollar, last, bracketed = 0, 0, "" ---@type number?, any, any
  return function(first)
    if dollar and dollar < first then
      dollar, last, bracketed = source:find("%$(%b())", first)
    end
    return dollar or math.huge, last, bracketed
  end
end

--- Translates the text line that begins at `first`.
---@param source string the template, which ends in a newline
---@param first integer
---@param line integer the line's number
---@param find_expression function as `expression_finder` gives it
---@return string code
---@return integer newline the position of the newline that ends the line
local function translate_text(source, first, line, find_expression)
  local pieces = {}
  local newline = 0
  while true do
    if newline < first then newline = assert(source:find("\n", first, true)) end
    local dollar, last, bracketed = find_expression(first)
    if dollar > newline then
      table.insert(pieces, ("%q"):format(source:sub(first, newline - 1)))
      return ("kiln_line(%d, { %s });"):format(line, table.concat(pieces, ", ")), newline
    end
    table.insert(pieces, ("%q"):format(source:sub(first, dollar - 1)))
    table.insert(pieces, translate_expression(bracketed))
    first = last + 1
  end
end

--- Returns the source of the chunk that renders a template.
---@param source string the template, with Unix line endings
---@return string
function M.translate(source)
  if source:sub(-1) ~= "\n" then source = source .. "\n" end
  local statements = {}
  local find_expression = expression_finder(source)
  local first = 1
  local line = 1
  while first <= #source do
    local code, newline = source:match("^[ \t]*%%([^\n]*)()", first)
    if not code then
      code, newline = translate_text(source, first, line, find_expression)
    end
    table.insert(statements, code)
    local _, line_count = source:sub(first, newline):gsub("\n", "")
    line = line + line_count
    first = newline + 1
  end
  return PROLOGUE .. check_divisors(table.concat(statements, "\n"))
end

return M
