-- kiln.device: one small interface over GPUs. A backend supplies each kind's driver.
local backends = require "kiln.engine.backends"
local errors = require "kiln.base.errors"

local M = {}

--- A context, as a driver knows it. There is one table for each, which serves as its key.
---@class kiln.Context
---@field id? number|string the driver's own, never reused for another
---@field handle ffi.cdata*
---@field index integer of its device, from 0

---@class kiln.DeviceInfo
---@field index integer
---@field name string
---@field arch string
---@field memory number bytes

--- Handles are raw, and a nil stream is the default one. Each function raises an error of kind
--- "device" if it fails. Those from `allocate` on are called with their context entered.
---@class kiln.Driver
---@field count fun(): integer
---@field describe fun(index: integer): kiln.DeviceInfo
---@field open fun(index: integer): kiln.Context the device's shared context
---@field adopt fun(handle: ffi.cdata*): kiln.Context
---@field current fun(): kiln.Context the calling thread's, or else device 0's
---@field current_index? fun(): integer the same one's index, where that spares making a context
---@field enter fun(context: kiln.Context): any what `leave` needs; nil if nothing had to change
---@field leave fun(token: any)
---@field allocate fun(context: kiln.Context, bytes: number): ffi.cdata*
---@field free fun(context: kiln.Context, buffer: ffi.cdata*)
---@field write fun(context: kiln.Context, to: any, from: any, bytes: number, stream: any)
---@field read fun(context: kiln.Context, to: any, from: any, bytes: number, stream: any)
---@field copy fun(context: kiln.Context, to: any, from: any, bytes: number, stream: any)
---@field new_stream fun(context: kiln.Context): ffi.cdata*
---@field free_stream fun(context: kiln.Context, stream: ffi.cdata*)
---@field sync_stream fun(context: kiln.Context, stream: any)
---@field is_capturing? fun(context: kiln.Context, stream: any): boolean where there are graphs
---@field sync fun(context: kiln.Context)
---@field record fun(context: kiln.Context, stream: any): ffi.cdata* a new event
---@field free_event fun(context: kiln.Context, event: ffi.cdata*)
---@field sync_event fun(context: kiln.Context, event: ffi.cdata*)
---@field await_event fun(context: kiln.Context, stream: any, event: ffi.cdata*)
---@field elapsed fun(context: kiln.Context, from: ffi.cdata*, to: ffi.cdata*): number seconds
---@field load fun(context: kiln.Context, image: kiln.Image): ffi.cdata*
---@field unload fun(context: kiln.Context, module: ffi.cdata*)
---@field find fun(context: kiln.Context, module: ffi.cdata*, kernel: kiln.Kernel): kiln.Entrance
---@field launch fun(...): string? takes context, entrance, arguments, three of grid and of block,
--- shared, stream and perhaps a kiln.Manner; and returns the cause of a failure, where the others
--- raise it
---@field has_manners? boolean whether `launch` heeds that

---@param kind string
---@return kiln.Driver
local function driver_of(kind)
  local backend = backends.get(kind)
  if not backend.driver then errors.raise("usage", "the backend %s has no devices", kind) end
  return backend.driver()
end

--- The devices of a kind: "cuda", "rocm" or "opencl". Raises an error if there is no driver.
---@param kind string
---@return kiln.DeviceInfo[]
function M.list(kind)
  local driver, list = driver_of(kind), {}
  for i = 1, driver.count() do
    list[i] = driver.describe(i - 1)
  end
  return list
end

--- A device by its index, from 0; by a context of the caller's; or with neither, the current one.
---@param kind string
---@param which? integer|ffi.cdata*|userdata
---@return kiln.Device
function M.open(kind, which)
  local driver, objects = driver_of(kind), require "kiln.kernel.device.objects"
  if which == nil then return objects.device(kind, driver, driver.current()) end
  if type(which) ~= "number" then
    if type(which) ~= "cdata" and type(which) ~= "userdata" then
      errors.raise("usage", "a device is named by its index or a context, not a %s", type(which))
    end
    return objects.device(kind, driver, driver.adopt(require("ffi").cast("void *", which)))
  end
  if which % 1 ~= 0 or which < 0 or which >= driver.count() then
    errors.raise(
      "device",
      "there is no %s device %s: %d found, from 0",
      kind,
      which,
      driver.count()
    )
  end
  return objects.device(kind, driver, driver.open(which))
end

--- The device that `open` would give, without opening it: a context can take hundreds of megabytes.
---@param kind string
---@return kiln.DeviceInfo
function M.current(kind)
  local driver = driver_of(kind)
  local has_shortcut = driver.current_index and driver.count() > 0
  return driver.describe(has_shortcut and driver.current_index() or driver.current().index)
end

--- For a backend's `load`: a table of kernels, each loaded when it is first launched in a context.
---@param kind string
---@param image kiln.Image
---@param kernels table<string, kiln.KernelSpec>
---@return table<string, kiln.Kernel>
function M.module(kind, image, kernels)
  return require("kiln.kernel.device.kernels").module(kind, function()
    return driver_of(kind)
  end, image, kernels)
end

--- For a backend: the parameters in a kernel's signature.
---@param name string
---@param signature string
---@return kiln.Parameter[]
function M.parameters(name, signature)
  return require("kiln.base.signatures").parameters(name, signature)
end

return M
