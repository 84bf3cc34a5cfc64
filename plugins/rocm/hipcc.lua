-- Plans that run hipcc, which pastes its arguments into a shell command.
local common = require "kiln.plugins.lib.gpu.common"
local sources = require "kiln.plugins.lib.source"
local statics = require "kiln.plugins.lib.statics"

local M = {}

local SOURCE = common.STAGED .. ".hip"
local OUTPUTS = {
  code = { file = "kernel.co", "--genco" },
  object = { file = "kernel.o", "-c", "-fPIC" },
  shared = { file = "kernel.so", links = true, "-shared", "-fPIC", "-Wl,-Bsymbolic" },
  executable = { file = "kernel", links = true },
}
local RUNTIME = "#include <hip/hip_runtime.h>\n" -- what hipRTC has built in

-- hipcc escapes its arguments for the shell, all but these and the one after -o.
local LEFT_BARE = {
  "%.a$",
  "%.lo$",
  "^@",
  "^%-Wl,@",
  "^%-%-offload%-arch=",
  "^%-%-amdgpu%-target=",
  "%-%-amdhsa%-code%-object%-version=",
}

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
      common.refuse_unsafe({ word }, is_bare and "[^%w_+=,./:@\128-\255-]" or "%c", "hipcc")
    end
  end
end

--- A depfile covers one pass of the compiler, so each architecture is preprocessed for its own.
---@param step table
---@param command table
---@param target kiln.GpuTarget
---@param has_text boolean
---@return kiln.Step[]
local function declaring_steps(step, command, target, has_text)
  local depfiles = { has_text and "kernel.d", OUTPUTS[target.output].links and "link.d" }
  local steps = { { step, has_text and { "-MD", "-MF", "kernel.d" }, depfile = depfiles } }
  local has_more_passes = has_text and (target.output ~= "code" or target.archs[2])
  for i, arch in ipairs(has_more_passes and target.archs or {}) do
    local pass = { "--offload-arch=" .. arch, "--cuda-device-only", "-E", SOURCE, "-o", "device.i" }
    steps[i + 1] = { command, pass, "-MD", "-MF", i .. ".d", depfile = i .. ".d" }
  end
  return steps
end

---@param program string
---@param flags table
---@param unit kiln.GpuUnit
---@param request kiln.Request
---@param target kiln.GpuTarget
---@return kiln.Plan
function M.plan(program, flags, unit, request, target)
  common.refuse_name_expressions(request, "hipcc")
  local output, has_text = OUTPUTS[target.output], (request.source or request.file) ~= nil
  local objects, staged = sources.objects(request)
  local linked = output.links and { sources.library_flags(request), "-Wl,--dependency-file=link.d" }
  check_words { flags, objects, linked }
  local files = staged --[[@as table]]
  files[SOURCE] = has_text and RUNTIME .. common.staged_text(unit, request) or nil
  local step = {
    { program, flags, { unpack(output) }, common.prefixed("--offload-arch=", target.archs) },
    { has_text and SOURCE, output.links and { "-x", "none" }, objects, linked, "-o", output.file },
  }
  local steps = declaring_steps(step, { program, flags }, target, has_text)
  local last_step = statics.step(request, output.file, unit.flags)
  steps[#steps + 1] = last_step
  return {
    files = files,
    steps = steps,
    outputs = { output.file },
    env = common.VARIABLES,
    search = { unit.folders, unit.flags.folders, request.lib_dirs },
    shortcut = function()
      return { steps = { step, last_step }, needs_watching = true }
    end,
  }
end

return M
