-- A step: makes weak the unique symbols of a shared library, as -fno-gnu-unique would have.
--
--   LIBRARY     a 64-bit little-endian ELF file; any other is left as it is
local elf = require "kiln.plugins.lib.elf"

local SHT_DYNSYM, STB_WEAK, STB_GNU_UNIQUE = 11, 2, 10

local file = assert(io.open(..., "r+b"))

---@param section any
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
