-- Quicker ways to build a C or C++ unit, tried on a miss. If one fails, the plain step is run.
local flag_reader = require "kiln.plugins.lib.flags"
local prefix = require "kiln.plugins.lib.prefix"
local stages = require "kiln.plugins.lib.flags.stages"
local units = require "kiln.plugins.lib.units"

local M = {}

local HEADER = "kiln-prefix.h" -- A source's quoted includes would find a commoner name.
-- These put a file's text before the source's own.
local PRECEDES_SOURCE = flag_reader.set_of "-include -imacros"

-- Writing a precompiled header, and linking to the C++ library, are a sixth quicker on huge pages.
-- A small build is slower.
local HUGE_PAGES = { GLIBC_TUNABLES = "glibc.malloc.hugetlb=1" }

-- Empties the file `header` if preprocessed text leaves a pragma in force, as a precompiled header
-- does not carry all of them over to the source that uses it. gcc then reads the text, and clang
-- refuses. One that only silences a warning may be left, as PyTorch's headers do.
local PRAGMA_CHECK = [=[
!sub(/^[ \t]*#[ \t]*pragma[ \t]+/, "") { next }
{ gsub(/[ \t]+/, " ") }
/^GCC visibility (push|pop)/ { depth["visibility"] += ($0 ~ /push/) ? 1 : -1; next }
/^pack ?\( ?(push|pop)/ { depth["pack"] += ($0 ~ /push/) ? 1 : -1; next }
/^GCC (push|pop)_options/ { depth["options"] += ($0 ~ /push/) ? 1 : -1; next }
/diagnostic push/ { level++; next }
/diagnostic pop/ { set["diagnostic" (level + 0)] = 0; if (level) level--; next }
/^omp (end )?declare target ?$/ { depth["omp"] += ($0 ~ /end/) ? -1 : 1; next }
/^pack/ && depth["pack"] <= 0 { set["pack"] = !/\( ?\)/ }
/^GCC (target|optimize|reset_options)/ && depth["options"] <= 0 { set["options"] = !/reset/ }
/diagnostic (error|warning)/ { set["diagnostic" (level + 0)] = 1 }
/^scalar_storage_order/ { set["order"] = !/default/ }
END {
  for (kind in depth) if (depth[kind] > 0) left = 1
  for (kind in set) if (set[kind]) left = 1
  if (left) printf "" > header
}
]=]

--- The flags for compiling, if all are known to be safe. With one for the linker, the driver would
--- try to link the header.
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

---@param unit kiln.Unit
---@param command table
---@param header string
---@return kiln.Plan
local function header_plan(unit, command, header)
  local input = ("-x %s-header %s"):format(unit.dialect.language, HEADER)
  local as_base_file = ("-fmacro-prefix-map=%s=%s"):format(HEADER, unit.source)
  local precompile = ("%s -MD -MF prefix.d %s -o %s.gch\n"):format(as_base_file, input, HEADER)
  local preprocess = ("-w -E %s -o prefix.i\n"):format(input)
  return {
    files = { [HEADER] = header, ["kiln-endings"] = precompile .. preprocess },
    steps = {
      -- Unwatched, only this makes the compiler an input.
      { unit.compiler, "--version", stdout = "kiln-version" },
      -- Kernels are waiting, so the two run side by side.
      { "xargs", "-P", 2, "-L", 1, command, stdin = "kiln-endings", depfile = "prefix.d" },
      { "awk", "-v", "header=" .. HEADER .. ".gch", PRAGMA_CHECK, "prefix.i" },
    },
    outputs = { HEADER .. ".gch" },
    env = units.variables(true),
    search = units.search(unit),
  }
end

--- For `-include NAME`, both compilers use NAME.gch where there is one.
---@param unit kiln.Unit
---@param text string
---@param expects_more? boolean
---@return kiln.Shortcut?
function M.choose(unit, text, expects_more)
  local includes = prefix.leading_includes(text)
  local own_flags, flags = compile_flags(unit.own_flags), compile_flags(unit.flags)
  if #includes == 0 or not own_flags or not flags then return nil end
  local programs = { unpack(unit.compiler, 1, #unit.compiler - #unit.own_flags.list) }
  local command = { programs, own_flags, unit.common, unit.preprocessor, flags }
  local setting = { command, unit.dialect.language }
  local length, is_lone ---@type integer, boolean?
  if expects_more then
    length = prefix.expect(includes, setting)
  else
    length, is_lone = prefix.shared_length(includes, text, setting)
  end
  if length == 0 then return nil end
  local header, rest = prefix.split(text, includes, length)
  local files = units.files(unit, rest)
  files[HEADER] = header
  local first = header_plan(unit, command, header)
  local step = units.step(unit, { "-include", HEADER })
  -- A header takes twice as long as a kernel does without it, so a lone one does not wait.
  return { first = first, if_built = is_lone, files = files, steps = { step }, env = HUGE_PAGES }
end

return M
