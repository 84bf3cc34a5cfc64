-- CUDA: device code from NVRTC where that can serve, and everything else from nvcc.
local common = require "kiln.plugins.lib.gpu.common"
local kiln = require "kiln"
local nvrtc = require "kiln.plugins.lib.gpu.nvrtc"
local sources = require "kiln.plugins.lib.sources"
local toolkits = require "kiln.plugins.lib.gpu.toolkit"

-- Each output's file, and how nvcc is asked for it.
local OUTPUTS = {
  cubin = { "kernel.cubin", "-cubin" },
  ptx = { "kernel.ptx", "-ptx" },
  ltoir = { "kernel.ltoir", "-ltoir" },
  fatbin = { "kernel.fatbin", "-fatbin" },
  object = { "kernel.o", "-c" },
  shared = { "kernel.so", "-shared", "-Xlinker", "-Bsymbolic" },
  executable = { "kernel" },
}
local HOST_FLAGS = { "-O3", "-Xcompiler", "-fPIC", "-Xcompiler", "-fno-gnu-unique" }
local CUTLASS_FLAGS =
  { "--expt-relaxed-constexpr", "-DNDEBUG", "-DCUTLASS_ENABLE_TENSOR_CORE_MMA=1" }

local options = common.options(
  common.host_options { "cubin", "ptx", "ltoir", "fatbin", "object", "shared", "executable" }
)
options.lto = { type = "boolean", doc = "whether to optimise device code at link time" }
options.cutlass = { type = "boolean", doc = "whether to use CUTLASS's headers" }

--- A device from Hopper on gets the "a" form of its architecture, which has all its instructions.
---@param request kiln.Request
---@return string[]
local function archs_of(request)
  local given, is_native = common.archs(request, "cuda", "sm_90")
  local archs = {}
  for i, name in ipairs(given) do
    local arch = name:gsub("^(%d+)%.?(%d[af]?)$", "sm_%1%2")
    local kind, number = arch:match "^(%a+)_(%d%d+)[af]?$"
    if kind ~= "sm" and kind ~= "compute" then
      kiln.fail("usage", "cuda: 'arch' is like sm_90 or sm_90a, not '%s'", name)
    end
    archs[i] = arch .. (is_native and tonumber(number) >= 90 and "a" or "")
  end
  request.arch = archs
  return archs
end

---@return string[]
local function cutlass_folders()
  local home = kiln.config.cuda.cutlass or os.getenv "CUTLASS_PATH"
  for _, base in
    ipairs(home and { home, home .. "/source", home .. "/cutlass_library/source" } or {})
  do
    base = kiln.files.absolute(base)
    if kiln.files.kind(base .. "/include/cutlass/cutlass.h") then
      return { base .. "/include", base .. "/tools/util/include" }
    end
  end
  local remedy =
    "pip install --no-deps --target DIR nvidia-cutlass, and set KILN_CUDA_CUTLASS to DIR"
  return kiln.fail("toolchain", "CUTLASS's headers are not found: %s", remedy)
end

--- A fatbin and host code also get PTX, which a later GPU can compile.
---@param archs string[]
---@param output string
---@param lto boolean?
---@return string[]
local function target_flags(archs, output, lto)
  if output == "cubin" or output == "ptx" or output == "ltoir" then
    return { "-arch=" .. archs[1] }
  end
  local flags = {}
  for _, arch in ipairs(archs) do
    local virtual, number = arch:gsub("^sm", "compute"), arch:match "_(.*)"
    for _, code in
      ipairs(
        lto and output == "object" and { "lto_" .. number }
          or { virtual, arch ~= virtual and arch or nil }
      )
    do
      flags[#flags + 1] = ("-gencode=arch=%s,code=%s"):format(virtual, code)
    end
  end
  if not lto or output == "fatbin" then return flags end
  return output == "object" and { "-rdc=true", unpack(flags) } or { "-dlto", "-arch=" .. archs[1] }
end

--- nvcc's depfile takes as long again as the compile, so it is made only where it is needed.
---@param nvcc string
---@param toolkit kiln.Toolkit
---@param unit kiln.GpuUnit
---@param request kiln.Request
---@param flags table
---@return kiln.Plan
local function nvcc_plan(nvcc, toolkit, unit, request, flags)
  local output, has_text = request.output, request.source or request.file
  local objects, files = sources.objects(request)
  local links = output == "shared" or output == "executable"
  local given = { unit.folders, objects, links and sources.library_flags(request) }
  common.refuse_unsafe(given, '[$`"\\,]', "nvcc")
  common.refuse_unsafe(unit.flags.list, "[$`;&|<>]", "nvcc")
  local step = {
    { nvcc, select(2, unpack(OUTPUTS[output])) },
    target_flags(request.arch, output, request.lto),
    flags,
    output ~= "ptx" and output ~= "ltoir" and not request.lto and "--ptxas-options=-v",
    common.is_host_code(output) and HOST_FLAGS,
    common.prefixed("-I", unit.folders),
    unit.flags.list,
    {
      has_text and "kernel.cu",
      objects,
      given[3],
      links and "-L" .. toolkit.home .. "/lib",
      "-o",
      OUTPUTS[output][1],
    },
  }
  files["kernel.cu"] = has_text and unit.preamble .. unit.text .. common.signature_checks(request) --[[@as any]]
  return {
    files = files,
    steps = { has_text and { step, "-MD", "-MF", "kernel.d", depfile = "kernel.d" } or step },
    outputs = { OUTPUTS[output][1] },
    search = { unit.folders, unit.flags.folders },
    shortcut = function()
      return { steps = { step }, needs_watching = true }
    end,
  }
end

---@param request kiln.Request
---@return kiln.Plan
local function plan(request)
  local toolkit, archs = toolkits.find(), archs_of(request)
  local unit =
    common.unit(request, "cuda", "kernel.cu", request.cutlass and cutlass_folders() or nil)
  request.output = request.output
    or (archs[2] and "fatbin" or archs[1]:find "^compute" and "ptx" or "cubin")
  local is_single = request.output ~= "fatbin" and not common.is_host_code(request.output)
  if is_single and archs[2] then
    kiln.fail("usage", "cuda: a %s is for one arch; a fatbin is for several", request.output)
  end
  if request.lto and not common.is_host_code(request.output) and request.output ~= "ltoir" then
    kiln.fail("usage", "cuda: 'lto' is for what is linked: an object, shared, executable or ltoir")
  end
  local flags = {
    request.defaults and "-std=c++20",
    request.debug and "-lineinfo",
    request.fast_math and "--use_fast_math",
    request.cutlass and CUTLASS_FLAGS,
  }
  local compiler = request.compiler
    or toolkit.nvrtc and is_single and (not toolkit.nvcc or not request.cutlass and nvrtc.can_compile(
      unit.text
    )) and "nvrtc"
    or "nvcc"
  if compiler == "nvrtc" and not is_single then
    kiln.fail("usage", "cuda: NVRTC cannot make the output %s", request.output)
  end
  if (compiler == "nvrtc" or compiler == "nvcc") and not toolkit[compiler] then
    kiln.fail("toolchain", "the CUDA toolkit in %s lacks %s: install it", toolkit.home, compiler)
  end
  if compiler == "nvrtc" then return nvrtc.plan(toolkit, unit, request, archs[1], flags) end
  return nvcc_plan(
    compiler == "nvcc" and toolkit.nvcc or kiln.which(compiler) or compiler,
    toolkit,
    unit,
    request,
    flags
  )
end

--- What ptxas said of each kernel. Of several architectures, it is the most that any needs.
---@param artifact kiln.Artifact
---@param request kiln.Request
---@return table
local function metadata(artifact, request)
  local PATTERNS = {
    registers = "Used (%d+) registers",
    shared = "(%d+) bytes smem",
    stack = "(%d+) bytes stack frame",
    spill_stores = "(%d+) bytes spill stores",
    spill_loads = "(%d+) bytes spill loads",
  }
  local by_symbol, kernels, lowered = {}, {}, common.lowered_names(artifact)
  for symbol, report in artifact.log:gmatch "Compiling entry function '(.-)'(.-Used [^\n]*)" do
    local figures = by_symbol[symbol] or { symbol = symbol }
    for field, pattern in pairs(PATTERNS) do
      figures[field] = math.max(figures[field] or 0, tonumber(report:match(pattern)) or 0)
    end
    by_symbol[symbol], kernels[symbol] = figures, figures
  end
  for _, name in ipairs(common.kernel_names(request)) do
    local symbol = lowered[name]
      or by_symbol[name] and name
      or common.find_symbol(name, artifact.log)
    kernels[symbol], kernels[name] = nil, nil
    kernels[name] = by_symbol[symbol]
  end
  return { arch = request.arch, output = request.output, kernels = kernels }
end

local drivers = {}

---@return kiln.Driver
local function driver()
  local path = kiln.config.cuda.driver
  drivers[path] = drivers[path] or require("kiln.plugins.lib.gpu.cuda").open(path)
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
  plan = plan,
  metadata = metadata,
  driver = driver,
  load = function(artifact, request)
    return common.load("cuda", artifact, request, {
      arch = request.arch,
      is_ptx = request.output == "ptx",
      toolkit = function()
        return toolkits.version(toolkits.find())
      end,
    })
  end,
  probe = function()
    local toolkit = toolkits.find()
    local version, ok, devices = toolkits.version(toolkit) or 0, pcall(kiln.device.list, "cuda")
    local found = ("toolkit %d.%d in %s"):format(version / 1000, version % 1000 / 10, toolkit.home)
    return ("%s; %s"):format(
      found,
      ok and #devices .. " devices" or "builds, but cannot run: " .. tostring(devices)
    )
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
