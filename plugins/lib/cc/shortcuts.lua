-- Precompiled headers, the fast path of a C or C++ build. On a cache miss, the includes that a
-- source begins with are compiled once, and shared with other sources that begin the same way.
--
-- The result must be what the plain step would give. Wherever it might differ, the fast path is
-- declined or is made to fail, and then the plain step runs. pragmas.awk judges the header.
local flag_reader = require "kiln.plugins.lib.flags"
local kiln = require "kiln"
local prefix = require "kiln.plugins.lib.source.prefix"
local stages = require "kiln.plugins.lib.flags.stages"
local units = require "kiln.plugins.lib.cc.units"

local M = {}

local HEADER = "kiln-prefix.h" -- A source's quoted includes would find a commoner name.
-- A compiler that cannot use the precompiled form may quietly include the text instead.
local ONLY_PRECOMPILED = '#if __INCLUDE_LEVEL__\n#include "kiln: not precompiled"\n#endif\n'
-- These flags put a file's text before the source's own.
local PRECEDES_SOURCE = flag_reader.set_of "-include -imacros"
-- These flags make the preprocessor print each macro and each _Pragma, for pragmas.awk.
local SHOWS_PRAGMAS = '-dD -U_Pragma "-D_Pragma(text)=kiln_pragma text"'

-- Writing a precompiled header, and linking to the C++ library, are a sixth quicker on huge pages.
-- A small build is slower.
local HUGE_PAGES = { GLIBC_TUNABLES = "glibc.malloc.hugetlb=1" }

local pragma_check ---@type string? the text of pragmas.awk, once it has been read

--- Gives the flags for compiling a header, or nil unless every flag is known to be safe. Linker
--- flags are left out, because they would make the driver try to link the header.
---@param flags kiln.Flags
---@return string[]?
local function compile_flags(flags)
  local kept = {}
  for _, flag in ipairs(flags.driver) do
    local stage = stages.of(flag)
    if not stage or PRECEDES_SOURCE[flag.name] then return nil end
    if stage ~= "link" then kept[#kept + 1] = flag end
  end
  return flag_reader.words(kept)
end

--- Gives the flags that stop a compile at its first warning.
---@param unit kiln.Unit
---@return string[]
local function strict_flags(unit)
  local list = { "-Werror", "-Wfatal-errors" }
  for _, flags in ipairs { unit.own_flags, unit.flags } do
    for _, flag in ipairs(flags.driver) do
      if flag.name == "-Wno-error=" then list[#list + 1] = "-Werror=" .. flag.operand end
    end
  end
  return list
end

--- Gives the plan that precompiles a header. Its warnings begin the log of each kernel that uses
--- it.
---@param unit kiln.Unit
---@param command table the compiler and its flags
---@param header string the header's text
---@param staged_name string the source's staged name if a #line gives it another, or else ""
---@return kiln.Plan
local function header_plan(unit, command, header, staged_name)
  local language = unit.language.x_name
  local rename = ("-fmacro-prefix-map=%s=%s"):format(HEADER, unit.source)
  local input = ("%s -x %s-header %s"):format(rename, language, HEADER)
  local precompile = ("%s -o %s.gch\n"):format(input, HEADER)
  local preprocess = ("-w -E %s %s -o prefix.i\n"):format(SHOWS_PRAGMAS, input)
  local check =
    { "awk", "-f", "pragmas.awk", "-v", "header=" .. HEADER, "-v", "messages=prefix.log" }
  local strict = table.concat(strict_flags(unit), " ")
  local for_users = { "-v", "strict=" .. strict, "-v", "stand_in=" .. staged_name }
  pragma_check = pragma_check or kiln.files.read(kiln.plugin_file "lib/cc/pragmas.awk")
  return {
    files = {
      [HEADER] = header,
      ["kiln-endings"] = precompile .. preprocess,
      ["pragmas.awk"] = pragma_check,
    },
    steps = {
      -- Kernels are waiting for the header, so it is compiled and preprocessed side by side.
      { "xargs", "-P", 2, "-L", 1, command, stdin = "kiln-endings", stderr = "prefix.log" },
      { "cat", "prefix.log" },
      { check, for_users, "prefix.i", stdout = "kiln-probe" },
      { command, "-w", "-E", "-x", language, "kiln-probe", "-o", "probe.i" },
      { check, "-v", "is_probed=1", "probe.i" },
    },
    outputs = { HEADER .. ".gch", HEADER .. ".flags" },
    env = units.variables(true),
  }
end

--- Gives the steps that build a source with a precompiled header, or nil if none is safe or worth
--- building. For `-include NAME`, both gcc and clang use NAME.gch if it exists.
---@param unit kiln.Unit
---@param text string the source
---@param expects_more? boolean true under kiln.warm, which builds a header before any demand
---@return kiln.Shortcut?
function M.choose(unit, text, expects_more)
  local includes = prefix.leading_includes(text)
  local own_flags = compile_flags(unit.own_flags)
  local flags = compile_flags(unit.flags)
  if #includes == 0 or not own_flags or not flags then return nil end
  local programs = { unpack(unit.compiler, 1, #unit.compiler - #unit.own_flags.list) }
  local command = { programs, own_flags, unit.common, unit.preprocessor, flags }
  local staged_name = text:find "^#line" and unit.source or ""
  local context = { command, unit.language.x_name, staged_name }
  local length, is_lone ---@type integer, boolean?
  if expects_more then
    length = prefix.expect(includes, context)
  else
    length, is_lone = prefix.shared_length(includes, text, context)
  end
  if length == 0 then return nil end
  local directives, rest = prefix.split(text, includes, length)
  local files = units.files(unit, rest)
  files[HEADER] = ('%s#line 1 "%s"\n%s'):format(ONLY_PRECOMPILED, unit.source, directives)
  local first = header_plan(unit, command, files[HEADER], staged_name)
  local step = units.step(unit, { "-include", HEADER, "@" .. HEADER .. ".flags" })
  -- Building a header takes twice as long as a kernel without it, so a lone kernel does not wait.
  return {
    first = first,
    if_built = is_lone,
    files = files,
    steps = { step, unit.last_step },
    env = HUGE_PAGES,
  }
end

return M
