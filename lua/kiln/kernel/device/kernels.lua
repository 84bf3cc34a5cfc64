-- Kernels, and launching them. After the first in a context, a launch allocates nothing and waits
-- for nothing, so it can be captured in a graph.
local arguments = require "kiln.kernel.device.arguments"
local errors = require "kiln.base.errors"
local ffi = require "ffi"
local objects = require "kiln.kernel.device.objects"

jit.on(true, true)

local M = {}

--- A binary, and what a driver needs to say why it will not load.
---@class kiln.Image
---@field bytes string
---@field [string] any

---@class kiln.KernelSpec
---@field signature string
---@field symbol? string its name in the binary, if that differs
---@field metadata? table

--- A kernel as loaded in one context. A driver adds what it needs.
---@class kiln.Entrance
---@field handle ffi.cdata*
---@field [string] any

---@class kiln.Module
---@field kind string
---@field get_driver fun(): kiln.Driver
---@field image kiln.Image
---@field loads table<kiln.Context, { handle: ffi.cdata*, owner: ffi.cdata* }>

---@class kiln.Kernel
---@field name string
---@field symbol string
---@field metadata table
---@field parameters kiln.Parameter[]
---@field module kiln.Module
---@field driver? kiln.Driver
---@field entrances table<kiln.Context, kiln.Entrance>
---@field arguments ffi.cdata* the address of each argument's value
---@field launch fun(kernel: kiln.Kernel, launch: kiln.Launch, ...) queues it
---@field values ffi.cdata*
---@field launches integer how many it has had
local Kernel = {}
Kernel.__index = Kernel

local FIELDS = { grid = true, block = true, shared = true, stream = true, device = true }
FIELDS.cluster, FIELDS.cooperative, FIELDS.overlap = true, true, true

-- To look through a launch's keys makes the JIT allocate its table, which it can otherwise do
-- without. So a kernel that is launched very often is checked only now and then, at a prime
-- interval so that each launch in a loop has its turn.
local ALWAYS_CHECKED, CHECK_INTERVAL = 1000, 100003

---@param kernel kiln.Kernel
---@return kiln.Driver
local function find_driver(kernel)
  kernel.driver = kernel.module.get_driver()
  return kernel.driver
end

--- The default stream cannot be captured, but a driver refuses to say so while another is.
---@param driver kiln.Driver
---@param context kiln.Context
---@param stream ffi.cdata*?
---@return boolean
local function may_be_capturing(driver, context, stream)
  if not driver.is_capturing then return false end
  local ok, is_capturing = pcall(objects.within, driver, context, "is_capturing", stream)
  return not ok or is_capturing
end

--- Loads the module if this context lacks it. That can be done during a capture; to unload cannot.
---@param kernel kiln.Kernel
---@param context kiln.Context
---@param stream? ffi.cdata*
---@return kiln.Entrance
local function enter(kernel, context, stream)
  local module, driver = kernel.module, kernel.driver or find_driver(kernel)
  if not module.loads[context] then
    if not may_be_capturing(driver, context, stream) then objects.release "unload" end
    local handle = objects.within(driver, context, "load", module.image)
    module.loads[context] =
      { handle = handle, owner = objects.owner(driver, context, "unload", handle) }
  end
  kernel.entrances[context] =
    objects.within(driver, context, "find", module.loads[context].handle, kernel)
  return kernel.entrances[context]
end

---@param kernel kiln.Kernel
---@param device kiln.Device?
---@return kiln.Context
local function context_for(kernel, device)
  local driver = kernel.driver or find_driver(kernel)
  if not device then return (driver.current()) end
  if type(device) ~= "table" or not device.context then
    errors.raise("usage", "`device` must be what kiln.device.open gives")
  end
  if device.kind ~= kernel.module.kind then
    errors.raise(
      "usage",
      "%s is a %s kernel, and cannot run on a %s device",
      kernel.name,
      kernel.module.kind,
      device.kind
    )
  end
  return device.context
end

--- Its raw function handle and its module's, in a device's context or the current one. This loads
--- it, as is best done before a graph is captured.
---@param device? kiln.Device
---@return ffi.cdata* function
---@return ffi.cdata* module
function Kernel:handle(device)
  local context = context_for(self, device)
  local entrance = self.entrances[context] or enter(self, context)
  return entrance.handle, self.module.loads[context].handle
end

---@param size any
---@return boolean
local function is_extent(size)
  return type(size) == "number" and size >= 0 and size < 2 ^ 32 and size % 1 == 0
end

--- Raises an error for a misspelt option.
---@param launch table
local function check_fields(launch)
  for field in pairs(launch) do
    if type(field) ~= "number" and not FIELDS[field] then
      errors.raise("usage", "a launch has no field '%s'; %s", field, errors.suggest(field, FIELDS))
    end
  end
end

Kernel.check_options = check_fields

---@param kernel kiln.Kernel
---@param launch table
local function refuse_shape(kernel, launch)
  check_fields(launch)
  local format =
    "to launch %s, grid and block must each be one to three whole numbers, and shared one"
  errors.raise("usage", format, kernel.name)
end

---@param extent any
---@return any
---@return any
---@return any
local function three(extent)
  if type(extent) ~= "table" then return extent, 1, 1 end
  return not extent[4] and extent[1], extent[2] or 1, extent[3] or 1
end

--- The arguments follow this table, or are its own list.
---@class kiln.Launch
---@field grid integer|integer[] in blocks
---@field block integer|integer[] in threads
---@field shared? integer bytes of dynamic shared memory
---@field stream? kiln.Stream|ffi.cdata*|integer
---@field device? kiln.Device by default the stream's, or else the current one
---@field cluster? integer|integer[] in blocks
---@field cooperative? boolean whether all its blocks run at once, and may wait for each other
---@field overlap? boolean whether it may start before the stream's last kernel has ended

---@param kernel kiln.Kernel
---@param launch any
---@return kiln.Context
---@return kiln.Device? device unless the context is the current one
local function locate(kernel, launch)
  if type(launch) ~= "table" or launch.what then
    errors.raise(
      "usage",
      "a launch begins with a table: kernel:launch({ grid = 1, block = 1 }, ...)"
    )
  end
  local stream = launch.stream
  local device = launch.device or type(stream) == "table" and stream.device or nil
  return context_for(kernel, device), device
end

local devices = {} ---@type table<kiln.Context, kiln.Device>

--- The device that a launch would run on, and its stream's raw handle.
---@param launch kiln.Launch
---@return kiln.Device
---@return ffi.cdata*?
function Kernel:locate(launch)
  local context = locate(self, launch)
  devices[context] = devices[context] or objects.device(self.module.kind, self.driver, context)
  return devices[context], (objects.handle_of(launch.stream, "stream"))
end

--- How a launch is scheduled, if that is not in the usual way.
---@class kiln.Manner
---@field x integer blocks in a cluster; 0 for none
---@field y integer
---@field z integer
---@field cooperative? boolean
---@field overlap? boolean

local manner = { x = 0, y = 1, z = 1 } ---@type kiln.Manner

---@param kernel kiln.Kernel
---@param launch kiln.Launch
---@return kiln.Manner
local function manner_of(kernel, launch)
  local x, y, z = three(launch.cluster or 0)
  if not kernel.driver.has_manners then
    local format = "a launch on %s cannot have a `cluster`, be `cooperative` or `overlap`"
    errors.raise("usage", format, kernel.module.kind)
  elseif not (is_extent(x) and is_extent(y) and is_extent(z)) then
    errors.raise("usage", "to launch %s, cluster must be one to three whole numbers", kernel.name)
  end
  manner.x, manner.y, manner.z = x, y, z
  manner.cooperative, manner.overlap = launch.cooperative or false, launch.overlap or false
  return manner
end

--- Hands the driver a kernel whose arguments have been stored.
---@param kernel kiln.Kernel
---@param launch kiln.Launch
---@param context kiln.Context
---@param device? kiln.Device
local function queue(kernel, launch, context, device)
  local driver, shared = kernel.driver or find_driver(kernel), launch.shared or 0
  local x, y, z = three(launch.grid)
  local w, h, d = three(launch.block)
  local is_valid = is_extent(x) and is_extent(y) and is_extent(z) and is_extent(shared)
  if not (is_valid and is_extent(w) and is_extent(h) and is_extent(d)) then
    refuse_shape(kernel, launch)
  end
  local stream = objects.handle_of(launch.stream, "stream")
  local count = kernel.launches
  if count < ALWAYS_CHECKED or count % CHECK_INTERVAL == 0 then check_fields(launch) end
  kernel.launches = count + 1
  local entrance = kernel.entrances[context] or enter(kernel, context, stream)
  local how = (launch.cluster or launch.cooperative or launch.overlap) and manner_of(kernel, launch)
  if x * y * z == 0 then return end
  local token = device and driver.enter(context)
  local cause =
    driver.launch(context, entrance, kernel.arguments, x, y, z, w, h, d, shared, stream, how)
  if token then driver.leave(token) end
  if not cause then return end
  local format = "cannot launch %s with %d x %d x %d blocks of %d x %d x %d and %d bytes shared: %s"
  errors.raise("device", format, kernel.name, x, y, z, w, h, d, shared, cause)
end

local layouts = {} ---@type table<string, kiln.Layout> by signature: the FFI never frees a type

---@param module kiln.Module
---@param name string
---@param spec kiln.KernelSpec
---@return kiln.Kernel
local function new_kernel(module, name, spec)
  local layout = layouts[spec.signature] or arguments.layout(name, spec.signature, locate, queue)
  layouts[spec.signature] = layout
  local values, addresses = layout.type(), ffi.new("void *[?]", #layout.parameters + 1)
  for i = 1, #layout.parameters do
    addresses[i - 1] = ffi.cast("char *", values) + ffi.offsetof(layout.type, "a" .. i)
  end
  return setmetatable({
    name = name,
    symbol = spec.symbol or name,
    metadata = spec.metadata or {},
    parameters = layout.parameters,
    module = module,
    entrances = {},
    launches = 0,
    values = values,
    arguments = addresses,
    launch = layout.launch,
  }, Kernel)
end

local Kernels = {
  __index = function(kernels, name)
    local hint = next(kernels) and errors.suggest(name, kernels) or "it declares none"
    errors.raise("usage", "'%s' is not among the request's `functions`; %s", name, hint)
  end,
}

---@param kind string
---@param get_driver fun(): kiln.Driver
---@param image kiln.Image
---@param specs table<string, kiln.KernelSpec>
---@return table<string, kiln.Kernel>
function M.module(kind, get_driver, image, specs)
  local module, kernels = { kind = kind, get_driver = get_driver, image = image, loads = {} }, {}
  for name, spec in pairs(specs) do
    kernels[name] = new_kernel(module, name, spec)
  end
  return setmetatable(kernels, Kernels)
end

return M
