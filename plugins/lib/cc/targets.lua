-- Which CPU a C or C++ request is built for, and whether that may be whichever one builds it.
local flag_reader = require "kiln.plugins.lib.flags"
local isas = require "kiln.plugins.lib.cc.isa"
local kiln = require "kiln"
local stages = require "kiln.plugins.lib.flags.stages"
local units = require "kiln.plugins.lib.cc.units"

local M = {}

local NAMES_CPU = flag_reader.set_of "-march= -mcpu="
local TAKES_NATIVE = flag_reader.set_of "-march= -mcpu= -mtune="
-- These have the driver take more flags from a file, or run other programs.
local ADDS_FLAGS = flag_reader.set_of "-specs= --config -B -wrapper"
local NONE = {}

--- Whether any of some flags means the CPU that the compiler runs on.
---@param flags kiln.Flag[]
---@return boolean
function M.says_native(flags)
  for _, flag in ipairs(flags) do
    if TAKES_NATIVE[flag.name] and flag.operand:match "^[^+]*" == "native" then return true end
  end
  return false
end

local binaries = {} ---@type table<string, boolean>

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

--- Whether a request may be built for this CPU whatever its `isa`. "native" reads no file, so it is
--- not seen by watching, and a wrapper may add it.
---@param dialect kiln.Dialect
---@param request kiln.Request
---@return boolean
function M.may_be_native(dialect, request)
  local command = units.command(dialect, request)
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

--- The compiler says what the flags allow. An object that is given by its path may use anything.
---@param dialect kiln.Dialect
---@param request kiln.Request
---@return kiln.CpuNeeds
function M.needs(dialect, request)
  local given, flags = units.command(dialect, request), {}
  local compiler, own = given.compiler, given.own_flags
  for _, flag in ipairs(given.flags.driver) do
    if stages.is_for_machine(flag) or flag.name == "-target" then flags[#flags + 1] = flag end
  end
  local isa = request.isa and isas.choose(request.isa) or request.defaults and "native"
  local is_named = flag_reader.find(flags, NAMES_CPU)
    or flag_reader.find(own.driver, { ["-mcpu="] = true })
  local command =
    { compiler, isa and isa ~= "native" and isas.flags(isa), flag_reader.words(flags) }
  local needs = require("kiln.plugins.lib.cc.features").allowed_by(command, request.env)
  needs.native = isa == "native" and not is_named
    or M.says_native(flags)
    or M.says_native(own.driver)
  for _, object in ipairs(request.objects or NONE) do
    needs.native = needs.native or type(object) == "string"
  end
  return needs
end

return M
