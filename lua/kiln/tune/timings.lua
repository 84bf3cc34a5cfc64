-- The verdicts that are stored for one problem on one device. In its log, a record is either
--   { id, verdict, uses }   for a candidate, `uses` being the id of a record of the other kind; or
--   { id, files }           a kiln.Uses.
-- A verdict that is lost costs only a trial, so the oldest go to keep the logs within bounds.
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local logs = require "kiln.tune.logs"
local plain = require "kiln.base.plain"
local remote = require "kiln.remote"
local uses = require "kiln.tune.dependencies"

local M = {}

local KIND = "timings"
local SHARE_OF_CACHE, LOGS_MAX, BLOCK = 1 / 32, 4096, 4096
local LOG_BYTES_MAX = 2 ^ 21
local VERDICTS_MAX = 4 -- of one candidate, each for other versions of the files that it uses

--- A line, and the ids in it. Few lines are wanted, so it is decoded only then. JSON escapes the
--- quotes within a string, so nothing but a field can look like one.
---@class kiln.TimingLine
---@field text string
---@field id string
---@field uses? string
---@field slot string the same for the lines that replace each other

---@class kiln.Timings
---@field name string
---@field lines table<string, kiln.TimingLine[]> by id, the newest last
---@field wanted table<string, true> the ids of this contest's candidates
---@field has_pulled? boolean
---@field has_news? boolean for the remote cache
---@field has_grown? boolean
---@field standing table<string, kiln.Uses|false> by id
local Timings = {}
Timings.__index = Timings

--- The lines that are whole, oldest first.
---@param log string
---@return kiln.TimingLine[]
local function parse(log)
  local lines = {}
  for text in log:gmatch(logs.LINE) do
    local id, used = text:match '"id":"(%x+)"', text:match '"uses":"(%x+)"'
    if id and logs.is_whole(text) then
      lines[#lines + 1] = { text = text, id = id, uses = used, slot = id .. (used or "") }
    end
  end
  return lines
end

---@return string
function Timings:whole_log()
  local parts = {}
  for i, cache in ipairs(logs.caches()) do
    parts[i] = logs.read(cache, KIND, self.name)
  end
  return table.concat(parts)
end

function Timings:read()
  self.lines = {}
  for _, line in ipairs(parse(self:whole_log())) do
    self.lines[line.id] = self.lines[line.id] or {}
    table.insert(self.lines[line.id], line)
  end
end

---@param problem kiln.Problem
---@param device any what identifies it
---@return kiln.Timings
function M.open(problem, device)
  local self = { name = plain.hash { problem, device }, standing = {}, wanted = {} }
  setmetatable(self, Timings):read()
  return self
end

---@param id string
---@return kiln.Uses|false
function Timings:uses_that_stand(id)
  if self.standing[id] == nil and self.lines[id] then
    local files = logs.decode(self.lines[id][1].text).files
    self.standing[id] = uses.stand(files) and files
  end
  return self.standing[id] or false
end

--- Adds the verdicts that only the remote cache has. Returns whether there were any.
---@return boolean
function Timings:pull()
  local theirs, known, news = logs.fetch(KIND, self.name), {}, {}
  for _, line in ipairs(theirs ~= "" and parse(self:whole_log()) or {}) do
    known[line.slot] = true
  end
  for _, line in ipairs(parse(theirs)) do
    if not known[line.slot] then news[#news + 1] = line.text end
  end
  logs.append(KIND, self.name, news)
  self.has_grown = self.has_grown or news[1] ~= nil
  return news[1] ~= nil
end

--- The newest verdict on a candidate that still stands, here or else in the remote cache.
---@param id string
---@return kiln.Verdict?
function Timings:get(id)
  local lines = self.lines[id] or {}
  self.wanted[id] = true
  for i = #lines, 1, -1 do
    local used = lines[i].uses and self:uses_that_stand(lines[i].uses)
    if used ~= false then
      local verdict = logs.decode(lines[i].text).verdict
      verdict.uses, verdict.is_stored = used, true
      return verdict
    end
  end
  if self.has_pulled then return nil end
  self.has_pulled = true
  if self:pull() then self:read() end
  return self:get(id)
end

---@param id string
---@param verdict kiln.Verdict
function Timings:put(id, verdict)
  local record =
    { id = id, verdict = plain.copy(verdict), uses = verdict.uses and plain.hash(verdict.uses) }
  record.verdict.uses = nil
  local lines = { logs.encode(record) }
  if record.uses and not self.lines[record.uses] then
    table.insert(lines, 1, logs.encode { id = record.uses, files = verdict.uses })
    self.lines[record.uses] = parse(lines[1])
  end
  logs.append(KIND, self.name, lines)
  self.wanted[id], self.has_news, self.has_grown = true, true, true
end

--- A log's newest verdicts, with the files that they use. Only this contest's go beyond `room`.
---@param log string
---@param room number
---@return string
function Timings:newest(log, room)
  local lines, files, seen, counts, kept = parse(log), {}, {}, {}, {}
  for _, line in ipairs(lines) do
    if not line.text:find('"verdict":{', 1, true) then files[line.id] = line.text end
  end
  for i = #lines, 1, -1 do
    local line = lines[i]
    local count, is_wanted = counts[line.id] or 0, self.wanted[line.id] and not counts[line.id]
    local is_live = not (files[line.id] or seen[line.slot]) and count < VERDICTS_MAX
    if is_live and (room > 0 or is_wanted) then
      local text = (not seen[line.uses] and files[line.uses] or "") .. line.text
      kept[#kept + 1], room, counts[line.id] = text, room - #text, count + 1
      seen[line.slot], seen[line.uses or line.slot] = true, true
    end
  end
  for i = 1, #kept / 2 do
    kept[i], kept[#kept + 1 - i] = kept[#kept + 1 - i], kept[i]
  end
  return table.concat(kept)
end

--- Shortens the log if that halves it, or if it is over its bound.
---@param cache kiln.Cache
---@param bytes_max number
function Timings:shorten(cache, bytes_max)
  local log = logs.read(cache, KIND, self.name)
  local is_over = #log > bytes_max
  local shorter = self:newest(log, is_over and bytes_max / 2 or math.huge)
  if #shorter < #log and (is_over or #shorter <= #log / 2) then
    cache.store:replace_log(KIND, self.name, log, shorter)
  end
end

--- Removes the logs that were written longest ago, but not this one, until the rest fit.
---@param cache kiln.Cache
---@param room number
function Timings:sweep(cache, room)
  for i, log in ipairs(logs.survey(cache, KIND)) do
    room = room - math.ceil(log.bytes / BLOCK) * BLOCK
    if (room < 0 or i > LOGS_MAX) and log.name ~= self.name then
      core.remove(("%s%s/%s"):format(cache.logs, KIND, log.name))
    end
  end
end

function Timings:close()
  local is_shared = self.has_news and remote.is_set()
  if is_shared then self:pull() end
  local cache, room = self.has_grown and logs.own_cache(), config.values.max_size * SHARE_OF_CACHE
  if cache then
    self:shorten(cache, math.min(room / 4, LOG_BYTES_MAX))
    self:sweep(cache, room)
  end
  if is_shared then logs.share(KIND, self.name, self:whole_log()) end
end

function M.clear()
  logs.clear(KIND)
end

return M
