-- The records of a 64-bit little-endian ELF file, for steps that edit one in place.
local ffi = require "ffi"

local M = {}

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

---@param file file*
---@param kind ffi.ctype*
---@param offset number
---@return any
function M.read(file, kind, offset)
  local record, size = kind(), assert(ffi.sizeof(kind))
  assert(file:seek("set", offset))
  local bytes = file:read(size)
  assert(bytes and #bytes == size, "the library is cut short")
  ffi.copy(record, bytes, size)
  return record
end

---@param file file*
---@param record ffi.cdata*
---@param offset number
function M.write(file, record, offset)
  assert(file:seek("set", offset))
  assert(file:write(ffi.string(record, ffi.sizeof(record))))
end

--- Goes through a table of records, and gives each with its offset.
---@param file file*
---@param kind ffi.ctype*
---@param start any the table's offset
---@param count any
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
