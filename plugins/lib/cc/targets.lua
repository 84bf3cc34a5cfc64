-- Works out which CPU a C or C++ request is built for. The key needs to know whether that may be
-- whichever CPU builds it, and a bundle needs to know which features the code may use.
local flag_reader = require "kiln.plugins.lib.flags"
local isas = require "kiln.plugins.lib.cc.isa"
local kiln = require "kiln"
local stages = require "kiln.plugins.lib.flags.stages"
local units = require "kiln.plugins.lib.cc.units"

local M = {}

local NAMES_CPU = flag_reader.set_of "-march= -mcpu="
local TAKES_NATIVE = flag_reader.set_of "-march= -mcpu= -mtune="
-- These flags make the driver take more flags from a file, or run other programs.
local ADDS_FLAGS = flag_reader.set_of "-specs= --config -B -wrapper"
local NONE = {}

--- Tells whether any of some flags means the CPU that the compiler runs on.
---@param flags kiln.Flag[]
---@return boolean
function M.says_native(flags)
  for _, flag in ipairs(flags) do
    if TAKES_NATIVE[flag.name] and flag.operand:match "^[^+]*" == "native" then return true end
  end
  return false
end

local binaries = {} ---@type table<string, boolean> the answers of `is_binary`, by program and PATH

--- Tells whether a program is an ELF file, and so is no wrapper script.
---@param program string
---@return boolean
local function is_binary(program)
  local name = program .. "\0" .. (os.getenv "PATH" or "")
  if binaries[name] == nil then
    local file = io.open(kiln.which(program) or "", "rb")
    binaries[name] = file ~= nil and file:read(4) == "\127ELF"
    if file then file:close() end
  end
  return binaries[name]
end

--- Tells whether a request may be built for this CPU, whatever its `isa`. Tracing cannot tell,
--- because "native" reads no file. A wrapper or a launcher may add that flag, so it counts too.
---@param language kiln.Language
---@param request kiln.Request
---@return boolean
function M.may_be_native(language, request)
  local command = units.command(language, request)
  local has_launcher = #command.compiler - #command.own_flags.list > 1
  if has_launcher or not is_binary(command.compiler[1]) then return true end
  if (request.env or NONE).CCC_OVERRIDE_OPTIONS or os.getenv "CCC_OVERRIDE_OPTIONS" then
    return true
  end
  for _, flags in ipairs { command.own_flags, command.flags } do
    local says_native = M.says_native(flags.driver) or M.says_native(flags.assembler)
    if says_native or flag_reader.find(flags.driver, ADDS_FLAGS) then return true end
  end
  return false
end

--- Lists what a request's code needs of the CPU, by asking the compiler what the flags allow. An
--- object that is given by its path may use anything, so it needs all that this CPU has.
---@param language kiln.Language
---@param request kiln.Request
---@return kiln.CpuNeeds
function M.needs(language, request)
  local given = units.command(language, request)
  local own_flags = given.own_flags.driver
  local flags = {}
  for _, flag in ipairs(given.flags.driver) do
    if stages.is_for_machine(flag) or flag.name == "-target" then flags[#flags + 1] = flag end
  end
  local isa = request.defaults and "native"
  if request.isa then isa = isas.choose(request.isa) end
  local isa_flags = isa and isa ~= "native" and isas.flags(isa)
  local command = { given.compiler, isa_flags, flag_reader.words(flags) }
  local needs = require("kiln.plugins.lib.cc.features").allowed_by(command, request.env)
  local names_cpu = flag_reader.find(flags, NAMES_CPU)
    or flag_reader.find(own_flags, { ["-mcpu="] = true })
  local defaults_to_native = isa == "native" and not names_cpu
  needs.native = defaults_to_native or M.says_native(flags) or M.says_native(own_flags)
  for _, object in ipairs(request.objects or NONE) do
    if type(object) == "string" then needs.native = true end
  end
  return needs
end

return M
