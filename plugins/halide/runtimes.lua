-- Loads Halide runtimes. A runtime is the library that has a target's thread pool, allocator and
-- GPU support (linking.lua builds it). A process loads each runtime once, and never unloads it.
local abi = require "kiln.plugins.halide.abi"
local ffi = require "ffi"
local kiln = require "kiln"

local M = {}

local PREFIX = "kiln_" -- linking.lua puts this before the name of each of the runtime's functions.

-- hooks.c adds these functions to the runtime.
local HOOKS = {
  halide_keep = "bool (const char *)",
  halide_run = "int (void *, void **)",
  halide_use_cuda = "bool (const char *)",
}

local loaded = {} ---@type table<string, table>

--- Adds some of a runtime's functions to its table, under Halide's own names for them.
---@param runtime table
---@param signatures table<string, string>
local function bind(runtime, signatures)
  local prefixed = {}
  for name, signature in pairs(signatures) do
    prefixed[PREFIX .. name] = signature
  end
  for name, callable in pairs(kiln.library(runtime.name, prefixed)) do
    runtime[name:sub(#PREFIX + 1)] = callable
  end
end

--- A runtime outlives its cache entry, whose file may be deleted and written again. So the runtime
--- is loaded from a copy in memory. After that, the dynamic loader finds it by its soname.
---@param name string the soname
---@param path string
---@return table runtime
local function load_runtime(name, path)
  local copy, reason = kiln.util.memory_file(name, kiln.files.read(path))
  if not copy then kiln.fail("load", "cannot copy Halide's runtime to memory: %s", reason) end
  kiln.library(copy --[[@as string]])
  local runtime = { name = name, contexts = {} }
  bind(runtime, HOOKS)
  bind(runtime, abi.functions)
  return runtime
end

--- Returns the runtime that a pipeline needs, as a table of its functions.
---@param artifact kiln.Artifact whose outputs are the pipeline and then its runtime
---@return table
function M.open(artifact)
  local _, name = unpack(artifact:outputs())
  loaded[name] = loaded[name] or load_runtime(name, artifact:path(name))
  return loaded[name]
end

--- Raises an error if a device's context has the address of an earlier one. Halide keeps modules
--- and spare memory by the address of their context, and is not told when a context is destroyed.
---@param runtime table
---@param device kiln.Device
function M.check_context(runtime, device)
  local address = tonumber(ffi.cast("uintptr_t", device.handle)) --[[@as number]]
  runtime.contexts[address] = runtime.contexts[address] or device.context
  if runtime.contexts[address] == device.context then return end
  kiln.fail("device", "Halide still has modules and memory of a destroyed context at this address")
end

--- Makes a runtime use kiln's CUDA driver. Returns the interface that marks a buffer as on a
--- device.
---@param runtime table
---@return ffi.cdata*
function M.cuda_interface(runtime)
  local driver = kiln.config.cuda.driver
  if runtime.driver == driver then return runtime.cuda_interface end
  if not runtime.halide_use_cuda(driver) then
    kiln.fail("device", "Halide cannot use the CUDA driver %s: it has used another", driver)
  end
  bind(runtime, abi.cuda_functions)
  runtime.driver = driver
  runtime.cuda_interface = runtime.halide_cuda_device_interface()
  return runtime.cuda_interface
end

return M
