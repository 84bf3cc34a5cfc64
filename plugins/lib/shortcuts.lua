-- Quicker ways to build a C or C++ unit, tried on a miss. If one fails, the plain step is run.
local flag_reader = require "kiln.plugins.lib.flags"
local prefix = require "kiln.plugins.lib.prefix"
local units = require "kiln.plugins.lib.units"

local M = {}

local HEADER = "kiln-prefix.h" -- A source's quoted includes would find a commoner name.
local SMALL_SOURCE = 4096

-- Writing a precompiled header, and linking to the C++ library, are a sixth quicker on huge pages.
-- A small build is slower.
local HUGE_PAGES = { GLIBC_TUNABLES = "glibc.malloc.hugetlb=1" }

-- gcc links through collect2, whose search for tools is a fifth of the calls that are watched. With
-- ELF it has work to do only under these flags. clang ignores the file.
local SPECS, DIRECT_LINK = "kiln.specs", "*linker:\n%{fuse-ld=*|flto*|B*:collect2;:ld}\n"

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

-- Words that suggest a call into each library. Loops become memset and memcpy.
local CALLS_CXX = { "throw", "try", "new", "delete", "virtual", "std", "typeid", "thread" }
local CALLS_C = { "include", "static", "for", "while", "builtin" }
local CALLS_MATHS = { "math", "cmath", "builtin" }
-- Headers that need no other library. Each is <NAME.h>, or <cNAME>.
local C_HEADERS = " assert float immintrin limits math stddef stdint stdio stdlib string time "

---@param word string
---@return integer?
local function is_for_linker(word)
  return word:find "^%-Wl,"
    or word:find "^%-[lL]."
    or word:find "^/.*%.[ao]$"
    or word:find "^/.*%.so"
end

--- With a flag for the linker, the driver would try to link the header.
---@param unit kiln.Unit
---@return string[]
local function compile_flags(unit)
  local list, skip = {}, false
  for _, word in ipairs(unit.flags.list) do
    local takes_next = word == "-Xlinker" or word:find "^%-[lLz]$" ~= nil
    if not (skip or takes_next or is_for_linker(word)) then list[#list + 1] = word end
    skip = takes_next and not skip
  end
  return list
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
local function precompiled_header(unit, text, expects_more)
  local includes = prefix.leading_includes(text)
  local reorders = flag_reader.has(
    unit.flags,
    "^%-%-?include",
    "^%-imacros",
    "^%-Wp,",
    "^%-Xclang",
    "^%-Xpreprocessor"
  )
  if #includes == 0 or reorders or unit.flags.has_sources then return nil end
  local command = { unit.compiler, unit.common, unit.preprocessor, compile_flags(unit) }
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

---@param text string
---@param words string[]
---@return boolean
local function mentions(text, words)
  for _, word in ipairs(words) do
    if text:find("%f[%w]" .. word .. "%f[%W]") then return true end
  end
  return false
end

---@param text string
---@return boolean
local function may_need_cxx(text)
  for rest in text:gmatch "#%s*include([^\n]*)" do
    local name = rest:match "^%s*<(%a+)%.h>" or rest:match "^%s*<c(%a+)>"
    if not (name and C_HEADERS:find(" " .. name .. " ", 1, true)) then return true end
  end
  return mentions(text, CALLS_CXX)
end

--- Reading the default libraries is a third of a small build. If the kernel needs more after all,
--- `-z defs` fails the link. A flag for the linker could defeat that check, or add a library whose
--- own needs it does not cover.
---@param unit kiln.Unit
---@param text string
---@return kiln.Shortcut?
local function fewer_libraries(unit, text)
  local request = unit.request
  if request.output ~= "shared" or not request.defaults or #text > SMALL_SOURCE then return nil end
  if request.libs or request.objects or request.openmp or may_need_cxx(text) then return nil end
  if #compile_flags(unit) < #unit.flags.list then return nil end
  local libraries = { mentions(text, CALLS_MATHS) and "-lm", mentions(text, CALLS_C) and "-lc" }
  local files = units.files(unit, text)
  files[SPECS] = DIRECT_LINK
  local step = units.step(unit, { "-nodefaultlibs", libraries, "-Wl,-z,defs", "-specs=" .. SPECS })
  return { files = files, steps = { step } }
end

---@param unit kiln.Unit
---@param text string
---@param expects_more? boolean
---@return kiln.Shortcut?
function M.choose(unit, text, expects_more)
  return precompiled_header(unit, text, expects_more) or fewer_libraries(unit, text)
end

return M
