-- Halide: from a generator, in C++ or Python, to a pipeline that can be called.
local commands = require "kiln.plugins.halide.commands"
local generators = require "kiln.plugins.halide.generators"
local installs = require "kiln.plugins.halide.installs"
local kiln = require "kiln"
local linking = require "kiln.plugins.halide.linking"
local stages = require "kiln.plugins.halide.stages"
local targets = require "kiln.plugins.halide.targets"
local units = require "kiln.plugins.lib.cc.units"

local EXAMPLE = [[
#include "Halide.h"
struct Ramp : Halide::Generator<Ramp> {
  Output<Buffer<int>> ramp{"ramp", 1};
  void generate() {
    Halide::Var x;
    ramp(x) = %s;
  }
};
HALIDE_REGISTER_GENERATOR(Ramp, ramp)
]]

local options =
  kiln.options("cpp", "source", "file", "flags", "defines", "include_dirs", "compiler")
for name, option in pairs {
  language = { type = "string", choices = { "cpp", "python" }, doc = "the source's" },
  generator = { type = "string", doc = "which, if the source has several" },
  params = { type = "table", doc = "the generator's parameters" },
  target = { type = "string", default = "host", doc = "such as host-cuda or x86-64-linux-avx2" },
  fast_math = { type = "boolean", doc = "whether floating point may be rearranged" },
  autoscheduler = { type = "string", doc = "such as Adams2019" },
  autoscheduler_options = { type = "table", doc = "such as { parallelism = 8 }" },
  emit = {
    type = "list",
    choices = { "schedule", "stmt", "assembly", "c_header", "object" },
    doc = "what else to keep",
  },
} do
  options[name] = option
end

---@param plan table
---@param request kiln.Request
local function keep_emitted(plan, request)
  local is_kept = { [plan.outputs[1]] = true }
  for _, kind in ipairs(request.emit or {}) do
    local name = commands.EMITTED[kind]
    if not is_kept[name] then table.insert(plan.outputs, name) end
    is_kept[name] = true
  end
end

--- The runtime is built while a C++ generator is.
---@param request kiln.Request
---@return kiln.Plan
local function plan_pipeline(request)
  local generator = generators.of(request)
  local target = targets.resolve(request, generator)
  local words, variables = commands.generate(request, target)
  local runtime = kiln.task(linking.runtime, request, generator, target)
  local plan = generator.generate(words)
  linking.add_to(plan, request, runtime:wait())
  keep_emitted(plan, request)
  plan.env = plan.env or units.variables(false)
  for name, value in pairs(variables) do
    plan.env[name] = value
  end
  if plan.inputs and request.autoscheduler then
    table.insert(plan.inputs, installs.plugin(target.library, request.autoscheduler))
  end
  plan.files.target = target.pipeline
  table.insert(plan.outputs, "target")
  return plan
end

---@param artifact kiln.Artifact
---@return { target: string }
local function metadata(artifact)
  return { target = artifact:read "target" }
end

---@param artifact kiln.Artifact
---@return kiln.HalidePipeline
local function load(artifact)
  local target = metadata(artifact).target
  if not targets.is_native(target) then
    kiln.fail("load", "a pipeline for %s cannot be loaded here: use artifact:save", target)
  elseif targets.lacking(target) then
    kiln.fail("load", "this CPU cannot run %s: it lacks %s", target, targets.lacking(target))
  end
  return require("kiln.plugins.halide.pipelines").load(artifact)
end

---@return string
local function probe()
  local install = installs.find {}
  local header = kiln.files.read(install.headers .. "/HalideRuntime.h")
  local version = header:match "#define HALIDE_VERSION_MAJOR (%d+)" or "14"
  local names = table.concat(installs.autoschedulers(install.library), ", ")
  return ("Halide %s in %s; autoschedulers: %s"):format(version, install.library, names)
end

return {
  name = "halide",
  options = options,
  settings = {
    home = {
      type = "path",
      doc = "Halide for C++ generators; by default Python's, or the system's",
    },
  },
  env = stages.env,
  bundle = {
    cpu = function(artifact)
      return targets.needs(metadata(artifact).target)
    end,
    target = function(request)
      return targets.has(request.target, "cuda") and targets.split(request) or nil
    end,
  },
  plan = plan_pipeline,
  load = load,
  metadata = metadata,
  probe = probe,
  examples = {
    good = { source = EXAMPLE:format "x" },
    bad = { source = EXAMPLE:format "ramp(x)" },
  },
}
