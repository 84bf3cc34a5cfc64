-- Files mapped for writing, whose changes need move no timestamp.
local ffi = require "ffi"
local posix = require "support.posix"

ffi.cdef [[
char *test_mmap(void *, size_t, int, int, int, long) __asm__("mmap");
int test_munmap(void *, size_t) __asm__("munmap");
]]

local READ_AND_WRITE, SHARED = 3, 1

local Mapping = {}
Mapping.__index = Mapping

---@param text string
---@param offset? integer
function Mapping:write(text, offset)
  assert(self.bytes[offset or 0] >= -128) -- A page that is read first may be written with no fault.
  ffi.copy(self.bytes + (offset or 0), text, #text)
end

function Mapping:close()
  ffi.C.test_munmap(self.bytes, self.size)
end

--- Maps all of a file, even one that is read-only, and keeps no descriptor.
---@param path string
---@return table
return function(path)
  local info = assert(posix.sys.stat.stat(path))
  local is_sealed = not posix.unistd.access(path, "w")
  if is_sealed then posix.sys.stat.chmod(path, tonumber("600", 8)) end
  local descriptor = assert(posix.fcntl.open(path, posix.fcntl.O_RDWR))
  if is_sealed then posix.sys.stat.chmod(path, info.st_mode) end
  local bytes = ffi.C.test_mmap(nil, info.st_size, READ_AND_WRITE, SHARED, descriptor, 0)
  posix.unistd.close(descriptor)
  return setmetatable({ bytes = bytes, size = info.st_size }, Mapping)
end
