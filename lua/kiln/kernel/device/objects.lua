-- Devices, and their buffers, streams and events. What kiln made it frees; what it adopted it does
-- not.
local ctypes = require "kiln.base.ctypes"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local plain = require "kiln.base.plain"
local ranges = require "kiln.base.ranges"

local M = {}

---@class kiln.Device: kiln.DeviceInfo
---@field kind string
---@field handle ffi.cdata* its context
---@field context kiln.Context
---@field driver kiln.Driver
local Device = {}
Device.__index = Device

---@class kiln.Resource
---@field device kiln.Device
---@field handle ffi.cdata*? nil once freed
---@field owner? ffi.cdata* frees it when collected
---@field releaser? string the driver's function that does

---@class kiln.Buffer: kiln.Resource
---@field count integer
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

local devices = {} ---@type table<kiln.Context, kiln.Device>

---@param kind string
---@param driver kiln.Driver
---@param context kiln.Context
---@return kiln.Device
function M.device(kind, driver, context)
  if not devices[context] then
    local device = driver.describe(context.index) --[[@as kiln.Device]]
    device.kind, device.driver, device.context, device.handle =
      kind, driver, context, context.handle
    devices[context] = setmetatable(device, Device)
  end
  return devices[context]
end

--- Calls one of a driver's functions in a context, and leaves the thread's own as it was.
---@param driver kiln.Driver
---@param context kiln.Context
---@param action string
---@return any
function M.within(driver, context, action, ...)
  local token = driver.enter(context)
  local ok, result = pcall(driver[action], context, ...)
  if token then driver.leave(token) end
  if not ok then error(result, 0) end
  return result
end

---@param action string
---@return any
function Device:call(action, ...)
  return M.within(self.driver, self.context, action, ...)
end

--- Freeing can synchronise, which would spoil a launch or a graph capture that the collector
--- happened to run in. So what is collected waits for the next of its kind, or the next buffer.
local collected = {} ---@type table<string, table[]> by releaser: the arguments for `within`

--- A token that has `handle` released some time after it is collected.
---@param driver kiln.Driver
---@param context kiln.Context
---@param releaser string
---@param handle ffi.cdata*
---@return ffi.cdata*
function M.owner(driver, context, releaser, handle)
  collected[releaser] = collected[releaser] or {}
  return ffi.gc(ffi.new "char[1]", function()
    table.insert(collected[releaser], { driver, context, releaser, handle })
  end)
end

--- A failure is passed over: the context has gone or faulted, and its resources with it.
---@param releaser string
function M.release(releaser)
  local list = collected[releaser]
  while list and list[1] do
    pcall(M.within, unpack(table.remove(list)))
  end
end

local function release_all()
  for releaser in pairs(collected) do
    M.release(releaser)
  end
end

---@param device kiln.Device
---@param class table
---@param handle ffi.cdata*
---@param releaser? string
---@return any
local function resource(device, class, handle, releaser)
  local owner = releaser and M.owner(device.driver, device.context, releaser, handle)
  return setmetatable(
    { device = device, handle = handle, owner = owner, releaser = releaser },
    class
  )
end

---@param self kiln.Resource
local function free(self)
  local handle, owner = self.handle, self.owner
  self.handle, self.owner = nil, nil
  if owner then self.device:call(self.releaser or "", ffi.gc(owner, nil) and handle) end
end
Buffer.free, Stream.free, Event.free = free, free, free

local ADDRESSES = ranges.integer(64, false)

---@param handle ffi.cdata*|userdata|number
---@return ffi.cdata*
local function pointer_of(handle)
  if type(handle) == "number" and not ranges.holds(ADDRESSES, handle) then
    errors.raise("usage", "a raw handle cannot be %s", plain.show(handle))
  end
  return (ffi.cast("void *", handle))
end
jit.on(pointer_of)

--- The raw handle of one of these objects, of a pointer, or of an address.
---@param value any
---@param what "buffer"|"stream"|"event"
---@return ffi.cdata*?
function M.handle_of(value, what)
  local kind = type(value)
  if kind == "table" and value.what == what then
    return value.handle or errors.raise("usage", "this %s has been freed", what)
  end
  if kind == "cdata" or kind == "number" or kind == "userdata" then
    local handle = pointer_of(value)
    return (what ~= "stream" or handle ~= nil) and handle or nil -- Stream 0 is the default one.
  end
  return value ~= nil
      and errors.raise("usage", "expected a %s or its raw handle, not a %s", what, kind)
    or nil
end
jit.on(M.handle_of)

---@class kiln.Element
---@field array any a ctype
---@field pointer ffi.cdata* a null one, to compare a parameter's type with
---@field name string
---@field size integer

local elements = {} ---@type table<string, kiln.Element>

---@param name string
---@return kiln.Element
local function element_of(name)
  local dtype = not elements[name]
    and not pcall(ffi.sizeof, name)
    and require("kiln.kernel.dtypes").find(name)
  if dtype then elements[name] = element_of(dtype.c) end
  if not elements[name] then
    local ok, size = pcall(ffi.sizeof, name)
    if not (ok and size) then errors.raise("usage", "'%s' is not a C type with a size", name) end
    elements[name] = {
      name = name,
      size = size --[[@as integer]],
      array = ffi.typeof(name .. "[?]"),
      pointer = ffi.new(name .. " *"),
    }
  end
  return elements[name]
end

--- Running out may only mean that buffers are waiting to be collected.
---@param device kiln.Device
---@param bytes number
---@return ffi.cdata*
local function allocate(device, bytes)
  collectgarbage("step", math.min(bytes / 1024, 2 ^ 30)) -- To Lua, a buffer is a few bytes.
  release_all()
  local ok, handle = pcall(device.call, device, "allocate", bytes)
  if ok then return handle end
  collectgarbage()
  release_all()
  return device:call("allocate", bytes)
end

--- A buffer of `count` elements, or holding a list of them; or one over the caller's `handle`.
---@param element string a C type or a tensor's, such as "float" or "fp16"
---@param count integer|number[]
---@param handle? ffi.cdata*|integer
---@return kiln.Buffer
function Device:buffer(element, count, handle)
  if type(count) == "table" then return self:buffer(element, #count, handle):write(count) end
  if type(count) ~= "number" or count < 0 or count % 1 ~= 0 then
    errors.raise("usage", "a buffer needs a count of elements, or a list of them, not '%s'", count)
  end
  local bytes = count * element_of(element).size
  local buffer = handle and resource(self, Buffer, pointer_of(handle))
    or resource(self, Buffer, allocate(self, math.max(bytes, 1)), "free")
  buffer.element, buffer.count, buffer.bytes = element_of(element), count, bytes
  return buffer
end

--- A new stream, or the caller's.
---@param handle? ffi.cdata*|integer
---@return kiln.Stream
function Device:stream(handle)
  if handle then return resource(self, Stream, pointer_of(handle)) end
  M.release "free_stream"
  return resource(self, Stream, self:call "new_stream", "free_stream")
end

--- An event that happens when the work so far on a stream is done.
---@param stream? kiln.Stream
---@return kiln.GpuEvent
function Device:event(stream)
  M.release "free_event"
  return resource(self, Event, self:call("record", M.handle_of(stream, "stream")), "free_event")
end

function Device:sync()
  self:call "sync"
end

--- Bytes may stand for any element.
---@param buffer kiln.Buffer
---@param memory ffi.cdata*
---@return number bytes that it has; for a pointer, that is the caller's affair
local function size_of(buffer, memory)
  local name = tostring(ffi.typeof(memory)):sub(7, -2)
  local held = name:match "^([%w_ ]-) ?[%[*]"
  local is_scalar = held and not (held:find "char$" or held:find "void$" or held:find "struct ")
  if is_scalar and buffer.element.size > 1 and not name:find "%*.*[%[*]" then
    local ok, fits = pcall(ffi.istype, held .. " *", buffer.element.pointer)
    if ok and not fits then
      errors.raise("usage", "the buffer holds %s, and that is %s", buffer.element.name, name)
    end
  end
  return name:find "%*[%s%a]*$" and math.huge or ffi.sizeof(memory) or 0
end

---@param buffer kiln.Buffer
---@param memory any
local function check_memory(buffer, memory)
  local size = type(memory) == "string" and #memory
    or type(memory) == "cdata" and size_of(buffer, memory)
  if not size then
    errors.raise("usage", "expected an array or a pointer, not a %s", type(memory))
  end
  if size < buffer.bytes then
    errors.raise("usage", "the buffer has %d bytes, but that has only %d", buffer.bytes, size)
  end
end

---@param buffer kiln.Buffer
---@param list any[]
---@return ffi.cdata*
local function array_of(buffer, list)
  if #list > buffer.count then
    errors.raise("usage", "the buffer holds %d elements, and the list has %d", buffer.count, #list)
  end
  local misfit = ctypes.misfit(ctypes.bounds(buffer.element.array), list)
  if misfit then
    errors.raise("usage", "a buffer of %s cannot hold %s", buffer.element.name, plain.show(misfit))
  end
  local ok, array = pcall(buffer.element.array, #list, list)
  return ok and array
    or errors.raise("usage", "the list is not of %s: %s", buffer.element.name, array)
end

--- Fills it from a list, a string or host memory. Given a stream and memory, it does not wait, and
--- the memory must last until the stream is done.
---@param from number[]|string|ffi.cdata*
---@param stream? kiln.Stream
---@return kiln.Buffer self
function Buffer:write(from, stream)
  local waits, queue = not stream or type(from) ~= "cdata", M.handle_of(stream, "stream")
  local memory = type(from) == "table" and array_of(self, from) or from
  check_memory(self, memory)
  self.device:call("write", M.handle_of(self, "buffer"), memory, self.bytes, queue)
  if waits then self.device:call("sync_stream", queue) end
  return memory and self
end

--- Copies it to host memory, or to a new array. Given a stream and memory, it does not wait.
---@param into? ffi.cdata*
---@param stream? kiln.Stream
---@return ffi.cdata*
function Buffer:read(into, stream)
  local memory, queue = into or self.element.array(self.count), M.handle_of(stream, "stream")
  check_memory(self, type(memory) == "cdata" and memory)
  self.device:call("read", memory, M.handle_of(self, "buffer"), self.bytes, queue)
  if not (into and stream) then self.device:call("sync_stream", queue) end
  return memory
end

--- Fills it from another buffer, without waiting.
---@param from kiln.Buffer
---@param stream? kiln.Stream
---@return kiln.Buffer self
function Buffer:copy(from, stream)
  if getmetatable(from) ~= Buffer or from.bytes < self.bytes then
    errors.raise("usage", "copy needs a buffer of at least %d bytes", self.bytes)
  end
  if from.device.driver ~= self.device.driver then
    errors.raise("usage", "cannot copy a %s buffer to a %s one", from.device.kind, self.device.kind)
  end
  local to, source = M.handle_of(self, "buffer"), M.handle_of(from, "buffer")
  self.device:call("copy", to, source, self.bytes, M.handle_of(stream, "stream"))
  return self
end

function Stream:sync()
  self.device:call("sync_stream", M.handle_of(self, "stream"))
end

--- Holds the stream's later work until an event has happened.
---@param event kiln.GpuEvent
function Stream:wait(event)
  self.device:call("await_event", M.handle_of(self, "stream"), M.handle_of(event, "event"))
end

function Event:sync()
  self.device:call("sync_event", M.handle_of(self, "event"))
end

--- Waits for it, and gives the seconds on the device since an earlier event.
---@param earlier kiln.GpuEvent
---@return number
function Event:since(earlier)
  self.device:call("sync_event", M.handle_of(earlier, "event"))
  self:sync()
  return self.device:call("elapsed", M.handle_of(earlier, "event"), M.handle_of(self, "event"))
end

return M
