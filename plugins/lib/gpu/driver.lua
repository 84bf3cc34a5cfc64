-- The driver that CUDA and HIP share: HIP's module interface is CUDA's under other names.
local ffi = require "ffi"
local kiln = require "kiln"

jit.on(true, true)

local M = {}

local DEFAULT_SHARED = 48 * 1024 -- More than this, a kernel must opt in to.
local NO_DEVICE = 100

--- What is particular to one of them.
---@class kiln.Vendor
---@field name string
---@field api table<string, any>
---@field contexts fun(check: function): table `open`, `adopt`, `current`, `enter` and `leave`
---@field arch fun(index: integer, check: function): string
---@field error_text fun(status: integer): string
---@field explain_load fun(image: kiln.Image, arch: string, status: integer): string?
---@field shared_attribute? integer that sets a kernel's most dynamic shared memory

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
  for _, name in ipairs { "free", "free_stream", "sync_stream", "free_event", "sync_event", "unload" } do
    driver[name] = function(_, handle)
      check(api[name](handle), name)
    end
  end
  function driver.allocate(_, bytes)
    return get("void *", "allocate", bytes)
  end
  function driver.new_stream()
    return get("void *", "new_stream", 0)
  end
  function driver.sync()
    check(api.sync(), "sync")
  end
  function driver.record(_, stream)
    local event = get("void *", "new_event", 0)
    check(api.record(event, stream), "record")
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
  local api, enter, leave = vendor.api, driver.enter, driver.leave
  local launch = api.launch
  function driver.load(context, image)
    local module = ffi.new "void *[1]" ---@type any
    local status = api.load(module, image.bytes)
    local cause = status ~= 0
      and vendor.explain_load(image, vendor.arch(context.index, check), status)
    if cause then kiln.fail("device", "%s (%s)", cause, vendor.error_text(status)) end
    check(status, "load")
    return module[0]
  end
  function driver.find(_, module, kernel)
    local static = kernel.metadata.shared or 0
    return {
      handle = get("void *", "find", module, kernel.symbol),
      name = kernel.name,
      shared = DEFAULT_SHARED - static,
    }
  end
  function driver.launch(
    context,
    entrance,
    arguments,
    x,
    y,
    z,
    width,
    height,
    depth,
    shared,
    stream
  )
    local token, status = enter(context), 0
    if shared > entrance.shared and vendor.shared_attribute then
      status = api.set_attribute(entrance.handle, vendor.shared_attribute, shared)
      entrance.shared = status == 0 and shared or entrance.shared
    end
    if status == 0 then
      status =
        launch(entrance.handle, x, y, z, width, height, depth, shared, stream, arguments, nil)
    end
    if token then leave(token) end
    if status == 0 then return end
    local shape = "launch %s with blocks of %d x %d x %d and %d bytes of shared memory"
    check(status, shape:format(entrance.name, width, height, depth, shared))
  end
end

---@param vendor kiln.Vendor
---@return kiln.Driver
function M.new(vendor)
  local api = vendor.api
  local function check(status, action)
    if status == 0 then return end
    if status == NO_DEVICE then
      kiln.fail("device", "the %s driver finds no device", vendor.name)
    end
    kiln.fail(
      "device",
      "%s could not %s: %s",
      vendor.name,
      action:gsub("_", " "),
      vendor.error_text(status)
    )
  end
  local get, driver = M.getter(check, api), vendor.contexts(check)
  local count = ffi.new "int[1]" ---@type any
  local status = api.init(0)
  if status == 0 then status = api.count(count) end
  if status ~= NO_DEVICE and not (vendor.name == "HIP" and count[0] == 0) then
    check(status, "start")
  end
  if count[0] == 0 then
    function driver.current()
      check(NO_DEVICE)
    end
  end
  function driver.count()
    return count[0]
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
  return driver
end

return M
