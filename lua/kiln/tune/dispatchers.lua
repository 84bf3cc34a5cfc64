-- Functions that choose what to call: a multi-kernel by trial, and kiln.nearest by shape.
local errors = require "kiln.base.errors"
local fields = require "kiln.tune.fields"
local layouts = require "kiln.tune.layouts"
local plain = require "kiln.base.plain"
local problems = require "kiln.tune.problems"
local results = require "kiln.tune.results"
local rules = require "kiln.tune.spec"
local tensors = require "kiln.kernel.tensors"
local tune = require "kiln.tune"

local M = {}

local MEMO_MAX = 4096

---@param arguments any
local function check_named(arguments)
  if type(arguments) == "table" and arguments[1] == nil then return end
  errors.raise("usage", "this takes a table of its arguments by name")
end

---@class kiln.Multi
---@field result? kiln.Tuning once it has been called
---@field package rules kiln.Rules
---@overload fun(arguments: table<string, any>): any
local Multi = {}

---@param self kiln.Multi
---@param arguments table<string, any>
---@return kiln.Tuning
local function pick(self, arguments)
  check_named(arguments)
  local named = plain.copy(arguments)
  named.stream = nil
  local problem, fillings = problems.read(problems.of_call(named, self.rules.arguments or {}))
  local kind = self.rules.entrants[1].device
  local device = kind and require("kiln.kernel.device").open(kind)
  return tune.settle {
    rules = self.rules,
    problem = problem,
    fillings = fillings,
    pointers_on = device,
  }
end

function Multi:__call(arguments)
  if not self.result then self.result = pick(self, arguments) end
  return (self.result(arguments))
end
jit.on(Multi.__call)

---@param spec kiln.TuneSpec
---@return kiln.Multi
function M.multi(spec)
  return setmetatable({ rules = rules.read(spec) }, Multi --[[@as table]])
end

--- A function of the arguments by name, and the shapes or sizes that it suits.
---@class kiln.Hinted
---@field call function|table
---@field sizes? table<string, integer|integer[]>

---@class kiln.Nearest
---@field package choices kiln.Hinted[]
---@field package names string[] the arguments that have a hint
---@field package problem? kiln.Problem
---@field package memo table<string, integer>
---@field package count integer
---@overload fun(arguments: table<string, any>): any
local Nearest = {}
Nearest.__index = Nearest

---@param size number
---@return number
local function magnitude(size)
  return size == 0 and -1 or math.log(size) / math.log(2)
end

---@param hints table<string, any>?
---@param shapes table<string, integer[]>
---@return number
local function distance(hints, shapes)
  local sum = hints and next(hints) and 0 or math.huge
  for name, hint in pairs(hints or {}) do
    hint = type(hint) == "table" and hint or { hint }
    if #hint ~= #shapes[name] then return math.huge end
    for i, size in ipairs(hint) do
      sum = sum + math.abs(magnitude(size) - magnitude(shapes[name][i]))
    end
  end
  return sum
end

---@param name string
---@param value any
---@return integer[]
local function shape_of(name, value)
  local shape = layouts.is_memory(value) and tensors.new(value).shape
  return shape
    or not layouts.is_memory(value) and tonumber(value) and { tonumber(value) }
    or errors.raise("usage", "the argument '%s' must be a size, or a tensor with a shape", name)
end

--- The place in the list of the choice that these arguments get.
---@param arguments table<string, any>
---@return integer
function Nearest:choose(arguments)
  check_named(arguments)
  local named, shapes, words =
    self.problem and layouts.complete(self.problem, arguments) or arguments, {}, {}
  for i, name in ipairs(self.names) do
    shapes[name] = shape_of(name, named[name])
    words[i] = table.concat(shapes[name], ",")
  end
  local key, best, least = table.concat(words, " "), 1, math.huge
  if self.memo[key] then return self.memo[key] end
  for i, choice in ipairs(self.choices) do
    local gap = distance(choice.sizes, shapes)
    if gap < least - 1e-9 then
      best, least = i, gap
    end
  end
  self.count = self.count % MEMO_MAX + 1
  self.memo = self.count == 1 and {} or self.memo
  self.memo[key] = best
  return best
end

function Nearest:__call(arguments)
  return self.choices[self:choose(arguments)].call(arguments)
end

---@param choices (kiln.Tuning|kiln.Hinted)[]
---@return kiln.Nearest
function M.nearest(choices)
  if type(choices) ~= "table" or not choices[1] then
    errors.raise(
      "usage",
      "kiln.nearest takes a list of results from kiln.tune, or of { call, sizes }"
    )
  end
  local self, names = { choices = {}, memo = {}, count = 0 }, {}
  for i, choice in ipairs(choices) do
    local problem = results.problem_of(choice)
    if not problem then
      fields.check("a choice", choice, { call = "function or table", sizes = "table" })
    end
    self.choices[i] = { call = problem and choice or choice.call, sizes = choice.sizes }
    self.problem = self.problem or problem
    if not self.choices[i].call then errors.raise("usage", "choice %d needs a 'call'", i) end
    for name in pairs(choice.sizes or {}) do
      names[name] = true
    end
  end
  self.names = plain.sorted_keys(names)
  return setmetatable(self, Nearest --[[@as table]])
end

return M
