-- Builds a package's GPU kernels. Each kernel gives an "image" for each architecture: a binary, and
-- what a program needs to know to launch the functions in it.
local common = require "kiln.plugins.lib.gpu.common"
local fields = require "kiln.plugins.package.fields"
local kiln = require "kiln"
local types = require "kiln.plugins.lib.gpu.types"

local M = {}

---@class kiln.PackagedImage
---@field kernel string
---@field arch string
---@field file kiln.File
---@field size integer
---@field details string Triton's metadata as JSON, or ""
---@field entries kiln.PackagedEntry[]

--- One function of an image.
---@class kiln.PackagedEntry
---@field name string
---@field symbol string
---@field signature string
---@field sizes integer[] of its parameters
---@field block integer[]
---@field shared integer
---@field cluster? integer
---@field scratch? integer
---@field cooperative? boolean

local LAUNCH_FIELDS = { block = "number or table", shared = "number" }

--- Gives the types of the fields that differ from the backend's options; false forbids a field.
---@param backend string
---@return table<string, string|false>
function M.fields(backend)
  if backend == "triton" then return { interpret = false, helpers = false, parameters = false } end
  local kinds = { functions = "table", launch = "table" } ---@type table<string, string|false>
  for _, name in ipairs { "output", "objects", "libs", "lib_dirs", "lto", "relocatable" } do
    kinds[name] = false
  end
  return kinds
end

--- Starts building a kernel for each of its architectures.
---@param kernel kiln.PackagedKernel
---@return table[] builds
function M.submit(kernel)
  local request = kernel.request
  local builds = {}
  local archs = request.arch
  if not (archs and archs[1]) then
    kiln.fail("usage", 'package: %s needs \'arch\', as in { "sm_80", "sm_90" }', kernel.what)
  end
  for i, arch in ipairs(archs) do
    request.arch = arch
    builds[i] = { target = arch, future = kiln.submit(kernel.backend, request) }
  end
  return builds
end

--- Checks and reads a kernel's `launch` field.
---@param kernel kiln.PackagedKernel
---@return integer[] block zeros if the block is left to the program
---@return integer shared bytes of dynamic shared memory
local function launch_of(kernel)
  local launch = kernel.launch or {}
  local what = kernel.what .. ": 'launch'"
  kiln.util.check_fields("package: " .. what, launch, LAUNCH_FIELDS)
  local block = fields.counts(launch.block or { 0, 0, 0 }, what .. ": 'block'")
  if #block == 0 or #block > 3 then
    kiln.fail("usage", "package: %s: 'block' has 1 to 3 extents", what)
  end
  local shared = fields.counts(launch.shared or 0, what .. ": 'shared'")[1]
  local largest = math.max(shared, unpack(block))
  if not kiln.dtype("u32").holds(largest) then
    kiln.fail("usage", "package: %s cannot hold %.0f", what, largest)
  end
  return { block[1], block[2] or 1, block[3] or 1 }, shared
end

--- Describes the `functions` of a CUDA or ROCm kernel.
---@param kernel kiln.PackagedKernel
---@param binary kiln.GpuBinary
---@param metadata table the artifact's
---@return kiln.PackagedEntry[]
local function declared_entries(kernel, binary, metadata)
  local entries = {}
  local functions = kernel.request.functions
  local block, shared = launch_of(kernel)
  for i, name in ipairs(fields.names(functions, "functions")) do
    if not common.has_kernel(binary, metadata, name) then
      kiln.fail("usage", "package: %s has no __global__ function '%s'", kernel.what, name)
    end
    local sizes = {}
    local parameters = kiln.device.parameters(name, functions[name], types[kernel.backend])
    for j, parameter in ipairs(parameters) do
      sizes[j] = parameter.size
    end
    entries[i] = {
      name = name,
      symbol = binary.symbols[name],
      signature = functions[name],
      sizes = sizes,
      block = block,
      shared = shared,
    }
  end
  return entries
end

--- Describes the one function of a Triton kernel.
---@param metadata kiln.TritonMetadata
---@return kiln.PackagedEntry
local function triton_entry(metadata)
  return {
    name = metadata.name,
    symbol = metadata.symbol,
    signature = require("kiln.plugins.lib.triton.abi").signature(metadata),
    sizes = metadata.sizes,
    block = { metadata.num_warps * metadata.warp_size, 1, 1 },
    shared = metadata.shared,
    cluster = metadata.num_ctas,
    scratch = metadata.global_scratch_size,
    cooperative = metadata.launch_cooperative_grid,
  }
end

--- Describes one build of a kernel.
---@param kernel kiln.PackagedKernel
---@param artifact kiln.Artifact
---@return kiln.PackagedImage
function M.describe(kernel, artifact)
  local file = artifact:file()
  local metadata = artifact:metadata()
  local image = { kernel = kernel.name, file = file, details = "" }
  if kernel.backend ~= "triton" then
    if metadata.relocatable then
      kiln.fail(
        "usage",
        "package: the flags of %s make it relocatable, so it cannot load",
        kernel.what
      )
    end
    local binary = common.read_binary(artifact, kernel.request)
    image.size = #binary.bytes
    image.arch = metadata.arch[1]
    image.entries = declared_entries(kernel, binary, metadata)
    return image
  end
  image.size = #artifact:read()
  -- Triton builds the "a" form, which no later device runs.
  image.arch = metadata.arch:find "^sm_" and common.fullest(metadata.arch) or metadata.arch
  image.entries = { triton_entry(metadata) }
  image.details = artifact:read "kernel.json"
  return image
end

return M
