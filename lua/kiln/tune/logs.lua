-- Tuning's records, in the store's logs (core/store/log.h). A record is a line: a newline, in case
-- the last was cut short, then a checksum, a space and JSON.
local caches = require "kiln.store"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local dkjson = require "dkjson"
local events = require "kiln.base.events"
local files = require "kiln.base.files"
local json = require "kiln.base.json"
local plain = require "kiln.base.plain"
local remote = require "kiln.remote"

local M = {}

local CHECK_DIGITS = 8

M.LINE = "\n[^\n]*"

---@param text string
---@return string
local function checksum(text)
  return core.hex(core.hash(text)):sub(1, CHECK_DIGITS)
end

---@param record table
---@return string line
function M.encode(record)
  local text = dkjson.encode(json.exact(record)) --[[@as string]]
  return ("\n%s %s"):format(checksum(text), text)
end

---@param line string
---@return boolean
function M.is_whole(line)
  return line:sub(2, CHECK_DIGITS + 1) == checksum(line:sub(CHECK_DIGITS + 3))
end

---@param line string
---@return table? record if the line is whole
function M.decode(line)
  if not M.is_whole(line) then return nil end
  return (dkjson.decode(line, CHECK_DIGITS + 3, nil, nil)) --[[@as table?]]
end

--- The caches whose logs count, the oldest first.
---@return kiln.Cache[]
function M.caches()
  local list = {}
  for _, cache in ipairs(config.values.cache and caches.readable() or {}) do
    table.insert(list, 1, cache)
  end
  return list
end

--- The cache whose logs this process may change, if any.
---@return kiln.Cache?
function M.own_cache()
  local cache = config.values.cache and caches.readable()[1]
  return cache and cache.writable and cache or nil
end

---@param cache kiln.Cache
---@param kind string
---@param name string
---@return string
function M.read(cache, kind, name)
  return files.read(("%s%s/%s"):format(cache.logs, kind, name)) or ""
end

---@param kind string
---@param name string
---@param lines string[]
---@param patience? number seconds to wait for another writer, if their order matters
function M.append(kind, name, lines, patience)
  if not (config.values.cache and lines[1]) then return end
  local ok, reason = caches.for_misses().store:append(kind, name, table.concat(lines), patience)
  if not ok then events.warn("cannot store what tuning has found: %s", reason) end
end

--- The remote cache's copy of a log.
---@param kind string
---@param name string
---@return string
function M.fetch(kind, name)
  return caches.can_keep() and remote.get(kind .. "/" .. name) or ""
end

--- Replaces that.
---@param kind string
---@param name string
---@param text string
function M.share(kind, name, text)
  remote.put(kind .. "/" .. name, text)
end

--- The logs of a kind, the last written first.
---@param cache kiln.Cache
---@param kind string
---@return { name: string, bytes: integer, written: number }[]
function M.survey(cache, kind)
  local fields, list = core.decode(cache.store:survey_logs(kind)), {}
  for i = 1, #fields, 3 do
    list[#list + 1] = { name = fields[i], bytes = fields[i + 1], written = fields[i + 2] }
  end
  table.sort(list, function(a, b)
    return a.written > b.written
  end)
  return list
end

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

--- Removes all logs of a kind.
---@param kind string
function M.clear(kind)
  local ok, reason = core.remove(caches.for_misses().logs .. kind)
  if not ok then
    require("kiln.base.errors").raise("system", "cannot clear the %s: %s", kind, reason)
  end
end

return M
