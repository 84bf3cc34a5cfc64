-- Turns a C or C++ request into the command line of a gcc-style driver. The result is a "unit",
-- which holds everything about the build but its source text.
--
-- Working out a unit costs more than the rest of a cache hit. Programs tend to submit many sources
-- with the same options, so the last unit is kept and reused. A request's own unit adds only its
-- names to that shared one.
local flag_reader = require "kiln.plugins.lib.flags"
local includes = require "kiln.plugins.lib.source.includes"
local isas = require "kiln.plugins.lib.cc.isa"
local kiln = require "kiln"
local names = require "kiln.plugins.lib.source.names"
local sources = require "kiln.plugins.lib.source"

local M = {}

--- How to build a request, apart from its source text. A batch of requests can share one unit.
---@class kiln.Unit
---@field language kiln.Language
---@field request kiln.Request
---@field flags kiln.Flags the request's `flags`
---@field compiler string[] the program, with any launcher before it and flags after it
---@field own_flags kiln.Flags the flags among the compiler's words
---@field is_tcc boolean whether the compiler is tcc, whose own linker takes few of GNU ld's flags
---@field common table flags for compiling and linking, which precede the caller's
---@field preprocessor table the -I and -D flags for `include_dirs` and `defines`
---@field shared kiln.Unit the same with the default names, and with no steps
---@field inherited table the metatable of the units that add names to `shared`
---@field source string the staged file's name
---@field real_path? string the file that debug information and coverage name in place of `source`
---@field path_map? string[] the flags that make them do so
---@field is_inspected boolean whether the flags are for a debugger, a profiler or coverage
---@field has_debug_info boolean
---@field has_coverage boolean
---@field splits_dwarf boolean
---@field has_path_maps boolean whether the request's flags rename files in the output
---@field has_side_outputs boolean whether a flag may write more files, or name a relative path
---@field has_text boolean false if the request only links objects
---@field folder? string where the source must be compiled, to find what it includes
---@field relative_to? string the folder that __FILE__ is relative to, if `file` was given so
---@field depfile? string the depfile that the request's flags ask for
---@field last_step? kiln.Step a step to run on the linked output
---@field steps table the plan's `steps`
---@field search fun(): table the plan's `search`
---@field shortcut? function the plan's `shortcut`
---@field group? function the plan's `group`
---@field check? function the plan's `check`
---@field outputs string[] the plan's `outputs`
---@field env table the plan's `env`
---@field objects table<string, string|kiln.File> the objects, libraries and headers to stage
---@field header_flags? fun(at: string): table gives the flags for the request's `headers`
---@field object_names string[] all the objects, as the command names them

local SUFFIXES = { shared = ".so", object = ".o", static = ".o", executable = "" }
local CPP_SUFFIXES = flag_reader.set_of ".cc .cp .cxx .c++ .C .CPP"
local COVERAGE = flag_reader.set_of "--coverage -coverage -ftest-coverage -fcoverage-mapping"
local PATH_MAPS = flag_reader.set_of "-ffile-prefix-map= -fdebug-prefix-map="
local OPTIMISED = { "-O3", "-ffp-contract=off" }
-- Without this flag, kernels would share the statics of their inline functions.
local OWN_STATICS = "-fno-gnu-unique"
-- Without this flag, a kernel would call the host's function in place of its own of that name.
local OWN_SYMBOLS = "-Wl,-Bsymbolic"
-- Without this flag, gcc resolves the links in a header's path. That hides the links from the
-- depfile, and accounts for most of the system calls that are traced.
local LITERAL_PATHS = "-fno-canonical-system-headers"
--- These flags are in every command, and clang's tools do not know them.
M.FOR_GCC = { OWN_STATICS, LITERAL_PATHS }
local SYSTEM_SEARCH = { "/usr/local/include", "/usr/local/lib" }
local SEARCH_VARIABLES = { "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH" }
local NAMES_CPU = { ["-mcpu="] = true }
local NAMES_LANGUAGE = { ["-x"] = true }
local SIDE_OUTPUTS = "kiln.plugins.lib.side_outputs" -- A request with no flags never loads it.
local SCRATCH = "kiln-scratch-folder"
local LINK_DEPFILE = "link.d"
local NONE = {}

--- Gives the depfile that kiln asks of the linker, or false if the caller's depfile has that name.
---@param unit kiln.Unit
---@return string|false
local function link_depfile(unit)
  return unit.depfile ~= LINK_DEPFILE and LINK_DEPFILE
end

-- One command line serves gcc and clang, so kiln never runs a compiler just to ask which it is.
-- clang's driver reads these edits from CCC_OVERRIDE_OPTIONS, and gcc ignores that variable.
local CLANG_EDITS = "# x-fno-gnu-unique x-fno-canonical-system-headers"
  .. " +-Qunused-arguments +-Xclang +-fno-pch-timestamp"

--- Gives the variables for a compiler's step. ccache is off, as it would hide the compiler's
--- inputs.
---@param hides_folder boolean whether to set PWD so that no scratch path gets into the output
---@return table
function M.variables(hides_folder)
  local edits = CLANG_EDITS
  local users_edits = os.getenv "CCC_OVERRIDE_OPTIONS"
  if users_edits then edits = edits .. " " .. users_edits:gsub("^#", "") end
  return {
    CCC_OVERRIDE_OPTIONS = edits,
    CCACHE_DISABLE = "1",
    PWD = hides_folder and "/proc/self/cwd" or nil,
  }
end

--- Gives the words of an option that names a program, or else of a variable, or else the default.
---@param request kiln.Request
---@param option string such as "compiler"
---@param variable string such as "CC"
---@param default string
---@return string[]
function M.program_words(request, option, variable, default)
  local words = { unpack(request[option] or NONE) }
  if not words[1] then
    local value = os.getenv(variable) or ""
    local is_path_with_spaces = value:find "%s" and kiln.which(value)
    for word in value:gmatch(is_path_with_spaces and ".+" or "%S+") do
      words[#words + 1] = word
    end
  end
  words[1] = words[1] or default
  for i, word in ipairs(words) do
    if type(word) ~= "string" and (i == 1 or type(word) ~= "number") then
      kiln.fail("usage", "'%s' must be a program's name, or a list of it and its arguments", option)
    end
    words[i] = tostring(word)
  end
  return words
end

--- Gives the command that starts a request's compiler, with its relative paths made absolute.
---@param language kiln.Language
---@param request kiln.Request
---@param allows_side_outputs? boolean whether the command is for a plan that can have side outputs
---@return string[] words the programs, such as `ccache gcc`, and then any flags
---@return kiln.Flags flags the flags that the words end with
function M.compiler(language, request, allows_side_outputs)
  local words = M.program_words(request, "compiler", language.compiler_variable, language.compiler)
  local count = flag_reader.count_programs(words)
  local flags = flag_reader.read({ unpack(words, count + 1) }, request.cwd, allows_side_outputs)
  local command = {}
  for i = 1, count do
    local path = words[i]:find "^[^-].*/" and kiln.files.absolute(words[i], request.cwd)
    local is_path = path and (i == 1 or kiln.files.kind(path))
    command[i] = is_path and path or words[i]
  end
  table.move(flags.list, 1, #flags.list, count + 1, command)
  return command, flags
end

--- Tells whether a compiler is tcc. That goes by its name, as kiln never runs one just to ask.
---@param compiler string[] the programs, and then any flags
---@param own_flags kiln.Flags those flags
---@return boolean
local function is_tcc(compiler, own_flags)
  local program = compiler[#compiler - #own_flags.list]
  return ("/" .. program):find "[/-]tcc$" ~= nil
end

--- Tells whether a kernel's variants will be compiled by tcc.
---@param language kiln.Language
---@param fields table the kernel's options, as its author gave them
---@return boolean
function M.names_tcc(language, fields)
  local compiler = type(fields.compiler) == "table" and fields.compiler or { fields.compiler }
  return is_tcc(M.compiler(language, { compiler = compiler, cwd = "/" }))
end

--- Tells whether some flags make the compiler write its current folder into the output.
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

--- Pairs a flag with each of some values, as in `-I a -I b`.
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

--- Gives the flags for the request's `isa`. The default is this CPU, unless -mcpu names another.
---@param request kiln.Request
---@param flags kiln.Flags
---@return table|false
local function isa_flags(request, flags)
  if request.isa then return isas.flags(isas.choose(request.isa)) end
  if not request.defaults or flag_reader.find(flags.driver, NAMES_CPU) then return false end
  return isas.flags "native"
end

--- Tells whether a kernel leaves symbols for the host to define, as a sanitized kernel does.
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

--- Tells whether a request's command runs the linker.
---@param request kiln.Request
---@return boolean
function M.links(request)
  return request.output ~= "object" and request.output ~= "static"
end

--- Gives the flags that choose between an object, a shared library and an executable.
---@param unit kiln.Unit
---@return table
local function output_flags(unit)
  local request = unit.request
  if not M.links(request) then return { "-c" } end
  if unit.is_tcc then return { request.output == "shared" and { "-shared", OWN_SYMBOLS } } end
  local resolves_all = request.defaults and not needs_host(unit)
  return {
    request.output == "shared" and { "-shared", OWN_SYMBOLS, resolves_all and "-Wl,-z,defs" },
    request.defaults and "-Wl,--as-needed",
    not unit.folder and link_depfile(unit) and "-Wl,--dependency-file=" .. LINK_DEPFILE,
  }
end

--- Gives the compiler's whole command, as nested lists.
---@param unit kiln.Unit
---@param source table|false the arguments that give the source
---@param at string the folder of the staged files, with a closing slash, or "" for the current one
---@param extra? table more flags, which go last
---@return table
local function command_line(unit, source, at, extra)
  local request = unit.request
  local objects = {}
  local links = M.links(request)
  for i, name in ipairs(links and unit.object_names or NONE) do
    objects[i] = name:find "^/" and name or at .. name
  end
  return {
    unit.compiler,
    unit.common,
    unit.header_flags and unit.header_flags(at) or false,
    unit.preprocessor,
    unit.path_map or false,
    output_flags(unit),
    source,
    objects,
    unit.flags.list,
    links and { sources.library_flags(request, unit.is_tcc, at), unit.language.libraries },
    extra or false,
    "-o",
    at .. unit.outputs[1],
  }
end

--- Tells whether a unit's depfiles, with its check if it has one, show all that it depends on.
---@param unit kiln.Unit
---@return boolean
function M.has_depfiles(unit)
  -- If the flags name more sources, each would overwrite the depfile of the one before.
  if unit.flags.has_sources or unit.folder or unit.is_tcc then return false end
  if not link_depfile(unit) then return false end
  if unit.language.is_assembly then return false end -- No depfile lists what an assembler reads.
  -- Only a check shows the files of flags that may have side outputs, and these plans have none.
  local lacks_check = unit.language.required_flags or unit.request.output == "static"
  return not (unit.has_side_outputs and lacks_check)
end

--- Gives the step that compiles and links a unit.
---@param unit kiln.Unit
---@param extra? table flags that a shortcut adds
---@return kiln.Step
function M.step(unit, extra)
  -- tcc's depfile would leave out the system's headers and libraries.
  if unit.is_tcc then return command_line(unit, unit.has_text and { unit.source }, "") end
  local depfile_flags = not unit.depfile and { "-MD", "-MF", "kernel.d" }
  local source = unit.has_text and { depfile_flags, unit.source }
  local step = command_line(unit, source, "", extra)
  if M.has_depfiles(unit) then
    local links = M.links(unit.request)
    step.depfile = { unit.has_text and depfile_flags and "kernel.d", links and LINK_DEPFILE }
  end
  return step
end

--- Gives the step that compiles a unit's source into an object.
---@param unit kiln.Unit
---@param object string the object's name
---@param extra table more flags
---@return kiln.Step
function M.compile_step(unit, object, extra)
  local headers = unit.header_flags and unit.header_flags "" or false
  local command = { unit.compiler, unit.common, headers, unit.preprocessor, unit.flags.list, extra }
  return { command, unit.path_map or false, "-c", unit.source, "-o", object }
end

--- Gives the step that links a unit whose source has been compiled already.
---@param unit kiln.Unit
---@param object string the name of the source's object
---@param extra? table more flags
---@return kiln.Step
function M.link_step(unit, object, extra)
  return command_line(unit, { object }, "", extra)
end

--- Gives a unit that makes a library of a source with the default name, and links nothing more.
---@param unit kiln.Unit
---@param own_flags string[] the words of the compiler's own flags that are not for linking
---@param flags string[] likewise for the request's `flags`
---@return kiln.Unit
function M.without_linking(unit, own_flags, flags)
  local request = unit.request
  local compiler = { unpack(unit.compiler, 1, #unit.compiler - #unit.own_flags.list) }
  return setmetatable({
    request = { output = "shared", defaults = request.defaults, openmp = request.openmp },
    compiler = table.move(own_flags, 1, #own_flags, #compiler + 1, compiler),
    own_flags = flag_reader.read(own_flags, request.cwd),
    flags = flag_reader.read(flags, request.cwd),
    outputs = { names.DEFAULT .. SUFFIXES.shared },
    object_names = {},
  }, { __index = unit.shared })
end

--- Tells whether a unit's command has inputs after its source.
---@param unit kiln.Unit
---@return boolean
local function has_more_inputs(unit)
  if flag_reader.find(unit.flags.driver, { [""] = true }) then return true end
  if not M.links(unit.request) then return false end
  for _, item in ipairs(unit.request.libs or NONE) do
    if sources.is_library_file(item) then return true end
  end
  return unit.object_names[1] ~= nil
end

--- Gives the arguments for a source whose name may not show its language. `-x none` keeps that
--- language from later inputs, but a current clang warns of it if there are none.
---@param unit kiln.Unit
---@param path string
---@return table
local function with_language(unit, path)
  return { "-x", unit.language.x_name, path, has_more_inputs(unit) and { "-x", "none" } }
end

--- Gives the steps that compile a source as if it were in `unit.folder`. No flag sets the folder of
--- the source alone, but a compiler takes its standard input for a file in the current folder. So
--- the compiler runs in that folder, and xargs puts the scratch folder's path into its command.
---@param unit kiln.Unit
---@return kiln.Step[]
local function steps_in_folder(unit)
  local source = with_language(unit, "-")
  local with_scratch = { "xargs", "-a", SCRATCH, "-d", "\n", "-I", SCRATCH }
  -- By itself, env would take a compiler with "=" in its path for a variable.
  local in_folder = { "env", "-C", unit.folder, "nice", "-n", 0 }
  return {
    -- Behind xargs, a missing compiler would look like a compile error.
    { unit.compiler, "--version", stdout = "kiln-version" },
    { "pwd", "-P", stdout = SCRATCH },
    { with_scratch, in_folder, command_line(unit, source, SCRATCH .. "/"), stdin = unit.source },
    unit.last_step,
  }
end

--- Makes __FILE__ relative if the request's `file` is.
---@param unit kiln.Unit
local function keep_paths_relative(unit)
  if unit.is_tcc or not unit.request.file then return end
  local checkouts = require "kiln.plugins.lib.source.checkouts"
  local folder, flag = checkouts.relative_paths(unit.request, unit.own_flags, unit.flags)
  unit.relative_to = folder
  table.insert(unit.common, flag or false)
end

--- Gives the files to stage for a unit.
---@param unit kiln.Unit
---@param text? string the source
---@return table<string, string|kiln.File>
function M.files(unit, text)
  local files = {} ---@type table<string, string|kiln.File>
  files[unit.source] = text
  for name, file in pairs(unit.objects) do
    files[name] = file
  end
  return files
end

--- Gives the `side_outputs` of a unit's plan, if it needs any.
---@param unit kiln.Unit
---@param text? string the staged source
---@return kiln.SideOutputs?
function M.side_outputs(unit, text)
  if not unit.has_side_outputs then return nil end
  local except = { not unit.depfile and "kernel.d", link_depfile(unit) }
  return require(SIDE_OUTPUTS).of(text, except, unit.own_flags, unit.flags)
end

--- Lists the folders where a new header or library could shadow one that is in use.
---@param unit kiln.Unit
---@return table folders nested lists
function M.search(unit)
  local request = unit.request
  local folders = {
    SYSTEM_SEARCH,
    { unit.own_flags.folders, unit.flags.folders },
    request.include_dirs or NONE,
    request.lib_dirs or NONE,
  }
  for _, name in ipairs(SEARCH_VARIABLES) do
    local value = (request.env or NONE)[name] or os.getenv(name)
    for folder in (value and value .. ":" or ""):gmatch "([^:]*):" do
      folders[#folders + 1] = folder
    end
  end
  return folders
end

--- Makes the unit that requests with the same options share.
---@param language kiln.Language
---@param request kiln.Request
---@param flags kiln.Flags the request's `flags`
---@param folder string? where the source must be compiled
---@return kiln.Unit
local function new_unit(language, request, flags, folder)
  local compiler, own_flags = M.compiler(language, request, true)
  local function has_any(set)
    return (flag_reader.find(flags.driver, set) or flag_reader.find(own_flags.driver, set)) ~= nil
  end
  local is_inspected = records_folder(flags) or records_folder(own_flags)
  local has_flags = flags.list[1] or own_flags.list[1]
  -- Assembly names files by relative paths, as a flag may.
  local has_side_outputs = language.is_assembly
    or has_flags and require(SIDE_OUTPUTS).are_needed(own_flags, flags)
    or false
  local unit = {
    language = language,
    request = request,
    flags = flags,
    compiler = compiler,
    own_flags = own_flags,
    is_tcc = is_tcc(compiler, own_flags),
    common = {
      request.defaults and { OPTIMISED, language.standard },
      isa_flags(request, flags),
      "-fPIC",
      M.FOR_GCC,
      request.openmp and "-fopenmp" or false,
      language.required_flags or false,
    },
    preprocessor = {
      each_with("-I", request.include_dirs),
      define_flags(request),
    },
    source = language.source,
    folder = folder,
    has_text = (request.source or request.file) ~= nil,
    outputs = { names.DEFAULT .. SUFFIXES[request.output] },
    env = M.variables(is_inspected or has_side_outputs),
    has_side_outputs = has_side_outputs,
    is_inspected = is_inspected,
    has_debug_info = is_inspected and names.asks_for_debug_info(own_flags.list, flags.list),
    has_coverage = has_any(COVERAGE),
    splits_dwarf = has_any { ["-gsplit-dwarf"] = true },
    has_path_maps = has_any(PATH_MAPS),
  }
  keep_paths_relative(unit)
  unit.shared = unit
  unit.inherited = { __index = unit }
  if flag_reader.find(flags.driver, NAMES_LANGUAGE) then
    kiln.fail("usage", "-x has no effect: the backend sets the language")
  end
  if unit.is_tcc and request.openmp then kiln.fail("usage", "tcc does not have OpenMP") end
  unit.object_names, unit.objects = sources.objects(request)
  if request.output == "static" then unit.objects = {} end -- The archiver's step stages them.
  if M.links(request) then sources.stage_libraries(request, unit.objects) end
  if request.headers then require("kiln.plugins.lib.cc.headers").add_to(unit) end
  if request.libs or request.objects or has_flags then
    local statics = require "kiln.plugins.lib.statics"
    unit.last_step = statics.step(request, unit.outputs[1], own_flags, flags)
  end
  function unit.search()
    return M.search(unit)
  end
  return unit
end

-- Requests that differ only in these options have the same unit.
local NOT_IN_COMMAND = { source = true, name = true, functions = true, priority = true }

--- Compares two plain tables by their contents. Any other pair of values counts as unequal.
---@param a any
---@param b any
---@param ignored table<string, true> keys of the outer tables that may differ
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
  return flag_reader.read(request.flags or NONE, request.cwd, true)
end

local last ---@type kiln.Unit? the shared unit that was made last
local last_compiler ---@type string? the value of CC, or its like, when `last` was made
local last_edits ---@type string? the value of CCC_OVERRIDE_OPTIONS when `last` was made

--- Tells whether a request has the same compiler and options as the last unit.
---@param language kiln.Language
---@param request kiln.Request
---@return boolean
local function is_like_last(language, request)
  return last ~= nil
    and language == last.language
    and os.getenv(language.compiler_variable) == last_compiler
    and are_equal(request, last.request, NOT_IN_COMMAND)
    and (
      not request.file or kiln.has_relative_file(request) == kiln.has_relative_file(last.request)
    )
end

--- Gives a request's compiler and flags. They are not parsed again if it has just been planned.
---@param language kiln.Language
---@param request kiln.Request
---@return { compiler: string[], own_flags: kiln.Flags, flags: kiln.Flags }
function M.command(language, request)
  if last and is_like_last(language, request) then return last end
  local compiler, own_flags = M.compiler(language, request)
  return { compiler = compiler, own_flags = own_flags, flags = read_flags(request) }
end

--- Tells whether a request links to artifacts. An artifact is verified only when its path is taken,
--- so such a request cannot reuse a unit.
---@param request kiln.Request
---@return boolean
local function links_artifacts(request)
  for _, item in ipairs(request.libs or NONE) do
    if type(item) ~= "string" then return true end
  end
  return false
end

--- Gives a request's shared unit. The last one is reused while all that it came from is the same.
---@param language kiln.Language
---@param request kiln.Request
---@param text string? the source
---@param folder string? where the source must be compiled, to find what it includes
---@return kiln.Unit
local function shared_unit(language, request, text, folder)
  local edits = os.getenv "CCC_OVERRIDE_OPTIONS"
  if
    last
    and edits == last_edits
    and folder == last.folder
    and last.has_text == (text ~= nil)
    and is_like_last(language, request)
    and not links_artifacts(request)
    and not (request.headers and last.has_debug_info) -- Each request keeps its own copies.
    and not last.own_flags.depends_on_files
    and (not last.flags.depends_on_files or are_equal(read_flags(request), last.flags, NONE))
  then
    return last
  end
  last = new_unit(language, request, read_flags(request), folder)
  last_compiler = os.getenv(language.compiler_variable)
  last_edits = edits
  return last
end

--- Gives the flags that make debug information, and clang's coverage, name a source's real file.
--- A debugger seeks a .dwo in the compiler's folder, so that must then be the caller's.
---@param shared kiln.Unit
---@param source string the staged file's name
---@param path string
---@return string[]
local function path_map(shared, source, path)
  local map = ("-prefix-map=%s=%s"):format(source, path)
  local flags = { (shared.has_coverage and "-ffile" or "-fdebug") .. map }
  local folder = shared.splits_dwarf and shared.request.cwd
  if folder and not folder:find "=" then
    table.insert(flags, "-fdebug-prefix-map=/proc/self/cwd=" .. folder)
  end
  return flags
end

--- Tells whether the compiler reads the request's `file` itself. It does if the source needs its
--- folder, while side outputs need the compiler to run in the scratch folder.
---@param unit kiln.Unit
---@return boolean
function M.is_in_place(unit)
  return unit.folder ~= nil and unit.has_side_outputs
end

---@param unit kiln.Unit one that `M.is_in_place`, whose staged source is the file's own text
---@return kiln.Step[]
local function steps_in_place(unit)
  local file = unit.request.file
  local check = sources.unchanged_step(file, unit.source)
  local source = with_language(unit, file)
  return { check, command_line(unit, source, ""), check, unit.last_step }
end

---@param unit kiln.Unit
---@return kiln.Step[]
local function compiler_steps(unit)
  if M.is_in_place(unit) then return steps_in_place(unit) end
  if unit.folder then return steps_in_folder(unit) end
  local renames = unit.depfile
    and require(SIDE_OUTPUTS).depfile_step(unit.depfile, unit.source, unit.request.file)
  if renames and unit.language.is_assembly then -- Only preprocessed assembly gets a depfile.
    renames.status = "kiln-sed.status"
    renames.stderr = "kiln-sed.log"
  end
  return { M.step(unit), renames or false, unit.last_step }
end

--- Lists the steps that make a unit's output.
---@param unit kiln.Unit
---@return kiln.Step[]
function M.steps(unit)
  local steps = compiler_steps(unit)
  if unit.is_tcc and unit.request.output == "shared" then
    steps[#steps + 1] = require("kiln.plugins.lib.cc.tcc").stack_step(unit.outputs[1])
  end
  return steps
end

local NAMED_MAX = 1000
local named = {} ---@type table<string, kiln.Unit> recent units of `named_from`, by their outputs
local named_count = 0
local named_from ---@type kiln.Unit?

--- Keeps a unit for later requests of its name, since encoding steps takes a third of a cache hit.
---@param unit kiln.Unit
local function remember(unit)
  named_count = named_count + 1
  if named_count > NAMED_MAX or unit.shared ~= named_from then
    named_from = unit.shared
    named = {}
    named_count = 1
  end
  named[unit.outputs[1]] = unit
end

--- Adds names to a shared unit.
---@param shared kiln.Unit
---@param source string the staged file's name
---@param output string
---@param real_path? string
---@return kiln.Unit
local function named_unit(shared, source, output, real_path)
  local unit = named[output]
  if unit and unit.shared == shared and unit.source == source and unit.real_path == real_path then
    return unit
  end
  unit = setmetatable({ source = source, outputs = { output } }, shared.inherited)
  unit.real_path = real_path
  if shared.has_side_outputs and shared.has_text then
    local depfile = require(SIDE_OUTPUTS).depfile
    unit.depfile = depfile(shared.flags, output) or depfile(shared.own_flags, output)
  end
  unit.path_map = real_path and path_map(shared, source, real_path)
  if shared.last_step then
    unit.last_step = require("kiln.plugins.lib.statics").rebinding(output)
  end
  unit.steps = kiln.steps(M.steps(unit))
  remember(unit)
  return unit
end

--- Gives the suffix for a staged source. It is the file's own, if that means the same language.
---@param language kiln.Language
---@param file? string
---@return string
local function suffix_of(language, file)
  local own = file and language.x_name == "c++" and file:match "%.[^./]*$"
  return CPP_SUFFIXES[own] and own --[[@as string]] or language.source:sub(#names.DEFAULT + 1)
end

--- Lets debuggers and coverage tools find a source. A flag renames the staged file where it can,
--- because a #line would also change __FILE__ and diagnostics. gcov follows only a #line.
---@param shared kiln.Unit
---@param request kiln.Request
---@param text string
---@param name string the source's name
---@return string text
---@return string? real_path the file to name in place of the staged one, by a flag
local function locate(shared, request, text, name)
  local path = request.file
  if not path then
    text = names.keep_parts(request, text)
    path = names.keep(request, name, text)
  end
  if not path then return text end
  local can_map = not (shared.is_tcc or shared.folder or path:find "[=%c]")
  if request.file then return text, can_map and not shared.has_path_maps and path or nil end
  if shared.has_coverage or not can_map then text = sources.placed(path, text) end
  return text, can_map and path or nil
end

--- Gives the unit for a request.
---@param language kiln.Language
---@param request kiln.Request
---@param text string? the source
---@param folder string? where the source must be compiled, to find what it includes
---@param original string? the text of a `file` as it was read, which has been scanned already
---@return kiln.Unit
---@return string? text the source to stage
function M.of(language, request, text, folder, original)
  local shared = shared_unit(language, request, text, folder)
  local stem, output_stem = names.stems(request, shared.is_inspected)
  local name = stem .. suffix_of(language, request.file)
  local source = name
  local real_path
  if text and (shared.has_debug_info or shared.has_coverage) then
    text, real_path = locate(shared, request, text, name)
  end
  -- A quoted include would find the staged file before the user's own of that name.
  local may_clash = not original or includes.may_include(original, name)
  if text and may_clash and includes.may_include(text, name) then
    source = "kiln-" .. name
    local lacks_name = not (request.file or real_path or stem == names.DEFAULT)
    if lacks_name and not text:find "^#line" then text = sources.placed(name, text) end
  end
  return named_unit(shared, source, output_stem .. SUFFIXES[request.output], real_path), text
end

return M
