-- NVIDIA's CuTe DSL: a launcher and its kernels, as an object to link and a header.
local cute = require "kiln.plugins.lib.cute"
local hosted = require "kiln.plugins.lib.hosted"

local EXAMPLE = [=[
import cutlass.cute as cute

@cute.kernel
def clear_one(x: cute.Tensor):
    x[cute.arch.thread_idx()[0]] = 0.0

@cute.jit
def clear(x: cute.Tensor):
    clear_one(x).launch(grid=(1, 1, 1), block=(cute.size(x), 1, 1))
]=]

---@param source string
---@return table
local function example(source)
  local arguments = { { type = "fp32", shape = { 128 } } }
  return { source = source, entry = "clear", arguments = arguments, arch = "sm_90a" }
end

return hosted.backend {
  name = "cutedsl",
  packages = "nvidia-cutlass-dsl",
  options = cute.options {
    flags = { type = "list", default = {}, doc = "the options of cute.compile" },
  },
  target = function(request)
    return cute.target("cutedsl", request, { flags = request.flags })
  end,
  examples = { good = example(EXAMPLE), bad = example((EXAMPLE:gsub("0%.0", "undefined"))) },
}
