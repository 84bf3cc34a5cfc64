-- Decides whether a source can share a translation unit, and what must be done to keep it apart
-- from its neighbours there. Only what is known to be safe is allowed. What depends on the headers
-- cannot be decided here, so it is listed for the compiler to check.
local conditionals = require "kiln.plugins.lib.cc.groups.conditionals"
local declarations = require "kiln.plugins.lib.cc.groups.declarations"
local set_of = require("kiln.plugins.lib.flags").set_of
local tokenizer = require "kiln.plugins.lib.cc.groups.tokens"

local is_name = tokenizer.is_name

local M = {}

--- A set of strings that is also a list of them, in the order in which they were added.
---@alias kiln.Names table

---@class kiln.Analysis
---@field text string the source
---@field is_cpp boolean
---@field tokens kiln.Tokens from which `finish` removes the code that is known to be dead
---@field prefix_count integer how many directives the prefix has, up to its last #include
---@field mentions table<string, integer> how often each token occurs after the prefix
---@field definitions table<string, string[][]> the tokens of each definition of each macro
---@field macros kiln.Names the macros that are defined or undefined after the prefix
---@field fresh kiln.Names those that are defined with no test or #undef first, and so must be new
---@field late kiln.Names the headers that are included after code, and must add nothing
---@field early kiln.Names those that can be included before the code instead
---@field live kiln.Names the source's macros that may be defined at either kind of #include
---@field names kiln.Names the names at the top level, which the headers must not declare
---@field tags kiln.Names likewise for the tags of C
---@field renamed kiln.Names the names that a macro must replace
---@field without_c_linkage kiln.Declaration[] the functions that must lose their `extern "C"`
---@field variables kiln.Declaration[] the variables of C++, which must need no code to set them up
---@field types kiln.Names identifiers that were taken for types, and may be the headers' macros
---@field hooks kiln.Names functions that a header's template could find by their arguments' types,
---so that the headers must not mention them
---@field helpers kiln.Names the other functions of C++, which a template could find only by
---converting an argument
---@field defines_type? boolean whether it defines a class or a named enumeration, in any scope
---@field usings kiln.Names the using-directives, wherever they are

--- These words would affect other members of a group, or would let a source notice them.
M.FORBIDDEN = set_of [[
  _Pragma asm __asm __asm__ __COUNTER__ __INCLUDE_LEVEL__ __BASE_FILE__ __PRETTY_FUNCTION__ typeid
  constructor destructor __constructor__ __destructor__ __builtin_COLUMN __builtin_dump_struct
  __FILE_NAME__ source_location __builtin_source_location
]]
--- These would show that a function has been renamed.
M.FUNCTION_NAMES = set_of "__func__ __FUNCTION__ __builtin_FUNCTION"

-- A result that uses the time is not cached, and a quoted name is looked for beside its source.
local NOT_SHARED = set_of "__DATE__ __TIME__ __TIMESTAMP__ __has_include __has_include_next"
local ATTRIBUTES = set_of [[
  aligned always_inline assume_aligned cleanup cold const fallthrough flatten format hot likely
  malloc may_alias maybe_unused nodiscard noinline nonnull noreturn nothrow packed pure unlikely
  unused vector_size ext_vector_type visibility warn_unused_result gnu clang
]]
-- Each of these pragmas applies to one statement, and leaves nothing in force.
local PRAGMAS = {
  unroll = true,
  nounroll = true,
  ivdep = true,
  GCC = set_of "unroll ivdep novector",
  clang = set_of "loop",
  omp = set_of [[
    atomic barrier critical flush for masked master ordered parallel scan section sections simd
    single task taskgroup taskloop taskwait taskyield
  ]],
}
local OPENS = set_of "if ifdef ifndef"
local CONTINUES = set_of "elif else endif"
local IN_PREFIX = set_of "include define undef line if ifdef ifndef elif else endif error"
local NUMBER_TYPES = set_of [[
  size_t ssize_t ptrdiff_t intptr_t uintptr_t int8_t int16_t int32_t int64_t uint8_t uint16_t
  uint32_t uint64_t
]]
local ENDS_PARAMETER = set_of ", ) [ ="
local FOLLOWS_DEFINED_TAG = set_of "{ : ( <"
local SEPARATORS = set_of "; { } ="
-- kiln.jit includes this header after a kernel's body. Code can use it only through these words.
local EXCEPTION = "<exception>"
local USES_EXCEPTION = set_of "std new __gnu_cxx __cxxabiv1"
local NONE = {}

local ALONE = {} -- This is raised when the source must be compiled alone.

---@param condition any
local function expect(condition)
  if not condition then error(ALONE) end
end

---@param names kiln.Names
---@param name string
local function add(names, name)
  if names[name] then return end
  names[name] = true
  names[#names + 1] = name
end

--- Counts the leading directives up to the last #include, with any conditional that is around it.
---@param directives kiln.Directive[]
---@return integer
local function count_prefix(directives)
  local count = 0
  local depth = 0
  local has_include = false
  for i, directive in ipairs(directives) do
    if directive.position > 0 or not IN_PREFIX[directive.name] then break end
    if directive.name == "line" and depth > 0 then break end
    if OPENS[directive.name] then depth = depth + 1 end
    if directive.name == "endif" then depth = depth - 1 end
    has_include = has_include or directive.name == "include"
    if has_include and depth == 0 then
      count = i
      has_include = false
    end
  end
  return count
end

--- Checks the names of the attributes in one list.
---@param words string[]
---@param at integer the position of the list's inner bracket
local function check_attributes(words, at)
  local depth = 1
  while depth > 0 do
    at = at + 1
    local word = words[at]
    expect(word)
    if word == "(" or word == "[" then depth = depth + 1 end
    if word == ")" or word == "]" then depth = depth - 1 end
    if depth == 1 and is_name(word) then expect(ATTRIBUTES[word:match "^__(.*)__$" or word]) end
  end
end

--- Checks that `inline` is not on a variable that code may initialise, such as a class's member.
---@param words string[]
---@param at integer the position of `inline`
local function check_inline(words, at)
  at = at - 1
  while
    words[at + 1]
    and words[at] ~= "("
    and words[at] ~= "constexpr"
    and words[at] ~= "operator"
  do
    at = at + 1
    expect(not SEPARATORS[words[at]])
  end
end

--- Tells whether a keyword such as `struct` may begin a type's definition. A plain list of
--- constants does not count, and nor do the structures that kiln.jit writes for its own use.
---@param words string[]
---@param at integer the position of the keyword
---@return boolean
local function may_define_type(words, at)
  local name = words[at + 1]
  if words[at] == "enum" and name == "{" then return words[at - 1] == "typedef" end
  if name == "{" or name == "[" or name == ":" then return true end
  if not is_name(name) or name:find "^kiln_" then return false end
  local after = is_name(words[at + 2]) and words[at + 3] or words[at + 2]
  return FOLLOWS_DEFINED_TAG[after] ~= nil
end

--- Notes a using-directive. Even within a function it puts names beside the global ones, where the
--- member's own would hide them. The probe for that fails if the namespace is the source's own.
---@param self kiln.Analysis
---@param words string[]
---@param at integer the position of `using`
local function add_using(self, words, at)
  local last = at + 1
  while is_name(words[last + 1]) or words[last + 1] == "::" do
    last = last + 1
  end
  add(self.usings, table.concat(words, " ", at, last) .. ";")
end

--- Checks the tokens of the code or of a directive, and notes that they are mentioned.
---@param self kiln.Analysis
---@param words string[]
local function check_words(self, words)
  for i, word in ipairs(words) do
    self.mentions[word] = (self.mentions[word] or 0) + 1
    expect(not (M.FORBIDDEN[word] or NOT_SHARED[word]))
    if word == "__attribute__" or word == "__attribute" then
      check_attributes(words, i + 2)
    elseif word == "[" and words[i + 1] == "[" then
      check_attributes(words, i + 1)
    elseif word == "inline" and self.is_cpp then
      check_inline(words, i)
    elseif word == "using" and words[i + 1] == "namespace" then
      add_using(self, words, i)
    elseif declarations.TAGS[word] and may_define_type(words, i) then
      self.defines_type = true
    end
  end
end

--- Notes a macro's definition, which must not upset the brackets that the parser relies on.
---@param self kiln.Analysis
---@param words string[] the name and what follows it
local function add_definition(self, words)
  expect(is_name(words[1]) and declarations.pair_brackets(words))
  local word_is_known = declarations.TYPES[words[1]] or declarations.QUALIFIERS[words[1]]
  expect(not (word_is_known or declarations.TAGS[words[1]]) or words[1]:find "restrict")
  for i, word in ipairs(words) do
    -- In C, such a macro could declare a tag or a constant with file scope from within a structure.
    local opens_type = declarations.TAGS[word] and (words[i + 1] == "{" or words[i + 2] == "{")
    expect(self.is_cpp or not opens_type)
  end
  self.definitions[words[1]] = self.definitions[words[1]] or {}
  table.insert(self.definitions[words[1]], words)
end

--- Tells whether the code before an #include of <exception> is unaffected by that header.
---@param self kiln.Analysis
---@param include kiln.Directive
---@return boolean
local function can_come_first(self, include)
  local lists = { table.move(self.tokens.words, 1, include.position, 1, {}) }
  for _, directive in ipairs(self.tokens.directives) do
    if directive.from < include.from then table.insert(lists, directive.words) end
  end
  for _, words in ipairs(lists) do
    for _, word in ipairs(words) do
      if USES_EXCEPTION[word] or word:find "^_+GLIBC" or word:find "^__cpp_lib" then
        return false
      end
    end
  end
  return true
end

--- Notes an #include that follows code.
---@param self kiln.Analysis
---@param include kiln.Directive
---@param defined table<string, boolean> whether each macro may be defined there
local function add_late_include(self, include, defined)
  local header = include.words[1] or ""
  expect(header:find '^[<"]' and not include.words[2])
  local is_early = header == EXCEPTION and can_come_first(self, include)
  add(is_early and self.early or self.late, header)
  for _, name in ipairs(self.macros) do
    if defined[name] or not self.definitions[name] then add(self.live, name) end
  end
end

--- Gives the position of the innermost bracket that is open after some tokens, or 0.
---@param found kiln.Declarations
---@param position integer
---@return integer
local function enclosing(found, position)
  for at = position, 1, -1 do
    if (found.closers[at] or 0) > position then return at end
  end
  return 0
end

--- Checks the directives after the prefix. The parser reads every branch of a conditional, so each
--- must hold whole declarations, or else be within brackets and leave them as it found them.
---@param self kiln.Analysis
---@param found kiln.Declarations
---@return table<string, true> tested the tokens of the conditionals and the pragmas
local function check_directives(self, found)
  local tested = {}
  local defined = {}
  local open = {} -- the enclosing bracket of each conditional that is open
  for i = self.prefix_count + 1, #self.tokens.directives do
    local directive = self.tokens.directives[i]
    local name, words = directive.name, directive.words
    local is_at_top = found.boundaries[directive.position]
    local sets_macro = name == "define" or name == "undef"
    check_words(self, words)
    if sets_macro then
      expect(is_name(words[1]))
      local is_first_mention = not (self.macros[words[1]] or tested[words[1]])
      if name == "define" and is_first_mention then add(self.fresh, words[1]) end
      add(self.macros, words[1])
      -- An #undef within a conditional may leave its macro defined.
      defined[words[1]] = name == "define" or open[1] ~= nil
    elseif name == "include" then
      expect(is_at_top and not open[1])
      add_late_include(self, directive, defined)
    elseif name == "pragma" then
      local known = PRAGMAS[words[1]]
      expect(not is_at_top and (known == true or known and known[words[2]]))
    elseif OPENS[name] or CONTINUES[name] then
      local bracket = enclosing(found, directive.position)
      expect(is_at_top or not found.boundaries[bracket])
      expect(OPENS[name] or table.remove(open) == bracket)
      if name ~= "endif" then table.insert(open, bracket) end
    else
      expect(name == "line" or name == "error" or name == "")
    end
    for _, word in ipairs(sets_macro and NONE or words) do
      tested[word] = true
    end
  end
  expect(not open[1])
  return tested
end

--- Notes an identifier that was taken for a type. The source's own macro must hide no declaration,
--- and its keywords count as the declaration's.
---@param self kiln.Analysis
---@param name string
---@param has table<string, true> the declaration's keywords
---@param seen table<string, true> the macros that have been followed
local function add_type(self, name, has, seen)
  if seen[name] then return end
  seen[name] = true
  add(self.types, name)
  for _, words in ipairs(self.definitions[name] or NONE) do
    local closers = assert(declarations.pair_brackets(words))
    local at = 2
    while words[at] do
      local word = words[at]
      expect(not SEPARATORS[word] and word ~= ",")
      if word == "static" or word == "inline" then has[word] = true end
      if is_name(word) then add_type(self, word, has, seen) end
      at = (closers[at] or at) + 1
    end
  end
end

--- Tells whether a function's parameters may have a type that a header declares in the global
--- namespace. A header's template could find such a function, but not once it is in a namespace.
---@param self kiln.Analysis
---@param found kiln.Declarations
---@param declaration kiln.Declaration
---@param own_tags table<string, true>
---@return boolean
local function may_be_hook(self, found, declaration, own_tags)
  local words = self.tokens.words
  local open = assert(declaration.parameters)
  for at = open + 1, found.closers[open] - 1 do
    local word, before = words[at], words[at - 1]
    local follows_type = before ~= "const" and (is_name(before) or before:find "^[*&>]")
    local is_parameter = follows_type and ENDS_PARAMETER[words[at + 1]]
    local is_known = declarations.TYPES[word] and word ~= "auto"
      or declarations.QUALIFIERS[word]
      or declarations.TAGS[word]
      or NUMBER_TYPES[word]
      or own_tags[word]
      or word == "std"
      or before == "::" and words[at - 2] == "std"
    if is_name(word) and not (is_parameter or is_known) then return true end
  end
  return false
end

--- Tells whether a declaration's specifiers are known to name no class.
---@param declaration kiln.Declaration
---@return boolean
local function has_simple_type(declaration)
  for _, name in ipairs(declaration.types) do
    if not NUMBER_TYPES[name] then return false end
  end
  return not (declaration.has.tagged or declaration.has.auto or declaration.has["&"])
end

--- Tells whether a function's `extern "C"` can be left out with no effect but on its symbol. That
--- keeps its __func__, which a macro for its name would not.
---@param self kiln.Analysis
---@param declaration kiln.Declaration
---@param counts table<string, integer> how often each name is declared
---@return boolean
local function can_drop_c_linkage(self, declaration, counts)
  local has = declaration.has
  if not has.C or declaration.scope.is_c or counts[declaration.name] > 1 then return false end
  if has.static or has.inline or has.constexpr or has.template then return false end
  -- The function's head is written twice, on one line.
  for _, directive in ipairs(self.tokens.directives) do
    local position = directive.position
    if position >= declaration.first and position < declaration.body then return false end
  end
  for at = declaration.first, declaration.body do
    if self.tokens.words[at] == "=" then return false end
  end
  return has_simple_type(declaration)
end

--- Decides how a function or a variable of C++ is kept apart. Its namespace does that unless it has
--- C linkage. A library could not export any other function under the name that it has alone.
---@param self kiln.Analysis
---@param declaration kiln.Declaration
---@param counts table<string, integer>
local function place_in_namespace(self, declaration, counts)
  local has, scope = declaration.has, declaration.scope
  local is_private = has.static or has.inline or has.constexpr or has.template or scope.is_internal
  if declaration.kind == "variable" then
    expect(not has.extern and (has.constexpr or not has.template))
    expect(not has.C or has.static or scope.is_c and (has.const or has.constexpr))
    declaration.may_be_object = not (declaration.is_pointer or has_simple_type(declaration))
    if not has.constexpr then table.insert(self.variables, declaration) end
  elseif
    can_drop_c_linkage(self, declaration, counts) and not (scope.is_nested or scope.is_internal)
  then
    table.insert(self.without_c_linkage, declaration)
  elseif has.C or not is_private then
    -- A macro among the specifiers may give the function C linkage. Its symbol will show that.
    expect(not scope.is_nested and (has.C or declaration.types[1]))
    add(self.renamed, declaration.name)
    -- The macro would also replace the name of a method, which a header's template may call.
    if self.mentions[declaration.name] > 1 then add(self.hooks, declaration.name) end
  end
end

--- Decides how each top-level name is kept apart.
---@param self kiln.Analysis
---@param found kiln.Declarations
local function check_declarations(self, found)
  local counts = {}
  local has_body = {}
  local own_tags = {}
  for _, declaration in ipairs(found) do
    local name = declaration.name
    counts[name] = (counts[name] or 0) + 1
    has_body[name] = has_body[name] or declaration.body
    own_tags[name] = own_tags[name] or declaration.kind == "tag"
  end
  for _, declaration in ipairs(found) do
    local name, kind = declaration.name, declaration.kind
    expect(name ~= "main" and not name:find "^_[%u_]" and not self.definitions[name])
    expect(kind ~= "function" or has_body[name])
    for _, type_name in ipairs(declaration.types) do
      add_type(self, type_name, declaration.has, {})
    end
    if not self.is_cpp then
      expect(kind ~= "variable" or not declaration.has.extern)
      add(kind == "tag" and self.tags or self.names, name)
      add(self.renamed, name)
    elseif kind == "function" or kind == "variable" then
      place_in_namespace(self, declaration, counts)
    end
    if self.is_cpp and not declaration.scope.is_nested then
      add(self.names, name)
      if kind == "function" then
        add(may_be_hook(self, found, declaration, own_tags) and self.hooks or self.helpers, name)
      end
    end
  end
end

--- Checks that nothing in the source could tell that a macro has replaced some of its names.
---@param self kiln.Analysis
---@param tested table<string, true>
local function check_renaming(self, tested)
  for _, name in ipairs(self.renamed) do
    expect(not (tested[name] or self.macros[name] or ATTRIBUTES[name] or name == "defined"))
    expect(not (self.mentions["#"] or self.mentions["##"]))
    for word in pairs(M.FUNCTION_NAMES) do
      expect(not self.mentions[word])
    end
  end
end

--- Leaves out the code that is known to be dead. A probe checks that the language is as assumed.
---@param self kiln.Analysis
---@param defines kiln.MovedDefine[]
local function remove_dead_code(self, defines)
  local is_defined = { __cplusplus = self.is_cpp }
  for _, define in ipairs(defines) do
    is_defined[define.name] = true
  end
  local live = conditionals.resolve(self.tokens, self.prefix_count, is_defined)
  expect(live) ---@cast live -nil
  self.tokens = live
end

---@param self kiln.Analysis
---@param defines kiln.MovedDefine[]
local function analyse(self, defines)
  remove_dead_code(self, defines)
  local words = self.tokens.words
  local found = declarations.read(words, self.is_cpp)
  expect(found and found[1]) ---@cast found -nil
  check_words(self, words)
  for _, define in ipairs(defines) do
    check_words(self, define.words)
    add_definition(self, define.words)
    add(self.fresh, define.name)
  end
  for _, directive in ipairs(self.tokens.directives) do
    if directive.name == "define" then add_definition(self, directive.words) end
    if directive.name == "line" then
      local number, file, extra = unpack(directive.words)
      expect(number and number:find "^%d+$" and (file or '"'):find '^"' and not extra)
    end
  end
  local tested = check_directives(self, found)
  check_declarations(self, found)
  check_renaming(self, tested)
  -- A declaration within a function would name the namespace's entity, and not the global one.
  for at, word in ipairs(words) do
    expect(word ~= "extern" or found.boundaries[at - 1])
  end
end

--- Splits a source into tokens, and finds its prefix. `finish` does the rest of the analysis.
---@param text string
---@param is_cpp boolean
---@return kiln.Analysis?
function M.begin(text, is_cpp)
  local tokens = tokenizer.read(text, is_cpp)
  if not tokens then return nil end
  local self = { text = text, is_cpp = is_cpp, tokens = tokens }
  self.prefix_count = count_prefix(tokens.directives)
  for field in
    ([[mentions definitions macros fresh late early live names tags renamed without_c_linkage
    variables types hooks helpers usings]]):gmatch "%S+"
  do
    self[field] = {}
  end
  return self
end

--- Completes an analysis, and tells whether the source can be in a group.
---@param self kiln.Analysis
---@param defines kiln.MovedDefine[] the macros that the request defines for this source only
---@return boolean
function M.finish(self, defines)
  local is_safe, failure = pcall(analyse, self, defines)
  if not is_safe and failure ~= ALONE then error(failure, 0) end
  return is_safe
end

return M
