-- Timing. Each candidate runs a heat; those still in the running then take turns, so that a slow
-- spell of the machine falls on them all. One is dropped when even its best time is well behind.
local M = {}

local SAMPLE_SECONDS, FIRST_WARM_UP, WARM_UP = 2e-4, 0.02, 0.001
local HEAT, ENOUGH, MOST = 3, 7, 31 -- samples
local ENOUGH_SECONDS, MOST_SECONDS = 0.01, 1
--- How far behind the leader a candidate may be, after so many samples.
local MARGINS = { [0] = 2, 1.4, 1.25, 1.15, 1.1, 1.07 }
local COLD_START = 0.005 -- Threads may have had to start in a first run.
local TIE, NOISY_TIE = 1.02, 1.03

---@class kiln.Racer
---@field sample fun(calls: integer): number the seconds that each of so many calls took
---@field first number the seconds that its first call took
---@field is_cold? boolean whether that may have included any amount of setting up
---@field index? integer the caller's
---@field samples? number[] in order of size
---@field calls? integer in each sample
---@field is_dropped? boolean

---@class kiln.Race
---@field leader number the best time from earlier races
---@field repeats boolean whether a sample may be of many calls
---@field entered kiln.Racer[]
---@field quickest? number of their first runs, or the leader
---@field field kiln.Racer[] those that have come through their heats, and have not been dropped
---@field is_warm? boolean
local Race = {}
Race.__index = Race

---@param leader number
---@param repeats boolean
---@return kiln.Race
function M.new(leader, repeats)
  return setmetatable({ leader = leader, repeats = repeats, entered = {}, field = {} }, Race)
end

---@param samples number[]
---@param fraction number
---@return number
local function quantile(samples, fraction)
  return samples[math.max(1, math.ceil(#samples * fraction))]
end

--- Whether a time, the best of so many samples, is too far behind to be worth more.
---@param seconds number
---@param count integer
---@param best number
---@return boolean
local function trails(seconds, count, best)
  return seconds > best * MARGINS[math.min(count, #MARGINS)]
end

---@return number
function Race:best()
  local best = self.leader
  for _, racer in ipairs(self.field) do
    best = math.min(best, quantile(racer.samples, 0.5))
  end
  return best
end

---@param racer kiln.Racer
---@param best number
---@return boolean
local function take_sample(racer, best)
  local samples = racer.samples or {}
  samples[#samples + 1] = racer.sample(racer.calls)
  table.sort(samples)
  local least = math.min(samples[1], racer.first)
  -- A short kernel's first run is mostly overhead, so it is no second opinion on a sample.
  local is_sure = #samples >= HEAT or least > COLD_START
  racer.is_dropped = is_sure and trails(least, #samples, best)
  return not racer.is_dropped
end

--- Also finds how many calls make a sample long enough to time.
---@param racer kiln.Racer
function Race:warm_up(racer)
  local left = FIRST_WARM_UP
  if self.is_warm then left = racer.is_cold and WARM_UP or WARM_UP - racer.first end
  racer.calls, self.is_warm = 1, true
  for _ = 1, MOST * MOST do
    if left <= 0 then return end
    local each = math.max(racer.sample(racer.calls), 1e-9)
    left = left - each * racer.calls
    racer.calls = self.repeats and math.min(math.ceil(SAMPLE_SECONDS / each), racer.calls * 8) or 1
  end
end

--- Drops a racer if its first run alone says so.
---@param racer kiln.Racer
---@param best number
---@return boolean
local function is_hopeless(racer, best)
  racer.is_dropped = not racer.is_cold and racer.first > best * MARGINS[0] + COLD_START
  racer.samples = { racer.is_dropped and racer.first or nil }
  return racer.is_dropped
end

--- Takes a racer that has had its first run. Returns false if that was enough.
---@param racer kiln.Racer
---@return boolean
function Race:enter(racer)
  racer.is_cold = racer.is_cold or not self.quickest -- The process itself is cold.
  self.quickest = math.min(self.quickest or self.leader, racer.first)
  if is_hopeless(racer, self.quickest) then return false end
  self.entered[#self.entered + 1] = racer
  return true
end

---@param racer kiln.Racer
function Race:heat(racer)
  local best = self:best()
  if is_hopeless(racer, best) then return end
  self:warm_up(racer)
  for _ = 1, HEAT do
    if not take_sample(racer, best) then return end
  end
  self.field[#self.field + 1] = racer
end

---@param racer kiln.Racer
---@return boolean
local function needs_more(racer)
  local count = #racer.samples
  local spent = count * racer.calls * quantile(racer.samples, 0.5)
  return count < MOST and spent < MOST_SECONDS and (count < ENOUGH or spent < ENOUGH_SECONDS)
end

--- The likeliest go first, to set a pace that spares the rest their samples.
---@param heats_only? boolean then all are dropped, and any that stays near the lead runs again
function Race:run(heats_only)
  table.sort(self.entered, function(a, b)
    return a.first < b.first
  end)
  for _, racer in ipairs(self.entered) do
    self:heat(racer)
    racer.is_dropped = racer.is_dropped or heats_only
  end
  if not heats_only then self:final() end
end

function Race:final()
  repeat
    local best, field, has_run = self:best(), {}, false
    for _, racer in ipairs(self.field) do
      racer.is_dropped = trails(racer.samples[1], #racer.samples, best)
      if not racer.is_dropped and needs_more(racer) then
        take_sample(racer, best)
        has_run = true
      end
      if not racer.is_dropped then field[#field + 1] = racer end
    end
    self.field = field
  until not has_run
end

--- The median, and half the distance between the quartiles.
---@param racer kiln.Racer
---@return kiln.Verdict
function M.verdict(racer)
  local samples = racer.samples or {}
  return {
    status = racer.is_dropped and "dropped" or "timed",
    seconds = quantile(samples, 0.5),
    spread = (quantile(samples, 0.75) - quantile(samples, 0.25)) / 2,
    samples = #samples,
  }
end

--- Whether a candidate would still be dropped, if the leader had this time.
---@param verdict kiln.Verdict
---@param best number
---@return boolean
function M.is_behind(verdict, best)
  return trails(verdict.seconds, verdict.samples, best)
end

---@param verdict kiln.Verdict
---@param best kiln.Verdict
---@return boolean
local function is_tied(verdict, best)
  local is_within_noise = verdict.seconds - best.seconds <= 2 * (verdict.spread + best.spread)
  return verdict.seconds <= best.seconds * (is_within_noise and NOISY_TIE or TIE)
end

--- The first that cannot be told from the fastest, so that noise does not pick among equals.
---@generic T: { verdict: kiln.Verdict? }
---@param candidates T[] as they were listed
---@return T?
function M.choose(candidates)
  local best = { seconds = math.huge }
  for _, candidate in ipairs(candidates) do
    local verdict = candidate.verdict or {}
    if (verdict.seconds or math.huge) < best.seconds then best = verdict end
  end
  for _, candidate in ipairs(candidates) do
    local verdict = candidate.verdict or {}
    if verdict.seconds and is_tied(verdict, best) then return candidate end
  end
  return nil
end

return M
