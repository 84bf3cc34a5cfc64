-- A plan's key covers the CPU and the GPU that it is for, but a bundle is looked up without a plan.
-- So each bundled request records what its code needs of a machine. This file works that out when a
-- request is recorded, and checks it before the request is served.
local cpu = require "kiln.base.cpu"
local devices = require "kiln.kernel.device"
local plain = require "kiln.base.plain"

local M = {}

--- A backend's `bundle` field.
---@class kiln.Bundling
---@field cpu? false|fun(artifact: kiln.Artifact, request: kiln.Request): kiln.CpuNeeds|false|nil
---Says what an artifact needs of a CPU. It is false for nothing. By default, the backend that the
---request was handed to decides, or else all of the recording CPU's instruction sets are needed.
---@field target? fun(request: kiln.Request): string?
---Returns whatever else the plan takes from the machine, such as a GPU's architecture.
---@field ignores? string[] the options and settings that an entry does not depend on

--- A list of features, named as in kiln.cpu.
---@class kiln.CpuNeeds
---@field [integer] string
---@field arch? string the architecture, if it is not this machine's
---@field native? boolean whether all of this CPU's instruction sets are needed too

--- What a bundled request records.
---@class kiln.Needs
---@field arch? string nil if the entry has no code for a CPU
---@field features string[]
---@field targets table<string, string> by the name of a backend

--- A request, followed by each request to another backend that it was handed over as.
---@alias kiln.RequestChain { backend: kiln.Backend, request: kiln.Request }[]

-- The x86 features that compilers use begin with these words. Most other features describe the
-- kernel or the hypervisor, and differ between machines that can run the same code.
local X86_INSTRUCTIONS = [[sse ssse3 pni avx amx apx bmi fma f16c abm popcnt movbe movdir cx16 xop
  lahf_lm aes vaes pclmulqdq vpclmulqdq gfni sha sm3 sm4 adx rdrand rdseed tbm cmpccxadd]]
-- On Arm, every feature but these is an instruction set.
local NOT_ARM_INSTRUCTIONS = { "evtstrm", "cpuid", "ssbs", "dit" }

---@param feature string
---@return boolean
local function is_instruction_set(feature)
  if cpu.arch ~= "x86_64" then return not plain.contains(NOT_ARM_INSTRUCTIONS, feature) end
  for prefix in X86_INSTRUCTIONS:gmatch "%S+" do
    if feature:sub(1, #prefix) == prefix then return true end
  end
  return false
end

--- Asks each backend of a chain in turn what an artifact needs of a CPU.
---@param chain kiln.RequestChain
---@param artifact kiln.Artifact? nil for a cached failure, which may be particular to this CPU
---@return kiln.CpuNeeds|false
local function cpu_needs(chain, artifact)
  if not artifact then return { native = true } end
  for _, step in ipairs(chain) do
    local answer = (step.backend.bundle or {}).cpu ---@type any
    if answer then answer = answer(artifact, step.request) end
    if answer ~= nil then return answer end
  end
  return { native = true }
end

---@param wanted kiln.CpuNeeds
---@return string[] features in order
local function list_features(wanted)
  local set = {}
  for _, feature in ipairs(wanted) do
    set[feature] = true
  end
  if wanted.native then
    for feature in pairs(cpu.features) do
      if is_instruction_set(feature) then set[feature] = true end
    end
  end
  return plain.sorted_keys(set)
end

--- Returns what a request is for on this machine. A backend with no `bundle` field is taken to
--- build for its device, or else for its `key`. A key that raises an error presumably asks the
--- toolchain, which a serving machine lacks, so it counts as no target.
---@param backend kiln.Backend
---@param request kiln.Request
---@return string?
local function target_of(backend, request)
  if backend.bundle then return backend.bundle.target and backend.bundle.target(request) end
  if backend.driver then
    local ok, device = pcall(devices.current, backend.name)
    return ok and device.arch or "no device"
  end
  if not backend.key then return nil end
  local ok, key = pcall(backend.key, request)
  return ok and "the key " .. plain.hash(key) or nil
end

--- Works out what to record for a request.
---@param chain kiln.RequestChain
---@param artifact kiln.Artifact? nil if the request did not compile
---@return kiln.Needs
function M.of(chain, artifact)
  local needs = { features = {}, targets = {} }
  local wanted = cpu_needs(chain, artifact)
  if wanted then
    needs.arch = wanted.arch or cpu.arch
    needs.features = list_features(wanted)
  end
  for _, step in ipairs(chain) do
    needs.targets[step.backend.name] = target_of(step.backend, step.request)
  end
  return needs
end

--- Says why this machine cannot use an entry, or returns nil if it can.
---@param needs kiln.Needs what was recorded
---@param chain kiln.RequestChain the request as it is made here
---@return string?
function M.unmet(needs, chain)
  if needs.arch and needs.arch ~= cpu.arch then
    return ("it is for %s, and this CPU is %s"):format(needs.arch, cpu.arch)
  end
  for _, feature in ipairs(needs.features) do
    if not cpu.features[feature] then
      return ("it needs %s, which this CPU lacks"):format(feature)
    end
  end
  for _, step in ipairs(chain) do
    local recorded = needs.targets[step.backend.name]
    local ok, here = pcall(target_of, step.backend, step.request)
    if not ok then return ("its target cannot be checked: %s"):format(here) end
    if recorded and here and here ~= recorded then
      return ("it is for %s, and this machine asks for %s"):format(recorded, here)
    end
  end
  return nil
end

return M
