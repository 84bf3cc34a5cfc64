-- The kiln.Driver for AMD's devices. It binds the HIP runtime, and gives plugins/lib/gpu/driver.lua
-- what is particular to HIP. A test checks these declarations against hip_runtime_api.h.
local bindings = require "kiln.plugins.lib.gpu.bindings"
local drivers = require "kiln.plugins.lib.gpu.driver"
local ffi = require "ffi"
local kiln = require "kiln"

jit.on(true, true)

ffi.cdef 'uintptr_t kiln_hip_thread(void) __asm__("pthread_self");'

local M = {}

M.functions = {
  init = { "hipInit", "int (unsigned)" },
  error_name = { "hipGetErrorName", "const char *(int)" },
  take_error = { "hipGetLastError", "int (void)" },
  count = { "hipGetDeviceCount", "int (int *)" },
  device = { "hipDeviceGet", "int (int *, int)" },
  name = { "hipDeviceGetName", "int (char *, int, int)" },
  memory = { "hipDeviceTotalMem", "int (size_t *, int)" },
  properties = { "hipGetDeviceProperties", "int (void *, int)" },
  properties_6 = { "hipGetDevicePropertiesR0600", "int (void *, int)" }, -- from ROCm 6 on
  get_device = { "hipGetDevice", "int (int *)" },
  set_device = { "hipSetDevice", "int (int)" },
  sync = { "hipDeviceSynchronize", "int (void)" },
  allocate = { "hipMalloc", "int (void **, size_t)" },
  free = { "hipFree", "int (void *)" },
  write = { "hipMemcpyHtoDAsync", "int (void *, const void *, size_t, void *)" },
  read = { "hipMemcpyDtoHAsync", "int (void *, void *, size_t, void *)" },
  copy = { "hipMemcpyDtoDAsync", "int (void *, void *, size_t, void *)" },
  clear = { "hipMemsetD8Async", "int (void *, unsigned char, size_t, void *)" },
  is_capturing = { "hipStreamIsCapturing", "int (void *, int *)" },
  new_stream = { "hipStreamCreateWithFlags", "int (void **, unsigned)" },
  free_stream = { "hipStreamDestroy", "int (void *)" },
  sync_stream = { "hipStreamSynchronize", "int (void *)" },
  await_event = { "hipStreamWaitEvent", "int (void *, void *, unsigned)" },
  new_event = { "hipEventCreateWithFlags", "int (void **, unsigned)" },
  record = { "hipEventRecord", "int (void *, void *)" },
  free_event = { "hipEventDestroy", "int (void *)" },
  sync_event = { "hipEventSynchronize", "int (void *)" },
  elapsed = { "hipEventElapsedTime", "int (float *, void *, void *)" },
  load = { "hipModuleLoadData", "int (void **, const void *)" },
  unload = { "hipModuleUnload", "int (void *)" },
  find = { "hipModuleGetFunction", "int (void **, void *, const char *)" },
  launch = {
    "hipModuleLaunchKernel",
    "int (void *, " .. ("unsigned, "):rep(7) .. "void *, void **, void **)",
  },
}

--- The declarations that ROCm 5's header lacks. Their test uses the header that comes with Triton.
M.later = {
  functions = {
    launch_cooperative = {
      "hipModuleLaunchCooperativeKernel",
      "int (void *, " .. ("unsigned, "):rep(7) .. "void *, void **)",
    },
    launch_configured = { "hipDrvLaunchKernelEx", "int (const void *, void *, void **, void **)" },
  },
  constants = { hipLaunchAttributeCooperative = 2 },
}
setmetatable(M.functions, { __index = M.later.functions })
local CLUSTER_DIMENSION = 4 -- Only the newest headers name this attribute.
local STREAM_PER_THREAD = 2

M.constants = { hipErrorNoDevice = 100, hipErrorInvalidDevice = 101, hipErrorNoBinaryForGpu = 209 }
local K = M.constants
M.PROPERTIES_SIZE = 4096 -- room for any version's hipDeviceProp_t

--- Makes the driver's functions for contexts. HIP has exactly one context for each device.
---@param api table
---@param check function
---@return table
local function contexts(api, check)
  local self = {}
  local known = {} -- contexts, by the device's index
  local index = ffi.new "int[1]" ---@type any
  local get_device = api.get_device
  function self.open(number)
    known[number] = known[number] or { index = number, handle = ffi.new "void *" }
    return known[number]
  end
  function self.adopt()
    kiln.fail("usage", "HIP has no contexts to adopt: give the device's index")
  end
  function self.current()
    check(get_device(index), "find the current device")
    return known[index[0]] or self.open(index[0])
  end
  function self.enter(context)
    check(get_device(index), "find the current device")
    if index[0] == context.index then return nil end
    check(api.set_device(context.index), "set device")
    return index[0]
  end
  function self.leave(previous)
    api.set_device(previous)
  end
  return self
end

--- Makes the vendor's `launch_with`. Without a cluster, the only attribute left is `cooperative`.
---@param api table
---@return function
local function launcher(api)
  return function(attributes, func, config, arguments)
    if attributes.overlap then return "HIP cannot overlap launches" end
    if attributes.x > 0 then
      if not api.launch_configured then return "clusters need ROCm 7" end
      drivers.add_attribute(CLUSTER_DIMENSION, attributes.x, attributes.y, attributes.z)
      drivers.add_attribute(
        M.later.constants.hipLaunchAttributeCooperative,
        attributes.cooperative and 1 or 0
      )
      return (api.launch_configured(config, func.handle, arguments, nil))
    end
    if not api.launch_cooperative then return "a cooperative launch needs a newer ROCm" end
    local x, y, z, w, h, d = config.x, config.y, config.z, config.w, config.h, config.d
    local launch = api.launch_cooperative
    return (launch(func.handle, x, y, z, w, h, d, config.shared, config.stream, arguments))
  end
end

--- Identifies a stream. One handle stands for the default stream of every thread, so that stream is
--- identified by its thread.
---@param stream ffi.cdata*?
---@return number?
local function stream_id(_, stream)
  local address = ffi.cast("uintptr_t", stream or 0)
  return (tonumber(address == STREAM_PER_THREAD and ffi.C.kiln_hip_thread() or address))
end

--- Gives a device's processor and its features, such as "gfx90a:sramecc+:xnack-". The layout of
--- hipDeviceProp_t differs between versions, but its last "gfx" text is always gcnArchName.
---@param api table
---@param index integer
---@param check function
---@return string
local function target_of(api, index, check)
  local buffer = ffi.new("char[?]", M.PROPERTIES_SIZE)
  check((api.properties_6 or api.properties)(buffer, index), "describe the device")
  return ffi.string(buffer, M.PROPERTIES_SIZE):match ".*(gfx%x+[%w:+-]*)" or "unknown"
end

--- Tells whether code for an architecture runs on a device. Generic code is left for the runtime to
--- judge, since the runtimes that know of it do not abort.
---@param arch string what the code was built for
---@param target string as `target_of` gives it
---@return boolean
local function runs_on(arch, target)
  for feature in arch:gmatch ":[^:]+" do
    if not target:find(feature, 1, true) then return false end
  end
  return arch:find "%-generic" ~= nil or arch:match "^%w+" == target:match "^%w+"
end

--- Raises an error for code that the device cannot run. ROCm 5 would abort the process.
---@param image kiln.Image
---@param target string
local function check_image(image, target)
  for _, arch in ipairs(image.arch) do
    if runs_on(arch, target) then return end
  end
  kiln.fail("device", "%s", drivers.wrong_arch(image, target))
end

--- Opens and starts the HIP runtime.
---@param path string the runtime's library
---@return kiln.Driver
function M.open(path)
  local api = bindings.open(path, M.functions, "there is no HIP runtime: install ROCm")
  return drivers.new {
    name = "HIP",
    api = api,
    no_device = { [K.hipErrorNoDevice] = true, [K.hipErrorInvalidDevice] = true },
    contexts = function(check)
      return contexts(api, check)
    end,
    probe = "get_device",
    context_functions = { "get_device", "set_device" },
    extend = function(driver)
      driver.stream_id = stream_id
    end,
    launch_with = launcher(api),
    target = function(index, check)
      return target_of(api, index, check)
    end,
    error_text = function(status)
      api.take_error() -- Otherwise the host would blame this error on its own next launch.
      return ffi.string(api.error_name(status))
    end,
    load = api.load, -- hipModuleLoadDataEx ignores its options, so HIP has no log to give.
    check_image = check_image,
    explain_load = function(image, arch, status)
      return status == K.hipErrorNoBinaryForGpu and drivers.wrong_arch(image, arch) or nil
    end,
  }
end

return M
