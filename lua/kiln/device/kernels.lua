-- Kernels, and launching them. After the first in a context, a launch allocates nothing and waits
-- for nothing, so it can be captured in a graph.
local errors = require "kiln.errors"
local ffi = require "ffi"
local objects = require "kiln.device.objects"
local signatures = require "kiln.signatures"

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
---@field loads table<any, { handle: ffi.cdata*, owner: ffi.cdata* }> by context

---@class kiln.Kernel
---@field name string
---@field symbol string
---@field metadata table
---@field parameters kiln.Parameter[]
---@field module kiln.Module
---@field driver? kiln.Driver
---@field entrances table<any, kiln.Entrance> by context
---@field arguments ffi.cdata* the address of each argument's value
---@field store fun(kernel: kiln.Kernel, values: any, ...)
---@field values ffi.cdata*
local Kernel = {}
Kernel.__index = Kernel

local FIELDS = { grid = true, block = true, shared = true, stream = true, device = true }
local NULL = ffi.new "void *"

---@param kernel kiln.Kernel
---@param index integer
---@param value any
local function refuse(kernel, index, value)
  local given = type(value) == "table" and value.element and "a buffer of " .. value.element.name
    or type(value) == "number" and tostring(value)
    or type(value) == "cdata" and "a " .. tostring(ffi.typeof(value)):sub(7, -2)
    or value == nil and "nil"
    or "a " .. type(value)
  local format = "argument %d of %s is declared as '%s', and cannot be %s"
  errors.raise("usage", format, index, kernel.name, kernel.parameters[index].text, given)
end

local OPAQUE, SIGNED, UNSIGNED = ffi.typeof "void *", ffi.typeof "int64_t", ffi.typeof "uint64_t"

--- Each gives a value as it is to be stored, or refuses it.
local CHECKS = {}

function CHECKS.pointer(kernel, index, parameter, value)
  if type(value) == "table" and value.what == "buffer" then
    if parameter.is_opaque or ffi.istype(parameter.type, value.element.pointer) then
      return objects.handle_of(value, "buffer")
    end
  elseif
    ffi.istype(parameter.type, value)
    or ffi.istype(OPAQUE, value)
    or ffi.istype(UNSIGNED, value)
  then
    return ffi.cast(OPAQUE, value)
  elseif value == false then
    return NULL
  end
  return refuse(kernel, index, value)
end

function CHECKS.integer(kernel, index, parameter, value)
  if type(value) == "boolean" then return value end
  local is_whole = type(value) == "number" and value % 1 == 0
    or ffi.istype(SIGNED, value)
    or ffi.istype(UNSIGNED, value)
  if
    is_whole
    and (
      parameter.size == 8 and type(value) == "cdata"
      or value >= parameter.least and value <= parameter.most
    )
  then
    return value
  end
  return refuse(kernel, index, value)
end

function CHECKS.float(kernel, index, _, value)
  return type(value) == "number" and value or refuse(kernel, index, value)
end

function CHECKS.other(kernel, index, parameter, value)
  local fits = ffi.istype(parameter.type, value) or (type(value) == "table" and not value.what)
  return fits and value or refuse(kernel, index, value)
end

--- How a signature's arguments are held.
---@class kiln.Layout
---@field parameters kiln.Parameter[]
---@field type ffi.ctype* a structure with a field for each
---@field store function

local layouts = {} ---@type table<string, kiln.Layout>

---@param parameter any
---@return string field its declaration, but for the name
local function prepare(parameter)
  local name = tostring(parameter.type):sub(7, -2):gsub("^const ", "")
  if parameter.class == "pointer" then parameter.is_opaque = name:find "^void %*" ~= nil end
  if parameter.class == "integer" then
    local span, is_signed =
      2 ^ (8 * parameter.size), name ~= "bool" and tonumber(parameter.type(-1)) == -1
    parameter.least, parameter.most =
      is_signed and -span / 2 or 0, (is_signed and span / 2 or span) - 1
  end
  local bare = parameter.text:gsub("%f[%w]const%f[%W]", "")
  return parameter.class == "pointer" and "void *"
    or pcall(ffi.typeof, bare) and bare
    or bare:gsub("[%w_]+%s*$", "")
end

--- Generates straight-line code for one signature, which compiles to a few stores.
---@param name string
---@param signature string
---@return kiln.Layout
local function layout_of(name, signature)
  if layouts[signature] then return layouts[signature] end
  local parameters = signatures.parameters(name, signature)
  local fields, names, lines = {}, { "kernel", "values" }, {}
  for i, parameter in ipairs(parameters) do
    fields[i], names[i + 2] = ("%s a%d;"):format(prepare(parameter), i), "a" .. i
    lines[i] = ("values.a@ = checks.%s(kernel, @, parameters[@], a@)")
      :format(parameter.class)
      :gsub("@", i)
  end
  local code = "local checks, parameters = ... return function(%s) %s end"
  layouts[signature] = {
    parameters = parameters,
    type = ffi.typeof("struct { " .. table.concat(fields, " ") .. " char end; }"),
    store = assert(loadstring(code:format(table.concat(names, ", "), table.concat(lines, "\n"))))(
      CHECKS,
      parameters
    ),
  }
  return layouts[signature]
end

---@param kernel kiln.Kernel
---@return kiln.Driver
local function find_driver(kernel)
  kernel.driver = kernel.module.get_driver()
  return kernel.driver
end

--- Loads the module if this context lacks it.
---@param kernel kiln.Kernel
---@param context kiln.Context
---@return kiln.Entrance
local function enter(kernel, context)
  local module, driver = kernel.module, kernel.driver or find_driver(kernel)
  if not module.loads[context.id] then
    local handle = objects.within(driver, context, "load", module.image)
    module.loads[context.id] =
      { handle = handle, owner = objects.owner(driver, context, "unload", handle) }
  end
  kernel.entrances[context.id] =
    objects.within(driver, context, "find", module.loads[context.id].handle, kernel)
  return kernel.entrances[context.id]
end

---@param kernel kiln.Kernel
---@param device kiln.Device?
---@return kiln.Context
local function context_for(kernel, device)
  if not device then return (kernel.driver or find_driver(kernel)).current() end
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
  local entrance = self.entrances[context.id] or enter(self, context)
  return entrance.handle, self.module.loads[context.id].handle
end

---@param size any
---@return boolean
local function is_extent(size)
  return type(size) == "number" and size >= 0 and size < 2 ^ 32 and size % 1 == 0
end

--- Looking through a table's keys is slow, so this is done only for a kernel's first launch in a
--- context, or for one that is wrong already.
---@param launch table
local function check_fields(launch)
  for field in pairs(launch) do
    if type(field) ~= "number" and not FIELDS[field] then
      errors.raise("usage", "a launch has no field '%s'; %s", field, errors.suggest(field, FIELDS))
    end
  end
end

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

---@class kiln.Launch
---@field grid integer|integer[] in blocks
---@field block integer|integer[] in threads
---@field shared? integer bytes of dynamic shared memory
---@field stream? kiln.Stream|ffi.cdata*|integer
---@field device? kiln.Device by default the stream's, or else the current one

--- Queues the kernel. Its arguments follow the table, or are the table's own list.
---@param launch kiln.Launch
function Kernel:launch(launch, ...)
  local count = select("#", ...)
  if count == 0 and launch[1] ~= nil then
    return self:launch(launch, unpack(launch, 1, table.maxn(launch)))
  end
  if count ~= #self.parameters then
    errors.raise("usage", "%s takes %d arguments, not %d", self.name, #self.parameters, count)
  end
  self:store(self.values, ...)
  local stream, shared = launch.stream, launch.shared or 0
  local x, y, z = three(launch.grid)
  local width, height, depth = three(launch.block)
  local is_valid = is_extent(x) and is_extent(y) and is_extent(z) and is_extent(shared)
  if not (is_valid and is_extent(width) and is_extent(height) and is_extent(depth)) then
    refuse_shape(self, launch)
  end
  local context =
    context_for(self, launch.device or type(stream) == "table" and stream.device or nil)
  local entrance = self.entrances[context.id] or check_fields(launch) or enter(self, context)
  if x * y * z == 0 then return end
  local queue = objects.handle_of(stream, "stream")
  self.driver.launch(
    context,
    entrance,
    self.arguments,
    x,
    y,
    z,
    width,
    height,
    depth,
    shared,
    queue
  )
end

---@param module kiln.Module
---@param name string
---@param spec kiln.KernelSpec
---@return kiln.Kernel
local function new_kernel(module, name, spec)
  local layout = layout_of(name, spec.signature)
  local values, arguments = layout.type(), ffi.new("void *[?]", #layout.parameters + 1)
  for i = 1, #layout.parameters do
    arguments[i - 1] = ffi.cast("char *", values) + ffi.offsetof(layout.type, "a" .. i)
  end
  return setmetatable({
    name = name,
    symbol = spec.symbol or name,
    metadata = spec.metadata or {},
    parameters = layout.parameters,
    module = module,
    entrances = {},
    values = values,
    arguments = arguments,
    store = layout.store,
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
  objects.release_collected()
  for name, spec in pairs(specs) do
    kernels[name] = new_kernel(module, name, spec)
  end
  return setmetatable(kernels, Kernels)
end

return M
