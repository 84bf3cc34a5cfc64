-- Precompiled headers, the fast path of a C or C++ build. On a cache miss, the includes that a
-- source begins with are compiled once, and shared with other sources that begin the same way.
--
-- The result must be what the plain step would give. Wherever it might differ, the fast path is
-- declined or is made to fail, and then the plain step runs. precompiled.lua builds the header,
-- and payback.lua decides when it is worth building.
local driver = require "kiln.plugins.lib.cc.driver"
local flag_reader = require "kiln.plugins.lib.flags"
local payback = require "kiln.plugins.lib.cc.payback"
local precompiled = require "kiln.plugins.lib.cc.precompiled"
local prefix = require "kiln.plugins.lib.source.prefix"
local stages = require "kiln.plugins.lib.flags.stages"
local units = require "kiln.plugins.lib.cc.units"

local M = {}

local HEADER = precompiled.HEADER
-- A compiler that cannot use the precompiled form may quietly include the text instead.
local ONLY_PRECOMPILED = '#if __INCLUDE_LEVEL__\n#include "kiln: not precompiled"\n#endif\n'
-- These flags put a file's text before the source's own.
local PRECEDES_SOURCE = flag_reader.set_of "-include -imacros"

-- Writing a precompiled header, and linking to the C++ library, are a sixth quicker on huge pages.
-- A small build is slower.
local HUGE_PAGES = { GLIBC_TUNABLES = "glibc.malloc.hugetlb=1" }

-- This edit to its command has clang instantiate a header's templates once, and not in each user.
local INSTANTIATES_TEMPLATES = " +-fpch-instantiate-templates"
local STANDARD_HEADERS = flag_reader.set_of [[
  algorithm any array atomic barrier bit bitset cassert cctype cerrno cfenv cfloat charconv chrono
  cinttypes climits clocale cmath compare complex concepts condition_variable coroutine csetjmp
  csignal cstdarg cstddef cstdint cstdio cstdlib cstring ctime cwchar cwctype deque exception
  expected filesystem format forward_list fstream functional future initializer_list iomanip ios
  iosfwd iostream istream iterator latch limits list locale map memory memory_resource mutex new
  numbers numeric optional ostream queue random ranges ratio regex semaphore set shared_mutex
  source_location span sstream stack stdexcept stop_token streambuf string string_view system_error
  thread tuple type_traits typeindex typeinfo unordered_map unordered_set utility valarray variant
  vector version assert.h float.h limits.h math.h stddef.h stdint.h stdio.h stdlib.h string.h time.h
  arm_neon.h ctype.h errno.h immintrin.h inttypes.h omp.h stdbool.h unistd.h x86intrin.h
]]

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

--- Says whether a header would hold only the standard library. Only then may its templates be
--- instantiated early, since another library's could miss an overload that a source declares later.
---@param unit kiln.Unit
---@param includes { header: string }[]
---@param length integer how many of the includes the header has
---@return boolean
function M.is_standard_library(unit, includes, length)
  local request = unit.request
  if unit.language.x_name ~= "c++" then return false end
  -- A folder of the caller's could have a file with a standard name.
  if request.include_dirs or unit.flags.folders[1] or unit.own_flags.folders[1] then
    return false
  end
  for _, variable in ipairs { "CPATH", "CPLUS_INCLUDE_PATH" } do
    if request.env and request.env[variable] or os.getenv(variable) then return false end
  end
  for i = 1, length do
    if not STANDARD_HEADERS[includes[i].header] then return false end
  end
  return true
end

--- A source, with what any header for it depends on.
---@class kiln.HeaderUser
---@field unit kiln.Unit
---@field text string the source
---@field includes kiln.Include[] its leading includes
---@field command table the compiler and its flags
---@field plain_unit kiln.Unit the unit as it would be with nothing to link but its source
---@field context table all that a header depends on, besides its includes

--- Describes a source, or gives nil if no header is safe for it.
---@param unit kiln.Unit
---@param text string the source
---@return kiln.HeaderUser?
local function user_of(unit, text)
  local includes = prefix.leading_includes(text)
  if #includes == 0 then return nil end
  local own_flags = compile_flags(unit.own_flags)
  local flags = compile_flags(unit.flags)
  if not own_flags or not flags then return nil end
  local programs = { unpack(unit.compiler, 1, #unit.compiler - #unit.own_flags.list) }
  local command = { programs, own_flags, unit.common, unit.preprocessor, flags }
  return {
    unit = unit,
    text = text,
    includes = includes,
    command = command,
    plain_unit = units.without_linking(unit, own_flags, flags),
    context = { command, unit.language.x_name },
  }
end

--- What a compile needs in order to use a precompiled header.
---@class kiln.Header
---@field first kiln.Plan builds the header, as a shortcut's `first`
---@field files table<string, string> to stage beside the source
---@field flags string[] for the compiler
---@field rest kiln.Piece[] the source, with spaces in place of the includes that the header has
---@field env table for the shortcut

--- Gives the header for a source's first few includes. For `-include NAME`, both gcc and clang use
--- NAME.gch if it exists.
---@param user kiln.HeaderUser
---@param length integer how many includes
---@return kiln.Header
local function header_of(user, length)
  local unit = user.unit.shared
  local directives, rest = prefix.split(user.text, user.includes, length)
  local text = ('%s#line 1 "%s"\n%s'):format(ONLY_PRECOMPILED, unit.source, directives)
  local first = precompiled.plan {
    command = user.command,
    language = unit.language.x_name,
    text = text,
    base_file = unit.source,
    strict = strict_flags(unit),
    env = units.variables(true),
  }
  driver.add_probe(first, user.plain_unit)
  if M.is_standard_library(unit, user.includes, length) then
    first.env.CCC_OVERRIDE_OPTIONS = first.env.CCC_OVERRIDE_OPTIONS .. INSTANTIATES_TEMPLATES
  end
  return {
    first = first,
    files = { [HEADER] = text },
    flags = { "-include", HEADER, "@" .. HEADER .. ".flags" },
    rest = rest,
    env = HUGE_PAGES,
  }
end

--- Gives the longest header that has been built for a source's leading includes, if any has. This
--- is for a compile that would not wait for one, such as a group's, and it counts as no demand.
---@param unit kiln.Unit
---@param text string the source
---@return kiln.Header?
function M.built_header(unit, text)
  local user = user_of(unit, text)
  if not user then return nil end
  local names = prefix.names(user.includes, user.context)
  for length = #names, 1, -1 do
    if payback.is_built(names[length]) then return header_of(user, length) end
  end
  return nil
end

--- Judges a compiler by its name. A mistake changes only how soon a header is built.
---@param unit kiln.Unit
---@return "gcc"|"clang"
local function family_of(unit)
  local program = unit.compiler[#unit.compiler - #unit.own_flags.list]
  return program:find "clang[^/]*$" and "clang" or "gcc"
end

---@param unit kiln.Unit
---@param header kiln.Header
---@return kiln.Step[]
local function steps_with(unit, header)
  if not driver.suits(unit) then return { units.step(unit, header.flags), unit.last_step } end
  local steps = { units.compile_step(unit, driver.OBJECT, header.flags) }
  driver.add_link_steps(steps, unit)
  return steps
end

--- Gives the steps that build a source with a precompiled header, or nil if none is safe or no
--- other source begins the same way.
---@param unit kiln.Unit
---@param text string the source
---@param expects_more? boolean true under kiln.warm, which builds a header before any demand
---@return kiln.Shortcut?
function M.choose(unit, text, expects_more)
  local user = user_of(unit, text)
  if not user then return nil end
  local length, is_lone ---@type integer, boolean?
  if expects_more then
    length = prefix.expect(user.includes, user.context)
  else
    length, is_lone = prefix.shared_length(user.includes, text, user.context)
  end
  if length == 0 then return nil end
  local name = prefix.names(user.includes, user.context)[length]
  local terms = payback.of(name, family_of(unit))
  if expects_more then
    payback.note_built_ahead(name)
  elseif not unit.request.group then
    payback.note_submitted(name)
  end
  local header = header_of(user, length)
  local files = units.files(unit) --[[@as table]]
  files[unit.source] = header.rest
  files[HEADER] = header.files[HEADER]
  return {
    first = header.first,
    if_built = is_lone,
    payback = terms,
    on_built = function(build)
      payback.record(name, build)
    end,
    files = files,
    steps = steps_with(unit, header),
    env = header.env,
  }
end

return M
