-- What a kernel needs of the CPU. Its own compiler says, by the macros that its flags define, so
-- "native" and a lone -mavx2 count as much as an `isa`.
local kiln = require "kiln"

local M = {}

local EAX, EBX, ECX, EDX = 0, 1, 2, 3
local YMM, ZMM, TILES, APX = 0x6, 0xe6, 0x60000, 0x80000 -- What the system must save, as in XCR0.
local HWCAP, HWCAP2 = 16, 26

-- Each row is a CPUID leaf, subleaf and register, the state that is needed, and macros by bit.
-- stylua: ignore
local X86_64 = {
  { 1, 0, ECX, 0, "SSE3=0 PCLMUL=1 SSSE3=9 SSE4_1=19 SSE4_2=20 MOVBE=22 POPCNT=23" },
  { 1, 0, ECX, 0, "AES=25 RDRND=30" },
  { 1, 0, ECX, YMM, "FMA=12 AVX=28 F16C=29" },
  { 7, 0, EBX, 0, "BMI=3 BMI2=8 RDSEED=18 ADX=19 SHA=29" },
  { 7, 0, EBX, YMM, "AVX2=5" },
  { 7, 0, EBX, ZMM, "AVX512F=16 AVX512DQ=17 AVX512IFMA=21 AVX512CD=28 AVX512BW=30 AVX512VL=31" },
  { 7, 0, ECX, 0, "GFNI=8" },
  { 7, 0, ECX, YMM, "VAES=9 VPCLMULQDQ=10" },
  { 7, 0, ECX, ZMM, "AVX512VBMI=1 AVX512VBMI2=6 AVX512VNNI=11 AVX512BITALG=12 AVX512VPOPCNTDQ=14" },
  { 7, 0, EDX, ZMM, "AVX512VP2INTERSECT=8 AVX512FP16=23" },
  { 7, 0, EDX, TILES, "AMX_BF16=22 AMX_TILE=24 AMX_INT8=25" },
  { 7, 1, EAX, YMM, "AVXVNNI=4 AVXIFMA=23" },
  { 7, 1, EAX, ZMM, "AVX512BF16=5" },
  { 7, 1, EAX, TILES, "AMX_FP16=21" },
  { 7, 1, EDX, YMM, "AVXVNNIINT8=4 AVXNECONVERT=5 AVXVNNIINT16=10" },
  { 7, 1, EDX, APX, "APX_F=21" },
  { 0x80000001, 0, ECX, 0, "LZCNT=5 SSE4A=6 TBM=21" },
  { 0x80000001, 0, ECX, YMM, "XOP=11 FMA4=16" },
}
-- Here the leaf is what getauxval is asked for.
local AARCH64 = {
  { HWCAP, 0, 0, 0, "AES=3 SHA2=6 CRC32=7 ATOMICS=8 FP16_VECTOR_ARITHMETIC=10 QRDMX=12" },
  { HWCAP, 0, 0, 0, "COMPLEX=14 RCPC=15 SHA3=17 DOTPROD=20 SVE=22 FP16_FML=23" },
  { HWCAP2, 0, 0, 0, "SVE2=1 MATMUL_INT8=13 BF16=14 SME=23" },
}

-- Where /proc/cpuinfo's name is not the macro's in lower case; false if it has none.
-- stylua: ignore
local LISTED_AS = {
  SSE3 = "pni", PCLMUL = "pclmulqdq", RDRND = "rdrand", BMI = "bmi1", SHA = "sha_ni", LZCNT = "abm",
  AVX512VBMI2 = "avx512_vbmi2", AVX512VNNI = "avx512_vnni", AVX512BITALG = "avx512_bitalg",
  AVX512VPOPCNTDQ = "avx512_vpopcntdq", AVX512VP2INTERSECT = "avx512_vp2intersect",
  AVX512FP16 = "avx512_fp16", AVX512BF16 = "avx512_bf16", AVXVNNI = "avx_vnni", AVXIFMA = false,
  AMX_FP16 = false, AVXVNNIINT8 = false, AVXNECONVERT = false, AVXVNNIINT16 = false, APX_F = false,
  FP16_VECTOR_ARITHMETIC = "asimdhp", QRDMX = "asimdrdm", COMPLEX = "fcma", RCPC = "lrcpc",
  DOTPROD = "asimddp", FP16_FML = "asimdfhm", MATMUL_INT8 = "i8mm",
}

local lines, listed = {}, {}
for _, family in ipairs { { X86_64, "__%s__" }, { AARCH64, "__ARM_FEATURE_%s" } } do
  for _, row in ipairs(family[1]) do
    for name, bit in row[5]:gmatch "(%S+)=(%d+)" do
      local macro = family[2]:format(name)
      local format = '#ifdef %s\n  {"%s", %#x, %d, %d, %d, %#x},\n#endif\n'
      lines[#lines + 1] = format:format(macro, name, row[1], row[2], row[3], bit, row[4])
      listed[macro] = LISTED_AS[name] == nil and name:lower() or LISTED_AS[name]
    end
  end
end

local answers = {} ---@type table<string, kiln.Future>

--- What a compiler and its flags may use, as a bundle checks it. Each command is run once.
---@param command table nested lists
---@param env table?
---@return kiln.CpuNeeds
function M.allowed_by(command, env)
  local key = kiln.hash { command, env }
  answers[key] = answers[key]
    or kiln.task(kiln.run, { command, "-E", "-dM", "-x", "c", "-", env = env })
  local ran, needs = answers[key]:wait(), {}
  if ran.status ~= 0 then kiln.fail("toolchain", "its target is not known: %s", ran.stderr) end
  for macro in ran.stdout:gmatch "#define (%S+)" do
    needs[#needs + 1] = listed[macro] or nil
  end
  table.sort(needs)
  needs.arch = ran.stdout:match "#define __(x86_64)__" or ran.stdout:match "#define __(aarch64)__"
  return needs
end

M.SYMBOL = "kiln_needs"

--- C or C++ that defines SYMBOL as a list of runtime.c's `feature`, and has no code.
M.PROBE = ([[
/* What the flags that this is compiled with let a compiler use. */
struct kiln_feature { const char *name; unsigned leaf, subleaf, word, bit, state; };
extern const struct kiln_feature %s[];
const struct kiln_feature %s[] = {
%s  {0, 0, 0, 0, 0, 0}
};
]]):format(M.SYMBOL, M.SYMBOL, table.concat(lines))

return M
