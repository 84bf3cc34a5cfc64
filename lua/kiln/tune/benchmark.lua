-- Times candidates against each other, with as few samples as will tell them apart.
--
-- In the first round, each candidate is warmed up and sampled a few times. The candidates that are
-- still close to the best then take turns, so that a slow spell of the machine affects them all
-- alike. A candidate is dropped as soon as even its fastest sample is well behind the best median.
local M = {}

local SAMPLE_SECONDS = 2e-4 -- A sample repeats a short call until it lasts this long.
local FIRST_WARM_UP_SECONDS = 0.02 -- The first candidate also has to warm up the processor.
local WARM_UP_SECONDS = 0.001
local WARM_UP_SAMPLES_MAX = 961
local CALLS_GROWTH_MAX = 8 -- The calls in a sample grow by at most this factor at a time.
local COLD_START_SECONDS = 0.005 -- A first run may have had to start threads.

local FIRST_ROUND_SAMPLES = 3
-- A candidate is sampled until it has reached both of the minimums, or either of the maximums.
local SAMPLES_MIN, SAMPLES_MAX = 7, 31
local SECONDS_MIN, SECONDS_MAX = 0.01, 1

-- How many times slower than the best a candidate may be, by the number of its samples.
local MARGINS = { [0] = 2, 1.4, 1.25, 1.15, 1.1, 1.07 }
-- A time within this factor of the best is a tie. The second factor is for overlapping spreads.
local TIE, NOISY_TIE = 1.02, 1.03

--- A candidate as the benchmark sees it.
---@class kiln.TimedCandidate
---@field sample fun(calls: integer): number runs it so many times, and returns the seconds per call
---@field first number the seconds that its first run took
---@field is_cold? boolean whether the first run may have included any amount of setting up
---@field index? integer for the caller's own use
---@field samples? number[] in ascending order
---@field calls? integer the number of calls in each sample
---@field is_dropped? boolean

---@class kiln.Benchmark
---@field earlier_best number the best time from earlier benchmarks
---@field can_repeat boolean whether one sample may make many calls
---@field candidates kiln.TimedCandidate[] those that were not dropped after their first run
---@field best_first_run? number the fastest first run so far, or `earlier_best` if that is less
---@field finalists kiln.TimedCandidate[] those that passed the first round and are not yet dropped
---@field is_warm? boolean whether any candidate has been warmed up
local Benchmark = {}
Benchmark.__index = Benchmark

---@param earlier_best number the best time of the candidates measured before, or math.huge
---@param can_repeat boolean false if a call spoils the input of the next
---@return kiln.Benchmark
function M.new(earlier_best, can_repeat)
  local self = { earlier_best = earlier_best, can_repeat = can_repeat }
  self.candidates, self.finalists = {}, {}
  return setmetatable(self, Benchmark)
end

---@param samples number[] in ascending order
---@param fraction number
---@return number
local function quantile(samples, fraction)
  return samples[math.max(1, math.ceil(#samples * fraction))]
end

--- Tells whether a candidate is too far behind the best time to be worth more samples.
---@param seconds number the candidate's fastest sample
---@param count integer how many samples it has
---@param best number
---@return boolean
local function trails(seconds, count, best)
  return seconds > best * MARGINS[math.min(count, #MARGINS)]
end

---@return number seconds the best median so far
function Benchmark:best()
  local best = self.earlier_best
  for _, candidate in ipairs(self.finalists) do
    best = math.min(best, quantile(candidate.samples, 0.5))
  end
  return best
end

--- Takes one more sample, and drops the candidate if it is now known to be behind.
---@param candidate kiln.TimedCandidate
---@param best number
local function take_sample(candidate, best)
  local samples = candidate.samples or {}
  table.insert(samples, candidate.sample(candidate.calls))
  table.sort(samples)
  local fastest = math.min(samples[1], candidate.first)
  -- A short kernel's first run is mostly overhead, so it cannot confirm a slow sample.
  local is_sure = #samples >= FIRST_ROUND_SAMPLES or fastest > COLD_START_SECONDS
  candidate.is_dropped = is_sure and trails(fastest, #samples, best)
end

--- Warms a candidate up, and finds how many calls make a sample long enough to time.
---@param candidate kiln.TimedCandidate
function Benchmark:warm_up(candidate)
  local seconds_left = WARM_UP_SECONDS
  if not self.is_warm then
    seconds_left = FIRST_WARM_UP_SECONDS
  elseif not candidate.is_cold then
    seconds_left = WARM_UP_SECONDS - candidate.first
  end
  self.is_warm = true
  candidate.calls = 1
  for _ = 1, WARM_UP_SAMPLES_MAX do
    if seconds_left <= 0 then return end
    local per_call = math.max(candidate.sample(candidate.calls), 1e-9)
    seconds_left = seconds_left - per_call * candidate.calls
    if self.can_repeat then
      local wanted = math.ceil(SAMPLE_SECONDS / per_call)
      candidate.calls = math.min(wanted, candidate.calls * CALLS_GROWTH_MAX)
    end
  end
end

--- Starts a candidate's samples afresh, and drops the candidate if its first run alone is too slow.
--- That run is then its only sample.
---@param candidate kiln.TimedCandidate
---@param best number
local function check_first_run(candidate, best)
  local is_slow = candidate.first > best * MARGINS[0] + COLD_START_SECONDS
  candidate.is_dropped = is_slow and not candidate.is_cold
  candidate.samples = candidate.is_dropped and { candidate.first } or {}
end

--- Adds a candidate that has had its first run, unless that run is reason enough to drop it.
---@param candidate kiln.TimedCandidate
function Benchmark:add(candidate)
  if not self.best_first_run then candidate.is_cold = true end -- The process itself was cold.
  self.best_first_run = math.min(self.best_first_run or self.earlier_best, candidate.first)
  check_first_run(candidate, self.best_first_run)
  if not candidate.is_dropped then table.insert(self.candidates, candidate) end
end

---@param candidate kiln.TimedCandidate
function Benchmark:run_first_round(candidate)
  local best = self:best()
  check_first_run(candidate, best)
  if candidate.is_dropped then return end
  self:warm_up(candidate)
  for _ = 1, FIRST_ROUND_SAMPLES do
    take_sample(candidate, best)
    if candidate.is_dropped then return end
  end
  table.insert(self.finalists, candidate)
end

---@param candidate kiln.TimedCandidate
---@return boolean
local function needs_more_samples(candidate)
  local count = #candidate.samples
  local seconds = count * candidate.calls * quantile(candidate.samples, 0.5)
  if count >= SAMPLES_MAX or seconds >= SECONDS_MAX then return false end
  return count < SAMPLES_MIN or seconds < SECONDS_MIN
end

--- Samples the finalists in turn, until each is dropped or has enough samples.
function Benchmark:run_later_rounds()
  repeat
    local best = self:best()
    local remaining = {}
    local has_sampled = false
    for _, candidate in ipairs(self.finalists) do
      candidate.is_dropped = trails(candidate.samples[1], #candidate.samples, best)
      if not candidate.is_dropped and needs_more_samples(candidate) then
        take_sample(candidate, best)
        has_sampled = true
      end
      if not candidate.is_dropped then table.insert(remaining, candidate) end
    end
    self.finalists = remaining
  until not has_sampled
end

--- Samples the candidates. Those with the fastest first runs go first, because an early good time
--- spares the others their samples.
---@param first_round_only? boolean marks all as dropped after the first round; the session then
---measures again those that end up close to the best
function Benchmark:run(first_round_only)
  table.sort(self.candidates, function(a, b)
    return a.first < b.first
  end)
  for _, candidate in ipairs(self.candidates) do
    self:run_first_round(candidate)
    if first_round_only then candidate.is_dropped = true end
  end
  if not first_round_only then self:run_later_rounds() end
end

--- Sums up a candidate's samples as their median, and half the distance between their quartiles.
---@param candidate kiln.TimedCandidate
---@return kiln.TrialResult
function M.result(candidate)
  local samples = candidate.samples or {}
  return {
    status = candidate.is_dropped and "dropped" or "timed",
    seconds = quantile(samples, 0.5),
    spread = (quantile(samples, 0.75) - quantile(samples, 0.25)) / 2,
    samples = #samples,
  }
end

--- Tells whether a candidate with this result would still be dropped.
---@param result kiln.TrialResult
---@param best number the best time now
---@return boolean
function M.is_behind(result, best)
  return trails(result.seconds, result.samples, best)
end

---@param result kiln.TrialResult
---@param best kiln.TrialResult
---@return boolean
local function is_tied(result, best)
  local is_within_noise = result.seconds - best.seconds <= 2 * (result.spread + best.spread)
  return result.seconds <= best.seconds * (is_within_noise and NOISY_TIE or TIE)
end

--- Returns the first candidate that ties with the fastest, so that noise does not pick among
--- equals.
---@generic T: { result: kiln.TrialResult? }
---@param candidates T[] in the order in which the user listed them
---@return T? winner nil if none has a time
function M.choose(candidates)
  local best = { seconds = math.huge }
  for _, candidate in ipairs(candidates) do
    local result = candidate.result or {}
    if result.seconds and result.seconds < best.seconds then best = result end
  end
  for _, candidate in ipairs(candidates) do
    local result = candidate.result or {}
    if result.seconds and is_tied(result, best) then return candidate end
  end
  return nil
end

return M
