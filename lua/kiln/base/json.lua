-- JSON for people to read and to save.
local core = require "kiln.base.core"
local dkjson = require "dkjson"
local files = require "kiln.base.files"
local plain = require "kiln.base.plain"

local M = {}

local Exact = {}

function Exact.__tojson(number)
  return plain.is_negative_zero(number[1]) and "-0.0" or plain.digits(number[1])
end

--- A copy whose finite numbers are written with all their digits, where dkjson writes fourteen.
---@param value any
---@param copies? table<table, table> those made so far, so that dkjson can report a cycle
---@return any
function M.exact(value, copies)
  if type(value) == "number" and value - value == 0 then return setmetatable({ value }, Exact) end
  if type(value) ~= "table" then return value end
  copies = copies or {}
  if copies[value] then return copies[value] end
  local copy = plain.copy(value)
  copies[value] = copy
  for key, item in pairs(value) do
    copy[key] = M.exact(item, copies)
  end
  return copy
end

--- It must be UTF-8, and what tools print need not be.
---@param value any
---@return string
function M.encode(value)
  return core.as_utf8(dkjson.encode(M.exact(value)) --[[@as string]])
end

--- The table in a text that a user has kept; or nil, and what is wrong with it.
---@param text string
---@return table?
---@return string?
function M.read_saved(text)
  local ok, saved, _, reason = pcall(dkjson.decode, files.as_text(text, "the JSON"), 1, nil, nil)
  if ok and type(saved) == "table" then return saved end
  return nil, reason or "this is something else"
end

return M
