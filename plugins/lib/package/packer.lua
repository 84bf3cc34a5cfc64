-- A step of a package's plan, which streams constants of any size. docs/formats.md has the layout.
--   packer.lua seal SEAL LIST            writes their digest to SEAL
--   packer.lua write SEAL LIST TARGET    writes them to TARGET, and then the trailer
--   packer.lua embed SEAL LIST LIBRARY   makes the same the last segment of a shared library
-- LIST has "OFFSET SIZE FILE" and a NUL for each.
local ffi = require "ffi"
local kiln = require "kiln"

local CHUNK = 2 ^ 16 -- LuaJIT would map each larger string afresh.
local MAGIC = "kiln constants 1"

-- The headers of a 64-bit ELF file.
local FILE_HEADER = ffi.typeof [[struct {
  uint8_t ident[16]; uint16_t type, machine; uint32_t version; uint64_t entry, phoff, shoff;
  uint32_t flags; uint16_t ehsize, phentsize, phnum, shentsize, shnum, shstrndx; }]]
local SEGMENT = ffi.typeof [[struct {
  uint32_t type, flags; uint64_t offset, vaddr, paddr, filesz, memsz, align; }]]
local SECTION = ffi.typeof [[struct {
  uint32_t name, type; uint64_t flags, addr, offset, size; uint32_t link, info;
  uint64_t addralign, entsize; }]]
local PT_LOAD = 1

local action, seal_path, list_path, target = unpack(arg)

--- Gives `take` the blob, a piece at a time.
---@param take fun(bytes: string)
local function stream(take)
  local at = 0
  for offset, size, path in kiln.files.read(list_path):gmatch "(%d+) (%d+) (%Z+)" do
    local file = assert(io.open(path, "rb"))
    take(("\0"):rep(offset - at))
    at = offset + 0
    for chunk in file:lines(CHUNK) do
      take(chunk)
      at = at + #chunk
    end
    file:close()
    assert(at == offset + size, "a constant's file changed while it was being packaged")
  end
end

local function seal()
  local digest = ""
  stream(function(bytes)
    digest = kiln.hash { digest, bytes }
  end)
  local file = assert(io.open(seal_path, "wb"))
  assert(file:write(digest))
  assert(file:close())
end

---@param file file*
local function write_blob(file)
  stream(function(bytes)
    assert(file:write(bytes))
  end)
  assert(file:write(MAGIC, kiln.files.read(seal_path)))
end

local function write()
  local file = assert(io.open(target, "wb"))
  write_blob(file)
  assert(file:close())
end

---@param file file*
---@param kind ffi.ctype*
---@param offset number
---@return any
local function read_header(file, kind, offset)
  local header, size = ffi.new(kind), ffi.sizeof(kind) --[[@as integer]]
  assert(file:seek("set", offset))
  ffi.copy(header, assert(file:read(size)), size)
  return header
end

---@param file file*
---@param header ffi.cdata*
---@param offset number
local function write_header(file, header, offset)
  assert(file:seek("set", offset))
  assert(file:write(ffi.string(header, ffi.sizeof(header))))
end

--- The last header in a table that passes a test, and its offset.
---@param file file*
---@param kind ffi.ctype*
---@param start ffi.cdata*
---@param count integer
---@param test fun(header: any): boolean
---@return any
---@return number
local function find_last(file, kind, start, count, test)
  for i = count - 1, 0, -1 do
    local offset = tonumber(start) + i * ffi.sizeof(kind)
    local header = read_header(file, kind, offset)
    if test(header) then return header, offset end
  end
  error("the linker did not give the constants a segment of their own", 0)
end

--- The linker has left a placeholder in a section and a segment of its own, above all others. Both
--- are pointed at the blob, which tools such as strip then keep, and which no linker had to hold.
local function embed()
  local file = assert(io.open(target, "r+b"))
  local elf = read_header(file, FILE_HEADER, 0)
  local segment, segment_at = find_last(file, SEGMENT, elf.phoff, elf.phnum, function(each)
    return each.type == PT_LOAD
  end)
  local section, section_at = find_last(file, SECTION, elf.shoff, elf.shnum, function(each)
    return each.addr == segment.vaddr and each.size == 1 and segment.memsz == 1
  end)
  local length = file:seek "end"
  local start = length + (tonumber(segment.vaddr) - length) % tonumber(segment.align)
  assert(file:seek("set", start))
  write_blob(file)
  local size = file:seek "end" - start
  segment.offset, segment.filesz, segment.memsz = start, size, size
  section.offset, section.size = start, size
  write_header(file, segment, segment_at)
  write_header(file, section, section_at)
  assert(file:close())
end

local ACTIONS = { seal = seal, write = write, embed = embed }
ACTIONS[action]()
