-- The instruction sets that the `isa` option can name: the compiler flags for each, and the
-- features that a CPU must have to run it.
local kiln = require "kiln"

local M = {}

---@class kiln.Isa
---@field arch? string the only architecture that has it
---@field flags table compiler flags, as nested lists
---@field needs string names from kiln.cpu.features, with spaces between them

local V2 = "cx16 lahf_lm popcnt sse4_1 sse4_2 ssse3"
local V3 = V2 .. " avx avx2 bmi1 bmi2 f16c fma abm movbe"
local V4 = V3 .. " avx512f avx512bw avx512cd avx512dq avx512vl"
local VNNI = { "-march=x86-64-v4", "-mavx512vnni" }

---@type table<string, kiln.Isa>
local ISAS = {
  native = { flags = { "-march=native" }, needs = "" },
  scalar = { flags = { "-fno-tree-vectorize", "-fno-tree-slp-vectorize" }, needs = "" },
  ["x86-64"] = { arch = "x86_64", flags = { "-march=x86-64" }, needs = "" },
  ["x86-64-v2"] = { arch = "x86_64", flags = { "-march=x86-64-v2" }, needs = V2 },
  ["x86-64-v3"] = { arch = "x86_64", flags = { "-march=x86-64-v3" }, needs = V3 },
  ["x86-64-v4"] = { arch = "x86_64", flags = { "-march=x86-64-v4" }, needs = V4 },
  vnni = { arch = "x86_64", flags = VNNI, needs = V4 .. " avx512_vnni" },
  amx = {
    arch = "x86_64",
    flags = { VNNI, "-mamx-tile", "-mamx-bf16", "-mamx-int8" },
    needs = V4 .. " avx512_vnni amx_tile amx_bf16 amx_int8",
  },
  neon = { arch = "aarch64", flags = { "-march=armv8-a+simd" }, needs = "asimd" },
  sve = { arch = "aarch64", flags = { "-march=armv8.2-a+sve" }, needs = "sve" },
  sve2 = { arch = "aarch64", flags = { "-march=armv8.5-a+sve2" }, needs = "sve2" },
}
ISAS.sse2 = ISAS["x86-64"]
ISAS["sse4.2"] = ISAS["x86-64-v2"]
ISAS.avx2 = ISAS["x86-64-v3"]
ISAS.avx512 = ISAS["x86-64-v4"]

M.names = {} ---@type string[]
for name in pairs(ISAS) do
  M.names[#M.names + 1] = name
end

--- Finds what this CPU lacks to run an instruction set.
---@param name string one of M.names
---@return string? lack an architecture or a feature, or nil if the CPU can run the set
function M.lacking(name)
  local isa = ISAS[name]
  if isa.arch and isa.arch ~= kiln.cpu.arch then return isa.arch end
  for feature in isa.needs:gmatch "%S+" do
    if not kiln.cpu.features[feature] then return feature end
  end
  return nil
end

--- Picks an instruction set. A single name is taken whatever this CPU has. Of several names, the
--- first that this CPU can run is taken, or else "scalar".
---@param names string[] a request's `isa`
---@return string
function M.choose(names)
  for _, name in ipairs(names) do
    if #names == 1 or not M.lacking(name) then return name end
  end
  return "scalar"
end

---@param name string one of M.names
---@return table flags nested lists
function M.flags(name)
  return ISAS[name].flags
end

return M
