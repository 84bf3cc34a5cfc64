-- Detects a source that expands __DATE__, __TIME__ or __TIMESTAMP__, in steps that call a compiler
-- as a library. Such a result is delivered but not cached. The compiler itself reveals whether it
-- expanded a macro, so a mention in a comment does not count.
local results = require "kiln.plugins.lib.results"

local M = {}

local MACROS = { "__DATE__", "__TIME__", "__TIMESTAMP__" }
local REASON = "it uses __DATE__, __TIME__ or __TIMESTAMP__"
local LISTING = "kiln-references"
local CHUNK = 2 ^ 16

-- A call with one argument too many is an error wherever it is expanded. Unlike -Wdate-time, that
-- error cannot be silenced by -w, a pragma or a system header.
local TRAP = "kiln_clock_trap_"
local TRAPS = ([[
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Weverything"
#define @()
#undef __DATE__
#undef __TIME__
#undef __TIMESTAMP__
#define __DATE__ @(0)
#define __TIME__ @(0)
#define __TIMESTAMP__ @(0)
#pragma clang diagnostic pop
#line 1
]]):gsub("@", TRAP)

--- Compiles with a compiler that is built on clang. The first attempt makes the macros errors, and
--- only if that fails is the source compiled as it is.
---@generic Program
---@param source string
---@param compile fun(source: string): Program?, string gives the program, or nil, and the log
---@return Program?
---@return string log
function M.compile_with_clang(source, compile)
  local program, trapped_log = compile(TRAPS .. source)
  if program then return program, trapped_log end
  local log
  program, log = compile(source)
  if program or trapped_log:find(TRAP, 1, true) then results.forbid_keeping(REASON) end
  return program, log
end

--- Tells whether NVRTC's listing of references has one of the macros.
---@param listing file*
---@return boolean
local function lists_macro(listing)
  for chunk, rest_of_line in listing:lines(CHUNK, "*l") do
    local lines = chunk .. (rest_of_line or "")
    for _, macro in ipairs(MACROS) do
      if lines:find("\t" .. macro .. "\t", 1, true) then return true end
    end
  end
  return false
end

-- A source can expand one of the macros only if it reads a header, or has a word from which the
-- macro's name can be pasted: a prefix of that name, or the name without its underscores.
local TELLING_WORDS = { import = true }
for _, macro in ipairs(MACROS) do
  TELLING_WORDS[macro:sub(3, -3)] = true
  for length = 1, #macro do
    TELLING_WORDS[macro:sub(1, length)] = true
  end
end

---@param text string
---@return boolean
local function has_telling_word(text)
  for word in text:gmatch "[%w_]+" do
    if TELLING_WORDS[word] or word:find("include", 1, true) == 1 then return true end
  end
  return false
end

--- Tells whether a source could expand one of the macros, by naming it, by pasting it together or
--- in a header. One that could not needs no listing, which adds a tenth to a small compile.
---@param text string the source, with any macros that options define
---@return boolean
function M.may_expand(text)
  if text:find("??/", 1, true) or has_telling_word(text) then return true end
  return text:find("\\", 1, true) ~= nil and has_telling_word((text:gsub("\\%s+", "")))
end

--- Compiles with NVRTC, which lets nothing redefine the macros and has no warning for them. Its
--- front end can list each reference to a name, as a line with the name between tabs. A precompiled
--- header needs no listing, because NVRTC precompiles nothing that expands the macros.
---@generic Program
---@param options string[]
---@param compile fun(options: string[]): Program?, string gives the program, or nil, and the log
---@return Program?
---@return string log
function M.compile_with_nvrtc(options, compile)
  local with_listing = { unpack(options) }
  table.insert(with_listing, "-Xcudafe=--xref=" .. LISTING)
  local program, log = compile(with_listing)
  local listing = io.open(LISTING, "rb")
  if listing then
    if lists_macro(listing) then results.forbid_keeping(REASON) end
    listing:close()
    return program, log
  end
  program, log = compile(options)
  if program then results.forbid_keeping "this NVRTC cannot say whether __TIME__ was used" end
  return program, log
end

return M
