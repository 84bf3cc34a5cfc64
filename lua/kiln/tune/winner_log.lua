-- Stores the current winner for each key, so that processes and machines that tune at the same time
-- all end up with the same winner, and so that the store stays small.
--
-- Each key has a log (see logs.lua) of kiln.Winner records that form a chain. A record names the
-- record that it replaces, and takes effect only if that record was current. So if two processes
-- finish together, the first to append wins. A record whose `replaces` is false always takes
-- effect.
--
-- A long log is compacted to a summary: one line, of its current record. When there are many logs,
-- the summaries of the oldest move to the archive, which has a shard file for each first two digits
-- of a key:
--
--   shard = ("\n" key " " checksum " " json)*
local core = require "kiln.base.core"
local files = require "kiln.base.files"
local logs = require "kiln.tune.logs"
local plain = require "kiln.base.plain"
local remote = require "kiln.remote"

local M = {}

local KIND, ARCHIVE = "winners", "archive"
local SHARD_DIGITS = 2
local LINES_MAX = 8
local LOGS_MAX = 1024
local LOCK_TIMEOUT = 2 -- A writer that keeps the lock for so many seconds is taken to be stopped.

--- Follows a chain, and returns the last record that took effect.
---@param text string
---@return kiln.Winner?
local function follow(text)
  local current
  for line in text:gmatch(logs.LINE) do
    local record = logs.decode(line)
    if record and (record.replaces == false or record.replaces == (current and current.id)) then
      current = record
    end
  end
  return current
end

--- Makes the line that stands for a record and for all that came before it.
---@param record kiln.Winner
---@return string
local function summary_of(record)
  local summary = plain.copy(record)
  summary.replaces = false
  summary.is_summary = true
  summary.time = record.time or core.time()
  return logs.encode(summary)
end

---@param cache kiln.Cache
---@param key string
---@return string line the key's archived summary as a log would have it, or ""
local function read_archived(cache, key)
  local shard = logs.read(cache, ARCHIVE, key:sub(1, SHARD_DIGITS))
  local _, prefix_end = shard:find("\n" .. key .. " ", 1, true)
  if not prefix_end then return "" end
  return "\n" .. shard:match("^[^\n]*", prefix_end + 1)
end

--- Reads a key's chain from one cache. A log that does not begin a chain continues one in the
--- archive. The archive is read second, because a record is put there before its log is removed.
---@param cache kiln.Cache
---@param key string
---@return string lines
---@return kiln.Winner? current the current record, going by these lines alone
local function read_chain_in(cache, key)
  local text = logs.read(cache, KIND, key)
  local current = follow(text)
  if current then return text, current end
  text = read_archived(cache, key) .. text
  return text, follow(text)
end

--- Reads a key's chain from all local caches.
---@param key string
---@return string lines
---@return kiln.Winner? current
local function read_chain(key)
  local caches = logs.caches()
  if #caches == 1 then return read_chain_in(caches[1], key) end
  local parts = {}
  for i, cache in ipairs(caches) do
    parts[i] = read_chain_in(cache, key)
  end
  local text = table.concat(parts)
  return text, follow(text)
end

--- Replaces a long log by its summary. A log that changes meanwhile is left to whoever changed it.
---@param cache kiln.Cache
---@param key string
local function compact(cache, key)
  local text = logs.read(cache, KIND, key)
  local _, line_count = text:gsub("\n", "")
  if line_count <= LINES_MAX then return end
  local _, current = read_chain(key)
  cache.store:replace_log(KIND, key, text, current and summary_of(current) or "")
end

--- Returns a key's current record in the local caches.
---@param key string
---@return kiln.Winner?
function M.current(key)
  local cache = logs.writable_cache()
  if cache then
    cache.store:settle_logs()
    compact(cache, key)
  end
  local _, current = read_chain(key)
  return current
end

--- Returns every current record, by its key. The logs are listed before the archive is read, so
--- that a record which moves there meanwhile is not missed.
---@return table<string, kiln.Winner>
function M.all()
  local logged_keys = logs.names(KIND)
  local records = {}
  for _, cache in ipairs(logs.caches()) do
    for _, name in ipairs(files.list(cache.logs .. ARCHIVE)) do
      for key, line in logs.read(cache, ARCHIVE, name):gmatch "\n(%x+) ([^\n]*)" do
        records[key] = logs.decode("\n" .. line)
      end
    end
  end
  for _, key in ipairs(logged_keys) do
    records[key] = M.current(key)
  end
  return records
end

--- Returns the lines of a remote log that follow the last record which the local log has too. If
--- the two share no record and either has been compacted, only their times can tell which is
--- behind.
---@param local_log string
---@param remote_log string
---@return string[]
local function lines_to_merge(local_log, remote_log)
  local known = {}
  local is_compacted = false
  for line in local_log:gmatch(logs.LINE) do
    local record = logs.decode(line) or {}
    known[record.id or line] = true
    if record.is_summary then is_compacted = true end
  end
  local new = {}
  local shares_record = false
  for line in remote_log:gmatch(logs.LINE) do
    local record = logs.decode(line)
    if record and known[record.id] then
      shares_record = true
      new = {}
    elseif record then
      table.insert(new, line)
      if record.is_summary then is_compacted = true end
    end
  end
  local ours, theirs = follow(local_log), follow(remote_log)
  if shares_record or not is_compacted or not ours then return new end
  if theirs and (theirs.time or 0) > (ours.time or 0) then return { summary_of(theirs) } end
  return {}
end

--- Merges the remote cache's records for a key into the local log.
---@param key string
---@return boolean found whether any was new
function M.pull(key)
  local remote_log = logs.download(KIND, key)
  if remote_log == "" then return false end
  local new = lines_to_merge(read_chain(key), remote_log)
  logs.append(KIND, key, new, LOCK_TIMEOUT)
  return new[1] ~= nil
end

--- Appends a record, and shares the log. The first pull lets another machine's earlier record win.
--- The second keeps the upload from dropping a record that has arrived since.
---@param record kiln.Winner
function M.add(record)
  local key = record.key
  M.pull(key)
  logs.append(KIND, key, { logs.encode(record) }, LOCK_TIMEOUT)
  if remote.is_set() then M.pull(key) end
  local cache = logs.writable_cache()
  if cache then compact(cache, key) end
  if remote.is_set() then logs.upload(KIND, key, (read_chain(key))) end
end

--- Returns a remote log with a key's local records added, unless they would not change its winner.
--- So a remote's winner gives way only to a record that has replaced it, or is a later summary.
---@param key string
---@param remote_log string
---@return string?
local function extend_remote(key, remote_log)
  local text = remote_log .. table.concat(lines_to_merge(remote_log, (read_chain(key))))
  local before, after = follow(remote_log), follow(text)
  if (before and before.id) == (after and after.id) then return nil end
  return text
end

--- Lists what there is to push to a remote cache.
---@return kiln.PushedDocument[]
function M.documents()
  local list = {}
  for key in pairs(M.all()) do
    local function merge(remote_log)
      return extend_remote(key, remote_log)
    end
    table.insert(list, { name = logs.document_name(KIND, key), merge = merge })
  end
  return list
end

--- Moves some keys' current records to their shard. The shard is read before the logs, so replacing
--- it fails if another process has put newer records there.
---@param cache kiln.Cache
---@param name string the shard's
---@param keys string[]
local function archive(cache, name, keys)
  local shard = logs.read(cache, ARCHIVE, name)
  -- The record of a forgotten winner is dropped, unless it may hide a winner in a read-only cache.
  local keeps_forgotten = #logs.caches() > 1
  local old_logs, lines = {}, {}
  for _, key in ipairs(keys) do
    old_logs[key] = logs.read(cache, KIND, key)
    local _, current = read_chain(key)
    if current and (current.winner or keeps_forgotten) then
      table.insert(lines, ("\n%s %s"):format(key, summary_of(current):sub(2)))
    end
  end
  for line, key in shard:gmatch "(\n(%x+) [^\n]*)" do
    if not old_logs[key] then table.insert(lines, line) end
  end
  local is_replaced = cache.store:replace_log(ARCHIVE, name, shard, table.concat(lines))
  if not is_replaced then return end
  for key, text in pairs(old_logs) do
    cache.store:replace_log(KIND, key, text, "")
  end
end

--- If there are too many logs, archives the least recently written until half the limit is left.
function M.archive_oldest()
  local cache = logs.writable_cache()
  if not cache or #files.list(cache.logs .. KIND) <= LOGS_MAX then return end
  local newest_first = logs.list(cache, KIND)
  local by_shard = {}
  for i = LOGS_MAX / 2 + 1, #newest_first do
    local key = newest_first[i].name
    local name = key:sub(1, SHARD_DIGITS)
    by_shard[name] = by_shard[name] or {}
    table.insert(by_shard[name], key)
  end
  for name, keys in pairs(by_shard) do
    archive(cache, name, keys)
  end
end

--- Removes all stored winners.
function M.clear()
  logs.clear(KIND)
  logs.clear(ARCHIVE)
end

return M
