-- Has the options and outputs that cutedsl and nvgemm share, since both compile with NVIDIA's CuTe
-- DSL into an object and a header. kiln_cute.py is what their scripts share.
local gpu = require "kiln.plugins.lib.gpu.common"
local kiln = require "kiln"

local M = {}

--- Returns the request's architecture, or else the current device's.
---@param backend string the backend's name, for a message
---@param request kiln.Request
---@return string
local function arch_of(backend, request)
  local arch = gpu.archs({ arch = { request.arch } }, "cuda", "sm_90a", gpu.fullest)[1]
  return arch:match "^sm_%d%d+[af]?$"
    or kiln.fail("usage", "%s: 'arch' is like sm_80 or sm_90a, not '%s'", backend, arch)
end

--- Returns what a request is to be compiled into.
---@param backend string the backend's name, for a message
---@param request kiln.Request
---@param settings table the backend's own settings, to which the shared ones are added
---@return kiln.PythonTarget
function M.target(backend, request, settings)
  if request.prefix and not request.prefix:find "^[%a_][%w_]*$" then
    kiln.fail("usage", "%s: 'prefix' must be a name in C, not '%s'", backend, request.prefix)
  end
  settings.arch = arch_of(backend, request)
  settings.prefix = request.prefix or request.entry
  settings.cpu = kiln.cpu.signature -- The object's launcher is compiled for this processor.
  return {
    outputs = { "kernel.o", "kernel.h" },
    settings = settings,
    env = { CUTE_DSL_ARCH = settings.arch }, -- A module may read this as it is imported.
  }
end

--- Adds the options that `target` reads to a backend's own, and returns them all.
---@param options table<string, kiln.Option>
---@return table<string, kiln.Option>
function M.options(options)
  options.arch = { type = "string", doc = "the architecture; by default the current device's" }
  options.prefix = { type = "string", doc = "of the object's symbols; by default the entry point" }
  return options
end

return M
