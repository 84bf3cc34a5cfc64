-- Rewrites a depfile for another checkout. Compilers wrap its lines, so paths of another length
-- move the breaks. A depfile is rewritten only if wrapping its own words gives it back exactly.
local M = {}

local BREAK = " \\\n"

--- Says where a compiler breaks a rule's lines.
---@class kiln.DepfileStyle
---@field width integer a word goes on a new line if it would end beyond this column
---@field indent string what a new line begins with

---@type table<string, kiln.DepfileStyle>
local STYLES = {
  gcc = { width = 73, indent = " " },
  clang = { width = 73, indent = "  " },
}

--- Writes a rule with one or more targets. Neither compiler counts the colon before it breaks, and
--- clang counts a new line's indent as one wider before a prerequisite.
---@param words string[] the last target has its colon
---@param style kiln.DepfileStyle
---@return string
local function wrap(words, style)
  local parts = { words[1] }
  local column = #words[1]
  local is_target = not words[1]:find ":$"
  for i = 2, #words do
    local word = words[i]
    local size = #word:gsub(":$", "")
    local slack = style == STYLES.clang and is_target and 1 or 0
    if column + 1 + size > style.width + slack then
      table.insert(parts, BREAK .. style.indent .. word)
      column = #style.indent + #word + (style == STYLES.clang and not is_target and 1 or 0)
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
        return words[1] and wrap(words, STYLES[compiler])
      end)
    )
  end
  if text:gsub(BREAK, ""):find "[\\$]" or rewrap(text) ~= text then return nil end
  return rewrap(moved)
end

return M
