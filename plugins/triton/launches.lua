-- Reads the table that a Triton kernel's launch begins with.
local kiln = require "kiln"

jit.on(true, true)

local M = {}

local FIELDS = { grid = true, stream = true, device = true, scratch = true }

--- The arguments follow this table, or are its own list.
---@class kiln.TritonLaunch
---@field grid integer|integer[] in programs
---@field stream? kiln.Stream|ffi.cdata*|integer
---@field device? kiln.Device
---@field scratch? kiln.Buffer

--- Raises an error for a misspelt option.
---@param launch any
function M.check(launch)
  if type(launch) ~= "table" or launch.what then
    kiln.fail("usage", "a launch begins with a table: kernel:launch({ grid = 1 }, ...)")
  end
  for field in pairs(launch) do
    if type(field) ~= "number" and not FIELDS[field] then
      kiln.fail("usage", "a Triton launch has grid, stream, device and scratch, but no '%s'", field)
    end
  end
end

---@param size any
---@return boolean
local function is_extent(size)
  return type(size) == "number" and size >= 0 and size % 1 == 0
end

---@param grid any
---@return integer x
---@return integer y
---@return integer z
function M.extents(grid)
  local x, y, z = grid, 1, 1
  if type(grid) == "table" then
    x, y, z = not grid[4] and grid[1], grid[2] or 1, grid[3] or 1
  end
  if not (is_extent(x) and is_extent(y) and is_extent(z)) then
    kiln.fail("usage", "a launch's `grid` must be one to three whole numbers")
  end
  return x, y, z
end

return M
