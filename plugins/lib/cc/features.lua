-- Finds which CPU features a kernel needs, so that a bundle or a package can reject a CPU that
-- lacks one. The kernel's own compiler gives the answer, through the macros that its flags define.
-- So "native" and a lone -mavx2 count as much as the `isa` option does.
local kiln = require "kiln"

local M = {}

-- The features that have a macro. Each entry is MACRO=feature, with the feature as Linux names it,
-- or just MACRO if the feature is the macro's name in lower case.
local FAMILIES = {
  {
    arch = "x86_64",
    macro = "__%s__",
    names = [[SSE3=pni PCLMUL=pclmulqdq SSSE3 SSE4_1 SSE4_2 MOVBE POPCNT AES RDRND=rdrand FMA AVX
      F16C BMI=bmi1 BMI2 RDSEED ADX SHA=sha_ni AVX2 AVX512F AVX512DQ AVX512IFMA AVX512CD AVX512BW
      AVX512VL GFNI VAES VPCLMULQDQ AVX512VBMI AVX512VBMI2=avx512_vbmi2 AVX512VNNI=avx512_vnni
      AVX512BITALG=avx512_bitalg AVX512VPOPCNTDQ=avx512_vpopcntdq
      AVX512VP2INTERSECT=avx512_vp2intersect AVX512FP16=avx512_fp16 AMX_BF16 AMX_TILE AMX_INT8
      AVXVNNI=avx_vnni AVXIFMA=avx_ifma AVX512BF16=avx512_bf16 AMX_FP16 AVXVNNIINT8=avx_vnni_int8
      AVXNECONVERT=avx_ne_convert AVXVNNIINT16=avx_vnni_int16 APX_F=apx LZCNT=abm SSE4A TBM XOP
      FMA4]],
  },
  {
    arch = "aarch64",
    macro = "__ARM_FEATURE_%s",
    names = [[AES SHA2 CRC32 ATOMICS FP16_VECTOR_ARITHMETIC=asimdhp QRDMX=asimdrdm COMPLEX=fcma
      RCPC=lrcpc SHA3 DOTPROD=asimddp SVE FP16_FML=asimdfhm SVE2 MATMUL_INT8=i8mm BF16 SME]],
  },
}
local ROW = '#ifdef %s\n  {"%s", %#x, %d, %d, %d, %#x},\n#endif\n'

local rows = {} ---@type string[] the lines of M.PROBE's table
local feature_of = {} ---@type table<string, string> the feature that each macro stands for
for _, family in ipairs(FAMILIES) do
  for name, feature in family.names:gmatch "([%w_]+)=?(%S*)" do
    local macro = family.macro:format(name)
    feature_of[macro] = feature ~= "" and feature or name:lower()
    local at = kiln.cpu.extensions[family.arch][feature_of[macro]]
    rows[#rows + 1] = ROW:format(macro, name, at.leaf, at.subleaf, at.word, at.bit, at.state)
  end
end

local answers = {} ---@type table<string, kiln.Future> the compiler's macros, by a command's digest

--- Lists the features that a compiler may use under some flags. Each command is run only once.
---@param command table the compiler and its flags, as nested lists
---@param env table? variables for the compiler
---@return kiln.CpuNeeds
function M.allowed_by(command, env)
  local key = kiln.hash { command, env }
  answers[key] = answers[key]
    or kiln.task(kiln.run, { command, "-E", "-dM", "-x", "c", "-", env = env })
  local ran = answers[key]:wait()
  if ran.status ~= 0 then kiln.fail("toolchain", "its target is not known: %s", ran.stderr) end
  local needs = {}
  for macro in ran.stdout:gmatch "#define (%S+)" do
    needs[#needs + 1] = feature_of[macro]
  end
  table.sort(needs)
  needs.arch = ran.stdout:match "#define __(x86_64)__" or ran.stdout:match "#define __(aarch64)__"
  return needs
end

M.SYMBOL = "kiln_needs"

--- A C or C++ source without code. Compiled with a kernel's flags, it defines M.SYMBOL as the list
--- of features that those flags allow. The rows have the type `feature` of package/runtime.c.
M.PROBE = ([[
/* What the flags that this is compiled with let a compiler use. */
struct kiln_feature { const char *name; unsigned leaf, subleaf, word, bit, state; };
extern const struct kiln_feature %s[];
const struct kiln_feature %s[] = {
%s  {0, 0, 0, 0, 0, 0}
};
]]):format(M.SYMBOL, M.SYMBOL, table.concat(rows))

return M
