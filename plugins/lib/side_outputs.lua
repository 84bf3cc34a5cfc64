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
local ASKS_FOR_DEPFILE = flag_reader.set_of [[
  -MD -MMD --write-dependencies --write-user-dependencies --generate-dependencies-with-compile
  --generate-nonsystem-dependencies-with-compile
]]
-- This sed script drops the request's `headers` from a depfile, since they are in no folder.
local WITHOUT_STAGED_HEADERS = [[s/ kiln-headers\/\(\\ \|[^ \n]\)*//g]]
local NAMES_DEPFILE = { ["-MF"] = true }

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

--- Tells whether a plan needs `side_outputs`.
---@param ... kiln.Flags
---@return boolean
function M.are_needed(...)
  for _, flags in ipairs { ... } do
    if not are_inert(flags) then return true end
  end
  return false
end

--- Gives a plan's `side_outputs`.
---@param text string? the staged source
---@param except table the files that the plan's steps write for their own use, in nested lists
---@param ... kiln.Flags the request's, read with `allows_side_outputs`
---@return kiln.SideOutputs
function M.of(text, except, ...)
  local guesses = {}
  for _, flags in ipairs { ... } do
    table.move(flags.guesses, 1, #flags.guesses, #guesses + 1, guesses)
  end
  -- The source is only staged in the work folder, so its includes must not find the caller's files.
  local function may_find(path)
    for _, guess in ipairs(guesses) do
      if path == guess:gsub("^%./+", ""):gsub("/+$", "") then return true end
    end
    return not (text and includes.may_include(text, (path:gsub("%.gch$", ""))))
  end
  return { except = except, guesses = guesses, may_find = may_find }
end

--- Gives the depfile that the caller asks for, if any. A compiler writes only one, so kiln then
--- does without its own.
---@param flags kiln.Flags
---@param output string the compiler's output, after which the depfile is named by default
---@return string?
function M.depfile(flags, output)
  for i, flag in ipairs(flags.preprocessor) do
    local following = flags.preprocessor[i + 1]
    if ASKS_FOR_DEPFILE[flag.name] and following then return following.operand end
  end
  if not flag_reader.find(flags.driver, ASKS_FOR_DEPFILE) then return nil end
  local named = flag_reader.find(flags.driver, NAMES_DEPFILE)
  return named and named.operand or output:gsub("%.[^.]*$", "") .. ".d"
end

--- Writes a path as a depfile has it.
---@param path string
---@return string
local function for_make(path)
  return (path:gsub("[ #]", "\\%0"):gsub("%$", "$$"))
end

--- Gives the step that makes the caller's depfile name the real source, where the compiler has
--- named the staged copy. A source that was given as text is left out, as make could not find it.
---@param depfile string
---@param staged string the staged source's name
---@param file string? the request's `file`
---@return kiln.Step?
function M.depfile_step(depfile, staged, file)
  if depfile == "-" or depfile:find "^/dev/" then return nil end
  local pattern = for_make(staged):gsub("[][\\/.*^$]", "\\%0")
  local replacement = file and " " .. for_make(file):gsub("[\\/&\n]", "\\%0") or ""
  local script = ("s/ %s\\([ \\n]\\)/%s\\1/"):format(pattern, replacement)
  local scripts = { "-e", script, "-e", WITHOUT_STAGED_HEADERS }
  return { "sed", "-i", "-z", "--follow-symlinks", scripts, "--", depfile }
end

return M
