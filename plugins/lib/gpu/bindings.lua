-- Binds the functions of a GPU vendor's driver library. kiln links none of those libraries, so that
-- it runs on machines without them, and opens each when it is first needed.
local ffi = require "ffi"
local kiln = require "kiln"

ffi.cdef [[
void *kiln_driver_open(const char *, int) __asm__("dlopen");
void *kiln_driver_symbol(void *, const char *) __asm__("dlsym");
const char *kiln_driver_failure(void) __asm__("dlerror");
]]

local M = {}

local RTLD_NOW = 2
local RTLD_NODELETE = 0x1000
local failure = ffi.C.kiln_driver_failure -- Looking dlerror up later would clear its message.

--- Opens a library, and binds each function on its first use. kiln.library does not suit a driver:
--- the driver's threads and contexts outlive the Lua state, and a layer that shares out a GPU or
--- traces its calls defines some of the functions in another library.
---@param path string the library's path or name
---@param declarations table<string, string[]> each function's symbol and signature, by kiln's name
---@param remedy string what to say if the library does not load
---@return table<string, function|false> functions false for a function that this version lacks
function M.open(path, declarations, remedy)
  local library = ffi.C.kiln_driver_open(path, RTLD_NOW + RTLD_NODELETE)
  if library == nil then kiln.fail("device", "%s (%s)", remedy, ffi.string(failure())) end
  return setmetatable({}, {
    __index = function(functions, name)
      local symbol, signature = unpack(declarations[name])
      local address = ffi.C.kiln_driver_symbol(library, symbol)
      local pointer = kiln.util.signatures.parse(symbol, signature).pointer
      functions[name] = address ~= nil and ffi.cast(pointer, address)
      return functions[name]
    end,
  })
end

return M
