-- Writes one source as a member of a group. Its code keeps its lines, and is fenced off from its
-- neighbours: by a namespace in C++, by a macro for each top-level name in C, and in both by saving
-- and restoring its macros. Probes make the compiler check what the analysis had to assume.
--
-- The text is in sections, which split.awk writes to files. Each such file, and each name that a
-- #line gives, begins with the member's name, so that any diagnostic blames the member.
local kiln = require "kiln"

local M = {}

local fill = kiln.util.codegen.fill

--- Begins a section. No member's source may have this word.
M.SECTION = "kiln-section"

-- Some warnings are given only for the main file. So for clang the code is written there, under a
-- #line. That would stop gcc from checking indentation, so gcc includes the code.
local MEMBER = [[
kiln-section prefix $name $layout
$prefix
kiln-section flags $name
$flags
kiln-section rest $name
$rest
kiln-section poison $name
$poison
kiln-section traps $name
$traps
kiln-section code $name $file
$code
kiln-section body $name
$before
#ifdef __clang__
#line 1 "$file"
$code
#line 1 "kiln-group"
#else
#include "$file"
#endif
$after
kiln-section probes $name
#pragma GCC system_header
$probes
]]

local IS_CPP = "#ifndef __cplusplus\n#error\n#endif"
local IS_C = "#ifdef __cplusplus\n#error\n#endif"
-- Once a macro has been pushed, clang does not warn that it is redefined.
local NEW_MACRO = "#ifdef $1\n#error\n#endif"
local NOT_A_MACRO = "#if defined $1 || __has_builtin($1)\n#error\n#endif"
local ONLY_A_TYPE = "#ifdef $1\nenum { $name_type_$1 = 1 / KILN_DECLARES_NOTHING($1) };\n#endif"
local UNDECLARED_IN_C = "extern struct kiln_probe $1;"
local NEW_TAG = [[
#ifdef $1
#error
#elif !defined KILN_TAG_$1
#define KILN_TAG_$1
struct $1 { int kiln_field; };
#endif]]
-- A using-directive puts the probe's names beside the global ones. If the headers have one too, the
-- name is ambiguous.
local UNDECLARED_IN_CPP = [[
namespace $name_names { struct kiln_probe; $declarations }
namespace $name_uses { using namespace $name_names; $usings $uses }]]
-- A header's template could find a global function by its arguments' types, and convert those. In a
-- group the template finds this declaration instead, and the compile then fails.
local NOT_SOUGHT = "template <class... T> typename kiln_sought<T...>::type $1(T &&...);"

--- Writes a line for each of some names.
---@param names string[]
---@param format string in which "$1" stands for each name, and "$name" for the member's
---@param member? string
---@return string
local function each(names, format, member)
  format = format:gsub("%$name", member or "")
  local lines = {}
  for i, name in ipairs(names) do
    lines[i] = format:gsub("%$1", name)
  end
  return table.concat(lines, "\n")
end

--- Puts `text` in place of the bytes from `from` to `to`, or before `from` if `to` is less.
---@alias kiln.SourceEdit { from: integer, to: integer, text: string }

--- Gives the edit that replaces some of a source with spaces, and keeps its lines.
---@param source string
---@param from integer
---@param to integer
---@return kiln.SourceEdit
local function blank(source, from, to)
  return { from = from, to = to, text = source:sub(from, to):gsub("[^\n]", " ") }
end

--- Gives the edit that blanks one token of code, and none of the directives that may follow it.
---@param analysis kiln.Analysis
---@param position integer
---@return kiln.SourceEdit
local function blank_token(analysis, position)
  local from = analysis.tokens.starts[position]
  return blank(analysis.text, from, from + #analysis.tokens.words[position] - 1)
end

---@param at integer
---@param text string
---@return kiln.SourceEdit
local function insertion(at, text)
  return { from = at, to = at - 1, text = text }
end

--- Lists the edits that take the includes and the rest of the prefix out of a source, and that put
--- the member's name in its #line directives.
---@param analysis kiln.Analysis
---@param name string
---@return kiln.SourceEdit[]
local function directive_edits(analysis, name)
  local edits = {}
  for i, directive in ipairs(analysis.tokens.directives) do
    if directive.name == "line" then
      local quote = directive.starts[2]
      edits[#edits + 1] = quote and insertion(quote + 1, name .. "-")
    elseif i <= analysis.prefix_count or directive.name == "include" then
      edits[#edits + 1] = blank(analysis.text, directive.from, directive.to)
    end
  end
  return edits
end

--- Adds the edits that C++ needs. A function's `extern "C"` gives way to a declaration that names
--- its symbol, and a variable must prove that no code runs to make it or to destroy it.
---@param analysis kiln.Analysis
---@param name string
---@param edits kiln.SourceEdit[]
local function add_declaration_edits(analysis, name, edits)
  local words, starts = analysis.tokens.words, analysis.tokens.starts
  for _, declaration in ipairs(analysis.without_c_linkage) do
    local first = declaration.first
    local head = table.concat(words, " ", first + 2, declaration.body - 1)
    local edit = blank_token(analysis, first)
    edit.text = ('%s KILN_SYMBOL("%s_%s");%s'):format(head, name, declaration.name, edit.text)
    table.insert(edits, edit)
    table.insert(edits, blank_token(analysis, first + 1))
  end
  local is_marked = {}
  for _, variable in ipairs(analysis.variables) do
    if (variable.has_initialiser or variable.may_be_object) and not is_marked[variable.first] then
      table.insert(edits, insertion(starts[variable.first], " KILN_CONSTANT "))
      is_marked[variable.first] = true
    end
    if variable.may_be_object then
      local edit = insertion(starts[variable.last], (";KILN_TRIVIAL(%s)"):format(variable.name))
      table.insert(edits, edit)
    end
  end
end

--- Gives a member's code, in which every line is where it is in the source.
---@param analysis kiln.Analysis
---@param name string
---@return string
local function code_of(analysis, name)
  local edits = directive_edits(analysis, name)
  add_declaration_edits(analysis, name, edits)
  table.sort(edits, function(a, b)
    return a.from < b.from
  end)
  local pieces = {}
  local at = 1
  for i, edit in ipairs(edits) do
    pieces[i] = analysis.text:sub(at, edit.from - 1) .. edit.text
    at = edit.to + 1
  end
  return table.concat(pieces) .. analysis.text:sub(at)
end

--- Gives the code that fails to compile if the headers know any of a member's top-level names, if
--- one of their macros hides a declaration among the member's, or if the language is another.
---@param analysis kiln.Analysis
---@param name string
---@return string
local function probes_of(analysis, name)
  local names = analysis.names
  local probes = {
    analysis.is_cpp and IS_CPP or IS_C,
    each(analysis.fresh, NEW_MACRO),
    each(names, NOT_A_MACRO),
    each(analysis.types, ONLY_A_TYPE, name),
  }
  if analysis.is_cpp then
    probes[#probes + 1] = fill(UNDECLARED_IN_CPP:gsub("%$name_", name .. "_"), {
      declarations = each(names, "typedef kiln_probe $1;"),
      usings = table.concat(analysis.usings),
      uses = each(names, "typedef $1 *kiln_use_of_$1;"),
    })
  else
    probes[#probes + 1] = each(names, UNDECLARED_IN_C)
    probes[#probes + 1] = each(analysis.tags, NEW_TAG)
  end
  return table.concat(probes, "\n")
end

--- Gives the directives that go before and after a member's code.
---@param analysis kiln.Analysis
---@param name string
---@param defines kiln.MovedDefine[]
---@return string before
---@return string after
local function fences_of(analysis, name, defines)
  local macros = { unpack(analysis.macros) }
  local definitions = {}
  for i, define in ipairs(defines) do
    if not analysis.macros[define.name] then table.insert(macros, define.name) end
    definitions[i] = define.directive
  end
  local before = {
    each(macros, '#pragma push_macro("$1")'),
    table.concat(definitions, "\n"),
    analysis.is_cpp and ("namespace %s {"):format(name) or "",
    each(analysis.renamed, "#define $1 $name_$1", name),
  }
  local after = {
    each(analysis.renamed, "#undef $1"),
    each(macros, '#undef $1\n#pragma pop_macro("$1")'),
    analysis.is_cpp and "}" or "",
  }
  return table.concat(before, "\n"), table.concat(after, "\n")
end

--- Gives the flag, as a response file spells it, that names a member's real file in debug
--- information.
---@param file string the name of the member's code in the group
---@param real_path? string
---@return string
local function flags_of(file, real_path)
  if not real_path then return "" end
  return ("-fdebug-prefix-map=%s=%s"):format(file, (real_path:gsub("[%s\"'\\]", "\\%0")))
end

--- Gives the text that a source adds to its group.
---@param member kiln.GroupMember
---@return string
function M.text(member)
  local analysis, name, defines = member.analysis, member.name, member.defines
  local last_of_prefix = analysis.tokens.directives[analysis.prefix_count]
  local prefix = analysis.text:sub(1, last_of_prefix and last_of_prefix.to or 0)
  local unseen = { unpack(analysis.hooks) }
  for _, define in ipairs(defines) do
    table.insert(unseen, define.name)
  end
  local before, after = fences_of(analysis, name, defines)
  local file = name .. "-" .. member.unit.source
  return fill(MEMBER, {
    name = name,
    file = file,
    flags = flags_of(file, member.unit.real_path),
    layout = kiln.hash(prefix),
    prefix = prefix,
    rest = member.header and kiln.util.join(member.header.rest):sub(1, #prefix) or "",
    poison = each(unseen, "#pragma GCC poison $1"),
    traps = each(analysis.prefix_count > 0 and analysis.helpers or {}, NOT_SOUGHT),
    code = code_of(analysis, name),
    before = before,
    after = after,
    probes = probes_of(analysis, name),
  })
end

--- Gives the arguments that make objcopy give a member's symbols the names that they have alone.
---@param analysis kiln.Analysis
---@param name string
---@return string[]
function M.symbol_arguments(analysis, name)
  local arguments = {}
  local is_listed = {}
  local function rename(symbol, plain)
    if is_listed[plain] then return end
    is_listed[plain] = true
    table.insert(arguments, ("--redefine-sym=%s=%s"):format(symbol, plain))
  end
  for _, plain in ipairs(analysis.renamed) do
    rename(name .. "_" .. plain, plain)
  end
  for _, declaration in ipairs(analysis.without_c_linkage) do
    rename(name .. "_" .. declaration.name, declaration.name)
  end
  for _, variable in ipairs(analysis.variables) do
    local plain = variable.name
    local mangled = ("_ZN%d%s%d%sE"):format(#name, name, #plain, plain)
    if not variable.scope.is_nested then rename(mangled, plain) end
  end
  return arguments
end

return M
