-- Halide's targets: resolving a request's, and whether this machine can run one.
local kiln = require "kiln"
local stages = require "kiln.plugins.halide.stages"

local M = {}

local THIS_MACHINE = { x86_64 = "x86-64-linux", aarch64 = "arm-64-linux" }
local CAPABILITIES = { 86, 80, 75, 70, 61, 50 }

-- These shape a pipeline's code, but not its runtime's.
local NOT_FOR_RUNTIME =
  { "strict_float", "no_runtime", "user_context", "no_asserts", "no_bounds_query", "large_buffers" }

-- A feature, and what kiln.cpu.features calls the last instructions that it brings.
local CPU_FLAGS = {
  sse41 = "sse4_1",
  avx = "avx",
  avx2 = "avx2",
  f16c = "f16c",
  fma = "fma",
  fma4 = "fma4",
  avxvnni = "avx_vnni",
  avx512 = "avx512f",
  avx512_knl = "avx512er",
  avx512_skylake = "avx512vl",
  avx512_cannonlake = "avx512vbmi",
  avx512_zen4 = "avx512_bf16",
  avx512_zen5 = "avx512_vp2intersect",
  avx512_sapphirerapids = "avx512_bf16", -- Halide 14 finds this feature on CPUs without AMX.
  arm_dot_prod = "asimddp",
  arm_fp16 = "asimdhp",
  armv81a = "asimdrdm",
  sve = "sve",
  sve2 = "sve2",
}

--- A target, as one Halide understands it.
---@class kiln.HalideTarget
---@field pipeline string in full
---@field runtime string the same, for the runtime
---@field library string that Halide's
---@field is_14 boolean whether it has the command line of version 14

---@param target string
---@param feature string
---@return boolean
function M.has(target, feature)
  return ("-" .. target .. "-"):find("-" .. feature .. "-", 1, true) ~= nil
end

--- Halide would ask the GPU for it, where no key could see.
---@return string
local function cuda_capability()
  local found, device = pcall(kiln.device.current, "cuda")
  local arch = found and tonumber(device.arch:match "%d+") or 0
  for _, capability in ipairs(CAPABILITIES) do
    if capability <= arch then return "cuda_capability_" .. capability end
  end
  return "cuda_capability_" .. CAPABILITIES[#CAPABILITIES]
end

--- What to ask Halide to resolve, and the features to add to that for a pipeline.
---@param request kiln.Request
---@return string
---@return string
function M.split(request)
  local base, added = request.target, ""
  if not base:find "^%w[%w_-]*$" then
    kiln.fail("usage", "halide: 'target' is one target, such as host-cuda, not '%s'", base)
  end
  local implied = { no_runtime = true, user_context = true, strict_float = not request.fast_math }
  for _, feature in ipairs(NOT_FOR_RUNTIME) do
    if implied[feature] or M.has(base, feature) then added = added .. "-" .. feature end
    base = ("-" .. base):gsub("%-" .. feature .. "%f[-%z]", ""):sub(2)
  end
  base = base == "" and THIS_MACHINE[kiln.cpu.arch] or base
  local lacks_capability = M.has(base, "cuda") and not base:find "cuda_capability"
  return lacks_capability and base .. "-" .. cuda_capability() or base, added
end

--- Only this small stage is keyed by the CPU, so CPUs with the same features share the rest.
---@param request kiln.Request
---@param generator kiln.HalideGenerator
---@return kiln.HalideTarget
function M.resolve(request, generator)
  local base, added = M.split(request)
  local stage = generator.describe(base)
  stage.name, stage.files.cpu = "Halide's target " .. base, kiln.cpu.signature
  stage.steps[1].stdout, stage.outputs = "answer", { "answer" }
  local answer = kiln.files.read(stages.submit(request, "command", stage):wait():path())
  local full, interface, library = answer:match "^(.-)\n(.-)\n(.-)\n"
  return { pipeline = full .. added, runtime = full, library = library, is_14 = interface == "14" }
end

--- Whether it is for this architecture and system.
---@param target string in full
---@return boolean
function M.is_native(target)
  return M.has(target, THIS_MACHINE[kiln.cpu.arch])
end

--- What a bundle checks that a CPU has. Code for another kind of machine is only ever saved.
---@param target string in full
---@return kiln.CpuNeeds|false
function M.needs(target)
  local needs = {}
  for feature in target:gmatch "[^-]+" do
    needs[#needs + 1] = CPU_FLAGS[feature]
  end
  return M.is_native(target) and needs
end

--- A feature of a native target that this CPU lacks, or nil.
---@param target string
---@return string?
function M.lacking(target)
  for feature in target:gmatch "[^-]+" do
    if CPU_FLAGS[feature] and not kiln.cpu.features[CPU_FLAGS[feature]] then return feature end
  end
  return nil
end

return M
