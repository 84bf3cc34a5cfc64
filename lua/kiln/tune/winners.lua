-- kiln.winners: the stored winner of each contest.
local chains = require "kiln.tune.winner_log"
local core = require "kiln.base.core"
local dkjson = require "dkjson"
local errors = require "kiln.base.errors"
local json = require "kiln.base.json"
local plain = require "kiln.base.plain"

---@class kiln.Winners
local M = {}

local FORMAT, KEY_DIGITS = 1, 6
local LISTED = { "key", "name", "problem", "device", "winner", "parameters", "seconds", "pinned" }
local EXPORTED = { "code", "check", "search", "tried_on", "portable_uses" }
local KEY = "^" .. ("%x"):rep(32) .. "$"
local OPTIONAL = { -- The other fields are strings.
  parameters = "table",
  seconds = "number",
  pinned = "boolean",
  code = "string",
  check = "string",
  search = "string",
  tried_on = "table",
  portable_uses = "table",
}

---@class kiln.Winner
---@field key string of the contest: its name, problem and devices
---@field name string
---@field problem string
---@field device string
---@field winner? string none if it has been forgotten
---@field parameters? table<string, any>
---@field seconds? number
---@field pinned? boolean
---@field id? string
---@field replaces? string|false false for whichever came last
---@field time? number when it was stored, in seconds since 1970
---@field is_summary? boolean whether the records before it have been dropped
---@field code? string the winner's
---@field check? string a digest of how candidates were verified
---@field search? string and of which there were, and how they were searched
---@field tried_on? kiln.Problem if the key does not fix that
---@field tried? integer[] which candidates; none if it was imported
---@field evidence? string a digest of their code
---@field uses? kiln.Uses of all that were tried
---@field own_uses? kiln.Uses of the winner and the reference
---@field portable_uses? kiln.Uses those that count on another machine too

M.current, M.pull = chains.current, chains.pull

---@param record kiln.Winner
---@param previous kiln.Winner|false|nil false for whichever there is
local function add(record, previous)
  record.replaces, record.time, record.is_summary = previous and previous.id, core.time(), nil
  record.id = plain.hash { record.key, core.pid(), core.now(), core.time() }
  chains.add(record)
end

--- Stores a record, unless another process or machine has already replaced `previous`.
---@param record kiln.Winner
---@param previous kiln.Winner|false|nil
function M.propose(record, previous)
  add(record, previous)
  chains.sweep()
end

--- Stores records in place of whichever there are.
---@param records kiln.Winner[]
---@return integer count
local function impose(records)
  for _, record in ipairs(records) do
    add(record, false)
  end
  chains.sweep()
  return #records
end

---@param record table
---@param ... string[] lists of fields
---@return table
local function pick(record, ...)
  local picked = {}
  for _, field in ipairs(core.flatten { ... }) do
    picked[field] = record[field]
  end
  return picked
end

--- By name, then by problem.
---@param word? string a contest's name, or the start of its key
---@return kiln.Winner[]
local function matching(word)
  local found = {}
  for key, record in pairs(chains.all()) do
    local is_named = word == nil
      or record.name == word
      or #word >= KEY_DIGITS and key:sub(1, #word) == word
    found[#found + 1] = record.winner and is_named and record or nil
  end
  table.sort(found, function(a, b)
    return a.name .. "\0" .. a.problem .. a.key < b.name .. "\0" .. b.problem .. b.key
  end)
  return found
end

--- The stored winners: all, or those of contests with a name or key.
---@param word? string
---@return kiln.Winner[]
function M.list(word)
  local list = matching(word)
  for i, record in ipairs(list) do
    list[i] = pick(record, LISTED)
  end
  return list
end

---@param word any
---@param change fun(record: kiln.Winner)
---@return integer count
local function amend(word, change)
  local found = type(word) == "string" and matching(word) or {}
  if not found[1] then errors.raise("usage", "no stored winner has the name or key '%s'", word) end
  for _, record in ipairs(found) do
    change(record)
  end
  return impose(found)
end

--- Has contests take their winner, or another candidate, by its name and with no trial.
---@param word string
---@param candidate? string
---@return integer count
function M.pin(word, candidate)
  return amend(word, function(record)
    if candidate and candidate ~= record.winner then
      record.winner, record.parameters, record.seconds = candidate, nil, nil
      record.code, record.search = nil, nil
    end
    record.pinned = true
  end)
end

---@param word string
---@return integer count
function M.unpin(word)
  return amend(word, function(record)
    record.pinned = nil
  end)
end

--- Has contests search again. Their timings are kept.
---@param word string
---@return integer count
function M.forget(word)
  return amend(word, function(record)
    record.winner, record.pinned = nil, nil
  end)
end

--- Removes all winners and timings.
function M.clear()
  chains.clear()
  require("kiln.tune.timings").clear()
end

--- The stored winners as JSON, for `import`.
---@param word? string
---@return string
function M.export(word)
  local list = matching(word)
  for i, record in ipairs(list) do
    list[i] = pick(record, LISTED, EXPORTED)
  end
  local order = core.flatten { "format", "winners", LISTED, EXPORTED }
  local manner = { indent = true, keyorder = order }
  return dkjson.encode({ format = FORMAT, winners = json.exact(list) }, manner) --[[@as string]]
end

---@param saved any
---@param index integer
---@return kiln.Winner
local function read_exported(saved, index)
  local record = type(saved) == "table" and pick(saved, LISTED, EXPORTED) or {}
  for _, field in ipairs(core.flatten { LISTED, EXPORTED }) do
    local value, optional = record[field], OPTIONAL[field]
    local is_proper = type(value) == (optional or "string") or optional and value == nil
    if not is_proper or field == "key" and not value:find(KEY) then
      errors.raise("usage", "winner %d has no proper '%s'", index, field)
    end
  end
  return record
end

---@param text string
---@return table? winners
---@return string? why there are none
local function parse(text)
  local saved, reason = json.read_saved(text)
  if not saved then return nil, reason end
  if type(saved.winners) ~= "table" then return nil, "there is no list of 'winners'" end
  if saved.format ~= FORMAT then return nil, "'format' must be the number " .. FORMAT end
  return saved.winners
end

--- Stores exported winners in place of any others: all of them, or if one is malformed, none.
---@param text string
---@return integer count
function M.import(text)
  local saved, reason = parse(tostring(text))
  if not saved then
    return errors.raise("usage", "expected winners as they were exported: %s", reason)
  end
  local list = {}
  for i, each in ipairs(saved) do
    list[i] = read_exported(each, i)
  end
  return impose(list)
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
