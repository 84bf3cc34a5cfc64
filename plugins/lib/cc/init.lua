-- The backend that C and C++ share, for gcc and clang.
local ffi = require "ffi"
local flag_reader = require "kiln.plugins.lib.flags"
local isas = require "kiln.plugins.lib.cc.isa"
local kiln = require "kiln"
local sources = require "kiln.plugins.lib.source"
local units = require "kiln.plugins.lib.cc.units"

local M = {}

---@class kiln.Dialect
---@field name string
---@field language string as -x names it
---@field source string the staged file's name
---@field compiler string
---@field compiler_variable string
---@field standard string[]
---@field libraries string[]
---@field required? string[] flags that change the language, and rule out shortcuts
---@field debian? string that has the compiler, if it is not named after that

---@type table<string, kiln.Option>
M.options = {
  source = { type = "text", doc = "the source text" },
  file = { type = "path", doc = "a file to read it from, at submit" },
  functions = { type = "functions", doc = "names and C signatures of what to load" },
  flags = { type = "list", doc = "compiler flags, after the defaults" },
  defaults = { type = "boolean", default = true, doc = "false drops the default flags" },
  defines = { type = "table", doc = "macros: NAME = value, or a list" },
  include_dirs = { type = "paths", doc = "folders of headers" },
  lib_dirs = { type = "paths", doc = "folders of libraries, searched when loading too" },
  libs = { type = "items", doc = "libraries: names, paths or artifacts" },
  objects = { type = "items", doc = "object files to link in: paths, artifacts or futures" },
  compiler = { type = "items", doc = "a program, or a list of it and its first arguments" },
  openmp = { type = "boolean", doc = "whether to use OpenMP" },
  isa = { type = "list", choices = isas.names, doc = "an instruction set, or a list to pick from" },
  output = { type = "string", default = "shared", choices = { "shared", "object", "executable" } },
  distcc = { type = "number", doc = "how many compiles distcc may have in flight; 0 for none" },
}

local SETTINGS = {
  distcc = {
    type = "count",
    doc = "how many compiles distcc may have in flight, if it is to be used",
  },
}

-- All that gcc, clang, their linkers, and the Nix, Spack and conda wrappers honour.
M.env = {}
for name in
  ([[
  CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH LD_LIBRARY_PATH LD_RUN_PATH LDEMULATION
  GNUTARGET COMPILER_PATH GCC_EXEC_PREFIX SOURCE_DATE_EPOCH CLANG_NO_DEFAULT_CONFIG
  GCC_COMPARE_DEBUG SDKROOT CONDA_BUILD_SYSROOT SPACK_* NIX_CC* NIX_BINTOOLS* NIX_CFLAGS*
  NIX_CXXSTDLIB* NIX_LDFLAGS* NIX_HARDENING* NIX_ENFORCE* NIX_DYNAMIC_LINKER* NIX_DONT_SET_RPATH*
  NIX_STORE
]]):gmatch "%S+"
do
  M.env[#M.env + 1] = name
end

---@param unit kiln.Unit
---@return function
local function shortcut_for(unit)
  return function(plan, expects_more)
    local text = plan.files[unit.source] --[[@as string]]
    return require("kiln.plugins.lib.cc.shortcuts").choose(unit, text, expects_more)
  end
end

---@param unit kiln.Unit
---@return function
local function check_for(unit)
  return function()
    local source = unit.has_text and unit.source or nil
    local links = unit.request.output ~= "object"
    return require("kiln.plugins.lib.cc.checks").of(
      units.step(unit),
      source,
      unit.outputs[1],
      links
    )
  end
end

---@param dialect kiln.Dialect
---@param request kiln.Request
---@return kiln.Plan
local function plan(dialect, request)
  local text, folder = sources.of(request, dialect.name)
  local unit = units.of(dialect, request, text, folder)
  local is_plain = not (dialect.required or folder) -- Its one command may be divided or varied.
  unit.shortcut = unit.shortcut or text and is_plain and shortcut_for(unit) or nil
  unit.check = unit.check or is_plain and check_for(unit) or nil
  local far_jobs = text and is_plain and (request.distcc or kiln.config[dialect.name].distcc) or 0
  local far_plan = far_jobs ~= 0
    and require("kiln.plugins.lib.cc.distcc").plan(unit, text, far_jobs, M.env)
  local declares = not (unit.flags.has_sources or folder)
  return far_plan
    or {
      files = units.files(unit, text),
      steps = unit.steps,
      outputs = unit.outputs,
      env = unit.env,
      inputs = declares and unit.flags.files[1] and unit.flags.files or nil,
      search = not unit.check and unit.search or nil,
      check = unit.check,
      shortcut = unit.shortcut,
    }
end

--- The CPU is keyed unless the request names an architecture outright, and nothing may add to that.
---@param dialect kiln.Dialect
---@param request kiln.Request
---@return string?
local function key(dialect, request)
  local isa = request.isa and isas.choose(request.isa) or "native"
  local may_be_native = isa == "native"
    or isa == "scalar"
    or require("kiln.plugins.lib.cc.targets").may_be_native(dialect, request)
  return may_be_native and kiln.cpu.signature or nil
end

--- These runtimes end the process unless they were loaded first.
---@param dialect kiln.Dialect
---@param request kiln.Request
local function refuse_missing_sanitizer(dialect, request)
  -- A response file need not be at hand for a kernel that a bundle serves.
  local is_read, command = pcall(units.command, dialect, request)
  if not is_read then return end
  local sanitizers = flag_reader.sanitizers(command.own_flags, command.flags)
  for name, runtime in pairs { address = "asan", thread = "tsan" } do
    local symbol = "__" .. runtime .. "_init"
    if sanitizers[name] then
      ffi.cdef("void " .. symbol .. "(void);")
      if not pcall(function()
        return ffi.C[symbol]
      end) then
        local advice = ('start the host with LD_PRELOAD="$(gcc -print-file-name=lib%s.so)"'):format(
          runtime
        )
        kiln.fail("load", "-fsanitize=%s needs its runtime loaded first: %s", name, advice)
      end
    end
  end
end

---@param dialect kiln.Dialect
---@param artifact kiln.Artifact
---@param request kiln.Request
---@return table
local function load(dialect, artifact, request)
  if request.output ~= "shared" then
    kiln.fail("usage", "an %s cannot be loaded: use kiln.build and artifact:path()", request.output)
  end
  local isa = request.isa and isas.choose(request.isa)
  if isa and isas.lacking(isa) then
    kiln.fail("load", "this CPU cannot run isa '%s': it lacks %s", isa, isas.lacking(isa))
  end
  if request.flags or request.compiler or os.getenv(dialect.compiler_variable) then
    refuse_missing_sanitizer(dialect, request)
  end
  return kiln.library(artifact:path(), request.functions)
end

---@param dialect kiln.Dialect
---@return string
local function probe(dialect)
  local compiler = units.compiler(dialect, {})
  if not kiln.which(compiler[1]) then
    local format = "%s is not found: install it (apt install %s), or set %s"
    kiln.fail(
      "toolchain",
      format,
      compiler[1],
      dialect.debian or dialect.compiler,
      dialect.compiler_variable
    )
  end
  kiln.load(dialect.name, { name = "doctor", source = "#include <stdlib.h>" })
  return kiln.run({ compiler, "--version" }).stdout:match "[^\n]*"
end

---@param dialect kiln.Dialect
---@return kiln.Backend
function M.backend(dialect)
  return {
    name = dialect.name,
    options = M.options,
    env = M.env,
    settings = not dialect.required and SETTINGS or nil,
    key = function(request)
      return key(dialect, request)
    end,
    bundle = {
      ignores = { "distcc" },
      cpu = function(_, request)
        return require("kiln.plugins.lib.cc.targets").needs(dialect, request)
      end,
    },
    load = function(artifact, request)
      return load(dialect, artifact, request)
    end,
    probe = function()
      return probe(dialect)
    end,
    jit = not dialect.required and {
      fields = { "header" },
      request = function(variant)
        return require("kiln.plugins.lib.jit.cpu").request(dialect.language, variant)
      end,
      load = function(artifact, variant)
        return require("kiln.plugins.lib.jit.cpu").load(artifact, variant)
      end,
    } or nil,
    dialect = not dialect.required and function()
      return require("kiln.plugins.lib.dialects.c").new "cpu"
    end or nil,
    examples = {
      good = {
        source = "#include <math.h>\ndouble root(double x) { return sqrt(x); }",
        flags = { "-g" },
      },
      bad = { source = "int broken = ;" },
    },
    plan = function(request)
      return plan(dialect, request)
    end,
  }
end

return M
