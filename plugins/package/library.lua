-- The plan of a package that is a shared or static library.
local constants = require "kiln.plugins.package.constants"
local hosts = require "kiln.plugins.package.hosts"
local kiln = require "kiln"
local sources = require "kiln.plugins.lib.source"
local units = require "kiln.plugins.lib.cc.units"

local M = {}

local DRIVERS = {
  c = { compiler = "gcc", compiler_variable = "CC" },
  cpp = { compiler = "g++", compiler_variable = "CXX" },
}

--- A kernel's object, with only its exports left global. It is cached by itself.
---@param kernel kiln.HostKernel
---@return kiln.Future
local function isolate(kernel)
  local ld, objcopy = hosts.isolation(kernel)
  return kiln.submit("command", {
    name = kernel.request.name .. " exports",
    files = { ["kernel.o"] = kernel.object, ["needs.o"] = kernel.probe },
    steps = {
      {
        "ld",
        ld,
        "kernel.o",
        "needs.o",
        "-o",
        "joined.o",
        "--dependency-file=link.d",
        depfile = "link.d",
      },
      { "objcopy", objcopy, "joined.o", "isolated.o" },
    },
    outputs = { "isolated.o" },
  })
end

---@param kernel kiln.HostKernel
---@param future kiln.Future
---@return kiln.File
local function isolated(kernel, future)
  local artifact, failure = future:try()
  local missing = failure and (failure.log or ""):match "required symbol `(.-)' not defined"
  if missing then
    local hint = kernel.backend == "cpp" and ': declare it extern "C"' or ""
    kiln.fail("usage", "package: %s does not define '%s'%s", kernel.what, missing, hint)
  end
  return (artifact or error(failure)):file()
end

--- The objects of all but the assembly, by their names in the plan.
---@param whole kiln.Package
---@param code kiln.PackageCode
---@param files table to stage them in
---@return string[]
function M.stage_objects(whole, code, files)
  local source = code.code:gsub(('#include "%s.h"'):format(whole.name), function()
    return code.header
  end, 1)
  local request = { name = whole.name .. " tables", source = source, isa = hosts.BASE_ISA }
  request.output = "object"
  local tables, futures, names = kiln.submit("c", request), {}, { "tables.o" }
  for i, kernel in ipairs(whole.hosts) do
    futures[i] = isolate(kernel)
  end
  for i, kernel in ipairs(whole.hosts) do
    names[i + 1] = ("kernel-%d.o"):format(i)
    files[names[i + 1]] = isolated(kernel, futures[i])
  end
  local artifact, failure = tables:try()
  if failure and failure.kind == "compile" then
    local advice = "`declarations` must have the types that signatures use"
    kiln.fail("usage", "package: its header does not compile as C; %s:\n%s", advice, failure.log)
  end
  files["tables.o"] = (artifact or error(failure)):file()
  return names
end

---@param whole kiln.Package
---@param objects table
---@param target string
---@return kiln.Step
local function link_step(whole, objects, target)
  local language, libraries, cwd = "c", {}, whole.request.cwd
  for i, kernel in ipairs(whole.hosts) do
    local request = kernel.request
    language = kernel.backend == "cpp" and "cpp" or language
    libraries[i] = {
      sources.library_flags { libs = request.libs, lib_dirs = request.lib_dirs, cwd = cwd },
      request.openmp and "-fopenmp",
    }
  end
  return {
    units.compiler(DRIVERS[language], { cwd = cwd }),
    { "-shared", "-Wl,-Bsymbolic,-z,defs,--as-needed,--dependency-file=link.d" },
    constants.link_flags(whole),
    { "-Wl,-soname," .. target, objects, libraries, "-lm", "-o", target },
    depfile = "link.d",
  }
end

---@param whole kiln.Package
---@param code kiln.PackageCode
---@return kiln.Plan
function M.plan(whole, code)
  local plan, is_shared = constants.plan(whole), whole.request.output == "shared"
  local files, steps = plan.files, plan.steps
  local target, header = "lib" .. whole.name .. (is_shared and ".so" or ".a"), whole.name .. ".h"
  for name, file in pairs(code.files) do
    files[name] = file
  end
  files[header], files["parts.s"] = code.header, code.assembly
  local objects = { M.stage_objects(whole, code, files), "parts.o" }
  steps[#steps + 1] = { units.compiler(DRIVERS.c, { cwd = whole.request.cwd }), "-c", "parts.s" }
  steps[#steps + 1] = is_shared and link_step(whole, objects, target)
    or { "ar", "rcsD", target, objects }
  steps[#steps + 1] = constants.embed_step(whole, target)
  plan.outputs, plan.env = { target, header, unpack(plan.outputs) }, units.variables(false)
  return plan
end

return M
