-- The kiln.Driver for OpenCL, in which a stream is a command queue and a module is a program. It
-- binds the ICD loader, and also gives build.lua its helpers for calling OpenCL. A test checks
-- these declarations against CL/cl.h.
local bindings = require "kiln.plugins.lib.gpu.bindings"
local ffi = require "ffi"
local kiln = require "kiln"

jit.on(true, true)

local M = {}

local INFO = "unsigned, size_t, void *, size_t *)" -- how the clGet...Info functions end
local WAITS = "unsigned, void **, void **)" -- how the clEnqueue... functions end
local BORROWED_MAX = 256 -- how many of the caller's queues a context retains
local LIST_MAX = 64 -- how many platforms are listed, and how many devices of each

M.functions = {
  platforms = { "clGetPlatformIDs", "int (unsigned, void **, unsigned *)" },
  devices = { "clGetDeviceIDs", "int (void *, uint64_t, unsigned, void **, unsigned *)" },
  device_info = { "clGetDeviceInfo", "int (void *, " .. INFO },
  context_info = { "clGetContextInfo", "int (void *, " .. INFO },
  program_info = { "clGetProgramInfo", "int (void *, " .. INFO },
  kernel_info = { "clGetKernelInfo", "int (void *, " .. INFO },
  build_info = { "clGetProgramBuildInfo", "int (void *, void *, " .. INFO },
  group_info = { "clGetKernelWorkGroupInfo", "int (void *, void *, " .. INFO },
  argument_info = { "clGetKernelArgInfo", "int (void *, unsigned, " .. INFO },
  event_time = { "clGetEventProfilingInfo", "int (void *, " .. INFO },
  new_context = { "clCreateContext", "void *(void *, unsigned, void **, void *, void *, int *)" },
  retain_context = { "clRetainContext", "int (void *)" },
  new_stream = { "clCreateCommandQueue", "void *(void *, void *, uint64_t, int *)" },
  retain_stream = { "clRetainCommandQueue", "int (void *)" },
  free_stream = { "clReleaseCommandQueue", "int (void *)" },
  finish = { "clFinish", "int (void *)" },
  flush = { "clFlush", "int (void *)" },
  allocate = { "clCreateBuffer", "void *(void *, uint64_t, size_t, void *, int *)" },
  free = { "clReleaseMemObject", "int (void *)" },
  write = {
    "clEnqueueWriteBuffer",
    "int (void *, void *, unsigned, size_t, size_t, const void *, " .. WAITS,
  },
  read = {
    "clEnqueueReadBuffer",
    "int (void *, void *, unsigned, size_t, size_t, void *, " .. WAITS,
  },
  copy = {
    "clEnqueueCopyBuffer",
    "int (void *, void *, void *, size_t, size_t, size_t, " .. WAITS,
  },
  marker = { "clEnqueueMarkerWithWaitList", "int (void *, " .. WAITS },
  barrier = { "clEnqueueBarrierWithWaitList", "int (void *, " .. WAITS },
  wait = { "clWaitForEvents", "int (unsigned, void **)" },
  free_event = { "clReleaseEvent", "int (void *)" },
  from_source = {
    "clCreateProgramWithSource",
    "void *(void *, unsigned, const char **, size_t *, int *)",
  },
  from_binary = {
    "clCreateProgramWithBinary",
    "void *(void *, unsigned, void **, size_t *, const char **, int *, int *)",
  },
  build = { "clBuildProgram", "int (void *, unsigned, void **, const char *, void *, void *)" },
  unload = { "clReleaseProgram", "int (void *)" },
  new_kernel = { "clCreateKernel", "void *(void *, const char *, int *)" },
  free_kernel = { "clReleaseKernel", "int (void *)" },
  set_argument = { "clSetKernelArg", "int (void *, unsigned, size_t, const void *)" },
  launch = {
    "clEnqueueNDRangeKernel",
    "int (void *, void *, unsigned, size_t *, size_t *, size_t *, " .. WAITS,
  },
}

M.constants = {
  CL_DEVICE_TYPE_ALL = 0xFFFFFFFF,
  CL_DEVICE_GLOBAL_MEM_SIZE = 0x101F,
  CL_DEVICE_LOCAL_MEM_SIZE = 0x1023,
  CL_DEVICE_NAME = 0x102B,
  CL_DEVICE_VENDOR = 0x102C,
  CL_DRIVER_VERSION = 0x102D,
  CL_DEVICE_VERSION = 0x102F,
  CL_DEVICE_PLATFORM = 0x1031,
  CL_CONTEXT_DEVICES = 0x1081,
  CL_CONTEXT_PLATFORM = 0x1084,
  CL_QUEUE_PROFILING_ENABLE = 2,
  CL_MEM_READ_WRITE = 1,
  CL_PROGRAM_BINARY_SIZES = 0x1165,
  CL_PROGRAM_BINARIES = 0x1166,
  CL_PROGRAM_KERNEL_NAMES = 0x1168,
  CL_PROGRAM_BUILD_LOG = 0x1183,
  CL_KERNEL_NUM_ARGS = 0x1191,
  CL_KERNEL_ARG_ADDRESS_QUALIFIER = 0x1196,
  CL_KERNEL_ARG_TYPE_NAME = 0x1198,
  CL_KERNEL_ARG_ADDRESS_LOCAL = 0x119C,
  CL_KERNEL_COMPILE_WORK_GROUP_SIZE = 0x11B1,
  CL_KERNEL_LOCAL_MEM_SIZE = 0x11B2,
  CL_PROFILING_COMMAND_END = 0x1283,
  CL_BUILD_PROGRAM_FAILURE = -11,
  CL_MEM_OBJECT_ALLOCATION_FAILURE = -4,
  CL_OUT_OF_RESOURCES = -5,
  CL_PROFILING_INFO_NOT_AVAILABLE = -7,
  CL_INVALID_CONTEXT = -34,
  CL_INVALID_COMMAND_QUEUE = -36,
  CL_INVALID_MEM_OBJECT = -38,
  CL_INVALID_BINARY = -42,
  CL_INVALID_BUILD_OPTIONS = -43,
  CL_INVALID_ARG_SIZE = -51,
  CL_INVALID_WORK_GROUP_SIZE = -54,
  CL_INVALID_WORK_ITEM_SIZE = -55,
  CL_INVALID_BUFFER_SIZE = -61,
}
local K = M.constants

local api ---@type table<string, any>
local devices = {} ---@type ffi.cdata*[]

---@param status integer
---@return string
local function error_text(status)
  for name, value in pairs(K) do
    if value == status then return name end
  end
  return "error " .. status
end

--- Raises an error unless a status means success.
---@param status integer
---@param action string what was attempted, for the error
function M.check(status, action)
  if status ~= 0 then kiln.fail("device", "OpenCL could not %s: %s", action, error_text(status)) end
end
local check = M.check

--- Calls a function that returns a new object, and gives its status through a last parameter.
---@param name string a key of M.functions
---@return ffi.cdata*
function M.create(name, ...)
  local status = ffi.new "int[1]" ---@type any
  local arguments = { ... }
  local count = select("#", ...) + 1
  arguments[count] = status
  local object = api[name](unpack(arguments, 1, count))
  check(status[0], (name:gsub("_", " ")))
  return object
end

--- Calls one of the clGet...Info functions twice, for the size of the answer and then its bytes.
---@param name string a key of M.functions, which is followed by the object and the field
---@return string
function M.info(name, ...)
  local size = ffi.new "size_t[1]" ---@type any
  local arguments = { ... } ---@type any[]
  local last = #arguments
  local function query(capacity, buffer)
    arguments[last + 1], arguments[last + 2], arguments[last + 3] = capacity, buffer, size
    check(api[name](unpack(arguments, 1, last + 3)), (name:gsub("_", " ")))
  end
  query(0, nil)
  local buffer = ffi.new("char[?]", size[0] + 1)
  query(size[0], buffer)
  return ffi.string(buffer, size[0])
end

--- Calls M.info with the remaining arguments, and reads the answer as one value.
---@param ctype string the value's C type
---@return any
function M.value(ctype, ...)
  local bytes = M.info(...)
  local value = ffi.cast(ctype .. " *", bytes)[0]
  return bytes and value -- Using `bytes` here keeps it from being collected before it is read.
end

---@param device ffi.cdata*
---@param field integer
---@return string
local function device_text(device, field)
  return M.info("device_info", device, field):match "%Z*"
end

--- Fills `devices` with the devices of every platform.
local function find_devices()
  local platforms = ffi.new("void *[?]", LIST_MAX) ---@type any
  local found = ffi.new("void *[?]", LIST_MAX) ---@type any
  local count = ffi.new "unsigned[1]" ---@type any
  if api.platforms(LIST_MAX, platforms, count) ~= 0 then return end
  for i = 0, math.min(count[0], LIST_MAX) - 1 do
    local status = api.devices(platforms[i], K.CL_DEVICE_TYPE_ALL, LIST_MAX, found, count)
    local found_count = status == 0 and math.min(count[0], LIST_MAX) or 0
    for j = 0, found_count - 1 do
      devices[#devices + 1] = found[j]
    end
  end
end

local driver = {}
local shared = {} -- kiln's own context for each device, by the device's index
local adopted = {} -- every context in use, by its address as text

function driver.count()
  return #devices
end

--- Describes a device. Its `arch` names all that a binary depends on, the driver's version
--- included.
function driver.describe(index)
  local device = devices[index + 1]
  local parts = {}
  for i, field in ipairs {
    K.CL_DEVICE_NAME,
    K.CL_DEVICE_VENDOR,
    K.CL_DEVICE_VERSION,
    K.CL_DRIVER_VERSION,
  } do
    parts[i] = device_text(device, field)
  end
  local memory = tonumber(M.value("uint64_t", "device_info", device, K.CL_DEVICE_GLOBAL_MEM_SIZE))
  return { index = index, name = parts[1], arch = table.concat(parts, "; "), memory = memory }
end

--- Starts using a context. The context is retained, so that its address is never reused.
function driver.adopt(handle)
  local id = tostring(handle)
  if adopted[id] then return adopted[id] end
  if #M.info("context_info", handle, K.CL_CONTEXT_DEVICES) > ffi.sizeof "void *" then
    kiln.fail("device", "this OpenCL context has several devices: give kiln one that has one")
  end
  local device = M.value("void *", "context_info", handle, K.CL_CONTEXT_DEVICES)
  for i, each in ipairs(devices) do
    if each == device then
      adopted[id] = { id = id, handle = handle, device = device, index = i - 1 }
      adopted[id].streams = {} -- every queue that `sync` must wait for, by its address
      adopted[id].borrowed = {} -- a list of those that are the caller's
    end
  end
  if not adopted[id] then kiln.fail("device", "this OpenCL context is on a sub-device") end
  check(api.retain_context(handle), "retain the context")
  adopted[id].queue = driver.new_stream(adopted[id])
  return adopted[id]
end

function driver.open(index)
  if shared[index] then return shared[index] end
  local platform = M.value("intptr_t", "device_info", devices[index + 1], K.CL_DEVICE_PLATFORM)
  local properties = ffi.new("intptr_t[3]", K.CL_CONTEXT_PLATFORM, platform, 0)
  local device = ffi.new("void *[1]", devices[index + 1])
  shared[index] = driver.adopt(M.create("new_context", properties, 1, device, nil, nil))
  return shared[index]
end

function driver.current()
  if not devices[1] then
    kiln.fail("device", "OpenCL finds no device: install a driver, such as pocl-opencl-icd")
  end
  return shared[0] or driver.open(0)
end

-- OpenCL has no current context, so there is nothing to enter or leave.
function driver.enter() end

function driver.leave() end

for _, name in ipairs { "free", "free_event", "unload" } do
  driver[name] = function(_, handle)
    check(api[name](handle), name)
  end
end

function driver.allocate(context, bytes)
  return M.create("allocate", context.handle, K.CL_MEM_READ_WRITE, bytes, nil)
end

---@param stream ffi.cdata*
---@return number
local function address_of(stream)
  return tonumber(ffi.cast("uintptr_t", stream)) --[[@as number]]
end

--- Waits for the caller's queues that have been given work, and releases them.
---@param context table
local function return_borrowed(context)
  for i = #context.borrowed, 1, -1 do
    driver.free_stream(context, table.remove(context.borrowed, i))
  end
end

--- Gives the queue to put work on. OpenCL cannot wait for a whole context, so a queue of the
--- caller's is retained until the next `sync`. That call may never come, so their number is
--- bounded.
---@param context table
---@param stream ffi.cdata*?
---@return ffi.cdata*
local function queue_for(context, stream)
  if not stream then return context.queue end
  if context.streams[address_of(stream)] then return stream end
  if #context.borrowed == BORROWED_MAX then return_borrowed(context) end
  check(api.retain_stream(stream), "use the stream")
  context.streams[address_of(stream)] = stream
  table.insert(context.borrowed, stream)
  return stream
end

function driver.write(context, to, from, bytes, stream)
  if bytes > 0 then
    check(api.write(queue_for(context, stream), to, 0, 0, bytes, from, 0, nil, nil), "write")
  end
end

function driver.read(context, to, from, bytes, stream)
  if bytes > 0 then
    check(api.read(queue_for(context, stream), from, 0, 0, bytes, to, 0, nil, nil), "read")
  end
end

function driver.copy(context, to, from, bytes, stream)
  if bytes > 0 then
    check(api.copy(queue_for(context, stream), from, to, 0, 0, bytes, 0, nil, nil), "copy")
  end
end

function driver.new_stream(context)
  local stream = M.create("new_stream", context.handle, context.device, K.CL_QUEUE_PROFILING_ENABLE)
  context.streams[address_of(stream)] = stream
  return stream
end

function driver.sync_stream(context, stream)
  check(api.finish(stream or context.queue), "finish")
end

function driver.free_stream(context, stream)
  context.streams[address_of(stream)] = nil
  driver.sync_stream(context, stream)
  check(api.free_stream(stream), "free a stream")
end

function driver.sync(context)
  return_borrowed(context)
  for _, stream in pairs(context.streams) do
    driver.sync_stream(context, stream)
  end
end

--- Records an event. The queue is flushed, since only then may another queue wait for the event.
function driver.record(context, stream)
  local event = ffi.new "void *[1]" ---@type any
  check(api.marker(stream or context.queue, 0, nil, event), "record an event")
  check(api.flush(stream or context.queue), "flush")
  return event[0]
end

function driver.sync_event(_, event)
  check(api.wait(1, ffi.new("void *[1]", event)), "wait for an event")
end

function driver.await_event(context, stream, event)
  check(
    api.barrier(stream or context.queue, 1, ffi.new("void *[1]", event), nil),
    "wait for an event"
  )
end

function driver.elapsed(_, from, to)
  local function time_of(event)
    return M.value("int64_t", "event_time", event, K.CL_PROFILING_COMMAND_END)
  end
  return tonumber(time_of(to) - time_of(from)) / 1e9
end

function driver.load(context, image)
  local arch = driver.describe(context.index).arch
  if arch ~= image.arch then
    kiln.fail(
      "device",
      "this kernel was built for '%s', and the device is '%s': set `device`",
      image.arch,
      arch
    )
  end
  local device = ffi.new("void *[1]", context.device)
  local size = ffi.new("size_t[1]", #image.bytes)
  local bytes = ffi.new("const char *[1]", { image.bytes })
  local program = M.create("from_binary", context.handle, 1, device, size, bytes, nil)
  check(api.build(program, 1, device, nil, nil, nil), "build a binary")
  return program
end

--- Makes a kernel's function handle. The kernel may have a __local pointer for which a launch has
--- no argument, so `places` gives each argument's index among the kernel's parameters, from 0.
function driver.find(context, program, kernel)
  local local_place = kernel.metadata.local_parameter
  local places = {}
  local sizes = {}
  for i, parameter in ipairs(kernel.parameters) do
    local follows_local = local_place and i >= local_place
    places[i] = follows_local and i or i - 1
    sizes[i] = parameter.size
  end
  local handle = ffi.gc(M.create("new_kernel", program, kernel.symbol), api.free_kernel)
  local total = M.value("uint64_t", "device_info", context.device, K.CL_DEVICE_LOCAL_MEM_SIZE)
  local own = M.value("uint64_t", "group_info", handle, context.device, K.CL_KERNEL_LOCAL_MEM_SIZE)
  return {
    handle = handle,
    shared = tonumber(total) - tonumber(own), -- what its __local arrays leave
    places = places,
    sizes = sizes,
    local_place = local_place,
  }
end

-- Every launch reuses these, so that a launch allocates nothing.
local global = ffi.new "size_t[3]" ---@type any
local group = ffi.new "size_t[3]" ---@type any

--- Sets a kernel's arguments, and the size of its __local pointer if it has one.
---@param func kiln.FunctionHandle
---@param arguments any
---@param shared_bytes integer
---@return string? cause of a failure
local function set_arguments(func, arguments, shared_bytes)
  local kernel = func.handle
  local places = func.places
  for i = 1, #places do
    local status = api.set_argument(kernel, places[i], func.sizes[i], arguments[i - 1])
    if status ~= 0 then return ("argument %d: %s"):format(i, error_text(status)) end
  end
  shared_bytes = func.local_place and math.max(shared_bytes, 1) or 0
  if shared_bytes > func.shared then return "the device has less shared memory" end
  if not func.local_place then return nil end
  local status = api.set_argument(kernel, func.local_place - 1, shared_bytes, nil)
  return status ~= 0 and error_text(status) or nil
end

function driver.launch(context, func, arguments, x, y, z, w, h, d, shared_bytes, stream)
  local cause = set_arguments(func, arguments, shared_bytes)
  if cause then return cause end
  global[0], global[1], global[2] = x * w, y * h, z * d
  group[0], group[1], group[2] = w, h, d
  local queue = queue_for(context, stream)
  local dimensions = y * h > 1 and 2 or 1
  if z * d > 1 then dimensions = 3 end
  if w * h * d == 0 then return "a block cannot be empty" end
  local status = api.launch(queue, func.handle, dimensions, nil, global, group, 0, nil, nil)
  return status ~= 0 and error_text(status) or nil
end

--- Opens OpenCL. A process has one ICD loader, so later calls ignore the path.
---@param path string the ICD loader's library
---@return kiln.Driver
---@return table<string, any> api
function M.open(path)
  if not api then
    api = bindings.open(
      path,
      M.functions,
      "there is no OpenCL: install ocl-icd-libopencl1 and a driver"
    )
    find_devices()
  end
  return driver, api
end

return M
