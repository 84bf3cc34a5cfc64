-- Encodes the messages that kiln's processes exchange, whose fields have names. A message is a flat
-- sequence of names and values in the wire encoding. core/base/named_fields.h has the grammar.
local core = require "kiln.base.core"
local plain = require "kiln.base.plain"

local M = {}

local FLAG = 1 -- It stands for true. A field that is false is left out.

--- Returns a message. Its fields are sorted, so that equal tables give equal bytes.
---@param fields table<string, string|number|boolean|table> a table is encoded as a list
---@return string
function M.encode(fields)
  local items = {}
  for _, name in ipairs(plain.sorted_keys(fields)) do
    local value = fields[name]
    if value then
      table.insert(items, name)
      table.insert(items, value == true and FLAG or value)
    end
  end
  return core.encode(items)
end

--- Returns a message's fields. A flag is 1 if it is set, and nil otherwise.
---@param message string
---@return table<string, any>
function M.decode(message)
  local items = core.decode(message)
  local fields = {}
  for i = 1, #items, 2 do
    fields[items[i]] = items[i + 1]
  end
  return fields
end

return M
