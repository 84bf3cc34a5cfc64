-- Encodes the messages that kiln's processes exchange. A message is a map in the wire encoding,
-- from the names of its fields to their values. core/base/named_fields.h is the C side.
local core = require "kiln.base.core"
local plain = require "kiln.base.plain"

local M = {}

--- Returns a message. Its fields are sorted, because the runner finds equal jobs by their bytes.
---@param fields table<string, any> strings, numbers, booleans, and tables to encode as lists
---@return string
function M.encode(fields)
  local map = { wire = "map" }
  for _, name in ipairs(plain.sorted_keys(fields)) do
    table.insert(map, name)
    table.insert(map, fields[name])
  end
  return core.encode_message { map }
end

local function reject_extension()
  error "a message holds a value that is not plain data"
end

--- Returns a message's fields.
---@param message string
---@return table<string, any>
function M.decode(message)
  return (core.decode_message(message, reject_extension))
end

return M
