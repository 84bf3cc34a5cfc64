-- The driver that CUDA and HIP share: HIP's module interface is CUDA's under other names.
local ffi = require "ffi"
local kiln = require "kiln"

jit.on(true, true)

local M = {}

-- CUlaunchConfig and its attributes, which HIP lays out alike.
M.STRUCTURES = [[
struct kiln_launch_attribute { int id, padding; unsigned value[16]; };
struct kiln_launch_config {
  unsigned x, y, z, w, h, d, shared;
  void *stream;
  struct kiln_launch_attribute *attributes;
  unsigned count;
};
]]
ffi.cdef(M.STRUCTURES)

local attributes = ffi.new "struct kiln_launch_attribute[4]" ---@type any
local config = ffi.new("struct kiln_launch_config", { attributes = attributes }) ---@type any

local TAKE_A_HANDLE = { "free", "free_stream", "sync_stream", "free_event", "sync_event" }

--- What is particular to one of them.
---@class kiln.Vendor
---@field name string
---@field api table<string, any>
---@field contexts fun(check: function): table `open`, `adopt`, `current`, `enter` and `leave`
---@field extend fun(driver: table, check: function) adds `stream_id`, and what only it has
---@field arch fun(index: integer, check: function): string
---@field error_text fun(status: integer): string called for each failure
---@field explain_load fun(image: kiln.Image, arch: string, status: integer): string?
---@field check_image? fun(image: kiln.Image, index: integer, check: function) before it is loaded
---@field no_device table<integer, true> the statuses with which it starts where there is none
---@field shared_attribute? integer that sets a kernel's most dynamic shared memory
---@field launch_as fun(...): integer|string takes kiln.LaunchAttributes, a function, a config and
--- the arguments; and gives a status, or says what the driver lacks

--- Adds an attribute to the configuration that `launch_as` was given.
---@param id integer
---@param x integer
---@param y? integer
---@param z? integer
function M.add_attribute(id, x, y, z)
  local attribute = attributes[config.count]
  attribute.id, config.count = id, config.count + 1
  attribute.value[0], attribute.value[1], attribute.value[2] = x, y or 0, z or 0
end

---@param image kiln.Image
---@param arch string the device's
---@return string
function M.wrong_arch(image, arch)
  local format = "this kernel was built for %s, and the device is %s; add that to `arch`"
  return format:format(table.concat(image.arch, ", "), arch)
end

--- Calls a function whose first parameter is for its result.
---@param check function
---@param api table
---@return fun(ctype: string, name: string, ...): any
function M.getter(check, api)
  return function(ctype, name, ...)
    local result = ffi.new(ctype .. "[1]") ---@type any
    check(api[name](result, ...), name)
    return result[0]
  end
end

---@param driver table
---@param api table
---@param check function
---@param get function
local function add_resources(driver, api, check, get)
  for _, name in ipairs { "write", "read", "copy" } do
    driver[name] = function(_, to, from, bytes, stream)
      check(api[name](to, from, bytes, stream), name)
    end
  end
  for _, name in ipairs(TAKE_A_HANDLE) do
    driver[name] = function(_, handle)
      check(api[name](handle), name)
    end
  end
  function driver.allocate(_, bytes)
    return get("void *", "allocate", bytes)
  end
  function driver.clear(_, memory, bytes, stream)
    check(api.clear(memory, 0, bytes, stream), "clear")
  end
  local capture = ffi.new "int[1]" ---@type any
  function driver.is_capturing(_, stream)
    check(api.is_capturing(stream, capture), "ask about the stream")
    return capture[0] ~= 0
  end
  function driver.new_stream()
    return get("void *", "new_stream", 0)
  end
  function driver.sync()
    check(api.sync(), "sync")
  end
  function driver.record(_, stream)
    local event = get("void *", "new_event", 0)
    local status = api.record(event, stream)
    if status ~= 0 then api.free_event(event) end
    check(status, "record")
    return event
  end
  function driver.await_event(_, stream, event)
    check(api.await_event(stream, event, 0), "await_event")
  end
  function driver.elapsed(_, from, to)
    return get("float", "elapsed", from, to) / 1000
  end
end

---@param driver table
---@param vendor kiln.Vendor
---@param check function
---@param get function
local function add_kernels(driver, vendor, check, get)
  local api, attribute = vendor.api, vendor.shared_attribute
  local launch = api.launch
  function driver.load(context, image)
    local module = ffi.new "void *[1]" ---@type any
    if vendor.check_image then vendor.check_image(image, context.index, check) end
    local status = api.load(module, image.bytes)
    local cause = status ~= 0
      and vendor.explain_load(image, vendor.arch(context.index, check), status)
    if cause then kiln.fail("device", "%s (%s)", cause, vendor.error_text(status)) end
    check(status, "load")
    return module[0]
  end
  function driver.unload(_, module)
    check(api.sync(), "sync") -- One of its kernels may still be running.
    check(api.unload(module), "unload")
  end
  function driver.find(_, module, kernel)
    local handle = get("void *", "find", module, kernel.symbol)
    local shared = attribute and get("int", "get_attribute", attribute, handle) or math.huge
    return { handle = handle, shared = shared }
  end
  driver.has_launch_attributes = true
  function driver.launch(_, entrance, arguments, x, y, z, w, h, d, shared, stream, manner)
    if shared > entrance.shared then
      local status = api.set_attribute(entrance.handle, attribute, shared)
      if status ~= 0 then
        return "the device has less shared memory: " .. vendor.error_text(status)
      end
      entrance.shared = shared
    end
    local status
    if manner then
      config.x, config.y, config.z, config.w, config.h, config.d = x, y, z, w, h, d
      config.shared, config.stream, config.count = shared, stream, 0
      status = vendor.launch_as(manner, entrance, config, arguments)
      if type(status) == "string" then return status end
    else
      status = launch(entrance.handle, x, y, z, w, h, d, shared, stream, arguments, nil)
    end
    return status ~= 0 and vendor.error_text(status) or nil
  end
end

---@param vendor kiln.Vendor
---@param check function
---@return integer devices
local function start(vendor, check)
  local count = ffi.new "int[1]" ---@type any
  local status = vendor.api.init(0)
  if status == 0 then status = vendor.api.count(count) end
  if vendor.no_device[status] then return 0 end
  check(status, "start")
  return count[0]
end

---@param vendor kiln.Vendor
---@return kiln.Driver
function M.new(vendor)
  local api = vendor.api
  local function check(status, action)
    if status == 0 then return end
    local cause = vendor.error_text(status)
    kiln.fail("device", "%s could not %s: %s", vendor.name, action:gsub("_", " "), cause)
  end
  local get, driver, count = M.getter(check, api), vendor.contexts(check), start(vendor, check)
  if count == 0 then
    function driver.current()
      kiln.fail("device", "the %s driver finds no device", vendor.name)
    end
  end
  function driver.count()
    return count
  end
  function driver.describe(index)
    local name, device = ffi.new "char[256]", get("int", "device", index)
    check(api.name(name, ffi.sizeof(name), device), "name")
    local memory = tonumber(get("size_t", "memory", device))
    return {
      index = index,
      name = ffi.string(name),
      arch = vendor.arch(index, check),
      memory = memory,
    }
  end
  add_resources(driver, api, check, get)
  add_kernels(driver, vendor, check, get)
  vendor.extend(driver, check)
  return driver
end

return M
