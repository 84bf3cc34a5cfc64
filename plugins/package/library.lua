-- Writes the plan for a package that is a shared or static library. The kernels' objects and the
-- package's tables are built and cached first, so the plan only assembles the binary parts and
-- links.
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

--- Starts making a kernel's object in which only the exports are global. It is a cache entry of its
--- own.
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

--- Waits for `isolate`, and explains the linker's error for a function that the kernel lacks.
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

--- Builds every object but the assembly's, and stages them.
---@param contents kiln.Package
---@param code kiln.PackageCode
---@param files table the plan's files, which are added to
---@return string[] names the objects' names in the plan
function M.stage_objects(contents, code, files)
  local source = code.code:gsub(('#include "%s.h"'):format(contents.name), function()
    return code.header
  end, 1)
  local request = { name = contents.name .. " tables", source = source, isa = hosts.BASE_ISA }
  request.output = "object"
  local tables = kiln.submit("c", request)
  local futures = {}
  local names = { "tables.o" }
  for i, kernel in ipairs(contents.hosts) do
    futures[i] = isolate(kernel)
  end
  for i, kernel in ipairs(contents.hosts) do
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

--- Gives the step that links the shared library, with the C++ driver if any kernel is C++.
---@param contents kiln.Package
---@param objects table
---@param target string the library's file name
---@return kiln.Step
local function link_step(contents, objects, target)
  local cwd = contents.request.cwd
  local language = "c"
  local libraries = {}
  for i, kernel in ipairs(contents.hosts) do
    local request = kernel.request
    if kernel.backend == "cpp" then language = "cpp" end
    libraries[i] = {
      sources.library_flags { libs = request.libs, lib_dirs = request.lib_dirs, cwd = cwd },
      request.openmp and "-fopenmp",
    }
  end
  return {
    units.compiler(DRIVERS[language], { cwd = cwd }),
    { "-shared", "-Wl,-Bsymbolic,-z,defs,--as-needed,--dependency-file=link.d" },
    constants.link_flags(contents),
    { "-Wl,-soname," .. target, objects, libraries, "-lm", "-o", target },
    depfile = "link.d",
  }
end

--- Gives the plan for a library, whose outputs are the library, its header and any constants beside
--- it.
---@param contents kiln.Package
---@param code kiln.PackageCode
---@return kiln.Plan
function M.plan(contents, code)
  local plan = constants.plan(contents)
  local files = plan.files
  local steps = plan.steps
  local is_shared = contents.request.output == "shared"
  local target = "lib" .. contents.name .. (is_shared and ".so" or ".a")
  local header = contents.name .. ".h"
  for name, file in pairs(code.files) do
    files[name] = file
  end
  files[header] = code.header
  files["parts.s"] = code.assembly
  local objects = { M.stage_objects(contents, code, files), "parts.o" }
  steps[#steps + 1] = { units.compiler(DRIVERS.c, { cwd = contents.request.cwd }), "-c", "parts.s" }
  steps[#steps + 1] = is_shared and link_step(contents, objects, target)
    or { "ar", "rcsD", target, objects }
  steps[#steps + 1] = constants.embed_step(contents, target)
  plan.outputs = { target, header, unpack(plan.outputs) }
  plan.env = units.variables(false)
  return plan
end

return M
