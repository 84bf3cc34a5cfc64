-- Reads the few flags of nvcc's that change how a CUDA request is planned. syntax.lua has their
-- spellings. As in nvcc, the last of two flags that disagree is the one that counts.
local flag_reader = require "kiln.plugins.lib.flags"
local syntax = require "kiln.plugins.lib.flags.syntax"

local M = {}

local SETS_RDC = syntax.set_of "-rdc -dc"
local CHOOSES_PHASE = syntax.set_of "-dc -dlink"

--- Groups nvcc's words into flags.
---@param words string[]
---@return kiln.Flag[]
function M.parse(words)
  return syntax.parse(words, "nvcc")
end

--- Gives the real architecture that the flags name, if they name one.
---@param flags kiln.Flag[]
---@return string? arch such as "sm_80"
function M.arch(flags)
  local arch
  for _, flag in ipairs(flags) do
    if flag.name == "-arch" then arch = (flag.operand or ""):match "^sm_%d+[af]?$" or arch end
  end
  return arch
end

--- Tells whether the flags ask for relocatable device code.
---@param flags kiln.Flag[]
---@return boolean
function M.is_relocatable(flags)
  local last = flag_reader.find(flags, SETS_RDC)
  return last ~= nil and (last.name == "-dc" or last.operand == "true")
end

--- Counts the flags that name the host compiler.
---@param flags kiln.Flag[]
---@return integer
function M.count_host_compilers(flags)
  local count = 0
  for _, flag in ipairs(flags) do
    if flag.name == "-ccbin" then count = count + 1 end
  end
  return count
end

--- Gives the folder in which nvcc is asked to keep its intermediate files, if it is.
---@param flags kiln.Flag[]
---@return string?
function M.kept_folder(flags)
  local named = flag_reader.find(flags, { ["-keep-dir"] = true })
  local folder = named and named.operand or "."
  local is_kept = folder ~= "." or flag_reader.find(flags, { ["-keep"] = true })
  return is_kept and folder or nil
end

--- Lists the flags' words, except those that choose between compiling and linking.
---@param flags kiln.Flag[]
---@return string[]
function M.without_phases(flags)
  local kept = {}
  for _, flag in ipairs(flags) do
    if not CHOOSES_PHASE[flag.name] then table.insert(kept, flag) end
  end
  return syntax.words(kept)
end

return M
