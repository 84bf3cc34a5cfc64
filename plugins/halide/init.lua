-- The halide backend turns a Halide generator, written in C++ or Python, into a pipeline that Lua
-- can call. The work is split into stages that are cached separately, so that a new parameter
-- reruns only the last one:
--
--   generators.lua   compiles a C++ generator, or has a warm worker run a Python one
--   targets.lua      asks Halide for the full name of the target
--   linking.lua      builds the runtime that all pipelines of that target share
--   this file        plans the last stage, which runs the generator and links its pipeline
--
-- pipelines.lua loads and calls the result. hooks.c, main.cpp and halide_locate.py are staged by
-- their text, so any edit to them, even to a comment, changes the keys of cached entries.
local driver_arguments = require "kiln.plugins.halide.driver_arguments"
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
  language = { type = "string", choices = { "cpp", "python" }, doc = "the source's language" },
  generator = { type = "string", doc = "which generator, if the source has several" },
  params = { type = "table", doc = "the generator's parameters" },
  target = { type = "string", default = "host", doc = "such as host-cuda or x86-64-linux-avx2" },
  fast_math = { type = "boolean", doc = "whether floating point may be rearranged" },
  autoscheduler = { type = "string", doc = "such as Adams2019" },
  autoscheduler_options = { type = "table", doc = "such as { parallelism = 8 }" },
  emit = {
    type = "list",
    choices = { "schedule", "stmt", "assembly", "c_header", "object" },
    doc = "further outputs to keep",
  },
} do
  options[name] = option
end

--- Adds the files that the request's `emit` asks for to a plan's outputs.
---@param plan table
---@param request kiln.Request
local function keep_emitted(plan, request)
  local is_kept = { [plan.outputs[1]] = true }
  for _, kind in ipairs(request.emit or {}) do
    local name = driver_arguments.EMITTED[kind]
    if not is_kept[name] then table.insert(plan.outputs, name) end
    is_kept[name] = true
  end
end

--- The runtime is built in a task of its own, so that it overlaps with compiling a C++ generator.
---@param request kiln.Request
---@return kiln.Plan
local function plan_pipeline(request)
  local generator = generators.of(request)
  local target = targets.resolve(request, generator)
  local words, variables = driver_arguments.generate(request, target)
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
  end
  local feature = targets.missing_feature(target)
  if feature then kiln.fail("load", "this CPU cannot run %s: it lacks %s", target, feature) end
  return require("kiln.plugins.halide.pipelines").load(artifact)
end

--- Describes the Halide that C++ generators use, for kiln doctor.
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
      -- A CUDA target depends on the current device, which the request does not name.
      if not targets.has(request.target, "cuda") then return nil end
      return (targets.split(request))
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
