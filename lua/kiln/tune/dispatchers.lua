-- Two callable objects that choose an implementation from a call's arguments. kiln.multi tunes on
-- its first call and then always runs the winner. kiln.nearest runs, for each call, the choice that
-- was made for the most similar shapes.
local errors = require "kiln.base.errors"
local fields = require "kiln.tune.fields"
local plain = require "kiln.base.plain"
local problems = require "kiln.tune.problems"
local results = require "kiln.tune.results"
local shapes = require "kiln.tune.shapes"
local specs = require "kiln.tune.spec"
local tensors = require "kiln.kernel.tensors"
local tune = require "kiln.tune"

local M = {}

local CACHED_CHOICES_MAX = 4096
local TIE = 1e-9 -- Distances that differ by less than this are equal, and the first choice wins.

---@param arguments any
local function check_named(arguments)
  if type(arguments) == "table" and arguments[1] == nil then return end
  errors.raise("usage", "this takes a table of its arguments by name")
end

---@class kiln.Multi
---@field result? kiln.Tuning set by the first call
---@field package spec kiln.CheckedSpec
---@overload fun(arguments: table<string, any>): any
local Multi = {}

---@param self kiln.Multi
---@param arguments table<string, any>
---@return kiln.Tuning
local function tune_for_call(self, arguments)
  check_named(arguments)
  local named = plain.copy(arguments)
  named.stream = nil
  local problem, initializers = problems.read(problems.of_call(named, self.spec.arguments or {}))
  local kind = self.spec.families[1].device
  return tune.resolve {
    spec = self.spec,
    problem = problem,
    initializers = initializers,
    pointers_on = kind and require("kiln.kernel.device").open(kind),
  }
end

function Multi:__call(arguments)
  if not self.result then self.result = tune_for_call(self, arguments) end
  return (self.result(arguments))
end
jit.on(Multi.__call)

--- Implements kiln.multi.
---@param spec kiln.TuneSpec
---@return kiln.Multi
function M.multi(spec)
  return setmetatable({ spec = specs.read(spec) }, Multi --[[@as table]])
end

--- One choice of kiln.nearest.
---@class kiln.Hinted
---@field call function|table takes the arguments by name
---@field sizes? table<string, integer|integer[]> the sizes or shapes that it suits, by argument

---@class kiln.Nearest
---@field package choices kiln.Hinted[]
---@field package names string[] the arguments that any choice gives a size for
---@field package problem? kiln.Problem that of the first choice that came from kiln.tune
---@field package cached table<string, integer> the index of the choice, by a call's shapes
---@field package cached_count integer
---@overload fun(arguments: table<string, any>): any
local Nearest = {}
Nearest.__index = Nearest

---@param size number
---@return number log2 of the size, or -1 for 0
local function magnitude(size)
  return size == 0 and -1 or math.log(size) / math.log(2)
end

--- Sums the differences of magnitude in every dimension. A choice with no sizes, or with a shape of
--- another rank, is infinitely far away.
---@param sizes table<string, any>? a choice's
---@param actual table<string, integer[]> the call's shapes
---@return number
local function distance(sizes, actual)
  if not (sizes and next(sizes)) then return math.huge end
  local sum = 0
  for name, size in pairs(sizes) do
    local shape = type(size) == "table" and size or { size }
    if #shape ~= #actual[name] then return math.huge end
    for i, length in ipairs(shape) do
      sum = sum + math.abs(magnitude(length) - magnitude(actual[name][i]))
    end
  end
  return sum
end

--- Returns a tensor's shape, or a number as a shape of one dimension.
---@param name string
---@param value any
---@return integer[]
local function shape_of(name, value)
  local shape
  if shapes.is_memory(value) then
    shape = tensors.new(value).shape
  elseif tonumber(value) then
    shape = { tonumber(value) }
  end
  return shape
    or errors.raise("usage", "the argument '%s' must be a size, or a tensor with a shape", name)
end

--- Returns the index of the choice that a call with these arguments would run.
---@param arguments table<string, any> the call's arguments, by name
---@return integer
function Nearest:choose(arguments)
  check_named(arguments)
  local named = self.problem and shapes.complete(self.problem, arguments) or arguments
  local actual, words = {}, {}
  for i, name in ipairs(self.names) do
    actual[name] = shape_of(name, named[name])
    words[i] = table.concat(actual[name], ",")
  end
  local key = table.concat(words, " ")
  if self.cached[key] then return self.cached[key] end

  local best, best_distance = 1, math.huge
  for i, choice in ipairs(self.choices) do
    local gap = distance(choice.sizes, actual)
    if gap < best_distance - TIE then
      best, best_distance = i, gap
    end
  end
  if self.cached_count == CACHED_CHOICES_MAX then
    self.cached, self.cached_count = {}, 0
  end
  self.cached[key] = best
  self.cached_count = self.cached_count + 1
  return best
end

function Nearest:__call(arguments)
  return self.choices[self:choose(arguments)].call(arguments)
end

--- Implements kiln.nearest.
---@param choices (kiln.Tuning|kiln.Hinted)[]
---@return kiln.Nearest
function M.nearest(choices)
  if type(choices) ~= "table" or not choices[1] then
    local message = "kiln.nearest takes a list of results from kiln.tune, or of { call, sizes }"
    errors.raise("usage", message)
  end
  local self = { choices = {}, cached = {}, cached_count = 0 }
  local names = {}
  for i, choice in ipairs(choices) do
    local problem = results.problem_of(choice)
    if problem then
      self.problem = self.problem or problem
      self.choices[i] = { call = choice, sizes = choice.sizes }
    else
      fields.check("a choice", choice, { call = "function or table", sizes = "table" })
      if not choice.call then errors.raise("usage", "choice %d needs a 'call'", i) end
      self.choices[i] = { call = choice.call, sizes = choice.sizes }
    end
    for name in pairs(choice.sizes or {}) do
      names[name] = true
    end
  end
  self.names = plain.sorted_keys(names)
  return setmetatable(self, Nearest --[[@as table]])
end

return M
