-- A package's GPU kernels: a binary for each architecture, and what a launch of it needs.
local common = require "kiln.plugins.lib.gpu.common"
local fields = require "kiln.plugins.package.fields"
local kiln = require "kiln"

local M = {}

---@class kiln.PackagedImage
---@field kernel string
---@field arch string
---@field file kiln.File
---@field size integer
---@field details string JSON, or nothing
---@field entries kiln.PackagedEntry[]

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

--- The fields that differ from the backend's options.
---@param backend string
---@return table<string, string|false>
function M.fields(backend)
  if backend == "triton" then return { interpret = false, helpers = false, parameters = false } end
  local types = { functions = "table", launch = "table" } ---@type table<string, string|false>
  for _, name in ipairs { "output", "objects", "libs", "lib_dirs", "lto" } do
    types[name] = false
  end
  return types
end

---@param kernel kiln.PackagedKernel
---@return table[] builds
function M.submit(kernel)
  local request, builds = kernel.request, {}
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

---@param kernel kiln.PackagedKernel
---@return integer[] block zeros if it is left to the program
---@return integer shared
local function launch_of(kernel)
  local launch, what = kernel.launch or {}, kernel.what .. ": 'launch'"
  fields.check(launch, LAUNCH_FIELDS, what)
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

---@param kernel kiln.PackagedKernel
---@param artifact kiln.Artifact
---@param binary string
---@return kiln.PackagedEntry[]
local function declared_entries(kernel, artifact, binary)
  local entries, functions = {}, kernel.request.functions
  local lowered, figures = common.lowered_names(artifact), artifact:metadata().kernels or {}
  local block, shared = launch_of(kernel)
  for i, name in ipairs(fields.names(functions, "functions")) do
    local symbol = lowered[name] or figures[name] and figures[name].symbol
    symbol = symbol or common.find_symbol(name, binary)
    if not (figures[name] or common.has_entry(binary, symbol)) then
      kiln.fail("usage", "package: %s has no __global__ function '%s'", kernel.what, name)
    end
    local sizes = {}
    for j, parameter in ipairs(kiln.device.parameters(name, functions[name])) do
      sizes[j] = parameter.size
    end
    entries[i] = { name = name, symbol = symbol, signature = functions[name], sizes = sizes }
    entries[i].block, entries[i].shared = block, shared
  end
  return entries
end

---@param facts kiln.TritonMetadata
---@return kiln.PackagedEntry
local function triton_entry(facts)
  return {
    name = facts.name,
    symbol = facts.symbol,
    signature = require("kiln.plugins.lib.triton.layouts").of(facts, error),
    sizes = facts.sizes,
    block = { facts.num_warps * facts.warp_size, 1, 1 },
    shared = facts.shared,
    cluster = facts.num_ctas,
    scratch = facts.global_scratch_size,
    cooperative = facts.launch_cooperative_grid,
  }
end

---@param kernel kiln.PackagedKernel
---@param artifact kiln.Artifact
---@return kiln.PackagedImage
function M.describe(kernel, artifact)
  local file, facts = artifact:file(), artifact:metadata()
  local binary = artifact:read()
  local image = { kernel = kernel.name, file = file, size = #binary, details = "" }
  if kernel.backend ~= "triton" then
    image.arch, image.entries = facts.arch[1], declared_entries(kernel, artifact, binary)
    return image
  end
  -- Triton builds the "a" form, which no later device runs.
  image.arch = facts.arch:find "^sm_" and common.fullest(facts.arch) or facts.arch
  image.entries, image.details = { triton_entry(facts) }, artifact:read "kernel.json"
  return image
end

return M
