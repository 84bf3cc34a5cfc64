-- Turns a C or C++ request into a gcc-style command line.
local flag_reader = require "kiln.plugins.lib.flags"
local includes = require "kiln.plugins.lib.source.includes"
local isas = require "kiln.plugins.lib.cc.isa"
local kiln = require "kiln"
local sources = require "kiln.plugins.lib.source"

local M = {}

--- How to build a request: all of it but its source text, so that a batch can share one.
---@class kiln.Unit
---@field dialect kiln.Dialect
---@field request kiln.Request
---@field flags kiln.Flags
---@field compiler string[]
---@field own_flags kiln.Flags those among the compiler's words
---@field common table flags for compiling and linking, before the caller's
---@field preprocessor table
---@field source string the staged file's name
---@field has_text boolean
---@field folder? string where the source must be compiled, to find what it includes
---@field last_step? kiln.Step to run on the output
---@field steps table
---@field search fun(): table
---@field shortcut? function as a plan's
---@field check? function as a plan's
---@field outputs string[]
---@field env table
---@field objects table<string, kiln.File>
---@field object_names string[]

local OUTPUTS = { shared = "kernel.so", object = "kernel.o", executable = "kernel" }
local OPTIMISED = { "-O3", "-ffp-contract=off" }
-- Without these, kernels would share inline functions' statics, and call the host's functions of
-- the same name as their own.
local OWN_STATICS, OWN_SYMBOLS = "-fno-gnu-unique", "-Wl,-Bsymbolic"
-- Otherwise gcc resolves the links in a header's path, which hides them from a depfile and takes
-- most of the system calls that are watched.
local LITERAL_PATHS = "-fno-canonical-system-headers"
local SYSTEM_SEARCH = { "/usr/local/include", "/usr/local/lib" }
local SEARCH_VARIABLES = { "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH" }
local NAMES_CPU, NAMES_LANGUAGE = { ["-mcpu="] = true }, { ["-x"] = true }
local SCRATCH = "kiln-scratch-folder"
local NONE = {}

-- One command line serves both compilers, so that none is run just to ask which it is: clang's
-- driver makes these edits to it, and gcc ignores the variable.
local CLANG_EDITS = "# x-fno-gnu-unique x-fno-canonical-system-headers"
  .. " +-Qunused-arguments +-Xclang +-fno-pch-timestamp"

--- ccache would hide the compiler's inputs. With PWD so, no scratch path gets into the output.
---@param hides_folder boolean
---@return table
function M.variables(hides_folder)
  local own_edits = os.getenv "CCC_OVERRIDE_OPTIONS"
  return {
    CCC_OVERRIDE_OPTIONS = own_edits and CLANG_EDITS .. " " .. own_edits:gsub("^#", "")
      or CLANG_EDITS,
    CCACHE_DISABLE = "1",
    PWD = hides_folder and "/proc/self/cwd" or nil,
  }
end

---@param dialect kiln.Dialect
---@param request kiln.Request
---@return string[] words
---@return kiln.Flags flags those that the words end with
function M.compiler(dialect, request)
  local words = { unpack(request.compiler or NONE) }
  local chosen = not words[1] and os.getenv(dialect.compiler_variable) or ""
  for word in chosen:gmatch(chosen:find "%s" and kiln.which(chosen) and ".+" or "%S+") do
    words[#words + 1] = word
  end
  words[1] = words[1] or dialect.compiler
  for i, word in ipairs(words) do
    if type(word) ~= "string" and (i == 1 or type(word) ~= "number") then
      kiln.fail("usage", "'compiler' must be a program's name, or a list of it and its arguments")
    end
    words[i] = tostring(word)
  end
  local count = flag_reader.count_programs(words)
  local flags, command = flag_reader.read({ unpack(words, count + 1) }, request.cwd), {}
  for i = 1, count do
    local path = words[i]:find "^[^-].*/" and kiln.files.absolute(words[i], request.cwd)
    command[i] = path and (i == 1 or kiln.files.kind(path)) and path or words[i]
  end
  return table.move(flags.list, 1, #flags.list, count + 1, command), flags
end

--- Whether flags have the compiler write its folder into the output.
---@param flags kiln.Flags
---@return boolean
local function records_folder(flags)
  for _, list in ipairs { flags.driver, flags.assembler } do
    for _, flag in ipairs(list) do
      local name = flag.name
      if name:find "^%-%-?g" or name:find "^%-fprofile" or name:find "coverage$" then
        return true
      end
    end
  end
  return false
end

---@param request kiln.Request
---@return string[]
local function define_flags(request)
  local flags = sources.defines(request.defines)
  for i, define in ipairs(flags) do
    flags[i] = "-D" .. define
  end
  return flags
end

---@param flag string
---@param values string[]?
---@return string[][]
local function each_with(flag, values)
  local list = {}
  for i, value in ipairs(values or NONE) do
    list[i] = { flag, value }
  end
  return list
end

---@param request kiln.Request
---@param flags kiln.Flags
---@return table|false
local function isa_flags(request, flags)
  if request.isa then return isas.flags(isas.choose(request.isa)) end
  return request.defaults and not flag_reader.find(flags.driver, NAMES_CPU) and isas.flags "native"
end

--- A sanitizer's runtime comes from the host.
---@param unit kiln.Unit
---@return boolean
local function needs_host(unit)
  for _, flags in ipairs { unit.own_flags, unit.flags } do
    for _, flag in ipairs(flags.driver) do
      if flag.name:find "^%-fsanitize" then return true end
    end
  end
  return false
end

---@param unit kiln.Unit
---@return table
local function output_flags(unit)
  local request = unit.request
  if request.output == "object" then return { "-c" } end
  local resolves_all = request.defaults and not needs_host(unit)
  return {
    request.output == "shared" and { "-shared", OWN_SYMBOLS, resolves_all and "-Wl,-z,defs" },
    request.defaults and "-Wl,--as-needed",
    not unit.folder and "-Wl,--dependency-file=link.d",
  }
end

--- The compiler's command, which reads and writes its staged files in the folder `at`.
---@param unit kiln.Unit
---@param source table|false the arguments that give the source
---@param at string with a closing slash, or "" for the current one
---@param extra? table
---@return table
local function command_line(unit, source, at, extra)
  local request, objects = unit.request, {}
  for i, name in ipairs(unit.object_names) do
    objects[i] = name:find "^/" and name or at .. name
  end
  return {
    unit.compiler,
    unit.common,
    unit.preprocessor,
    output_flags(unit),
    source,
    objects,
    unit.flags.list,
    request.output ~= "object" and { sources.library_flags(request), unit.dialect.libraries },
    extra or false,
    "-o",
    at .. OUTPUTS[request.output],
  }
end

--- The step that compiles and links a unit, with any flags that a shortcut adds.
---@param unit kiln.Unit
---@param extra? table
---@return kiln.Step
function M.step(unit, extra)
  local step =
    command_line(unit, unit.has_text and { "-MD", "-MF", "kernel.d", unit.source }, "", extra)
  -- One depfile cannot speak for several sources.
  if not unit.flags.has_sources then
    step.depfile = { unit.has_text and "kernel.d", unit.request.output ~= "object" and "link.d" }
  end
  return step
end

--- No flag gives a folder to the source alone. But a compiler takes its standard input for a file
--- in the current folder, so it is run there, and xargs tells it where the scratch folder is.
---@param unit kiln.Unit
---@return kiln.Step[]
local function steps_in_folder(unit)
  local source = { "-x", unit.dialect.language, "-", "-x", "none" }
  local with_scratch = { "xargs", "-a", SCRATCH, "-d", "\n", "-I", SCRATCH }
  -- By itself, env would take a compiler with "=" in its path for a variable.
  local in_folder = { "env", "-C", unit.folder, "nice", "-n", 0 }
  return {
    -- Behind xargs, a compiler that is missing would seem to have refused the source.
    { unit.compiler, "--version", stdout = "kiln-version" },
    { "pwd", "-P", stdout = SCRATCH },
    { with_scratch, in_folder, command_line(unit, source, SCRATCH .. "/"), stdin = unit.source },
    unit.last_step,
  }
end

--- What to stage for a unit, with `text` as its source.
---@param unit kiln.Unit
---@param text? string
---@return table<string, string|kiln.File>
function M.files(unit, text)
  local files = {} ---@type table<string, string|kiln.File>
  files[unit.source] = text
  for name, file in pairs(unit.objects) do
    files[name] = file
  end
  return files
end

--- Where a new header or library could shadow one that is in use.
---@param unit kiln.Unit
---@return table
function M.search(unit)
  local request = unit.request
  local folders =
    { SYSTEM_SEARCH, { unit.own_flags.folders, unit.flags.folders }, request.include_dirs or NONE }
  folders[4] = request.lib_dirs or NONE
  for _, name in ipairs(SEARCH_VARIABLES) do
    local value = (request.env or NONE)[name] or os.getenv(name)
    for folder in (value and value .. ":" or ""):gmatch "([^:]*):" do
      folders[#folders + 1] = folder
    end
  end
  return folders
end

---@param dialect kiln.Dialect
---@param request kiln.Request
---@param flags kiln.Flags
---@param folder string?
---@param source string
---@return kiln.Unit
local function new_unit(dialect, request, flags, folder, source)
  local compiler, own_flags = M.compiler(dialect, request)
  local unit = {
    dialect = dialect,
    request = request,
    flags = flags,
    compiler = compiler,
    own_flags = own_flags,
    common = {
      request.defaults and { OPTIMISED, dialect.standard },
      isa_flags(request, flags),
      { "-fPIC", OWN_STATICS, LITERAL_PATHS },
      request.openmp and "-fopenmp",
      dialect.required,
    },
    preprocessor = {
      each_with("-I", request.include_dirs),
      define_flags(request),
    },
    source = source,
    folder = folder,
    has_text = (request.source or request.file) ~= nil,
    outputs = { OUTPUTS[request.output] },
    env = M.variables(records_folder(flags) or records_folder(own_flags)),
  }
  if flag_reader.find(flags.driver, NAMES_LANGUAGE) then
    kiln.fail("usage", "-x has no effect: the backend sets the language")
  end
  unit.object_names, unit.objects = sources.objects(request)
  if request.libs or request.objects or flags.list[1] or own_flags.list[1] then
    local statics = require "kiln.plugins.lib.statics"
    unit.last_step = statics.step(request, unit.outputs[1], own_flags, flags)
  end
  unit.steps = kiln.steps(folder and steps_in_folder(unit) or { M.step(unit), unit.last_step })
  function unit.search()
    return M.search(unit)
  end
  return unit
end

local NOT_IN_COMMAND = { source = true, name = true, functions = true, priority = true }

---@param a any
---@param b any
---@param ignored table<string, true>
---@return boolean
local function are_equal(a, b, ignored)
  if type(a) ~= "table" or type(b) ~= "table" or getmetatable(a) then return false end
  for key, value in pairs(a) do
    -- Lua takes 0 and -0 for equal, and a macro does not.
    local is_same = value == b[key] and (value ~= 0 or tostring(value) == tostring(b[key]))
    if not (is_same or ignored[key] or are_equal(value, b[key], NONE)) then return false end
  end
  for key in pairs(b) do
    if a[key] == nil and not ignored[key] then return false end
  end
  return true
end

---@param request kiln.Request
---@return kiln.Flags
local function read_flags(request)
  return flag_reader.read(request.flags or NONE, request.cwd)
end

local last ---@type kiln.Unit?
local last_compiler, last_edits ---@type string?, string?

--- Whether the last unit's compiler and flags are a request's too.
---@param dialect kiln.Dialect
---@param request kiln.Request
---@return boolean
local function is_like_last(dialect, request)
  return last ~= nil
    and dialect == last.dialect
    and os.getenv(dialect.compiler_variable) == last_compiler
    and are_equal(request, last.request, NOT_IN_COMMAND)
end

--- A request's compiler and flags, as they were read if it has just been planned.
---@param dialect kiln.Dialect
---@param request kiln.Request
---@return { compiler: string[], own_flags: kiln.Flags, flags: kiln.Flags }
function M.command(dialect, request)
  if last and is_like_last(dialect, request) then return last end
  local compiler, own_flags = M.compiler(dialect, request)
  return { compiler = compiler, own_flags = own_flags, flags = read_flags(request) }
end

--- Whether a request links to artifacts, which are verified only as their paths are taken.
---@param request kiln.Request
---@return boolean
local function links_artifacts(request)
  for _, item in ipairs(request.libs or NONE) do
    if type(item) ~= "string" then return true end
  end
  return false
end

--- The unit for a request. Working one out costs more than the rest of a cache hit, so the last is
--- reused while all that it came from is the same.
---@param dialect kiln.Dialect
---@param request kiln.Request
---@param text string?
---@param folder string? where the text may seek files that it does not name by their paths
---@return kiln.Unit
function M.of(dialect, request, text, folder)
  -- A quoted include would find the staged file before the user's own of that name.
  local source = dialect.source
  if text and includes.may_include(text, source) then source = "kiln-" .. source end
  local compiler, edits = os.getenv(dialect.compiler_variable), os.getenv "CCC_OVERRIDE_OPTIONS"
  if
    last
    and edits == last_edits
    and folder == last.folder
    and source == last.source
    and last.has_text == (text ~= nil)
    and is_like_last(dialect, request)
    and not links_artifacts(request)
    and not last.own_flags.has_looked
    and (not last.flags.has_looked or are_equal(read_flags(request), last.flags, NONE))
  then
    return last
  end
  last = new_unit(dialect, request, read_flags(request), folder, source)
  last_compiler, last_edits = compiler, edits
  return last
end

return M
