-- A step that makes a shared library say that it needs no executable stack, unless the library has
-- a header on that already. init.lua says why.
--
--   mark_stack.lua LIBRARY     edits a 64-bit little-endian ELF file, and leaves any other alone
--
-- The table of program headers has no room for another, so a longer copy goes at the end of the
-- file. The dynamic loader reads the table from there, although no segment holds it.
local elf = require "kiln.plugins.lib.elf"

local PT_GNU_STACK = 0x6474e551
local READ_AND_WRITE = 6
local TABLE_ALIGNMENT = 8

local file = assert(io.open(..., "r+b"))

local function mark_stack()
  local header = elf.read(file, elf.HEADER, 0)
  local segments = {}
  for segment in elf.records(file, elf.SEGMENT, header.phoff, header.phnum) do
    if segment.type == PT_GNU_STACK then return end
    table.insert(segments, segment)
  end
  table.insert(segments, elf.SEGMENT { type = PT_GNU_STACK, flags = READ_AND_WRITE })
  local start = math.ceil(assert(file:seek "end") / TABLE_ALIGNMENT) * TABLE_ALIGNMENT
  for i, segment in ipairs(segments) do
    elf.write(file, segment, start + (i - 1) * header.phentsize)
  end
  header.phoff = start
  header.phnum = #segments
  elf.write(file, header, 0)
end

if file:read(#elf.MAGIC) == elf.MAGIC then mark_stack() end
assert(file:close())
