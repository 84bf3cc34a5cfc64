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

ffi.cdef 'int posix_prctl(int option, unsigned long argument) __asm__("prctl");'

--- Puts this process in a group of its own. Ctrl-C then misses it, so it dies with its parent.
function posix.leave_group()
  local PR_SET_PDEATHSIG = 1
  posix.unistd.setpid("p", 0, 0)
  ffi.C.posix_prctl(PR_SET_PDEATHSIG, posix.signal.SIGKILL)
end

return posix
