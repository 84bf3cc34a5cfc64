-- Divides a unit's flags for distcc, between the local preprocessor and the remote compiler. On the
-- remote machine "native" would mean another CPU, so it is replaced by what it means here.
local flag_reader = require "kiln.plugins.lib.flags"
local stages = require "kiln.plugins.lib.flags.stages"
local targets = require "kiln.plugins.lib.cc.targets"

local M = {}

---@class kiln.SortedFlags
---@field preprocess string[] the flags for the local preprocessor
---@field compile kiln.Flag[] the flags for the remote compiler
---@field machine string[] the flags that describe the target
---@field is_native? boolean whether any of `machine` means this CPU

---@param words string[]
---@param list string[]
local function append(words, list)
  table.move(words, 1, #words, #list + 1, list)
end

--- Divides a unit's flags, or returns nil if the unit must be built on this machine. That is so for
--- an unknown flag, and for a launcher or an edit by clang's driver, which would not travel.
---@param unit kiln.Unit
---@return kiln.SortedFlags?
function M.sort(unit)
  if unit.compiler[2] or os.getenv "CCC_OVERRIDE_OPTIONS" then return nil end
  local preprocess = {}
  local compile = {}
  local machine = {}
  for _, flags in ipairs { flag_reader.read(unit.common), unit.flags } do
    for _, flag in ipairs(flags.driver) do
      local stage = stages.of(flag)
      if not stage or stage == "local" then return nil end
      if stage ~= "link" then table.insert(preprocess, flag) end
      if stage == "compile" then table.insert(compile, flag) end
      if stages.is_for_machine(flag) then table.insert(machine, flag) end
    end
  end
  return {
    preprocess = flag_reader.words(preprocess),
    compile = compile,
    machine = flag_reader.words(machine),
    is_native = targets.says_native(machine),
  }
end

--- Resolves "native" for gcc, whose driver spells it out as flags for cc1. Those include all the
--- other -m flags.
---@param flags kiln.SortedFlags
---@param command string the arguments that the driver gave to cc1
---@return string[]
local function for_gcc(flags, command)
  if not flags.is_native then return flag_reader.words(flags.compile) end
  local list = {}
  for word in command:gsub(" %-%-param ", " --param="):gmatch "%S+" do
    if word:find "^%-m" or word:find "^%-%-param=" then table.insert(list, word) end
  end
  for _, flag in ipairs(flags.compile) do
    if not stages.is_for_machine(flag) then append(flag.words, list) end
  end
  return list
end

--- Resolves "native" for clang, whose driver spells it out in words that only -cc1 takes. distcc
--- would mistake a disabled feature such as "-lwp" or "-xop" for a flag, so those become -mno
--- flags.
---@param flags kiln.SortedFlags
---@param command string the arguments that the driver gave to -cc1
---@return string[]
local function for_clang(flags, command)
  local list = { "-Qunused-arguments" }
  local has_march = false
  for _, flag in ipairs(flags.compile) do
    if not (targets.says_native { flag } or flag.name == "-fno-gnu-unique") then
      append(flag.words, list)
      has_march = has_march or flag.name == "-march="
    end
  end
  if not flags.is_native then return list end
  if not has_march then -- The driver would then ask for generic tuning.
    append({ "-Xclang", "-tune-cpu", "-Xclang", command:match " %-target%-cpu (%S+)" }, list)
  end
  for option, value in command:gmatch " (%-t%l+%-[cf]%l+) (%S+)" do
    local is_mistakable = value:find "^%-[lxo]"
    append(is_mistakable and { "-mno" .. value } or { "-Xclang", option, "-Xclang", value }, list)
  end
  return list
end

--- Gives the flags for the remote compiler, with "native" resolved.
---@param flags kiln.SortedFlags
---@param verbose_log string what the local compiler printed with -v and `flags.machine`
---@return string[]? flags nil if the compiler is neither gcc nor clang
function M.resolve(flags, verbose_log)
  local clang_command = verbose_log:match " %-cc1( [^\n]*)"
  if clang_command then return for_clang(flags, clang_command) end
  local gcc_command = verbose_log:match "/cc1%l*( [^\n]*)"
  return gcc_command and for_gcc(flags, gcc_command)
end

return M
