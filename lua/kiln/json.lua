-- JSON for reports. It must be UTF-8, and what tools print need not be.
local core = require "kiln.core"
local dkjson = require "dkjson"

local M = {}

---@param value any
---@return string
function M.encode(value)
  return core.as_utf8(dkjson.encode(value) --[[@as string]])
end

return M
