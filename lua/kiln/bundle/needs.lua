-- What an entry needs of a machine, and whether this one has it.
local cpu = require "kiln.base.cpu"
local devices = require "kiln.kernel.device"
local plain = require "kiln.base.plain"

local M = {}

--- A backend's `bundle` field.
---@class kiln.Bundling
---@field cpu? false|fun(artifact: kiln.Artifact, request: kiln.Request): kiln.CpuNeeds|false|nil
---@field target? fun(request: kiln.Request): string? what else its plan takes from the machine
---@field ignores? string[] options and settings that an entry does not depend on

---@class kiln.CpuNeeds
---@field [integer] string features, as in kiln.cpu
---@field arch? string if it is not this machine's
---@field native? boolean whether it needs all that this CPU has, too

---@class kiln.Needs
---@field arch? string none if it holds no code for a CPU
---@field features string[]
---@field targets table<string, string> by backend

--- A request, and then each that it was handed over as.
---@alias kiln.Layers { backend: kiln.Backend, request: kiln.Request }[]

-- How the features that compilers use begin. Most others tell of the kernel or the hypervisor, and
-- differ between machines that run the same code.
local X86_INSTRUCTIONS = [[sse ssse3 pni avx amx apx bmi fma f16c abm popcnt movbe movdir cx16 xop
  lahf_lm aes vaes pclmulqdq vpclmulqdq gfni sha sm3 sm4 adx rdrand rdseed tbm cmpccxadd]]
local NOT_ARM_INSTRUCTIONS = { "evtstrm", "cpuid", "ssbs", "dit" }

---@param feature string
---@return boolean
local function is_instruction_set(feature)
  if cpu.arch ~= "x86_64" then return not plain.contains(NOT_ARM_INSTRUCTIONS, feature) end
  for start in X86_INSTRUCTIONS:gmatch "%S+" do
    if feature:sub(1, #start) == start then return true end
  end
  return false
end

---@param layers kiln.Layers
---@param artifact kiln.Artifact?
---@return kiln.CpuNeeds|false
local function cpu_needs(layers, artifact)
  for _, layer in ipairs(artifact and layers or {}) do
    local said = (layer.backend.bundle or {}).cpu ---@type any
    if said then said = said(artifact, layer.request) end
    if said ~= nil then return said end
  end
  return { native = true }
end

---@param wanted kiln.CpuNeeds
---@return string[]
local function features_of(wanted)
  local set = {}
  for _, feature in ipairs(wanted) do
    set[feature] = true
  end
  for feature in pairs(wanted.native and cpu.features or {}) do
    set[feature] = set[feature] or is_instruction_set(feature) or nil
  end
  return plain.sorted_keys(set)
end

--- For a backend that does not say, this is its device, or else its `key`. A key that cannot be
--- worked out is taken to be of the toolchain, and so to say nothing.
---@param backend kiln.Backend
---@param request kiln.Request
---@return string?
local function target_of(backend, request)
  if backend.bundle then return backend.bundle.target and backend.bundle.target(request) end
  if backend.driver then
    local ok, device = pcall(devices.current, backend.name)
    return ok and device.arch or "no device"
  end
  local ok, key = pcall(backend.key or error, request)
  return ok and "the key " .. plain.hash(key) or nil
end

---@param layers kiln.Layers
---@param artifact kiln.Artifact?
---@return kiln.Needs
function M.of(layers, artifact)
  local wanted, targets = cpu_needs(layers, artifact), {}
  for _, layer in ipairs(layers) do
    targets[layer.backend.name] = target_of(layer.backend, layer.request)
  end
  return {
    arch = wanted and (wanted.arch or cpu.arch) or nil,
    features = features_of(wanted or {}),
    targets = targets,
  }
end

--- Why this machine cannot have an entry, if it cannot.
---@param needs kiln.Needs
---@param layers kiln.Layers
---@return string?
function M.unmet(needs, layers)
  if needs.arch and needs.arch ~= cpu.arch then
    return ("it is for %s, and this CPU is %s"):format(needs.arch, cpu.arch)
  end
  for _, feature in ipairs(needs.features) do
    if not cpu.features[feature] then
      return ("it needs %s, which this CPU lacks"):format(feature)
    end
  end
  for _, layer in ipairs(layers) do
    local wanted = needs.targets[layer.backend.name]
    local ok, here = pcall(target_of, layer.backend, layer.request)
    if not ok then return ("its target cannot be checked: %s"):format(here) end
    if wanted and here and here ~= wanted then
      return ("it is for %s, and this machine asks for %s"):format(wanted, here)
    end
  end
  return nil
end

return M
