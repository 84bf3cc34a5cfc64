-- Vendors' libraries, opened when first needed. kiln links none of them.
local ffi = require "ffi"
local kiln = require "kiln"

local M = {}

local kept = {} -- A driver is never unloaded.

--- Opens the first of some libraries that loads, and binds its functions as they are used.
---@param paths string[]
---@param declarations table<string, string[]> by our name: the symbol, and its signature
---@param remedy string what to say if none loads
---@return table<string, function|false> false for a function that this version lacks
function M.open(paths, declarations, remedy)
  local library, first_failure
  for _, path in ipairs(paths) do
    local ok, result = pcall(kiln.library, path)
    library, first_failure = ok and result or nil, first_failure or result
    if ok then break end
  end
  if not library then kiln.fail("device", "%s (%s)", remedy, first_failure) end
  kept[#kept + 1] = library
  return setmetatable({}, {
    __index = function(functions, name)
      local symbol, signature = unpack(declarations[name] or {})
      local ok, address = pcall(kiln.address, library, symbol)
      functions[name] = ok and ffi.cast((signature:gsub("%(", "(*)(", 1)), address)
      return functions[name]
    end,
  })
end

return M
