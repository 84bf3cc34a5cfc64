-- Tuning's records, in the store's logs: a line of JSON each. They are never evicted.
local caches = require "kiln.cache"
local config = require "kiln.config"
local core = require "kiln.core"
local dkjson = require "dkjson"
local events = require "kiln.events"
local files = require "kiln.files"
local plain = require "kiln.plain"
local remote = require "kiln.remote"

local M = {}

local CHECK_DIGITS = 8

---@param text string
---@return string
local function checksum(text)
  return core.hex(core.hash(text)):sub(1, CHECK_DIGITS)
end

---@param kind string
---@param name string
---@param lines string[]
local function add_lines(kind, name, lines)
  if not (config.values.cache and lines[1]) then return end
  local ok, reason = caches.for_misses().store:append(kind, name, table.concat(lines))
  if not ok then events.warn("cannot store what tuning has found: %s", reason) end
end

---@param kind string
---@param name string
---@return string
local function whole_log(kind, name)
  local parts, readable = {}, config.values.cache and caches.readable() or {}
  for i = #readable, 1, -1 do
    parts[#parts + 1] = files.read(("%s%s/%s"):format(readable[i].logs, kind, name))
  end
  return table.concat(parts)
end

--- Each line has a checksum, and begins with a newline in case the last was cut short.
---@param kind string
---@param name string
---@param records table[]
function M.append(kind, name, records)
  local lines = {}
  for i, record in ipairs(records) do
    local text = dkjson.encode(record) --[[@as string]]
    lines[i] = ("\n%s %s"):format(checksum(text), text)
  end
  add_lines(kind, name, lines)
end

--- Adds the lines that only the remote cache has. Returns whether there were any.
---@param kind string
---@param name string
---@return boolean
function M.pull(kind, name)
  if not caches.can_keep() then return false end
  local theirs, known, news = remote.get(kind .. "/" .. name), {}, {}
  for line in (theirs and whole_log(kind, name) or ""):gmatch "\n[^\n]*" do
    known[line] = true
  end
  for line in (theirs or ""):gmatch "\n[^\n]*" do
    news[#news + 1] = not known[line] and line or nil
  end
  add_lines(kind, name, news)
  return news[1] ~= nil
end

--- Gives the remote cache all the lines that either has.
---@param kind string
---@param name string
function M.push(kind, name)
  if not remote.is_set() then return end
  M.pull(kind, name)
  remote.put(kind .. "/" .. name, whole_log(kind, name))
end

--- The records that are whole, oldest first.
---@param kind string
---@param name string
---@return table[]
function M.read(kind, name)
  local records = {}
  for check, text in whole_log(kind, name):gmatch "\n(%x+) ([^\n]*)" do
    if check == checksum(text) then records[#records + 1] = dkjson.decode(text, 1, nil, nil) end
  end
  return records
end

---@param kind string
---@return string[]
function M.names(kind)
  local names = {}
  for _, cache in ipairs(caches.readable()) do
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
  if not ok then require("kiln.errors").raise("system", "cannot clear the %s: %s", kind, reason) end
end

return M
