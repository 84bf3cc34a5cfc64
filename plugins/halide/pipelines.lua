-- Loads a pipeline, and makes it callable from Lua. Halide gives each pipeline metadata that lists
-- its arguments, and an entry point that takes an array of their addresses. So no signature is
-- needed: loading allocates a cell for each argument, and a call fills in the cells.
local abi = require "kiln.plugins.halide.abi"
local argument_checks = require "kiln.plugins.halide.argument_checks"
local buffers = require "kiln.plugins.halide.buffers"
local ffi = require "ffi"
local kiln = require "kiln"
local runtimes = require "kiln.plugins.halide.runtimes"
local scalars = require "kiln.plugins.halide.scalars"

jit.on(true, true)

local M = {}

local CONSTANTS = abi.constants
local KINDS = {
  [CONSTANTS.halide_argument_kind_input_scalar] = "scalar",
  [CONSTANTS.halide_argument_kind_input_buffer] = "input",
  [CONSTANTS.halide_argument_kind_output_buffer] = "output",
}
local FUNCTIONS = { pipeline_metadata = "const struct kiln_halide_filter_metadata_t *(void)" }
local OPTIONS = { stream = true, device = true, min = true, in_place = true }
local NONE = {}

local check_fields = kiln.util.check_fields

---@class kiln.HalideArgument
---@field name string
---@field kind "scalar"|"input"|"output"
---@field type string such as "fp32", or "handle"
---@field rank integer
---@field default? any
---@field min? any
---@field max? any

--- An argument, with the storage that holds its value during a call.
---@class kiln.HalideBoundArgument: kiln.HalideArgument
---@field position integer
---@field cell any the value or halide_buffer_t whose address Halide is given
---@field fits kiln.HalideScalarTest
---@field dims any a buffer's halide_dimension_t array
---@field tensor any
---@field copy any the copy that replaces an input that overlaps an output
---@field is_on_device boolean
---@field start number the address of the buffer's first byte
---@field stop number the address after its last byte

---@class kiln.HalidePipeline
---@field target string the target's full name
---@field arguments kiln.HalideArgument[]
---@field artifact kiln.Artifact
---@field runtime table
---@field library table
---@field entry ffi.cdata* the address of the pipeline's entry point
---@field call any the user context
---@field context any the cell that holds the user context's address
---@field argv any the addresses of all the cells
---@field bound kiln.HalideBoundArgument[]
---@field by_name table<string, kiln.HalideBoundArgument>
---@field buffers kiln.HalideBoundArgument[]
---@field input kiln.HalideBoundArgument[] the input buffers
---@field output kiln.HalideBoundArgument[] the output buffers
---@field features table<string, true> the words of the target
local Pipeline = {}
Pipeline.__index = Pipeline

--- Raises a usage error that lists the pipeline's arguments.
---@param self kiln.HalidePipeline
---@param format string
local function reject(self, format, ...)
  local names = {}
  for i, argument in ipairs(self.bound) do
    names[i] = argument.name
  end
  kiln.fail("usage", "%s: the pipeline takes (%s)", format:format(...), table.concat(names, ", "))
end

--- Returns a call's values as a table. The caller may pass them separately, or in one plain table
--- by name, by position or both.
---@param self kiln.HalidePipeline
---@return table
local function gather(self, ...)
  local first = ...
  local count = select("#", ...)
  if count > #self.bound then reject(self, "%d arguments are too many", count) end
  if count ~= 1 or type(first) ~= "table" or kiln.util.is_object(first) then return { ... } end
  for key in pairs(first) do
    local argument = self.by_name[key] or self.bound[key]
    if not argument then reject(self, "there is no argument '%s'", key) end
    if key == argument.name and first[argument.position] ~= nil then
      reject(self, "'%s' is given twice", key)
    end
  end
  return first
end

---@param self kiln.HalidePipeline
---@param options any
local function check_options(self, options)
  if type(options) ~= "table" then kiln.fail("usage", "launch takes a table of options first") end
  check_fields("a launch", options, OPTIONS)
  if type(options.min or NONE) ~= "table" then kiln.fail("usage", "'min' maps names to lists") end
  for name in pairs(options.min or NONE) do
    if not (self.by_name[name] or NONE).dims then reject(self, "there is no buffer '%s'", name) end
  end
  if (options.stream or options.device) and not self.features.cuda then
    kiln.fail("usage", "'stream' and 'device' are for a target with cuda, not %s", self.target)
  end
end

--- Puts the caller's CUDA context and stream into the user context, where hooks.c finds them.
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
  self.call.context = device.handle
  self.call.stream = ffi.cast("void *", stream)
  return device
end

---@param self kiln.HalidePipeline
---@param options table
---@param values table
local function set_arguments(self, options, values)
  local device = self.features.cuda and adopt_device(self, options) or nil
  local interface = device and runtimes.cuda_interface(self.runtime)
  for position, argument in ipairs(self.bound) do
    local value = values[position]
    if value == nil then value = values[argument.name] end
    if value == nil then value = argument.default end
    if value == nil then reject(self, "'%s' is missing", argument.name) end
    if argument.kind == "scalar" then
      scalars.set(argument, value)
    else
      buffers.set(argument, value, (options.min or NONE)[argument.name], device, interface)
    end
  end
  if not options.in_place then
    buffers.copy_overlapping(self.input, self.output, device, options.stream)
  end
end

--- A GPU's error is recognised by its message, because its status differs between Halide's
--- versions.
---@param status integer
---@param message string
---@return kiln.ErrorKind
local function error_kind(status, message)
  if status == CONSTANTS.halide_error_code_out_of_memory then return "system" end
  if message:find "^CUDA" or message:find "^CL" or message:find "^OpenCL" then return "device" end
  return "usage"
end

---@param call any the user context
---@param status integer
local function raise(call, status)
  local message = "the pipeline failed with status " .. status
  if call.has_failed ~= 0 then message = ffi.string(call.message):gsub("%s+$", "") end
  kiln.fail(error_kind(status, message), "%s", message)
end

--- Raises the failure again, having dropped the call's tensors so that they can be collected.
---@param self kiln.HalidePipeline
---@param failure any
local function abandon(self, failure)
  for _, argument in ipairs(self.buffers) do
    buffers.clear(argument)
  end
  error(failure, 0)
end

---@param self kiln.HalidePipeline
---@param options table
---@param values table
local function run(self, options, values)
  local call = self.call
  local features = self.features
  local are_set, failure = pcall(set_arguments, self, options, values)
  if not are_set then abandon(self, failure) end
  call.has_failed = 0
  local status = 0
  if features.no_asserts then status = argument_checks.run(self, not features.no_bounds_query) end
  if status == 0 then status = self.runtime.halide_run(self.entry, self.argv) end
  for _, argument in ipairs(self.buffers) do
    status = buffers.finish(argument, self.runtime, call, status)
  end
  if status ~= 0 or call.has_failed ~= 0 then raise(call, status) end
end

--- Runs the pipeline. The arguments go by position, inputs first, or in one table by name.
function Pipeline:__call(...)
  run(self, NONE, gather(self, ...))
end

---@class kiln.HalideLaunchOptions
---@field stream? any the CUDA stream, as an object or a raw handle
---@field device? any the CUDA device; by default the stream's, or else the current one
---@field min? table<string, integer[]> the first coordinates of buffers that do not begin at 0
---@field in_place? boolean whether to skip copying an input that overlaps an output

--- Runs the pipeline with options.
---@param options kiln.HalideLaunchOptions
---@param ... any the pipeline's arguments, as for a plain call
function Pipeline:launch(options, ...)
  check_options(self, options)
  run(self, options, gather(self, ...))
end

---@param self kiln.HalidePipeline
---@param position integer
---@param given any a halide_filter_argument_t
local function add_argument(self, position, given)
  local argument = { position = position, name = ffi.string(given.name) } ---@type any
  argument.kind = KINDS[given.kind]
  argument.type = abi.type_name(given.type)
  argument.rank = given.dimensions
  if argument.kind == "scalar" then
    scalars.prepare(argument, given)
  else
    buffers.prepare(argument, given)
    table.insert(self.buffers, argument)
    table.insert(self[argument.kind], argument)
  end
  self.bound[position] = argument
  self.by_name[argument.name] = argument
  self.argv[position] = argument.cell
  self.arguments[position] = {
    name = argument.name,
    kind = argument.kind,
    type = argument.type,
    rank = argument.rank,
    default = argument.default,
    min = argument.min,
    max = argument.max,
  }
end

--- Halide's argument 0 is the user context, so the caller's arguments are numbered from 1.
---@param self kiln.HalidePipeline
---@param metadata any
local function read_metadata(self, metadata)
  if metadata.version ~= CONSTANTS["halide_filter_metadata_t::VERSION"] then
    kiln.fail("load", "kiln cannot read version %d of Halide's metadata", metadata.version)
  end
  self.target = ffi.string(metadata.target)
  self.argv = ffi.new("void *[?]", metadata.num_arguments)
  self.argv[0] = self.context
  for feature in self.target:gmatch "[^-]+" do
    self.features[feature] = true
  end
  for position = 1, metadata.num_arguments - 1 do
    add_argument(self, position, metadata.arguments[position])
  end
end

--- A pipeline that memoizes or profiles is never unloaded. The runtime identifies such functions by
--- the addresses of their names, which it reads at exit, and which another pipeline could reuse.
---@param artifact kiln.Artifact
---@param runtime table
---@return table
local function open_library(artifact, runtime)
  local path = artifact:path()
  local library = kiln.library(path, FUNCTIONS)
  local bytes = kiln.files.read(path)
  if bytes:find("halide_memoization", 1, true) or bytes:find("halide_profiler", 1, true) then
    runtime.halide_keep(path)
  end
  return library
end

---@param artifact kiln.Artifact a pipeline for this machine
---@return kiln.HalidePipeline
function M.load(artifact)
  local runtime = runtimes.open(artifact)
  local call = abi.Call()
  local library = open_library(artifact, runtime)
  local self = setmetatable({
    artifact = artifact,
    runtime = runtime,
    library = library,
    entry = kiln.address(library, "pipeline_argv"),
    call = call,
    context = ffi.new("void *[1]", call),
    arguments = {},
    bound = {},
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
