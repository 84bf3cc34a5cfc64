-- The backend for NVIDIA's universal GEMM. The entry point describes a matrix multiplication, and
-- kiln_nvgemm.py compiles one of CUTLASS's operators that fits it into an object and a header.
local backend = require "kiln.plugins.lib.python.backend"
local cute = require "kiln.plugins.lib.python.cute"
local kiln = require "kiln"

local EXAMPLE = [[
import cutlass
from cutlass.operators import GemmArguments

def gemm(a, b, out):
    return GemmArguments(a, b, out, accumulator_type=cutlass.Float32)
]]

---@param rows integer the product's rows; only 256 fits the operands
---@return table
local function example(rows)
  local square = { type = "fp16", shape = { 256, 256 } }
  local arguments = { square, square, { type = "fp16", shape = { rows, 256 } } }
  return { source = EXAMPLE, entry = "gemm", arguments = arguments, arch = "sm_80" }
end

return backend.new {
  name = "nvgemm",
  script = kiln.plugin_file "nvgemm/kiln_nvgemm.py",
  packages = "nvidia-cutlass-operators",
  options = cute.options {
    operator = { type = "string", default = "", doc = "its name, or a part of it" },
    multiprocessors = { type = "number", doc = "the device's, which a persistent kernel fills" },
  },
  target = function(request)
    local count = request.multiprocessors
    if count and not kiln.util.ranges.is_integer(count, 1) then
      kiln.fail("usage", "nvgemm: 'multiprocessors' must be a whole number above 0")
    end
    local settings = { operator = request.operator, multiprocessors = count }
    return cute.target("nvgemm", request, settings)
  end,
  examples = { good = example(256), bad = example(128) },
}
