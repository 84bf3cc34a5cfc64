-- JAX's Pallas: a function that calls kernels, as StableHLO. One for the CPU can be called.
local hosted = require "kiln.plugins.lib.hosted"
local kiln = require "kiln"
local python = require "kiln.plugins.lib.python"

local PACKAGES = "jax absl-py flatbuffers"

local EXAMPLE = [[
from jax.experimental import pallas as pl

def kernel(x, out):
    out[...] = x[...] * 2

def double(x):
    return pl.pallas_call(kernel, out_shape=x)(x)
]]

---@param source string
---@return table
local function example(source)
  return { source = source, entry = "double", arguments = { { type = "fp32", shape = { 8 } } } }
end

--- A call's last arguments are room for its results, which would otherwise be dropped in silence.
---@param inputs integer
local function refuse_read_only(inputs, ...)
  for i = inputs + 1, select("#", ...) do
    if kiln.tensor((select(i, ...))).read_only then
      kiln.fail("usage", "pallas: argument %d is for a result, but is read-only", i)
    end
  end
end

--- What runs is the export, and not the module, whose helpers may have changed since.
---@param artifact kiln.Artifact
---@param request kiln.Request
---@return function
local function load(artifact, request)
  if not request.arguments or request.platform ~= "cpu" then
    kiln.fail(
      "usage",
      "pallas: only a request with 'arguments', for the platform cpu, can be loaded"
    )
  end
  local worker = hosted.worker("pallas", PACKAGES)
  return function(...)
    refuse_read_only(#request.arguments, ...)
    local path = artifact:path "kernel.jax"
    python.call(
      { "call", path, worker = worker, env = python.variables(), timeout = request.timeout },
      ...
    )
  end
end

return hosted.backend {
  name = "pallas",
  packages = PACKAGES,
  options = {
    platform = {
      type = "string",
      choices = { "cpu", "cuda", "rocm", "tpu" },
      default = "cpu",
      doc = "what to export for; for cpu, kernels are interpreted",
    },
  },
  target = function(request)
    return { outputs = { "kernel.mlir", "kernel.jax" }, settings = { platform = request.platform } }
  end,
  load = load,
  examples = { good = example(EXAMPLE), bad = example((EXAMPLE:gsub("2", "undefined"))) },
}
