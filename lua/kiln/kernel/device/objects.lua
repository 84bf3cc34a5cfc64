-- GPU devices, and their buffers, streams and events. Each object wraps a raw handle of a driver,
-- checks what the user passes, and calls the driver with the right context entered. kiln frees the
-- handles that it created. It never frees a handle that the caller gave it to adopt.
local ctypes = require "kiln.base.ctypes"
local dtypes = require "kiln.kernel.dtypes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"

local M = {}

--- A GPU, with one context on it.
---@class kiln.Device: kiln.DeviceInfo
---@field kind string "cuda", "rocm" or "opencl"
---@field handle ffi.cdata* the context's raw handle
---@field context kiln.GpuContext
---@field driver kiln.Driver
local Device = {}
Device.__index = Device

--- What buffers, streams and events have in common.
---@class kiln.Resource
---@field device kiln.Device
---@field handle ffi.cdata*? the raw handle; nil once it is freed
---@field owner? ffi.cdata* what `M.owner` returned, unless the handle was adopted
---@field releaser? string the name of the driver's function that frees the handle
---@field is_freed? any a C flag, which a host that keeps a copy of the handle adds and reads

---@class kiln.Buffer: kiln.Resource
---@field count integer its number of elements
---@field bytes number
---@field element kiln.Element
local Buffer = { what = "buffer" }
Buffer.__index = Buffer

---@class kiln.Stream: kiln.Resource
local Stream = { what = "stream" }
Stream.__index = Stream

---@class kiln.GpuEvent: kiln.Resource
local Event = { what = "event" }
Event.__index = Event

local devices = {} ---@type table<kiln.GpuContext, kiln.Device>

--- Returns the one device object that stands for a context.
---@param kind string
---@param driver kiln.Driver
---@param context kiln.GpuContext
---@return kiln.Device
function M.device(kind, driver, context)
  if not devices[context] then
    local device = driver.describe(context.index) --[[@as kiln.Device]]
    device.kind = kind
    device.driver = driver
    device.context = context
    device.handle = context.handle
    devices[context] = setmetatable(device, Device)
  end
  return devices[context]
end

--- Calls one of a driver's functions in a context, and then restores the thread's own context.
---@param driver kiln.Driver
---@param context kiln.GpuContext
---@param action string the function's name
---@param ... any its arguments after the context
---@return any
function M.within(driver, context, action, ...)
  local token = driver.enter(context)
  local ok, result = pcall(driver[action], context, ...)
  if token then driver.leave(token) end
  if not ok then error(result, 0) end
  return result
end

--- Calls one of the driver's functions in this device's context.
---@param action string the function's name
---@param ... any its arguments after the context
---@return any
function Device:call(action, ...)
  return M.within(self.driver, self.context, action, ...)
end

--- The handles whose owners have been collected. Freeing a handle can synchronise the device, which
--- would spoil a launch or a graph capture that the collector happened to run in. So a handle is
--- freed only when the next object of its kind, or the next buffer, is created. A module waits for
--- `device:sync`: see kernels.lua.
---@type table<string, { driver: kiln.Driver, context: kiln.GpuContext, handle: ffi.cdata* }[]>
local garbage = {} -- by releaser

--- Returns an object that owns a handle. Once the object is collected, `release` frees the handle.
---@param driver kiln.Driver
---@param context kiln.GpuContext
---@param releaser string the name of the driver's function that frees the handle
---@param handle ffi.cdata*
---@return ffi.cdata*
function M.owner(driver, context, releaser, handle)
  garbage[releaser] = garbage[releaser] or {}
  return ffi.gc(ffi.new "char[1]", function()
    table.insert(garbage[releaser], { driver = driver, context = context, handle = handle })
  end)
end

--- Frees the handles of one kind whose owners have been collected. A failure is ignored, because it
--- means that the context is gone or has faulted, and has taken its resources with it.
---@param releaser string the name of the driver's function that frees them
---@param context? kiln.GpuContext if given, the handles of other contexts are left
function M.release(releaser, context)
  local list = garbage[releaser]
  if not (list and list[1]) then return end
  garbage[releaser] = {}
  for _, item in ipairs(list) do
    if context and item.context ~= context then
      table.insert(garbage[releaser], item)
    else
      pcall(M.within, item.driver, item.context, releaser, item.handle)
    end
  end
end

local function release_all()
  for releaser in pairs(garbage) do
    if releaser ~= "unload" then M.release(releaser) end
  end
end

---@param device kiln.Device
---@param class table Buffer, Stream or Event
---@param handle ffi.cdata*
---@param releaser? string nil for a handle that is adopted
---@return any
local function new_resource(device, class, handle, releaser)
  local owner = releaser and M.owner(device.driver, device.context, releaser, handle)
  local resource = { device = device, handle = handle, owner = owner, releaser = releaser }
  return setmetatable(resource, class)
end

--- Frees the handle now, unless it was adopted. Any later use of the object is an error.
---@param self kiln.Resource
local function free(self)
  local handle = self.handle
  local owner = self.owner
  self.handle = nil
  self.owner = nil
  if self.is_freed then self.is_freed[0] = true end
  if not owner then return end
  ffi.gc(owner, nil)
  self.device:call(assert(self.releaser), handle)
end
Buffer.free = free
Stream.free = free
Event.free = free

local ADDRESSES = ranges.integer(64, false)

---@param handle ffi.cdata*|userdata|number a pointer or an address
---@return ffi.cdata*
local function pointer_of(handle)
  if type(handle) == "number" and not ranges.holds(ADDRESSES, handle) then
    errors.raise("usage", "a raw handle cannot be %s", plain.show(handle))
  end
  return (ffi.cast("void *", handle))
end
jit.on(pointer_of)

--- Returns the raw handle of a buffer, stream or event. The default stream's is nil.
---@param value any such an object, or a raw handle as a pointer or an address, or nil
---@param what "buffer"|"stream"|"event" which sort of object is expected
---@return ffi.cdata*?
function M.handle_of(value, what)
  local kind = type(value)
  if kind == "nil" then return nil end
  if kind == "table" and value.what == what then
    return value.handle or errors.raise("usage", "this %s has been freed", what)
  end
  if kind ~= "cdata" and kind ~= "number" and kind ~= "userdata" then
    errors.raise("usage", "expected a %s or its raw handle, not a %s", what, kind)
  end
  local handle = pointer_of(value)
  if what == "stream" and handle == nil then return nil end -- Stream 0 is the default stream.
  return handle
end
jit.on(M.handle_of)

--- The type of a buffer's elements.
---@class kiln.Element
---@field array any the FFI type of a variable-length array of them
---@field pointer ffi.cdata* a null pointer to one, to compare a parameter's type with
---@field name string in C
---@field size integer in bytes

local elements = {} ---@type table<string, kiln.Element> by name, since the FFI never frees a type

---@param name string a C type, or else a name that kiln.dtype takes
---@return kiln.Element
local function element_of(name)
  if elements[name] then return elements[name] end
  local is_c_type, size = pcall(ffi.sizeof, name)
  local dtype = not is_c_type and dtypes.find(name)
  if dtype then
    elements[name] = element_of(dtype.c)
  elseif is_c_type and size then
    elements[name] = {
      name = name,
      size = size,
      array = ffi.typeof(name .. "[?]"),
      pointer = ffi.new(name .. " *"),
    }
  else
    errors.raise("usage", "'%s' is not a C type with a size", name)
  end
  return elements[name]
end

--- Allocates device memory. A failure may only mean that other buffers are waiting to be collected,
--- so it is followed by a full collection and another try. The last resort is to unload modules.
---@param device kiln.Device
---@param bytes number
---@return ffi.cdata*
local function allocate(device, bytes)
  -- The collector sees only a few bytes of a buffer, so it is told of the rest.
  collectgarbage("step", math.min(bytes / 1024, 2 ^ 30))
  release_all()
  local ok, handle = pcall(device.call, device, "allocate", bytes)
  if ok then return handle end
  collectgarbage()
  release_all()
  ok, handle = pcall(device.call, device, "allocate", bytes)
  if ok then return handle end
  pcall(device.sync, device)
  return device:call("allocate", bytes)
end

---@param device kiln.Device
---@param element string
---@param count integer
---@param handle ffi.cdata*
---@param releaser? string nil for memory that is adopted
---@return kiln.Buffer
local function new_buffer(device, element, count, handle, releaser)
  local buffer = new_resource(device, Buffer, handle, releaser)
  buffer.element = element_of(element)
  buffer.count = count
  buffer.bytes = count * buffer.element.size
  return buffer
end

--- Returns a buffer in the device's memory.
---@param element string a C type or a tensor's type, such as "float" or "fp16"
---@param count integer|number[] the number of elements, or a list of them to fill the buffer with
---@param handle? ffi.cdata*|integer the caller's own memory to adopt, in place of new memory
---@return kiln.Buffer
function Device:buffer(element, count, handle)
  if type(count) == "table" then return self:buffer(element, #count, handle):write(count) end
  if not ranges.is_integer(count, 0, 2 ^ 1023) then
    errors.raise("usage", "a buffer needs a count of elements, or a list of them, not '%s'", count)
  end
  if handle then return new_buffer(self, element, count, pointer_of(handle)) end
  local bytes = math.max(count * element_of(element).size, 1)
  return new_buffer(self, element, count, allocate(self, bytes), "free")
end

--- Returns a buffer of bytes for a backend to use in a launch. `buffer` first frees the program's
--- collected buffers, which may wait for the whole device, so here that is left until memory runs
--- out.
---@param bytes integer above 0
---@return kiln.Buffer
function Device:scratch(bytes)
  local ok, handle = pcall(self.call, self, "allocate", bytes)
  return new_buffer(self, "uint8_t", bytes, ok and handle or allocate(self, bytes), "free")
end

--- Returns a stream on the device.
---@param handle? ffi.cdata*|integer the caller's own stream to adopt, in place of a new one
---@return kiln.Stream
function Device:stream(handle)
  if handle then return new_resource(self, Stream, pointer_of(handle)) end
  M.release "free_stream"
  return new_resource(self, Stream, self:call "new_stream", "free_stream")
end

--- Returns an event that happens when the work queued so far on a stream is done.
---@param stream? kiln.Stream by default, the default stream
---@return kiln.GpuEvent
function Device:event(stream)
  M.release "free_event"
  local handle = self:call("record", M.handle_of(stream, "stream"))
  return new_resource(self, Event, handle, "free_event")
end

--- Waits for all the work that is queued on the device, and then unloads its collected modules.
function Device:sync()
  self:call "sync"
  M.release("unload", self.context)
end

--- Raises an error if host memory holds numbers of another type than a buffer does. Bytes, on
--- either side, may stand for any type.
---@param buffer kiln.Buffer
---@param memory ffi.cdata* an array or a pointer
local function check_element_type(buffer, memory)
  local described = ctypes.describe(memory)
  if described.kind ~= "array" and described.kind ~= "pointer" then return end
  local held = described.element --[[@as kiln.CType]]
  while described.kind == "array" and held.kind == "array" do
    held = held.element --[[@as kiln.CType]]
  end
  local name = held.name
  if held.kind == "complex" then name = "complex " .. held.element.name end
  local is_byte = held.kind == "integer" and held.size == 1
  local is_untyped = is_byte or held.kind == "void" or held.kind == "struct"
  if not name or is_untyped or buffer.element.size <= 1 then return end
  local ok, fits = pcall(ffi.istype, name .. " *", buffer.element.pointer)
  if ok and not fits then
    local format = "the buffer holds %s, and that is %s"
    errors.raise("usage", format, buffer.element.name, ctypes.name(memory))
  end
end

--- Raises an error unless a buffer's whole content can be copied to or from some host memory.
---@param buffer kiln.Buffer
---@param memory any a string, an array or a pointer
local function check_memory(buffer, memory)
  local size
  if type(memory) == "string" then
    size = #memory
  elseif type(memory) == "cdata" then
    check_element_type(buffer, memory)
    -- How much lies behind a pointer is the caller's affair.
    size = ctypes.describe(memory).kind == "pointer" and math.huge or ffi.sizeof(memory) or 0
  else
    errors.raise("usage", "expected an array or a pointer, not a %s", errors.type_of(memory))
  end
  if size < buffer.bytes then
    errors.raise("usage", "the buffer has %d bytes, but that has only %d", buffer.bytes, size)
  end
end

--- Converts a list to a host array of a buffer's element type.
---@param buffer kiln.Buffer
---@param list any[]
---@return ffi.cdata*
local function array_of(buffer, list)
  if #list > buffer.count then
    errors.raise("usage", "the buffer holds %d elements, and the list has %d", buffer.count, #list)
  end
  if type(next(list)) == "string" and #list == 0 then
    errors.raise("usage", "expected a list of elements, not a %s", errors.type_of(list))
  end
  local is_complex = ctypes.describe(buffer.element.array).element.kind == "complex"
  for i = 1, table.maxn(list) do
    local item = list[i]
    if type(item) == "nil" or not is_complex and ranges.is_complex(item) then
      errors.raise("usage", "a buffer of %s cannot hold %s", buffer.element.name, tostring(item))
    end
  end
  local misfit = ctypes.misfit(ctypes.bounds(buffer.element.array), list)
  if misfit then
    errors.raise("usage", "a buffer of %s cannot hold %s", buffer.element.name, plain.show(misfit))
  end
  local ok, array = pcall(buffer.element.array, #list, list)
  if not ok then errors.raise("usage", "the list is not of %s: %s", buffer.element.name, array) end
  return array
end

--- Fills the buffer from the host. This waits for the copy, unless it is given both a stream and
--- FFI memory. That memory must then last until the stream is done.
---@param from number[]|string|ffi.cdata* a list of elements, their bytes, or an array or pointer
---@param stream? kiln.Stream the stream to copy on
---@return kiln.Buffer self
function Buffer:write(from, stream)
  local raw_stream = M.handle_of(stream, "stream")
  local memory = type(from) == "table" and array_of(self, from) or from
  check_memory(self, memory)
  self.device:call("write", M.handle_of(self, "buffer"), memory, self.bytes, raw_stream)
  if not stream or type(from) ~= "cdata" then self.device:call("sync_stream", raw_stream) end
  return memory and self -- Using `memory` here keeps it from being collected during the wait.
end

--- Copies the buffer to the host. This waits for the copy, unless it is given both arguments.
---@param into? ffi.cdata* an array or a pointer; by default, a new array
---@param stream? kiln.Stream the stream to copy on
---@return ffi.cdata* memory
function Buffer:read(into, stream)
  local memory = into or self.element.array(self.count)
  local raw_stream = M.handle_of(stream, "stream")
  check_memory(self, type(memory) == "cdata" and memory) -- A string cannot be written to.
  self.device:call("read", memory, M.handle_of(self, "buffer"), self.bytes, raw_stream)
  if not (into and stream) then self.device:call("sync_stream", raw_stream) end
  return memory
end

--- Fills the buffer from another buffer, without waiting.
---@param from kiln.Buffer a buffer that is at least as large, on the same kind of device
---@param stream? kiln.Stream the stream to copy on
---@return kiln.Buffer self
function Buffer:copy(from, stream)
  if getmetatable(from) ~= Buffer or from.bytes < self.bytes then
    errors.raise("usage", "copy needs a buffer of at least %d bytes", self.bytes)
  end
  if from.device.driver ~= self.device.driver then
    errors.raise("usage", "cannot copy a %s buffer to a %s one", from.device.kind, self.device.kind)
  end
  local target = M.handle_of(self, "buffer")
  local source = M.handle_of(from, "buffer")
  self.device:call("copy", target, source, self.bytes, M.handle_of(stream, "stream"))
  return self
end

--- Waits for all the work that is queued on the stream.
function Stream:sync()
  self.device:call("sync_stream", M.handle_of(self, "stream"))
end

--- Makes the stream's later work wait for an event. The host does not wait.
---@param event kiln.GpuEvent an event, usually of another stream
function Stream:wait(event)
  self.device:call("await_event", M.handle_of(self, "stream"), M.handle_of(event, "event"))
end

--- Waits until the event has happened.
function Event:sync()
  self.device:call("sync_event", M.handle_of(self, "event"))
end

--- Waits for this event and an earlier one, and returns the time between them on the device.
---@param earlier kiln.GpuEvent the event to measure from
---@return number seconds
function Event:since(earlier)
  self.device:call("sync_event", M.handle_of(earlier, "event"))
  self:sync()
  return self.device:call("elapsed", M.handle_of(earlier, "event"), M.handle_of(self, "event"))
end

return M
