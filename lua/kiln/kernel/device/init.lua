-- kiln.device: one small interface over CUDA, HIP and OpenCL, with which a program can allocate
-- buffers and launch the kernels that it has built. The runtime knows no vendor's API. The backend
-- of the same name supplies a driver, whose interface is declared here.
--
-- This file is loaded with kiln, so it loads the rest of its folder only when that is needed.
local backends = require "kiln.engine.backends"
local errors = require "kiln.base.errors"

local M = {}

--- A driver's context. A driver returns the same table for the same context, so it can be a key.
---@class kiln.GpuContext
---@field id? number|string the driver's own identifier, which is never reused for another context
---@field handle ffi.cdata*
---@field index integer the index of its device, from 0

---@class kiln.DeviceInfo
---@field index integer from 0
---@field name string
---@field arch string what to compile for
---@field memory number in bytes

--- What a backend's `driver` returns. Handles are raw, and a nil stream is the default stream. The
--- functions from `allocate` on are called with their context entered. Each function but `launch`
--- raises an error of kind "device" if it fails.
---@class kiln.Driver
---@field count fun(): integer returns the number of devices
---@field describe fun(index: integer): kiln.DeviceInfo
---@field open fun(index: integer): kiln.GpuContext returns the device's shared (primary) context
---@field adopt fun(handle: ffi.cdata*): kiln.GpuContext wraps a context of the caller's
---@field current fun(): kiln.GpuContext returns the calling thread's context, or else device 0's
---@field identity? number the address of the function by which libkiln knows the driver
---@field current_index? fun(): integer returns that context's device, without creating a context
---@field enter fun(context: kiln.GpuContext): any makes a context current, and returns a token for
---`leave`, or nil if nothing had to change
---@field leave fun(token: any) restores the context that was current before
---@field allocate fun(context: kiln.GpuContext, bytes: number): ffi.cdata*
---@field free fun(context: kiln.GpuContext, buffer: ffi.cdata*)
---@field write fun(context: kiln.GpuContext, to: any, from: any, bytes: number, stream: any)
---@field read fun(context: kiln.GpuContext, to: any, from: any, bytes: number, stream: any)
---@field copy fun(context: kiln.GpuContext, to: any, from: any, bytes: number, stream: any)
---@field new_stream fun(context: kiln.GpuContext): ffi.cdata*
---@field free_stream fun(context: kiln.GpuContext, stream: ffi.cdata*)
---@field sync_stream fun(context: kiln.GpuContext, stream: any)
---@field is_capturing? fun(context: kiln.GpuContext, stream: any): boolean only for an API that
---can capture graphs
---@field sync fun(context: kiln.GpuContext)
---@field record fun(context: kiln.GpuContext, stream: any): ffi.cdata* returns a new event
---@field free_event fun(context: kiln.GpuContext, event: ffi.cdata*)
---@field sync_event fun(context: kiln.GpuContext, event: ffi.cdata*)
---@field await_event fun(context: kiln.GpuContext, stream: any, event: ffi.cdata*)
---@field elapsed fun(context: kiln.GpuContext, from: ffi.cdata*, to: ffi.cdata*): number seconds
---@field load fun(context: kiln.GpuContext, image: kiln.Image): ffi.cdata*
---@field unload fun(context: kiln.GpuContext, module: ffi.cdata*)
---@field find fun(context: kiln.GpuContext, module: any, kernel: kiln.Kernel): kiln.FunctionHandle
---@field launch fun(...): string? queues a kernel, and returns the cause if that fails. It takes
---the context, the function handle, the arguments' addresses, three dimensions of the grid, three
---of the block, the bytes of shared memory, the stream, and perhaps kiln.LaunchAttributes.
---@field has_launch_attributes? boolean whether `launch` takes launch attributes
---@field native? table<string, ffi.cdata*> the C functions by which a host can launch without Lua:
---`launch`, and either `context_id`, `push` and `pop`, or `get_device` and `set_device`

---@param kind string
---@return kiln.Driver
local function driver_of(kind)
  local backend = backends.get(kind)
  if not backend.driver then errors.raise("usage", "the backend %s has no devices", kind) end
  return backend.driver()
end

--- Lists the devices of a kind. Raises an error if the machine has no driver for them.
---@param kind string "cuda", "rocm" or "opencl"
---@return kiln.DeviceInfo[]
function M.list(kind)
  local driver = driver_of(kind)
  local list = {}
  for i = 1, driver.count() do
    list[i] = driver.describe(i - 1)
  end
  return list
end

---@param kind string
---@param driver kiln.Driver
---@param index any
local function check_index(kind, driver, index)
  if type(index) ~= "number" then
    local format = "a device is named by its index or a context, not a %s"
    errors.raise("usage", format, errors.type_of(index))
  end
  local count = driver.count()
  if not require("kiln.base.ranges").is_integer(index, 0, count - 1) then
    errors.raise("device", "there is no %s device %s: %d found, from 0", kind, index, count)
  end
end

---@param kind string
---@param driver kiln.Driver
---@param which any as for `open`
---@return kiln.GpuContext
local function open_context(kind, driver, which)
  local callers = require "kiln.kernel.device.callers"
  if which == nil then return (callers.context(driver)) end
  if type(which) == "cdata" or type(which) == "userdata" then
    return driver.adopt(require("ffi").cast("void *", which))
  end
  check_index(kind, driver, which)
  local context = driver.open(which)
  callers.choose(driver, context)
  return context
end

--- Opens a device.
---@param kind string "cuda", "rocm" or "opencl"
---@param which? integer|ffi.cdata*|userdata the device's index, from 0, or the raw handle of a
---context of the caller's; by default, the caller's current context
---@return kiln.Device
function M.open(kind, which)
  local driver = driver_of(kind)
  local context = open_context(kind, driver, which)
  return require("kiln.kernel.device.objects").device(kind, driver, context)
end

--- Describes the device that `open(kind)` would return. This avoids creating a context if it can,
--- because a context may take hundreds of megabytes.
---@param kind string "cuda", "rocm" or "opencl"
---@return kiln.DeviceInfo
function M.current(kind)
  local driver = driver_of(kind)
  return driver.describe(require("kiln.kernel.device.callers").index(driver))
end

--- Makes the table of kernels that a backend's `load` returns. Each kernel is loaded into a context
--- when it is first launched there.
---@param kind string the kind of device, which is the name of the backend that has its driver
---@param image kiln.Image the binary
---@param kernels table<string, kiln.KernelSpec> the kernels in the binary, by name
---@return table<string, kiln.Kernel>
function M.module(kind, image, kernels)
  local function get_driver()
    return driver_of(kind)
  end
  return require("kiln.kernel.device.kernels").module(kind, get_driver, image, kernels)
end

--- Parses a kernel's signature, for a backend.
---@param name string the kernel's name
---@param signature string such as "void (float *, int)"
---@param types? kiln.DeviceTypes finds the types of the backend's own language
---@return kiln.Parameter[]
function M.parameters(name, signature, types)
  return require("kiln.kernel.device.parameters").read(name, signature, types)
end

return M
