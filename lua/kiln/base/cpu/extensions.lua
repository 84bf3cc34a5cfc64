-- Detects the instruction set extensions that compilers use, by asking the processor: through CPUID
-- and XCR0 on x86-64, and through getauxval on AArch64. The table of bits is exported too, so that
-- a backend can generate code that makes the same test on another machine.
local bit = require "bit"
local core = require "kiln.base.core"

local M = {}

--- The bit that says whether a processor has an extension.
---@class kiln.CpuExtension
---@field leaf integer of CPUID, or what getauxval is asked for
---@field subleaf integer
---@field word integer from 0, of EAX, EBX, ECX and EDX
---@field bit integer
---@field state integer the registers that the system must save, as in XCR0

local EAX, EBX, ECX, EDX = 0, 1, 2, 3
local YMM, ZMM, TILES, APX = 0x6, 0xe6, 0x60000, 0x80000 -- The bits of XCR0 for each register set.
local HWCAP, HWCAP2 = 16, 26 -- AT_HWCAP and AT_HWCAP2

-- Each row is a leaf, subleaf, word and state, then NAME=BIT for each extension, as Linux names it.
-- stylua: ignore
local ROWS = {
  x86_64 = {
    { 1, 0, EDX, 0, "sse=25 sse2=26" },
    { 1, 0, ECX, 0, "pni=0 pclmulqdq=1 ssse3=9 cx16=13 sse4_1=19 sse4_2=20 movbe=22 popcnt=23" },
    { 1, 0, ECX, 0, "aes=25 rdrand=30" },
    { 1, 0, ECX, YMM, "fma=12 avx=28 f16c=29" },
    { 7, 0, EBX, 0, "bmi1=3 bmi2=8 rdseed=18 adx=19 sha_ni=29" },
    { 7, 0, EBX, YMM, "avx2=5" },
    { 7, 0, EBX, ZMM, "avx512f=16 avx512dq=17 avx512ifma=21 avx512pf=26 avx512er=27 avx512cd=28" },
    { 7, 0, EBX, ZMM, "avx512bw=30 avx512vl=31" },
    { 7, 0, ECX, 0, "gfni=8 movdiri=27 movdir64b=28" },
    { 7, 0, ECX, YMM, "vaes=9 vpclmulqdq=10" },
    { 7, 0, ECX, ZMM, "avx512vbmi=1 avx512_vbmi2=6 avx512_vnni=11 avx512_bitalg=12" },
    { 7, 0, ECX, ZMM, "avx512_vpopcntdq=14" },
    { 7, 0, EDX, ZMM, "avx512_vp2intersect=8 avx512_fp16=23" },
    { 7, 0, EDX, TILES, "amx_bf16=22 amx_tile=24 amx_int8=25" },
    { 7, 1, EAX, YMM, "avx_vnni=4 avx_ifma=23" },
    { 7, 1, EAX, ZMM, "avx512_bf16=5" },
    { 7, 1, EAX, TILES, "amx_fp16=21" },
    { 7, 1, EDX, YMM, "avx_vnni_int8=4 avx_ne_convert=5 avx_vnni_int16=10" },
    { 7, 1, EDX, APX, "apx=21" },
    { 0x80000001, 0, ECX, 0, "lahf_lm=0 abm=5 sse4a=6 tbm=21" },
    { 0x80000001, 0, ECX, YMM, "xop=11 fma4=16" },
  },
  aarch64 = {
    { HWCAP, 0, 0, 0, "fp=0 asimd=1 aes=3 sha2=6 crc32=7 atomics=8 asimdhp=10 asimdrdm=12" },
    { HWCAP, 0, 0, 0, "fcma=14 lrcpc=15 sha3=17 asimddp=20 sve=22 asimdfhm=23" },
    { HWCAP2, 0, 0, 0, "sve2=1 i8mm=13 bf16=14 sme=23" },
  },
}

---@type table<string, table<string, kiln.CpuExtension>> by architecture, and then by name
M.all = {}
for arch, rows in pairs(ROWS) do
  M.all[arch] = {}
  for _, row in ipairs(rows) do
    local leaf, subleaf, word, state, bits = unpack(row --[[@as any]])
    for name, place in bits:gmatch "(%S+)=(%d+)" do
      M.all[arch][name] =
        { leaf = leaf, subleaf = subleaf, word = word, bit = tonumber(place, 10), state = state }
    end
  end
end

--- Returns whether this processor has each extension, and the system lets programs use it.
---@param arch string this processor's architecture
---@return table<string, boolean>
function M.detect(arch)
  local found = {}
  local leaves = {} -- Each leaf is read only once, because CPUID is slow in a virtual machine.
  local saved = core.cpu_state()
  for name, each in pairs(M.all[arch]) do
    local place = each.leaf .. " " .. each.subleaf
    leaves[place] = leaves[place] or { core.cpu_leaf(each.leaf, each.subleaf) }
    local is_set = bit.band(bit.rshift(leaves[place][each.word + 1], each.bit), 1) == 1
    found[name] = is_set and bit.band(saved, each.state) == each.state
  end
  return found
end

return M
