-- Gives `kiln explain` what it needs to know of a command of kiln-cc, and says why a command that
-- has not been run would miss. A command's summary has its arguments, and a digest of everything
-- else that is in its key.
local core = require "kiln.base.core"
local invocations = require "kiln.front.cc.invocations"
local secrets = require "kiln.front.cc.secrets"
local summaries = require "kiln.engine.explain.summaries"

local M = {}

local DIGEST_SIZE = 4

---@param invocation kiln.Invocation
---@param level kiln.KeyLevel
---@return kiln.LevelSummary
local function summarise_level(invocation, level)
  local summary = { env = {}, parts = {} }
  for _, variable in ipairs(invocations.variables(invocation, level)) do
    summary.env[variable:match "^[^=]*"] = core.hash(variable):sub(1, DIGEST_SIZE)
  end
  for i, part in ipairs(invocations.key_parts(invocation, level)) do
    local name = invocations.PART_NAMES[level][i]
    if name then summary.parts[name] = core.digest(part):sub(1, DIGEST_SIZE) end
  end
  return summary
end

--- Encodes an invocation's summary.
---@param invocation kiln.Invocation
---@param key string the one of its keys that the summary is for
---@param restores? string[] the files that the command leaves
---@return string
function M.summary(invocation, key, restores)
  local keys, levels = {}, {}
  local is_covered = true
  for i, level in ipairs(invocations.LEVELS) do
    keys[i] = invocations.key(invocation, level)
    if is_covered then levels[i] = summarise_level(invocation, level) end
    if keys[i] == key then is_covered = false end
  end
  local argv = secrets.masked(invocation, invocation.argv)
  return summaries.of_command(argv, { keys = keys, levels = levels, restores = restores or {} })
end

--- Stores the summary of an entry that has just been built, downloaded or copied.
---@param invocation kiln.Invocation
---@param cache kiln.Cache
---@param record string
function M.remember(invocation, cache, record)
  local entry = cache.store:describe(record)
  local restores = core.decode(cache.store:changes(record))
  cache.store:put_summary(entry.key, M.summary(invocation, entry.key, restores))
end

--- Says why an invocation that has no valid entry is a cache miss.
---@param invocation kiln.Invocation
---@return string[] reasons
function M.miss(invocation)
  local names = {}
  for _, word in ipairs(invocation.argv) do
    if word:find "^[^-]" then table.insert(names, word:match "[^/]*$") end
  end
  local summary = summaries.read(M.summary(invocation, invocations.key(invocation, "whole")))
  local search_path = invocation.variables.PATH
  return require("kiln.engine.explain").command(invocations.BACKEND, names, summary, search_path)
end

return M
