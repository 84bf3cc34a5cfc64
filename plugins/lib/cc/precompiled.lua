-- Plans the build of a precompiled header, for the C backends and for kiln-cc. pragmas.awk judges
-- the header, and empties it if it would not mean what its text does.
local kiln = require "kiln"

local M = {}

M.HEADER = "kiln-prefix.h" -- A source's quoted includes would find a commoner name.

local HEADER = M.HEADER
-- These flags make the preprocessor print each macro and each _Pragma, for pragmas.awk.
local SHOWS_PRAGMAS = '-dD -U_Pragma "-D_Pragma(text)=kiln_pragma text"'

local pragma_check ---@type string? the text of pragmas.awk, once it has been read

---@class kiln.PrecompiledSpec
---@field command table the compiler and its flags
---@field language string as for -x
---@field text string the header
---@field base_file string the value of __BASE_FILE__; a header that expands it is not used
---@field strict string[] the flags that stop a compile at its first warning
---@field env? table

--- Gives the plan that precompiles a header. Its log has the header's warnings. Its outputs are
--- HEADER.gch, and HEADER.flags, a response file for the compiles that use it.
---@param spec kiln.PrecompiledSpec
---@return kiln.Plan
function M.plan(spec)
  local command = spec.command
  local rename = ("-fmacro-prefix-map=%s=%s"):format(HEADER, spec.base_file)
  local input = ("%s -x %s-header %s"):format(rename, spec.language, HEADER)
  local precompile = ("%s -o %s.gch\n"):format(input, HEADER)
  local preprocess = ("-w -E %s %s -o prefix.i\n"):format(SHOWS_PRAGMAS, input)
  local check =
    { "awk", "-f", "pragmas.awk", "-v", "header=" .. HEADER, "-v", "messages=prefix.log" }
  local strict = table.concat(spec.strict, " ")
  local for_users = { "-v", "strict=" .. strict, "-v", "stand_in=" .. spec.base_file }
  pragma_check = pragma_check or kiln.files.read(kiln.plugin_file "lib/cc/pragmas.awk")
  return {
    files = {
      [HEADER] = spec.text,
      ["kiln-endings"] = precompile .. preprocess,
      ["pragmas.awk"] = pragma_check,
    },
    steps = {
      -- Kernels are waiting for the header, so it is compiled and preprocessed side by side.
      { "xargs", "-P", 2, "-L", 1, command, stdin = "kiln-endings", stderr = "prefix.log" },
      { "cat", "prefix.log" },
      { check, for_users, "prefix.i", stdout = "kiln-probe" },
      { command, "-w", "-E", "-x", spec.language, "kiln-probe", "-o", "probe.i" },
      { command, "-w", "-x", spec.language, "@" .. HEADER .. ".order", "-o", "order.ll" },
      { check, "-v", "is_probed=1", "probe.i", "order.ll" },
    },
    outputs = { HEADER .. ".gch", HEADER .. ".flags" },
    env = spec.env,
  }
end

return M
