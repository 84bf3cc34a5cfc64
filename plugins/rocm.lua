-- ROCm: one architecture's code object from hipRTC, and everything else from hipcc.
local common = require "kiln.plugins.lib.gpu.common"
local kiln = require "kiln"
local sources = require "kiln.plugins.lib.sources"

-- Each output's file, and how hipcc is asked for it.
local OUTPUTS = {
  code = { "kernel.co", "--genco" },
  object = { "kernel.o", "-c", "-fPIC" },
  shared = { "kernel.so", "-shared", "-fPIC", "-Wl,-Bsymbolic" },
  executable = { "kernel" },
}
local NEWEST, OLDEST = 8, 5 -- major versions to look for
local WARM_UP = 'extern "C" __global__ void kiln_warm_up_(float *x) { *x = 0; }'

local options = common.options(common.host_options { "code", "object", "shared", "executable" })
options.composable_kernel = { type = "boolean", doc = "whether to use Composable Kernel's headers" }

---@return string
local function home()
  local named = kiln.config.rocm.home or (os.getenv "ROCM_PATH" or ""):match ".+"
  return named or kiln.files.kind "/opt/rocm" and "/opt/rocm" or "/usr"
end

--- Each path that one of ROCm's libraries has, the newest first.
---@param name string
---@return string[]
local function libraries(name)
  local paths = {}
  for major = NEWEST, OLDEST, -1 do
    for _, folder in ipairs { "/lib/", "/lib/" .. kiln.cpu.arch .. "-linux-gnu/" } do
      local path = ("%s%s%s.so.%d"):format(home(), folder, name, major)
      paths[#paths + 1] = kiln.files.kind(path) and path
    end
  end
  return paths
end

--- Left to itself, hipcc would build for a default architecture and say nothing.
---@param request kiln.Request
---@return string[]
local function arch_flags(request)
  request.arch = common.archs(request, "rocm", "gfx90a")
  for _, arch in ipairs(request.arch) do
    if not arch:find "^gfx%x+[%w:+-]*$" then
      kiln.fail("usage", "rocm: 'arch' is like gfx90a, not '%s'", arch)
    end
  end
  return common.prefixed("--offload-arch=", request.arch)
end

---@return string[]
local function composable_kernel_folders()
  local base = kiln.config.rocm.composable_kernel or home()
  if not kiln.files.kind(base .. "/include/ck") then
    kiln.fail(
      "toolchain",
      "Composable Kernel's headers are not in %s: set KILN_ROCM_COMPOSABLE_KERNEL",
      base
    )
  end
  return { base .. "/include", base .. "/library/include" }
end

---@param library string
---@param unit kiln.GpuUnit
---@param request kiln.Request
---@param flags table
---@return kiln.Plan
local function hiprtc_plan(library, unit, request, flags)
  local names = common.prefixed("--name=", common.kernel_names(request))
  return {
    worker = {
      kiln.program,
      "run",
      common.folder .. "rtc_worker.lua",
      "hiprtc",
      library,
      WARM_UP,
      flags[1],
    },
    files = { ["kernel.hip"] = unit.preamble .. unit.text .. common.signature_checks(request) },
    steps = { { "Code", "kernel.hip", "kernel.co", names, flags, warm = true } },
    outputs = { "kernel.co", "names" },
  }
end

--- A depfile covers one pass, so host code needs a second for the device's headers.
---@param hipcc string
---@param unit kiln.GpuUnit
---@param request kiln.Request
---@param flags table
---@return kiln.Plan
local function hipcc_plan(hipcc, unit, request, flags)
  local output, has_text = request.output, request.source or request.file
  local objects, files = sources.objects(request)
  local linked =
    { objects, (output == "shared" or output == "executable") and sources.library_flags(request) }
  common.refuse_unsafe({ flags, linked }, "[%s$`\"'\\;&|<>()*?]", "hipcc")
  files["kernel.hip"] = has_text and unit.preamble .. unit.text .. common.signature_checks(request) --[[@as any]]
  local step = {
    hipcc,
    { select(2, unpack(OUTPUTS[output])) },
    flags,
    has_text and "kernel.hip",
    linked,
    "-o",
    OUTPUTS[output][1],
  }
  local device_pass = {
    hipcc,
    "--genco",
    flags,
    "kernel.hip",
    "-MD",
    "-MF",
    "device.d",
    "-o",
    "device.co",
    depfile = "device.d",
  }
  return {
    files = files,
    steps = {
      has_text and { step, "-MD", "-MF", "kernel.d", depfile = "kernel.d" } or step,
      has_text and output ~= "code" and device_pass,
    },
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
  local unit = common.unit(
    request,
    "rocm",
    "kernel.hip",
    request.composable_kernel and composable_kernel_folders() or nil
  )
  local flags = {
    arch_flags(request),
    request.defaults and { "-O3", "-std=c++17" },
    request.debug and "-gline-tables-only",
    request.fast_math and { "-ffast-math", "-fgpu-flush-denormals-to-zero" },
    common.prefixed("-I", unit.folders),
    unit.flags.list,
  }
  request.output = request.output or "code"
  local library = libraries("libhiprtc")[1] or libraries("libamdhip64")[1]
  local is_single = request.output == "code" and not request.arch[2]
  -- hipRTC has HIP's own declarations built in, and no other header.
  local suits = is_single and library and not unit.text:find "#%s*include"
  if request.compiler == "hiprtc" or (suits and not request.compiler) then
    if not is_single then
      kiln.fail("usage", "rocm: hipRTC makes only a code object for one arch")
    end
    return hiprtc_plan(
      library or kiln.fail("toolchain", "hipRTC is not found: install ROCm"),
      unit,
      request,
      flags
    )
  end
  local hipcc = kiln.which(
    request.compiler ~= "hipcc" and request.compiler or home() .. "/bin/hipcc"
  ) or kiln.which(request.compiler or "hipcc")
  if not hipcc then
    kiln.fail(
      "toolchain",
      "%s is not found: install it (apt install hipcc), or set KILN_ROCM_HOME",
      request.compiler or "hipcc"
    )
  end
  if request.output == "code" then
    unit.preamble = "#include <hip/hip_runtime.h>\n"
      .. (unit.preamble ~= "" and unit.preamble or '#line 1 "kernel.hip"\n')
  end
  return hipcc_plan(hipcc --[[@as string]], unit, request, flags)
end

local drivers = {}

---@return kiln.Driver
local function driver()
  local path = kiln.config.rocm.driver or libraries("libamdhip64")[1] or "libamdhip64.so"
  drivers[path] = drivers[path] or require("kiln.plugins.lib.gpu.hip").open { path }
  return drivers[path]
end

return {
  name = "rocm",
  options = options,
  settings = {
    home = { type = "path", doc = "ROCm; by default ROCM_PATH, /opt/rocm or the system's" },
    composable_kernel = { type = "path", doc = "Composable Kernel, if it is not in ROCm's folder" },
    driver = { type = "string", doc = "the HIP runtime's library" },
  },
  env = {
    "ROCM_PATH",
    "HIP_PATH",
    "HIP_CLANG_PATH",
    "HIP_DEVICE_LIB_PATH",
    "HIPCC_*",
    "CPATH",
    "LIBRARY_PATH",
    "LD_LIBRARY_PATH",
  },
  plan = plan,
  driver = driver,
  metadata = function(_, request)
    return { arch = request.arch, output = request.output }
  end,
  load = function(artifact, request)
    return common.load("rocm", artifact, request, { arch = request.arch })
  end,
  probe = function()
    local hipcc = kiln.which(home() .. "/bin/hipcc") or kiln.which "hipcc"
    if not hipcc then
      kiln.fail("toolchain", "hipcc is not found: install it (apt install hipcc)")
    end
    local ok, devices = pcall(kiln.device.list, "rocm")
    return ("%s; %s"):format(
      hipcc,
      ok and #devices .. " devices" or "builds, but cannot run: " .. tostring(devices)
    )
  end,
  examples = {
    good = {
      source = "__global__ void clear(float *x) { x[threadIdx.x] = 0; }",
      arch = "gfx90a",
      functions = { clear = "void (float *)" },
    },
    bad = { source = "__global__ void broken(", arch = "gfx90a" },
  },
}
