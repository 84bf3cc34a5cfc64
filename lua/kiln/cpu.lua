-- This machine's processor, read when first asked about.
local files = require "kiln.files"
local plain = require "kiln.plain"

---@class kiln.Cpu
---@field arch "x86_64"|"aarch64"
---@field model string
---@field features table<string, true> under the kernel's names, such as "avx2" and "asimd"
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

local function describe()
  local fields, features, identity = first_processor(), {}, {}
  local feature_list = fields.flags or fields.Features or ""
  for feature in feature_list:gmatch "%S+" do
    features[feature] = true
  end
  for i, name in ipairs(IDENTITY) do
    identity[i] = fields[name] or ""
  end
  cpu.arch = jit.arch == "arm64" and "aarch64" or "x86_64"
  cpu.model = fields["model name"] or cpu.arch
  cpu.features = features
  cpu.signature = plain.hash { identity, feature_list }
end

return setmetatable(cpu, {
  __index = function(_, field)
    if not rawget(cpu, "arch") then describe() end
    return rawget(cpu, field)
  end,
})
