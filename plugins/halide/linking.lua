-- Builds the Halide runtime that all pipelines of a target share, and links pipelines to it.
-- Sharing one runtime gives the pipelines one thread pool.
--
-- The runtime's soname holds a digest of its content, and a pipeline refers to it by that name with
-- no path, so the two can be moved anywhere. The runtime's functions get the prefix kiln_, so that
-- a pipeline never binds to a Halide runtime that the host has loaded for itself.
local kiln = require "kiln"
local stages = require "kiln.plugins.halide.stages"
local targets = require "kiln.plugins.halide.targets"
local units = require "kiln.plugins.lib.cc.units"

local M = {}

local CC = { compiler = "gcc", compiler_variable = "CC" } ---@type any
local LIBRARY_FLAGS = { "-shared", "-Wl,-Bsymbolic,-z,defs,-z,noexecstack,--as-needed" }
local LIST_INPUTS = "-Wl,--dependency-file=link.d"
local LIST_RENAMES = '/^halide_/ { print $1, "kiln_" $1 }'

---@param request kiln.Request
---@return string[]
local function compiler(request)
  return (units.compiler(CC, { cwd = request.cwd }))
end

--- Returns the check for steps that run binutils on staged files, and then link a library.
---@param request kiln.Request
---@param words table the compiler's arguments, but for its output
---@param source string? the staged source among them
---@return kiln.Check
local function link_check(request, words, source)
  local command = { compiler(request), LIBRARY_FLAGS, LIST_INPUTS, words, "-o", "checked.so" }
  local check = require("kiln.plugins.lib.cc.checks").of(command, source, "checked.so", true)
  -- A check depends on each program that it names.
  check.steps = {
    { "nm", "--version" },
    { "objcopy", "--version" },
    unpack(check.steps, 1, table.maxn(check.steps)),
  }
  return check
end

--- Returns the stage that links the runtime's object and hooks.c into a library. The library is
--- marked never to be unloaded, because its threads would outlive their code.
---@param request kiln.Request
---@param object kiln.Artifact runtime.o
---@return table
local function library_stage(request, object)
  local cc = compiler(request)
  local hooks = stages.text "hooks.c"
  local name = ("libhalide-%s.so"):format(kiln.hash({ object.digest, hooks }):sub(1, 16))
  local naming_flags = "-Wl,-z,nodelete,-soname," .. name
  return {
    name = "Halide's runtime library",
    files = { ["runtime.o"] = object, ["hooks.c"] = hooks },
    steps = {
      { cc, "-O2", "-fPIC", "-MD", "-c", "hooks.c", depfile = "hooks.d" },
      { cc, "-r", "-nostdlib", "hooks.o", "runtime.o", "-o", "both.o" },
      { "nm", "--portability", "--extern-only", "--defined-only", "both.o", stdout = "symbols" },
      { "awk", LIST_RENAMES, "symbols", stdout = "renames" },
      { "objcopy", "--redefine-syms=renames", "both.o" },
      { cc, LIBRARY_FLAGS, naming_flags, "-s", "both.o", "-pthread", "-ldl", "-lm", "-o", name },
    },
    outputs = { name, "renames" },
    check = link_check(
      request,
      { "-O2", "-fPIC", "hooks.c", "-pthread", "-ldl", "-lm" },
      "hooks.c"
    ),
    env = units.variables(false),
  }
end

--- Builds a target's runtime: a library, or only an object if the target is another kind of
--- machine.
---@param request kiln.Request
---@param generator kiln.HalideGenerator
---@param target kiln.HalideTarget
---@return kiln.Artifact
function M.runtime(request, generator, target)
  local stage = generator.runtime(target.runtime)
  stage.name = "Halide's runtime for " .. target.runtime
  stage.outputs = { "runtime.o" }
  local object = stages.submit(request, "command", stage):wait()
  if not targets.is_native(target.runtime) then return object end
  return stages.submit(request, "command", library_stage(request, object)):wait()
end

--- Adds the steps that link a pipeline to its runtime. The outputs are the pipeline and then the
--- runtime, so that the artifact is complete wherever it is copied.
---@param plan table a plan that writes pipeline.o
---@param request kiln.Request
---@param runtime kiln.Artifact
function M.add_to(plan, request, runtime)
  local name = runtime:outputs()[1]
  plan.files[name] = runtime:file()
  if name == "runtime.o" then -- The user links the two objects on the other machine.
    plan.outputs = { "pipeline.o", name }
    return
  end
  plan.files.renames = runtime:file "renames"
  plan.outputs = { "pipeline.so", name }
  table.insert(plan.steps, { "objcopy", "--redefine-syms=renames", "pipeline.o", "renamed.o" })
  local objects = { "renamed.o", name, "-lm" }
  table.insert(plan.steps, { compiler(request), LIBRARY_FLAGS, objects, "-o", "pipeline.so" })
  if not plan.worker then return end
  -- The worker reports the generator's inputs, so a check need show only the linker's.
  function plan.check()
    return link_check(request, { name, "-lm" })
  end
end

return M
