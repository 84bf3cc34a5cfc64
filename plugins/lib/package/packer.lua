-- A step of a package's plan, which streams constants of any size. docs/formats.md has the layout.
--   packer.lua seal SEAL - [FILE OFFSET SIZE]...          writes their digest to SEAL
--   packer.lua append SEAL TARGET [FILE OFFSET SIZE]...   adds them to TARGET, and then the trailer
local kiln = require "kiln"

local CHUNK = 2 ^ 16 -- LuaJIT would map each larger string afresh.
local PAGE_MAX = 2 ^ 16
local MAGIC = "kiln constants 1"

local action, seal_path, target = arg[1], arg[2], arg[3]

--- Gives `take` the blob, a piece at a time.
---@param take fun(bytes: string)
local function stream(take)
  local at = 0
  for i = 4, #arg, 3 do
    local file = assert(io.open(arg[i], "rb"))
    local offset, size = arg[i + 1] + 0, arg[i + 2] + 0
    take(("\0"):rep(offset - at))
    at = offset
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
