-- kiln.winners: lists, pins, forgets, exports and imports the stored winners of autotuning.
-- Every change is a new record in the winner's log, which winner_log.lua keeps.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local json = require "kiln.base.json"
local plain = require "kiln.base.plain"
local winner_log = require "kiln.tune.winner_log"

---@class kiln.Winners
local M = {}

---@class kiln.CandidateSources
---@field digest string a digest of the candidates, with cache keys in place of compiled code
---@field dependencies kiln.DependencyValues

--- The stored record of a winner. The names of its fields are part of stored formats.
---@class kiln.Winner
---@field key string a digest of the spec's name, the problem or tuning key, and the devices
---@field name string the spec's
---@field problem string
---@field device string
---@field winner? string the winning candidate's name; nil if the winner has been forgotten
---@field parameters? table<string, any> the winner's value on each axis
---@field seconds? number
---@field pinned? boolean
---@field id? string identifies this record
---@field replaces? string|false the id of the record before it, or false for whichever is current
---@field time? number when it was stored, in seconds since 1970
---@field is_summary? boolean whether the records before it have been dropped
---@field code? string a digest of the code of the winner and of the reference, compiled alone
---@field grouped_code? string the same for the code that was timed, if a group made that differ
---@field check? string a digest of how candidates were verified
---@field search? string a digest of which candidates there are, and of the search options
---@field tried_on? kiln.Problem the problem that the trials ran on, if the key does not fix it
---@field tried? integer[] the numbers of the measured candidates; nil if the record was imported
---@field evidence? string a digest of the code of the measured candidates
---@field sources? kiln.CandidateSources what those were built from, if they may have been grouped
---@field uses? kiln.TrialDependencies those of all the measured candidates
---@field own_uses? kiln.TrialDependencies those of the winner and the reference
---@field portable_uses? kiln.TrialDependencies those of `own_uses` that another machine can check

local EXPORT_FORMAT = 1
local KEY_PREFIX_MIN = 6 -- A shorter word is never taken for the start of a key.
local KEY_PATTERN = "^" .. ("%x"):rep(32) .. "$"

local LISTED_FIELDS =
  { "key", "name", "problem", "device", "winner", "parameters", "seconds", "pinned" }
local EXPORTED_FIELDS = core.flatten {
  LISTED_FIELDS,
  "code",
  "grouped_code",
  "check",
  "search",
  "tried_on",
  "portable_uses",
}
-- The other exported fields are strings, and must be present.
local OPTIONAL_TYPES = {
  parameters = "table",
  seconds = "number",
  pinned = "boolean",
  code = "string",
  grouped_code = "string",
  check = "string",
  search = "string",
  tried_on = "table",
  portable_uses = "table",
}

M.current = winner_log.current
M.pull = winner_log.pull

---@param record kiln.Winner
---@param previous kiln.Winner|false|nil
local function append(record, previous)
  record.id = plain.hash { record.key, core.pid(), core.now(), core.time() }
  record.replaces = previous and previous.id
  record.time = core.time()
  record.is_summary = nil
  winner_log.add(record)
end

--- Stores a record. It takes effect unless another process or machine has replaced `previous`
--- first.
---@param record kiln.Winner gets its `id` here
---@param previous kiln.Winner|false|nil the current record, nil if there is none, or false to
---replace whichever is current
function M.propose(record, previous)
  append(record, previous)
  winner_log.archive_oldest()
end

--- Stores records in place of whichever are current.
---@param records kiln.Winner[]
---@return integer count
local function overwrite(records)
  for _, record in ipairs(records) do
    append(record, false)
  end
  winner_log.archive_oldest()
  return #records
end

---@param record table
---@param fields string[]
---@return table
local function pick(record, fields)
  local picked = {}
  for _, field in ipairs(fields) do
    picked[field] = record[field]
  end
  return picked
end

---@param key string
---@param record kiln.Winner
---@param which? string
---@return boolean
local function is_selected(key, record, which)
  if which == nil or record.name == which then return true end
  return #which >= KEY_PREFIX_MIN and key:sub(1, #which) == which
end

--- Finds the current winners, sorted by name and then by problem.
---@param which? string
---@return kiln.Winner[]
local function find(which)
  local found = {}
  for key, record in pairs(winner_log.all()) do
    if is_selected(key, record, which) and record.winner then table.insert(found, record) end
  end
  table.sort(found, function(a, b)
    return a.name .. "\0" .. a.problem .. a.key < b.name .. "\0" .. b.problem .. b.key
  end)
  return found
end

--- Lists the stored winners.
---@param which? string a tuning spec's name, or the start of a winner's key; by default, all
---@return kiln.Winner[]
function M.list(which)
  local list = {}
  for i, record in ipairs(find(which)) do
    list[i] = pick(record, LISTED_FIELDS)
  end
  return list
end

--- Changes some stored winners, or raises an error if there are none.
---@param which any
---@param change fun(record: kiln.Winner)
---@return integer count
local function update(which, change)
  local found = type(which) == "string" and find(which) or {}
  if not found[1] then errors.raise("usage", "no stored winner has the name or key '%s'", which) end
  for _, record in ipairs(found) do
    change(record)
  end
  return overwrite(found)
end

--- Pins winners. kiln.tune then takes each by its name and with no trial, however it changes.
---@param which string a tuning spec's name, or the start of a winner's key
---@param candidate? string the name of a candidate to pin in place of the winner
---@return integer count how many winners were pinned
function M.pin(which, candidate)
  return update(which, function(record)
    if candidate and candidate ~= record.winner then
      record.winner = candidate
      record.parameters, record.seconds, record.code, record.search = nil, nil, nil, nil
    end
    record.pinned = true
  end)
end

--- Unpins winners, so that each is validated again before it is used.
---@param which string a tuning spec's name, or the start of a winner's key
---@return integer count how many winners were unpinned
function M.unpin(which)
  return update(which, function(record)
    record.pinned = nil
  end)
end

--- Forgets winners, so that kiln.tune searches again. The stored timings are kept.
---@param which string a tuning spec's name, or the start of a winner's key
---@return integer count how many winners were forgotten
function M.forget(which)
  return update(which, function(record)
    record.winner = nil
    record.pinned = nil
  end)
end

--- Removes all winners and all timings.
function M.clear()
  winner_log.clear()
  require("kiln.tune.timings").clear()
end

--- Returns stored winners as JSON, for `import` on another machine.
---@param which? string a tuning spec's name, or the start of a winner's key; by default, all
---@return string
function M.export(which)
  local list = {}
  for i, record in ipairs(find(which)) do
    list[i] = pick(record, EXPORTED_FIELDS)
  end
  local order = core.flatten { "format", "winners", EXPORTED_FIELDS }
  local options = { indent = true, order = order, keep_bytes = true }
  return json.encode({ format = EXPORT_FORMAT, winners = list }, options)
end

---@param field string
---@param value any
---@return boolean
local function is_valid_field(field, value)
  if OPTIONAL_TYPES[field] then return value == nil or type(value) == OPTIONAL_TYPES[field] end
  if type(value) ~= "string" then return false end
  return field ~= "key" or value:find(KEY_PATTERN) ~= nil
end

---@param exported any
---@param index integer its position in the list, for an error
---@return kiln.Winner
local function read_exported(exported, index)
  local record = type(exported) == "table" and pick(exported, EXPORTED_FIELDS) or {}
  for _, field in ipairs(EXPORTED_FIELDS) do
    if not is_valid_field(field, record[field]) then
      errors.raise("usage", "winner %d has no proper '%s'", index, field)
    end
  end
  return record
end

---@param text string
---@return table? winners
---@return string? reason why the text is not an export
local function parse_export(text)
  local saved, reason = json.read_saved(text)
  if not saved then return nil, reason end
  if type(saved.winners) ~= "table" then return nil, "there is no list of 'winners'" end
  if saved.format ~= EXPORT_FORMAT then
    return nil, "'format' must be the number " .. EXPORT_FORMAT
  end
  return saved.winners
end

--- Stores exported winners in place of any others. If any is malformed, none is stored.
---@param text string what `export` returned
---@return integer count how many winners were stored
function M.import(text)
  local exported, reason = parse_export(tostring(text))
  if not exported then
    return errors.raise("usage", "expected winners as they were exported: %s", reason)
  end
  local records = {}
  for i, each in ipairs(exported) do
    records[i] = read_exported(each, i)
  end
  return overwrite(records)
end

--- Stores a bundle's winners in place of any others that are not pinned.
---@param archive kiln.Archive
---@return integer count how many winners the bundle has
function M.import_bundle(archive)
  local records = archive:records "winners"
  for _, record in ipairs(records) do
    local current = M.current(record.winner.key)
    if not (current and current.pinned) then M.propose(record.winner, false) end
  end
  return #records
end

return M
