-- A Halide target is a list of words joined by "-", such as x86-64-linux-avx2. A request may say
-- only "host", whose meaning depends on the machine. So this file asks Halide for the target's full
-- name, which then goes into the keys. It also decides whether this machine can run a target.
local kiln = require "kiln"
local stages = require "kiln.plugins.halide.stages"

local M = {}

local THIS_MACHINE = { x86_64 = "x86-64-linux", aarch64 = "arm-64-linux" }
-- These are the CUDA compute capabilities that all supported versions of Halide know.
local CAPABILITIES = { 86, 80, 75, 70, 61, 50 }

-- These features affect a pipeline's code but not its runtime's, so they do not split runtimes.
local NOT_FOR_RUNTIME =
  { "strict_float", "no_runtime", "user_context", "no_asserts", "no_bounds_query", "large_buffers" }

-- Maps a feature of Halide's to the name in kiln.cpu.features of the newest instructions it uses.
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

--- A target, as one installed Halide has resolved it.
---@class kiln.HalideTarget
---@field pipeline string the full name of the pipeline's target
---@field runtime string the full name of the runtime's target
---@field library string the path of that Halide's libHalide
---@field is_14 boolean whether that Halide has the command line of version 14

--- Says whether a target includes a word, or a run of words.
---@param target string
---@param feature string
---@return boolean
function M.has(target, feature)
  return ("-" .. target .. "-"):find("-" .. feature .. "-", 1, true) ~= nil
end

--- Returns the feature for the current GPU. Halide would otherwise ask the GPU itself, and the
--- answer would not be in the key.
---@return string
local function cuda_capability()
  local found, device = pcall(kiln.device.current, "cuda")
  local arch = found and tonumber(device.arch:match "%d+") or 0
  for _, capability in ipairs(CAPABILITIES) do
    if capability <= arch then return "cuda_capability_" .. capability end
  end
  return "cuda_capability_" .. CAPABILITIES[#CAPABILITIES]
end

--- Splits a request's target into the part that the runtime shares and the part that it does not.
---@param request kiln.Request
---@return string base for Halide to resolve
---@return string added the features that only the pipeline gets, each with a leading "-"
function M.split(request)
  local base = request.target
  local added = ""
  if not base:find "^%w[%w_-]*$" then
    kiln.fail("usage", "halide: 'target' is one target, such as host-cuda, not '%s'", base)
  end
  local implied = { no_runtime = true, user_context = true, strict_float = not request.fast_math }
  for _, feature in ipairs(NOT_FOR_RUNTIME) do
    if implied[feature] or M.has(base, feature) then added = added .. "-" .. feature end
    base = ("-" .. base):gsub("%-" .. feature .. "%f[-%z]", ""):sub(2)
  end
  if base == "" then base = THIS_MACHINE[kiln.cpu.arch] or base end
  local lacks_capability = M.has(base, "cuda") and not base:find "cuda_capability"
  if lacks_capability then base = base .. "-" .. cuda_capability() end
  return base, added
end

--- Asks Halide for the full name of a request's target. Only this small stage is keyed by the CPU,
--- so CPUs with the same features share all the other stages.
---@param request kiln.Request
---@param generator kiln.HalideGenerator
---@return kiln.HalideTarget
function M.resolve(request, generator)
  local base, added = M.split(request)
  local stage = generator.describe(base)
  stage.name = "Halide's target " .. base
  stage.files.cpu = kiln.cpu.signature -- Nothing reads this file. It puts the CPU into the key.
  stage.steps[1].stdout = "answer"
  stage.outputs = { "answer" }
  local artifact = stages.submit(request, "command", stage):wait()
  local full, interface, library = kiln.files.read(artifact:path()):match "^(.-)\n(.-)\n(.-)\n"
  return { pipeline = full .. added, runtime = full, library = library, is_14 = interface == "14" }
end

--- Says whether a target is for this architecture and operating system.
---@param target string a full name
---@return boolean
function M.is_native(target)
  return M.has(target, THIS_MACHINE[kiln.cpu.arch])
end

--- Returns the CPU features that a bundle must check for. Code for another kind of machine is never
--- loaded, so it needs none.
---@param target string a full name
---@return kiln.CpuNeeds|false
function M.needs(target)
  if not M.is_native(target) then return false end
  local needs = {}
  for feature in target:gmatch "[^-]+" do
    if CPU_FLAGS[feature] then table.insert(needs, CPU_FLAGS[feature]) end
  end
  return needs
end

--- Returns a feature of a native target that this CPU lacks, or nil.
---@param target string a full name
---@return string?
function M.missing_feature(target)
  for feature in target:gmatch "[^-]+" do
    if CPU_FLAGS[feature] and not kiln.cpu.features[CPU_FLAGS[feature]] then return feature end
  end
  return nil
end

return M
