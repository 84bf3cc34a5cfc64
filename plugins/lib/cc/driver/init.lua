-- Compiles and links without the compiler's driver, as the fast path of a small C or C++ build.
--
-- A driver such as gcc only works out the commands of the compiler proper, the assembler and the
-- linker, and those are the same for every source. So the driver is asked for them once, by a
-- "probe" (commands.sh), and later builds run them directly.
--
-- Linking a small kernel is mostly reading libc and other default libraries, of which the kernel
-- uses little or nothing. So a kernel that uses nothing is linked with no libraries
-- (no_libraries.sh), and the members of a group are linked with stubs of them (stubs.sh).
local flag_reader = require "kiln.plugins.lib.flags"
local kiln = require "kiln"
local stages = require "kiln.plugins.lib.flags.stages"
local units = require "kiln.plugins.lib.cc.units"

local M = {}

--- The object that the links read.
M.OBJECT = "kiln-object.o"

-- The probe writes these commands, with one word on each line. It leaves a file empty if the
-- command would not do just what the driver does.
local COMPILE = "kiln-compile"
local ASSEMBLE = "kiln-assemble"
local LINK = "kiln-link"
local LINK_ALONE = "kiln-link-alone" -- with no libraries, and no undefined symbols allowed

local STUBS = "kiln-stubs"

local SYMBOLS = "kiln-symbols"
local ALLOWED = ".allowed" -- A link's file with this suffix is empty unless the link suits OBJECT.

-- This awk program reads the object's symbols, and copies the commands that suit it. The linker
-- gives its warnings about weak references only when the driver has loaded its plugin. A common
-- symbol would not fail a link with no libraries, and yet a library may define it. That link is not
-- tried for an object with a common symbol, or with an undefined one.
local CHOOSE_LINKS = [[
function allow(file, is_allowed,    word) {
  printf "" > (file suffix)
  while (is_allowed && (getline word < file) > 0) print word > (file suffix)
}
/ WEAK .* UND / { is_weak = 1 }
/ COM / || (/ UND [^ ]/ && $NF != "_GLOBAL_OFFSET_TABLE_") { uses_library = 1 }
END { allow(link, !is_weak); allow(link_alone, !is_weak && !uses_library) }
]]

-- The driver tells the compiler and the linker about offloading through their environment.
local MAY_OFFLOAD = flag_reader.set_of "-fopenmp -fopenmp="

-- The probe costs about as much as it saves in this many builds.
local MISSES_TO_PAY = 4
local COMMANDS_MAX = 1000 -- how many commands have their misses counted

local SCRIPTS = {
  ["commands.sh"] = kiln.files.read(kiln.plugin_file "lib/cc/driver/commands.sh"),
  ["commands.awk"] = kiln.files.read(kiln.plugin_file "lib/cc/driver/commands.awk"),
  ["no_libraries.sh"] = kiln.files.read(kiln.plugin_file "lib/cc/driver/no_libraries.sh"),
  ["stubs.sh"] = kiln.files.read(kiln.plugin_file "lib/cc/driver/stubs.sh"),
  ["stubs.awk"] = kiln.files.read(kiln.plugin_file "lib/cc/driver/stubs.awk"),
}

local misses = {} ---@type table<string, integer> how many builds each command has had
local command_count = 0

--- Tells whether a unit makes a library from its source alone, by a compiler with no launcher, and
--- with flags that only the compiler proper acts on.
---@param unit kiln.Unit
---@param may_link? boolean whether flags for linking are allowed too, as those of a group are
---@return boolean
local function is_simple(unit, may_link)
  local request = unit.request
  if request.output ~= "shared" then return false end
  if request.libs or request.lib_dirs or request.objects then return false end
  if #unit.compiler - #unit.own_flags.list > 1 then return false end
  for _, flags in ipairs { unit.own_flags, unit.flags } do
    if flags.guesses[1] then return false end -- The fast path's files would be side outputs.
    for _, flag in ipairs(flags.driver) do
      local stage = stages.of(flag)
      local is_allowed = stage == "preprocess" or stage == "compile" or may_link and stage == "link"
      if not is_allowed then return false end
    end
  end
  return true
end

---@param unit kiln.Unit
---@return boolean
local function may_offload(unit)
  if unit.request.openmp then return true end
  local flag = flag_reader.find(unit.flags.driver, MAY_OFFLOAD)
  return (flag or flag_reader.find(unit.own_flags.driver, MAY_OFFLOAD)) ~= nil
end

--- Stages some of this folder's files for a plan, each with "kiln-" before its name.
---@param plan kiln.Plan
---@param names string[]
local function stage(plan, names)
  for _, name in ipairs(names) do
    plan.files["kiln-" .. name] = SCRIPTS[name]
  end
end

--- Gives the step that writes a unit's commands. It needs a file with the name of the unit's
--- source, and does not read it.
---@param unit kiln.Unit
---@return kiln.Step
local function commands_step(unit)
  local command = units.step(unit)
  command.depfile = nil
  return { "sh", "kiln-commands.sh", unit.source, command }
end

--- Gives the `replace` of a step that runs a probed command. A probe uses the default names, so
--- that it serves kernels of any name.
---@param unit kiln.Unit
---@return table<string, string>
local function own_names(unit)
  return { [unit.shared.source] = unit.source, [unit.shared.outputs[1]] = unit.outputs[1] }
end

--- Extends a plan so that its outputs are all that `M.add_link_steps` needs for some units.
---@param plan kiln.Plan one with `files`, `outputs` and a plain list of `steps`, which all grow
---@param unit kiln.Unit one with the same command as those units, and the default names
function M.add_probe(plan, unit)
  if not M.suits(unit) then return end
  stage(plan, { "commands.sh", "commands.awk", "no_libraries.sh" })
  plan.files[unit.source] = ""
  table.insert(plan.steps, commands_step(unit))
  table.insert(plan.steps, { "sh", "kiln-no_libraries.sh", unit.outputs[1] })
  table.move({ COMPILE, ASSEMBLE, LINK, LINK_ALONE }, 1, 4, #plan.outputs + 1, plan.outputs)
end

--- Tells whether a unit can be compiled and linked without its driver.
---@param unit kiln.Unit
---@return boolean
function M.suits(unit)
  return is_simple(unit) and not may_offload(unit)
end

--- Adds the steps that link OBJECT into a unit's output, with the result that its driver gives.
---@param steps kiln.Step[] those of a shortcut whose prerequisite has been through `M.add_probe`
---@param unit kiln.Unit one that `M.suits`
function M.add_link_steps(steps, unit)
  local variables = { "-v", "link=" .. LINK, "-v", "link_alone=" .. LINK_ALONE }
  local by_driver = units.link_step(unit, M.OBJECT)
  by_driver.fallback = true
  table.insert(steps, { "readelf", "-sW", M.OBJECT, stdout = SYMBOLS })
  table.insert(steps, { "awk", variables, "-v", "suffix=" .. ALLOWED, CHOOSE_LINKS, SYMBOLS })
  table.insert(steps, { command = LINK_ALONE .. ALLOWED, replace = own_names(unit) })
  table.insert(steps, { command = LINK .. ALLOWED, replace = own_names(unit), fallback = true })
  table.insert(steps, by_driver)
end

--- Extends a group's plan that compiles OBJECT, so that its outputs are all that `M.member_steps`
--- needs. It first links all of OBJECT, since a member's link discards the code that is not used,
--- and with it the errors and warnings that such code would give alone.
---@param plan kiln.Plan one with `files`, `outputs` and a plain list of `steps`, which all grow
---@param unit kiln.Unit one with the default names
function M.add_group_link(plan, unit)
  table.insert(plan.steps, units.link_step(unit, M.OBJECT, { "-Wl,--fatal-warnings" }))
  if not is_simple(unit, true) then return end
  stage(plan, { "commands.sh", "commands.awk", "stubs.sh", "stubs.awk" })
  -- No member has code to offload, since check.awk allows no section that could hold it.
  table.insert(plan.steps, { "env", "LINKS_ONLY=1", commands_step(unit) })
  table.insert(plan.steps, { "sh", "kiln-stubs.sh", unit.outputs[1] })
  table.insert(plan.outputs, LINK_ALONE)
  table.insert(plan.outputs, STUBS)
end

--- Gives the steps that link a group's OBJECT into a member's output.
---@param unit kiln.Unit the member's
---@param arguments string[] more arguments, as the linker itself takes them
---@return kiln.Step[]
function M.member_steps(unit, arguments)
  local for_driver = {}
  for i, argument in ipairs(arguments) do
    for_driver[i] = { "-Xlinker", argument }
  end
  local by_driver = units.link_step(unit, M.OBJECT, for_driver)
  if not is_simple(unit, true) then return { by_driver, unit.last_step } end
  by_driver.fallback = true
  return { { arguments, command = LINK_ALONE, replace = own_names(unit) }, by_driver }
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
  if not M.suits(unit) then return nil end
  local first = { files = {}, steps = {}, outputs = {}, env = unit.env }
  local compile = { unit.path_map, command = COMPILE, replace = own_names(unit) }
  local steps = { compile, { command = ASSEMBLE } }
  M.add_probe(first, unit.shared)
  M.add_link_steps(steps, unit)
  local is_worth_probing = expects_more or count_miss(first.steps)
  return {
    first = first,
    if_built = not is_worth_probing,
    steps = steps,
    needs_watching = true,
  }
end

return M
