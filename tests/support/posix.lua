-- luaposix's modules under their headers' names; its top level differs between versions.
local ffi = require "ffi"

local posix = { sys = {} }

for name in ("dirent fcntl signal stdio stdlib time unistd"):gmatch "%S+" do
  posix[name] = require("posix." .. name)
end
for name in ("socket stat wait"):gmatch "%S+" do
  posix.sys[name] = require("posix.sys." .. name)
end

ffi.cdef 'int posix_getsockname(int fd, void *address, unsigned *size) __asm__("getsockname");'

--- The port of an IPv4 socket. luaposix 33's getsockname now and then gives an address with none.
function posix.port_of(fd)
  local address = ffi.new "uint8_t[16]" -- A sockaddr_in has its port at offset 2, high byte first.
  assert(ffi.C.posix_getsockname(fd, address, ffi.new("unsigned[1]", ffi.sizeof(address))) == 0)
  return address[2] * 256 + address[3]
end

return posix
