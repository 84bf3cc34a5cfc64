-- Keeps tcc's libraries loadable. tcc 0.9.27 writes no PT_GNU_STACK header, which means that a
-- library needs an executable stack, and dlopen refuses such a library from glibc 2.41 on. tcc has
-- no flag for that header, so a last step, mark_stack.lua, adds it.
local ffi = require "ffi"
local kiln = require "kiln"

local M = {}

ffi.cdef "const char *gnu_get_libc_version(void);"

local FIRST_STRICT_GLIBC = 41 -- as the minor version
local GLIBC = tonumber(ffi.string(ffi.C.gnu_get_libc_version()):match "^2%.(%d+)")

--- Gives the step to run on a library that tcc has linked. The step costs as much as tcc itself, so
--- there is none for an older glibc.
---@param output string the library's name
---@return kiln.Step?
function M.stack_step(output)
  if GLIBC and GLIBC < FIRST_STRICT_GLIBC then return nil end
  return { kiln.program, "run", kiln.plugin_file "lib/cc/tcc/mark_stack.lua", output }
end

return M
