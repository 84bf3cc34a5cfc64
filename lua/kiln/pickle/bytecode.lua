-- What a Lua function's code is, apart from what it captures.
local plain = require "kiln.base.plain"
local util = require "jit.util"

local M = {}

--- LuaJIT's numbering of its instructions differs between releases.
local SAMPLE = assert(loadstring [[
local up return function() local a, b, c = x.y, up[1], "z" up = up + 1 while a do end end]])()

---@param position integer
---@return integer
local function opcode_at(position)
  return bit.band(assert(util.funcbc(SAMPLE, position)), 0xff)
end

local READS_GLOBAL, READS_FIELD, READS_UPVALUE = opcode_at(1), opcode_at(2), opcode_at(3)
local READS_ITEM, LOADS_STRING = opcode_at(4), opcode_at(5)
local ADDS_NUMBER, SETS_UPVALUE, JUMPS = opcode_at(7), opcode_at(8), opcode_at(10)
local RETURNS_NOTHING = opcode_at(util.funcinfo(SAMPLE).bytecodes - 1)

-- An instruction's mode has the kinds of its three operands, as lj_bc.h numbers them.
local DESTINATION, BASE, VARIABLE, READ_BASE, FUNCTION, JUMP = 1, 2, 3, 4, 12, 13
local IS_OPEN_ENDED = { [BASE] = true, [READ_BASE] = true, [FUNCTION] = true, [JUMP] = true }

--- An instruction's opcode, its destination, and its last sixteen bits.
---@param prototype any
---@param position integer
---@return integer opcode
---@return integer slot
---@return integer operand
local function decode(prototype, position)
  local instruction = util.funcbc(prototype, position) or 0
  return instruction % 256, bit.rshift(instruction, 8) % 256, bit.rshift(instruction, 16)
end

--- The constant key with which an instruction indexes a slot, if it also overwrites that slot.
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

--- Whether a slot's value is of no more use from an instruction on. False if that is in doubt.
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

--- Whether an instruction reads an upvalue only for the statement `n = n + 1`.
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

--- What a function reads.
---@class kiln.Reads
---@field globals table<string, true>
---@field modules table<string, true> those that it requires by name
---@field passed table<string, true> the strings that it may pass first to a function in an upvalue
---@field keys table<string, true> the names of the fields and methods that it looks up
---@field fields table<string|integer, table<any, true>|false> by a global's name or an upvalue's
---number: the constant keys that it is indexed with, or false if it is read in any other way

---@param reads kiln.Reads
---@param variable string|integer
---@param key any
local function note_use(reads, variable, key)
  if reads.fields[variable] == nil then reads.fields[variable] = {} end
  if not key then reads.fields[variable] = false end
  if reads.fields[variable] then reads.fields[variable][key] = true end
end

---@param prototype any
---@param position integer
---@param reads kiln.Reads
---@param is_outermost? boolean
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

---@param prototype any
---@param reads kiln.Reads collects what it reads
---@param is_outermost? boolean
---@return table
local function outline(prototype, reads, is_outermost)
  local info, parts = util.funcinfo(prototype), {}
  for position = 1, info.bytecodes - 1 do
    note_reads(prototype, position, reads, is_outermost)
    parts[position] = util.funcbc(prototype, position)
  end
  for index = -info.gcconsts, info.nconsts - 1 do
    local constant = util.funck(prototype, index) ---@type any
    parts[#parts + 1] = type(constant) == "proto" and outline(constant, reads)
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
---@field passed string[]
---@field keys string[]
---@field fields table<string|integer, table<any, true>|false> as in kiln.Reads

---@param dump string
---@return kiln.Code
local function analyse(dump)
  local reads = { globals = {}, modules = {}, passed = {}, keys = {}, fields = {} }
  local bindings = bindings_in(dump)
  local digest = plain.hash(outline(assert(loadstring(dump)), reads, true))
  -- An inner function may do anything with an upvalue, which it names by a number with no flags.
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

local known = setmetatable({}, { __mode = "v" }) ---@type table<string, kiln.Code> by dump
local inspected = setmetatable({}, { __mode = "k" }) ---@type table<function, kiln.Code>

--- A dump will not do for a digest, since it lists a table's constants in an order that varies.
---@param value function
---@return kiln.Code
function M.inspect(value)
  if inspected[value] then return inspected[value] end
  local dump = string.dump(value, true)
  local code = known[dump] or analyse(dump)
  known[dump], inspected[value] = code, code
  return code
end

return M
