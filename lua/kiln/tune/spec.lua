-- Checks what kiln.tune is given, all but its arguments.
local entrants = require "kiln.tune.families"
local errors = require "kiln.base.errors"
local fields = require "kiln.tune.fields"
local parcels = require "kiln.pickle"
local plain = require "kiln.base.plain"
local strategies = require "kiln.tune.strategies"

local M = {}

local TIMEOUT = 60

--- docs/guides/tuning.md describes each field.
---@class kiln.TuneSpec
---@field name string
---@field candidates (table|function)[]
---@field arguments? table<string, any>
---@field reference? function|table|string
---@field verify? boolean
---@field tolerance? number|{ relative: number?, absolute: number? }
---@field strategy? "exhaustive"|"random"|"descent"|fun(search: kiln.Search)
---@field budget? { seconds: number?, trials: integer? }
---@field seed? number
---@field only? string|string[]
---@field except? string|string[]
---@field cap? integer
---@field timeout? number
---@field devices? integer[]
---@field winner? string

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

---@class kiln.Rules: kiln.TuneSpec
---@field entrants kiln.Entrant[]
---@field referee? kiln.Entrant the reference, if that is no candidate
---@field strategy function
---@field budget { seconds: number?, trials: integer? }
---@field tolerance { relative: number?, absolute: number? }
---@field timeout number
---@field check string a digest of how candidates are verified
---@field manner string a digest of how they are searched

---@param given any
---@return function
local function strategy_of(given)
  return type(given) == "function" and given
    or strategies[given or "exhaustive"]
    or errors.unknown("there is no strategy", given, strategies)
end

---@param rules kiln.Rules
local function check_amounts(rules)
  fields.check("a budget", rules.budget, { seconds = "number", trials = "number" })
  fields.check("a tolerance", rules.tolerance, { relative = "number", absolute = "number" })
  if rules.timeout < 1e-3 or (rules.cap or 1) < 1 or (rules.budget.trials or 1) < 1 then
    errors.raise("usage", "%s: a timeout, a cap and a budget of trials must be above 0", rules.name)
  elseif rules.verify == false and rules.reference then
    errors.raise("usage", "%s has a reference, but `verify` is false", rules.name)
  end
end

---@param rules kiln.Rules
---@param field "only"|"except"
local function check_patterns(rules, field)
  local given = rules[field]
  for _, pattern in ipairs(type(given) == "table" and given or { given }) do
    if type(pattern) ~= "string" then
      errors.raise(
        "usage",
        "%s: `%s` takes Lua patterns, not a %s",
        rules.name,
        field,
        type(pattern)
      )
    end
  end
end

---@param items any[] which may have gaps
---@return kiln.Entrant[]
local function entrants_of(items)
  local list = {}
  for i = 1, table.maxn(items) do
    if items[i] then list[#list + 1] = entrants.read(items[i], "function " .. i) end
  end
  return list
end

---@param spec kiln.TuneSpec
---@return kiln.Rules
function M.read(spec)
  fields.check("a contest", spec, M.FIELDS)
  local rules, reference = plain.copy(spec), spec.reference ---@type table, any
  rules.entrants = entrants_of(spec.candidates or {})
  if not (spec.name and rules.entrants[1]) then
    errors.raise("usage", "a contest needs a 'name', and a list of 'candidates'")
  end
  rules.strategy = strategy_of(spec.strategy)
  rules.budget, rules.timeout = spec.budget or {}, spec.timeout or TIMEOUT
  rules.tolerance = type(spec.tolerance) == "table" and spec.tolerance
    or { relative = spec.tolerance }
  check_amounts(rules)
  check_patterns(rules, "only")
  check_patterns(rules, "except")
  if reference and type(reference) ~= "string" then
    rules.referee = entrants.read(reference, "reference")
  end
  rules.manner =
    parcels.digest({ spec.strategy, rules.budget, spec.seed, rules.timeout }, spec.strategy)
  rules.check = parcels.digest {
    spec.verify ~= false,
    rules.tolerance,
    type(reference) == "string" and reference,
  }
  return rules
end

return M
