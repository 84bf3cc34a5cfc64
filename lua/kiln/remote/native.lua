-- The remote helper's C modules, in core/lua/{remote,http,redis}.
local core = require "kiln.base.core"

---@class kiln.Native
---@field post fun(message: string) Sends it to the host, now or when there is room.
---@field receive fun(seconds: number): string?, boolean a message, and whether the host has gone
---@field wait fun(seconds: number, ...: integer): boolean For the host or a descriptor. Gives
---whether anything is still to be sent.
---@field end_within fun(seconds: integer)
---@field give_up_after fun(seconds: number) Unless it is called again by then; 0 for never. Nothing
---may be posted meanwhile.
---@field sha256 fun(bytes: string): string in hexadecimal
---@field sign fun(secret: string, bytes: string): string HMAC-SHA-256
---@field compress fun(bytes: string): string
---@field decompress fun(bytes: string, limit: integer): string?
---@field is_trusted fun(folder: string): boolean
---@field make_private_folder fun(folder: string)
---@field place fun(path: string, bytes: string, is_exclusive: boolean): boolean?, string
---@field measure fun(path: string): number?, number a file's size, and when it was last changed
---@field touch fun(path: string)
---@field load fun(name: string): function

---@param name string
---@return any
local function load_module(name)
  local open, reason =
    package.loadlib(("%s/lib/kiln/remote/%s.so"):format(core.prefix, name), "luaopen_kiln_" .. name)
  return (open or error(reason, 0))()
end

local native = load_module "courier" ---@type kiln.Native
native.load = load_module
return native
