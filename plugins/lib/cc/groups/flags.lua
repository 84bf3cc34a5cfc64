-- Decides whether a request's flags allow a group, and which of its macros can move from the
-- command line into its own text, so that requests which differ only in those can share a command.
local flag_reader = require "kiln.plugins.lib.flags"
local sources = require "kiln.plugins.lib.source"
local stages = require "kiln.plugins.lib.flags.stages"
local tokenizer = require "kiln.plugins.lib.cc.groups.tokens"

local set_of = flag_reader.set_of

local M = {}

-- These flags would put more text before the members, join their data, or rename their files.
local REFUSED = set_of [[
  -include -imacros -stdlib= -fcommon -fsanitize= -ffile-prefix-map= -fmacro-prefix-map=
  -fdebug-prefix-map= -fno-function-sections -fno-data-sections -fpermissive
]]
-- These flags, of the driver and of the linker, say nothing of what a library keeps or exports.
local FOR_LINKING = set_of "-l -L -Wl, -Xlinker -z -s -shared"
local FOR_LINKER = set_of [[
  -l -L -z -rpath -rpath-link -O1 -O2 --as-needed --no-as-needed --sort-common --enable-new-dtags
  --disable-new-dtags --allow-shlib-undefined --no-undefined
]]
-- A member gets each of these warnings in a group if it would get it alone.
local WARNINGS = set_of [[
  all extra pedantic conversion sign-conversion float-conversion double-promotion
  sign-compare return-type uninitialized format format-security vla undef cast-align cast-qual
  unused unused-variable unused-parameter unused-function implicit-function-declaration
]]
local NONE = {}

--- What a group needs to know of a request's flags.
---@class kiln.GroupFlags
---@field own string[] the words of the compiler's own flags, without those for linking
---@field given string[] likewise for the request's `flags`
---@field warns boolean whether more than the default warnings are on
---@field is_pedantic boolean
---@field has_debug_info boolean
---@field has_headers boolean whether it names a folder of headers that are not the system's

--- Gives the warning that a flag turns on, if it turns any on.
---@param flag kiln.Flag
---@return string?
local function warning_of(flag)
  if flag.name == "-Werror=" then return flag.operand end
  if flag.name:find "^%-pedantic" then return "pedantic" end
  if flag.kind or flag.name == "-Werror" or flag.name == "-Wfatal-errors" then return nil end
  return not flag.name:find "^%-Wno%-" and flag.name:match "^%-W(.*)" or nil
end

--- Tells whether a member would get a warning as it does alone. Within a namespace, compilers do
--- not see that a name shadows a global one.
---@param warning string
---@param unit kiln.Unit
---@return boolean
local function is_kept(warning, unit)
  if warning == "shadow" then return unit.language.x_name ~= "c++" end
  return WARNINGS[warning] ~= nil
end

--- Gives the words of the flags that are for compiling, or nil unless every flag suits a group.
---@param flags kiln.Flags
---@return string[]?
local function compile_words(flags)
  for _, flag in ipairs(flags.linker) do
    if not FOR_LINKER[flag.name] then return nil end
  end
  local kept = {}
  for _, flag in ipairs(flags.driver) do
    local stage = stages.of(flag)
    if REFUSED[flag.name] then return nil end
    if stage == "preprocess" or stage == "compile" or flag.name == "-pipe" then
      table.insert(kept, flag)
    elseif not (stage == "link" and (FOR_LINKING[flag.name] or flag.name == "")) then
      return nil
    end
  end
  return flag_reader.words(kept)
end

--- Reads a unit's flags, or returns nil if they rule out a group.
---@param unit kiln.Unit
---@return kiln.GroupFlags?
function M.read(unit)
  local own = compile_words(unit.own_flags)
  local given = compile_words(unit.flags)
  if not (own and given) then return nil end
  local request = unit.request
  local search_path = (request.env or NONE).CPATH or os.getenv "CPATH"
  local found =
    { own = own, given = given, warns = false, is_pedantic = false, has_debug_info = false }
  found.has_headers = (request.include_dirs or search_path) ~= nil
  local is_silent, has_odd_warning
  for _, flags in ipairs { unit.own_flags, unit.flags } do
    for _, flag in ipairs(flags.driver) do
      local warning = warning_of(flag)
      if warning then found.warns = true end
      if warning and not is_kept(warning, unit) then has_odd_warning = true end
      if warning == "pedantic" then found.is_pedantic = true end
      if flag.name == "-w" then is_silent = true end
      if flag.name:find "^%-g" then found.has_debug_info = true end
      if flag.name == "-I" then found.has_headers = true end
    end
  end
  if is_silent then found.warns = false end
  if has_odd_warning and not is_silent then return nil end
  return found
end

--- One of a request's `defines`, as a directive.
---@class kiln.MovedDefine
---@field name string
---@field directive string
---@field words string[] the tokens after "define"
---@field text string as -D takes it

--- Turns the operand of -D into a directive, unless the headers are likely to need the macro.
---@param text string
---@param is_cpp boolean
---@return kiln.MovedDefine?
local function as_directive(text, is_cpp)
  local name, value = text:match "^(%a[%w_]*)=([^\n\\]*)$"
  name = name or text:match "^%a[%w_]*$"
  if not name or name == "NDEBUG" then return nil end
  local directive = ("#define %s %s"):format(name, value or 1)
  local tokens = tokenizer.read(directive, is_cpp)
  if not tokens then return nil end
  return { name = name, directive = directive, words = tokens.directives[1].words, text = text }
end

---@param text string
---@param name string
---@return boolean
local function has_word(text, name)
  return text:find("%f[%w_]" .. name .. "%f[^%w_]") ~= nil
end

--- Divides a request's `defines` between its member and the command line. The unit later proves
--- that no header sees those that move, so this choice affects only which requests share a group.
---@param request kiln.Request
---@param analysis kiln.Analysis
---@param flags kiln.GroupFlags
---@return kiln.MovedDefine[] moved
---@return string[] kept flags for the others
function M.divide_defines(request, analysis, flags)
  local last_of_prefix = analysis.tokens.directives[analysis.prefix_count]
  local moved = {}
  local kept = {}
  for _, text in ipairs(sources.defines(request.defines)) do
    local define = as_directive(text, analysis.is_cpp)
    if define and (not last_of_prefix or has_word(analysis.text, define.name)) then
      table.insert(moved, define)
    else
      table.insert(kept, "-D" .. text)
    end
  end
  -- A header could reach a macro through another, which the proof would not notice.
  local others = {}
  for i = 1, analysis.prefix_count do
    others[i] = table.concat(analysis.tokens.directives[i].words, " ")
  end
  for _, words in ipairs { kept, flags.own, flags.given } do
    for _, word in ipairs(words) do
      others[#others + 1] = word:gsub("^%-[DU]", "")
    end
  end
  local shared = table.concat(others, " ")
  for _, define in ipairs(moved) do
    if has_word(shared, define.name) then
      local all = sources.defines(request.defines)
      for i, text in ipairs(all) do
        all[i] = "-D" .. text
      end
      return {}, all
    end
  end
  return moved, kept
end

return M
