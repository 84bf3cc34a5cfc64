-- Tells relocatable device code, which is input for a linker, from code that a driver can load. It
-- goes by a file's bytes, because there are too many ways to ask a compiler for either.
local elf = require "kiln.plugins.lib.elf"

local M = {}

local ET_REL = 1
local IS_GPU = { [190] = true, [224] = true } -- EM_CUDA and EM_AMDGPU
local FATBIN = "\80\237\85\186"
local LTO_IR = "\237\67\78\127"
local BITCODE = "BC\192\222"
local BUNDLE = "__CLANG_OFFLOAD_BUNDLE__"
local ARCHIVE = "!<arch>\n"
-- A host's object keeps relocatable device code in a section whose name begins with one of these.
local SECTIONS = { "__nv_relfatbin", BUNDLE .. "hip", ".llvm.offloading" }
-- nvcc compresses a fatbin's relocatable code, but not the flags of ptxas that go with its PTX.
local PTXAS_FLAG = "--compile-only"

---@param bytes string
---@param magic string
---@return boolean
local function begins(bytes, magic)
  return bytes:sub(1, #magic) == magic
end

---@param bytes string
---@param text string
---@return boolean
local function holds(bytes, text)
  return bytes:find(text, 1, true) ~= nil
end

--- Says whether device code is relocatable. Gives nil if that cannot be seen, as in PTX.
---@param bytes string a binary for a device, or a host's object or static library
---@return boolean?
function M.is_relocatable(bytes)
  if begins(bytes, LTO_IR) or begins(bytes, BITCODE) then return true end
  if begins(bytes, FATBIN) and holds(bytes, PTXAS_FLAG) then return true end
  local at = bytes:find(elf.MAGIC, 1, true)
  local header = at and elf.decode(bytes, elf.HEADER, at - 1)
  if header and IS_GPU[header.machine] then return header.type == ET_REL end
  if begins(bytes, BUNDLE) then return holds(bytes, BITCODE) or nil end
  if not (header and (at == 1 or begins(bytes, ARCHIVE))) then return nil end
  for _, section in ipairs(SECTIONS) do
    if holds(bytes, section) then return true end
  end
  return false
end

return M
