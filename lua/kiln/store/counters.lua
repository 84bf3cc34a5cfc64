-- Counts hits, misses and uncached results for `kiln cache stats`, over all the processes that use
-- a cache. core/store/counters.h has the mechanism. The sets of counters are:
--
--   totals   local hits, remote hits, misses and seconds saved
--   DIGEST   the runs that were not cached for one cause, with one such reason as its note
--   other    the same, for all the causes that came after the first CAUSES_MAX
--   remote   how often kiln-cc had trouble with a remote, with one such trouble as its note
--   zeroed   no counts, and the time of the last zeroing as its note
local core = require "kiln.base.core"
local files = require "kiln.base.files"

local M = {}

local CAUSES_MAX = 50
local FIXED_SETS = { totals = true, remote = true, zeroed = true }

---@class kiln.CacheCounts
---@field hits integer
---@field local_hits integer
---@field remote_hits integer
---@field misses integer
---@field hit_rate? number the hits' share of hits and misses, if there were any
---@field time_saved number the seconds that the hits took when they were built
---@field uncached integer
---@field reasons { reason: string, count: integer }[] the commonest first
---@field remote_errors integer
---@field remote_error? string one of them
---@field zeroed? number in seconds since 1970

--- Counts cache hits.
---@param cache { store: kiln.Store }
---@param seconds_saved number
---@param is_remote? boolean whether they were downloaded
---@param count? integer how many hits saved that time between them, if not one
function M.hit(cache, seconds_saved, is_remote, count)
  count = count or 1
  local remote = is_remote and count or 0
  cache.store:count("totals", "", count - remote, remote, 0, seconds_saved)
end

--- Counts a run whose result was cached.
---@param cache { store: kiln.Store }
function M.miss(cache)
  cache.store:count("totals", "", 0, 0, 1)
end

--- Counts a remote's failure, which there is nobody to warn of.
---@param cache { store: kiln.Store }
---@param trouble string
function M.remote_error(cache, trouble)
  cache.store:count("remote", trouble, 1)
end

--- Returns what is left of a reason without its paths and numbers.
---@param reason string
---@return string
local function cause_of(reason)
  return (reason:gsub("%S*/%S*", ""):gsub("%S+%.%w+", ""):gsub("%d+", ""))
end

---@param cache { store: kiln.Store }
---@return table<string, true> names of the sets that count uncached runs
---@return integer count
local function list_causes(cache)
  local names, count = {}, 0
  for _, name in ipairs(files.list(cache.store:counters_folder())) do
    if not FIXED_SETS[name] then
      names[name] = true
      count = count + 1
    end
  end
  return names, count
end

--- Counts a run whose result was not cached. Such a run is neither a hit nor a miss.
---@param cache { store: kiln.Store }
---@param reason string
function M.uncached(cache, reason)
  local name = core.hex(core.hash(cause_of(reason)))
  local names, count = list_causes(cache)
  if names[name] or count < CAUSES_MAX then
    cache.store:count(name, (reason:gsub("%c", " ")), 1)
  else
    cache.store:count("other", "other reasons", 1)
  end
end

---@param cache { store: kiln.Store }
---@return kiln.CacheCounts
function M.read(cache)
  local _, local_hits, remote_hits, misses, time_saved = cache.store:counts "totals"
  local remote_error, remote_errors = cache.store:counts "remote"
  local hits = local_hits + remote_hits
  local reasons, uncached = {}, 0
  for name in pairs((list_causes(cache))) do
    local reason, count = cache.store:counts(name)
    if count > 0 then table.insert(reasons, { reason = core.as_utf8(reason), count = count }) end
    uncached = uncached + count
  end
  table.sort(reasons, function(a, b)
    if a.count ~= b.count then return a.count > b.count end
    return a.reason < b.reason
  end)
  return {
    hits = hits,
    local_hits = local_hits,
    remote_hits = remote_hits,
    misses = misses,
    hit_rate = hits + misses > 0 and hits / (hits + misses) or nil,
    time_saved = time_saved,
    uncached = uncached,
    reasons = reasons,
    remote_errors = remote_errors,
    remote_error = remote_errors > 0 and core.as_utf8(remote_error) or nil,
    zeroed = tonumber((cache.store:counts "zeroed")),
  }
end

--- Zeroes all the counters.
---@param cache { store: kiln.Store }
---@return boolean? ok
---@return string? reason
function M.zero(cache)
  -- The folder is emptied and not removed, since other processes may be adding files to it.
  local folder = cache.store:counters_folder()
  if core.kind(folder) ~= "folder" then core.remove(folder) end
  for _, name in ipairs(files.list(folder)) do
    local ok, reason = core.remove(folder .. "/" .. name)
    if not ok then return nil, reason end
  end
  cache.store:count("zeroed", ("%d"):format(core.time()))
  return true
end

return M
