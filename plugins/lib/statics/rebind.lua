-- A step that makes the unique symbols of a shared library weak, as -fno-gnu-unique would have.
-- init.lua says why.
--
--   rebind.lua LIBRARY     edits a 64-bit little-endian ELF file, and leaves any other file alone
local elf = require "kiln.plugins.lib.elf"

local SHT_DYNSYM = 11
local STB_WEAK = 2
local STB_GNU_UNIQUE = 10

local file = assert(io.open(..., "r+b"))

---@param section any the header of a symbol table
local function rebind(section)
  local count = section.size / section.entsize
  for symbol, offset in elf.records(file, elf.SYMBOL, section.offset, count) do
    if symbol.binding == STB_GNU_UNIQUE then
      symbol.binding = STB_WEAK
      elf.write(file, symbol, offset)
    end
  end
end

if file:read(#elf.MAGIC) == elf.MAGIC then
  local header = elf.read(file, elf.HEADER, 0)
  for section in elf.records(file, elf.SECTION, header.shoff, header.shnum) do
    if section.type == SHT_DYNSYM then rebind(section) end
  end
end
assert(file:close())
