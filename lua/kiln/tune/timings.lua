-- The verdicts that are stored for one problem on one device. In its log, a record is either
--   { id, verdict, uses }   for a candidate, `uses` being the id of a record of the other kind; or
--   { id, files }           a kiln.Uses.
local logs = require "kiln.tune.logs"
local plain = require "kiln.plain"
local uses = require "kiln.tune.uses"

local M = {}

local KIND = "timings"

---@class kiln.Timings
---@field name string
---@field records table<string, table[]> by id, the newest last
---@field standing table<string, kiln.Uses|false> by id
local Timings = {}
Timings.__index = Timings

---@param problem kiln.Problem
---@param device any what identifies it
---@return kiln.Timings
function M.open(problem, device)
  local self = { name = plain.hash { problem, device }, records = {}, standing = {} }
  for _, record in ipairs(logs.read(KIND, self.name)) do
    self.records[record.id] = self.records[record.id] or {}
    table.insert(self.records[record.id], record)
  end
  return setmetatable(self, Timings)
end

---@param id string
---@return kiln.Uses|false
function Timings:uses_that_stand(id)
  local files = self.records[id] and self.records[id][1].files
  if self.standing[id] == nil then
    self.standing[id] = files and uses.stand(files) and files or false
  end
  return self.standing[id]
end

--- The newest verdict on a candidate that still stands.
---@param id string
---@return kiln.Verdict?
function Timings:get(id)
  local records = self.records[id] or {}
  for i = #records, 1, -1 do
    local used = records[i].uses and self:uses_that_stand(records[i].uses)
    if used ~= false then
      local verdict = plain.copy(records[i].verdict)
      verdict.uses, verdict.is_stored = used, true
      return verdict
    end
  end
  return nil
end

---@param id string
---@param verdict kiln.Verdict
function Timings:put(id, verdict)
  local record =
    { id = id, verdict = plain.copy(verdict), uses = verdict.uses and plain.hash(verdict.uses) }
  local records = { record }
  record.verdict.uses = nil
  if record.uses and not self.records[record.uses] then
    table.insert(records, 1, { id = record.uses, files = verdict.uses })
    self.records[record.uses] = { records[1] }
  end
  logs.append(KIND, self.name, records)
end

function M.clear()
  logs.clear(KIND)
end

return M
