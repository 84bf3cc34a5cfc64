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
---@field has_pulled? boolean
---@field has_news? boolean
---@field standing table<string, kiln.Uses|false> by id
local Timings = {}
Timings.__index = Timings

function Timings:read()
  self.records = {}
  for _, record in ipairs(logs.read(KIND, self.name)) do
    self.records[record.id] = self.records[record.id] or {}
    table.insert(self.records[record.id], record)
  end
end

---@param problem kiln.Problem
---@param device any what identifies it
---@return kiln.Timings
function M.open(problem, device)
  local self = { name = plain.hash { problem, device }, records = {}, standing = {} }
  setmetatable(self, Timings):read()
  return self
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

--- The newest verdict on a candidate that still stands, here or else in the remote cache.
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
  if self.has_pulled then return nil end
  self.has_pulled = true
  if logs.pull(KIND, self.name) then self:read() end
  return self:get(id)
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
  self.has_news = true
end

function Timings:close()
  if self.has_news then logs.push(KIND, self.name) end
end

function M.clear()
  logs.clear(KIND)
end

return M
