-- Vendors' libraries, opened when first needed. kiln links none of them.
local ffi = require "ffi"
local kiln = require "kiln"

ffi.cdef [[
void *kiln_driver_open(const char *, int) __asm__("dlopen");
void *kiln_driver_symbol(void *, const char *) __asm__("dlsym");
const char *kiln_driver_failure(void) __asm__("dlerror");
]]

local M = {}

local NOW, FOR_GOOD = 2, 0x1000
local failure = ffi.C.kiln_driver_failure -- To look it up later would clear what it has to say.

--- Opens a library, and binds its functions as they are used. kiln.library will not do: a driver's
--- threads and contexts outlive the Lua state, and a layer that shares out a GPU or traces its
--- calls has some functions in another library.
---@param path string
---@param declarations table<string, string[]> by our name: the symbol, and its signature
---@param remedy string what to say if it does not load
---@return table<string, function|false> false for a function that this version lacks
function M.open(path, declarations, remedy)
  local library = ffi.C.kiln_driver_open(path, NOW + FOR_GOOD)
  if library == nil then kiln.fail("device", "%s (%s)", remedy, ffi.string(failure())) end
  return setmetatable({}, {
    __index = function(functions, name)
      local symbol, signature = unpack(declarations[name])
      local address = ffi.C.kiln_driver_symbol(library, symbol)
      functions[name] = address ~= nil and ffi.cast((signature:gsub("%(", "(*)(", 1)), address)
      return functions[name]
    end,
  })
end

return M
