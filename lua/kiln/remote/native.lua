-- Loads the remote helper's C modules, whose sources are in core/lua/remote, http and tls. They
-- link large libraries, so they are kept apart from the core and only the helper loads them.
local core = require "kiln.base.core"

--- A connection that never blocks. A call that fails returns nil and a reason.
---@class kiln.Transport
---@field send fun(self: any, bytes: string, start: integer): integer?, string?
---Sends what it can of the bytes after the first `start`, and returns how many that was.
---@field receive fun(self: any): string?, string?
---Returns what has arrived, which may be empty. Returns nothing if the connection has ended.
---@field close fun(self: any)

---@class kiln.Socket: kiln.Transport
---@field descriptor fun(self: any): integer
---@field is_connected fun(self: any): boolean?, string?

---@class kiln.Native
---@field post fun(message: string)
---Sends a message to the host, now or when the socket has room.
---@field receive fun(seconds: number): string?, boolean
---Returns the host's next message if one comes in time, and whether the host has gone.
---@field wait fun(seconds: number, ...: integer): boolean
---Waits for the host or for one of the descriptors. Returns whether any message is still unsent.
---@field end_within fun(seconds: integer)
---Ends the process after this long, whatever it is doing.
---@field give_up_after fun(seconds: number)
---Sends a fatal error and exits after this long, unless it is called again first. 0 cancels that.
---Nothing may be posted in the meantime.
---@field sha256 fun(bytes: string): string
---Returns the digest in hexadecimal.
---@field sign fun(secret: string, bytes: string): string
---Returns the HMAC-SHA-256 in hexadecimal.
---@field compress fun(bytes: string): string
---@field decompress fun(bytes: string, limit: integer): string?
---Returns nil if the bytes are not zstd, or would expand to more than `limit`.
---@field is_trusted fun(folder: string): boolean
---Says whether strangers are unable to write to the folder.
---@field make_private_folder fun(folder: string)
---@field write_atomically fun(path: string, bytes: string, is_exclusive: boolean): boolean?, string
---An exclusive write succeeds without effect if the file exists.
---@field stat_file fun(path: string): number?, number
---Returns a regular file's size and modification time.
---@field touch fun(path: string)
---@field resolve fun(host: string, port: integer): string[]?, string?
---Returns a host's addresses, or nil and a reason.
---@field connect fun(address: string): kiln.Socket?, string?
---Starts connecting. The socket has room to send once that has succeeded or failed.
---@field poll fun(streams: table[], seconds: number): boolean[]
---Waits until a stream's `descriptor` has input, or room if it `is_sending`. Says which are ready.
---@field load fun(name: "http"|"tls"): function
---Loads another C module.

---@param name string
---@return any
local function load_module(name)
  local path = ("%s/lib/kiln/remote/%s.so"):format(core.prefix, name)
  local open, reason = package.loadlib(path, "luaopen_kiln_" .. name)
  if not open then error(reason, 0) end
  return open()
end

local native = load_module "remote" ---@type kiln.Native
native.load = load_module
return native
