-- Groups for C and C++. Sources that have the same flags and begin with the same includes are
-- compiled as one translation unit, and then each is linked into a library of its own.
--
-- A group must change no behaviour, and three things see to that. analysis.lua reads the source,
-- and declines whatever it does not know to be safe. members.lua fences the source off, and adds
-- probes that make the compiler check it against the headers. check.awk then judges the diagnostics
-- and the object. A source that fails any of them is compiled alone.
local analyses = require "kiln.plugins.lib.cc.groups.analysis"
local driver = require "kiln.plugins.lib.cc.driver"
local group_flags = require "kiln.plugins.lib.cc.groups.flags"
local kiln = require "kiln"
local members = require "kiln.plugins.lib.cc.groups.members"
local shortcuts = require "kiln.plugins.lib.cc.shortcuts"
local units = require "kiln.plugins.lib.cc.units"

local M = {}

local SHARED_OBJECT = "kiln-group.o"
local EXPORTS = "kiln-exports"
local MEMBER_NAME = "kiln_" .. ("%x"):rep(16)
local SOURCE_BYTES_MAX = 2 * 2 ^ 20 -- The runner gives no group more text than this.

-- A library hides its neighbours' symbols, and those of inline functions and templates. The linker
-- can then discard whatever the library's own code does not use.
local VERSION_SCRIPT = ("{ local: _Z*; kiln_%s_*; };\n"):format(("[0-9a-f]"):rep(16))

-- Without this flag, gcc would let a member use a neighbour's identical function, and its lines.
local OWN_CODE = "-fno-ipa-icf"
local SEPARABLE = { "-ffunction-sections", "-fdata-sections", OWN_CODE }

-- GNU ld gives discarded code addresses from 0 in the debugging information. The code that is kept
-- goes above those, so that no address seems to be a neighbour's.
local ABOVE_DISCARDED = "--section-start=.init=0x1000000"

-- binutils 2.40, and so perf, takes the first file of a line table for the unit's main file. This
-- function is discarded, and only keeps a member's file from being the first.
local FIRST_IN_LINE_TABLE = "__attribute__((__used__)) static void kiln_first(void) {}"

-- This follows the headers. Each forbidden word becomes an error, since the analysis cannot see a
-- header's macro bring it into a member; `__asm` is left with one form, for KILN_SYMBOL. gcc
-- reports unused constants only in the main file, unless it is told otherwise.
local SUPPORT = [[
#pragma GCC system_header
$first
#define KILN_QUOTE(...) #__VA_ARGS__
#define KILN_HAS(c, ...) __builtin_strchr(KILN_QUOTE(__VA_ARGS__), c)
#define KILN_DECLARES_NOTHING(name) !(KILN_HAS(';', name) || KILN_HAS('{', name))
#define KILN_TRIVIAL(name) static_assert(__has_trivial_destructor(decltype(name)), "")
#ifdef __cplusplus
template <class... T> struct kiln_sought {
  static_assert(sizeof(kiln_sought<T...> *) == 0, "");
  typedef void type;
};
#endif
#ifdef __clang__
#define KILN_CONSTANT __attribute__((__require_constant_initialization__))
#else
#define KILN_CONSTANT __constinit
#endif
#if $warns && !defined __clang__ && !defined __cplusplus
#pragma GCC diagnostic warning "-Wunused-const-variable"
#endif
$traps
#undef __asm
#define __asm __asm KILN_LABEL
#define KILN_LABEL(key, name) (name)
#define KILN_SYMBOL(name) __asm(key, name)
]]

local SPLIT = kiln.files.read(kiln.plugin_file "lib/cc/groups/split.awk")
local CHECK = kiln.files.read(kiln.plugin_file "lib/cc/groups/check.awk")

---@param words table<string, true>
---@return string
local function traps_for(words)
  local lines = {}
  for word in pairs(words) do
    lines[#lines + 1] = ("#undef %s\n#define %s @\n"):format(word, word)
  end
  table.sort(lines)
  return table.concat(lines)
end

local TRAPS = traps_for(analyses.FORBIDDEN)
local TRAPS_IF_RENAMED = TRAPS .. traps_for(analyses.FUNCTION_NAMES)

---@param headers string[]
---@return string
local function includes_of(headers)
  local lines = {}
  for i, header in ipairs(headers) do
    lines[i] = ("#include %s\n"):format(header)
  end
  return table.concat(lines)
end

--- Gives a source that reads a member's headers, with no comments or line numbers, so that it is
--- the same for all that can share a unit. It fails to preprocess if a later header looks at one of
--- the member's macros, and its output must end at the marker.
---@param analysis kiln.Analysis
---@param defines kiln.MovedDefine[]
---@return string
local function headers_of(analysis, defines)
  local lines = { '#include "kiln-poison.h"' }
  for i = 1, analysis.prefix_count do
    local directive = analysis.tokens.directives[i]
    if directive.name ~= "line" then
      table.insert(lines, analysis.text:sub(directive.from, directive.to))
    end
  end
  local is_poisoned = {}
  for _, define in ipairs(defines) do
    is_poisoned[define.name] = true
  end
  for _, name in ipairs(analysis.live) do
    local format = "#ifdef %s\n#error\n#endif\n#pragma GCC poison %s"
    if not is_poisoned[name] then table.insert(lines, format:format(name, name)) end
  end
  table.insert(lines, includes_of(analysis.early) .. "kiln_end_of_headers")
  table.insert(lines, includes_of(analysis.late))
  return table.concat(lines, "\n")
end

--- Gives a source's first #line directive.
---@param analysis kiln.Analysis
---@return kiln.Directive?
local function first_line_directive(analysis)
  for _, directive in ipairs(analysis.tokens.directives) do
    if directive.name == "line" then return directive end
  end
  return nil
end

--- Tells whether a member would get all of its warnings. Three things can hide one. gcc checks no
--- indentation after a #line, even a neighbour's. KILN_TRIVIAL counts as a use of a variable. And a
--- member's last line always gets a newline.
---@param analysis kiln.Analysis
---@param flags kiln.GroupFlags
---@return boolean
local function keeps_warnings(analysis, flags)
  if flags.is_pedantic and analysis.text:sub(-1) ~= "\n" then return false end
  for _, variable in ipairs(analysis.variables) do
    if variable.may_be_object then return false end
  end
  local directive = first_line_directive(analysis)
  return not directive or directive.position == 0
end

--- Tells whether a header's template could tell that a member's type is in a namespace. It would
--- miss the global functions that argument-dependent lookup finds through that type, and would
--- spell the type otherwise. The standard library does neither.
---@param unit kiln.Unit
---@param analysis kiln.Analysis
---@return boolean
local function may_show_namespace(unit, analysis)
  if not (analysis.is_cpp and analysis.defines_type) then return false end
  local includes = {}
  for i = 1, analysis.prefix_count do
    local directive = analysis.tokens.directives[i]
    if directive.name == "include" then
      table.insert(includes, { header = (directive.words[1] or ""):match "^<(.*)>$" or "" })
    end
  end
  return includes[1] ~= nil and not shortcuts.is_standard_library(unit, includes, #includes)
end

--- All that is known of one request that can be in a group.
---@class kiln.GroupMember
---@field name string
---@field unit kiln.Unit the request's, less the macros in `defines`
---@field shared kiln.Unit the same with the default names, for the work that members share
---@field analysis kiln.Analysis
---@field flags kiln.GroupFlags
---@field defines kiln.MovedDefine[] the macros that only this member may see
---@field header? kiln.Header a precompiled header that is in the cache already

--- Gives the compiler and the flags that all the members share.
---@param member kiln.GroupMember
---@return table
local function command_of(member)
  local unit, flags = member.unit, member.flags
  local programs = { unpack(unit.compiler, 1, #unit.compiler - #unit.own_flags.list) }
  return { programs, flags.own, unit.common, unit.preprocessor, flags.given }
end

--- Gives a unit that has only some of another's macros.
---@param unit kiln.Unit
---@param define_flags string[]
---@return kiln.Unit
local function with_defines(unit, define_flags)
  local preprocessor = {}
  for i, folder in ipairs(unit.request.include_dirs or {}) do
    preprocessor[i] = { "-I", folder }
  end
  table.insert(preprocessor, define_flags)
  return setmetatable({ preprocessor = preprocessor }, { __index = unit })
end

--- Tells whether the headers must be preprocessed, to prove that they use none of a member's macros
--- or functions.
---@param member kiln.GroupMember
---@return boolean
local function needs_proof(member)
  local analysis = member.analysis
  if analysis.early[1] or analysis.late[1] then return true end
  return analysis.prefix_count > 0 and (member.defines[1] or analysis.hooks[1]) ~= nil
end

--- Tells whether the headers may have a warning that a neighbour hides, as by using a static
--- function of theirs. They are then also compiled by themselves, and must give the same warnings.
---@param member kiln.GroupMember
---@return boolean
local function may_hide_warning(member)
  local analysis = member.analysis
  for i = 1, member.flags.warns and analysis.prefix_count or 0 do
    local directive = analysis.tokens.directives[i]
    local is_system = not member.flags.has_headers and (directive.words[1] or ""):find "^<[^/]"
    if directive.name == "include" and not is_system then return true end
  end
  return false
end

--- Gives the plan that compiles a group and judges the result.
---@param member kiln.GroupMember
---@param header? kiln.Header a precompiled header to use
---@return kiln.Plan
local function compile_plan(member, header)
  local unit, analysis = member.shared, member.analysis
  local command = command_of(member)
  local source = { header and header.flags or false, unit.source }
  local files = {
    ["kiln-split.awk"] = SPLIT,
    ["kiln-check.awk"] = CHECK,
    ["kiln-headers.h"] = headers_of(analysis, member.defines),
    ["kiln-support.h"] = includes_of(analysis.early) .. kiln.util.codegen.fill(SUPPORT, {
      first = member.flags.has_debug_info and FIRST_IN_LINE_TABLE or "",
      warns = member.flags.warns and 1 or 0,
      traps = analysis.renamed[1] and TRAPS_IF_RENAMED or TRAPS,
    }),
  }
  -- This file only keeps the members that have a #line apart from those that have none.
  if member.flags.warns and first_line_directive(analysis) then files["kiln-has-lines"] = "" end
  for name, text in pairs(header and header.files or {}) do
    files[name] = text
  end

  local variables =
    { "-v", "main=" .. unit.source, "-v", header and "start=rest" or "start=prefix" }
  local steps = { { "awk", "-f", "kiln-split.awk", variables, "kiln-members" } }
  if needs_proof(member) then
    local input = { "-x", unit.language.x_name, "kiln-headers.h" }
    table.insert(steps, { command, "-w", "-E", "-P", "-dD", input, "-o", "kiln-headers.i" })
  end
  if may_hide_warning(member) then
    local arguments = { "-DKILN_HEADERS_ONLY", "-S", source, "-o", "kiln-headers.s" }
    table.insert(steps, { command, arguments, stderr = "kiln-headers.log" })
  end
  local arguments = { SEPARABLE, "@kiln-flags", "-c", source, "-o", driver.OBJECT }
  table.insert(steps, { command, arguments, stderr = "kiln-group.log", status = "kiln-status" })
  local promise = member.unit.request.pure_statics and { "-v", "has_pure_statics=1" } or false
  table.insert(steps, { "awk", "-f", "kiln-check.awk", "-v", "object=" .. driver.OBJECT, promise })
  local plan = { files = files, steps = steps, outputs = { SHARED_OBJECT } }
  driver.add_group_link(plan, unit)
  table.insert(steps, { "mv", driver.OBJECT, SHARED_OBJECT })
  return plan
end

--- Gives the plan that a group shares.
---@param member kiln.GroupMember
---@return kiln.Plan
local function shared_plan(member)
  local plan = compile_plan(member)
  plan.env = units.variables(member.unit.env.PWD ~= nil)
  plan.env.CCC_OVERRIDE_OPTIONS = plan.env.CCC_OVERRIDE_OPTIONS .. " x" .. OWN_CODE
  local header = member.header
  if not header then return plan end
  function plan.shortcut()
    local quick = compile_plan(member, header)
    return { first = header.first, files = quick.files, steps = quick.steps, env = header.env }
  end
  return plan
end

--- Gives the steps that make one member's library from the group's object.
---@param member kiln.GroupMember
---@return kiln.Step[]
local function member_steps(member)
  local arguments = { "--gc-sections", "--version-script=" .. EXPORTS }
  if member.flags.has_debug_info then table.insert(arguments, ABOVE_DISCARDED) end
  local renames = members.symbol_arguments(member.analysis, member.name)
  local file_symbol = ("--redefine-sym=%s=%s"):format(member.shared.source, member.unit.source)
  local steps = driver.member_steps(member.unit, arguments)
  table.insert(steps, 1, { "objcopy", renames, file_symbol, SHARED_OBJECT, driver.OBJECT })
  return steps
end

--- Says how to build a source in a group, or returns nil if it must be compiled alone.
---@param unit kiln.Unit
---@param text string the source
---@param name string the member's name
---@return kiln.Group?
function M.of(unit, text, name)
  local request = unit.request
  if request.output ~= "shared" or unit.object_names[1] or unit.last_step then return nil end
  if #text > SOURCE_BYTES_MAX then return nil end
  if text:find(members.SECTION, 1, true) or text:find(MEMBER_NAME) then return nil end
  local flags = group_flags.read(unit)
  local analysis = flags and analyses.begin(text, unit.language.x_name == "c++")
  if not (flags and analysis) then return nil end
  local defines, define_flags = group_flags.divide_defines(request, analysis, flags)
  if not analyses.finish(analysis, defines) then return nil end
  if flags.warns and not keeps_warnings(analysis, flags) then return nil end
  if may_show_namespace(unit, analysis) then return nil end
  local member = {
    name = name,
    unit = with_defines(unit, define_flags),
    shared = with_defines(unit.shared, define_flags),
    analysis = analysis,
    flags = flags,
    defines = defines,
    -- A header is built for all of a request's macros, so it suits a group only if none has moved.
    header = not defines[1] and shortcuts.built_header(unit, text) or nil,
  }
  return {
    unit = shared_plan(member),
    files = { [EXPORTS] = VERSION_SCRIPT },
    text = members.text(member),
    steps = member_steps(member),
  }
end

return M
