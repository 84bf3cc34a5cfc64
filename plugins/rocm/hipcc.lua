-- Writes the plans that run hipcc. hipcc pastes its arguments into a shell command and leaves some
-- unescaped, so every word is first checked for characters that the shell would act on.
local common = require "kiln.plugins.lib.gpu.common"
local flag_reader = require "kiln.plugins.lib.flags"
local kiln = require "kiln"
local linking = require "kiln.plugins.lib.gpu.linking"
local sources = require "kiln.plugins.lib.source"
local statics = require "kiln.plugins.lib.statics"
local symbols = require "kiln.plugins.lib.gpu.symbols"

local M = {}

-- Each output has its file's suffix, whether the host's linker makes it, and its flags.
local OUTPUTS = {
  code = { suffix = ".co", "--genco" },
  object = { suffix = ".o", "-c", "-fPIC" },
  shared = { suffix = ".so", links = true, "-shared", "-fPIC", "-Wl,-Bsymbolic" },
  executable = { suffix = "", links = true },
}
local RDC_FLAGS = flag_reader.set_of "-fgpu-rdc -fcuda-rdc -fno-gpu-rdc -fno-cuda-rdc"
local RUNTIME = "#include <hip/hip_runtime.h>\n" -- what hipRTC has built in

-- hipcc escapes all its arguments for the shell, except those that match these and the one after
-- -o.
local LEFT_BARE = {
  "%.a$",
  "%.lo$",
  "^@",
  "^%-Wl,@",
  "^%-%-offload%-arch=",
  "^%-%-amdgpu%-target=",
  "%-%-amdhsa%-code%-object%-version=",
}

--- Raises an error for any word that the shell behind hipcc would misread.
---@param words table nested lists
local function check_words(words)
  for i, word in pairs(words) do
    if type(word) == "table" then
      check_words(word)
    elseif word then
      local is_bare = words[i - 1] == "-o"
      for _, pattern in ipairs(LEFT_BARE) do
        is_bare = is_bare or word:find(pattern) ~= nil
      end
      common.reject_unsafe({ word }, is_bare and "[^%w_+=,./:@\128-\255-]" or "%c", "hipcc")
    end
  end
end

--- Tells whether some flags ask for relocatable device code.
---@param flags kiln.Flags
---@return boolean
function M.has_rdc_flag(flags)
  local last = flag_reader.find(flags.driver, RDC_FLAGS)
  return last ~= nil and not last.name:find "^%-fno"
end

--- Gives the flag that finds the lld of hipcc's own clang, where that clang has a version in its
--- name, as on Debian. The plain `lld` may be too old to read relocatable code.
---@param program string the path of hipcc
---@return string?
local function own_linker_flag(program)
  local ok, script = pcall(kiln.files.read, program .. ".pl")
  local version = ok and script:match "/clang%+%+%-(%d+)"
  local folder = version and "/usr/lib/llvm-" .. version .. "/bin"
  return folder and kiln.files.kind(folder .. "/lld") and "-B" .. folder or nil
end

--- Gives the steps that build and also declare their dependencies. A depfile covers one pass of the
--- compiler, so each architecture is preprocessed again to get its own.
---@param step table the command that builds
---@param command table the compiler and its flags
---@param target kiln.GpuTarget
---@param source string|false the staged source, unless the request only links objects
---@param prefix string begins the names of the depfiles
---@return kiln.Step[]
local function steps_with_depfiles(step, command, target, source, prefix)
  local has_text = source ~= false
  local depfiles =
    { has_text and prefix .. "kernel.d", OUTPUTS[target.output].links and prefix .. "link.d" }
  local steps = { { step, has_text and { "-MD", "-MF", depfiles[1] }, depfile = depfiles } }
  local has_more_passes = has_text and (target.output ~= "code" or target.archs[2])
  for i, arch in ipairs(has_more_passes and target.archs or {}) do
    local pass = { "--offload-arch=" .. arch, "--cuda-device-only", "-E", source }
    local depfile = prefix .. i .. ".d"
    local files = { "-o", prefix .. "device.i", "-MD", "-MF", depfile }
    steps[i + 1] = { command, pass, files, depfile = depfile }
  end
  return steps
end

--- Gives the plan for a request. Its fast path writes no depfiles, and is taken where steps are
--- traced.
---@param program string the path of hipcc
---@param flags table the flags that hipRTC would take too, before the request's own
---@param given kiln.GpuUnit
---@param request kiln.Request
---@param target kiln.GpuTarget
---@return kiln.Plan
function M.plan(program, flags, given, request, target)
  local output = OUTPUTS[target.output]
  local unit, side = common.with_side_outputs(given, request, { "kiln-device.i" })
  local is_rdc = unit.is_linked or request.relocatable or M.has_rdc_flag(unit.flags)
  local links_rdc = is_rdc and target.output ~= "object"
  flags =
    { flags, unit.flags.list, (unit.is_linked or request.relocatable) and "-fgpu-rdc" or false }
  -- hipcc links device code alone only as it compiles a source, so there may be an empty one.
  local has_text = (request.source or request.file or unit.is_linked) and true or false
  local inputs = linking.inputs(unit, request, {})
  local lists_inputs = "-Wl,--dependency-file=" .. side.prefix .. "link.d"
  local linked = {
    links_rdc and own_linker_flag(program) or false,
    output.links and { is_rdc and "--hip-link", sources.library_flags(request), lists_inputs },
  }
  check_words { flags, inputs.names, linked }
  local files = inputs.staged --[[@as table]]
  if has_text then
    files[unit.source] = common.staged_text(unit, RUNTIME, symbols.clang_query(unit.kernels))
  end
  local step = {
    { program, flags, { unpack(output) }, common.prefixed("--offload-arch=", target.archs) },
    {
      has_text and unit.source,
      (output.links or unit.is_linked) and { "-x", "none" },
      inputs.names,
      linked,
      "-o",
      unit.stem .. output.suffix,
    },
  }
  local steps = side.has_depfile and { step, side.step }
    or steps_with_depfiles(step, { program, flags }, target, has_text and unit.source, side.prefix)
  if inputs.check then table.insert(steps, 1, inputs.check) end
  local last_step = statics.step(request, unit.stem .. output.suffix, unit.flags)
  steps[#steps + 1] = last_step
  return {
    files = files,
    steps = steps,
    outputs = { unit.stem .. output.suffix },
    env = common.VARIABLES,
    inputs = inputs.paths,
    search = { unit.folders, unit.flags.folders, request.lib_dirs },
    side_outputs = side.field,
    shortcut = function()
      return {
        steps = { inputs.check or false, step, side.step or false, last_step },
        needs_watching = true,
      }
    end,
  }
end

return M
