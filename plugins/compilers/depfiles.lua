-- Rewrites a depfile for another checkout. Compilers wrap its lines, so paths of another length
-- move the breaks. A depfile is rewritten only if wrapping its own words gives it back exactly.
local M = {}

local BREAK = " \\\n"
local INDENTS = { gcc = " ", clang = "  " }
local WIDTH = 73 -- A word goes on a new line if it would end beyond this column.

--- Writes a rule. Neither compiler counts the colon before it breaks a line. clang lets targets run
--- one column further, and counts the indent before a prerequisite as one column wider than it is.
---@param words string[] the last target has its colon
---@param compiler "gcc"|"clang"
---@return string
local function wrap(words, compiler)
  local parts = { words[1] }
  local column = #words[1]
  local is_target = not words[1]:find ":$"
  for i = 2, #words do
    local word = words[i]
    local size = #word:gsub(":$", "")
    local width = compiler == "clang" and is_target and WIDTH + 1 or WIDTH
    if column + 1 + size > width then
      table.insert(parts, BREAK .. INDENTS[compiler] .. word)
      column = #INDENTS[compiler] + #word
      if compiler == "clang" and not is_target then column = column + 1 end
    else
      table.insert(parts, " " .. word)
      column = column + 1 + #word
    end
    is_target = is_target and not word:find ":$"
  end
  return table.concat(parts)
end

--- Gives what a compiler would write in the other checkout, or nil if that is not certain.
---@param text string
---@param compiler "gcc"|"clang"
---@param move fun(text: string): string? rewrites the paths in a text
---@return string?
function M.move(text, compiler, move)
  local moved = move(text)
  if moved == text or not moved then return moved end
  local function rewrap(rules)
    return (
      rules:gsub(BREAK, " "):gsub("[^\n]+", function(rule)
        local words = {}
        for word in rule:gmatch "[^ ]+" do
          table.insert(words, word)
        end
        return words[1] and wrap(words, compiler)
      end)
    )
  end
  if text:gsub(BREAK, ""):find "[\\$]" or rewrap(text) ~= text then return nil end
  return rewrap(moved)
end

return M
