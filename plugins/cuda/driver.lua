-- The kiln.Driver for NVIDIA's devices. It binds the CUDA driver library, and gives
-- plugins/lib/gpu/driver.lua what is particular to CUDA: contexts, launch attributes, tensor maps
-- and the reasons for errors. A test checks these declarations against cuda.h.
local bindings = require "kiln.plugins.lib.gpu.bindings"
local drivers = require "kiln.plugins.lib.gpu.driver"
local ffi = require "ffi"
local kiln = require "kiln"

jit.on(true, true)

local M = {}

-- A CUdeviceptr is 64 bits, and is passed as a pointer is.
M.functions = {
  init = { "cuInit", "int (unsigned)" },
  version = { "cuDriverGetVersion", "int (int *)" },
  error_name = { "cuGetErrorName", "int (int, const char **)" },
  count = { "cuDeviceGetCount", "int (int *)" },
  device = { "cuDeviceGet", "int (int *, int)" },
  name = { "cuDeviceGetName", "int (char *, int, int)" },
  memory = { "cuDeviceTotalMem_v2", "int (size_t *, int)" },
  attribute = { "cuDeviceGetAttribute", "int (int *, int, int)" },
  retain = { "cuDevicePrimaryCtxRetain", "int (void **, int)" },
  get_context = { "cuCtxGetCurrent", "int (void **)" },
  set_context = { "cuCtxSetCurrent", "int (void *)" },
  context_id = { "cuCtxGetId", "int (void *, uint64_t *)" },
  context_device = { "cuCtxGetDevice", "int (int *)" },
  push = { "cuCtxPushCurrent_v2", "int (void *)" },
  pop = { "cuCtxPopCurrent_v2", "int (void **)" },
  sync = { "cuCtxSynchronize", "int (void)" },
  allocate = { "cuMemAlloc_v2", "int (void **, size_t)" },
  free = { "cuMemFree_v2", "int (void *)" },
  write = { "cuMemcpyHtoDAsync_v2", "int (void *, const void *, size_t, void *)" },
  read = { "cuMemcpyDtoHAsync_v2", "int (void *, void *, size_t, void *)" },
  copy = { "cuMemcpyDtoDAsync_v2", "int (void *, void *, size_t, void *)" },
  clear = { "cuMemsetD8Async", "int (void *, unsigned char, size_t, void *)" },
  stream_id = { "cuStreamGetId", "int (void *, uint64_t *)" },
  is_capturing = { "cuStreamIsCapturing", "int (void *, int *)" },
  new_stream = { "cuStreamCreate", "int (void **, unsigned)" },
  free_stream = { "cuStreamDestroy_v2", "int (void *)" },
  sync_stream = { "cuStreamSynchronize", "int (void *)" },
  await_event = { "cuStreamWaitEvent", "int (void *, void *, unsigned)" },
  new_event = { "cuEventCreate", "int (void **, unsigned)" },
  record = { "cuEventRecord", "int (void *, void *)" },
  free_event = { "cuEventDestroy_v2", "int (void *)" },
  sync_event = { "cuEventSynchronize", "int (void *)" },
  elapsed = { "cuEventElapsedTime", "int (float *, void *, void *)" },
  load = { "cuModuleLoadDataEx", "int (void **, const void *, unsigned, int *, void **)" },
  unload = { "cuModuleUnload", "int (void *)" },
  find = { "cuModuleGetFunction", "int (void **, void *, const char *)" },
  get_attribute = { "cuFuncGetAttribute", "int (int *, int, void *)" },
  set_attribute = { "cuFuncSetAttribute", "int (void *, int, int)" },
  launch = {
    "cuLaunchKernel",
    "int (void *, " .. ("unsigned, "):rep(7) .. "void *, void **, void **)",
  },
  launch_configured = { "cuLaunchKernelEx", "int (const void *, void *, void **, void **)" },
  map_tensor = {
    "cuTensorMapEncodeTiled",
    "int (void *, int, uint32_t, void *, const uint64_t *, const uint64_t *, const uint32_t *, "
      .. "const uint32_t *, int, int, int, int)",
  },
}

M.constants = {
  CUDA_ERROR_NOT_INITIALIZED = 3,
  CUDA_ERROR_STUB_LIBRARY = 34,
  CUDA_ERROR_DEVICE_UNAVAILABLE = 46,
  CUDA_ERROR_NO_DEVICE = 100,
  CUDA_ERROR_NO_BINARY_FOR_GPU = 209,
  CUDA_ERROR_INVALID_PTX = 218,
  CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222,
  CUDA_ERROR_ILLEGAL_ADDRESS = 700,
  CUDA_ERROR_ASSERT = 710,
  CUDA_ERROR_ILLEGAL_INSTRUCTION = 715,
  CUDA_ERROR_MISALIGNED_ADDRESS = 716,
  CUDA_ERROR_LAUNCH_FAILED = 719,
  CU_JIT_ERROR_LOG_BUFFER = 5,
  CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
  CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
  CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14,
  CU_LAUNCH_ATTRIBUTE_COOPERATIVE = 2,
  CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4,
  CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE = 5,
  CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
  CU_CLUSTER_SCHEDULING_POLICY_SPREAD = 1,
  CU_TENSOR_MAP_INTERLEAVE_NONE = 0,
  CU_TENSOR_MAP_L2_PROMOTION_L2_128B = 2,
  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0,
  CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA = 1,
}
for name, value in pairs(require "kiln.plugins.lib.gpu.tensor_map_types") do
  M.constants[name] = value
end
local K = M.constants

local PORTABLE_CLUSTER_MAX = 8
local LOG_SIZE = 8192

-- These errors are no fault of the call that gets them, so the message gives the real cause.
local FAULT = "an earlier kernel has faulted, and this process can use CUDA no more"
local CAUSES = {
  [K.CUDA_ERROR_NOT_INITIALIZED] = "the driver does not survive a fork: start a new process",
  [K.CUDA_ERROR_STUB_LIBRARY] = "this is the toolkit's stub, and no driver: see LD_LIBRARY_PATH",
  [K.CUDA_ERROR_DEVICE_UNAVAILABLE] = "the GPU is likely in exclusive-process mode, and another "
    .. "process has a context on it: see nvidia-smi",
  [K.CUDA_ERROR_ILLEGAL_ADDRESS] = FAULT,
  [K.CUDA_ERROR_ASSERT] = FAULT,
  [K.CUDA_ERROR_ILLEGAL_INSTRUCTION] = FAULT,
  [K.CUDA_ERROR_MISALIGNED_ADDRESS] = FAULT,
  [K.CUDA_ERROR_LAUNCH_FAILED] = FAULT,
}

--- Makes the driver's functions for contexts. A context is known by its id, because its address may
--- be reused once it is destroyed.
---@param api table
---@param check function
---@return table
local function contexts(api, check)
  local self = {}
  local get = drivers.getter(check, api)
  local known = {} -- contexts, by id
  local primaries = {} -- each device's primary context, by the device's index
  local handle = ffi.new "void *[1]" ---@type any
  local id = ffi.new "uint64_t[1]" ---@type any
  local context_id = api.context_id
  function self.adopt(context)
    check(context_id(context, id), "use the context")
    local number = tonumber(id[0]) or 0
    if not known[number] then
      check(api.push(context), "use the context")
      known[number] = { id = number, handle = context, index = get("int", "context_device") }
      api.pop(handle)
    end
    return known[number]
  end
  local function is_alive(context)
    local status = context_id(context.handle, id)
    if CAUSES[status] then check(status, "use the context") end
    return status == 0 and id[0] == context.id
  end
  local function retain(index)
    check(api.retain(handle, get("int", "device", index)), "open device " .. index)
    return handle[0]
  end
  function self.open(index)
    local context = primaries[index]
    if not (context and is_alive(context)) then -- The host may have reset it.
      context = self.adopt(retain(index))
      primaries[index] = context
    end
    if get("void *", "get_context") == nil then
      check(api.set_context(context.handle), "set context")
    end
    return context
  end
  function self.current()
    local context = context_id(nil, id) == 0 and known[tonumber(id[0])]
    if context then return context end
    local current = get("void *", "get_context")
    return current ~= nil and self.adopt(current) or self.open(0)
  end
  function self.current_index()
    return get("void *", "get_context") ~= nil and self.current().index or 0
  end
  function self.enter(context)
    if context_id(nil, id) == 0 and id[0] == context.id then return nil end
    if not is_alive(context) then kiln.fail("device", "this CUDA context has been destroyed") end
    check(api.push(context.handle), "enter the context")
    return true
  end
  function self.leave()
    api.pop(handle)
  end
  return self
end

--- Writes a version as MAJOR.MINOR.
---@param version integer as CUDA_VERSION has it
---@return string
local function dotted(version)
  return ("%d.%d"):format(version / 1000, version % 1000 / 10)
end

---@param api table
---@return integer
local function driver_version(api)
  local version = ffi.new "int[1]" ---@type any
  api.version(version)
  return version[0]
end

--- Makes the vendor's `load`, which keeps what the driver's compiler and linker say if they reject
--- a module.
---@param api table
---@return fun(module: ffi.cdata*, bytes: string): integer, string
local function loader(api)
  local log = ffi.new("char[?]", LOG_SIZE + 1) ---@type any
  local options = ffi.new("int[2]", K.CU_JIT_ERROR_LOG_BUFFER, K.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
  local values = ffi.new("void *[2]", log) ---@type any
  local size = ffi.cast("void *", LOG_SIZE)
  return function(module, bytes)
    log[0] = 0
    values[1] = size -- The driver replaces it by the log's length.
    local status = api.load(module, bytes, 2, options, values)
    return status, ffi.string(log)
  end
end

--- Explains a failed load if the driver is too old. A cubin loads on any driver of its major
--- version, but PTX needs a driver as new as its toolkit.
---@param api table
---@param image kiln.Image
---@param status integer
---@return string?
local function explain_age(api, image, status)
  local driver = driver_version(api)
  local found, toolkit = pcall(image.toolkit)
  if not (found and toolkit) then return nil end
  local needed = toolkit - toolkit % 1000
  if status == K.CUDA_ERROR_UNSUPPORTED_PTX_VERSION then needed = toolkit end
  if driver >= needed then return nil end
  local format = "the driver is for CUDA %s, older than the toolkit's %s: update the driver, "
    .. "or set KILN_CUDA_HOME to a toolkit no newer than it"
  return format:format(dotted(driver), dotted(toolkit))
end

--- Explains a failed load if the binary is for another device. The driver calls PTX for a later
--- device invalid.
---@param image kiln.Image
---@param arch string the device's architecture
---@param status integer
---@return string?
local function explain_arch(image, arch, status)
  local is_later = tonumber(image.arch[1]:match "%d+") > tonumber(arch:match "%d+")
  local is_wrong = status == K.CUDA_ERROR_NO_BINARY_FOR_GPU
    or status == K.CUDA_ERROR_INVALID_PTX and is_later
  return is_wrong and drivers.wrong_arch(image, arch) or nil
end

--- Makes the vendor's `launch_with`.
---@param api table
---@return function
local function launcher(api)
  local add = drivers.add_attribute
  return function(attributes, func, config, arguments)
    local cluster_size = attributes.x * attributes.y * attributes.z
    if cluster_size > PORTABLE_CLUSTER_MAX and not func.allows_any_cluster then
      local allowed = K.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
      func.allows_any_cluster = api.set_attribute(func.handle, allowed, 1) == 0
    end
    if attributes.overlap then add(K.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 1) end
    if attributes.cooperative then add(K.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1) end
    if attributes.x > 0 then
      add(K.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, attributes.x, attributes.y, attributes.z)
      add(
        K.CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
        K.CU_CLUSTER_SCHEDULING_POLICY_SPREAD
      )
    end
    return (api.launch_configured(config, func.handle, arguments, nil))
  end
end

--- What a tensor map is made from. Its lists begin with the innermost dimension.
---@class kiln.Tiling
---@field data ffi.cdata*
---@field type integer a CUtensorMapDataType
---@field swizzle integer a CUtensorMapSwizzle
---@field shape integer[]
---@field strides integer[] in bytes
---@field box integer[]
---@field pads_with_nan boolean

--- Works around a driver bug. Drivers up to 13.1 set a bit that lets the hardware read beyond a
--- tensor of under 128 KiB. CUTLASS and Triton clear that bit too.
---@param api table
---@param words any the tensor map, as 64-bit words
---@param tiling kiln.Tiling
local function mend_small_map(api, words, tiling)
  local last_byte = 0
  for i, size in ipairs(tiling.shape) do
    last_byte = last_byte + (size - 1) * tiling.strides[i]
  end
  if last_byte + 1 < 128 * 1024 and driver_version(api) <= 13010 then
    words[1] = words[1] - bit.band(words[1], 2 ^ 21)
  end
end

---@param api table
---@param map ffi.cdata* a CUtensorMap to fill
---@param tiling kiln.Tiling
---@return integer status
local function map_tensor(api, map, tiling)
  local rank = #tiling.shape
  local status = api.map_tensor(
    map,
    tiling.type,
    rank,
    tiling.data,
    ffi.new("uint64_t[?]", rank, tiling.shape),
    ffi.new("uint64_t[?]", rank, { unpack(tiling.strides, 2) }),
    ffi.new("uint32_t[?]", rank, tiling.box),
    ffi.new("uint32_t[?]", rank, 1),
    K.CU_TENSOR_MAP_INTERLEAVE_NONE,
    tiling.swizzle,
    K.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    tiling.pads_with_nan and K.CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA
      or K.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
  )
  mend_small_map(api, ffi.cast("uint64_t *", map), tiling)
  return status
end

--- Adds the driver's functions that HIP lacks or does differently.
---@param api table
---@param driver table
---@param check function
local function extend(api, driver, check)
  local id = ffi.new "uint64_t[1]" ---@type any
  -- One handle stands for the default stream of every thread, but each such stream has its own id.
  function driver.stream_id(_, stream)
    check(api.stream_id(stream, id), "identify the stream")
    return (tonumber(id[0]))
  end
  function driver.map_tensor(_, map, tiling)
    check(map_tensor(api, map, tiling), "make a tensor map")
  end
end

--- Opens and starts the CUDA driver.
---@param path string the driver's library
---@return kiln.Driver
function M.open(path)
  local api = bindings.open(path, M.functions, "there is no CUDA driver: install NVIDIA's")
  if not api.context_id then
    local format = "the driver is for CUDA %s, and kiln needs 12.0 or later: update the driver"
    kiln.fail("device", format, dotted(driver_version(api)))
  end
  return drivers.new {
    name = "CUDA",
    api = api,
    no_device = { [K.CUDA_ERROR_NO_DEVICE] = true },
    shared_attribute = K.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
    contexts = function(check)
      return contexts(api, check)
    end,
    probe = "get_context",
    context_functions = { "context_id", "push", "pop" },
    extend = function(driver, check)
      extend(api, driver, check)
    end,
    launch_with = launcher(api),
    target = function(index, check)
      local get = drivers.getter(check, api)
      local device = get("int", "device", index)
      local major = get("int", "attribute", K.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
      local minor = get("int", "attribute", K.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
      return ("sm_%d%d"):format(major, minor)
    end,
    error_text = function(status)
      local name = ffi.new "const char *[1]" ---@type any
      local text = api.error_name(status, name) == 0 and ffi.string(name[0]) or "error " .. status
      return CAUSES[status] and ("%s (%s)"):format(text, CAUSES[status]) or text
    end,
    load = loader(api),
    explain_load = function(image, arch, status)
      return explain_age(api, image, status) or explain_arch(image, arch, status)
    end,
  }
end

return M
