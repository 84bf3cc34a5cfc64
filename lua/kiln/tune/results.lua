-- What a contest gives: its winner, to call, and a row for each candidate.
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local plain = require "kiln.base.plain"
local problems = require "kiln.tune.problems"

local M = {}

---@class kiln.Row
---@field name string
---@field entrant string
---@field parameters table<string, any>
---@field device string "host", or a kind of device
---@field status string as in a kiln.Verdict; or "pinned"
---@field seconds? number
---@field spread? number
---@field samples? integer
---@field reason? string
---@field stored boolean whether the verdict is from an earlier contest

---@class kiln.Tuning
---@field name string
---@field problem string
---@field device string
---@field outcome "tuned"|"recalled"|"pinned"
---@field winner kiln.Row
---@field rows kiln.Row[] the winner, the rest by time, then the losers
---@field trials integer how many candidates were run for it
---@field seconds number how long that took
---@field sizes table<string, integer[]> each tensor's shape
---@field package tuned_for kiln.Problem
---@field package candidate kiln.Candidate
---@field package run? function
---@overload fun(arguments: table<string, any>): any
local Tuning = {}
Tuning.__index = Tuning

---@param candidates kiln.Candidate[]
---@param winner? kiln.Candidate
---@return kiln.Row[]
function M.rows(candidates, winner)
  local ranked, rows = plain.copy(candidates), {}
  local function seconds_of(candidate)
    return candidate == winner and -1 or (candidate.verdict or {}).seconds or math.huge
  end
  table.sort(ranked, function(a, b)
    return seconds_of(a) < seconds_of(b) or seconds_of(a) == seconds_of(b) and a.order < b.order
  end)
  for _, candidate in ipairs(ranked) do
    local verdict = candidate.verdict or candidate == winner and { status = "pinned" }
    rows[#rows + 1] = verdict
        and {
          name = candidate.name,
          entrant = candidate.entrant.name,
          parameters = plain.copy(candidate.parameters),
          device = candidate.entrant.device or "host",
          status = verdict.status,
          seconds = verdict.seconds,
          spread = verdict.spread,
          samples = verdict.samples,
          reason = verdict.reason,
          stored = verdict.is_stored or false,
        }
      or nil
  end
  return rows
end

---@param outcome string
---@param lineup kiln.Lineup
---@param winner kiln.Candidate
---@param tried? kiln.Candidate[]
---@return kiln.Tuning
function M.new(outcome, lineup, winner, tried)
  local rows, sizes = M.rows(tried or { winner }, winner), {}
  for _, argument in ipairs(lineup.problem.arguments) do
    sizes[argument.name] = argument.shape
  end
  return setmetatable({
    name = lineup.rules.name,
    problem = problems.describe(lineup.problem),
    device = select(2, lineup:devices()),
    outcome = outcome,
    winner = rows[1],
    rows = rows,
    trials = 0,
    seconds = 0,
    sizes = sizes,
    tuned_for = lineup.problem,
    candidate = winner,
  }, Tuning --[[@as table]])
end

---@param value any
---@return kiln.Problem? if it is a result
function M.problem_of(value)
  return getmetatable(value) == Tuning and value.tuned_for or nil
end

--- Runs the winner on the caller's arguments, by name.
---@param arguments table<string, any>
---@return any
function Tuning:__call(arguments)
  if type(arguments) ~= "table" or arguments[1] ~= nil then
    errors.raise("usage", "%s takes a table of its arguments by name", self.name)
  end
  if not self.run then
    self.run = self.candidate.entrant.kind.bind(self.candidate, self.tuned_for)
  end
  return (self.run(arguments))
end
jit.on(Tuning.__call)

--- A table of the fastest, and why others lost.
---@param count? integer of each; 10 by default
---@return string
function Tuning:ranking(count)
  return require("kiln.tune.reports").ranking(self, count or 10)
end

function Tuning:__tostring()
  return self:ranking()
end

---@return string
function Tuning:csv()
  return require("kiln.tune.reports").csv(self)
end

---@return string
function Tuning:json()
  return require("kiln.tune.reports").json(self)
end

---@return string
function Tuning:html()
  return require("kiln.tune.html").page(self)
end

--- Writes the report that the name's ending asks for: .csv, .json or .html.
---@param path string
function Tuning:save(path)
  local ending = tostring(path):lower():match "%.(%a+)$"
  if not plain.contains({ "csv", "json", "html" }, ending) then
    errors.raise("usage", "a report's name ends in .csv, .json or .html, and '%s' does not", path)
  end
  files.write(files.absolute(path), self[ending](self))
end

return M
