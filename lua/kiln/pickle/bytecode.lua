-- Analyses a Lua function's bytecode. A pickle must know which globals the function reads, and a
-- digest must identify its code whatever its names and line numbers. Lua's debug library tells
-- neither, so this module reads the instructions through jit.util.
--
-- An instruction is 32 bits: the opcode, the operand A, and then either D, or C and B. A is usually
-- the destination slot. LuaJIT's lj_bc.h has the details. Wherever the analysis is unsure, it says
-- that the function reads more, which can only make a digest change more often.
local plain = require "kiln.base.plain"
local util = require "jit.util"

local M = {}

--- LuaJIT numbers its opcodes differently in different releases, so they are read from a sample.
local SAMPLE = assert(loadstring [[
local up return function() local a, b, c = x.y, up[1], "z" up = up + 1 while a do end end]])()

---@param position integer
---@return integer
local function opcode_at(position)
  return bit.band(assert(util.funcbc(SAMPLE, position)), 0xff)
end

local READS_GLOBAL = opcode_at(1) -- GGET
local READS_FIELD = opcode_at(2) -- TGETS
local READS_UPVALUE = opcode_at(3) -- UGET
local READS_ITEM = opcode_at(4) -- TGETB
local LOADS_STRING = opcode_at(5) -- KSTR
local ADDS_NUMBER = opcode_at(7) -- ADDVN
local SETS_UPVALUE = opcode_at(8) -- USETV
local JUMPS = opcode_at(10) -- JMP
local RETURNS_NOTHING = opcode_at(util.funcinfo(SAMPLE).bytecodes - 1) -- RET0

-- An instruction's mode has the kinds of its three operands, as lj_bc.h numbers them.
local DESTINATION, BASE, VARIABLE, READ_BASE, FUNCTION, JUMP = 1, 2, 3, 4, 12, 13
-- An operand of one of these kinds may use slots that it does not name.
local IS_OPEN_ENDED = { [BASE] = true, [READ_BASE] = true, [FUNCTION] = true, [JUMP] = true }

--- Returns an instruction's opcode, its operand A, and its operand D, whose high byte is B and
--- whose low byte is C.
---@param prototype any
---@param position integer
---@return integer opcode
---@return integer slot
---@return integer operand
local function decode(prototype, position)
  local instruction = util.funcbc(prototype, position) or 0
  return instruction % 256, bit.rshift(instruction, 8) % 256, bit.rshift(instruction, 16)
end

--- If an instruction is `slot = slot[key]` with a constant key, returns the key.
---@param prototype any
---@param position integer
---@param slot integer
---@return string|integer|nil
local function key_at(prototype, position, slot)
  local opcode, destination, operand = decode(prototype, position)
  if destination ~= slot or bit.rshift(operand, 8) ~= slot then return nil end
  if opcode == READS_FIELD then return util.funck(prototype, -(operand % 256) - 1) end
  return opcode == READS_ITEM and operand % 256 or nil
end

--- Whether an instruction may read a slot, let a closure read it, or branch.
---@param prototype any
---@param position integer
---@param slot integer
---@return boolean
local function may_use(prototype, position, slot)
  local _, a, operand = decode(prototype, position)
  local mode = select(2, util.funcbc(prototype, position))
  if not mode then return false end
  for _, each in ipairs {
    { kind = mode % 8, slot = a },
    { kind = bit.rshift(mode, 3) % 16, slot = bit.rshift(operand, 8) },
    { kind = bit.rshift(mode, 7) % 16, slot = operand % 256 },
  } do
    if each.kind == VARIABLE and each.slot == slot or IS_OPEN_ENDED[each.kind] then return true end
  end
  return false
end

--- Whether it is certain that nothing reads a slot's value from an instruction on.
---@param prototype any
---@param position integer
---@param slot integer
---@return boolean
local function is_dead(prototype, position, slot)
  local opcode, destination = decode(prototype, position)
  if opcode == RETURNS_NOTHING then return true end
  if may_use(prototype, position, slot) then return false end
  local mode = select(2, util.funcbc(prototype, position))
  if not mode then return false end
  local is_conditional = decode(prototype, position + 1) == JUMPS
  if mode % 8 == DESTINATION and destination == slot and not is_conditional then return true end
  return is_dead(prototype, position + 1, slot)
end

--- Whether an instruction reads an upvalue only to count, in a statement such as `n = n + 1`.
---@param prototype any
---@param position integer
---@return boolean
local function is_count(prototype, position)
  local _, slot, upvalue = decode(prototype, position)
  local adds, sum, terms = decode(prototype, position + 1)
  if adds ~= ADDS_NUMBER or sum ~= slot or bit.rshift(terms, 8) ~= slot then return false end
  local sets, target, source = decode(prototype, position + 2)
  if sets ~= SETS_UPVALUE or target ~= upvalue or source ~= slot then return false end
  return is_dead(prototype, position + 3, slot)
end

--- What a function reads, including the functions within it.
---@class kiln.Reads
---@field globals table<string, true>
---@field modules table<string, true> the modules that it requires by a constant name
---@field passed table<string, true> the strings that it may pass first to a function in an upvalue,
---which are names of modules if that upvalue is `require`
---@field keys table<string, true> the names of the fields and methods that it looks up
---@field fields table<string|integer, table<any, true>|false> by a global's name or an upvalue's
---number: the constant keys that it is indexed with, or false if it is read in any other way

---@param reads kiln.Reads
---@param variable string|integer a global's name, or an upvalue's number
---@param key any the constant key that it is indexed with, or nil for any other use
local function note_use(reads, variable, key)
  if reads.fields[variable] == nil then reads.fields[variable] = {} end
  if not key then reads.fields[variable] = false end
  if reads.fields[variable] then reads.fields[variable][key] = true end
end

--- Adds what one instruction reads.
---@param prototype any
---@param position integer
---@param reads kiln.Reads
---@param is_outermost? boolean false for an inner function, which numbers its upvalues differently
local function note_reads(prototype, position, reads, is_outermost)
  local opcode, slot, operand = decode(prototype, position)
  local following, _, constant = decode(prototype, position + 1)
  local text = following == LOADS_STRING and util.funck(prototype, -constant - 1)
  if opcode == READS_FIELD then
    reads.keys[util.funck(prototype, -(operand % 256) - 1)] = true
  elseif opcode == READS_UPVALUE then
    if text then reads.passed[text] = true end
    if is_outermost and not is_count(prototype, position) then
      note_use(reads, operand + 1, key_at(prototype, position + 1, slot))
    end
  elseif opcode == READS_GLOBAL then
    local name = util.funck(prototype, -operand - 1) --[[@as string]]
    reads.globals[name] = true
    note_use(reads, name, key_at(prototype, position + 1, slot))
    if name == "require" and text then reads.modules[text] = true end
  end
end

--- Returns the constant fields of a table constructor. From March 2025 on, LuaJIT also keeps the
--- keys whose values are computed, with the table itself as their value. The instructions that set
--- those fields name them anyway.
---@param constructor table
---@return table
local function constant_fields(constructor)
  local fields = {}
  for key, value in pairs(constructor) do
    if value ~= constructor then fields[key] = value end
  end
  return fields
end

--- Returns a function's instructions and constants as plain data, to be hashed.
---@param prototype any
---@param reads kiln.Reads collects what the function reads
---@param is_outermost? boolean
---@return table
local function describe(prototype, reads, is_outermost)
  local info = util.funcinfo(prototype)
  local parts = {}
  for position = 1, info.bytecodes - 1 do
    note_reads(prototype, position, reads, is_outermost)
    parts[position] = util.funcbc(prototype, position)
  end
  for index = -info.gcconsts, info.nconsts - 1 do
    local constant = util.funck(prototype, index) ---@type any
    if type(constant) == "proto" then
      constant = describe(constant, reads)
    elseif type(constant) == "table" then
      constant = constant_fields(constant)
    elseif type(constant) == "cdata" then
      constant = tostring(constant)
    end
    parts[#parts + 1] = constant
  end
  return { info.params, parts }
end

---@param dump string
---@param at integer
---@return integer number
---@return integer after the position that follows the number
local function read_uleb128(dump, at)
  local byte = dump:byte(at)
  if byte < 0x80 then return byte, at + 1 end
  local rest, after = read_uleb128(dump, at + 1)
  return byte - 0x80 + 0x80 * rest, after
end

local DUMP_HEADER_SIZE = 5

--- Returns which variables each inner function captures. Only a dump tells that. LuaJIT's
--- lj_bcdump.h gives the format of a stripped dump, in which the outermost prototype is last:
---
---   dump      = header, { size, prototype }, 0
---   prototype = flags, parameters, frame size, upvalues,           one byte each
---               object constants, number constants, instructions   one ULEB128 count each
---               4 bytes for each instruction, 2 bytes for each upvalue, the constants
---@param dump string
---@return string[] bindings the bytes of each inner function's upvalues
local function bindings_in(dump)
  local bindings = {}
  local size, start = read_uleb128(dump, DUMP_HEADER_SIZE + 1)
  while dump:byte(start + size) ~= 0 do
    local upvalues = dump:byte(start + 3)
    local _, after_objects = read_uleb128(dump, start + 4)
    local _, after_numbers = read_uleb128(dump, after_objects)
    local instructions, code = read_uleb128(dump, after_numbers)
    local at = code + 4 * instructions
    bindings[#bindings + 1] = dump:sub(at, at + 2 * upvalues - 1)
    size, start = read_uleb128(dump, start + size)
  end
  return bindings
end

--- The analysis of a function. The fields from `globals` on are those of kiln.Reads, sorted.
---@class kiln.Code
---@field digest string of its instructions and constants
---@field bindings string[] the variables that each inner function captures
---@field globals string[]
---@field modules string[]
---@field passed string[]
---@field keys string[]
---@field fields table<string|integer, table<any, true>|false>

---@param dump string
---@return kiln.Code
local function analyse(dump)
  local reads = { globals = {}, modules = {}, passed = {}, keys = {}, fields = {} }
  local bindings = bindings_in(dump)
  local digest = plain.hash(describe(assert(loadstring(dump)), reads, true))
  -- A binding with no flags is an upvalue of the enclosing function, and the inner function may do
  -- anything with it.
  for index, flags in table.concat(bindings):gmatch "(.)(.)" do
    if flags == "\0" then note_use(reads, index:byte() + 1, nil) end
  end
  return {
    digest = digest,
    bindings = bindings,
    globals = plain.sorted_keys(reads.globals),
    modules = plain.sorted_keys(reads.modules),
    passed = plain.sorted_keys(reads.passed),
    keys = plain.sorted_keys(reads.keys),
    fields = reads.fields,
  }
end

local by_dump = setmetatable({}, { __mode = "v" }) ---@type table<string, kiln.Code>
local by_function = setmetatable({}, { __mode = "k" }) ---@type table<function, kiln.Code>

--- Returns the analysis of a function. Its digest is not simply a hash of its dump, because a dump
--- lists a table's constants in an order that varies between processes.
---@param value function a Lua function
---@return kiln.Code
function M.inspect(value)
  if by_function[value] then return by_function[value] end
  local dump = string.dump(value, true)
  local code = by_dump[dump] or analyse(dump)
  by_dump[dump] = code
  by_function[value] = code
  return code
end

return M
