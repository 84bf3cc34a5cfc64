-- The `opencl` backend. It builds OpenCL C into a program binary for one device and driver, and at
-- load it checks the declared signatures against the types that the driver reported.
local common = require "kiln.plugins.lib.gpu.common"
local kiln = require "kiln"
local types = require "kiln.plugins.opencl.types"

local BINARY = "kernel.bin" -- what the script writes
local BUILD_SCRIPT = kiln.plugin_file "opencl/build.lua"

-- These variables choose a driver or change what it builds, so they are in the key.
local VARIABLES = {
  "OCL_ICD_*",
  "OPENCL_VENDOR_PATH",
  "OPENCL_LAYERS",
  "POCL_DEVICES",
  "POCL_EXTRA_BUILD_FLAGS",
  "HSA_OVERRIDE_GFX_VERSION*",
  "HSA_XNACK",
  "AMD_OCL_BUILD_OPTIONS*",
  "AMD_OCL_LINK_OPTIONS*",
  "LD_LIBRARY_PATH",
}
-- These only hide, order or reach devices. The key has the device's description instead, so ranks
-- with equal GPUs share their binaries.
local DEVICE_VARIABLES = {
  "CUDA_VISIBLE_DEVICES",
  "CUDA_DEVICE_ORDER",
  "CUDA_MPS_PIPE_DIRECTORY",
  "ROCR_VISIBLE_DEVICES",
  "HIP_VISIBLE_DEVICES",
  "GPU_DEVICE_ORDINAL",
  "ZE_AFFINITY_MASK",
  "ZE_ENABLE_PCI_ID_DEVICE_ORDER",
  "ZE_FLAT_DEVICE_HIERARCHY",
  "RUSTICL_ENABLE",
  "DRI_PRIME",
}

local options =
  common.options { device = { type = "any", doc = "a device or its index; by default the first" } }

---@return kiln.Driver
local function driver()
  return (require("kiln.plugins.opencl.driver").open(kiln.config.opencl.driver))
end

---@param request kiln.Request
---@return kiln.Device
local function device_of(request)
  return type(request.device) == "table" and request.device
    or kiln.device.open("opencl", request.device)
end

--- Gives the plan for a request. The step names the device and its driver, which puts them in the
--- key.
---@param request kiln.Request
---@return kiln.Plan
local function plan(request)
  local unit = common.unit(request, "opencl", ".cl")
  local device = device_of(request)
  local flags = {
    request.debug and "-g",
    request.fast_math and "-cl-fast-relaxed-math",
    common.prefixed("-I", unit.folders),
    unit.flags.list,
  }
  common.reject_unsafe(flags, "[%s\"']", "OpenCL")
  request.device = device.index
  request.arch = device.arch
  local builder = { kiln.program, "run", BUILD_SCRIPT, kiln.config.opencl.driver }
  -- Where steps are not traced, the driver's version is enough if there is no header to miss.
  local reads_no_header = not unit.text:find "include" and not unit.flags.list[1]
  local output = unit.stem .. ".bin"
  local build = {
    files = { ["kernel.cl"] = kiln.util.join { unit.macros, unit.origin, unit.text } },
    steps = {
      { builder, device.arch, "kernel.cl", flags },
      output ~= BINARY and { "mv", BINARY, output },
    },
    outputs = { output, "parameters" },
    inputs = reads_no_header and { BUILD_SCRIPT } or nil,
  }
  return common.with_source_check(build, unit, request)
end

--- Reads each kernel's parameter types from the output of build.lua. A __local pointer is left out
--- of `types`, and `local_parameter` gives its position.
---@param artifact kiln.Artifact
---@param request kiln.Request
---@return table
local function metadata(artifact, request)
  local kernels = {}
  for name, rest in artifact:read("parameters"):gmatch "([^\t\n]+)([^\n]*)" do
    local kernel = { types = {}, meanings = {}, locals = 0 }
    for type_name, meaning in rest:gmatch "([^\t=]+)=?([^\t]*)" do
      if meaning ~= "" then kernel.meanings[types.split(type_name)] = meaning end
      if type_name == "local" then
        kernel.local_parameter = #kernel.types + 1
        kernel.locals = kernel.locals + 1
      else
        kernel.types[#kernel.types + 1] = type_name
      end
    end
    kernels[name] = kernel
  end
  return { arch = request.arch, kernels = kernels }
end

--- Raises an error unless a kernel exists and has the declared parameters.
---@param name string
---@param signature string
---@param kernel table? as `metadata` describes it
local function check_signature(name, signature, kernel)
  if not kernel then return kiln.fail("load", "the program has no kernel '%s'", name) end
  if kernel.locals > 1 then
    kiln.fail("load", "%s has more than the one __local pointer that `shared` can size", name)
  end
  local parameters = kiln.device.parameters(name, signature)
  local matches = #parameters == #kernel.types
  for i = 1, matches and #parameters or 0 do
    matches = matches and types.fits(parameters[i], kernel.types[i], kernel.meanings)
  end
  if matches then return end
  local notes = {}
  for type_name, meaning in pairs(kernel.meanings) do
    notes[#notes + 1] = ("; %s is %s"):format(type_name, meaning)
  end
  table.sort(notes)
  kiln.fail(
    "load",
    "the parameters of %s are (%s), not those declared: %s%s",
    name,
    table.concat(kernel.types, ", "),
    signature,
    table.concat(notes)
  )
end

---@param artifact kiln.Artifact
---@param request kiln.Request
---@return table
local function load(artifact, request)
  local kernels = metadata(artifact, request).kernels
  local specs = {}
  for name, signature in pairs(request.functions or {}) do
    check_signature(name, signature, kernels[name])
    specs[name] = { signature = signature, metadata = kernels[name] }
  end
  return kiln.device.module("opencl", { bytes = artifact:read(), arch = request.arch }, specs)
end

return {
  name = "opencl",
  options = options,
  settings = {
    driver = { type = "string", default = "libOpenCL.so.1", doc = "the ICD loader's library" },
  },
  env = VARIABLES,
  device_env = DEVICE_VARIABLES,
  bundle = {
    cpu = false,
    target = function(request)
      return device_of(request).arch
    end,
    ignores = { "device", "driver" },
  },
  plan = plan,
  alias = common.alias,
  load = load,
  metadata = metadata,
  driver = driver,
  dialect = function()
    return require("kiln.plugins.lib.dialects.c").new "opencl"
  end,
  jit = common.jit("opencl", function(request, device)
    request.device = device
  end),
  probe = function()
    return ("%d devices, the first %s"):format(
      #kiln.device.list "opencl",
      kiln.device.open("opencl").name
    )
  end,
  examples = {
    good = {
      source = "kernel void clear(global float *x) { x[get_global_id(0)] = 0; }",
      functions = { clear = "void (float *)" },
    },
    bad = { source = "kernel void broken(" },
  },
}
