-- What a Lua function's code is, apart from what it captures.
local plain = require "kiln.plain"
local util = require "jit.util"

local M = {}

--- LuaJIT's numbering of its instructions differs between releases.
---@param source string
---@return integer
local function first_opcode(source)
  return bit.band(assert(util.funcbc(assert(loadstring(source)), 1)), 0xff)
end

local READS_GLOBAL, LOADS_STRING = first_opcode "return x", first_opcode "return 'x'"

--- The constant that an instruction names, if it has that opcode.
---@param prototype any
---@param position integer
---@param opcode integer
---@return string?
local function operand(prototype, position, opcode)
  local instruction = util.funcbc(prototype, position) --[[@as integer]]
  if bit.band(instruction, 0xff) ~= opcode then return nil end
  return util.funck(prototype, -bit.rshift(instruction, 16) - 1)
end

---@param prototype any
---@param globals table<string, true> collects those that it reads
---@param modules table<string, true> collects those that it requires by name
---@return table
local function outline(prototype, globals, modules)
  local info, parts = util.funcinfo(prototype), {}
  for position = 1, info.bytecodes - 1 do
    local global = operand(prototype, position, READS_GLOBAL)
    local module = global == "require" and operand(prototype, position + 1, LOADS_STRING)
    if global then globals[global] = true end
    if module then modules[module] = true end
    parts[position] = util.funcbc(prototype, position)
  end
  for index = -info.gcconsts, info.nconsts - 1 do
    local constant = util.funck(prototype, index) ---@type any
    parts[#parts + 1] = type(constant) == "proto" and outline(constant, globals, modules)
      or type(constant) == "cdata" and tostring(constant)
      or constant
  end
  return { info.params, parts }
end

---@param dump string
---@param at integer
---@return integer
---@return integer after
local function read_uleb128(dump, at)
  local byte = dump:byte(at)
  if byte < 0x80 then return byte, at + 1 end
  local rest, after = read_uleb128(dump, at + 1)
  return byte - 0x80 + 0x80 * rest, after
end

--- Which variables the functions within a function capture, which only a dump tells. As lj_bcdump.h
--- says, a stripped one has five bytes and then its prototypes, of which the outermost is last.
---@param dump string
---@return string[]
local function bindings_in(dump)
  local bindings = {}
  local size, start = read_uleb128(dump, 6)
  while dump:byte(start + size) ~= 0 do
    local upvalues, instructions, at = dump:byte(start + 3), 0, start + 4
    for _ = 1, 3 do -- Two counts of constants come first.
      instructions, at = read_uleb128(dump, at)
    end
    at = at + 4 * instructions
    bindings[#bindings + 1] = dump:sub(at, at + 2 * upvalues - 1)
    size, start = read_uleb128(dump, start + size)
  end
  return bindings
end

---@class kiln.Code
---@field digest string
---@field bindings string[]
---@field globals string[]
---@field modules string[]

local known = setmetatable({}, { __mode = "v" }) ---@type table<string, kiln.Code> by dump

--- A dump will not do for a digest, since it lists a table's constants in an order that varies.
---@param value function
---@return kiln.Code
function M.inspect(value)
  local dump, globals, modules = string.dump(value, true), {}, {}
  local code = known[dump]
    or {
      digest = plain.hash(outline(assert(loadstring(dump)), globals, modules)),
      bindings = bindings_in(dump),
      globals = plain.sorted_keys(globals),
      modules = plain.sorted_keys(modules),
    }
  known[dump] = code
  return code
end

return M
