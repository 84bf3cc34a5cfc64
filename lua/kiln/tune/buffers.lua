-- The host buffers that hold a trial's arguments. Each buffer is one block of a problem between two
-- red zones: bytes that no candidate may change, which show whether it wrote out of bounds.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local tensors = require "kiln.kernel.tensors"

-- The prefix keeps this declaration from clashing with one of the host's.
ffi.cdef 'int kiln_memcmp(const void *, const void *, size_t) __asm__("memcmp");'

local M = {}

--- The size in bytes of each red zone.
M.RED_ZONE = 4096

local FILLER = 0xa5
local CHUNK_SIZE = 2 ^ 20

---@class kiln.PaddedBuffer
---@field start any a char pointer to the first red zone
---@field size integer in bytes, with both red zones
---@field memory? kiln.Tensor owns the memory, unless it is mapped from a file

--- Allocates a buffer in which every byte is the filler.
---@param block kiln.ProblemBlock
---@return kiln.PaddedBuffer
function M.new(block)
  local size = block.bytes + 2 * M.RED_ZONE
  local memory = tensors.new("u8", { shape = size })
  ffi.fill(memory.data, size, FILLER)
  return { start = ffi.cast("char *", memory.data), size = size, memory = memory }
end

---@param ok any
---@param reason? string
local function check_written(ok, reason)
  if not ok then errors.raise("system", "cannot write the arguments for a trial: %s", reason) end
end

--- Writes a buffer, with its red zones, to a file.
---@param buffer kiln.PaddedBuffer
---@param path string
function M.save(buffer, path)
  local file, reason = io.open(path, "wb")
  if not file then return check_written(false, reason) end
  local ok = true ---@type any
  for at = 0, buffer.size - 1, CHUNK_SIZE do
    ok, reason = file:write(ffi.string(buffer.start + at, math.min(CHUNK_SIZE, buffer.size - at)))
    if not ok then break end
  end
  check_written(file:close())
  check_written(ok, reason)
end

--- Maps a saved buffer for the life of the process. The mapping is read-only, so that no candidate
--- can spoil it.
---@param block kiln.ProblemBlock
---@param path string
---@return kiln.PaddedBuffer
function M.open(block, path)
  local size = block.bytes + 2 * M.RED_ZONE
  local start = core.map_read_only(path, size)
  if not start then errors.raise("system", "cannot map %s", path) end
  return { start = ffi.cast("char *", start), size = size }
end

--- Tells whether two buffers of one block hold the same bytes.
---@param a kiln.PaddedBuffer
---@param b kiln.PaddedBuffer
---@param at? integer the offset to compare from, counted from the first red zone; 0 by default
---@param size? integer how many bytes to compare; all by default
---@return boolean
function M.are_equal(a, b, at, size)
  at = at or 0
  return ffi.C.kiln_memcmp(a.start + at, b.start + at, size or a.size) == 0
end

---@param a kiln.PaddedBuffer
---@param b kiln.PaddedBuffer
---@return boolean
function M.have_equal_red_zones(a, b)
  return M.are_equal(a, b, 0, M.RED_ZONE) and M.are_equal(a, b, a.size - M.RED_ZONE, M.RED_ZONE)
end

return M
