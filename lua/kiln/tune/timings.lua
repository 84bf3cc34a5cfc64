-- Stores the result of each trial, so that a later session need not run that candidate again. There
-- is one log (see logs.lua) for each problem on each device, with two kinds of record:
--
--   { id, verdict, uses }  `verdict` is a kiln.TrialResult, and `id` is a digest of the candidate's
--                          code and of how it was verified. `uses`, if present, is the id of a
--                          record of the second kind.
--   { id, files }          `files` is a kiln.TrialDependencies, and `id` is its digest. Many
--                          results have the same dependencies, so these are stored once.
--
-- A lost result costs only a trial, so the oldest results are dropped to keep the logs small.
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local dependencies = require "kiln.tune.dependencies"
local logs = require "kiln.tune.logs"
local plain = require "kiln.base.plain"
local remote = require "kiln.remote"

local M = {}

local KIND = "timings"
local SHARE_OF_CACHE = 1 / 32 -- All the logs together may take this much of the setting max_size.
local SHARE_OF_ONE_LOG = 1 / 4 -- One log may take this much of that.
local LOG_BYTES_MAX = 2 ^ 21
local LOGS_MAX = 4096
local DISK_BLOCK = 4096
-- A candidate keeps this many results, each for other versions of its dependencies.
local RESULTS_MAX = 4

--- One line of a log. A session wants few lines, so their ids are found by pattern, and their JSON
--- is decoded only on demand. JSON escapes the quotes in strings, so only a real field can match.
---@class kiln.TimingLine
---@field text string
---@field id string
---@field uses? string
---@field slot string equal for two lines if the later replaces the earlier

---@class kiln.Timings
---@field name string the log's
---@field lines table<string, kiln.TimingLine[]> by id, the newest last
---@field wanted table<string, true> the ids of this session's candidates
---@field checked table<string, kiln.TrialDependencies|false> by id; false if they are stale
---@field has_pulled? boolean whether the remote cache has been asked
---@field needs_upload? boolean whether this session has added results
---@field has_grown? boolean whether this session has added lines, of its own or downloaded
local Timings = {}
Timings.__index = Timings

--- Lists a log's intact lines, the oldest first.
---@param log string
---@return kiln.TimingLine[]
local function parse(log)
  local lines = {}
  for text in log:gmatch(logs.LINE) do
    local id = text:match '"id":"(%x+)"'
    local uses = text:match '"uses":"(%x+)"'
    if id and logs.is_intact(text) then
      table.insert(lines, { text = text, id = id, uses = uses, slot = id .. (uses or "") })
    end
  end
  return lines
end

---@param name string
---@return string log the lines of all local caches
local function read_log(name)
  local parts = {}
  for i, cache in ipairs(logs.caches()) do
    parts[i] = logs.read(cache, KIND, name)
  end
  return table.concat(parts)
end

--- Returns the lines of one log for which another has no counterpart.
---@param log string
---@param other string
---@return string[]
local function lines_beyond(log, other)
  local known, new = {}, {}
  for _, line in ipairs(parse(other)) do
    known[line.slot] = true
  end
  for _, line in ipairs(parse(log)) do
    if not known[line.slot] then table.insert(new, line.text) end
  end
  return new
end

function Timings:load()
  self.lines = {}
  for _, line in ipairs(parse(read_log(self.name))) do
    self.lines[line.id] = self.lines[line.id] or {}
    table.insert(self.lines[line.id], line)
  end
end

--- Reads the stored results for a problem on a device.
---@param problem kiln.Problem
---@param device any plain data that identifies the device
---@return kiln.Timings
function M.open(problem, device)
  local self = { name = plain.hash { problem, device }, checked = {}, wanted = {} }
  setmetatable(self, Timings)
  self:load()
  return self
end

---@param id string
---@return kiln.TrialDependencies? dependencies nil if they are stale, or are not in the log
function Timings:valid_dependencies(id)
  if self.checked[id] == nil and self.lines[id] then
    local files = logs.decode(self.lines[id][1].text).files
    self.checked[id] = dependencies.are_valid(files) and files
  end
  return self.checked[id] or nil
end

--- Appends the lines that only the remote cache has.
---@return boolean found whether there were any
function Timings:pull()
  local remote_log = logs.download(KIND, self.name)
  if remote_log == "" then return false end
  local new = lines_beyond(remote_log, read_log(self.name))
  if not new[1] then return false end
  logs.append(KIND, self.name, new)
  self.has_grown = true
  return true
end

--- Returns a candidate's newest valid result. The first miss consults the remote cache.
---@param id string identifies the candidate, and how it is verified
---@return kiln.TrialResult?
function Timings:get(id)
  self.wanted[id] = true
  local lines = self.lines[id] or {}
  for i = #lines, 1, -1 do
    local line = lines[i]
    local files = line.uses and self:valid_dependencies(line.uses)
    if files or not line.uses then
      local result = logs.decode(line.text).verdict
      result.uses = files
      result.is_stored = true
      return result
    end
  end
  if self.has_pulled then return nil end
  self.has_pulled = true
  local has_new_lines = self:pull()
  if has_new_lines then self:load() end
  return self:get(id)
end

--- Appends a candidate's result, and its dependencies unless the log has them.
---@param id string as for `get`
---@param result kiln.TrialResult
function Timings:put(id, result)
  local record = { id = id, verdict = plain.copy(result) }
  record.uses = result.uses and plain.hash(result.uses)
  record.verdict.uses = nil
  local lines = {}
  if record.uses and not self.lines[record.uses] then
    local line = logs.encode { id = record.uses, files = result.uses }
    table.insert(lines, line)
    self.lines[record.uses] = parse(line)
  end
  table.insert(lines, logs.encode(record))
  logs.append(KIND, self.name, lines)
  self.wanted[id] = true
  self.needs_upload = true
  self.has_grown = true
end

--- Returns a log of only the newest results, with their dependencies. The newest result of each of
--- this session's candidates is kept even where there is no room.
---@param log string
---@param room number in bytes
---@return string
function Timings:keep_newest(log, room)
  local lines = parse(log)
  local dependency_lines = {}
  for _, line in ipairs(lines) do
    if not line.text:find('"verdict":{', 1, true) then dependency_lines[line.id] = line.text end
  end
  local kept_slots, kept_dependencies, counts = {}, {}, {}
  local newest_first = {}
  for i = #lines, 1, -1 do
    local line = lines[i]
    local count = counts[line.id] or 0
    local is_result = not dependency_lines[line.id]
    local is_live = is_result and not kept_slots[line.slot] and count < RESULTS_MAX
    local is_needed = self.wanted[line.id] and count == 0
    if is_live and (room > 0 or is_needed) then
      local text = line.text
      if line.uses and not kept_dependencies[line.uses] then
        kept_dependencies[line.uses] = true
        text = (dependency_lines[line.uses] or "") .. text
      end
      table.insert(newest_first, text)
      kept_slots[line.slot] = true
      counts[line.id] = count + 1
      room = room - #text
    end
  end
  local oldest_first = {}
  for i = #newest_first, 1, -1 do
    table.insert(oldest_first, newest_first[i])
  end
  return table.concat(oldest_first)
end

--- Rewrites this log if it is too large, or if dropping its replaced lines would halve it.
---@param cache kiln.Cache
---@param bytes_max number
function Timings:compact(cache, bytes_max)
  local log = logs.read(cache, KIND, self.name)
  local is_too_large = #log > bytes_max
  local shorter = self:keep_newest(log, is_too_large and bytes_max / 2 or math.huge)
  if #shorter < #log and (is_too_large or #shorter <= #log / 2) then
    cache.store:replace_log(KIND, self.name, log, shorter)
  end
end

--- Removes the least recently written logs, but never this one, until the rest fit.
---@param cache kiln.Cache
---@param room number in bytes
function Timings:evict_others(cache, room)
  for i, log in ipairs(logs.list(cache, KIND)) do
    room = room - math.ceil(log.bytes / DISK_BLOCK) * DISK_BLOCK
    if (room < 0 or i > LOGS_MAX) and log.name ~= self.name then
      core.remove(("%s%s/%s"):format(cache.logs, KIND, log.name))
    end
  end
end

--- Brings the logs back within their bounds, and shares any new results. The upload replaces the
--- remote log, so the remote log's own new lines are merged in first.
function Timings:close()
  local will_upload = self.needs_upload and remote.is_set()
  if will_upload then self:pull() end
  local cache = self.has_grown and logs.writable_cache()
  if cache then
    local room = config.values.max_size * SHARE_OF_CACHE
    self:compact(cache, math.min(room * SHARE_OF_ONE_LOG, LOG_BYTES_MAX))
    self:evict_others(cache, room)
  end
  if will_upload then logs.upload(KIND, self.name, read_log(self.name)) end
end

--- Lists what there is to push to a remote cache.
---@return kiln.PushedDocument[]
function M.documents()
  local list = {}
  for i, name in ipairs(logs.names(KIND)) do
    local function merge(remote_log)
      local new = lines_beyond(read_log(name), remote_log)
      return new[1] and remote_log .. table.concat(new)
    end
    list[i] = { name = logs.document_name(KIND, name), merge = merge }
  end
  return list
end

--- Removes all stored timings.
function M.clear()
  logs.clear(KIND)
end

return M
