-- What a Lua function's code is, apart from what it captures.
local plain = require "kiln.plain"
local util = require "jit.util"

local M = {}

--- LuaJIT's numbering of its instructions differs between releases.
local READS_GLOBAL = bit.band(assert(util.funcbc(assert(loadstring "return x"), 1)), 0xff)

---@param prototype any
---@param globals table<string, true> collects those that it reads
---@return table
local function outline(prototype, globals)
  local info, parts = util.funcinfo(prototype), {}
  for position = 1, info.bytecodes - 1 do
    local instruction = util.funcbc(prototype, position) --[[@as integer]]
    if bit.band(instruction, 0xff) == READS_GLOBAL then
      globals[util.funck(prototype, -bit.rshift(instruction, 16) - 1)] = true
    end
    parts[position] = instruction
  end
  for index = -info.gcconsts, info.nconsts - 1 do
    local constant = util.funck(prototype, index) ---@type any
    parts[#parts + 1] = type(constant) == "proto" and outline(constant, globals)
      or type(constant) == "cdata" and tostring(constant)
      or constant
  end
  return { info.params, parts }
end

--- A dump will not do for a digest, since it lists a table's constants in an order that varies.
---@param value function
---@return { digest: string, globals: string[] }
function M.inspect(value)
  local globals = {}
  local untraced = assert(loadstring(string.dump(value, true)))
  local digest = plain.hash(outline(untraced, globals))
  return { digest = digest, globals = plain.sorted_keys(globals) }
end

return M
