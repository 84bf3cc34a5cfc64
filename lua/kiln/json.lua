-- JSON for people to read and to save.
local core = require "kiln.core"
local dkjson = require "dkjson"
local files = require "kiln.files"

local M = {}

--- It must be UTF-8, and what tools print need not be.
---@param value any
---@return string
function M.encode(value)
  return core.as_utf8(dkjson.encode(value) --[[@as string]])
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
