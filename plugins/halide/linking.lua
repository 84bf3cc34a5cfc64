-- Builds the runtime that a target's pipelines share, and links them to it.
--
-- A runtime's library is named after its content, and a pipeline asks for it by that name and no
-- path. Its functions are renamed, so that none binds to a Halide runtime of the host's own.
local kiln = require "kiln"
local stages = require "kiln.plugins.halide.stages"
local targets = require "kiln.plugins.halide.targets"
local units = require "kiln.plugins.lib.cc.units"

local M = {}

local CC = { compiler = "gcc", compiler_variable = "CC" } ---@type any
local LIBRARY_FLAGS = { "-shared", "-Wl,-Bsymbolic,-z,defs,-z,noexecstack,--as-needed" }
local LIST_RENAMES = '/^halide_/ { print $1, "kiln_" $1 }'

---@param request kiln.Request
---@return string[]
local function compiler(request)
  return (units.compiler(CC, { cwd = request.cwd }))
end

--- It is never unloaded, as its threads would outlive their code.
---@param request kiln.Request
---@param object kiln.Artifact
---@return table
local function library_stage(request, object)
  local cc, hooks = compiler(request), stages.text "hooks.c"
  local name = ("libhalide-%s.so"):format(kiln.hash({ object.digest, hooks }):sub(1, 16))
  local kept_by_name = "-Wl,-z,nodelete,-soname," .. name
  return {
    name = "Halide's runtime library",
    files = { ["runtime.o"] = object, ["hooks.c"] = hooks },
    steps = {
      { cc, "-O2", "-fPIC", "-MD", "-c", "hooks.c", depfile = "hooks.d" },
      { cc, "-r", "-nostdlib", "hooks.o", "runtime.o", "-o", "both.o" },
      { "nm", "--portability", "--extern-only", "--defined-only", "both.o", stdout = "symbols" },
      { "awk", LIST_RENAMES, "symbols", stdout = "renames" },
      { "objcopy", "--redefine-syms=renames", "both.o" },
      { cc, LIBRARY_FLAGS, kept_by_name, "-s", "both.o", "-pthread", "-ldl", "-lm", "-o", name },
    },
    outputs = { name, "renames" },
    env = units.variables(false),
  }
end

--- A target's runtime: a library, or an object if it is for another kind of machine.
---@param request kiln.Request
---@param generator kiln.HalideGenerator
---@param target kiln.HalideTarget
---@return kiln.Artifact
function M.runtime(request, generator, target)
  local stage = generator.runtime(target.runtime)
  stage.name, stage.outputs = "Halide's runtime for " .. target.runtime, { "runtime.o" }
  local object = stages.submit(request, "command", stage):wait()
  if not targets.is_native(target.runtime) then return object end
  return stages.submit(request, "command", library_stage(request, object)):wait()
end

--- Completes a plan that makes pipeline.o. Its outputs are the pipeline and then its runtime, so
--- that an artifact is whole wherever it goes.
---@param plan table
---@param request kiln.Request
---@param runtime kiln.Artifact
function M.add_to(plan, request, runtime)
  local name = runtime:outputs()[1]
  plan.files[name], plan.outputs = runtime:file(), { "pipeline.o", name }
  if name == "runtime.o" then return end
  plan.files.renames, plan.outputs[1] = runtime:file "renames", "pipeline.so"
  table.insert(plan.steps, { "objcopy", "--redefine-syms=renames", "pipeline.o", "renamed.o" })
  local objects = { "renamed.o", name, "-lm" }
  table.insert(plan.steps, { compiler(request), LIBRARY_FLAGS, objects, "-o", "pipeline.so" })
end

return M
