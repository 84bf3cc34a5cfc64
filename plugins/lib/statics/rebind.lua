-- A step: makes weak the unique symbols of a shared library, as -fno-gnu-unique would have.
--
--   LIBRARY     a 64-bit little-endian ELF file; any other is left as it is
local ffi = require "ffi"

local SHT_DYNSYM, STB_WEAK, STB_GNU_UNIQUE = 11, 2, 10

local HEADER = ffi.typeof [[struct {
  char ident[16]; uint16_t type, machine; uint32_t version; uint64_t entry, phoff, shoff;
  uint32_t flags; uint16_t ehsize, phentsize, phnum, shentsize, shnum, shstrndx;
}]]
local SECTION = ffi.typeof [[struct {
  uint32_t name, type; uint64_t flags, addr, offset, size;
  uint32_t link, info; uint64_t addralign, entsize;
}]]
local SYMBOL = ffi.typeof [[struct {
  uint32_t name; uint8_t type : 4, binding : 4; uint8_t other; uint16_t shndx; uint64_t value, size;
}]]

local file = assert(io.open(..., "r+b"))

---@param kind ffi.ctype*
---@param offset any
---@return any
local function read(kind, offset)
  local record, size = kind(), assert(ffi.sizeof(kind))
  assert(file:seek("set", tonumber(offset)))
  local bytes = file:read(size)
  assert(bytes and #bytes == size, "the library is cut short")
  ffi.copy(record, bytes, size)
  return record
end

---@param section any
local function rebind(section)
  for i = 0, tonumber(section.size / section.entsize) - 1 do
    local offset = tonumber(section.offset + i * section.entsize)
    local symbol = read(SYMBOL, offset)
    if symbol.binding == STB_GNU_UNIQUE then
      symbol.binding = STB_WEAK
      assert(file:seek("set", offset))
      assert(file:write(ffi.string(symbol, ffi.sizeof(SYMBOL))))
    end
  end
end

if file:read(6) == "\127ELF\2\1" then
  local header = read(HEADER, 0)
  for i = 0, header.shnum - 1 do
    local section = read(SECTION, header.shoff + i * header.shentsize)
    if section.type == SHT_DYNSYM then rebind(section) end
  end
end
assert(file:close())
