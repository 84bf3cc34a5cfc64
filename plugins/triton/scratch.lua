-- Provides the scratch memory that some Triton kernels need beside their arguments. A stream runs
-- one kernel at a time, so each stream has one buffer, which all kernels share and which only
-- grows.
local ffi = require "ffi"
local kiln = require "kiln"

jit.on(true, true)

local M = {}

local ADDRESS = ffi.typeof "uintptr_t"
local OPAQUE = ffi.typeof "void *"

-- kiln is not told when a caller destroys its own stream, so at this many it frees all the buffers.
local STREAMS_MAX = 64

--- Each device has a pool of buffers, by stream id.
---@type table<kiln.Device, { count: integer, buffers: table<number, kiln.Buffer> }>
local pools = {}

--- Returns the bytes that a launch of so many blocks needs, with room to align both of its parts.
---@param metadata kiln.TritonMetadata
---@param blocks number
---@return number
function M.size(metadata, blocks)
  local bytes = blocks * (metadata.global_scratch_size + metadata.profile_scratch_size)
  if bytes == 0 then return 0 end
  return bytes + (metadata.global_scratch_align - 1) + (metadata.profile_scratch_align - 1)
end

--- Does what `device:call` does, but without `...`, so that LuaJIT compiles it.
---@param device kiln.Device
---@param action string
---@return any
local function call(device, action, a, b, c)
  local driver = device.driver
  local token = driver.enter(device.context)
  local ok, result = pcall(driver[action], device.context, a, b, c)
  if token then driver.leave(token) end
  if not ok then error(result, 0) end
  return result
end

--- Gives a device an empty pool. Any buffers that it had are freed, once no kernel is using them.
---@param device kiln.Device
---@return table
local function reset_pool(device)
  if pools[device] then
    device:sync()
    for _, buffer in pairs(pools[device].buffers) do
      buffer:free()
    end
  end
  pools[device] = { count = 0, buffers = {} }
  return pools[device]
end

--- Gives a stream a new buffer, which is at least twice the size of its old one.
---@param device kiln.Device
---@param stream ffi.cdata*?
---@param id number the stream's id
---@param bytes number
---@return kiln.Buffer
local function grow(device, stream, id, bytes)
  local pool = pools[device]
  if not pool or pool.count == STREAMS_MAX and not pool.buffers[id] then
    pool = reset_pool(device)
  end
  local old = pool.buffers[id]
  pool.buffers[id] = device:scratch(math.max(bytes, old and 2 * old.bytes or 0))
  if old then
    call(device, "sync_stream", stream)
    old:free()
  else
    pool.count = pool.count + 1
  end
  return pool.buffers[id]
end

--- Returns a stream's buffer. A graph may not capture that buffer: the graph would keep its
--- address, and might be replayed on another stream, or after the buffer is freed.
---@param device kiln.Device
---@param stream ffi.cdata*?
---@param bytes number
---@return kiln.Buffer
local function buffer_of(device, stream, bytes)
  if call(device, "is_capturing", stream) then
    local format = "to capture this kernel in a graph, give its launch `scratch` of %d bytes"
    kiln.fail("usage", format, bytes)
  end
  local id = call(device, "stream_id", stream)
  local buffer = pools[device] and pools[device].buffers[id]
  if buffer and buffer.bytes >= bytes then return buffer end
  return (grow(device, stream, id, bytes))
end

--- Checks the `scratch` that a launch was given, and returns it.
---@param given any
---@param device kiln.Device
---@param bytes number
---@return kiln.Buffer
local function checked(given, device, bytes)
  local is_buffer = type(given) == "table" and given.what == "buffer" and given.handle
  if not (is_buffer and given.device == device and given.bytes >= bytes) then
    local format = "`scratch` must be a buffer of at least %d bytes on the launch's device"
    kiln.fail("usage", format, bytes)
  end
  return given
end

--- Rounds an address up to a multiple of a power of two.
---@param address any
---@param alignment integer
---@return any
local function aligned(address, alignment)
  return address + bit.band(-address, alignment - 1)
end

--- Returns a launch's global scratch, and its profile scratch, which is zeroed. Either may be null.
---@param metadata kiln.TritonMetadata
---@param blocks number
---@param device kiln.Device
---@param stream ffi.cdata*?
---@param given? kiln.Buffer the launch's own `scratch`
---@return ffi.cdata* global
---@return ffi.cdata* profile
function M.provide(metadata, blocks, device, stream, given)
  local bytes = M.size(metadata, blocks)
  local buffer = given and checked(given, device, bytes) or buffer_of(device, stream, bytes)
  local global_bytes = blocks * metadata.global_scratch_size
  local profile_bytes = blocks * metadata.profile_scratch_size
  local start = aligned(ffi.cast(ADDRESS, buffer.handle), metadata.global_scratch_align)
  local global = ffi.cast(OPAQUE, global_bytes > 0 and start or 0)
  if profile_bytes == 0 then return global, (ffi.cast(OPAQUE, 0)) end
  local profile = ffi.cast(OPAQUE, aligned(start + global_bytes, metadata.profile_scratch_align))
  call(device, "clear", profile, profile_bytes, stream)
  return global, profile
end

return M
