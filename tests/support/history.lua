-- Random changes to a small project in the current folder, judged by the bare compiler.
local cc = require "support.cc"
local disk = require "support.disk"
local kiln = require "kiln"
local plain = require "kiln.base.plain"
local posix = require "support.posix"
local probe = require "support.probe"
local process = require "support.process"
local store = require "support.store"

local M = {}

-- Each input has one decimal digit of the result.
local SOURCE = [[
#include <outer.h>
#include <linked.h>
#include <release.h>
#include <ambient.h>
#if __has_include(<optional.h>)
#define OPTIONAL 1
#else
#define OPTIONAL 0
#endif
int part(void);
int value(void) {
  int digits[] = {1, INNER, LINKED, RELEASE, AMBIENT, OPTIONAL, FLAG, WRAPPER, part()}, all = 0;
  for (int i = 0; i < 9; i++) all = all * 10 + digits[i];
  return all;
}
]]
local FLAGS = { "-Ifirst", "-Isecond", "-Icurrent", "@options", "-Lfirst", "-Lsecond", "-lpart" }
local DIGITS = 3 -- few, so that histories come back to where they have been

local function at(name)
  return posix.unistd.getcwd() .. "/" .. name
end

local function define(name, macro, digit)
  probe.edit_in_disguise(at(name), ("#define %s %d\n"):format(macro, digit))
end

local function wrapper(path, digit)
  local text = '#!/bin/sh\ngcc -DWRAPPER=%d "$@" || exit\n%s\n'
  disk.write(path, text:format(digit, probe.gate().command))
end

local function archive(path, digit)
  disk.write(path, disk.read(at(digit .. "/libpart.a")))
end

--- A change that removes a file, or has `make` make it.
local function toggles(name, make)
  return function(digit)
    if not os.remove(at(name)) then make(at(name), digit) end
  end
end

local function put_first_on_path(folders)
  posix.stdlib.setenv("PATH", folders .. ":" .. os.getenv "PATH")
end

-- Changes by name. Each takes a digit. These ones set an input, and together make the project.
local EDITS = {
  header = function(digit)
    define("second/inner.h", "INNER", digit)
  end,
  header_link = function(digit)
    probe.link(at(digit .. "/target.h"), at "second/linked.h")
  end,
  folder_link = function(digit)
    probe.link(digit .. "/include", at "current")
  end,
  response_file = function(digit)
    disk.write(at "options", "-DFLAG=" .. digit)
  end,
  variable = function(digit)
    posix.stdlib.setenv("CPATH", at(digit .. "/ambient"))
  end,
  wrapper = function(digit)
    wrapper(at "late/wrapped-cc", digit)
  end,
  library = function(digit)
    archive(at "second/libpart.a", digit)
  end,
}

local CHANGES = {
  shadowing_header = toggles("first/inner.h", function(path, digit)
    probe.define(path, digit, "INNER")
  end),
  shadowing_wrapper = toggles("early/wrapped-cc", wrapper),
  shadowing_library = toggles("first/libpart.a", archive),
  optional_header = toggles("first/optional.h", function(path)
    disk.write(path, "")
  end),
  broken_header = toggles("first/outer.h", function(path)
    disk.write(path, "#include <missing.h>\n")
  end),
}
for name, edit in pairs(EDITS) do
  CHANGES[name] = edit
end

local function shell(command)
  return function()
    process.run { "sh", "-c", command }
  end
end

local HARMLESS = {
  touch_everything = shell "touch options */*.h */*.a */wrapped-cc",
  header_copied = shell "cp second/inner.h copy && mv copy second/inner.h",
  folder_copied = shell "cp -a second copy && rm -r second && mv copy second",
  make_a_link_anew = shell 'ln -sfn "$(readlink current)" current',
  edit_and_undo = shell "cp second/inner.h old; : > second/inner.h; cp old second/inner.h",
  add_neighbours = shell "mktemp -p first; mktemp -p second; mktemp -p early",
}

-- These are harmless too, except to a script under kiln-cc, which may read any variable.
local HARMLESS_VARIABLES = {
  lengthen_path = function(digit)
    put_first_on_path(at(tostring(digit)))
  end,
  move_house = function(digit)
    posix.stdlib.setenv("HOME", at(tostring(digit)))
  end,
  set_another_variable = function(digit)
    posix.stdlib.setenv("UNRELATED", tostring(digit))
  end,
}

local function set_up()
  for digit = 1, DIGITS do
    probe.define(at(digit .. "/target.h"), digit, "LINKED")
    probe.define(at(digit .. "/include/release.h"), digit, "RELEASE")
    probe.define(at(digit .. "/ambient/ambient.h"), digit, "AMBIENT")
    probe.library(at(digit .. "/libpart.a"), ("int part(void) { return %d; }"):format(digit))
  end
  disk.write(at "second/outer.h", "#include <inner.h>\n")
  disk.write(at "second/inner.h", "")
  disk.write(
    at "main.c",
    SOURCE .. 'int printf(const char *, ...);\nint main(void) { printf("%d", value()); }'
  )
  disk.make_folder(at "first")
  disk.make_folder(at "early")
  put_first_on_path(at "early" .. ":" .. at "late")
  for _, edit in pairs(EDITS) do
    edit(1)
  end
end

-- This compiles and links with the command that its arguments make up, and runs the program.
local BUILD = ('"$@" -c main.c FLAGS && "$@" main.o -o main FLAGS && exec ./main'):gsub(
  "FLAGS",
  table.concat(FLAGS, " ")
)

---@param command string[]
local function start_build(command)
  return process.start { "sh", "-c", BUILD, "sh", unpack(command) }
end

local function result_of(build)
  return build:wait().status == 0 and build.stdout or "refused"
end

function M.submit()
  local functions = { value = "int (void)" }
  return kiln.submit(
    "c",
    { source = SOURCE, flags = FLAGS, compiler = "wrapped-cc", functions = functions }
  )
end

function M.report(future)
  local artifact, failure = future:try()
  if artifact then return artifact:load().value() .. " " .. artifact.outcome end
  return failure.kind == "compile" and "refused -" or error(failure)
end

-- The ways to ask. Each returns functions for whether there is an answer, and for the answer.
local function ask_here()
  local future = M.submit()
  return function()
    return future:ready()
  end, function()
    return M.report(future)
  end
end

local function ask_anew()
  local script = 'local history = require "support.history" print(history.report(history.submit()))'
  local child = process.start { disk.kiln, "run", disk.write(at "ask.lua", script) }
  return function()
    return child:has_ended()
  end, function()
    return child:output()
  end
end

--- The outputs of the last build, which was a bare one, are left in place half of the time. A
--- script may act on what it finds there, so that is no harmless change for one.
local function ask_launcher(history)
  local must_be_alike = history.client == "script" and history.twin
  if must_be_alike or math.random(2) == 1 then process.run { "rm", "-f", "main", "main.o" } end
  store.report("stats", "--zero")
  local build = start_build { cc.program, unpack(history.compiler) }
  return function()
    return build:has_ended()
  end, function()
    local result, counted = result_of(build), store.report "stats"
    if result == "refused" then return "refused -" end
    return result .. (counted.hits == 2 and " cached" or " compiled")
  end
end

local History = {}
History.__index = History

function History:apply(changes, name)
  local digit = math.random(DIGITS)
  table.insert(self.log, ("%s (%d)"):format(name, digit))
  changes[name](digit)
end

--- Deals changes like cards, so that a short history has them all.
function History:deal(changes)
  local deck = self.decks[changes] or {}
  self.decks[changes] = deck
  for _, name in ipairs(deck[1] and {} or plain.sorted_keys(changes)) do
    table.insert(deck, math.random(#deck + 1), name)
  end
  self:apply(changes, table.remove(deck))
end

function History:check(must_hit)
  if math.random(2) == 1 then probe.age() end
  local result, outcome = select(2, self:ask())():match "(%S+) (%S+)"
  local expected = result_of(start_build(self.compiler))
  table.insert(self.log, ("  kiln: %s %s; bare: %s"):format(result, outcome, expected))
  if result ~= expected or (must_hit and outcome == "compiled") then
    error(("seed %d went wrong:\n%s"):format(self.seed, table.concat(self.log, "\n")), 0)
  end
  return result
end

--- Makes a change after the compiler has read its inputs, if it runs, and before it ends.
function History:race()
  local gate = probe.gate():shut()
  local is_answered, answer = self:ask()
  process.eventually(function()
    return is_answered() or gate:is_reached()
  end)
  table.insert(self.log, "during a compile:")
  self:deal(CHANGES)
  gate:open()
  answer()
end

function History:step()
  self:deal(CHANGES)
  if math.random(3) == 1 then self:race() end
  if self:check() == "refused" then
    self:apply(CHANGES, "broken_header")
    self:check()
  end
  for _ = 1, self.twin and 2 or 0 do
    self:deal(self.harmless)
    self:check(true)
  end
end

--- Raises an error, with the history, at the first wrong result; with `twin`, at the first needless
--- miss too. The `client` is the library in this process ("here") or in a new one each time
--- ("anew"), or kiln-cc in front of the wrapper ("script") or of the compiler itself ("compiler").
---@param options { seed: integer, steps: integer, client: string, twin: boolean }
function M.run(options)
  local history = setmetatable({ seed = options.seed, log = {}, decks = {} }, History)
  local client = options.client
  history.client = client
  history.twin = options.twin
  history.ask = ({ here = ask_here, anew = ask_anew })[client] or ask_launcher
  history.compiler = client == "compiler" and { "gcc", "-DWRAPPER=0" } or { "wrapped-cc" }
  history.harmless = {}
  for _, changes in ipairs { HARMLESS, client ~= "script" and HARMLESS_VARIABLES or nil } do
    for name, change in pairs(changes) do
      history.harmless[name] = change
    end
  end
  math.randomseed(options.seed)
  set_up()
  history:check()
  for _ = 1, options.steps do
    history:step()
  end
end

return M
