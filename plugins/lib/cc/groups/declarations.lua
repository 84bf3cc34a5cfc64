-- Finds what a source declares at its top level, from its tokens and without its headers. It knows
-- only the forms of declaration that a group can keep apart, and gives up at any other.
--
-- A header's macro could make a declaration mean something else. So the identifiers that were taken
-- for types are listed, and the compiler is asked about those and about each declared name.
local is_name = require("kiln.plugins.lib.cc.groups.tokens").is_name
local set_of = require("kiln.plugins.lib.flags").set_of

local M = {}

--- One declared name. Positions are indexes of tokens.
---@class kiln.Declaration
---@field name string
---@field kind "function"|"variable"|"type"|"tag"|"constant"|"namespace"
---@field has table<string, true> the keywords among its specifiers, and "C" for that linkage
---@field types string[] the identifiers among its specifiers
---@field scope kiln.DeclarationScope
---@field first integer where its whole declaration begins
---@field last? integer where a variable's whole declaration ends
---@field parameters? integer where a function's parameters open
---@field body? integer where a function's body opens
---@field is_pointer? boolean whether a variable is known to be a pointer, or an array of them
---@field has_initialiser? boolean
---@field may_be_object? boolean whether a variable may have a destructor; the analysis sets this

---@class kiln.DeclarationScope
---@field is_nested? boolean whether it is within a namespace that has a name
---@field is_internal? boolean whether it is within one that has none
---@field is_c? boolean whether it is within `extern "C" { }`

---@class kiln.Declarations
---@field [integer] kiln.Declaration
---@field words string[] the tokens
---@field closers table<integer, integer> where each bracket closes
---@field is_cpp boolean
---@field boundaries table<integer, true> the numbers of tokens after which a declaration may begin
local Parser = {}
Parser.__index = Parser

M.TYPES = set_of [[
  void char short int long float double signed unsigned bool _Bool _Complex __int128 _Float16 auto
]]
M.QUALIFIERS = set_of [[
  const volatile restrict __restrict __restrict__ static extern inline __inline __inline__ typedef
  constexpr thread_local _Thread_local __thread _Noreturn __extension__ typename * &
]]
M.TAGS = set_of "struct union enum class"
local COMPUTED_TYPES = set_of "decltype typeof __typeof __typeof__ _Atomic"
local ANNOTATIONS = set_of "__attribute__ __attribute alignas _Alignas noexcept"
local ASSERTIONS = set_of "static_assert _Static_assert"
local ENDS_DECLARATOR = set_of ", ; = {"
local ENDS_ITEM = set_of ", ; }"
local ENDS_STATEMENT = set_of ";"
local ENDS_HEAD = set_of "{ ;"
local REFUSED = set_of "operator requires concept template try friend export import module"
local CLOSERS = { ["("] = ")", ["["] = "]", ["{"] = "}" }
local IS_CLOSER = set_of ") ] }"

local UNKNOWN_FORM = {} -- This is raised to give up.

---@param condition any
local function expect(condition)
  if not condition then error(UNKNOWN_FORM) end
end

--- Pairs the brackets among some tokens, or returns nil if they do not balance.
---@param words string[]
---@return table<integer, integer>? closers
function M.pair_brackets(words)
  local closers = {}
  local open = {}
  for i, word in ipairs(words) do
    if CLOSERS[word] then
      open[#open + 1] = i
    elseif IS_CLOSER[word] then
      local opener = table.remove(open)
      if CLOSERS[words[opener]] ~= word then return nil end
      closers[opener] = i
    end
  end
  return not open[1] and closers or nil
end

--- Returns the position after a token, or after the brackets that it opens.
---@param at integer
---@return integer
function Parser:after(at)
  expect(self.words[at])
  return (self.closers[at] or at) + 1
end

--- Finds the next of some tokens that is not within brackets.
---@param at integer
---@param stops table<string, true>
---@return integer
function Parser:seek(at, stops)
  while not stops[self.words[at]] do
    at = self:after(at)
  end
  return at
end

--- Returns the position after a template's parameters or arguments.
---@param at integer the position of "<"
---@return integer
function Parser:after_angles(at)
  local depth = 0
  repeat
    local word = self.words[at]
    expect(self.is_cpp and not ENDS_HEAD[word])
    if word == "<" then depth = depth + 1 end
    if word == ">" then depth = depth - 1 end
    at = self:after(at)
  until depth == 0
  return at
end

--- Returns the position after any attributes and the like.
---@param at integer
---@return integer
function Parser:after_annotations(at)
  local words = self.words
  while ANNOTATIONS[words[at]] or words[at] == "[" and words[at + 1] == "[" do
    at = self:after(words[at + 1] == "(" and at + 1 or at)
  end
  return at
end

--- Records a declared name.
---@param name string
---@param kind string
---@param head table what the names of one declaration share
---@return kiln.Declaration
function Parser:add(name, kind, head)
  expect(is_name(name))
  local declaration = setmetatable({ name = name, kind = kind }, { __index = head })
  self[#self + 1] = declaration
  return declaration
end

---@param at integer the position of an enumeration's "{"
---@param head table
function Parser:enumerators(at, head)
  local words = self.words
  while words[at] ~= "}" and words[at + 1] ~= "}" do
    self:add(words[at + 1], "constant", head)
    expect(ENDS_ITEM[words[at + 2]] or words[at + 2] == "=")
    at = self:seek(at + 2, ENDS_ITEM)
  end
end

--- Reads a structure, union, class or enumeration, whether it is defined or only named.
---@param at integer the position of its keyword
---@param head table
---@return integer after
function Parser:tagged_type(at, head)
  local words = self.words
  local is_enum = words[at] == "enum"
  local is_scoped = is_enum and M.TAGS[words[at + 1]]
  at = self:after_annotations(at + (is_scoped and 2 or 1))
  local tag = is_name(words[at]) and words[at]
  if tag then at = at + 1 end
  if words[at] == "<" then at = self:after_angles(at) end
  expect(words[at] ~= "::")
  if words[at] == ":" or words[at] == "final" then at = self:seek(at, ENDS_HEAD) end
  if tag and ENDS_HEAD[words[at]] then self:add(tag, "tag", head) end
  if words[at] ~= "{" then return at end
  if is_enum and not is_scoped then self:enumerators(at, head) end
  -- The members of an anonymous union would be names at the top level.
  expect(tag or is_enum or not self.is_cpp or words[self:after(at)] ~= ";")
  return self:after(at)
end

--- Records the tags and enumerators that C gives file scope, however deep they are in a
--- declaration.
---@param from integer
---@param to integer
---@param head table
function Parser:nested_tags(from, to, head)
  for at = from, to do
    if M.TAGS[self.words[at]] then self:tagged_type(at, head) end
  end
end

--- Reads specifiers and a declarator, as far as the declared name.
---@param at integer
---@param head table gains the specifiers
---@return integer after
---@return string? name
function Parser:specifiers(at, head)
  local words = self.words
  local name, is_qualified
  while true do
    at = self:after_annotations(at)
    local word = words[at]
    local is_specifier = is_name(word) or M.QUALIFIERS[word]
    if not (is_specifier or word == "::") then break end
    expect(not REFUSED[word])
    if name then table.insert(head.types, name) end
    name = nil
    if M.TAGS[word] then
      head.has.tagged = true
      at = self:tagged_type(at, head)
    elseif COMPUTED_TYPES[word] and words[at + 1] == "(" then
      head.has.tagged = true
      at = self:after(at + 1)
    elseif M.TYPES[word] or M.QUALIFIERS[word] or word == "::" then
      head.has[word] = true
      head.has.basic = head.has.basic or M.TYPES[word]
      at = at + 1
    else
      name = word
      is_qualified = words[at - 1] == "::"
      at = words[at + 1] == "<" and self:after_angles(at + 1) or at + 1
    end
  end
  if words[at] == "(" and words[at + 1] == "*" then
    if name then table.insert(head.types, name) end
    return at, nil
  end
  expect(not name or not is_qualified and (head.has.basic or head.has.tagged or head.types[1]))
  return at, name
end

--- Reads one declarator, with its initialiser or its body.
---@param at integer
---@param head table
---@return integer last the position of the ",", ";" or "}" that ends it
function Parser:declarator(at, head)
  local words = self.words
  local name
  at, name = self:specifiers(at, head)
  if not name and words[at] == ";" then return at end
  local is_function = name and words[at] == "(" and not head.has.typedef
  local is_pointer = not name or words[at - 2] == "*"
  if not name then
    expect(words[at] == "(" and words[at + 1] == "*")
    local inner = at + 1
    while M.QUALIFIERS[words[inner]] do
      inner = inner + 1
    end
    name = words[inner]
    expect(words[inner + 1] == ")" or words[inner + 1] == "[")
  end
  local kind = head.has.typedef and "type" or "variable"
  local declaration = self:add(name, is_function and "function" or kind, head)
  declaration.parameters = is_function and at or nil
  while words[at] == "(" or words[at] == "[" do
    at = self:after_annotations(self:after(at))
  end
  if is_function and words[at] == "->" then at = self:seek(at, ENDS_HEAD) end
  expect(ENDS_DECLARATOR[words[at]])
  if is_function and words[at] == "{" then
    declaration.body = at
    return self.closers[at]
  end
  expect(words[at] ~= "{" or self.is_cpp)
  declaration.is_pointer = is_pointer
  declaration.has_initialiser = not ENDS_ITEM[words[at]]
  return self:seek(at, ENDS_ITEM)
end

--- Reads a declaration of functions, variables or types.
---@param at integer
---@param head table
---@return integer after
function Parser:declaration(at, head)
  local words = self.words
  if words[at] == "extern" and words[at + 1] == '"C"' then
    head.has.C = true
    at = at + 2
  end
  if words[at] == "template" then
    expect(words[at + 1] == "<")
    head.has.template = true
    at = self:after_angles(at + 1)
    if words[at] == "using" then return self:using(at, head) end
  end
  repeat
    at = self:declarator(at, head) + 1
  until words[at - 1] ~= ","
  head.last = at - 1
  if not self.is_cpp then
    local body = words[head.last] == "}" and self[#self].body
    self:nested_tags(head.first, body or head.last, head)
  end
  return at
end

--- Reads an alias, a using-directive or a using-declaration.
---@param at integer the position of "using"
---@param head table
---@return integer after
function Parser:using(at, head)
  local words = self.words
  local last = self:seek(at, ENDS_STATEMENT)
  if words[at + 2] == "=" then
    self:add(words[at + 1], "type", head)
    return last + 1
  end
  expect(not table.concat(words, " ", at, last):find "," and words[at + 1] ~= "enum")
  if words[at + 1] ~= "namespace" then self:add(words[last - 1], "type", head) end
  return last + 1
end

--- Reads a namespace, or an alias of one.
---@param at integer the position of "namespace"
---@param head table
---@return integer after
function Parser:namespace(at, head)
  local scope = setmetatable({}, { __index = head.scope })
  if self.words[at + 1] == "{" then
    scope.is_internal = true
    return self:block(at + 1, scope)
  end
  self:add(self.words[at + 1], "namespace", head)
  if self.words[at + 2] == "=" then return self:seek(at, ENDS_STATEMENT) + 1 end
  expect(self.words[at + 2] == "{")
  scope.is_nested = true
  return self:block(at + 2, scope)
end

--- Reads the declarations within braces.
---@param at integer the position of "{", or 0 for the whole source
---@param scope kiln.DeclarationScope
---@return integer after
function Parser:block(at, scope)
  local words = self.words
  local stop = self.closers[at] or #words + 1
  at = at + 1
  while at < stop do
    self.boundaries[at - 1] = true
    local head = { has = { C = scope.is_c }, types = {}, scope = scope, first = at }
    local word = words[at]
    if word == ";" or ASSERTIONS[word] then
      at = self:seek(at, ENDS_STATEMENT) + 1
    elseif self.is_cpp and word == "namespace" then
      at = self:namespace(at, head)
    elseif self.is_cpp and word == "using" then
      at = self:using(at, head)
    elseif word == "extern" and words[at + 1] == '"C"' and words[at + 2] == "{" then
      at = self:block(at + 2, setmetatable({ is_c = true }, { __index = scope }))
    else
      at = self:declaration(at, head)
    end
  end
  expect(at == stop)
  self.boundaries[stop - 1] = true
  return stop + 1
end

--- Lists what some code declares, or returns nil if any of it has a form that is not known.
---@param words string[] the tokens of the code
---@param is_cpp boolean
---@return kiln.Declarations?
function M.read(words, is_cpp)
  local closers = M.pair_brackets(words)
  if not closers then return nil end
  local parser = { words = words, closers = closers, is_cpp = is_cpp, boundaries = {} }
  local is_read, failure = pcall(Parser.block, setmetatable(parser, Parser), 0, {})
  if not is_read and failure ~= UNKNOWN_FORM then error(failure, 0) end
  return is_read and parser or nil
end

return M
