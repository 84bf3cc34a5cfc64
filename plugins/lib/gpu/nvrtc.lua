-- Plans that build CUDA device code in the warm NVRTC worker.
local common = require "kiln.plugins.lib.gpu.common"
local kiln = require "kiln"
local prefix = require "kiln.plugins.lib.prefix"

local M = {}

local KINDS = { cubin = "CUBIN", ptx = "PTX", ltoir = "LTOIR" }
local WARM_UP = "__global__ void kiln_warm_up_(float *x) { x[threadIdx.x] *= 2; }"
local END_OF_HEADER = "\n#pragma nv_hdrstop\n"
local HOST_HEADERS =
  " assert complex ctype errno float inttypes limits math pthread stdarg stddef stdint stdio stdlib string time unistd "

--- NVRTC has no host compiler, and so none of its headers.
---@param text string
---@return boolean
function M.can_compile(text)
  for header in text:gmatch '#%s*include%s*[<"]([^>"]*)' do
    local is_host = not header:find "[./]"
      or header:find "^sys/"
      or HOST_HEADERS:find(" " .. header:gsub("%.h$", "") .. " ", 1, true)
    if is_host or header:find "^thrust/" or header:find "^cut[el]" then return false end
  end
  return not text:find("<<<", 1, true)
end

--- A worker of its own holds the header, so only sources that are in demand get one.
---@param unit kiln.GpuUnit
---@param options table
---@param checks string
---@return string? warm_up
---@return string? source
local function with_header(unit, options, checks)
  local includes = prefix.leading_includes(unit.text)
  local length = includes[1]
      and prefix.shared_length(includes, unit.text, { unit.preamble, options })
    or 0
  if length == 0 then return nil end
  local stop = unit.text:match("^[^\n]*\n?()", includes[length].to + 1)
  local start, lines =
    unit.text:sub(1, stop - 1), select(2, unit.text:sub(1, stop - 1):gsub("\n", ""))
  local origin = start:match '^#line 1 "[^\n]*"\n'
  local header = prefix.directives(includes, length)
  local opening = unit.preamble .. header .. END_OF_HEADER
  local resumption = ("%s#line %d\n"):format(origin or "", lines + (origin and 0 or 1))
  return opening .. WARM_UP, opening .. resumption .. unit.text:sub(stop) .. checks
end

---@param toolkit kiln.Toolkit
---@param unit kiln.GpuUnit
---@param request kiln.Request
---@param arch string
---@param flags table those that nvcc would take too
---@return kiln.Plan
function M.plan(toolkit, unit, request, arch, flags)
  local output = request.output or (arch:find "^compute" and "ptx" or "cubin")
  local file, checks = "kernel." .. output, common.signature_checks(request)
  local base =
    { "-arch=" .. arch, output == "ltoir" and "-dlto", output == "cubin" and "--ptxas-options=-v" }
  local options = {
    base,
    flags,
    common.prefixed("-I", unit.folders),
    common.prefixed("-I", toolkit.headers),
    unit.flags.list,
  }
  local program = { kiln.program, "run", common.folder .. "rtc_worker.lua", "nvrtc", toolkit.nvrtc }
  local job = {
    KINDS[output],
    "kernel.cu",
    file,
    common.prefixed("--name=", common.kernel_names(request)),
    options,
  }
  return {
    worker = { program, WARM_UP, "-arch=" .. arch },
    files = { ["kernel.cu"] = unit.preamble .. unit.text .. checks },
    steps = { { job, "--depfile=kernel.d", warm = true, depfile = "kernel.d" } },
    outputs = { file, "names" },
    search = { unit.folders, unit.flags.folders },
    shortcut = function()
      local warm_up, source = with_header(unit, options, checks)
      return {
        needs_watching = true,
        worker = warm_up and { program, warm_up, options, "--create-pch", "--pch-messages=false" },
        files = source and { ["kernel.cu"] = source },
        steps = { { job, warm_up and "--pch-messages=false", warm = true } },
      }
    end,
  }
end

return M
