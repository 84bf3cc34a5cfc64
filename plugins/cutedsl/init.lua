-- The backend for NVIDIA's CuTe DSL. It compiles a @cute.jit function, and the kernels that the
-- function launches, into an object to link and a header. kiln_cutedsl.py does the compiling.
local backend = require "kiln.plugins.lib.python.backend"
local cute = require "kiln.plugins.lib.python.cute"
local kiln = require "kiln"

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

return backend.new {
  name = "cutedsl",
  script = kiln.plugin_file "cutedsl/kiln_cutedsl.py",
  packages = "nvidia-cutlass-dsl",
  options = cute.options {
    flags = { type = "list", default = {}, doc = "the options of cute.compile" },
  },
  target = function(request)
    return cute.target("cutedsl", request, { flags = request.flags })
  end,
  examples = { good = example(EXAMPLE), bad = example((EXAMPLE:gsub("0%.0", "undefined"))) },
}
