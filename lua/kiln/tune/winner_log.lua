-- Where each contest's current winner is stored, and how that stays small.
--
-- A contest's log is a chain. Each record names the one that it replaces, and counts only if that
-- was the last to count. So of two processes that finish together, the first to write wins.
--
-- A long log is cut down to its current record. Where there are many logs, the current records of
-- the oldest move to the archive: a file for each first two digits of a key, whose lines are a key,
-- a space and a log's line without its newline.
local core = require "kiln.base.core"
local files = require "kiln.base.files"
local logs = require "kiln.tune.logs"
local plain = require "kiln.base.plain"
local remote = require "kiln.remote"

local M = {}

local KIND, ARCHIVE = "winners", "archive"
local SHARD_DIGITS = 2
local LINES_MAX, LOGS_MAX = 8, 1024
local PATIENCE = 2 -- A writer that holds the lock for this long is stopped.

--- The last record to count.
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

--- A line that stands for a record and all that came before it.
---@param record kiln.Winner
---@return string
local function summary_of(record)
  local summary = plain.copy(record)
  summary.replaces, summary.is_summary, summary.time = false, true, record.time or core.time()
  return logs.encode(summary)
end

---@param shard string
---@param key string
---@return string line
local function find_archived(shard, key)
  local _, stop = shard:find("\n" .. key .. " ", 1, true)
  return stop and "\n" .. shard:match("^[^\n]*", stop + 1) or ""
end

--- A cache's lines for a key. A log that does not begin a chain goes on from the archive, which is
--- read second, as a record is put there before its log is removed.
---@param cache kiln.Cache
---@param key string
---@return string
---@return kiln.Winner? current by those lines alone
local function lines_in(cache, key)
  local text = logs.read(cache, KIND, key)
  local current = follow(text)
  if current then return text, current end
  text = find_archived(logs.read(cache, ARCHIVE, key:sub(1, SHARD_DIGITS)), key) .. text
  return text, follow(text)
end

---@param key string
---@return string
---@return kiln.Winner?
local function lines_of(key)
  local caches, parts = logs.caches(), {}
  if #caches == 1 then return lines_in(caches[1], key) end
  for i, cache in ipairs(caches) do
    parts[i] = lines_in(cache, key)
  end
  local text = table.concat(parts)
  return text, follow(text)
end

--- A log that has changed meanwhile is left to the process that changed it.
---@param cache kiln.Cache
---@param key string
local function shorten(cache, key)
  local text = logs.read(cache, KIND, key)
  if select(2, text:gsub("\n", "")) <= LINES_MAX then return end
  local _, current = lines_of(key)
  cache.store:replace_log(KIND, key, text, current and summary_of(current) or "")
end

---@param key string
---@return kiln.Winner?
function M.current(key)
  local cache = logs.own_cache()
  if cache then
    cache.store:settle_logs()
    shorten(cache, key)
  end
  return (select(2, lines_of(key)))
end

--- The current record of every contest, by its key.
---@return table<string, kiln.Winner>
function M.all()
  local logged, records = logs.names(KIND), {}
  for _, cache in ipairs(logs.caches()) do
    for _, name in ipairs(files.list(cache.logs .. ARCHIVE)) do
      for key, line in logs.read(cache, ARCHIVE, name):gmatch "\n(%x+) ([^\n]*)" do
        records[key] = logs.decode("\n" .. line)
      end
    end
  end
  for _, key in ipairs(logged) do
    records[key] = M.current(key)
  end
  return records
end

--- The lines of another machine's log that follow the last record which both have. With none in
--- common and some history dropped, only their times can tell which log is behind.
---@param ours string
---@param theirs string
---@return string[]
local function news_in(ours, theirs)
  local known, news, is_shortened, has_met = {}, {}, false, false
  for line in ours:gmatch(logs.LINE) do
    local record = logs.decode(line) or {}
    known[record.id or line], is_shortened = true, is_shortened or record.is_summary
  end
  for line in theirs:gmatch(logs.LINE) do
    local record = logs.decode(line)
    if record and known[record.id] then
      news, has_met = {}, true
    elseif record then
      news[#news + 1], is_shortened = line, is_shortened or record.is_summary
    end
  end
  local own, other = follow(ours), follow(theirs)
  if has_met or not (is_shortened and own) then return news end
  return other and (other.time or 0) > (own.time or 0) and { summary_of(other) } or {}
end

--- Takes in the remote cache's records. Returns whether there were any new.
---@param key string
---@return boolean
function M.pull(key)
  local theirs = logs.fetch(KIND, key)
  local news = theirs ~= "" and news_in(lines_of(key), theirs) or {}
  logs.append(KIND, key, news, PATIENCE)
  return news[1] ~= nil
end

---@param record kiln.Winner
function M.add(record)
  local key = record.key
  M.pull(key)
  logs.append(KIND, key, { logs.encode(record) }, PATIENCE)
  if remote.is_set() then M.pull(key) end
  local cache = logs.own_cache()
  if cache then shorten(cache, key) end
  if remote.is_set() then logs.share(KIND, key, (lines_of(key))) end
end

--- Moves some keys' current records to their file of the archive. That is read before their logs,
--- so it cannot be replaced if another process has put newer records there.
---@param cache kiln.Cache
---@param name string
---@param keys string[]
local function archive(cache, name, keys)
  local shard, texts, lines = logs.read(cache, ARCHIVE, name), {}, {}
  local hides_another = #logs.caches() > 1 -- A forgotten winner may be in a read-only cache.
  for _, key in ipairs(keys) do
    texts[key] = logs.read(cache, KIND, key)
    local _, current = lines_of(key)
    if current and (current.winner or hides_another) then
      lines[#lines + 1] = ("\n%s %s"):format(key, summary_of(current):sub(2))
    end
  end
  for line, key in shard:gmatch "(\n(%x+) [^\n]*)" do
    if not texts[key] then lines[#lines + 1] = line end
  end
  if not cache.store:replace_log(ARCHIVE, name, shard, table.concat(lines)) then return end
  for key, text in pairs(texts) do
    cache.store:replace_log(KIND, key, text, "")
  end
end

--- If there are too many logs, archives all but those that were written last.
function M.sweep()
  local cache = logs.own_cache()
  if not cache or #files.list(cache.logs .. KIND) <= LOGS_MAX then return end
  local all, by_shard = logs.survey(cache, KIND), {}
  for i = LOGS_MAX / 2 + 1, #all do
    local name = all[i].name:sub(1, SHARD_DIGITS)
    by_shard[name] = by_shard[name] or {}
    table.insert(by_shard[name], all[i].name)
  end
  for name, keys in pairs(by_shard) do
    archive(cache, name, keys)
  end
end

function M.clear()
  logs.clear(KIND)
  logs.clear(ARCHIVE)
end

return M
