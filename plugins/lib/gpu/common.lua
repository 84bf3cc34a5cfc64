-- The parts of a backend that CUDA, ROCm and OpenCL share: their options, the text that they give
-- to a compiler, the choice of an architecture, and finding and loading the kernels in a binary.
local binaries = require "kiln.plugins.lib.gpu.binaries"
local checks = require "kiln.plugins.lib.gpu.checks"
local flag_reader = require "kiln.plugins.lib.flags"
local includes = require "kiln.plugins.lib.source.includes"
local kiln = require "kiln"
local names = require "kiln.plugins.lib.source.names"
local sources = require "kiln.plugins.lib.source"
local symbols = require "kiln.plugins.lib.gpu.symbols"
local types = require "kiln.plugins.lib.gpu.types"

local M = {}

--- The script of the warm worker for NVRTC and hipRTC.
M.RTC_WORKER = kiln.plugin_file "lib/gpu/rtc_worker.lua"

--- The staged source's name, without its suffix, where its own will not do. A quoted include is
--- first sought beside the staged source, so this must be a name that no user's file has.
M.STAGED = "kiln-staged-source"

--- A backend's `alias`.
M.alias = names.alias

--- The variables for a compiler's step. ccache is off, as it would hide the compiler's inputs, and
--- this PWD keeps scratch paths out of line information.
M.VARIABLES = { CCACHE_DISABLE = "1", PWD = "/proc/self/cwd" }

--- Gives the options that every GPU backend has.
---@param extra table<string, kiln.Option> the backend's own options, which are added
---@return table<string, kiln.Option>
function M.options(extra)
  local options = kiln.options(
    "cpp",
    "source",
    "file",
    "functions",
    "flags",
    "defaults",
    "defines",
    "include_dirs"
  )
  options.debug = { type = "boolean", doc = "whether to keep line information" }
  options.fast_math = { type = "boolean", doc = "whether to trade accuracy for speed" }
  for name, option in pairs(extra) do
    options[name] = option
  end
  return options
end

--- Gives the further options of a backend whose compiler also builds host code.
---@param outputs string[] the choices for `output`
---@return table<string, kiln.Option>
function M.host_options(outputs)
  local options = kiln.options("cpp", "lib_dirs", "libs", "objects")
  -- The type "functions" would reject the vendors' types, so the plan checks the signatures.
  options.functions = { type = "table", doc = "the kernels to load, with their signatures" }
  options.arch = { type = "list", doc = "architectures; by default the current device's" }
  options.compiler =
    { type = "string", doc = "the run-time library, the driver program, or a path" }
  options.relocatable = { type = "boolean", doc = "whether to leave device code for a later link" }
  options.output = { type = "string", choices = outputs }
  return options
end

--- Tells whether a request's `output` is code for the CPU, with the kernels inside it.
---@param output string?
---@return boolean
function M.is_host_code(output)
  return output == "shared" or output == "object" or output == "executable"
end

--- Lists the kernels in a request's `functions`, sorted. The functions of host code are no kernels.
---@param request kiln.Request
---@return string[]
local function kernel_names(request)
  if M.is_host_code(request.output) or not request.functions then return {} end
  return kiln.util.sorted_keys(request.functions)
end

--- One of the kernels in a request's `functions`.
---@class kiln.GpuKernel
---@field name string
---@field signature string
---@field parameters kiln.Parameter[]
---@field address string a C++ expression for its address

--- Reads a request's `functions`, and raises an error for a bad signature.
---@param request kiln.Request
---@param backend string
---@return kiln.GpuKernel[]
local function kernels_of(request, backend)
  local kernels = {}
  if not types[backend] then return kernels end
  for name, signature in pairs(request.functions or {}) do
    if type(name) ~= "string" then
      kiln.fail("usage", 'functions maps names to signatures: { scale = "void (float *)" }')
    end
    if M.is_host_code(request.output) then kiln.util.signatures.parse(name, signature) end
  end
  for i, name in ipairs(kernel_names(request)) do
    local signature = request.functions[name]
    kernels[i] = {
      name = name,
      signature = signature,
      parameters = kiln.device.parameters(name, signature, types[backend]),
      address = symbols.address(name),
    }
  end
  return kernels
end

--- A request's source, its flags, and where it looks for headers.
---@class kiln.GpuUnit
---@field macros string the request's `defines`, as directives
---@field origin string a #line that names the source
---@field source string the name to stage the source under, for a compiler that records it
---@field stem string the output's name, without its suffix
---@field text string the source, or an #include of a `file` that must be compiled where it is
---@field original? string the text of that `file` when it was submitted
---@field names_cwd boolean whether a relative `file` has the path of the caller's folder in it
---@field kernels kiln.GpuKernel[] sorted by name
---@field checks string the text to follow the source, which checks the kernels' signatures
---@field flags kiln.Flags
---@field folders string[] the folders of headers
---@field is_linked? boolean whether the output is made by a link of device code alone
---@field has_rdc_flag? boolean whether flags ask nvcc for relocatable device code

--- Writes macros as directives. As flags, nvcc and hipcc would pass them through a shell.
---@param defines table?
---@return string
local function macro_lines(defines)
  local lines = {}
  for i, define in ipairs(sources.defines(defines)) do
    local name, value = define:gsub("[\r\n]", " "):match "^([^=]*)=?(.*)$"
    local ending = value:find "\\%s*$" and "/**/" or "" -- A last backslash would continue the line.
    lines[i] = ("#define %s %s%s\n"):format(name, define:find "=" and value or 1, ending)
  end
  return table.concat(lines)
end

--- Writes an #include of a file, with whichever delimiters its path allows.
---@param path string
---@return string
local function inclusion_of(path)
  if not path:find '["%c]' then return ('#include "%s"\n'):format(path) end
  M.reject_unsafe({ path }, "[>%c]", "#include")
  return ("#include <%s>\n"):format(path)
end

--- Reads a request's source, macros, flags and folders.
---@param request kiln.Request
---@param backend string the backend's name, for errors
---@param suffix string that of the language's sources, such as ".cu"
---@param extra_folders? string[] folders of headers to search after the request's own
---@return kiln.GpuUnit
function M.unit(request, backend, suffix, extra_folders)
  local text, own_folder, original = sources.of(request, backend, true)
  -- These compilers cannot read a source as if from another folder, so they read it where it is.
  if own_folder then text = inclusion_of(request.file) end
  local folders = {}
  for _, list in ipairs { request.include_dirs or {}, extra_folders or {} } do
    for _, folder in ipairs(list) do
      folders[#folders + 1] = folder
    end
  end
  local flags = flag_reader.read(request.flags or {}, request.cwd)
  local has_debug_info = request.debug or names.asks_for_debug_info(flags.list)
  local stem, output_stem = names.stems(request, has_debug_info)
  local name = stem .. suffix
  local kept
  if has_debug_info and request.source then
    text = names.keep_parts(request, request.source)
    kept = names.keep(request, name, text)
  end
  local has_own_name = stem ~= names.DEFAULT and not includes.may_include(text or "", name)
  local kernels = kernels_of(request, backend)
  local cwd = kiln.has_relative_file(request) and request.cwd
  return {
    kernels = kernels,
    checks = checks.text(backend, kernels),
    macros = macro_lines(request.defines),
    origin = sources.placed(kept or name, ""),
    source = has_own_name and name or M.STAGED .. suffix,
    stem = output_stem,
    text = text or "",
    original = own_folder and original,
    names_cwd = original and cwd and original:find(cwd, 1, true) ~= nil or false,
    flags = flags,
    folders = folders,
  }
end

--- What a compiler driver's plan needs for the side outputs that a request's flags may ask for.
---@class kiln.GpuSideOutputs
---@field field? kiln.SideOutputs the plan's `side_outputs`
---@field has_depfile? boolean whether the flags ask for a depfile, which then replaces kiln's
---@field step? kiln.Step a step to follow the compile
---@field prefix string begins the names of the plan's own files, so that they hide no side output

--- Prepares a unit for nvcc or hipcc, whose plans can have side outputs.
---@param given kiln.GpuUnit
---@param request kiln.Request
---@param except table the files that the plan's steps write for their own use, besides depfiles
---@return kiln.GpuUnit unit with the `flags` for such a plan, and perhaps another `source`, after
---which saved temporaries are named
---@return kiln.GpuSideOutputs
function M.with_side_outputs(given, request, except)
  if not request.flags then return given, { prefix = "" } end
  local side_outputs = require "kiln.plugins.lib.side_outputs"
  local flags = flag_reader.read(request.flags, request.cwd, true)
  local unit = setmetatable({ flags = flags }, { __index = given }) --[[@as kiln.GpuUnit]]
  if not side_outputs.are_needed(flags) then return unit, { prefix = "" } end
  local name = names.DEFAULT .. unit.source:match "%.%a+$"
  if unit.stem == names.DEFAULT and not includes.may_include(unit.text, name) then
    unit.source = name
  end
  local has_text = request.source or request.file
  local depfile = has_text and side_outputs.depfile(unit.flags, unit.stem .. ".o")
  local side = {
    field = side_outputs.of(unit.text, { except, "kiln-link.d" }, unit.flags),
    prefix = "kiln-",
    has_depfile = depfile and true,
    step = depfile and side_outputs.depfile_step(depfile, unit.source, request.file) or nil,
  }
  return unit, side
end

--- Makes a plan fail if its `file` is compiled in place and has changed since it was submitted.
---@param plan kiln.Plan
---@param unit kiln.GpuUnit
---@param request kiln.Request
---@return kiln.Plan plan the same table
function M.with_source_check(plan, unit, request)
  if not unit.original then return plan end
  local copy = M.STAGED .. ".submitted"
  local check = sources.unchanged_step(request.file, copy)
  plan.files[copy] = unit.original
  plan.shortcut = nil
  table.insert(plan.steps, 1, check)
  table.insert(plan.steps, check)
  return plan
end

--- Gives the whole text for a CUDA or HIP compiler to read.
---@param unit kiln.GpuUnit
---@param before? string what the backend puts first
---@param after? string what the backend puts last
---@return string
function M.staged_text(unit, before, after)
  local pieces = { before or "", unit.macros, unit.origin, unit.text, unit.checks, after }
  return kiln.util.join(pieces)
end

--- What a request is built for, with its defaults filled in.
---@class kiln.GpuTarget
---@field archs string[]
---@field output string
---@field portable_arch? string the virtual architecture that nvcc is to add to a fatbin

--- Makes a function that works out each request's target only once, because the current device may
--- change between the build and the load.
---@param resolve fun(request: kiln.Request): kiln.GpuTarget
---@return fun(request: kiln.Request): kiln.GpuTarget
function M.targets(resolve)
  local known = setmetatable({}, { __mode = "k" })
  return function(request)
    known[request] = known[request] or resolve(request)
    return known[request]
  end
end

--- Finds the program that a request's `compiler` names.
---@param request kiln.Request
---@return string
function M.named_compiler(request)
  local name = request.compiler
  return kiln.which(name:find "/" and kiln.files.absolute(name, request.cwd) or name)
    or kiln.fail("toolchain", "the compiler %s is not found", name)
end

--- Makes a backend's `jit` field.
---@param kind string the backend's name
---@param set_device fun(request: table, device: kiln.Device) makes a request build for a device
---@return kiln.JitBackend
function M.jit(kind, set_device)
  return {
    fields = { "header", "block", "shared" },
    keywords = { "block", "shared" },
    target = function()
      return { device = kind, opaque = kind == "opencl" }
    end,
    request = function(variant)
      local request = require("kiln.plugins.lib.jit.gpu").request(kind, variant)
      if variant.device then set_device(request, variant.device) end
      return request
    end,
    load = function(artifact, variant)
      return require("kiln.plugins.lib.jit.gpu").load(artifact, variant)
    end,
  }
end

--- Makes a backend's `bundle` field. Device code needs nothing of the CPU, and host code needs all
--- that the recording CPU had.
---@param target_of fun(request: kiln.Request): kiln.GpuTarget
---@return kiln.Bundling
function M.bundle(target_of)
  return {
    cpu = function(_, request)
      if M.is_host_code(request.output) then return nil end
      return false
    end,
    target = function(request)
      return table.concat(target_of(request).archs, " ")
    end,
    ignores = { "driver" },
  }
end

--- Says how many devices a backend has, for `kiln doctor`.
---@param backend string
---@return string
function M.describe_devices(backend)
  local ok, devices = pcall(kiln.device.list, backend)
  return ok and #devices .. " devices" or "builds, but cannot run: " .. tostring(devices)
end

--- Puts a prefix, such as "-I", before each of some words.
---@param prefix string
---@param words string[]
---@return string[]
function M.prefixed(prefix, words)
  local list = {}
  for i, word in ipairs(words) do
    list[i] = prefix .. word
  end
  return list
end

--- Raises an error if a tool would misread a character in a word. nvcc and hipcc paste their
--- arguments into shell commands, and OpenCL's options are one string.
---@param words table nested lists
---@param pattern string a Lua pattern for the unsafe characters
---@param tool string the tool's name, for the error
function M.reject_unsafe(words, pattern, tool)
  for _, word in pairs(words) do
    if type(word) == "table" then
      M.reject_unsafe(word, pattern, tool)
    elseif type(word) == "string" and word:find(pattern) then
      kiln.fail("usage", "%s would misread the '%s' in %s", tool, word:match(pattern), word)
    end
  end
end

--- Gives the form of an NVIDIA architecture that has all its instructions. From Hopper on, that is
--- the form with an "a".
---@param arch string such as "sm_90"
---@return string
function M.fullest(arch)
  return arch .. (tonumber(arch:match "%d+") >= 90 and "a" or "")
end

--- Lists the architectures that a request asks for. The default, "native", is the current device's.
---@param request kiln.Request
---@param backend string
---@param example string an architecture to suggest if there is no device
---@param refine? fun(arch: string): string gives the form of the device's to build for
---@return string[]
function M.archs(request, backend, example, refine)
  local archs = { unpack(request.arch or {}) }
  archs[1] = archs[1] or "native"
  for i, arch in ipairs(archs) do
    if arch == "native" then
      local ok, device = pcall(kiln.device.current, backend)
      local format = '%s\nTo build without a device, name the architecture, as in arch = "%s"'
      if not ok then kiln.fail("device", format, device, example) end
      archs[i] = refine and refine(device.arch) or device.arch
    end
  end
  return archs
end

--- An artifact's first output, with what can be learnt from it.
---@class kiln.GpuBinary
---@field bytes string
---@field symbols table<string, string?> those of the kernels in `functions`, by their names
---@field is_relocatable? true whether its device code still needs a link

--- Reads the binary of a CUDA or ROCm request. Linked host code has nothing to tell, so it is not
--- read.
---@param artifact kiln.Artifact
---@param request kiln.Request
---@return kiln.GpuBinary
function M.read_binary(artifact, request)
  local is_linked_host_code = request.output == "shared" or request.output == "executable"
  local bytes = is_linked_host_code and "" or artifact:read()
  return {
    bytes = bytes,
    symbols = symbols.read(artifact, kernel_names(request), bytes),
    is_relocatable = binaries.is_relocatable(bytes) or nil,
  }
end

--- Tells whether a binary defines one of the kernels in `functions`, which may be only declared.
---@param binary kiln.GpuBinary
---@param metadata table the artifact's
---@param name string
---@return boolean
function M.has_kernel(binary, metadata, name)
  local usage = metadata.kernels or {}
  -- A fatbin with only PTX has no report from ptxas, and its compressed text cannot be searched.
  local is_unlisted = metadata.output == "fatbin" and not next(usage)
  return usage[name] ~= nil or is_unlisted or symbols.has_entry(binary.bytes, binary.symbols[name])
end

--- Gives the metadata of an artifact whose binary has been read.
---@alias kiln.GpuDescribe fun(artifact: kiln.Artifact, request: any, binary: kiln.GpuBinary): table

--- Makes a backend's `metadata` field.
---@param describe kiln.GpuDescribe
---@return fun(artifact: kiln.Artifact, request: kiln.Request): table
function M.metadata(describe)
  return function(artifact, request)
    return describe(artifact, request, M.read_binary(artifact, request))
  end
end

--- Loads the artifact of a CUDA or ROCm request, as a library of host code or a module of kernels.
---@param backend string the kind of device
---@param artifact kiln.Artifact
---@param request kiln.Request
---@param describe kiln.GpuDescribe
---@param image table what the driver needs to know of the binary; its `bytes` are filled in here
---@return table
function M.load(backend, artifact, request, describe, image)
  if request.output == "shared" then return kiln.library(artifact:path(), request.functions) end
  if M.is_host_code(request.output) or request.output == "ltoir" then
    local format = "the output %s cannot be loaded: use kiln.build and artifact:path()"
    kiln.fail("usage", format, request.output)
  end
  local binary = M.read_binary(artifact, request)
  if binary.is_relocatable then
    local remedy = "give it in 'objects' to a request that links it"
    kiln.fail("load", "this code is relocatable, and no driver loads that: %s", remedy)
  end
  local metadata = describe(artifact, request, binary)
  local specs = {}
  for name, signature in pairs(request.functions or {}) do
    if not M.has_kernel(binary, metadata, name) then
      kiln.fail("load", "the binary has no kernel '%s': define it, as __global__", name)
    end
    specs[name] = {
      signature = signature,
      types = types[backend],
      symbol = binary.symbols[name],
      metadata = metadata.kernels and metadata.kernels[name],
    }
  end
  image.bytes = binary.bytes
  return kiln.device.module(backend, image, specs)
end

return M
