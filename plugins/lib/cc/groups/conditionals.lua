-- Resolves the conditionals whose answers are known for certain, such as `#ifdef __cplusplus`, so
-- that the analysis of a source sees only its live code. The source's text is not changed: the
-- compiler resolves the same conditionals again, and gives any diagnostics about them.
local M = {}

--- The state of a conditional whose #endif is still to come:
---
---   "unknown"   the compiler decides, so its directives and all of its remaining branches are kept
---   "waiting"   this branch is dead, and a later one may be live
---   "live"      this branch is the live one
---   "finished"  this branch and all later ones are dead
---@alias kiln.BranchState "unknown"|"waiting"|"live"|"finished"

local OPENS = { ["if"] = true, ifdef = true, ifndef = true }
local CONTINUES = { elif = true, ["else"] = true }
-- Whether these are directives depends on the flags, even in dead code.
local AMBIGUOUS = { elifdef = true, elifndef = true }
local IS_DEAD = { waiting = true, finished = true }
local CONSTANTS = { ["0"] = false, ["1"] = true }

--- Gives the value of a directive's condition, or nil if that is not known.
---@param directive kiln.Directive
---@param is_defined table<string, boolean>
---@return boolean?
local function evaluate(directive, is_defined)
  if directive.name == "else" then return true end
  local condition = table.concat(directive.words, " ")
  if directive.name == "ifdef" then condition = "defined " .. condition end
  if directive.name == "ifndef" then condition = "! defined " .. condition end
  local negation, operand = condition:match "^(!?) ?(.*)"
  local macro = operand:match "^defined ([%w_]+)$" or operand:match "^defined %( ([%w_]+) %)$"
  local value = CONSTANTS[operand]
  if macro then value = is_defined[macro] end
  if value == nil or negation == "" then return value end
  return not value
end

--- Gives the state in which a branch begins, when no earlier one may be live.
---@param directive kiln.Directive
---@param is_defined table<string, boolean>
---@return kiln.BranchState
local function state_of(directive, is_defined)
  local value = evaluate(directive, is_defined)
  if value == nil then return "unknown" end
  return value and "live" or "waiting"
end

--- Follows one directive, and gives the name under which it is kept, or nil if it is left out.
---@param open kiln.BranchState[] the conditionals that are open, with the innermost last
---@param directive kiln.Directive
---@param is_defined table<string, boolean>
---@return string?
local function follow(open, directive, is_defined)
  local name = directive.name
  local state = open[#open]
  if OPENS[name] then
    table.insert(open, IS_DEAD[state] and "finished" or state_of(directive, is_defined))
    return open[#open] == "unknown" and name or nil
  end
  if not state or not (CONTINUES[name] or name == "endif") then
    return not IS_DEAD[state] and name or nil
  end
  if name == "endif" then
    table.remove(open)
  elseif state == "waiting" then
    open[#open] = state_of(directive, is_defined)
    -- The branches before this #elif are left out, so it opens what remains of the conditional.
    if open[#open] == "unknown" then return "if" end
  elseif state == "live" then
    open[#open] = "finished"
  end
  return state == "unknown" and name or nil
end

--- Gives a source's tokens without its known conditionals and their dead branches, or nil if it is
--- not certain where a conditional ends.
---@param tokens kiln.Tokens
---@param prefix_count integer how many leading directives are kept as they are
---@param macros table<string, boolean> whether each of some macros is defined after those
---@return kiln.Tokens?
function M.resolve(tokens, prefix_count, macros)
  local is_defined = {}
  for name, value in pairs(macros) do
    is_defined[name] = value
  end
  for _, directive in ipairs(tokens.directives) do
    if AMBIGUOUS[directive.name] then return nil end
    local sets_macro = directive.name == "define" or directive.name == "undef"
    if sets_macro and directive.words[1] then is_defined[directive.words[1]] = nil end
  end

  local live = { words = {}, starts = {}, directives = {} }
  local open = {} ---@type kiln.BranchState[]
  local passed = 0
  local function pass_code(position)
    if not IS_DEAD[open[#open]] then
      table.move(tokens.words, passed + 1, position, #live.words + 1, live.words)
      table.move(tokens.starts, passed + 1, position, #live.starts + 1, live.starts)
    end
    passed = position
  end
  for i, directive in ipairs(tokens.directives) do
    pass_code(directive.position)
    local name = i <= prefix_count and directive.name or follow(open, directive, is_defined)
    if name then
      local kept = setmetatable({ name = name, position = #live.words }, { __index = directive })
      table.insert(live.directives, kept)
    end
  end
  pass_code(#tokens.words)
  return not open[1] and live or nil
end

return M
