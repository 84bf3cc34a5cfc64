-- Lists the members of thin archives. A thin archive holds only its members' paths, and a linker's
-- depfile may leave those files out.
--
-- An archive is a magic string and then its members. Each member has a 60-byte header, with its
-- name first and its size in decimal, and is padded to an even length. The member named "//" is
-- the table of names, in which each name ends with "/\n".
local M = {}

local THIN_MAGIC = "!<thin>\n"
local HEADER_SIZE = 60
local SIZE_FROM, SIZE_TO = 49, 58 -- where a header has the member's size

--- Reads the archive's table of names, which follows the table of symbols if there is one.
---@param file file* positioned at a member's header
---@return string
local function read_names(file)
  local header = file:read(HEADER_SIZE) or ""
  local size = tonumber(header:sub(SIZE_FROM, SIZE_TO))
  if not size then return "" end
  if header:find "^// " then return file:read(size) or "" end
  file:seek("cur", size + size % 2)
  return read_names(file)
end

--- Lists the paths of a thin archive's members. Any other file has none.
---@param path string
---@return string[]
function M.thin_members(path)
  local file = io.open(path, "rb")
  if not file then return {} end
  local names = file:read(#THIN_MAGIC) == THIN_MAGIC and read_names(file) or ""
  file:close()
  local folder = path:match "^.*/" or ""
  local members = {}
  for name in names:gmatch "([^\n]+)/\n" do
    table.insert(members, name:find "^/" and name or folder .. name)
  end
  return members
end

return M
