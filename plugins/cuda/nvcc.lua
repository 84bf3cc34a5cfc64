-- Writes the plans that run nvcc. nvcc pastes its arguments into shell commands with little
-- quoting, so every word is first checked for characters that the shell would act on.
local checkouts = require "kiln.plugins.lib.source.checkouts"
local common = require "kiln.plugins.lib.gpu.common"
local kiln = require "kiln"
local linking = require "kiln.plugins.lib.gpu.linking"
local nvcc_flags = require "kiln.plugins.lib.flags.nvcc"
local sources = require "kiln.plugins.lib.source"
local statics = require "kiln.plugins.lib.statics"
local symbols = require "kiln.plugins.lib.gpu.symbols"

local M = {}

local LINKED = "kiln-toolkit"
local PART = "kiln-part.fatbin" -- the source's own code, on its way to a link of device code
-- With LTO, nvlink is also given an empty object. If none of its IR is in a host's object, it
-- cannot link cudadevrt, and beside code that is not IR it silently drops the IR's kernels.
local EMPTY = { source = "kiln-empty.cu", object = "kiln-empty.o", depfile = "kiln-empty.d" }
local REPORTS_LINK = { "-Xnvlink", "--verbose" }
-- Each output has its file's suffix, whether the host's linker makes it, and its flags.
local OUTPUTS = {
  cubin = { suffix = ".cubin", "-cubin" },
  ptx = { suffix = ".ptx", "-ptx" },
  ltoir = { suffix = ".ltoir", "-ltoir" },
  fatbin = { suffix = ".fatbin", "-fatbin" },
  object = { suffix = ".o", "-c" },
  shared = { suffix = ".so", links = true, "-shared", "-Xlinker", "-Bsymbolic" },
  executable = { suffix = "", links = true },
}
local HOST_FLAGS = { "-Xcompiler", "-fPIC", "-Xcompiler", "-fno-gnu-unique" }

-- nvcc puts paths and macros in double quotes, splitting them at commas, and leaves the rest bare.
local UNSAFE_QUOTED = "[%c$`\"'\\,]"
local UNSAFE_BARE = "[%c$`\"'\\;&|<>(){}*?~#]"
local TAKES_QUOTED =
  { ["-I"] = true, ["-L"] = true, ["-D"] = true, ["-isystem"] = true, ["-include"] = true }

--- Raises an error for any flag that the shell behind nvcc would misread.
---@param words string[]
local function check_flags(words)
  for i, word in ipairs(words) do
    local before = words[i - 1] or ""
    local is_passed_on = before:find "^%-X[^=]*$" or before:find "^%-%-[%a-]*options$"
    -- After an option that may take a value, "-D..." could be that value and no macro.
    local is_option = not before:find "^%-[^=]*$"
      or before:find "^%-[ILDUO]."
      or before:find "^%-[gGw]$"
    local is_quoted = not is_passed_on
      and (TAKES_QUOTED[before] or is_option and word:find "^%-[ILD]")
    common.reject_unsafe({ word }, is_quoted and UNSAFE_QUOTED or UNSAFE_BARE, "nvcc")
    if word:find "^%-optf" or word:find "^%-%-options%-file" then
      kiln.fail("usage", "nvcc would read %s unchecked: name the file as @FILE", word)
    end
  end
end

--- Turns gcc's link flags into nvcc's, and adds the quotes that nvcc leaves out.
---@param words table nested lists
---@param into string[] the list to append to, which is returned
---@return string[]
local function link_flags(words, into)
  for _, word in ipairs(words) do
    if type(word) == "table" then
      link_flags(word, into)
    else
      common.reject_unsafe({ word }, word:find "^%-l" and "[^%w_+.:-]" or UNSAFE_QUOTED, "nvcc")
      local is_passed_on = into[#into] == "-Xlinker"
      if word:find "^/.*%.so%.[%d.]+$" and not is_passed_on then -- nvcc knows no such suffix.
        into[#into + 1] = "-Xlinker"
        is_passed_on = true
      end
      local needs_quotes = is_passed_on and word:find "^/"
      into[#into + 1] = needs_quotes and '"' .. word .. '"' or word
    end
  end
  return into
end

--- Gives the flags that make code for each architecture.
---@param archs string[]
---@param kind? string "sm" or "lto" for only that kind of code; by default there is PTX too
---@return string[]
local function gencode_flags(archs, kind)
  local flags = {}
  for i, arch in ipairs(archs) do
    local number = arch:match "_(.*)"
    local code = arch:find "^sm" and "[sm_@,compute_@]" or "compute_@"
    if kind then code = kind .. "_@" end
    flags[i] = ("-gencode=arch=compute_@,code=" .. code):gsub("@", number)
  end
  return flags
end

--- Gives a target with a virtual architecture for later GPUs to run, if its fatbin needs one.
--- The PTX of an "a" form runs on no other GPU, and that of an "f" form only in its family.
--- A link keeps no PTX.
---@param unit kiln.GpuUnit
---@param request kiln.Request
---@param target kiln.GpuTarget
---@return kiln.GpuTarget?
function M.portable_target(unit, request, target)
  local has_fatbin = target.output == "fatbin" or common.is_host_code(target.output)
  if not has_fatbin or unit.is_linked or request.lto then return nil end
  local lowest = math.huge
  for _, arch in ipairs(target.archs) do
    local number = tonumber(arch:match "^sm_(%d+)[af]$" or "")
    if not number then return nil end
    lowest = math.min(lowest, number)
  end
  if not (request.source or request.file) then return nil end
  return { archs = target.archs, output = target.output, portable_arch = "compute_" .. lowest }
end

--- Gives the flags for a target's architectures. With -v, ptxas reports each kernel's usage.
---@param target kiln.GpuTarget
---@param lto boolean?
---@return table
local function target_flags(target, lto)
  local output = target.output
  local first = "-arch=" .. target.archs[1]
  if output == "ptx" then return { first } end
  if output == "ltoir" then return { first, "-dlto" } end
  if output == "cubin" then return { first, "--ptxas-options=-v" } end
  if not lto then return { gencode_flags(target.archs), "--ptxas-options=-v" } end
  if output == "object" then return { gencode_flags(target.archs, "lto"), "-rdc=true" } end
  if target.archs[2] then kiln.fail("usage", "cuda: with 'lto', nvcc links for one arch") end
  return { first, "-dlto" }
end

---@param toolkit kiln.Toolkit
---@param request kiln.Request
---@param objects string[]
---@param depfile string
---@return table
local function linker_arguments(toolkit, request, objects, depfile)
  local words = { objects, sources.library_flags(request), "-L" .. toolkit.home .. "/lib" }
  return { link_flags(words, {}), "-Xlinker", "--dependency-file=" .. depfile }
end

--- Copies a list of steps, and adds some more.
---@param steps kiln.Step[]?
---@param ... kiln.Step?
---@return kiln.Step[]
local function followed_by(steps, ...)
  local list = { unpack(steps or {}) }
  for i = 1, select("#", ...) do
    list[#list + 1] = select(i, ...)
  end
  return list
end

--- Gives nvcc's arguments for the inputs of a link of device code.
---@param names string[]
---@param request kiln.Request
---@return table
local function device_inputs(names, request)
  common.reject_unsafe(names, UNSAFE_QUOTED, "nvcc")
  local words = {}
  for i, name in ipairs(names) do
    if name:find "%.ltoir$" and not request.lto then
      kiln.fail("usage", "cuda: linking %s needs lto = true", name)
    end
    -- nvcc would wrap a cubin in a host's object, and label it as code for every architecture.
    words[i] = name:find "%.cubin$" and { "-Xnvlink", '"' .. name .. '"' } or name
  end
  return words
end

--- Gives the steps that link the source's code, which the compile has left in the output's place,
--- with the request's other inputs.
---@param command table nvcc and the request's flags
---@param toolkit kiln.Toolkit
---@param request kiln.Request
---@param target kiln.GpuTarget
---@param inputs kiln.GpuInputs
---@param file string the output's name
---@return kiln.Step[]
local function device_link(command, toolkit, request, target, inputs, file)
  for _, arch in ipairs(target.archs) do
    if arch:find "^compute" then
      kiln.fail("usage", "cuda: a link makes no PTX, so needs an arch such as sm_90, not %s", arch)
    end
  end
  local link = {
    { command, "-dlink", "-" .. target.output, gencode_flags(target.archs, "sm") },
    { request.lto and { "-dlto", "-Xnvlink", "-Xptxas=-v", EMPTY.object } or false },
    link_flags({ "-L" .. toolkit.home .. "/lib" }, {}),
    -- Otherwise nvlink may drop an object's kernels, if the object's host code launches none.
    { "-Xnvlink", "--ignore-host-info", PART, device_inputs(inputs.names, request), "-o", file },
  }
  -- The report of a failed link would bury its error under cudadevrt's kernels, so a silent link
  -- goes first. With LTO, that is neither needed nor cheap.
  local silent = not request.lto and { link, "-Xnvlink", "--disable-warnings" } or nil
  return followed_by({ { "mv", file, PART } }, inputs.check, silent, { link, REPORTS_LINK })
end

--- Lists the files in a link of host code that only nvlink reads, and so no depfile names.
---@param objects string[]
---@return string[]?
local function device_files(objects)
  local paths = {}
  for _, name in ipairs(objects) do
    local is_for_device = name:find "%.cubin$" or name:find "%.fatbin$" or name:find "%.ptx$"
    if name:find "^/" and (is_for_device or name:find "%.ltoir$") then table.insert(paths, name) end
  end
  return paths[1] and paths or nil
end

--- Gives the steps that lay out a toolkit of symbolic links, if nvcc needs one for LTO. nvlink
--- wants nvvm/lib64/libnvvm.so beside nvcc's folder, and NVIDIA's wheels keep that library
--- elsewhere.
---@param toolkit kiln.Toolkit
---@return kiln.Step[]? steps that make the toolkit in the folder LINKED
local function linked_toolkit(toolkit)
  local home = toolkit.home
  local library = home .. "/lib/libnvvm.so.4"
  if kiln.files.kind(home .. "/nvvm/lib64") or not kiln.files.kind(library) then return nil end
  return {
    { "mkdir", "-p", LINKED .. "/nvvm/lib64" },
    { "cp", "-Rs", home .. "/bin", home .. "/nvvm", LINKED },
    { "ln", "-s", home .. "/include", home .. "/lib", LINKED },
    { "ln", "-s", library, LINKED .. "/nvvm/lib64/libnvvm.so" },
  }
end

---@param unit kiln.GpuUnit
---@param words string[] the request's flags
---@param request kiln.Request
---@param target kiln.GpuTarget
---@return table
local function compiler_arguments(unit, words, request, target)
  common.reject_unsafe(unit.folders, UNSAFE_QUOTED, "nvcc")
  check_flags(words)
  local output = OUTPUTS[target.output]
  local code = unit.is_linked
      and { "-fatbin", "-rdc=true", gencode_flags(target.archs, request.lto and "lto" or "sm") }
    or { unpack(output) }
  return {
    { code, unit.is_linked and "--ptxas-options=-v" or target_flags(target, request.lto) },
    target.portable_arch and gencode_flags { target.portable_arch } or false,
    output.links and unit.has_rdc_flag and REPORTS_LINK or false,
    common.is_host_code(target.output) and { request.defaults and "-O3", HOST_FLAGS },
    { common.prefixed("-I", unit.folders), words, "-o", unit.stem .. output.suffix },
  }
end

--- Lets other checkouts share a cubin or PTX whose `file` is relative. Other outputs may be
--- compressed, which would hide a path from kiln.
---@param unit kiln.GpuUnit
---@param request kiln.Request
---@param target kiln.GpuTarget
---@return string[]? flags that make __FILE__ relative
---@return function? checkout the plan's
local function sharing(unit, request, target)
  if target.output ~= "cubin" and target.output ~= "ptx" or unit.is_linked then return nil end
  local folder, flag = checkouts.relative_paths(request, unit.flags)
  if not folder or folder:find(UNSAFE_BARE) or folder:find "[%s,[]" then return nil end
  local function checkout()
    if unit.names_cwd or checkouts.is_data(folder, request, nil, unit.flags.driver) then
      return nil
    end
    return { folder = folder }
  end
  return { "-Xcompiler", flag }, checkout
end

--- Gives the plan for a request. Writing a depfile takes nvcc as long again as the compile, so the
--- plan has a fast path without one, which is taken wherever steps are traced.
---@param program string the path of nvcc
---@param flags table the flags that NVRTC would take too
---@param toolkit kiln.Toolkit
---@param given kiln.GpuUnit
---@param request kiln.Request
---@param target kiln.GpuTarget
---@return kiln.Plan
function M.plan(program, flags, toolkit, given, request, target)
  local output = OUTPUTS[target.output]
  local file = given.stem .. output.suffix
  local for_link = given.is_linked and { PART, EMPTY.object, EMPTY.depfile }
  local own_files = { LINKED, symbols.NVCC_FOLDER, for_link }
  local unit, side = common.with_side_outputs(given, request, own_files)
  local query = symbols.nvcc_query(unit, target.output)
  local words = unit.flags.list
  -- The plan has a step of its own for each phase.
  if unit.is_linked then words = nvcc_flags.without_phases(nvcc_flags.parse(words)) end
  local source = (request.source or request.file or unit.is_linked) and unit.source
  local inputs = linking.inputs(unit, request, toolkit.libraries, "cudadevrt")
  local prepare ---@type kiln.Step[]?
  if (output.links or unit.is_linked) and request.lto and program == toolkit.nvcc then
    prepare = linked_toolkit(toolkit)
  end
  if prepare then program = LINKED .. "/bin/nvcc" end
  local files = inputs.staged --[[@as table]]
  files[unit.source] = source and common.staged_text(unit, nil, query.text) or nil
  local relative_paths, checkout = sharing(unit, request, target)
  local depfiles = {
    source and side.prefix .. "kernel.d" or false,
    output.links and side.prefix .. "link.d",
  }
  local step = {
    { program, flags, relative_paths or false, compiler_arguments(unit, words, request, target) },
    query.flags or false,
    { source, output.links and linker_arguments(toolkit, request, inputs.names, depfiles[2]) },
  }
  local with_depfiles = { step, source and { "-MD", "-MF", depfiles[1] }, depfile = depfiles }
  local command = { program, flags, words }
  if unit.is_linked and request.lto then
    files[EMPTY.source] = ""
    local compile = { command, "-dc", gencode_flags(target.archs, "lto"), EMPTY.source }
    prepare = followed_by(prepare, compile)
  end
  local link = unit.is_linked and device_link(command, toolkit, request, target, inputs, file)
    or { statics.step(request, file, unit.flags) }
  local function steps_with(compile)
    return followed_by(prepare, query.before, compile, query.after, side.step, unpack(link))
  end
  return {
    files = files,
    steps = steps_with(side.has_depfile and step or with_depfiles),
    outputs = { file, query.output },
    env = common.VARIABLES,
    inputs = inputs.paths or device_files(inputs.names),
    checkout = checkout,
    search = { unit.folders, unit.flags.folders, request.lib_dirs },
    side_outputs = side.field,
    shortcut = function()
      return { steps = steps_with(step), needs_watching = true, fails_alike = true }
    end,
  }
end

return M
