-- What the hosted backends that compile with the CuTe DSL share.
local gpu = require "kiln.plugins.lib.gpu.common"
local kiln = require "kiln"

local M = {}

---@param backend string
---@param request kiln.Request
---@return string
local function arch_of(backend, request)
  local arch = gpu.archs({ arch = { request.arch } }, "cuda", "sm_90a", gpu.fullest)[1]
  return arch:match "^sm_%d%d+[af]?$"
    or kiln.fail("usage", "%s: 'arch' is like sm_80 or sm_90a, not '%s'", backend, arch)
end

--- What to compile: an object and its header.
---@param backend string
---@param request kiln.Request
---@param settings table the backend's own
---@return kiln.HostedTarget
function M.target(backend, request, settings)
  if request.prefix and not request.prefix:find "^[%a_][%w_]*$" then
    kiln.fail("usage", "%s: 'prefix' must be a name in C, not '%s'", backend, request.prefix)
  end
  settings.arch, settings.prefix = arch_of(backend, request), request.prefix or request.entry
  settings.cpu = kiln.cpu.signature -- The launcher is compiled for this processor.
  return {
    outputs = { "kernel.o", "kernel.h" },
    settings = settings,
    env = { CUTE_DSL_ARCH = settings.arch }, -- A module may ask for it as it is imported.
  }
end

--- The options that `target` reads, added to a backend's own.
---@param options table<string, kiln.Option>
---@return table<string, kiln.Option>
function M.options(options)
  options.arch = { type = "string", doc = "the architecture; by default the current device's" }
  options.prefix = { type = "string", doc = "of the object's symbols; by default the entry point" }
  return options
end

return M
