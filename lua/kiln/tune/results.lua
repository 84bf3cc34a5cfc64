-- The object that kiln.tune returns. Calling it runs the winner. It also has a row for each
-- candidate that was measured, and methods that make reports of those rows.
local errors = require "kiln.base.errors"
local files = require "kiln.base.files"
local plain = require "kiln.base.plain"
local problems = require "kiln.tune.problems"

local M = {}

local DEFAULT_RANKING_LENGTH = 10

---@class kiln.Row
---@field name string the candidate's
---@field entrant string the name of the candidate's family
---@field parameters table<string, any>
---@field device string "host", or a kind of device
---@field status string as in a kiln.TrialResult, or "pinned"
---@field seconds? number the median time of one call
---@field spread? number half the distance between the quartiles of the samples
---@field samples? integer
---@field reason? string why the candidate failed
---@field stored boolean whether the result comes from an earlier tuning session

---@class kiln.Tuning
---@field name string
---@field problem string the arguments, such as "n=8 x=fp32[2,4]"
---@field device string
---@field outcome "tuned"|"recalled"|"pinned" "recalled" means that a stored winner was reused
---@field winner kiln.Row
---@field rows kiln.Row[] the winner, then the others by their times, then those that failed
---@field trials integer how many candidates were run to get this result
---@field seconds number how long the tuning took
---@field sizes table<string, integer[]> the shape of each tensor
---@field package tuned_for kiln.Problem
---@field package candidate kiln.Candidate the winner
---@field package run? function calls the winner; it is made on the first call
---@overload fun(arguments: table<string, any>): any
local Tuning = {}
Tuning.__index = Tuning

---@param candidate kiln.Candidate
---@param result kiln.TrialResult|{ status: "pinned" }
---@return kiln.Row
local function new_row(candidate, result)
  return {
    name = candidate.name,
    entrant = candidate.entrant.name,
    parameters = plain.copy(candidate.parameters),
    device = candidate.entrant.device or "host",
    status = result.status,
    seconds = result.seconds,
    spread = result.spread,
    samples = result.samples,
    reason = result.reason,
    stored = result.is_stored or false,
  }
end

--- Makes a row for each candidate that has a result, from the fastest to those that failed.
---@param candidates kiln.Candidate[]
---@param winner? kiln.Candidate comes first, whether or not it has a result
---@return kiln.Row[]
function M.rows(candidates, winner)
  local function rank(candidate)
    if candidate == winner then return -math.huge end
    return (candidate.result or {}).seconds or math.huge
  end
  local ranked = plain.copy(candidates)
  table.sort(ranked, function(a, b)
    if rank(a) ~= rank(b) then return rank(a) < rank(b) end
    return a.order < b.order
  end)
  local rows = {}
  for _, candidate in ipairs(ranked) do
    if candidate.result or candidate == winner then
      table.insert(rows, new_row(candidate, candidate.result or { status = "pinned" }))
    end
  end
  return rows
end

---@param outcome "tuned"|"recalled"|"pinned"
---@param space kiln.SearchSpace
---@param winner kiln.Candidate
---@param measured? kiln.Candidate[] the candidates that get a row; by default only the winner
---@return kiln.Tuning
function M.new(outcome, space, winner, measured)
  local rows = M.rows(measured or { winner }, winner)
  local _, device_label = space:describe_devices()
  local sizes = {}
  for _, argument in ipairs(space.problem.arguments) do
    sizes[argument.name] = argument.shape
  end
  return setmetatable({
    name = space.spec.name,
    problem = problems.describe(space.problem),
    device = device_label,
    outcome = outcome,
    winner = rows[1],
    rows = rows,
    trials = 0,
    seconds = 0,
    sizes = sizes,
    tuned_for = space.problem,
    candidate = winner,
  }, Tuning --[[@as table]])
end

---@param value any
---@return kiln.Problem? problem what the value was tuned for, if it came from kiln.tune
function M.problem_of(value)
  return getmetatable(value) == Tuning and value.tuned_for or nil
end

--- Runs the winner.
---@param arguments table<string, any> the arguments by name, and perhaps a `stream`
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
jit.on(Tuning.__call) -- LuaJIT's compiler is off for kiln's modules, but users call this in loops.

--- Returns a table, as text, of the fastest candidates and of why others failed.
---@param count? integer how many of each to show; 10 by default
---@return string
function Tuning:ranking(count)
  return require("kiln.tune.reports").ranking(self, count or DEFAULT_RANKING_LENGTH)
end

function Tuning:__tostring()
  return self:ranking()
end

--- Returns every row as CSV, with a column for each parameter.
---@return string
function Tuning:csv()
  return require("kiln.tune.reports").csv(self)
end

--- Returns the result, with every row, as JSON.
---@return string
function Tuning:json()
  return require("kiln.tune.reports").json(self)
end

--- Returns a page that lists every row, and plots time against each parameter.
---@return string
function Tuning:html()
  return require("kiln.tune.html").page(self)
end

--- Writes a report to a file.
---@param path string ends in .csv, .json or .html, which chooses the format
function Tuning:save(path)
  local format = tostring(path):lower():match "%.(%a+)$"
  if not plain.contains({ "csv", "json", "html" }, format) then
    errors.raise("usage", "a report's name ends in .csv, .json or .html, and '%s' does not", path)
  end
  files.write(files.absolute(path), self[format](self))
end

return M
