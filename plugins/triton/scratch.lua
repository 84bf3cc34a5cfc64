-- The memory that some Triton kernels need beside their arguments. A stream runs one kernel at a
-- time, so each stream has one buffer, which all kernels share and which only grows.
local ffi = require "ffi"
local kiln = require "kiln"

jit.on(true, true)

local M = {}

local ADDRESS, OPAQUE = ffi.typeof "uintptr_t", ffi.typeof "void *"
local STREAMS_MAX = 64 -- kiln is not told when a stream of the caller's is destroyed.

---@type table<kiln.Device, { count: integer, buffers: table<number, kiln.Buffer> }>
local pools = {}

--- The bytes for a grid of so many blocks, with room to align each part.
---@param facts kiln.TritonMetadata
---@param blocks number
---@return number
function M.size(facts, blocks)
  local bytes = blocks * (facts.global_scratch_size + facts.profile_scratch_size)
  return bytes > 0 and bytes + facts.global_scratch_align + facts.profile_scratch_align - 2 or 0
end

--- As `device:call`, in a form that the JIT compiles.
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

---@param device kiln.Device
---@return table
local function renew_pool(device)
  if pools[device] then device:sync() end
  for _, buffer in pairs(pools[device] and pools[device].buffers or {}) do
    buffer:free()
  end
  pools[device] = { count = 0, buffers = {} }
  return pools[device]
end

---@param device kiln.Device
---@param stream ffi.cdata*?
---@param id number
---@param bytes number
---@return kiln.Buffer
local function grow(device, stream, id, bytes)
  local pool = pools[device]
  if not pool or pool.count == STREAMS_MAX and not pool.buffers[id] then
    pool = renew_pool(device)
  end
  local old = pool.buffers[id]
  pool.buffers[id] = device:buffer("uint8_t", math.max(bytes, old and 2 * old.bytes or 0))
  if old then
    call(device, "sync_stream", stream)
    old:free()
  else
    pool.count = pool.count + 1
  end
  return pool.buffers[id]
end

--- A graph would keep its address, and might be replayed on any stream, or after it is freed.
---@param device kiln.Device
---@param stream ffi.cdata*?
---@param bytes number
---@return kiln.Buffer
local function buffer_of(device, stream, bytes)
  if call(device, "is_capturing", stream) then
    kiln.fail(
      "usage",
      "to capture this kernel in a graph, give its launch `scratch` of %d bytes",
      bytes
    )
  end
  local id = call(device, "stream_id", stream)
  local buffer = pools[device] and pools[device].buffers[id]
  return buffer and buffer.bytes >= bytes and buffer or grow(device, stream, id, bytes)
end

---@param given any
---@param device kiln.Device
---@param bytes number
---@return kiln.Buffer
local function checked(given, device, bytes)
  local is_buffer = type(given) == "table" and given.what == "buffer" and given.handle
  if not (is_buffer and given.device == device and given.bytes >= bytes) then
    kiln.fail(
      "usage",
      "`scratch` must be a buffer of at least %d bytes on the launch's device",
      bytes
    )
  end
  return given
end

---@param address any
---@param alignment integer
---@return any
local function aligned(address, alignment)
  return address + bit.band(-address, alignment - 1)
end

--- A launch's global scratch and its profile scratch, which is zeroed.
---@param facts kiln.TritonMetadata
---@param blocks number
---@param device kiln.Device
---@param stream ffi.cdata*?
---@param given? kiln.Buffer
---@return ffi.cdata* global
---@return ffi.cdata* profile
function M.provide(facts, blocks, device, stream, given)
  local bytes = M.size(facts, blocks)
  local buffer = given and checked(given, device, bytes) or buffer_of(device, stream, bytes)
  local global_bytes, profile_bytes =
    blocks * facts.global_scratch_size, blocks * facts.profile_scratch_size
  local start = aligned(ffi.cast(ADDRESS, buffer.handle), facts.global_scratch_align)
  local global = ffi.cast(OPAQUE, global_bytes > 0 and start or 0)
  local profile = ffi.cast(
    OPAQUE,
    profile_bytes > 0 and aligned(start + global_bytes, facts.profile_scratch_align) or 0
  )
  if profile_bytes > 0 then call(device, "clear", profile, profile_bytes, stream) end
  return global, profile
end

return M
