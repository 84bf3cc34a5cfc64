-- Decides whether a CUDA request's device code is linked, and reads what the linker reports.
local kiln = require "kiln"
local linking = require "kiln.plugins.lib.gpu.linking"

local M = {}

local IS_LINKABLE = { cubin = true, fatbin = true }
local HAS_LTO = { cubin = true, fatbin = true, ltoir = true, shared = true, executable = true }
-- On sm_90, nvlink counts the shared memory that the system reserves, which ptxas leaves out.
local RESERVED_SHARED = 1024
local USAGE_PATTERNS =
  { registers = "(%d+) registers", stack = "(%d+) stack", shared = "(%d+) bytes smem" }

--- Raises an error for any option about linking that a target would have to ignore.
---@param request kiln.Request
---@param output string
function M.check_options(request, output)
  linking.check_options("cuda", request, output, IS_LINKABLE[output])
  local has_lto = HAS_LTO[output] and not (request.relocatable and IS_LINKABLE[output])
  if request.lto and not has_lto and output ~= "object" then
    local remedy = "to link it later, make an ltoir or an object"
    kiln.fail("usage", "cuda: 'lto' is for what is linked, and this %s is not: %s", output, remedy)
  end
end

--- Tells whether a request's output is made by a link of device code alone.
---@param request kiln.Request
---@param output string
---@param unit kiln.GpuUnit
---@return boolean?
function M.is_needed(request, output, unit)
  if request.relocatable or not IS_LINKABLE[output] then return false end
  return request.lto or linking.has_inputs(request) or unit.has_rdc_flag
end

--- Reads nvlink's report of one kernel.
---@param report string
---@param arch string what the report is for if it names no architecture
---@return table<string, number>
local function usage_in(report, arch)
  local usage = {}
  for field, pattern in pairs(USAGE_PATTERNS) do
    usage[field] = tonumber(report:match(pattern)) or 0
  end
  local number = tonumber(report:match "target: sm_(%d+)" or arch:match "%d+")
  if number == 90 then usage.shared = math.max(0, usage.shared - RESERVED_SHARED) end
  return usage
end

--- Puts nvlink's figures in place of the compiler's, which leave out what a kernel calls in other
--- files. The kernels that cudadevrt has for its own use are not listed.
---@param log string
---@param kernels table<string, table> usage by symbol, which is changed
---@param arch string what a report is for if it names no architecture
function M.amend_usage(log, kernels, arch)
  local is_amended = {}
  for symbol, report in log:gmatch "Function properties for '([^']*)':[^\n]*\n([^\n]*)" do
    if not symbol:find("cuda_device_runtime", 1, true) then
      local usage = kernels[symbol] or { symbol = symbol } ---@type table<string, any>
      for field, amount in pairs(usage_in(report, arch)) do
        usage[field] = math.max(is_amended[symbol] and usage[field] or 0, amount)
      end
      kernels[symbol] = usage
      is_amended[symbol] = true
    end
  end
end

return M
