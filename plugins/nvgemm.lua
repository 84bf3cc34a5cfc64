-- NVIDIA's universal GEMM: one of CUTLASS's operators, chosen for a problem, as an object.
local cute = require "kiln.plugins.lib.cute"
local hosted = require "kiln.plugins.lib.hosted"
local kiln = require "kiln"

local EXAMPLE = [[
import cutlass
from cutlass.operators import GemmArguments

def gemm(a, b, out):
    return GemmArguments(a, b, out, accumulator_type=cutlass.Float32)
]]

---@param rows integer of the product
---@return table
local function example(rows)
  local square = { type = "fp16", shape = { 256, 256 } }
  local arguments = { square, square, { type = "fp16", shape = { rows, 256 } } }
  return { source = EXAMPLE, entry = "gemm", arguments = arguments, arch = "sm_80" }
end

return hosted.backend {
  name = "nvgemm",
  packages = "nvidia-cutlass-operators",
  options = cute.options {
    operator = { type = "string", default = "", doc = "its name, or a part of it" },
    multiprocessors = { type = "number", doc = "the device's, which a persistent kernel fills" },
  },
  target = function(request)
    local count = request.multiprocessors
    if count and (count < 1 or count % 1 ~= 0) then
      kiln.fail("usage", "nvgemm: 'multiprocessors' must be a whole number above 0")
    end
    local settings = { operator = request.operator, multiprocessors = count }
    return cute.target("nvgemm", request, settings)
  end,
  examples = { good = example(256), bad = example(128) },
}
