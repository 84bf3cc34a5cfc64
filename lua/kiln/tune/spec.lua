-- Checks the table that kiln.tune is given, and fills in its defaults. The field `arguments` is
-- left to problems.lua.
local errors = require "kiln.base.errors"
local families = require "kiln.tune.families"
local fields = require "kiln.tune.fields"
local pickle = require "kiln.pickle"
local plain = require "kiln.base.plain"
local strategies = require "kiln.tune.strategies"

local M = {}

local DEFAULT_TIMEOUT = 60
local TIMEOUT_MIN = 1e-3

---@class kiln.TuneSpec
---@field name string with the problem and the device, it identifies the stored winner
---@field candidates (table|function)[] each a family of candidates, with a space of parameters
---@field arguments? table<string, any> what the candidates run on, by name
---@field reference? function|table|string what gives the right answer, or a candidate's name
---@field verify? boolean false to check no candidate's output
---@field tolerance? number|{ relative: number?, absolute: number? } how far a float may be off
---@field strategy? "exhaustive"|"random"|"descent"|fun(search: kiln.Search) how to search
---@field budget? { seconds: number?, trials: integer? } when the search ends
---@field seed? number the seed of the strategy's random numbers
---@field only? string|string[] Lua patterns; a candidate's name must match one
---@field except? string|string[] Lua patterns; a candidate's name must match none
---@field cap? integer at most so many candidates, taken evenly from all
---@field timeout? number the seconds that one run of a candidate may take
---@field devices? integer[] the indexes of like GPUs that share the trials
---@field winner? string the name of a candidate to take with no trial

M.FIELDS = {
  name = "string",
  candidates = "table",
  arguments = "table",
  reference = "function or table or string",
  verify = "boolean",
  tolerance = "number or table",
  strategy = "string or function",
  budget = "table",
  seed = "number",
  only = "string or table",
  except = "string or table",
  cap = "number",
  timeout = "number",
  devices = "table",
  winner = "string",
}

---@class kiln.CheckedSpec: kiln.TuneSpec
---@field families kiln.CandidateFamily[] the items of `candidates`
---@field reference_family? kiln.CandidateFamily the reference, unless it is a candidate's name
---@field strategy function
---@field budget { seconds: number?, trials: integer? }
---@field tolerance { relative: number?, absolute: number? }
---@field timeout number
---@field verify_options string a digest of the fields that say how candidates are verified
---@field search_options string a digest of the fields that say how candidates are searched

---@param given any the field `strategy`
---@return function
local function find_strategy(given)
  if type(given) == "function" then return given end
  local built_in = strategies.BUILT_IN
  return built_in[given or "exhaustive"] or errors.unknown("there is no strategy", given, built_in)
end

---@param spec kiln.CheckedSpec
local function check_amounts(spec)
  fields.check("a budget", spec.budget, { seconds = "number", trials = "number" })
  fields.check("a tolerance", spec.tolerance, { relative = "number", absolute = "number" })
  if spec.timeout < TIMEOUT_MIN or (spec.cap or 1) < 1 or (spec.budget.trials or 1) < 1 then
    errors.raise("usage", "%s: a timeout, a cap and a budget of trials must be above 0", spec.name)
  end
end

---@param spec kiln.CheckedSpec
---@param field "only"|"except"
local function check_patterns(spec, field)
  local given = spec[field]
  for _, pattern in ipairs(type(given) == "table" and given or { given }) do
    if type(pattern) ~= "string" then
      local format = "%s: `%s` takes Lua patterns, not a %s"
      errors.raise("usage", format, spec.name, field, type(pattern))
    end
  end
end

---@param items any[] the field `candidates`, in which nil and false are skipped
---@return kiln.CandidateFamily[]
local function read_families(items)
  local list = {}
  for i = 1, table.maxn(items) do
    if items[i] then table.insert(list, families.read(items[i], "function " .. i)) end
  end
  return list
end

--- Returns a checked copy of a spec, or raises a usage error.
---@param given kiln.TuneSpec
---@return kiln.CheckedSpec
function M.read(given)
  fields.check("a tuning spec", given, M.FIELDS)
  local spec = plain.copy(given) ---@type table
  spec.families = read_families(given.candidates or {})
  if not (given.name and spec.families[1]) then
    errors.raise("usage", "a tuning spec needs a 'name', and a list of 'candidates'")
  end
  spec.strategy = find_strategy(given.strategy)
  spec.budget = given.budget or {}
  spec.timeout = given.timeout or DEFAULT_TIMEOUT
  if type(given.tolerance) ~= "table" then spec.tolerance = { relative = given.tolerance } end
  check_amounts(spec)
  local reference = given.reference ---@type any
  if given.verify == false and reference then
    errors.raise("usage", "%s has a reference, but `verify` is false", given.name)
  end
  check_patterns(spec, "only")
  check_patterns(spec, "except")
  local reference_name = type(reference) == "string" and reference
  if reference and not reference_name then
    spec.reference_family = families.read(reference, "reference")
  end
  spec.search_options =
    pickle.digest({ given.strategy, spec.budget, given.seed, spec.timeout }, given.strategy)
  spec.verify_options = pickle.digest { given.verify ~= false, spec.tolerance, reference_name }
  return spec
end

return M
