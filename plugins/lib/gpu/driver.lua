-- The kiln.Driver that CUDA and HIP share. HIP's module interface is CUDA's under other names, so
-- each vendor gives a table of its functions and the few things that differ (kiln.Vendor).
local ffi = require "ffi"
local kiln = require "kiln"

jit.on(true, true)

local M = {}

--- CUlaunchConfig and its attributes, which HIP lays out alike. The grid is x, y, z, and the block
--- is w, h, d.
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

-- Every launch reuses these, so that a launch allocates nothing.
local attributes = ffi.new "struct kiln_launch_attribute[4]" ---@type any
local config = ffi.new("struct kiln_launch_config", { attributes = attributes }) ---@type any

local TAKE_A_HANDLE = { "free", "free_stream", "sync_stream", "free_event", "sync_event" }

--- What differs between CUDA and HIP. `check(status, action)` raises an error unless status is 0.
---@class kiln.Vendor
---@field name string
---@field api table<string, any> the vendor's functions, by kiln's names for them
---@field contexts fun(check: function): table gives `open`, `adopt`, `current`, `enter` and `leave`
---@field probe string the one in `api` by whose address core/embed/callers.c knows the driver
---@field context_functions string[] those in `api` that `contexts` uses in a launch
---@field extend fun(driver: table, check: function) adds `stream_id`, and any other functions
---@field target fun(index: integer, check: function): string gives a device's architecture, and
--- then any features of it, each after a colon
---@field error_text fun(status: integer): string is called once for each failure
---@field load fun(module: ffi.cdata*, bytes: string): integer, string? gives a status, and any log
---@field explain_load fun(image: kiln.Image, arch: string, status: integer): string?
---@field check_image? fun(image: kiln.Image, target: string) precedes a load
---@field no_device table<integer, true> the statuses that mean that the machine has no device
---@field shared_attribute? integer the attribute that limits a kernel's dynamic shared memory
---@field launch_with fun(...): integer|string launches with attributes. It takes those, a function
--- handle, a configuration and the arguments; and gives a status, or says what the driver lacks

--- Adds an attribute to the configuration that `launch_with` was given.
---@param id integer the vendor's number for the attribute
---@param x integer its value, which y and z continue if it has three
---@param y? integer
---@param z? integer
function M.add_attribute(id, x, y, z)
  local attribute = attributes[config.count]
  config.count = config.count + 1
  attribute.id = id
  attribute.value[0], attribute.value[1], attribute.value[2] = x, y or 0, z or 0
end

--- Words the error for a binary that was built for another device.
---@param image kiln.Image
---@param arch string the device's architecture
---@return string
function M.wrong_arch(image, arch)
  local format = "this kernel was built for %s, and the device is %s; add that to `arch`"
  return format:format(table.concat(image.arch, ", "), arch)
end

--- A place for a result of each C type, by the type's name. Parsing a name takes longer than most
--- of a driver's functions do.
---@type table<string, any>
local results = setmetatable({}, {
  __index = function(known, ctype)
    known[ctype] = ffi.new(ctype .. "[1]")
    return known[ctype]
  end,
})

--- Makes a caller for the functions that return their result through their first parameter.
---@param check function
---@param api table
---@return fun(ctype: string, name: string, ...): any
function M.getter(check, api)
  return function(ctype, name, ...)
    local result = results[ctype]
    check(api[name](result, ...), name)
    return result[0]
  end
end

--- Adds a driver's functions for memory, streams and events.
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

--- Makes the table of the devices' names, memory and targets, by index. Every request for the
--- current device needs them, and they never change, so the driver is asked only once.
---@param vendor kiln.Vendor
---@param check function
---@param get function
---@return table<integer, { name: string, memory: number, arch: string, target: string }>
local function properties_of(vendor, check, get)
  return setmetatable({}, {
    __index = function(known, index)
      local device = get("int", "device", index)
      local name = ffi.new "char[256]"
      check(vendor.api.name(name, ffi.sizeof(name), device), "name")
      local target = vendor.target(index, check)
      known[index] = {
        name = ffi.string(name),
        memory = tonumber(get("size_t", "memory", device)),
        arch = target:match "^[^:]*",
        target = target,
      }
      return known[index]
    end,
  })
end

--- Adds a driver's functions for loading, finding and launching kernels.
---@param driver table
---@param vendor kiln.Vendor
---@param check function
---@param get function
---@param properties table what `properties_of` gave
local function add_kernels(driver, vendor, check, get, properties)
  local api = vendor.api
  local attribute = vendor.shared_attribute
  local launch = api.launch
  function driver.load(context, image)
    local module = results["void *"]
    if vendor.check_image then vendor.check_image(image, properties[context.index].target) end
    local status, log = vendor.load(module, image.bytes)
    if status == 0 then return module[0] end
    local cause = vendor.explain_load(image, properties[context.index].arch, status)
    local name = vendor.error_text(status)
    local message = cause and ("%s (%s)"):format(cause, name)
      or ("%s could not load: %s"):format(vendor.name, name)
    return kiln.fail("device", "%s", (("%s\n%s"):format(message, log or ""):gsub("%s+$", "")))
  end
  function driver.unload(_, module)
    check(api.unload(module), "unload")
  end
  function driver.find(_, module, kernel)
    local handle = get("void *", "find", module, kernel.symbol)
    local shared = attribute and get("int", "get_attribute", attribute, handle) or math.huge
    return { handle = handle, shared = shared }
  end
  driver.native = { launch = launch }
  for _, name in ipairs(vendor.context_functions) do
    driver.native[name] = api[name]
  end
  driver.has_launch_attributes = true
  function driver.launch(_, func, arguments, x, y, z, w, h, d, shared, stream, launch_attributes)
    if shared > func.shared then
      local status = api.set_attribute(func.handle, attribute, shared)
      if status ~= 0 then
        return "the device has less shared memory: " .. vendor.error_text(status)
      end
      func.shared = shared
    end
    local status
    if launch_attributes then
      config.x, config.y, config.z, config.w, config.h, config.d = x, y, z, w, h, d
      config.shared = shared
      config.stream = stream
      config.count = 0
      status = vendor.launch_with(launch_attributes, func, config, arguments)
      if type(status) == "string" then return status end
    else
      status = launch(func.handle, x, y, z, w, h, d, shared, stream, arguments, nil)
    end
    return status ~= 0 and vendor.error_text(status) or nil
  end
end

--- Initialises the vendor's library, and counts its devices.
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

--- Makes and starts the driver for a vendor.
---@param vendor kiln.Vendor
---@return kiln.Driver
function M.new(vendor)
  local api = vendor.api
  local function check(status, action)
    if status == 0 then return end
    local cause = vendor.error_text(status)
    kiln.fail("device", "%s could not %s: %s", vendor.name, action:gsub("_", " "), cause)
  end
  local get = M.getter(check, api)
  local driver = vendor.contexts(check)
  local count = start(vendor, check)
  if count == 0 then
    function driver.current()
      kiln.fail("device", "the %s driver finds no device", vendor.name)
    end
  end
  driver.identity = tonumber(ffi.cast("uintptr_t", api[vendor.probe]))
  function driver.count()
    return count
  end
  local properties = properties_of(vendor, check, get)
  function driver.describe(index)
    local device = properties[index]
    return { index = index, name = device.name, arch = device.arch, memory = device.memory }
  end
  add_resources(driver, api, check, get)
  add_kernels(driver, vendor, check, get, properties)
  vendor.extend(driver, check)
  return driver
end

return M
