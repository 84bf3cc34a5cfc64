-- The `rocm` backend, for HIP. It builds a code object for one architecture with hipRTC, in a warm
-- worker, and builds everything else with hipcc. This file finds ROCm and chooses between the two.
local chain = require "kiln.plugins.lib.gpu.chain"
local common = require "kiln.plugins.lib.gpu.common"
local hipcc = require "kiln.plugins.rocm.hipcc"
local kiln = require "kiln"
local linking = require "kiln.plugins.lib.gpu.linking"
local sources = require "kiln.plugins.lib.source"
local symbols = require "kiln.plugins.lib.gpu.symbols"

local SOURCE = common.STAGED .. ".hip"
local NEWEST, OLDEST = 8, 5 -- major versions to look for
local WARM_UP = 'extern "C" __global__ void kiln_warm_up_(float *x) { *x = 0; }'

local options = common.options(common.host_options { "code", "object", "shared", "executable" })
options.composable_kernel = { type = "boolean", doc = "whether to use Composable Kernel's headers" }

--- Gives ROCm's folder if the setting or ROCM_PATH names one.
---@return string?
local function named_home()
  local setting = kiln.config.rocm.home --[[@as string?]]
  return setting or (os.getenv "ROCM_PATH" or ""):match ".+"
end

---@return string
local function home()
  return named_home() or kiln.files.kind "/opt/rocm" and "/opt/rocm" or "/usr"
end

---@return string?
local function installed_hipcc()
  return kiln.which(home() .. "/bin/hipcc") or not named_home() and kiln.which "hipcc" or nil
end

---@return string
local function find_hipcc()
  local remedy = "install it (apt install hipcc), or set KILN_ROCM_HOME"
  return installed_hipcc() or kiln.fail("toolchain", "hipcc is not found in %s: %s", home(), remedy)
end

--- Finds the newest installed version of one of ROCm's libraries.
---@param base string ROCm's folder
---@param name string such as "libhiprtc"
---@return string?
local function find_library(base, name)
  for major = NEWEST, OLDEST, -1 do
    for _, folder in ipairs { "/lib/", "/lib/" .. kiln.cpu.arch .. "-linux-gnu/" } do
      local path = ("%s%s%s.so.%d"):format(base, folder, name, major)
      if kiln.files.kind(path) then return path end
    end
  end
  return nil
end

--- Finds hipRTC, which at first was part of the HIP runtime.
---@return string?
local function find_hiprtc()
  local base = home()
  return find_library(base, "libhiprtc") or find_library(base, "libamdhip64")
end

-- Left to itself, hipcc would build for a default architecture and say nothing.
local target_of = common.targets(function(request)
  local archs = common.archs(request, "rocm", "gfx90a")
  for _, arch in ipairs(archs) do
    if not arch:find "^gfx%x+[%w:+-]*$" then
      kiln.fail("usage", "rocm: 'arch' is like gfx90a, not '%s'", arch)
    end
  end
  local output = request.output or "code"
  linking.check_options("rocm", request, output, output == "code")
  if request.relocatable and output == "code" then
    kiln.fail("usage", 'rocm: a code object cannot be relocatable: set output = "object"')
  end
  return { archs = archs, output = output }
end)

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

--- Decides whether hipRTC is tried. Its line information names a scratch file, so `debug` is left
--- to hipcc. It cannot list the headers that it reads, so with tracing off only hipcc's results can
--- be cached. And it would ignore the flags that the environment gives hipcc.
---@param request kiln.Request
---@param is_linked boolean? whether the output is made by a link of device code, which takes hipcc
---@return string? library hipRTC's path, if it is to be tried
local function choose_hiprtc(request, is_linked)
  local target = target_of(request)
  local can_serve = target.output == "code" and not target.archs[2] and not is_linked
  if request.compiler ~= "hiprtc" then
    if request.compiler or request.debug or not can_serve then return nil end
    local prefers_hipcc = not kiln.config.watch
      or sources.variable(request, "HIPCC_COMPILE_FLAGS_APPEND") ~= ""
    return not (prefers_hipcc and installed_hipcc()) and find_hiprtc() or nil
  end
  if not can_serve then
    kiln.fail("usage", "rocm: hipRTC makes only a code object, for one arch, with no link")
  end
  return find_hiprtc() or kiln.fail("toolchain", "hipRTC is not found in %s: install ROCm", home())
end

---@param library string hipRTC's path
---@param unit kiln.GpuUnit
---@param request kiln.Request
---@param flags table
---@return kiln.Plan
local function hiprtc_plan(library, unit, request, flags)
  local arch = "--offload-arch=" .. target_of(request).archs[1]
  local script = common.RTC_WORKER
  return {
    worker = { kiln.program, "run", script, "hiprtc", library, WARM_UP, arch },
    files = { [SOURCE] = common.staged_text(unit, nil, symbols.clang_query(unit.kernels)) },
    steps = { { "Code", SOURCE, unit.stem .. ".co", arch, flags, warm = true } },
    outputs = { unit.stem .. ".co" },
  }
end

---@param request kiln.Request
---@return kiln.Plan
local function plan(request)
  local folders = request.composable_kernel and composable_kernel_folders() or nil
  local unit = common.unit(request, "rocm", ".hip", folders)
  local function flags_for(standard)
    return {
      request.defaults and { "-O3", standard },
      request.debug and { "-gline-tables-only", "-fdebug-compilation-dir=." },
      request.fast_math and { "-ffast-math", "-fgpu-flush-denormals-to-zero" },
      common.prefixed("-I", unit.folders),
    }
  end
  unit.is_linked = target_of(request).output == "code"
    and (linking.has_inputs(request) or hipcc.has_rdc_flag(unit.flags))
  local library = choose_hiprtc(request, unit.is_linked)
  return chain.plan(unit, request, {
    standard = "-std=c++17",
    run_time = library and function(standard)
      return hiprtc_plan(library, unit, request, { flags_for(standard), unit.flags.list })
    end,
    driver = function(standard)
      local is_named = request.compiler and request.compiler ~= "hipcc"
      local program = is_named and common.named_compiler(request) or find_hipcc()
      return hipcc.plan(program, flags_for(standard), unit, request, target_of(request))
    end,
    has_driver = function()
      return not request.compiler and installed_hipcc()
    end,
  })
end

---@type kiln.GpuDescribe
local function describe(_, request, binary)
  local target = target_of(request)
  return {
    arch = { unpack(target.archs) },
    output = target.output,
    relocatable = binary.is_relocatable,
  }
end

local drivers = {} ---@type table<string, kiln.Driver> by the library's path

--- Finds the HIP runtime, preferring one that the host has loaded. The host's streams belong to
--- that runtime, which may be a private copy.
---@return string
local function find_runtime()
  local loaded = kiln.files.read("/proc/self/maps"):match " (/[^\n]*/libamdhip64[^/\n]*)\n"
  return loaded or find_library(home(), "libamdhip64") or "libamdhip64.so"
end

local runtime ---@type string? what `find_runtime` gave

---@return kiln.Driver
local function driver()
  local path = kiln.config.rocm.driver
  if not path then
    runtime = runtime or find_runtime()
    path = runtime
  end
  drivers[path] = drivers[path] or require("kiln.plugins.rocm.driver").open(path)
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
  bundle = common.bundle(target_of),
  plan = plan,
  alias = common.alias,
  driver = driver,
  dialect = function()
    return require("kiln.plugins.lib.dialects.c").new "rocm"
  end,
  jit = common.jit("rocm", function(request, device)
    request.arch = request.arch or device.arch
  end),
  metadata = common.metadata(describe),
  load = function(artifact, request)
    return common.load("rocm", artifact, request, describe, { arch = target_of(request).archs })
  end,
  probe = function()
    return ("%s; %s"):format(find_hipcc(), common.describe_devices "rocm")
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
