-- Which of a unit's flags go to another machine, and what they must be to mean the same there.
local flag_reader = require "kiln.plugins.lib.flags"
local stages = require "kiln.plugins.lib.flags.stages"
local targets = require "kiln.plugins.lib.cc.targets"

local M = {}

---@class kiln.SortedFlags
---@field near string[] for preprocessing
---@field far kiln.Flag[] for compiling
---@field machine string[] those of them that describe the target
---@field is_native? boolean whether any of those means this CPU

---@param words string[]
---@param list string[]
local function append(words, list)
  table.move(words, 1, #words, #list + 1, list)
end

--- Nil if the unit must be built here. A launcher, or an edit by clang's driver, would not travel.
---@param unit kiln.Unit
---@return kiln.SortedFlags?
function M.sort(unit)
  if unit.compiler[2] or os.getenv "CCC_OVERRIDE_OPTIONS" then return nil end
  local near, far, machine = {}, {}, {}
  for _, flags in ipairs { flag_reader.read(unit.common), unit.flags } do
    for _, flag in ipairs(flags.driver) do
      local stage = stages.of(flag)
      if not stage or stage == "local" then return nil end
      if stage ~= "link" then table.insert(near, flag) end
      if stage == "compile" then table.insert(far, flag) end
      if stages.is_for_machine(flag) then table.insert(machine, flag) end
    end
  end
  return {
    near = flag_reader.words(near),
    far = far,
    machine = flag_reader.words(machine),
    is_native = targets.says_native(machine),
  }
end

--- gcc's driver spells "native" out as flags, among which are all of its other -m flags.
---@param flags kiln.SortedFlags
---@param command string that the driver ran
---@return string[]
local function for_gcc(flags, command)
  if not flags.is_native then return flag_reader.words(flags.far) end
  local list = {}
  for word in command:gsub(" %-%-param ", " --param="):gmatch "%S+" do
    if word:find "^%-m" or word:find "^%-%-param=" then table.insert(list, word) end
  end
  for _, flag in ipairs(flags.far) do
    if not stages.is_for_machine(flag) then append(flag.words, list) end
  end
  return list
end

--- clang's spells it out in words that only its compiler proper takes. distcc would mistake the
--- lack of a feature such as "-lwp" or "-xop" for a flag, so those are given the driver's way.
---@param flags kiln.SortedFlags
---@param command string
---@return string[]
local function for_clang(flags, command)
  local list = { "-Qunused-arguments" }
  for _, flag in ipairs(flags.far) do
    if not (targets.says_native { flag } or flag.name == "-fno-gnu-unique") then
      append(flag.words, list)
    end
  end
  if not flags.is_native then return list end
  -- Given no -march, the driver would ask for generic tuning.
  append({ "-Xclang", "-tune-cpu", "-Xclang", command:match " %-target%-cpu (%S+)" }, list)
  for option, value in command:gmatch " (%-t%l+%-[cf]%l+) (%S+)" do
    local is_mistakable = value:find "^%-[lxo]"
    append(is_mistakable and { "-mno" .. value } or { "-Xclang", option, "-Xclang", value }, list)
  end
  return list
end

--- The flags for the far compiler, with "native" resolved.
---@param flags kiln.SortedFlags
---@param account string what the compiler here printed with -v, given the machine's flags
---@return string[]? none if it is neither gcc nor clang
function M.resolve(flags, account)
  local clang, gcc = account:match " %-cc1( [^\n]*)", account:match "/cc1%l*( [^\n]*)"
  return clang and for_clang(flags, clang) or gcc and for_gcc(flags, gcc) or nil
end

return M
