-- The `cuda` backend. It builds device code with NVRTC, in a warm worker, wherever NVRTC can serve,
-- and builds everything else with nvcc. This file chooses between the two, and reads each kernel's
-- use of registers and memory from the compiler's log.
local chain = require "kiln.plugins.lib.gpu.chain"
local common = require "kiln.plugins.lib.gpu.common"
local kiln = require "kiln"
local linking = require "kiln.plugins.cuda.linking"
local nvcc = require "kiln.plugins.cuda.nvcc"
local nvcc_flags = require "kiln.plugins.lib.flags.nvcc"
local nvrtc = require "kiln.plugins.cuda.nvrtc"
local sources = require "kiln.plugins.lib.source"
local toolkits = require "kiln.plugins.cuda.toolkit"

local FOR_ONE_ARCH = { cubin = true, ptx = true, ltoir = true }
-- A kernel's resource usage has these fields, by the words after each number in ptxas's report.
local USAGE_FIELDS = {
  ["registers"] = "registers",
  ["bytes smem"] = "shared",
  ["bytes stack frame"] = "stack",
  ["bytes spill stores"] = "spill_stores",
  ["bytes spill loads"] = "spill_loads",
}
local CUTLASS_FLAGS =
  { "--expt-relaxed-constexpr", "-DNDEBUG", "-DCUTLASS_ENABLE_TENSOR_CORE_MMA=1" }

local options = common.options(
  common.host_options { "cubin", "ptx", "ltoir", "fatbin", "object", "shared", "executable" }
)
options.lto = { type = "boolean", doc = "whether to optimise device code at link time" }
options.cutlass = { type = "boolean", doc = "whether to use CUTLASS's headers" }

--- Gives the GPU that a request's flags name, if its output is for one. The compilers heed the last
--- such flag, and so not `arch`.
---@param request kiln.Request
---@return string?
local function arch_in_flags(request)
  local is_for_several = request.arch and request.arch[2]
  if not request.flags or is_for_several or not FOR_ONE_ARCH[request.output or "cubin"] then
    return nil
  end
  return nvcc_flags.arch(nvcc_flags.parse(request.flags))
end

--- Lists a request's architectures in nvcc's spelling, so that "8.0" becomes "sm_80".
---@param request kiln.Request
---@return string[]
local function archs_of(request)
  local flagged = arch_in_flags(request)
  if flagged then return { flagged } end
  local given = common.archs(request, "cuda", "sm_90", common.fullest)
  local archs = {}
  for i, name in ipairs(given) do
    local arch = name:gsub("^(%d+)%.?(%d[af]?)$", "sm_%1%2")
    local kind = arch:match "^(%a+)_%d%d+[af]?$"
    if kind ~= "sm" and kind ~= "compute" then
      kiln.fail("usage", "cuda: 'arch' is like sm_90 or sm_90a, not '%s'", name)
    end
    archs[i] = arch
  end
  return archs
end

--- Gives the output that suits some architectures, for a request that names none.
---@param archs string[]
---@return string
local function default_output(archs)
  if archs[2] then return "fatbin" end
  return archs[1]:find "^compute" and "ptx" or "cubin"
end

local target_of = common.targets(function(request)
  local archs = archs_of(request)
  local is_virtual = archs[1]:find "^compute"
  local output = request.output or default_output(archs)
  if FOR_ONE_ARCH[output] and archs[2] then
    kiln.fail("usage", "cuda: a %s is for one arch; a fatbin is for several", output)
  elseif output == "cubin" and is_virtual then
    kiln.fail("usage", "cuda: a cubin is for a real arch, such as sm_90, not %s", archs[1])
  end
  linking.check_options(request, output)
  return { archs = archs, output = output }
end)

--- Gives the flags that nvcc takes from its variables, with any of its command line between them.
---@param request kiln.Request
---@param words? string[] the command line's flags
---@return kiln.Flag[]
local function with_variables(request, words)
  local all = {}
  for word in sources.variable(request, "NVCC_PREPEND_FLAGS"):gmatch "%S+" do
    table.insert(all, word)
  end
  if words then table.move(words, 1, #words, #all + 1, all) end
  for word in sources.variable(request, "NVCC_APPEND_FLAGS"):gmatch "%S+" do
    table.insert(all, word)
  end
  return nvcc_flags.parse(all)
end

--- Tells whether NVRTC is worth trying for a request that names no compiler. It would ignore the
--- flags that the environment gives nvcc. conda's environments name the host compiler that way,
--- which changes no device code.
---@param request kiln.Request
---@return boolean
local function nvrtc_suits(request)
  local flags = with_variables(request)
  return not request.cutlass and nvcc_flags.count_host_compilers(flags) == #flags
end

--- Tells whether nvcc may find a host compiler, without which it builds nothing. A variable's flags
--- may name one in a file of options.
---@param request kiln.Request
---@param unit kiln.GpuUnit
---@return boolean
local function may_have_host_compiler(request, unit)
  if kiln.which "gcc" or sources.variable(request, "NVCC_CCBIN") ~= "" then return true end
  return with_variables(request)[1] ~= nil
    or nvcc_flags.count_host_compilers(nvcc_flags.parse(unit.flags.list)) > 0
end

--- Picks the compiler that the request names, or else each that may serve it.
---@param toolkit kiln.Toolkit
---@param request kiln.Request
---@param is_linked boolean? whether the output is made by a link of device code, which takes nvcc
---@return boolean tries_nvrtc
---@return string? nvcc the path of an nvcc
local function choose_compilers(toolkit, request, is_linked)
  local output = target_of(request).output
  local name = request.compiler
  if not name and toolkit.nvrtc and FOR_ONE_ARCH[output] and not is_linked then
    return not toolkit.nvcc or nvrtc_suits(request), toolkit.nvcc
  end
  name = name or "nvcc"
  if name ~= "nvrtc" and name ~= "nvcc" then return false, common.named_compiler(request) end
  if name == "nvrtc" and not FOR_ONE_ARCH[output] then
    kiln.fail("usage", "cuda: NVRTC cannot make the output %s", output)
  elseif name == "nvrtc" and is_linked then
    kiln.fail(
      "usage",
      "cuda: NVRTC cannot link: use nvcc, or set relocatable = true and link later"
    )
  elseif not toolkit[name] then
    kiln.fail("toolchain", "the CUDA toolkit in %s lacks %s: install it", toolkit.home, name)
  end
  return name == "nvrtc", name == "nvcc" and toolkit.nvcc or nil
end

---@param request kiln.Request
---@return kiln.Plan
local function plan(request)
  local toolkit = toolkits.find()
  local target = target_of(request)
  local cutlass = request.cutlass and toolkits.cutlass_folders() or nil
  local flags = {
    request.debug and "-lineinfo",
    request.fast_math and "--use_fast_math",
    request.cutlass and CUTLASS_FLAGS,
    request.relocatable and "-rdc=true",
  }
  local unit = common.unit(request, "cuda", ".cu", cutlass)
  unit.has_rdc_flag = nvcc_flags.is_relocatable(with_variables(request, unit.flags.list))
  unit.is_linked = linking.is_needed(request, target.output, unit)
  local tries_nvrtc, program = choose_compilers(toolkit, request, unit.is_linked)
  local portable = nvcc.portable_target(unit, request, target)
  return chain.plan(unit, request, {
    standard = "-std=c++20",
    run_time = tries_nvrtc and function(standard)
      return nvrtc.plan(toolkit, unit, target, { standard, flags })
    end or nil,
    driver = program and function(standard)
      return nvcc.plan(program, { standard, flags }, toolkit, unit, request, target)
    end,
    portable = program and portable and function(standard)
      return nvcc.plan(program, { standard, flags }, toolkit, unit, request, portable)
    end,
    has_driver = function()
      return may_have_host_compiler(request, unit)
    end,
  })
end

---@param symbol string
---@return table<string, any>
local function no_usage(symbol)
  local usage = { symbol = symbol } ---@type table<string, any>
  for _, field in pairs(USAGE_FIELDS) do
    usage[field] = 0
  end
  return usage
end

--- Reads each kernel's resource usage from a log. With several architectures, each number is the
--- largest that any of them needs.
---@param log string
---@param arch string the first architecture
---@return table<string, table>
local function usage_by_symbol(log, arch)
  local kernels = {}
  for symbol, report in log:gmatch "Compiling entry function '([^']*)'(.-Used [^\n]*)" do
    local usage = kernels[symbol] or no_usage(symbol)
    for amount, words in report:gmatch "(%d+) ([%a ]*%a)" do
      local field = USAGE_FIELDS[words]
      if field then usage[field] = math.max(usage[field], tonumber(amount) or 0) end
    end
    kernels[symbol] = usage
  end
  linking.amend_usage(log, kernels, arch)
  return kernels
end

--- Describes an artifact. Kernels go by their names in `functions`, and any others by their
--- symbols.
---@type kiln.GpuDescribe
local function describe(artifact, request, binary)
  local target = target_of(request)
  local kernels = usage_by_symbol(artifact.log, target.archs[1])
  local named = {}
  for name, symbol in pairs(binary.symbols) do
    named[name] = kernels[symbol]
  end
  for _, symbol in pairs(binary.symbols) do
    kernels[symbol] = nil
  end
  for name, usage in pairs(named) do
    kernels[name] = usage
  end
  return {
    arch = { unpack(target.archs) },
    output = target.output,
    kernels = kernels,
    relocatable = binary.is_relocatable,
  }
end

local drivers = {} ---@type table<string, kiln.Driver> by the library's path

---@return kiln.Driver
local function driver()
  local path = kiln.config.cuda.driver
  drivers[path] = drivers[path] or require("kiln.plugins.cuda.driver").open(path)
  return drivers[path]
end

return {
  name = "cuda",
  options = options,
  settings = {
    home = { type = "path", doc = "the toolkit; by default CUDA_HOME, or that of nvcc" },
    cutlass = { type = "path", doc = "CUTLASS, or the nvidia-cutlass package" },
    driver = { type = "string", default = "libcuda.so.1", doc = "the driver's library" },
  },
  env = { "NVCC_*", "CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_LIBRARY_PATH" },
  bundle = common.bundle(target_of),
  plan = plan,
  metadata = common.metadata(describe),
  alias = common.alias,
  driver = driver,
  dialect = function()
    return require("kiln.plugins.lib.dialects.c").new "cuda"
  end,
  jit = common.jit("cuda", function(request, device)
    request.arch = request.arch or common.fullest(device.arch)
  end),
  load = function(artifact, request)
    return common.load("cuda", artifact, request, describe, {
      arch = target_of(request).archs,
      toolkit = function()
        return toolkits.version(toolkits.find())
      end,
    })
  end,
  probe = function()
    local toolkit = toolkits.find()
    local version = toolkits.version(toolkit) or 0
    local devices = common.describe_devices "cuda"
    local major, minor = version / 1000, version % 1000 / 10
    return ("toolkit %d.%d in %s; %s"):format(major, minor, toolkit.home, devices)
  end,
  examples = {
    good = {
      source = "__global__ void clear(float *x) { x[threadIdx.x] = 0; }",
      arch = "sm_90",
      functions = { clear = "void (float *)" },
    },
    bad = { source = "__global__ void broken(", arch = "sm_90" },
  },
}
