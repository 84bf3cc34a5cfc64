-- A step of a package's plan, which streams constants of any size. docs/formats.md has the layout.
--   packer.lua seal SEAL LIST            writes their digest to SEAL
--   packer.lua append SEAL LIST TARGET   adds them to TARGET, and then the trailer
-- LIST has "OFFSET SIZE FILE" and a NUL for each.
local kiln = require "kiln"

local CHUNK = 2 ^ 16 -- LuaJIT would map each larger string afresh.
local PAGE_MAX = 2 ^ 16
local MAGIC = "kiln constants 1"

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

local function append()
  local file = assert(io.open(target, "ab"))
  assert(file:write(("\0"):rep(-file:seek "end" % PAGE_MAX)))
  stream(function(bytes)
    assert(file:write(bytes))
  end)
  assert(file:write(MAGIC, kiln.files.read(seal_path)))
  assert(file:close())
end

if action == "seal" then
  seal()
else
  append()
end
