-- Tuning keeps its timings and winners in the store's append-only logs (core/store/log.h), which
-- outlive the cache's entries. This file has the format of their lines, and the ways to read,
-- append to and share a log. timings.lua and winner_log.lua say what the records mean.
--
--   log      = line*
--   line     = "\n" checksum " " json
--   checksum = the first 8 hexadecimal digits of the hash of the json
--
-- A line begins with its newline, so that a line which a crash cut short cannot spoil the next. The
-- checksum then tells readers to skip the damaged line.
local caches = require "kiln.store"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local events = require "kiln.base.events"
local files = require "kiln.base.files"
local json = require "kiln.base.json"
local plain = require "kiln.base.plain"
local remote = require "kiln.remote"

local M = {}

local CHECKSUM_DIGITS = 8
local JSON_START = #"\n" + CHECKSUM_DIGITS + #" " + 1

--- A pattern that matches one line of a log.
M.LINE = "\n[^\n]*"

---@param text string
---@return string
local function checksum(text)
  return core.hex(core.hash(text)):sub(1, CHECKSUM_DIGITS)
end

---@param record table
---@return string line
function M.encode(record)
  local text = json.encode(record, { keep_bytes = true })
  return ("\n%s %s"):format(checksum(text), text)
end

--- Tells whether a line matches its checksum.
---@param line string
---@return boolean
function M.is_intact(line)
  return line:sub(2, CHECKSUM_DIGITS + 1) == checksum(line:sub(JSON_START))
end

---@param line string
---@return table? record nil if the line is damaged
function M.decode(line)
  if not M.is_intact(line) then return nil end
  return (json.decode(line:sub(JSON_START)))
end

--- Lists the caches whose logs are read. A read-only cache comes before the private cache that
--- takes its writes, so that later lines come later.
---@return kiln.Cache[]
function M.caches()
  local list = {}
  if not config.values.cache then return list end
  for _, cache in ipairs(caches.readable()) do
    table.insert(list, 1, cache)
  end
  return list
end

--- Returns the cache whose logs this process may rewrite, if there is one.
---@return kiln.Cache?
function M.writable_cache()
  local cache = config.values.cache and caches.readable()[1]
  if cache and cache.writable then return cache end
  return nil
end

--- Returns a whole log, or "" if there is none.
---@param cache kiln.Cache
---@param kind string the folder that the log is in, such as "timings"
---@param name string
---@return string
function M.read(cache, kind, name)
  return files.read(("%s%s/%s"):format(cache.logs, kind, name)) or ""
end

--- Appends lines to a log. A failure is only a warning, because the caller already has its result.
---@param kind string
---@param name string
---@param lines string[]
---@param timeout? number the seconds to wait for another writer, if the order of lines matters
function M.append(kind, name, lines, timeout)
  if not (config.values.cache and lines[1]) then return end
  local ok, reason = caches.for_misses().store:append(kind, name, table.concat(lines), timeout)
  if not ok then events.warn("cannot store what tuning has found: %s", reason) end
end

--- Returns the name of the document that is a log's copy in a remote cache.
---@param kind string
---@param name string
---@return string
function M.document_name(kind, name)
  return kind .. "/" .. name
end

--- Returns the remote cache's copy of a log, or "" if there is none.
---@param kind string
---@param name string
---@return string
function M.download(kind, name)
  return caches.can_keep() and remote.get(M.document_name(kind, name)) or ""
end

--- Replaces the remote cache's copy of a log.
---@param kind string
---@param name string
---@param text string
function M.upload(kind, name, text)
  remote.put(M.document_name(kind, name), text)
end

--- Lists a cache's logs of one kind, the most recently written first.
---@param cache kiln.Cache
---@param kind string
---@return { name: string, bytes: integer, written: number }[]
function M.list(cache, kind)
  local items = core.decode(cache.store:survey_logs(kind))
  local list = {}
  for i = 1, #items, 3 do
    local name, bytes, written = unpack(items, i, i + 2)
    table.insert(list, { name = name, bytes = bytes, written = written })
  end
  table.sort(list, function(a, b)
    return a.written > b.written
  end)
  return list
end

--- Lists the names of the logs of one kind in all caches, in order.
---@param kind string
---@return string[]
function M.names(kind)
  local names = {}
  for _, cache in ipairs(M.caches()) do
    for _, name in ipairs(files.list(cache.logs .. kind)) do
      names[name] = true
    end
  end
  return plain.sorted_keys(names)
end

--- Removes all logs of one kind.
---@param kind string
function M.clear(kind)
  local ok, reason = core.remove(caches.for_misses().logs .. kind)
  if not ok then errors.raise("system", "cannot clear the %s: %s", kind, reason) end
end

return M
