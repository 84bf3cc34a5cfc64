-- The cache keeps a *ledger* for each sequence of leading includes, which all processes share. A
-- ledger records how long the sources that begin that way have taken to compile, and which
-- precompiled headers they have.
--
-- Sources often differ in a macro that their headers never use, such as a module's name. So macros
-- are not in a ledger's name, and a header's name has only the macros that the includes mention.
local kiln = require "kiln"

local M = {}

---@class kiln.IncludesLedger
---@field seconds number what compiles without a header have taken since one was last tried
---@field compiles number how many those were
---@field due number the least `seconds` for another try
---@field credit number how many more of a header's results were used than were thrown away
---@field unmentioned table<string, true> macros that the headers do not mention

--- The stored form is "SECONDS COMPILES DUE CREDIT MACRO...".
---@param name string from prefix.names
---@return kiln.IncludesLedger
function M.read(name)
  local stored = kiln.store.get("compiles that begin " .. name) or ""
  local seconds, compiles, due, credit, macros = stored:match "^(%S+) (%S+) (%S+) (%S+) (.*)$"
  local unmentioned = {}
  for macro in (macros or ""):gmatch "%S+" do
    unmentioned[macro] = true
  end
  return {
    seconds = tonumber(seconds) or 0,
    compiles = tonumber(compiles) or 0,
    due = tonumber(due) or 0,
    credit = tonumber(credit) or 0,
    unmentioned = unmentioned,
  }
end

--- Changes a ledger. Two processes may race, and then one's change is lost, which is harmless.
---@param name string
---@param change fun(ledger: kiln.IncludesLedger)
function M.update(name, change)
  local ledger = M.read(name)
  change(ledger)
  local counts = ("%g %d %g %d "):format(ledger.seconds, ledger.compiles, ledger.due, ledger.credit)
  local macros = table.concat(kiln.util.sorted_keys(ledger.unmentioned), " ")
  kiln.store.put("compiles that begin " .. name, counts .. macros)
end

--- Gives the name of the macro that a word such as -DNAME=1 defines, or nil for -UNAME.
---@param word string
---@return string?
function M.macro_of(word)
  return word:match "^%-D([%w_]+)"
end

--- Splits a command's macros into those that a header is built with, and the rest.
---@param macros string[] each as one word, such as -DNAME=1 or -UNAME
---@param unmentioned table<string, true>
---@return string[] kept their words
---@return string[] left_out their names
function M.split_macros(macros, unmentioned)
  local is_undefined = {}
  for _, word in ipairs(macros) do
    if word:find "^%-U" then is_undefined[word:sub(3)] = true end
  end
  local kept, left_out = {}, {}
  for _, word in ipairs(macros) do
    local macro = M.macro_of(word)
    if unmentioned[macro] and not is_undefined[macro] then
      table.insert(left_out, macro)
    else
      table.insert(kept, word)
    end
  end
  return kept, left_out
end

--- Gives the name under which the cache has the key of a header's entry.
---@param name string the ledger's name
---@param kept string[] the macros that the header is built with
---@return string
function M.header_name(name, kept)
  return "header of " .. kiln.hash { name, kept }
end

return M
