-- The backend for JAX's Pallas. kiln_pallas.py exports a function that calls kernels as StableHLO.
-- An export for the CPU can be loaded, and each call of it then runs in the Python worker.
local backend = require "kiln.plugins.lib.python.backend"
local kiln = require "kiln"
local python = require "kiln.plugins.lib.python"

local SCRIPT = kiln.plugin_file "pallas/kiln_pallas.py"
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

--- Raises an error if the memory for a result is read-only. The result would silently be dropped.
---@param inputs integer how many arguments come before those for the results
---@param ... any the call's arguments
local function check_results(inputs, ...)
  for i = inputs + 1, select("#", ...) do
    if kiln.tensor((select(i, ...))).read_only then
      kiln.fail("usage", "pallas: argument %d is for a result, but is read-only", i)
    end
  end
end

--- Returns a function that runs the export. It does not run the module, whose imports may have
--- changed since the build.
---@param artifact kiln.Artifact
---@param request kiln.Request
---@return function
local function load(artifact, request)
  if not request.arguments or request.platform ~= "cpu" then
    local message = "pallas: only a request with 'arguments', for the platform cpu, can be loaded"
    kiln.fail("usage", message)
  end
  local worker = python.worker(SCRIPT, PACKAGES)
  return function(...)
    check_results(#request.arguments, ...)
    python.call({
      "call",
      artifact:path "kernel.jax",
      worker = worker,
      env = python.variables(),
      timeout = request.timeout,
    }, ...)
  end
end

return backend.new {
  name = "pallas",
  script = SCRIPT,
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
