-- This machine's processor, read when first asked about.
local files = require "kiln.base.files"
local plain = require "kiln.base.plain"

---@class kiln.Cpu
---@field arch "x86_64"|"aarch64"
---@field model string
---@field features table<string, true> under the kernel's names, such as "avx2" and "asimd"
---@field extensions table<string, table<string, kiln.CpuExtension>> by architecture and name
---@field signature string differs between processors for which "native" means different code
local cpu = {}

local IDENTITY = {
  "vendor_id",
  "cpu family",
  "model",
  "cache size",
  "CPU implementer",
  "CPU variant",
  "CPU part",
}

--- The first processor's lines. The kernel is slow to describe each, so this reads no further.
---@return table<string, string>
local function first_processor()
  local fields = {}
  local text = files.read("/proc/cpuinfo", 4096) or ""
  for name, value in text:sub(1, (text:find("\n\n", 1, true))):gmatch "([^\t\n:]+)\t*: ([^\n]*)" do
    fields[name] = value
  end
  return fields
end

local fields ---@type table<string, string>

---@return string
local function feature_list()
  return fields.flags or fields.Features or ""
end

local READERS = {}

function READERS.arch()
  return jit.arch == "arm64" and "aarch64" or "x86_64"
end

function READERS.model()
  return fields["model name"] or cpu.arch
end

function READERS.extensions()
  return require("kiln.base.cpu.extensions").all
end

--- Compilers ask the processor, so its word counts over the kernel's, which hides some extensions
--- and is older than others.
function READERS.features()
  local features = {}
  for feature in feature_list():gmatch "%S+" do
    features[feature] = true
  end
  for name, is_there in pairs(require("kiln.base.cpu.extensions").detect(cpu.arch)) do
    features[name] = is_there or nil
  end
  return features
end

--- Stored keys hold this, so it comes from the kernel's description wherever there is one.
function READERS.signature()
  if feature_list() == "" then return plain.hash(cpu.features) end
  local identity = {}
  for i, name in ipairs(IDENTITY) do
    identity[i] = fields[name] or ""
  end
  return plain.hash { identity, feature_list() }
end

return setmetatable(cpu, {
  __index = function(_, name)
    if not READERS[name] then return nil end
    fields = fields or first_processor()
    cpu[name] = READERS[name]()
    return cpu[name]
  end,
})
