-- luaposix's modules under their headers' names; its top level differs between versions.
local posix = { sys = {} }

for name in ("dirent fcntl signal stdio stdlib time unistd"):gmatch "%S+" do
  posix[name] = require("posix." .. name)
end
for name in ("socket stat wait"):gmatch "%S+" do
  posix.sys[name] = require("posix.sys." .. name)
end

return posix
