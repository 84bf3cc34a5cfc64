-- The step that writes a package's blob of constants. It streams them, so they may be of any size.
-- A blob is the constants at their offsets and then a trailer: MAGIC and the checksum.
-- docs/internals/formats.md has the layout.
--
--   packer.lua seal CHECKSUM LIST            writes the constants' checksum to the file CHECKSUM
--   packer.lua write CHECKSUM LIST TARGET    writes the blob to TARGET
--   packer.lua embed CHECKSUM LIST LIBRARY   makes the blob the last segment of a shared library
--
-- The file LIST has "OFFSET SIZE FILE" and a NUL for each constant.
local elf = require "kiln.plugins.lib.elf"
local kiln = require "kiln"
local results = require "kiln.plugins.lib.results"

local CHUNK = 2 ^ 16 -- LuaJIT would map each larger string afresh.
local MAGIC = "kiln constants 1"
local PT_LOAD = 1

local action, checksum_path, list_path, target = unpack(arg)

--- Passes the constants and the padding between them to a function, a piece at a time.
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

local function write_checksum()
  local digest = ""
  stream(function(bytes)
    digest = kiln.hash { digest, bytes }
  end)
  results.write(checksum_path, digest)
end

---@param file file*
local function write_blob(file)
  stream(function(bytes)
    assert(file:write(bytes))
  end)
  assert(file:write(MAGIC, kiln.files.read(checksum_path)))
end

local function write()
  local file = assert(io.open(target, "wb"))
  write_blob(file)
  assert(file:close())
end

--- Finds the last record that passes a test, and its offset.
---@param records fun(): any, number?
---@param test fun(record: any): boolean
---@return any
---@return number
local function find_last(records, test)
  local found, place
  for record, offset in records do
    if test(record) then
      found, place = record, offset
    end
  end
  if not place then error("the linker did not give the constants a segment of their own", 0) end
  return found, place
end

--- Appends the blob to a library. The linker has left a one-byte placeholder in a section and a
--- segment of its own, above all others, and both are pointed at the blob. So the linker never has
--- to hold the blob, and tools such as strip still keep it.
local function embed()
  local file = assert(io.open(target, "r+b"))
  local header = elf.read(file, elf.HEADER, 0)
  local segments = elf.records(file, elf.SEGMENT, header.phoff, header.phnum)
  local sections = elf.records(file, elf.SECTION, header.shoff, header.shnum)
  local segment, segment_at = find_last(segments, function(each)
    return each.type == PT_LOAD
  end)
  local section, section_at = find_last(sections, function(each)
    return each.addr == segment.vaddr and each.size == 1 and segment.memsz == 1
  end)
  local length = file:seek "end"
  -- A segment's offset and its address must be equal, modulo its alignment.
  local start = length + (tonumber(segment.vaddr) - length) % tonumber(segment.align)
  assert(file:seek("set", start))
  write_blob(file)
  local size = file:seek "end" - start
  segment.offset = start
  segment.filesz = size
  segment.memsz = size
  section.offset = start
  section.size = size
  elf.write(file, segment, segment_at)
  elf.write(file, section, section_at)
  assert(file:close())
end

local ACTIONS = { seal = write_checksum, write = write, embed = embed }
ACTIONS[action]()
