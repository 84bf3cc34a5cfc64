-- Reads and writes the records of a 64-bit little-endian ELF file, for steps that edit a library in
-- place. The structures are Elf64_Ehdr, Elf64_Phdr, Elf64_Shdr and Elf64_Sym of <elf.h>.
local ffi = require "ffi"

local M = {}

--- The first bytes of such a file: the ELF magic, then its class and its byte order.
M.MAGIC = "\127ELF\2\1"

M.HEADER = ffi.typeof [[struct {
  uint8_t ident[16]; uint16_t type, machine; uint32_t version; uint64_t entry, phoff, shoff;
  uint32_t flags; uint16_t ehsize, phentsize, phnum, shentsize, shnum, shstrndx; }]]
M.SEGMENT = ffi.typeof [[struct {
  uint32_t type, flags; uint64_t offset, vaddr, paddr, filesz, memsz, align; }]]
M.SECTION = ffi.typeof [[struct {
  uint32_t name, type; uint64_t flags, addr, offset, size; uint32_t link, info;
  uint64_t addralign, entsize; }]]
M.SYMBOL = ffi.typeof [[struct {
  uint32_t name; uint8_t type : 4, binding : 4; uint8_t other; uint16_t shndx;
  uint64_t value, size; }]]

--- Reads one record.
---@param file file*
---@param kind ffi.ctype* one of the structures above
---@param offset number the record's position in the file
---@return any
function M.read(file, kind, offset)
  assert(file:seek("set", offset))
  local bytes = file:read(assert(ffi.sizeof(kind)))
  return (assert(M.decode(bytes or "", kind, 0), "the library is cut short"))
end

--- Reads one record from a file's content, or returns nil if that is cut short.
---@param content string
---@param kind ffi.ctype* one of the structures above
---@param offset number
---@return any
function M.decode(content, kind, offset)
  local size = assert(ffi.sizeof(kind))
  if offset + size > #content then return nil end
  local record = kind()
  ffi.copy(record, content:sub(offset + 1, offset + size), size)
  return record
end

--- Writes a record back to the position that it was read from.
---@param file file*
---@param record ffi.cdata*
---@param offset number
function M.write(file, record, offset)
  assert(file:seek("set", offset))
  assert(file:write(ffi.string(record, ffi.sizeof(record))))
end

--- Iterates over a table of records, giving each record and its offset.
---@param file file*
---@param kind ffi.ctype* one of the structures above
---@param start any the table's offset
---@param count any the number of records, as a Lua or FFI number
---@return fun(): any, number?
function M.records(file, kind, start, count)
  local index = -1
  return function()
    index = index + 1
    if index >= count then return nil end
    local offset = tonumber(start) + index * ffi.sizeof(kind)
    return M.read(file, kind, offset), offset
  end
end

return M
