-- Parses the expressions that epilogues are written in, by precedence climbing.
local errors = require "kiln.base.errors"

local M = {}

local NOT, COMPARISON, NEGATION = 3, 4, 7
local PRECEDENCE = { ["or"] = 1, ["and"] = 2, ["+"] = 5, ["-"] = 5, ["*"] = 6, ["/"] = 6 }
for operator in ("< <= > >= == !="):gmatch "%S+" do
  PRECEDENCE[operator] = COMPARISON
end
local TOKENS = { "^[%d.]+[eE][-+]%d+", "^[%w_.]+", "^[<>=!~]=", "^[\128-\255]+", "^." }

--- One of a number, a name, and an operator or function with its operands as the items.
---@class kiln.Expression
---@field number? number
---@field is_whole? boolean as it was written
---@field name? string
---@field operation? string
---@field [integer] kiln.Expression

---@class kiln.ExpressionParser
---@field text string
---@field at integer
---@field token? string

--- Moves to the next token, and returns the one before.
---@param parser kiln.ExpressionParser
---@return string?
local function advance(parser)
  local taken, start = parser.token, parser.text:match("^%s*()", parser.at)
  parser.token = nil
  for _, pattern in ipairs(TOKENS) do
    parser.token = parser.token or parser.text:match(pattern, start)
  end
  parser.at = start + #(parser.token or "")
  if parser.token == "~=" then parser.token = "!=" end
  return taken
end

---@param parser kiln.ExpressionParser
---@param wanted string
---@return any never
local function refuse(parser, wanted)
  local found = parser.token and "'" .. parser.token .. "'" or "the end"
  return errors.raise("usage", "expected %s, not %s", wanted, found)
end

---@param parser kiln.ExpressionParser
---@param token string
---@return boolean
local function accept(parser, token)
  return parser.token == token and advance(parser) ~= nil
end

local parse_binary

---@param parser kiln.ExpressionParser
---@param name string
---@return kiln.Expression
local function parse_call(parser, name)
  local call = { operation = name }
  while not accept(parser, ")") do
    if call[1] and not accept(parser, ",") then refuse(parser, "',' or ')'") end
    call[#call + 1] = parse_binary(parser, 0)
  end
  return call
end

---@param parser kiln.ExpressionParser
---@return kiln.Expression
local function parse_operand(parser)
  local token = parser.token or ""
  if accept(parser, "-") then
    return { operation = "*", { number = -1, is_whole = true }, parse_binary(parser, NEGATION) }
  elseif accept(parser, "not") then
    return { operation = "==", parse_binary(parser, NOT), { number = 0, is_whole = true } }
  elseif accept(parser, "(") then
    local inner = parse_binary(parser, 0)
    return accept(parser, ")") and inner or refuse(parser, "')'")
  elseif token:find "^[%d.][%d.eE+-]*$" and tonumber(token) then
    return { number = tonumber(advance(parser)), is_whole = not token:find "%D" }
  elseif PRECEDENCE[token] or not token:find "^[%a_][%w_]*$" then
    refuse(parser, "a number, a name or '('")
  end
  advance(parser)
  return accept(parser, "(") and parse_call(parser, token) or { name = token }
end

---@param parser kiln.ExpressionParser
---@param floor integer it takes the operators that bind more tightly than this
---@return kiln.Expression
function parse_binary(parser, floor)
  local left = parse_operand(parser)
  while (PRECEDENCE[parser.token] or 0) > floor do
    local operator = advance(parser)
    left = { operation = operator, left, parse_binary(parser, PRECEDENCE[operator]) }
    if PRECEDENCE[operator] == COMPARISON and PRECEDENCE[parser.token] == COMPARISON then
      errors.raise("usage", "comparisons do not chain: write a < b and b < c")
    end
  end
  return left
end

---@param text string
---@return kiln.Expression
function M.parse(text)
  local parser = { text = text, at = 1 }
  advance(parser)
  local expression = parse_binary(parser, 0)
  return parser.token and refuse(parser, "an operator") or expression
end

return M
