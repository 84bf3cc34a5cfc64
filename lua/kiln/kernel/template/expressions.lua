-- Parses the expression of an epilogue into a tree, by precedence climbing. The grammar is:
--
--   expression = operand { operator operand }
--   operand    = NUMBER | NAME | NAME "(" [ expression { "," expression } ] ")"
--              | "(" expression ")" | "-" operand | "not" expression
--   operator   = "or" | "and" | "<" | "<=" | ">" | ">=" | "==" | "!=" | "~="
--              | "+" | "-" | "*" | "/"
--
-- Comparisons do not chain, since `a < b < c` means one thing in C and another in Python.
local errors = require "kiln.base.errors"

local M = {}

-- A higher precedence binds more tightly.
local NOT = 3
local COMPARISON = 4
local NEGATION = 7
local PRECEDENCE = { ["or"] = 1, ["and"] = 2, ["+"] = 5, ["-"] = 5, ["*"] = 6, ["/"] = 6 }
for operator in ("< <= > >= == !="):gmatch "%S+" do
  PRECEDENCE[operator] = COMPARISON
end

-- A token is what the first of these patterns matches.
local TOKENS = {
  "^[%d.]+[eE][-+]%d+", -- a number with a signed exponent
  "^[%w_.]+", -- any other number, or a name
  "^[<>=!~]=",
  "^[\128-\255]+", -- kept whole, so that an error quotes valid UTF-8
  "^.",
}

--- A node of the tree: a number, a name, or an operation whose operands are the node's items.
---@class kiln.Expression
---@field number? number
---@field is_whole? boolean whether the number was written as an integer
---@field name? string
---@field operation? string an operator, or a function's name
---@field [integer] kiln.Expression

---@class kiln.ExpressionParser
---@field text string
---@field position integer where the text after the current token begins
---@field token? string the current token; nil at the end

--- Moves to the next token.
---@param parser kiln.ExpressionParser
local function advance(parser)
  local start = parser.text:match("^%s*()", parser.position)
  local token
  for _, pattern in ipairs(TOKENS) do
    token = token or parser.text:match(pattern, start)
  end
  parser.position = start + #(token or "")
  parser.token = token == "~=" and "!=" or token
end

--- Raises the error for a token that is out of place.
---@param parser kiln.ExpressionParser
---@param wanted string what could have come there
local function raise_expected(parser, wanted)
  local found = parser.token and "'" .. parser.token .. "'" or "the end"
  errors.raise("usage", "expected %s, not %s", wanted, found)
end

--- Moves past a token that must be the current one.
---@param parser kiln.ExpressionParser
---@param token string
---@param wanted string what an error says was expected
local function expect(parser, token, wanted)
  if parser.token ~= token then raise_expected(parser, wanted) end
  advance(parser)
end

local parse_binary

--- Parses a call's arguments, from its opening bracket to its closing one.
---@param parser kiln.ExpressionParser
---@param name string the function's
---@return kiln.Expression
local function parse_call(parser, name)
  local call = { operation = name }
  advance(parser)
  while parser.token ~= ")" do
    if call[1] then expect(parser, ",", "',' or ')'") end
    table.insert(call, parse_binary(parser, 0))
  end
  advance(parser)
  return call
end

--- Parses an operand. `-x` becomes `-1 * x`, and `not x` becomes `x == 0`.
---@param parser kiln.ExpressionParser
---@return kiln.Expression
local function parse_operand(parser)
  local token = parser.token or ""
  local number = token:find "^[%d.][%d.eE+-]*$" and tonumber(token)
  local is_word = token:find "^[%a_][%w_]*$" and not PRECEDENCE[token]
  if not (number or is_word or token == "-" or token == "(") then
    raise_expected(parser, "a number, a name or '('")
  end
  advance(parser)
  if number then
    return { number = number, is_whole = not token:find "%D" }
  elseif token == "-" then
    return { operation = "*", { number = -1, is_whole = true }, parse_binary(parser, NEGATION) }
  elseif token == "not" then
    return { operation = "==", parse_binary(parser, NOT), { number = 0, is_whole = true } }
  elseif token == "(" then
    local inner = parse_binary(parser, 0)
    expect(parser, ")", "')'")
    return inner
  elseif parser.token == "(" then
    return parse_call(parser, token)
  end
  return { name = token }
end

--- Parses an operand, and each following operator that binds more tightly than `precedence`.
---@param parser kiln.ExpressionParser
---@param precedence integer
---@return kiln.Expression
function parse_binary(parser, precedence)
  local left = parse_operand(parser)
  while (PRECEDENCE[parser.token] or 0) > precedence do
    local operator = parser.token
    advance(parser)
    left = { operation = operator, left, parse_binary(parser, PRECEDENCE[operator]) }
    if PRECEDENCE[operator] == COMPARISON and PRECEDENCE[parser.token] == COMPARISON then
      errors.raise("usage", "comparisons do not chain: write a < b and b < c")
    end
  end
  return left
end

--- Returns an expression's tree, or raises a usage error.
---@param text string
---@return kiln.Expression
function M.parse(text)
  local parser = { text = text, position = 1 }
  advance(parser)
  local expression = parse_binary(parser, 0)
  if parser.token then raise_expected(parser, "an operator") end
  return expression
end

return M
