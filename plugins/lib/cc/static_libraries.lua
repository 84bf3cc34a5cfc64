-- Plans a request whose output is a static library. Its source, if it has one, is compiled as for
-- an object, and an archiver then gathers that and the request's objects.
local kiln = require "kiln"
local sources = require "kiln.plugins.lib.source"
local units = require "kiln.plugins.lib.cc.units"

local M = {}

-- `q` keeps members that have the same name, `c` and `s` make the archive and its index, and `D`
-- leaves out times and owners.
local OPERATION = "qcsD"
-- GNU ar otherwise loads every compiler's plugin, which takes twenty times as long as its work.
local WITHOUT_PLUGINS = "--target=default"
local LTO_SECTIONS = { ".gnu.lto_", ".llvm.lto", ".llvmbc" } -- These begin the names of sections.

--- Stages a request's objects, each in a folder of its own so that it keeps its name.
---@param request kiln.Request
---@param files table<string, string|kiln.File> gains the objects that are artifacts
---@return string[] members all the objects, as the archiver's command names them
---@return string[] paths the objects that are the caller's files
local function stage_members(request, files)
  local members = {}
  local paths = {}
  local names, staged = sources.objects(request)
  for i, name in ipairs(names) do
    local file = staged[name]
    local base = (file and file.name or name):match "[^/]*$"
    if base:find "%.a$" or base:find "%.so[.%d]*$" then
      kiln.fail("usage", "a static library cannot hold %s, which is a library too", base)
    end
    if file then
      members[i] = ("kiln-objects/%d/%s"):format(i, base)
      files[members[i]] = file
    else
      members[i] = name
      table.insert(paths, name)
    end
  end
  return members, paths
end

---@param request kiln.Request
---@return string[]
local function archiver(request)
  local words = units.program_words(request, "archiver", "AR", "ar")
  if words[1]:find "/" then words[1] = kiln.files.absolute(words[1], request.cwd) end
  return words
end

--- Tells whether an archiver can list the symbols of some objects without a compiler's plugin. That
--- is so unless an object has code for link-time optimisation.
---@param files table<string, kiln.File>
---@return boolean
local function are_machine_code(files)
  for _, file in pairs(files) do
    local bytes = file.artifact:read(file.name)
    if not bytes:find "^\127ELF" then return false end
    for _, section in ipairs(LTO_SECTIONS) do
      if bytes:find(section, 1, true) then return false end
    end
  end
  return true
end

--- Turns the plan for a unit's object into the plan for its static library.
---@param plan kiln.Plan
---@param unit kiln.Unit
---@param request kiln.Request
---@return kiln.Plan
function M.plan(plan, unit, request)
  if request.libs and request.libs[1] then
    kiln.fail(
      "usage",
      "a static library cannot have 'libs': give them to the request that links it"
    )
  end
  local object = unit.outputs[1]
  local library = ("lib%s.a"):format(object:gsub("^lib(.+%.o)$", "%1"):sub(1, -#".o" - 1))
  local members, paths = stage_members(request, plan.files --[[@as table]])
  local program = archiver(request)
  local archive = { program, OPERATION, library, unit.has_text and object, members }
  plan.outputs = { library }
  if not unit.has_text then
    plan.steps = { archive }
    plan.inputs = paths
    -- Where steps cannot be traced, the cheapest check is to make the library again.
    function plan.check()
      return { steps = { archive }, outputs = { library } }
    end
    function plan.shortcut()
      if table.concat(program, " ") ~= "ar" or paths[1] then return nil end
      if
        not are_machine_code(plan.files --[[@as table]])
      then
        return nil
      end
      return { steps = { { program, WITHOUT_PLUGINS, OPERATION, library, members } } }
    end
    return plan
  end
  local steps = units.steps(unit)
  table.insert(steps, archive)
  local side_outputs = plan.side_outputs --[[@as kiln.SideOutputs?]]
  if side_outputs then side_outputs.except = { side_outputs.except, object } end
  plan.steps = steps
  if units.has_depfiles(unit) then
    plan.inputs = { plan.inputs or false, paths } --[[@as table]]
  end
  return plan
end

return M
