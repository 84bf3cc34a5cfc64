-- Compiles and links without the compiler's driver, as the fast path of a small C or C++ build.
--
-- A driver such as gcc only works out the commands of the compiler proper, the assembler and the
-- linker, and those are the same for every source. So the driver is asked for them once, by a
-- "probe" (driver.sh), and later builds run them directly.
--
-- Most of a small kernel's link goes on reading libc and its like, of which it uses nothing. So the
-- link is tried with no libraries first, where the probe has shown that they leave no trace.
local flag_reader = require "kiln.plugins.lib.flags"
local kiln = require "kiln"
local stages = require "kiln.plugins.lib.flags.stages"
local units = require "kiln.plugins.lib.cc.units"

local M = {}

--- The object that the steps of `link` read.
M.OBJECT = "kiln-object.o"

-- The probe writes these commands, with one word on each line. It leaves a file empty if the
-- command would not do just what the driver does.
local COMPILE = "kiln-compile"
local ASSEMBLE = "kiln-assemble"
local LINK = "kiln-link"
local LINK_ALONE = "kiln-link-alone" -- with no libraries, and no undefined symbols allowed

local SYMBOLS = "kiln-symbols"
local ALLOWED = ".allowed" -- A link's file with this suffix is empty unless the link suits OBJECT.

-- This awk program reads the object's symbols, and copies the commands that suit it. The linker
-- gives its warnings about weak references only when the driver has loaded its plugin. A common
-- symbol would not fail a link with no libraries, and yet a library may have a say in it. If all of
-- the object is linked, any undefined symbol would fail that link, so it is not tried.
local CHOOSE_LINKS = [[
function allow(file, is_allowed,    word) {
  printf "" > (file suffix)
  while (is_allowed && (getline word < file) > 0) print word > (file suffix)
}
/ WEAK .* UND / { is_weak = 1 }
/ COM / || (is_whole && / UND [^ ]/ && $NF != "_GLOBAL_OFFSET_TABLE_") { uses_library = 1 }
END { allow(link, !is_weak); allow(link_alone, !is_weak && !uses_library) }
]]

-- The driver tells the compiler and the linker about offloading through their environment.
local MAY_OFFLOAD = flag_reader.set_of "-fopenmp -fopenmp="

-- The probe costs about as much as it saves in this many builds.
local MISSES_TO_PAY = 4
local COMMANDS_MAX = 1000 -- how many commands have their misses counted

local scripts ---@type table<string, string>? the probe's files, once they have been read
local misses = {} ---@type table<string, integer> how many builds each command has had
local command_count = 0

--- Tells whether a unit makes a library from its source alone, by a compiler with no launcher, and
--- with flags that only the compiler proper acts on.
---@param unit kiln.Unit
---@return boolean
local function is_simple(unit)
  local request = unit.request
  if request.output ~= "shared" or request.openmp then return false end
  if request.libs or request.lib_dirs or request.objects then return false end
  if #unit.compiler - #unit.own_flags.list > 1 then return false end
  for _, flags in ipairs { unit.own_flags, unit.flags } do
    for _, flag in ipairs(flags.driver) do
      local stage = stages.of(flag)
      local is_for_compiler = stage == "preprocess" or stage == "compile"
      if not is_for_compiler or MAY_OFFLOAD[flag.name] then return false end
    end
  end
  return true
end

--- Gives the parts of a plan that probes a unit's driver. Its step needs a file with the name of
--- the unit's source, and does not read it.
---@param unit kiln.Unit
---@return kiln.Plan
local function probe(unit)
  scripts = scripts
    or {
      ["kiln-driver.sh"] = kiln.files.read(kiln.plugin_file "lib/cc/driver.sh"),
      ["kiln-driver.awk"] = kiln.files.read(kiln.plugin_file "lib/cc/driver.awk"),
    }
  local files = {}
  for name, text in pairs(scripts) do
    files[name] = text
  end
  local command = units.step(unit)
  command.depfile = nil
  return {
    files = files,
    steps = { { "sh", "kiln-driver.sh", unit.source, unit.outputs[1], command } },
    outputs = { COMPILE, ASSEMBLE, LINK, LINK_ALONE },
  }
end

--- Gives the steps that decide which ways to link suit OBJECT.
---@param is_whole boolean false if a link may discard some of the object
---@return kiln.Step list_symbols
---@return kiln.Step choose
local function choosing_steps(is_whole)
  local variables = {
    { "-v", "link=" .. LINK, "-v", "link_alone=" .. LINK_ALONE, "-v", "suffix=" .. ALLOWED },
    { "-v", is_whole and "is_whole=1" or "is_whole=0" },
  }
  return { "readelf", "-sW", M.OBJECT, stdout = SYMBOLS }, {
    "awk",
    variables,
    CHOOSE_LINKS,
    SYMBOLS,
  }
end

--- Extends a plan that compiles OBJECT, so that its outputs are all that the steps of `link` need.
--- The plan must stage a file with the name of the unit's source.
---@param unit kiln.Unit
---@param plan kiln.Plan one with `files`, `outputs` and a plain list of `steps`, which all grow
function M.prepare_links(unit, plan)
  if not is_simple(unit) then return end
  local probing = probe(unit)
  for name, text in pairs(probing.files) do
    plan.files[name] = text
  end
  for _, step in ipairs { probing.steps[1], choosing_steps(false) } do
    table.insert(plan.steps, step)
  end
  table.insert(plan.outputs, LINK_ALONE .. ALLOWED)
  table.insert(plan.outputs, LINK .. ALLOWED)
end

--- Gives the steps that link OBJECT into the unit's output, as quickly as its flags allow. They are
--- for the members of a group whose shared plan has been through `prepare_links`.
---@param unit kiln.Unit
---@param arguments string[] more arguments, as the linker itself takes them
---@return kiln.Step[]
function M.link(unit, arguments)
  local for_driver = {}
  for i, argument in ipairs(arguments) do
    for_driver[i] = { "-Xlinker", argument }
  end
  local by_driver = units.link_step(unit, M.OBJECT, for_driver)
  if not is_simple(unit) then return { by_driver, unit.last_step } end
  by_driver.fallback = true
  return {
    { arguments, command = LINK_ALONE .. ALLOWED },
    { arguments, command = LINK .. ALLOWED, fallback = true },
    by_driver,
  }
end

--- Counts a cache miss, and tells whether its command has had enough of them to be worth a probe.
---@param command table
---@return boolean
local function count_miss(command)
  local name = kiln.hash(command)
  if not misses[name] then command_count = command_count + 1 end
  if command_count > COMMANDS_MAX then
    misses = {}
    command_count = 1
  end
  misses[name] = (misses[name] or 0) + 1
  return misses[name] >= MISSES_TO_PAY
end

--- Gives the shortcut that builds a unit without its driver, or nil if its flags rule that out.
---@param unit kiln.Unit
---@param expects_more? boolean true under kiln.warm, which probes before any demand
---@return kiln.Shortcut?
function M.shortcut(unit, expects_more)
  if not is_simple(unit) then return nil end
  local steps = { { command = COMPILE }, { command = ASSEMBLE }, choosing_steps(true) }
  for _, step in ipairs(M.link(unit, {})) do
    table.insert(steps, step)
  end
  local first = probe(unit)
  first.files[unit.source] = ""
  first.env = unit.env
  local is_worth_probing = expects_more or count_miss(first.steps)
  return {
    first = first,
    if_built = not is_worth_probing,
    steps = steps,
    needs_watching = true,
  }
end

return M
