-- Loaded pipelines, which are called as their own metadata says.
local abi = require "kiln.plugins.halide.abi"
local buffers = require "kiln.plugins.halide.buffers"
local checks = require "kiln.plugins.halide.checks"
local ffi = require "ffi"
local kiln = require "kiln"
local runtimes = require "kiln.plugins.halide.runtimes"
local scalars = require "kiln.plugins.halide.scalars"

jit.on(true, true)

local M = {}

local K = abi.constants
local KINDS = {
  [K.halide_argument_kind_input_scalar] = "scalar",
  [K.halide_argument_kind_input_buffer] = "input",
  [K.halide_argument_kind_output_buffer] = "output",
}
local FUNCTIONS = { pipeline_metadata = "const struct kiln_halide_filter_metadata_t *(void)" }
local OPTIONS = { stream = true, device = true, min = true, in_place = true }
local NONE = {}

---@class kiln.HalideArgument
---@field name string
---@field kind "scalar"|"input"|"output"
---@field type string such as "fp32", or "handle"
---@field rank integer
---@field default? any
---@field min? any
---@field max? any

--- An argument, and its value during a call.
---@class kiln.HalideSlot: kiln.HalideArgument
---@field position integer
---@field cell any what Halide is given the address of
---@field fits kiln.HalideScalarTest
---@field dims any
---@field tensor any
---@field copy any what stands in for the tensor's memory
---@field is_on_device boolean
---@field from number the address of its first byte
---@field before number

---@class kiln.HalidePipeline
---@field target string in full
---@field arguments kiln.HalideArgument[]
---@field artifact kiln.Artifact
---@field runtime table
---@field library table
---@field entry ffi.cdata* the address of its function that takes a list of arguments
---@field call any the user context
---@field context any where its address is
---@field argv any
---@field slots kiln.HalideSlot[]
---@field by_name table<string, kiln.HalideSlot>
---@field buffers kiln.HalideSlot[]
---@field input kiln.HalideSlot[]
---@field output kiln.HalideSlot[]
---@field features table<string, true>
local Pipeline = {}
Pipeline.__index = Pipeline

---@param self kiln.HalidePipeline
---@param format string
local function refuse(self, format, ...)
  local names = {}
  for i, slot in ipairs(self.slots) do
    names[i] = slot.name
  end
  kiln.fail("usage", "%s: the pipeline takes (%s)", format:format(...), table.concat(names, ", "))
end

--- One plain table holds them by name, by position, or both.
---@param self kiln.HalidePipeline
---@return table
local function gather(self, ...)
  local first, count = ..., select("#", ...)
  if count > #self.slots then refuse(self, "%d arguments are too many", count) end
  if count ~= 1 or type(first) ~= "table" or getmetatable(first) then return { ... } end
  for key in pairs(first) do
    local slot = self.by_name[key]
      or self.slots[key]
      or refuse(self, "there is no argument '%s'", key)
    if key == slot.name and first[slot.position] ~= nil then
      refuse(self, "'%s' is given twice", key)
    end
  end
  return first
end

---@param self kiln.HalidePipeline
---@param options any
local function check_options(self, options)
  if type(options) ~= "table" then kiln.fail("usage", "launch takes a table of options first") end
  for name in pairs(options) do
    if not OPTIONS[name] then
      kiln.fail(
        "usage",
        "a launch has no option '%s'; there are: device, in_place, min, stream",
        name
      )
    end
  end
  if type(options.min or NONE) ~= "table" then kiln.fail("usage", "'min' maps names to lists") end
  for name in pairs(options.min or NONE) do
    if not (self.by_name[name] or NONE).dims then refuse(self, "there is no buffer '%s'", name) end
  end
  if (options.stream or options.device) and not self.features.cuda then
    kiln.fail("usage", "'stream' and 'device' are for a target with cuda, not %s", self.target)
  end
end

--- Hands Halide the caller's context and stream.
---@param self kiln.HalidePipeline
---@param options table
---@return kiln.Device
local function adopt_device(self, options)
  local stream, device = options.stream, options.device
  if type(stream) == "table" then
    device = device or stream.device
    if stream.what ~= "stream" or not stream.handle or stream.device ~= device then
      kiln.fail("usage", "'stream' must be a live stream of the same device, or its raw handle")
    end
    stream = stream.handle
  end
  if type(device) ~= "table" then device = kiln.device.open("cuda", device) end
  if device.kind ~= "cuda" then kiln.fail("usage", "this pipeline needs a cuda device") end
  runtimes.check_context(self.runtime, device)
  self.call.context, self.call.stream = device.handle, ffi.cast("void *", stream)
  return device
end

---@param self kiln.HalidePipeline
---@param options table
---@param values table
local function set_arguments(self, options, values)
  local device = self.features.cuda and adopt_device(self, options) or nil
  local interface = device and runtimes.cuda_interface(self.runtime)
  for position, slot in ipairs(self.slots) do
    local value = values[position]
    if value == nil then value = values[slot.name] end
    if value == nil then value = slot.default end
    if value == nil then refuse(self, "'%s' is missing", slot.name) end
    if slot.kind == "scalar" then
      scalars.set(slot, value)
    else
      buffers.set(slot, value, (options.min or NONE)[slot.name], device, interface)
    end
  end
  if not options.in_place then buffers.separate(self.input, self.output, device, options.stream) end
end

--- The statuses of a GPU's errors differ between versions, and their messages do not.
---@param call any
---@param status integer
local function raise(call, status)
  local message = call.has_failed ~= 0 and ffi.string(call.message):gsub("%s+$", "")
    or "the pipeline failed with status " .. status
  local kind = status == K.halide_error_code_out_of_memory and "system"
    or (message:find "^CUDA" or message:find "^CL" or message:find "^OpenCL") and "device"
  kiln.fail(kind or "usage", "%s", message)
end

--- A pipeline must not keep alive the tensors of a call that was refused.
---@param self kiln.HalidePipeline
---@param failure any
local function abandon(self, failure)
  for _, slot in ipairs(self.buffers) do
    slot.tensor, slot.copy = nil, nil
  end
  error(failure, 0)
end

---@param self kiln.HalidePipeline
---@param options table
---@param values table
local function run(self, options, values)
  local call, features = self.call, self.features
  local are_set, failure = pcall(set_arguments, self, options, values)
  if not are_set then abandon(self, failure) end
  call.has_failed = 0
  local status = features.no_asserts and checks.run(self, not features.no_bounds_query) or 0
  if status == 0 then status = self.runtime.halide_run(self.entry, self.argv) end
  for _, slot in ipairs(self.buffers) do
    status = buffers.finish(slot, self.runtime, call, status)
  end
  if status ~= 0 or call.has_failed ~= 0 then raise(call, status) end
end

function Pipeline:__call(...)
  run(self, NONE, gather(self, ...))
end

--- A call with options: `stream`, `device`, `min` and `in_place`.
---@param options table
function Pipeline:launch(options, ...)
  check_options(self, options)
  run(self, options, gather(self, ...))
end

---@param self kiln.HalidePipeline
---@param position integer
---@param given any a halide_filter_argument_t
local function add_argument(self, position, given)
  local slot = { position = position, name = ffi.string(given.name) } ---@type any
  slot.kind, slot.type, slot.rank = KINDS[given.kind], abi.type_name(given.type), given.dimensions
  if slot.kind == "scalar" then
    scalars.prepare(slot, given)
  else
    buffers.prepare(slot, given)
    table.insert(self.buffers, slot)
    table.insert(self[slot.kind], slot)
  end
  self.slots[position], self.by_name[slot.name], self.argv[position] = slot, slot, slot.cell
  self.arguments[position] = {
    name = slot.name,
    kind = slot.kind,
    type = slot.type,
    rank = slot.rank,
    default = slot.default,
    min = slot.min,
    max = slot.max,
  }
end

--- The first argument is the user context.
---@param self kiln.HalidePipeline
---@param metadata any
local function read_metadata(self, metadata)
  if metadata.version ~= K["halide_filter_metadata_t::VERSION"] then
    kiln.fail("load", "kiln cannot read version %d of Halide's metadata", metadata.version)
  end
  self.target, self.argv = ffi.string(metadata.target), ffi.new("void *[?]", metadata.num_arguments)
  self.argv[0] = self.context
  for feature in self.target:gmatch "[^-]+" do
    self.features[feature] = true
  end
  for position = 1, metadata.num_arguments - 1 do
    add_argument(self, position, metadata.arguments[position])
  end
end

--- A runtime knows memoized and profiled functions by the addresses of their names. It reads those
--- at exit, and another pipeline could take them if theirs were unloaded.
---@param artifact kiln.Artifact
---@param runtime table
---@return table
local function open_library(artifact, runtime)
  local path = artifact:path()
  local library, bytes = kiln.library(path, FUNCTIONS), kiln.files.read(path)
  if bytes:find("halide_memoization", 1, true) or bytes:find("halide_profiler", 1, true) then
    runtime.halide_keep(path)
  end
  return library
end

---@param artifact kiln.Artifact
---@return kiln.HalidePipeline
function M.load(artifact)
  local runtime, call = runtimes.open(artifact), abi.Call()
  local library = open_library(artifact, runtime)
  local self = setmetatable({
    artifact = artifact,
    runtime = runtime,
    library = library,
    entry = kiln.address(library, "pipeline_argv"),
    call = call,
    context = ffi.new("void *[1]", call),
    arguments = {},
    slots = {},
    by_name = {},
    buffers = {},
    input = {},
    output = {},
    features = {},
  }, Pipeline)
  read_metadata(self, library.pipeline_metadata())
  return self
end

return M
