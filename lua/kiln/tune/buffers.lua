-- An image: the bytes of one block of memory, between two guards that no candidate may write.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local tensors = require "kiln.kernel.tensors"

ffi.cdef [[
int kiln_image_compare(const void *, const void *, size_t) __asm__("memcmp");
]]

local M = { GUARD = 4096 }

local FILLER, CHUNK = 0xa5, 2 ^ 20

---@class kiln.BlockImage
---@field start any a char pointer to the first guard
---@field size integer with the guards
---@field memory? kiln.Tensor

---@param block { bytes: integer }
---@return kiln.BlockImage
function M.new(block)
  local size = block.bytes + 2 * M.GUARD
  local memory = tensors.new("u8", { shape = size })
  ffi.fill(memory.data, size, FILLER)
  return { start = ffi.cast("char *", memory.data), size = size, memory = memory }
end

---@param image kiln.BlockImage
---@param path string
function M.save(image, path)
  local file, reason = io.open(path, "wb")
  for at = 0, file and image.size - 1 or -1, CHUNK do
    ---@cast file -?
    reason = reason
      or select(2, file:write(ffi.string(image.start + at, math.min(CHUNK, image.size - at))))
  end
  reason = file and select(2, file:close()) or reason
  if reason then errors.raise("system", "cannot write the arguments for a trial: %s", reason) end
end

--- Mapped for good, and read-only, so that no candidate can spoil it.
---@param block { bytes: integer }
---@param path string
---@return kiln.BlockImage
function M.open(block, path)
  local size = block.bytes + 2 * M.GUARD
  local start = core.map_read_only(path, size)
  if not start then errors.raise("system", "cannot map %s", path) end
  return { start = ffi.cast("char *", start), size = size }
end

--- Whether two images hold the same: everywhere, or in some bytes from `at`.
---@param a kiln.BlockImage
---@param b kiln.BlockImage
---@param at? integer
---@param size? integer
---@return boolean
function M.agree(a, b, at, size)
  return ffi.C.kiln_image_compare(a.start + (at or 0), b.start + (at or 0), size or a.size) == 0
end

---@param a kiln.BlockImage
---@param b kiln.BlockImage
---@return boolean
function M.guards_agree(a, b)
  return M.agree(a, b, 0, M.GUARD) and M.agree(a, b, a.size - M.GUARD, M.GUARD)
end

return M
