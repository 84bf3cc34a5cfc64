-- Joins a GPU request's plans into a chain of fallbacks, so that kiln builds whatever the vendor's
-- compiler driver builds. Only the compilers can tell what they accept, so each is simply tried:
--
--   1. the run-time compiler, which is quick, but has no host headers, host code or host flags
--   2. the driver, with kiln's default standard of C++
--   3. the driver with its own default, for a source that the newer standard rejects
--
-- If all fail, the error is that of the second. Where the driver can add code for later GPUs, it
-- first tries to, and does without if the source needs the instructions of its own GPU.
local common = require "kiln.plugins.lib.gpu.common"
local flag_reader = require "kiln.plugins.lib.flags"

local M = {}

-- Two plans with equal steps are told apart by an empty staged file. Stored keys depend on that.
-- This one keeps the third plan's key apart from that of a request with defaults = false, whose
-- source may mean something else under kiln's standard.
local MARKER = "kiln-last-resort"
-- This staged file marks a plan that does without code for later GPUs because that failed to build,
-- and keeps its key apart from that of a request which never asked for such code.
local NOT_PORTABLE = "kiln-not-portable"
local NAMES_STANDARD = flag_reader.set_of "-std= -std" -- Only nvcc takes the second.

--- The ways to build one request. At least one of the two compilers is given.
---@class kiln.GpuCompilers
---@field standard string the flag for kiln's default standard
---@field run_time? fun(standard: string|false): kiln.Plan
---@field driver? fun(standard: string|false): kiln.Plan
---@field portable? fun(standard: string|false): kiln.Plan for later GPUs too
---@field has_driver fun(): any says whether the driver can stand in for the run-time compiler

--- Gives a request's first plan, which leads to the others.
---@param unit kiln.GpuUnit
---@param request kiln.Request
---@param compilers kiln.GpuCompilers
---@return kiln.Plan
function M.plan(unit, request, compilers)
  local standard = request.defaults and compilers.standard or false
  local function plan_with(compiler, flag)
    return common.with_source_check(compiler(flag), unit, request)
  end
  local function driver_plan(flag, marker, fallback)
    local function marked(compiler)
      local plan = plan_with(compiler, flag)
      if marker then plan.files[marker] = "" end
      return plan
    end
    local function for_own_gpu()
      local plan = marked(compilers.driver)
      if compilers.portable then plan.files[NOT_PORTABLE] = "" end
      plan.fallback = fallback
      return plan
    end
    if not compilers.portable then return for_own_gpu() end
    local plan = marked(compilers.portable)
    plan.tentative = true
    plan.fallback = for_own_gpu
    return plan
  end
  local function last_resort()
    local names_standard = flag_reader.find(unit.flags.driver, NAMES_STANDARD)
    if names_standard or not (request.source or request.file) then return nil end
    return driver_plan(false, MARKER)
  end
  local function with_driver()
    return driver_plan(standard, nil, standard and last_resort or nil)
  end
  if not compilers.run_time then return with_driver() end

  local plan = plan_with(compilers.run_time, standard)
  plan.tentative = true
  plan.fallback = function()
    return compilers.driver and compilers.has_driver() and with_driver() or nil
  end
  return plan
end

return M
