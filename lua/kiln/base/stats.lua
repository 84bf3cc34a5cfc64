-- kiln.stats: counts this process's cache hits, misses and compile time from its events.
local events = require "kiln.base.events"
local plain = require "kiln.base.plain"

local SLOWEST_KEPT = 10

---@class kiln.Stats
---@field hits integer requests answered from the cache
---@field misses integer requests that had to be run
---@field compiles integer misses that succeeded
---@field not_kept integer compiles whose results could not be cached
---@field grouped integer compiles that shared a unit with others
---@field failures integer
---@field time_spent number seconds that the misses took, added up
---@field time_saved number seconds that the hits took when they were built
---@field slowest { name: string?, backend: string, key: string, seconds: number }[] the misses
---that took longest, the slowest first
---@field memo table<"hit"|"guard miss"|"miss"|"bypass"|"time_saved", number>
local totals = {
  hits = 0,
  misses = 0,
  compiles = 0,
  not_kept = 0,
  grouped = 0,
  failures = 0,
  time_spent = 0,
  time_saved = 0,
  slowest = {},
  memo = { hit = 0, ["guard miss"] = 0, miss = 0, bypass = 0, time_saved = 0 },
}

---@param build kiln.Artifact|table
local function count_miss(build)
  totals.misses = totals.misses + 1
  totals.time_spent = totals.time_spent + build.seconds
  local slowest = totals.slowest
  local place = 1
  while slowest[place] and slowest[place].seconds >= build.seconds do
    place = place + 1
  end
  local summary =
    { name = build.name, backend = build.backend, key = build.key, seconds = build.seconds }
  table.insert(slowest, place, summary)
  slowest[SLOWEST_KEPT + 1] = nil
end

events.on("hit", function(artifact)
  totals.hits = totals.hits + 1
  totals.time_saved = totals.time_saved + artifact.seconds
end)

events.on("compile", function(artifact)
  totals.compiles = totals.compiles + 1
  if artifact.not_kept then totals.not_kept = totals.not_kept + 1 end
  if artifact.group_size then totals.grouped = totals.grouped + 1 end
  count_miss(artifact)
end)

events.on("failure", function(failure)
  totals.failures = totals.failures + 1
  if failure.outcome == "compiled" then count_miss(failure) end -- It was not a cached failure.
end)

events.on("memo", function(report)
  totals.memo[report.outcome] = totals.memo[report.outcome] + 1
  totals.memo.time_saved = totals.memo.time_saved + report.time_saved
end)

--- Returns a snapshot of the counters.
---@return kiln.Stats
return function()
  local copy = plain.copy(totals)
  copy.slowest = plain.copy(totals.slowest)
  copy.memo = plain.copy(totals.memo)
  return copy
end
