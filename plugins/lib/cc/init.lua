-- The backend that C, C++ and SYCL share. It turns a request into one command of a gcc-style
-- compiler driver, and loads the resulting library.
--
-- units.lua writes that command. The other modules of this folder load only when they are needed:
-- shortcuts.lua precompiles headers, driver/ runs the driver's commands without it, groups/
-- compiles several sources at once, distcc/ compiles on other machines, checks/ validates entries
-- where steps cannot be traced, and targets.lua works out which CPU the code is for. headers.lua,
-- assembly.lua and static_libraries.lua each implement one option.
local ffi = require "ffi"
local flag_reader = require "kiln.plugins.lib.flags"
local isas = require "kiln.plugins.lib.cc.isa"
local kiln = require "kiln"
local names = require "kiln.plugins.lib.source.names"
local sources = require "kiln.plugins.lib.source"
local units = require "kiln.plugins.lib.cc.units"

local M = {}

--- What sets one backend of the C family apart from the others.
---@class kiln.Language
---@field name string the backend's name
---@field x_name string the language's name for the compiler's -x flag
---@field source string the staged file's name, for a request with no name
---@field compiler string the default compiler
---@field compiler_variable string the environment variable that names another compiler
---@field standard string[] default flags that choose the language's standard
---@field libraries string[] flags for the libraries that every kernel links
---@field required_flags? string[] flags that change the language, and so rule out shortcuts
---@field is_assembly? boolean whether assembly.lua derived it from a backend's language
---@field debian_package? string the package with the compiler, if that has another name

---@type table<string, kiln.Option>
M.options = {
  source = { type = "text", doc = "the source text, or an artifact that has it" },
  file = { type = "path", doc = "a file to read it from, at submit" },
  functions = { type = "functions", doc = "names and C signatures of what to load" },
  flags = { type = "list", doc = "compiler flags, after the defaults" },
  defaults = { type = "boolean", default = true, doc = "false drops the default flags" },
  defines = { type = "table", doc = "macros: NAME = value, or a list" },
  include_dirs = { type = "paths", doc = "folders of headers" },
  headers = { type = "table", doc = "more headers: NAME = text, or artifacts" },
  assembly = { type = "boolean", doc = "whether it is assembly; by default, by its suffix" },
  lib_dirs = { type = "paths", doc = "folders of libraries, searched when loading too" },
  libs = { type = "items", doc = "libraries: names, paths or artifacts" },
  objects = { type = "items", doc = "object files to link in: paths, artifacts or futures" },
  compiler = { type = "items", doc = "a program, or a list of it and its first arguments" },
  archiver = { type = "items", doc = "likewise, what makes a static library" },
  openmp = { type = "boolean", doc = "whether to use OpenMP" },
  isa = { type = "list", choices = isas.names, doc = "an instruction set, or a list to pick from" },
  output = {
    type = "string",
    default = "shared",
    choices = { "shared", "object", "static", "executable" },
  },
  group = { type = "boolean", doc = "whether it may be compiled together with other requests" },
  pure_statics = { type = "boolean", doc = "whether templates' statics have no side effects" },
  distcc = { type = "number", doc = "how many compiles distcc may have in flight; 0 for none" },
}

local SETTINGS = {
  distcc = {
    type = "count",
    doc = "how many compiles distcc may have in flight, if it is to be used",
  },
}

--- The variables that steps get: all those that gcc, clang, their linkers, and the Nix, Spack and
--- conda wrappers honour.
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

--- Makes a plan's `shortcut`, which tries a precompiled header, or else to do without the driver.
---@param unit kiln.Unit
---@return function
local function shortcut_for(unit)
  return function(plan, expects_more)
    local text = plan.files[unit.source] --[[@as string]]
    return require("kiln.plugins.lib.cc.shortcuts").choose(unit, text, expects_more)
      or require("kiln.plugins.lib.cc.driver").shortcut(unit, expects_more)
  end
end

--- Makes a plan's `group`, which lets a cache miss be compiled together with others.
---@param unit kiln.Unit
---@return function
local function group_for(unit)
  return function(plan, name)
    local text = plan.files[unit.source] --[[@as string]]
    return require("kiln.plugins.lib.cc.groups").of(unit, text, name)
  end
end

--- Makes a plan's `check`, which finds the unit's dependencies where steps cannot be traced.
---@param unit kiln.Unit
---@return function
local function check_for(unit)
  return function()
    local checks = require "kiln.plugins.lib.cc.checks"
    local source = unit.has_text and unit.source or nil
    local links = units.links(unit.request)
    -- The output's own name could be that of one of the check's files.
    local checked = setmetatable({ outputs = unit.shared.outputs }, { __index = unit })
    return checks.of(units.step(checked), source, checked.outputs[1], links)
  end
end

--- Makes a plan's `checkout`, unless the request names no files of the caller's.
---@param unit kiln.Unit
---@param request kiln.Request
---@param text? string the source as the caller wrote it
---@return function?
local function checkout_for(unit, request, text)
  local has_paths = request.file or request.include_dirs or request.objects or request.flags
  if not has_paths or unit.is_tcc or unit.language.required_flags then return nil end
  return function()
    return require("kiln.plugins.lib.cc.checkouts").of(unit, request, text)
  end
end

--- Compiles a unit through distcc, if the request or the settings ask for that.
---@param unit kiln.Unit
---@param request kiln.Request
---@param text string the source
---@return kiln.Plan? plan the plan that links the object, or nil to compile on this machine
local function distcc_plan(unit, request, text)
  local jobs = request.distcc or kiln.config[unit.language.name].distcc or 0
  if jobs == 0 then return nil end
  return require("kiln.plugins.lib.cc.distcc").plan(unit, text, jobs, M.env)
end

local ASSEMBLY_SUFFIXES = { [".s"] = true, [".S"] = true, [".sx"] = true }

--- Gives the language of a request's source, which is the backend's own unless it is assembly.
---@param language kiln.Language the backend's
---@param request kiln.Request
---@return kiln.Language
local function language_of(language, request)
  local output = request.made_from and request.made_from.source
  local path = request.file or output and output.name
  local suffix = path and path:match "%.%a+$"
  local is_assembly = request.assembly
  if is_assembly == nil then is_assembly = ASSEMBLY_SUFFIXES[suffix] end
  if not is_assembly then return language end
  return require("kiln.plugins.lib.cc.assembly").language(language, suffix ~= ".s")
end

---@param language kiln.Language
---@param request kiln.Request
---@return kiln.Plan
local function plan(language, request)
  language = language_of(language, request)
  local text, folder, original = sources.of(request, language.name)
  if original and language.x_name == "assembler" then
    text = require("kiln.plugins.lib.cc.assembly").placed(request.file, original)
    folder = nil
  end
  local unit
  unit, text = units.of(language, request, text, folder, original)
  if folder and units.is_in_place(unit) then text = original end
  -- Only a plain command may be split into stages, or run with other flags.
  local is_static = request.output == "static"
  local is_plain = not (
    language.required_flags
    or language.is_assembly
    or folder
    or unit.is_tcc
    or is_static
  )
  if is_plain then unit.check = unit.check or check_for(unit) end
  -- The steps that are shared between requests would lack this one's headers.
  if is_plain and text and not unit.header_flags then
    unit.shortcut = unit.shortcut or shortcut_for(unit)
    if request.group then unit.group = unit.group or group_for(unit) end
    local distributed = distcc_plan(unit, request, text)
    if distributed then return distributed end
  end
  -- Declaring some inputs would make an untraced build cacheable, so the plan declares none unless
  -- its depfiles list the rest.
  local planned = {
    files = units.files(unit, text),
    steps = unit.steps,
    outputs = unit.outputs,
    env = unit.env,
    inputs = unit.flags.files[1] and units.has_depfiles(unit) and unit.flags.files or nil,
    search = not unit.check and unit.search or nil,
    check = unit.check,
    shortcut = unit.shortcut,
    group = unit.group,
    checkout = checkout_for(unit, request, original or request.source),
    side_outputs = units.side_outputs(unit, text),
  }
  if not is_static then return planned end
  return require("kiln.plugins.lib.cc.static_libraries").plan(planned, unit, request)
end

--- Gives the command that would compile a request's source where it is, for clang's tools.
---@param language kiln.Language
---@param request kiln.Request
---@param keep fun(files: table): string
---@return kiln.CompileCommand?
local function compile_command(language, request, keep)
  if not (request.file or request.source) then return nil end
  language = language_of(language, request)
  local unit = units.of(language, request, request.source or "")
  local file = request.file
  if not file then
    local name = unit.source:gsub("^kiln%-", "")
    file = keep { [name] = request.source } .. name
  end
  local arguments = { unit.compiler }
  for _, flags in ipairs(unit.common) do
    if flags ~= units.FOR_GCC then table.insert(arguments, flags) end
  end
  if unit.header_flags then
    table.insert(arguments, { "-I", keep(require("kiln.plugins.lib.cc.headers").of(request)) })
  end
  table.insert(arguments, { unit.preprocessor, unit.flags.list, "-x", language.x_name, "-c", file })
  return { file = file, arguments = arguments }
end

--- Puts this CPU in the key, unless the request names an instruction set and no flag or wrapper can
--- add "native" to it.
---@param language kiln.Language
---@param request kiln.Request
---@return string?
local function key(language, request)
  local isa = request.isa and isas.choose(request.isa) or "native"
  local may_be_native = isa == "native"
    or isa == "scalar"
    or require("kiln.plugins.lib.cc.targets").may_be_native(language, request)
  return may_be_native and kiln.cpu.signature or nil
end

--- Tells whether this process has loaded a sanitizer's runtime.
---@param runtime string such as "asan"
---@return boolean
local function has_runtime(runtime)
  local symbol = "__" .. runtime .. "_init"
  ffi.cdef("void " .. symbol .. "(void);")
  return (pcall(function()
    return ffi.C[symbol]
  end))
end

--- Raises an error if a kernel uses a sanitizer whose runtime the host lacks. Such a runtime ends
--- the process unless it was loaded before all other libraries.
---@param language kiln.Language
---@param request kiln.Request
local function require_sanitizer_runtimes(language, request)
  -- A response file need not be present for a kernel that a bundle serves.
  local is_read, command = pcall(units.command, language, request)
  if not is_read then return end
  local sanitizers = flag_reader.sanitizers(command.own_flags, command.flags)
  for name, runtime in pairs { address = "asan", thread = "tsan" } do
    if sanitizers[name] and not has_runtime(runtime) then
      local advice = 'start the host with LD_PRELOAD="$(gcc -print-file-name=lib%s.so)"'
      local format = "-fsanitize=%s needs its runtime loaded first: %s"
      kiln.fail("load", format, name, advice:format(runtime))
    end
  end
end

--- Opens a kernel's library, unless running it here would crash the process.
---@param language kiln.Language
---@param artifact kiln.Artifact
---@param request kiln.Request
---@return table
local function load(language, artifact, request)
  if request.output ~= "shared" then
    local what = request.output == "static" and "a static library" or "an " .. request.output
    kiln.fail("usage", "%s cannot be loaded: use kiln.build and artifact:path()", what)
  end
  local isa = request.isa and isas.choose(request.isa)
  if isa and isas.lacking(isa) then
    kiln.fail("load", "this CPU cannot run isa '%s': it lacks %s", isa, isas.lacking(isa))
  end
  if request.flags or request.compiler or os.getenv(language.compiler_variable) then
    require_sanitizer_runtimes(language, request)
  end
  return kiln.library(artifact:path(), request.functions)
end

--- Builds and loads a small kernel for `kiln doctor`, and returns the compiler's version.
---@param language kiln.Language
---@return string
local function probe(language)
  local compiler = units.compiler(language, {})
  if not kiln.which(compiler[1]) then
    local format = "%s is not found: install it (apt install %s), or set %s"
    local name = language.debian_package or language.compiler
    kiln.fail("toolchain", format, compiler[1], name, language.compiler_variable)
  end
  kiln.load(language.name, { name = "doctor", source = "#include <stdlib.h>" })
  return kiln.run({ compiler, "--version" }).stdout:match "[^\n]*"
end

--- Gives a backend what only plain C and C++ support: distcc, kiln.jit and kiln.template.
---@param backend kiln.Backend
---@param language kiln.Language
local function add_plain_features(backend, language)
  backend.settings = SETTINGS
  backend.jit = {
    fields = { "header" },
    request = function(variant)
      local is_tcc = units.names_tcc(language, variant.request)
      return require("kiln.plugins.lib.jit.cpu").request(language.x_name, variant, is_tcc)
    end,
    fallback = function(variant)
      return require("kiln.plugins.lib.jit.cpu").fallback(language.x_name, variant)
    end,
    load = function(artifact, variant)
      return require("kiln.plugins.lib.jit.cpu").load(artifact, variant)
    end,
  }
  function backend.dialect()
    return require("kiln.plugins.lib.dialects.c").new "cpu"
  end
end

--- Makes the backend for one language.
---@param language kiln.Language
---@return kiln.Backend
function M.backend(language)
  local backend = {
    name = language.name,
    options = M.options,
    env = M.env,
    plan = function(request)
      return plan(language, request)
    end,
    key = function(request)
      return key(language, request)
    end,
    load = function(artifact, request)
      return load(language, artifact, request)
    end,
    alias = names.alias,
    compile_command = function(request, keep)
      return compile_command(language, request, keep)
    end,
    probe = function()
      return probe(language)
    end,
    bundle = {
      ignores = { "distcc", "group", "pure_statics" },
      cpu = function(_, request)
        return require("kiln.plugins.lib.cc.targets").needs(language, request)
      end,
    },
    examples = {
      good = {
        source = "#include <math.h>\ndouble root(double x) { return sqrt(x); }",
        flags = { "-Wall" },
      },
      bad = { source = "int broken = ;" },
    },
  }
  if not language.required_flags then add_plain_features(backend, language) end
  return backend
end

return M
