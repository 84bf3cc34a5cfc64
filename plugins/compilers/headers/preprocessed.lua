-- Reads what `-E -dD` prints: a source's tokens and macros, with line markers between them.
--
--   marker = "# " LINE " " QUOTED-PATH flag...     the flag 1 enters a file, and 2 returns to one
local M = {}

--- What one of the main file's own includes brought in.
---@class kiln.Inclusion
---@field line integer the line of its directive
---@field text string
---@field to integer where that text ends in the whole

--- Lists the main file's inclusions. A directive whose file was skipped has none.
---@param text string
---@return kiln.Inclusion[]
function M.inclusions(text)
  local main = text:match '^# %d+( "[^\n]*")\n'
  local list = {}
  local from, at = 1, 1
  while main do
    local first, last = text:find(main, at, true)
    if not (first and last) then break end
    local marker, line = text:sub(math.max(1, first - 16), first - 1):match "(\n# (%d+))$"
    if marker then
      local to = first - #marker
      if text:find("^ 2", last + 1) and line ~= "1" then
        local start = text:match("^%s*()", from)
        table.insert(list, { line = tonumber(line) - 1, text = text:sub(start, to), to = to })
      end
      from = text:find("\n", last, true) or #text
    end
    at = last
  end
  return list
end

--- Joins what the includes on a range of lines brought in.
---@param inclusions kiln.Inclusion[]
---@param first integer
---@param last integer
---@return string text
---@return integer to where it ends in the whole
function M.between(inclusions, first, last)
  local texts = {}
  local to = 0
  for _, inclusion in ipairs(inclusions) do
    if inclusion.line > last then break end
    if inclusion.line >= first then table.insert(texts, inclusion.text) end
    to = inclusion.to
  end
  return table.concat(texts), to
end

--- Gives the set of the files that a text enters, still with their escapes.
---@param text string
---@return table<string, true>
function M.files(text)
  local paths = {}
  for path in ("\n" .. text):gmatch '\n# 1 "([^<\n][^\n]*)" 1' do
    paths[path] = true
  end
  return paths
end

--- Gives the last directive for each macro.
---@param text string
---@return table<string, string>
local function final_macros(text)
  local directives = {}
  for directive, name in text:gmatch "\n(#%l+ ([%w_]+)[^\n]*)" do
    directives[name] = directive
  end
  return directives
end

--- Says whether including some headers a second time changes nothing. They may undefine a macro
--- and define it as before, as <assert.h> does.
---@param once string what they bring in the first time
---@param again string what they bring in the second time
---@return boolean
function M.is_idempotent(once, again)
  for line in again:gmatch "[^\n]+" do
    local is_macro = line:find "^#define " or line:find "^#undef "
    if not (is_macro or line:find "^# %d" or line:find "^%s*$") then return false end
  end
  local before = final_macros(once)
  for name, directive in pairs(final_macros(again)) do
    if before[name] ~= directive then return false end
  end
  return true
end

return M
