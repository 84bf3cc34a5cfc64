-- The runtimes that this process has loaded. They stay for its life, and so does their thread pool.
local abi = require "kiln.plugins.halide.abi"
local ffi = require "ffi"
local kiln = require "kiln"

ffi.cdef [[int kiln_halide_memfd(const char *, unsigned) __asm__("memfd_create");]]

local M = {}

local CLOSE_ON_EXEC = 1
local HOOKS = {
  halide_keep = "bool (const char *)",
  halide_run = "int (void *, void **)",
  halide_use_cuda = "bool (const char *)",
}

local loaded = {} ---@type table<string, table>

--- A runtime outlives its entry in the cache, whose file may be deleted and made anew.
---@param path string
---@return string
local function copy_in_memory(path)
  local copy = "/proc/self/fd/" .. ffi.C.kiln_halide_memfd(path:match "[^/]*$", CLOSE_ON_EXEC)
  local file, reason = io.open(copy, "wb")
  if not (file and file:write(kiln.files.read(path)) and file:close()) then
    kiln.fail("load", "cannot copy Halide's runtime to memory: %s", reason or "there is no room")
  end
  return copy
end

--- Some of a runtime's functions, by Halide's names.
---@param name string its library's
---@param signatures table<string, string>
---@param into table
---@return table
local function bind(name, signatures, into)
  local renamed = {}
  for each, signature in pairs(signatures) do
    renamed["kiln_" .. each] = signature
  end
  for each, callable in pairs(kiln.library(name, renamed)) do
    into[each:sub(#"kiln_" + 1)] = callable
  end
  return into
end

--- The functions of the runtime that an artifact needs.
---@param artifact kiln.Artifact
---@return table
function M.open(artifact)
  local name = artifact:outputs()[2]
  if not loaded[name] then
    kiln.library(copy_in_memory(artifact:path(name)))
    loaded[name] = bind(name, abi.functions, bind(name, HOOKS, { name = name, contexts = {} }))
  end
  return loaded[name]
end

--- Halide keeps modules and spare memory by their context's address, and is not told when that is
--- destroyed. It would use them in a later context that has the same address.
---@param runtime table
---@param device kiln.Device
function M.check_context(runtime, device)
  local address = tonumber(ffi.cast("uintptr_t", device.handle)) --[[@as number]]
  runtime.contexts[address] = runtime.contexts[address] or device.context
  if runtime.contexts[address] == device.context then return end
  kiln.fail("device", "Halide still has modules and memory of a destroyed context at this address")
end

--- Has a runtime use kiln's CUDA driver. Gives the interface that marks a buffer as on a device.
---@param runtime table
---@return ffi.cdata*
function M.cuda_interface(runtime)
  local driver = kiln.config.cuda.driver
  if runtime.driver == driver then return runtime.cuda_interface end
  if not runtime.halide_use_cuda(driver) then
    kiln.fail("device", "Halide cannot use the CUDA driver %s: it has used another", driver)
  end
  bind(runtime.name, abi.cuda_functions, runtime)
  runtime.driver, runtime.cuda_interface = driver, runtime.halide_cuda_device_interface()
  return runtime.cuda_interface
end

return M
