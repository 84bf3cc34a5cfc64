-- Quicker ways to build a C or C++ unit, tried on a miss. If one fails, the plain step is run.
local flag_reader = require "kiln.plugins.lib.flags"
local prefix = require "kiln.plugins.lib.prefix"
local units = require "kiln.plugins.lib.units"

local M = {}

local SMALL_SOURCE = 4096
-- Words that suggest a call into the C or C++ library; loops become memset and memcpy.
local CALLS_LIBRARY =
  { "include", "throw", "new", "virtual", "static", "for", "while", "__builtin" }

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
    local takes_next = word == "-Xlinker" or word == "-l" or word == "-L"
    if not (skip or takes_next or is_for_linker(word)) then list[#list + 1] = word end
    skip = takes_next and not skip
  end
  return list
end

--- Both compilers use prefix.h.gch, where there is one, for `-include prefix.h`.
---@param unit kiln.Unit
---@param text string
---@return kiln.Shortcut?
local function precompiled_header(unit, text)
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
  local length = prefix.shared_length(includes, text, { command, unit.dialect.language })
  if length == 0 then return nil end
  local header, rest = prefix.split(text, includes, length)
  local language = unit.dialect.language .. "-header"
  local step =
    { command, "-MD", "-MF", "prefix.d", "-x", language, "prefix.h", depfile = "prefix.d" }
  -- The map is for __BASE_FILE__.
  step[#step + 1] = { "-fmacro-prefix-map=prefix.h=" .. unit.dialect.source, "-o", "prefix.h.gch" }
  local files = units.files(unit, rest)
  files["prefix.h"] = header
  return {
    first = {
      files = { ["prefix.h"] = header },
      steps = { step },
      outputs = { "prefix.h.gch" },
      env = units.variables(true),
      search = units.search(unit),
    },
    files = files,
    steps = { units.step(unit, { "-include", "prefix.h" }) },
  }
end

--- Reading the default libraries is a third of a small build. If the kernel needs one after all,
--- `-z defs` fails the link.
---@param unit kiln.Unit
---@param text string
---@return kiln.Shortcut?
local function no_default_libraries(unit, text)
  local request = unit.request
  if request.output ~= "shared" or not request.defaults or #text > SMALL_SOURCE then return nil end
  if request.libs or request.objects or request.openmp then return nil end
  for _, word in ipairs(CALLS_LIBRARY) do
    if text:find("%f[%w_]" .. word .. "%f[%W]") then return nil end
  end
  return { steps = { units.step(unit, { "-nodefaultlibs", "-Wl,-z,defs" }) } }
end

---@param unit kiln.Unit
---@param text string
---@return kiln.Shortcut?
function M.choose(unit, text)
  return precompiled_header(unit, text) or no_default_libraries(unit, text)
end

return M
