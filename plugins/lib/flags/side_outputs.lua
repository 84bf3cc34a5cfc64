-- Gives the `side_outputs` of a plan that runs a compiler with a caller's flags. The engine finds
-- the files by watching. It is spared that only if every flag is known to touch no other file, so a
-- flag that this module has never heard of works too.
local flag_reader = require "kiln.plugins.lib.flags"
local includes = require "kiln.plugins.lib.source.includes"
local stages = require "kiln.plugins.lib.flags.stages"

local M = {}

-- These linker flags have no operand, and write nothing.
local FOR_LINKER = flag_reader.set_of [[
  -O1 -O2 -s -E -Bstatic -Bdynamic -Bsymbolic -Bsymbolic-functions --as-needed --no-as-needed
  --sort-common --enable-new-dtags --disable-new-dtags --allow-shlib-undefined --no-undefined
  --gc-sections --whole-archive --no-whole-archive --start-group --end-group --export-dynamic
]]
-- Each of these asks for a depfile, or says what is in one.
local FOR_DEPFILE = flag_reader.set_of [[
  -MD -MMD -MF -MT -MQ -MP --write-dependencies --write-user-dependencies
  --generate-dependencies-with-compile --generate-nonsystem-dependencies-with-compile
]]

--- Tells whether some flags are all known to write nothing and to name no relative path.
---@param flags kiln.Flags
---@return boolean
local function are_inert(flags)
  if flags.guesses[1] or flags.assembler[1] then return false end
  for _, flag in ipairs(flags.linker) do
    if not (flag.kind or FOR_LINKER[flag.name]) then return false end
  end
  for _, flag in ipairs(flags.driver) do
    if not stages.of(flag) then return false end
  end
  return true
end

--- Tells whether the caller asks for a depfile. A compiler writes only one, so kiln then does
--- without its own.
---@param ... kiln.Flags
---@return boolean
function M.has_depfile(...)
  for _, flags in ipairs { ... } do
    if flag_reader.find(flags.driver, FOR_DEPFILE) then return true end
    if flag_reader.find(flags.preprocessor, FOR_DEPFILE) then return true end
  end
  return false
end

--- Gives a plan's `side_outputs`, or nil if it can have none.
---@param text string? the staged source
---@param except string[] the files that the plan's steps write for their own use
---@param ... kiln.Flags read with `is_watched`
---@return kiln.SideOutputs?
function M.of(text, except, ...)
  local guesses = {}
  local is_guess = {}
  local is_needed = false
  for _, flags in ipairs { ... } do
    is_needed = is_needed or not are_inert(flags)
    for _, path in ipairs(flags.guesses) do
      table.insert(guesses, path)
      is_guess[path] = true
    end
  end
  if not is_needed then return nil end
  -- The source is only staged in the work folder, so its includes must not find the caller's files.
  local function may_find(path)
    return is_guess[path] or not (text and includes.may_include(text, (path:gsub("%.gch$", ""))))
  end
  return { except = except, guesses = guesses, may_find = may_find }
end

return M
