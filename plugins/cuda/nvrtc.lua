-- Writes the plans that build CUDA device code with NVRTC, in the warm worker of
-- plugins/lib/gpu/rtc_worker.lua. Sources that begin with the same includes get a worker of their
-- own, which holds those includes as a precompiled header.
local common = require "kiln.plugins.lib.gpu.common"
local kiln = require "kiln"
local prefix = require "kiln.plugins.lib.source.prefix"

local M = {}

local KINDS = { cubin = "CUBIN", ptx = "PTX", ltoir = "LTOIR" }
local WARM_UP = "__global__ void kiln_warm_up_(float *x) { x[threadIdx.x] *= 2; }"
local SOURCE = common.STAGED .. ".cu"
-- A template that the header instantiated early would miss the overloads that the source adds.
local HEADER_OPTIONS = { "--pch-messages=false", "--instantiate-templates-in-pch=false" }
local END_OF_HEADER = "\n#pragma nv_hdrstop\n"

--- Gives the #line that keeps the file name and line numbers of what follows an include.
---@param unit kiln.GpuUnit
---@param include kiln.Include
---@return string
local function line_after(unit, include)
  local lines = 0
  for newline in unit.text:gmatch "()\n" do
    if newline > include.to then break end
    lines = lines + 1
  end
  local file = unit.text:match '^#line 1 "[^\n]*"\n'
  local line = file and lines or lines + 1
  return ("%s#line %d\n"):format(file or unit.origin, line)
end

--- Splits a source into the includes to precompile and the rest. Each header costs a worker, so
--- only includes that are in demand are split off. NVRTC precompiles nothing that follows a #line.
---@param unit kiln.GpuUnit
---@param options table
---@return string? opening nil if no header is worth building
---@return kiln.Piece[]? whole the text to compile, which begins with `opening`
local function split_header(unit, options)
  local includes = prefix.leading_includes(unit.text)
  if not includes[1] then return nil end
  local length = prefix.shared_length(includes, unit.text, { unit.macros, options })
  if length == 0 then return nil end
  local opening = unit.macros .. prefix.directives(includes, length) .. END_OF_HEADER
  local last = includes[length]
  return opening, { opening, line_after(unit, last), { unit.text, last.to + 1 }, unit.checks }
end

--- Gives the command of a worker. NVRTC's own cache is off, because it would start the driver,
--- whose threads do not survive a fork.
---@param toolkit kiln.Toolkit
---@param warm_up string the source that the worker compiles first
---@param options table
---@return table
local function worker(toolkit, warm_up, options)
  local script = common.RTC_WORKER
  return { kiln.program, "run", script, "nvrtc", toolkit.nvrtc, warm_up, "--no-cache", options }
end

--- Gives the fast path: the job without its depfile, and with a precompiled header if one is in
--- demand.
---@param toolkit kiln.Toolkit
---@param unit kiln.GpuUnit
---@param job table
---@param options table
---@return kiln.Shortcut
local function shortcut(toolkit, unit, job, options)
  local opening, whole = split_header(unit, options)
  if not opening then
    return { needs_watching = true, fails_alike = true, steps = { { job, warm = true } } }
  end
  return {
    needs_watching = true,
    worker = worker(toolkit, opening .. WARM_UP, { options, "--create-pch", HEADER_OPTIONS }),
    files = { [SOURCE] = whole },
    steps = { { job, HEADER_OPTIONS, warm = true } },
  }
end

--- Gives the plan for a request.
---@param toolkit kiln.Toolkit
---@param unit kiln.GpuUnit
---@param target kiln.GpuTarget
---@param flags table the flags that nvcc would take too
---@return kiln.Plan
function M.plan(toolkit, unit, target, flags)
  local output = target.output
  local arch = "-arch=" .. target.archs[1]
  local options = {
    { arch, output == "ltoir" and "-dlto", output == "cubin" and "--ptxas-options=-v" },
    flags,
    common.prefixed("-I", unit.folders),
    unit.flags.list,
    common.prefixed("-I", toolkit.headers),
  }
  local names = {}
  for i, kernel in ipairs(unit.kernels) do
    names[i] = "--name=" .. kernel.address
  end
  local file = unit.stem .. "." .. output
  local job = { KINDS[output], SOURCE, file, names, "--no-cache", options }
  return {
    worker = worker(toolkit, WARM_UP, { arch }),
    files = { [SOURCE] = common.staged_text(unit) },
    steps = { { job, "--depfile=kernel.d", warm = true, depfile = "kernel.d" } },
    outputs = { file, "names" },
    env = common.VARIABLES,
    search = { unit.folders, unit.flags.folders },
    shortcut = function()
      return shortcut(toolkit, unit, job, options)
    end,
  }
end

return M
