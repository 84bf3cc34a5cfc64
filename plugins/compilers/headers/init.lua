-- Gives kiln-cc's compiles precompiled headers. builder.lua builds one in the background, once the
-- sources that begin with its includes have taken long enough.
--
-- The shortcut compiles the untouched source with the header in front of it. At the same time it
-- preprocesses the caller's own command, which serves three ends. The preprocessor writes the real
-- depfile. It touches every path that the real command would, so the entry's manifest is complete.
-- And its output proves that the includes mean here, token for token and macro for macro, what they
-- meant when the header was built.
local compiles = require "kiln.plugins.compilers.headers.compiles"
local kiln = require "kiln"
local ledgers = require "kiln.plugins.compilers.headers.ledgers"
local precompiled = require "kiln.plugins.lib.cc.precompiled"
local prefix = require "kiln.plugins.lib.source.prefix"
local preprocessed = require "kiln.plugins.compilers.headers.preprocessed"
local syntax = require "kiln.plugins.lib.flags.syntax"

local M = {}

local HEADER = precompiled.HEADER
local BUILDER = "kiln.plugins.compilers.headers.builder"
local SHELL = "/bin/sh"
local SECONDS_MIN = 0.3 -- No header could pay for a compile that is quicker.
-- A header gains a credit for each result that is used, and loses one for each that is thrown away,
-- as after a warning. At the lower bound it is no longer offered.
local CREDIT_MIN, CREDIT_MAX = -4, 16

--- Lists a compile's macros, each as one word.
---@param compile kiln.Compile
---@return string[]
local function macros_of(compile)
  local words = {}
  for _, flag in ipairs(compile.flags) do
    if flag.name == "-D" or flag.name == "-U" then
      table.insert(words, flag.name .. flag.operand)
    end
  end
  return words
end

--- A precompiled header that a compile can use.
---@class kiln.FoundHeader
---@field artifact kiln.Artifact
---@field name string its ledger's name
---@field length integer how many includes it has
---@field left_out string[] the compile's macros that it was built without

--- Finds the longest valid header for a compile.
---@param compile kiln.Compile
---@param names string[]
---@return kiln.FoundHeader?
local function find_header(compile, names)
  local macros = macros_of(compile)
  for length = #names, 1, -1 do
    local name = names[length]
    local ledger = ledgers.read(name)
    local kept, left_out = ledgers.split_macros(macros, ledger.unmentioned)
    local key = ledger.credit > CREDIT_MIN and kiln.store.get(ledgers.header_name(name, kept))
    local artifact = key and kiln.find(key)
    if artifact then
      return { artifact = artifact, name = name, length = length, left_out = left_out }
    end
  end
  return nil
end

--- Writes lists of words as a command for a shell, with every word quoted.
---@param ... string[]
---@return string
local function command_line(...)
  local quoted = {}
  for _, words in ipairs { ... } do
    for _, word in ipairs(words) do
      table.insert(quoted, "'" .. word:gsub("'", "'\\''") .. "'")
    end
  end
  return table.concat(quoted, " ")
end

--- Gives the shell script that preprocesses and compiles side by side. It fails if either does, and
--- makes the file "compiled" if the compiler has written the object.
---@param compile kiln.Compile
---@param header kiln.FoundHeader
---@param scratch string
---@return string
local function script_for(compile, header, scratch)
  local command = { compile.compiler, unpack(syntax.words(compile.flags)) }
  -- With -fpch-preprocess the text shows if the real command would use a header of the caller's.
  local to_text = { "-E", "-dD", "-fpch-preprocess", compile.source, "-o", scratch .. "/source.i" }
  local to_object = { "-c", compile.source, "-o", compile.object, "-MD", "-MF", scratch .. "/read" }
  -- For `-include NAME`, gcc uses NAME.gch. NAME itself is absent, so it cannot fall back.
  -- The lookup has just hashed the large output, and asking for its path would do so again.
  local path = header.artifact:path(HEADER .. ".flags"):gsub("%.flags$", "")
  return ("%s & %s && : >%s; compiled=$?; wait $! && exit $compiled"):format(
    command_line(command, compile.depfile_flags, to_text),
    command_line(command, { "-include", path }, to_object),
    command_line { scratch .. "/compiled" }
  )
end

--- Says whether the compiler read each file that comes after the header. Under a precompiled
--- header, gcc skips any copy of a file that had `#pragma once`.
---@param rest string what the preprocessor printed after the header's part
---@param depfile string the compiler's
---@return boolean
local function has_read_all(rest, depfile)
  local read = depfile:gsub("\\ ", " "):gsub("\n", " ")
  for path in pairs(preprocessed.files(rest)) do
    if not read:find(" " .. path:gsub("^%./+", "") .. " ", 1, true) then return false end
  end
  return true
end

--- Says whether the source meant with the header what it means without.
---@param compile kiln.Compile
---@param header kiln.FoundHeader
---@param scratch string
---@return boolean
local function is_equivalent(compile, header, scratch)
  local text = kiln.files.read(scratch .. "/source.i")
  local _, breaks = compile.text:sub(1, compile.includes[header.length].to):gsub("\n", "")
  local included, to = preprocessed.between(preprocessed.inclusions(text), 1, breaks + 1)
  local twice = preprocessed.inclusions(header.artifact:read "twice.i")
  if included ~= preprocessed.between(twice, 1, header.length) then return false end
  for _, macro in ipairs(header.left_out) do
    if included:find("#undef " .. macro .. "\n", 1, true) then return false end
  end
  return has_read_all(text:sub(to), kiln.files.read(scratch .. "/read"))
end

---@param compile kiln.Compile
---@param header kiln.FoundHeader
---@return kiln.CommandShortcut
local function shortcut_with(compile, header)
  local shortcut = { launcher = SHELL }
  function shortcut.argv(scratch)
    return { SHELL, "-c", script_for(compile, header, scratch) }
  end
  function shortcut.conclude(scratch, has_succeeded)
    local has_read, is_same = pcall(is_equivalent, compile, header, scratch)
    local is_right = has_succeeded and has_read and is_same
    if not is_right and kiln.files.kind(scratch .. "/compiled") then os.remove(compile.object) end
    ledgers.update(header.name, function(ledger)
      ledger.credit = math.min(ledger.credit + (is_right and 1 or -1), CREDIT_MAX)
    end)
    return is_right
  end
  return shortcut
end

--- Enters a compile that had no header in its ledgers. If any header is then worth building, it
--- gives the command that builds the longest of them.
---@param compile kiln.Compile
---@param names string[]
---@param seconds number
---@return string[]?
local function note_compile(compile, names, seconds)
  local threshold = kiln.config.precompile_after
  if seconds < math.min(SECONDS_MIN, threshold) then return nil end
  local request ---@type kiln.HeaderRequest?
  for length, name in ipairs(names) do
    ledgers.update(name, function(ledger)
      ledger.seconds = ledger.seconds + seconds
      ledger.compiles = ledger.compiles + 1
      if ledger.seconds < math.max(threshold, ledger.due) then return end
      request = {
        includes = { unpack(compile.includes, 1, length) },
        names = { unpack(names, 1, length) },
        context = compile.context,
        macros = macros_of(compile),
        usual_seconds = ledger.seconds / ledger.compiles,
      }
      -- Each try that comes to nothing doubles the wait for the next.
      ledger.due = threshold > 0 and 2 * ledger.seconds or 0
      ledger.seconds = 0
      ledger.compiles = 0
    end)
  end
  if not request then return nil end
  local builder = assert(package.searchpath(BUILDER, package.path))
  return { kiln.program, "run", builder, kiln.util.json.encode(request, { keep_bytes = true }) }
end

--- Says how a header could make an invocation quicker, now or later.
---@param invocation kiln.Invocation
---@return kiln.ShortcutOffer?
function M.offer(invocation)
  local compile = compiles.of(invocation)
  if not compile then return nil end
  local names = prefix.names(compile.includes, compile.context)
  local header = find_header(compile, names)
  if header then return { shortcut = shortcut_with(compile, header) } end
  return {
    preparation = function(seconds)
      return note_compile(compile, names, seconds)
    end,
  }
end

return M
