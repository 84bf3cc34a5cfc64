-- kiln.cpu describes this machine's processor, so that backends can choose an instruction set and
-- can put the meaning of "native" into a cache key. Each field is computed when it is first read.
local files = require "kiln.base.files"
local plain = require "kiln.base.plain"

---@class kiln.Cpu
---@field arch "x86_64"|"aarch64"
---@field model string
---@field features table<string, true> under Linux's names, such as "avx2" and "asimd"
---@field extensions table<string, table<string, kiln.CpuExtension>> by architecture and name
---@field signature string differs between processors for which "native" means different code
local cpu = {}

-- The fields of /proc/cpuinfo that tell one model of processor from another.
local IDENTITY = {
  "vendor_id",
  "cpu family",
  "model",
  "cache size",
  "CPU implementer",
  "CPU variant",
  "CPU part",
}

--- Returns what /proc/cpuinfo says of the first processor. Linux is slow to describe each
--- processor, so this reads no further.
---@return table<string, string>
local function first_processor()
  local fields = {}
  local text = files.read("/proc/cpuinfo", 4096) or ""
  local blank_line = text:find("\n\n", 1, true)
  for name, value in text:sub(1, blank_line):gmatch "([^\t\n:]+)\t*: ([^\n]*)" do
    fields[name] = value
  end
  return fields
end

local fields ---@type table<string, string> what `first_processor` returned

--- The field has one name on x86-64, and another on AArch64.
---@return string
local function feature_list()
  return fields.flags or fields.Features or ""
end

--- The function that computes each field of kiln.cpu.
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

--- Compilers ask the processor itself, so its answer overrides Linux's list. Linux hides some
--- extensions, and does not know those that are newer than itself.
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

--- The signature is part of stored cache keys and must not change. So it is made from Linux's
--- description, and from `features` only if there is no description.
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
