-- Thin archives, which hold only their members' paths. A linker's depfile may leave those out.
local M = {}

local THIN_MAGIC, HEADER_SIZE = "!<thin>\n", 60

--- The archive's table of names. It follows the table of symbols, if there is one.
---@param file file* just past the magic
---@return string
local function read_names(file)
  local header = file:read(HEADER_SIZE) or ""
  local size = tonumber(header:sub(49, 58))
  if not size then return "" end
  if header:find "^// " then return file:read(size) or "" end
  file:seek("cur", size + size % 2)
  return read_names(file)
end

--- The paths of a file's members, if it is a thin archive.
---@param path string
---@return string[]
function M.thin_members(path)
  local file, members = io.open(path, "rb"), {}
  if not file then return members end
  local names = file:read(#THIN_MAGIC) == THIN_MAGIC and read_names(file) or ""
  file:close()
  local folder = path:match "^.*/" or ""
  for name in names:gmatch "([^\n]+)/\n" do
    table.insert(members, name:find "^/" and name or folder .. name)
  end
  return members
end

return M
