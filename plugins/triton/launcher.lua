-- A compiled Triton kernel, launched through kiln.device as Triton's own launcher would.
local kiln = require "kiln"
local launches = require "kiln.plugins.triton.launches"
local layouts = require "kiln.plugins.lib.triton.layouts"
local scratch = require "kiln.plugins.triton.scratch"

jit.on(true, true)

local M = {}

--- A parameter that is not compiled in.
---@class kiln.TritonParameter
---@field name string
---@field type string
---@field multiple_of integer
---@field value? number|boolean if it is known, so that a launch does not give it
---@field tensor_map? kiln.TritonTensorMap

--- The interpreter's has only the first four.
---@class kiln.TritonMetadata
---@field name string
---@field triton string the version
---@field parameters kiln.TritonParameter[]
---@field rounds_descriptors boolean whether this Triton's descriptors have round_f32_to_tf32
---@field symbol string
---@field arch string
---@field sizes integer[] of the binary's own parameters, in bytes
---@field num_warps integer
---@field num_stages integer
---@field num_ctas integer
---@field warp_size integer
---@field shared integer
---@field global_scratch_size integer for each block
---@field global_scratch_align integer
---@field profile_scratch_size integer
---@field profile_scratch_align integer
---@field launch_cooperative_grid boolean
---@field launch_pdl boolean

---@class kiln.TritonKernel
---@field name string
---@field metadata kiln.TritonMetadata
---@field binary kiln.Kernel
---@field options table the binary's kiln.Launch
---@field needs_device boolean for scratch or a tensor map
---@field launch fun(kernel: kiln.TritonKernel, launch: kiln.TritonLaunch, ...) queues it
local Kernel = {}
Kernel.__index = Kernel

--- Its raw function handle and its module's. This loads it.
---@param device? kiln.Device
---@return ffi.cdata* function
---@return ffi.cdata* module
function Kernel:handle(device)
  return self.binary:handle(device)
end

--- The bytes of `scratch` that a launch needs; for most kernels, none.
---@param grid integer|integer[]
---@return number
function Kernel:scratch_size(grid)
  local x, y, z = launches.extents(grid)
  return scratch.size(self.metadata, x * y * z * self.metadata.num_ctas)
end

---@param kernel kiln.TritonKernel
---@param launch kiln.TritonLaunch
---@return kiln.Device?
---@return ffi.cdata*|false global_scratch
---@return ffi.cdata*|false profile_scratch
local function prepare(kernel, launch)
  launches.check(launch)
  local facts, options = kernel.metadata, kernel.options
  local grid, x, y, z = options.grid, launches.extents(launch.grid)
  grid[1], grid[2], grid[3] = x * facts.num_ctas, y, z
  options.stream, options.device = launch.stream or nil, launch.device or nil
  if not kernel.needs_device then return nil, false, false end
  local device, stream = kernel.binary:locate(options)
  local blocks = grid[1] * y * z
  if scratch.size(facts, blocks) == 0 then return device, false, false end
  -- The stream's last kernel may still be using the stream's scratch.
  options.overlap = facts.launch_pdl and type(launch.scratch) == "table"
  local global, profile = scratch.provide(facts, blocks, device, stream, launch.scratch)
  return device, global, profile
end

--- For kiln.jit, which chose the kernel by its arguments. To check them again would make the launch
--- of one with many too long for the JIT.
---@param kernel kiln.TritonKernel
function M.trust(kernel)
  kernel.launch = select(2, layouts.of(kernel.metadata, prepare, true))
end

---@param kind "cuda"|"rocm"
---@param bytes string
---@param facts kiln.TritonMetadata
---@return kiln.TritonKernel
function M.load(kind, bytes, facts)
  local signature, launch = layouts.of(facts, prepare)
  local spec = { signature = signature, symbol = facts.symbol }
  local image = { bytes = bytes, arch = { facts.arch } }
  local binary = kiln.device.module(kind, image, { [facts.name] = spec })[facts.name]
  layouts.check(facts, binary)
  return setmetatable({
    name = facts.name,
    metadata = facts,
    binary = binary,
    launch = launch,
    needs_device = scratch.size(facts, 1) > 0 or signature:find "kiln_tensor_map" ~= nil,
    options = {
      grid = { 1, 1, 1 },
      block = facts.num_warps * facts.warp_size,
      shared = facts.shared,
      cluster = facts.num_ctas > 1 and facts.num_ctas or nil,
      cooperative = facts.launch_cooperative_grid,
      overlap = facts.launch_pdl,
    },
  }, Kernel)
end

return M
