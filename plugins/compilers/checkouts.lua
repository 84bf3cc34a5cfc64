-- Says when a command of gcc, clang or ar may take the result that another checkout built.
--
-- kiln-cc searches the outputs for the checkout's path, and so finds only literal copies of it.
-- This file rules out the other ways for the path to affect a result. Every flag must be known.
-- Every output must be a depfile, or an object or library that is not compressed. And where
-- __FILE__ could give the path, which a program can measure or an optimiser can break up, the
-- preprocessor must show that nothing uses it.
local depfiles = require "kiln.plugins.compilers.depfiles"
local options = require "kiln.plugins.compilers.options"
local paths = require "kiln.plugins.lib.flags.paths"
local programs = require "kiln.plugins.compilers.programs"
local stages = require "kiln.plugins.lib.flags.stages"
local syntax = require "kiln.plugins.lib.flags.syntax"

local M = {}

local set_of = syntax.set_of

local SOURCE_SUFFIXES = set_of "c cc cp cpp cxx c++ C CPP s S sx"
local LANGUAGES = set_of "c c++ assembler assembler-with-cpp none"
local OUTPUT_FLAGS = set_of "-c -o -MD -MMD -MP -MF -MT -MQ"
local SYSTEM_FOLDER_FLAGS = set_of "-isystem -idirafter -isysroot --sysroot"
local SEARCH_VARIABLES = { "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH" }
-- With these options a tool lays paths out in columns, or makes symbols of them.
local RECASTS_PATHS = {
  assembler = { ",%-a", ",%-%-?MD" },
  linker = { ",%-M,", ",%-%-?Map", "print%-map", "binary," },
}
local SHF_COMPRESSED = 0x800

--- What lets a command's result be shared.
---@class kiln.CommandCheckout
---@field folder string the checkout, which contains the current folder
---@field salt string what else must be the same in two checkouts
---@field proof? string[] a command that succeeds only if the result does not use the folder's path
---@field wraps_messages? boolean whether the length of a path may move the breaks in messages
---@field allows? fun(run: kiln.Run): boolean says whether what a run read lets it be shared
---@field move_file fun(content: string, move: fun(text: string): string?): string?
---Gives an output as it would be in the other checkout, or nil. `move` rewrites a text's paths.

-- ---- Finding the folder ----

--- Returns the deepest folder that has both the current folder and a path in it.
---@param cwd string
---@param path string
---@return string
local function common_folder(cwd, path)
  local folder = cwd
  if path:find "^/" then
    while not paths.is_within(path, folder) do
      folder = folder:match "^(.*)/"
    end
    if folder ~= cwd then return folder end
    path = path:sub(#cwd + 2)
  end
  while path:find "^%.%./" and folder ~= "" do
    folder = folder:match "^(.*)/"
    path = path:sub(#"../" + 1)
  end
  return folder
end

---@param folder string
---@return string? root the nearest folder at or above it that git manages
local function repository_of(folder)
  while folder ~= "" do
    local file = io.open(folder .. "/.git")
    if file then
      file:close()
      return folder
    end
    folder = folder:match "^(.*)/"
  end
  return nil
end

--- Returns the highest folder to which search folders may widen a checkout.
---@param cwd string
---@param has_absolute_input boolean whether an argument names a file in `cwd` by its absolute path
---@return string
local function widest_folder(cwd, has_absolute_input)
  local repository = repository_of(cwd)
  if repository then return repository end
  return has_absolute_input and cwd:match "^(.*)/" or cwd
end

--- Guesses a command's checkout: the folder that has the current one, the sources and the objects.
--- It is widened to what a prefix map names, or else to take in the search folders that are in the
--- same repository, or beside the current folder. A wrong guess costs only a cache miss.
---@param cwd string
---@param flags kiln.Flag[]
---@return string
local function guess_folder(cwd, flags)
  local folder = cwd
  local has_absolute_input = false
  for _, flag in ipairs(flags) do
    if flag.name == "" and not flag.operand:find "/lib[^/]*%.[as]o?[.%d]*$" then
      local common = common_folder(cwd, flag.operand)
      if common ~= "" and #common < #folder then folder = common end
      has_absolute_input = has_absolute_input or paths.is_within(flag.operand, cwd)
    end
  end
  local mapped = paths.mapped_folder(flags, folder)
  if mapped then return mapped end
  local limit ---@type string?
  for _, flag in ipairs(flags) do
    local is_path = flag.kind == "folder" or flag.kind == "file"
    local common = is_path and flag.operand:find "^/" and common_folder(cwd, flag.operand) or ""
    if common ~= "" and #common < #folder then
      limit = limit or widest_folder(cwd, has_absolute_input)
      if #common >= #limit then folder = common end
    end
  end
  return folder
end

-- ---- Judging the flags ----

--- Parses a driver's arguments. It gives nil for a response file that is a pipe, or names another.
---@param argv string[]
---@return kiln.Flag[]?
local function parse(argv)
  local words = {}
  for i = 2, #argv do
    local name = argv[i]:match "^@(.+)"
    if name and not options.is_rereadable(name) then return nil end
    for _, word in ipairs(name and syntax.split(options.read(name)) or { argv[i] }) do
      if word:find "^@" or word:find ",@" then return nil end
      table.insert(words, word)
    end
  end
  return syntax.parse(words, "driver")
end

---@param flag kiln.Flag
---@return boolean
local function is_source(flag)
  return flag.name == "" and SOURCE_SUFFIXES[flag.operand:match "%.([^./]*)$"] ~= nil
end

--- Says whether a flag can put a path into an output only as it is.
---@param flag kiln.Flag
---@return boolean
local function is_plain(flag)
  if flag.kind and not flag.operand then return false end
  if flag.name == "-x" then return LANGUAGES[flag.operand] ~= nil end
  if flag.name:find "^%-flto" then return false end
  for _, pattern in ipairs(RECASTS_PATHS[flag.kind] or {}) do
    if ("," .. flag.operand .. ","):find(pattern) then return false end
  end
  -- A compiler wraps a depfile's target as one word, even if it has spaces.
  if flag.name:find "^%-M[TQ]" and flag.operand:find "%s" then return false end
  return OUTPUT_FLAGS[flag.name] or is_source(flag) or stages.of(flag) ~= nil
end

--- Says whether a prefix map could hide the folder's path. A map works on texts. If it took away
--- only a part of the folder's path, or matched the start of a neighbour's, the rest would stay in
--- the result and not be recognised.
---@param folder string
---@param flags kiln.Flag[]
---@return boolean
local function maps_part_of_path(folder, flags)
  local has_map = false
  for _, flag in ipairs(flags) do
    local old = flag.name:find "%-prefix%-map=$" and flag.operand:match "^[^=]*"
    if old and #old < #folder and folder:sub(1, #old) == old then return true end
    if old then has_map = true end
  end
  local text = table.concat(syntax.words(flags), "\n")
  return has_map and text:find(folder:gsub("%p", "%%%0") .. "[^/=\n]") ~= nil
end

--- Says whether the preprocessor may reach a file by way of the folder's path.
---@param folder string
---@param flags kiln.Flag[]
---@param variables table<string, string>
---@return boolean
local function may_see_path(folder, flags, variables)
  local words = {}
  for _, name in ipairs(SEARCH_VARIABLES) do
    table.insert(words, variables[name])
  end
  for _, flag in ipairs(flags) do
    local is_sought = stages.of(flag) == "preprocess" or is_source(flag)
    if is_sought and flag.operand then table.insert(words, flag.operand) end
  end
  return table.concat(words, "\n"):find(folder, 1, true) ~= nil
end

--- gcc names a system header by its real path if that is the shorter. So a relative folder of
--- system headers may or may not put the checkout's path in __FILE__, depending on that path's
--- length.
---@param flags kiln.Flag[]
---@param variables table<string, string>
---@return boolean
local function has_relative_system_folder(flags, variables)
  for _, flag in ipairs(flags) do
    if SYSTEM_FOLDER_FLAGS[flag.name] and not flag.operand:find "^/" then return true end
  end
  local lists = (":%s:%s"):format(
    variables.C_INCLUDE_PATH or "/",
    variables.CPLUS_INCLUDE_PATH or "/"
  )
  return lists:find ":[^/:]" ~= nil
end

--- A pragma can make a system header of any file, and so of the files that it includes from its own
--- folder. This returns a test that a run read no such pragma in any file that a relative path can
--- reach.
---@param cwd string
---@param flags kiln.Flag[]
---@return (fun(run: kiln.Run): boolean)? test nil if no path is relative
local function pragma_test(cwd, flags)
  local top ---@type string?
  for _, flag in ipairs(flags) do
    local is_path = is_source(flag) or stages.of(flag) == "preprocess" and flag.name:find "^%-[Ii]"
    if is_path and flag.operand:find "^[^/]" then
      local common = common_folder(cwd, flag.operand)
      if not top or #common < #top then top = common end
    end
  end
  if not top then return nil end
  return function(run)
    for _, path in ipairs(run.reads) do
      local text = paths.is_within(path, top) and options.read(path) or ""
      if text:find("system_header", 1, true) then return false end
    end
    return true
  end
end

--- Gives the command that preprocesses the sources, and fails if they use the checkout's path.
---@param program string
---@param flags kiln.Flag[]
---@param forbids string[] the flags that make the preprocessor fail
---@return string[]
local function proof_of(program, flags, forbids)
  local argv = { program }
  for _, flag in ipairs(flags) do
    if not OUTPUT_FLAGS[flag.name] then table.move(flag.words, 1, #flag.words, #argv + 1, argv) end
  end
  table.move(forbids, 1, #forbids, #argv + 1, argv)
  table.insert(argv, "-o/dev/null")
  return argv
end

-- ---- Judging the outputs ----

--- Says whether an ELF file may have a compressed section.
---@param content string
---@return boolean
local function may_be_compressed(content)
  local function has(text)
    return content:find(text, 1, true) ~= nil
  end
  if has ".zdebug_" or has ".gnu.lto_" then return true end
  if not has ".debug_" then return false end
  local elf = require "kiln.plugins.lib.elf"
  local header = content:sub(1, #elf.MAGIC) == elf.MAGIC and elf.decode(content, elf.HEADER, 0)
  if not header or header.shnum == 0 then return true end
  for i = 0, header.shnum - 1 do
    local section = elf.decode(content, elf.SECTION, tonumber(header.shoff) + i * header.shentsize)
    if not section or bit.band(section.flags, SHF_COMPRESSED) ~= 0 then return true end
  end
  return false
end

--- A static library only copies its inputs, unless it is thin, in which case it has their paths.
---@param content string
---@return string?
local function move_archive(content)
  return content:find "^!<arch>\n" and content or nil
end

--- The linker's own depfile has one path on each line, so nothing in it is wrapped.
---@param compiler "gcc"|"clang"
---@param is_link boolean
---@return fun(content: string, move: fun(text: string): string?): string?
local function mover_of(compiler, is_link)
  return function(content, move)
    if content:find "^\127ELF" then return not may_be_compressed(content) and content or nil end
    if content:find("\0", 1, true) or not content:find "^[^:=(]*:%s" then return nil end
    if is_link then return move(content) end
    return depfiles.move(content, compiler, move)
  end
end

---@param invocation kiln.Invocation
---@param compiler "gcc"|"clang"
---@param has_terminal boolean
---@return kiln.CommandCheckout?
local function of_compiler(invocation, compiler, has_terminal)
  local variables = invocation.variables
  local flags = not variables.CCC_OVERRIDE_OPTIONS and parse(invocation.argv)
  if not flags then return nil end
  local has_sources = false
  local wraps_messages = compiler == "clang" and has_terminal
  for _, flag in ipairs(flags) do
    if not is_plain(flag) then return nil end
    has_sources = has_sources or is_source(flag) or flag.name == "-x"
    wraps_messages = wraps_messages or flag.name == "-fmessage-length=" and flag.operand ~= "0"
  end
  local text = table.concat(syntax.words(flags), " ")
  if has_sources and text:find("-dependency-file", 1, true) then return nil end
  local folder = guess_folder(invocation.folder, flags)
  if paths.is_data(folder, flags) or maps_part_of_path(folder, flags) then return nil end
  local depends_on_length = has_relative_system_folder(flags, variables)
  local is_mapped = paths.mapped_folder(flags, folder) == folder
  local needs_proof = has_sources
    and (compiler == "clang" or not is_mapped)
    and (depends_on_length or may_see_path(folder, flags, variables))
  local may_shorten = compiler == "gcc" and has_sources and not depends_on_length
  local forbids = is_mapped and paths.FORBIDS_SIGNATURES or paths.FORBIDS_PATHS
  return {
    folder = folder,
    salt = depends_on_length and tostring(#folder) or "",
    proof = needs_proof and proof_of(invocation.argv[1], flags, forbids) or nil,
    allows = may_shorten and pragma_test(invocation.folder, flags) or nil,
    wraps_messages = wraps_messages,
    move_file = mover_of(compiler, not has_sources),
  }
end

--- Gives a command's checkout, or nil if its result is not to be shared.
---@param invocation kiln.Invocation
---@param program string the real path of the program that it runs
---@param has_terminal boolean whether it prints to a terminal
---@return kiln.CommandCheckout?
function M.of(invocation, program, has_terminal)
  local kind = programs.kind_by_name(program)
  if kind == "gcc" or kind == "clang" then return of_compiler(invocation, kind, has_terminal) end
  if not programs.ARCHIVERS[kind] then return nil end
  local inputs = {}
  for i = 2, #invocation.argv do
    table.insert(inputs, { name = "", operand = invocation.argv[i], words = {} })
  end
  return { folder = guess_folder(invocation.folder, inputs), salt = "", move_file = move_archive }
end

return M
