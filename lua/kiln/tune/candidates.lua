-- The candidates that a spec gives for one problem. All the points of all its families are numbered
-- in the order in which they are listed, and a point becomes a candidate if `where`, `only`,
-- `except` and `cap` leave it.
--
-- Usually every point is tested at the start. But a search with a budget may try only a few points
-- out of millions, so in a *large* set a point is tested only when the search comes to it.
local callbacks = require "kiln.tune.callbacks"
local errors = require "kiln.base.errors"
local parameters = require "kiln.tune.parameters"
local pickle = require "kiln.pickle"
local plain = require "kiln.base.plain"

local M = {}

local LISTED_MAX = 1e5 -- A list has at most this many candidates.
local CHUNK_MAX = 4096 -- At most this many points are tested at once.

-- The digest of a large set starts with this, because a stored winner's `tried` then holds the
-- numbers of points, and not positions in a list.
local LARGE_PREFIX = "large "

--- One point of a family's space. A search strategy may read the first four fields.
---@class kiln.Candidate
---@field name string such as "square BLOCK=16"
---@field parameters table<string, any> both the fixed and the varying ones
---@field entrant kiln.CandidateFamily its family
---@field point integer[] for each axis, the index of the candidate's value
---@field index integer the index of its point in its family's space
---@field order integer the number of its point among all
---@field position? integer its index in the set's `list`
---@field entry? kiln.TrialEntry set once it is built
---@field code? string a digest of what it runs, set once it is built
---@field keyed_code? string the same, but of its artifact's key in place of that artifact's bytes
---@field artifact? kiln.Artifact
---@field result? kiln.TrialResult

--- Gives the numbers of some points, one at each call, and then nil.
---@alias kiln.PointSequence fun(): integer?

--- Returns the next `count` candidates of a sequence, or fewer at its end.
---@alias kiln.CandidateStream fun(count: integer): kiln.Candidate[]

---@class kiln.CandidateSet
---@field spec kiln.CheckedSpec
---@field arguments table<string, any> what `where` is given as the arguments
---@field offsets table<kiln.CandidateFamily, integer> how many points come before each family's
---@field size integer how many candidates there are, or if the set is large, how many points
---@field list? kiln.Candidate[] all the candidates, unless the set is large
---@field made table<integer, kiln.Candidate> the candidates that have been made, by their `order`
---@field by_name table<string, kiln.Candidate> the same by their names
---@field has_passed_where? boolean whether `where` has accepted any point
---@field check_time? fun() is called between tests, and raises an error to end a search
---@field digest string identifies the candidates and the search options
local Set = {}
Set.__index = Set

---@param first integer
---@param last integer
---@return kiln.PointSequence
local function ascending(first, last)
  local number = first - 1
  return function()
    number = number + 1
    return number <= last and number or nil
  end
end

--- This is a Fisher-Yates shuffle that stores only the places which it has changed.
---@param first integer
---@param last integer
---@param random fun(): number
---@return kiln.PointSequence
local function shuffled(first, last, random)
  local moved = {}
  return function()
    if first > last then return nil end
    local place = first + math.floor(random() * (last - first + 1))
    local number = moved[place] or place
    moved[place] = moved[last] or last
    moved[last] = nil
    last = last - 1
    return number
  end
end

---@param order integer the number of a point
---@return kiln.CandidateFamily
---@return integer index the point's index in that family's space
function Set:locate(order)
  local families = self.spec.families
  for i = #families, 2, -1 do
    local offset = self.offsets[families[i]]
    if order > offset then return families[i], order - offset end
  end
  return families[1], order
end

--- Returns the candidate at a point, which is the same table each time. The point is not tested.
---@param order integer the number of the point
---@return kiln.Candidate
function Set:get(order)
  if self.made[order] then return self.made[order] end
  local family, index = self:locate(order)
  local values = parameters.values_at(family, index)
  local name = parameters.candidate_name(family, values)
  if self.by_name[name] then
    local format = "%s has two candidates called '%s': give one a `name`"
    errors.raise("usage", format, self.spec.name, name)
  end
  local point = parameters.point_at(family.axes, index)
  self.made[order] = {
    name = name,
    parameters = values,
    entrant = family,
    point = point,
    index = index,
    order = order,
  }
  self.by_name[name] = self.made[order]
  return self.made[order]
end

--- Returns those of a family's points that its `where` accepts.
---@param family kiln.CandidateFamily
---@param indexes integer[]
---@return integer[]
function Set:apply_where(family, indexes)
  local where = family.where
  if not where then return indexes end
  if callbacks.is_callback(where) then return where(indexes, self.arguments) end
  local accepted = {}
  for _, index in ipairs(indexes) do
    if where(parameters.values_at(family, index), self.arguments) then
      table.insert(accepted, index)
    end
  end
  return accepted
end

---@param name string
---@param patterns any a Lua pattern, a list of them, or nil
---@return boolean
local function matches_any(name, patterns)
  for _, pattern in ipairs(type(patterns) == "table" and patterns or { patterns }) do
    local ok, found = pcall(string.find, name, pattern)
    if not ok then errors.raise("usage", "'%s' is no Lua pattern: %s", pattern, found) end
    if found then return true end
  end
  return false
end

--- Tells whether `only` and `except` leave a point.
---@param family kiln.CandidateFamily
---@param index integer
---@return boolean
function Set:passes_patterns(family, index)
  local spec = self.spec
  if not (spec.only or spec.except) then return true end
  local name = parameters.candidate_name(family, parameters.values_at(family, index))
  return (not spec.only or matches_any(name, spec.only)) and not matches_any(name, spec.except)
end

--- Tests the next points of a sequence, and appends the numbers of those that pass to a list.
---@param passed integer[]
---@param family kiln.CandidateFamily
---@param sequence kiln.PointSequence gives indexes in the family's space
---@param count integer how many points to test
---@return boolean has_more whether the sequence may have more
function Set:test(passed, family, sequence, count)
  if self.check_time then self.check_time() end
  local indexes = {}
  for index in sequence do
    table.insert(indexes, index)
    if #indexes == count then break end
  end
  local offset = self.offsets[family]
  for _, index in ipairs(indexes[1] and self:apply_where(family, indexes) or {}) do
    self.has_passed_where = true
    if self:passes_patterns(family, index) then table.insert(passed, offset + index) end
  end
  return #indexes == count
end

--- Makes a stream of a family's candidates. It tests more points at once each time that it finds
--- too few, so that the work suits both the count and the share that `where` accepts.
---@param family kiln.CandidateFamily
---@param sequence kiln.PointSequence gives indexes in the family's space
---@return kiln.CandidateStream
function Set:stream(family, sequence)
  local passed, taken = {}, 0
  return function(count)
    local chunk = math.min(count, CHUNK_MAX)
    while #passed - taken < count and self:test(passed, family, sequence, chunk) do
      chunk = math.min(2 * chunk, CHUNK_MAX)
    end
    local found = {}
    for i = 1, math.min(count, #passed - taken) do
      found[i] = self:get(passed[taken + i])
    end
    taken = taken + #found
    return found
  end
end

--- Makes a stream of the items of the set's `list`.
---@param sequence kiln.PointSequence gives positions in the list
---@return kiln.CandidateStream
function Set:stream_of_list(sequence)
  local list = self.list --[[@as kiln.Candidate[] ]]
  return function(count)
    local found = {}
    for position in sequence do
      table.insert(found, list[position])
      if #found == count then break end
    end
    return found
  end
end

--- Makes a stream of all the candidates, in their order.
---@return kiln.CandidateStream
function Set:in_order()
  if self.list then return self:stream_of_list(ascending(1, self.size)) end
  local streams = {}
  for i, family in ipairs(self.spec.families) do
    streams[i] = self:stream(family, ascending(1, parameters.size(family.axes)))
  end
  return function(count)
    local found = {}
    while streams[1] and #found < count do
      local more = streams[1](count - #found)
      table.move(more, 1, #more, #found + 1, found)
      if #found < count then table.remove(streams, 1) end
    end
    return found
  end
end

--- Makes a stream of all the candidates, in a random order. In a large set the families take turns,
--- or a small one would never be drawn.
---@param random fun(): number
---@return kiln.CandidateStream
function Set:at_random(random)
  if self.list then return self:stream_of_list(shuffled(1, self.size, random)) end
  local streams = {}
  for i, family in ipairs(self.spec.families) do
    streams[i] = self:stream(family, shuffled(1, parameters.size(family.axes), random))
  end
  return function(count)
    local found = {}
    while streams[1] and #found < count do
      local stream = table.remove(streams, 1)
      local share = math.ceil((count - #found) / (#streams + 1))
      local more = stream(share)
      table.move(more, 1, #more, #found + 1, found)
      if #more == share then table.insert(streams, stream) end
    end
    return found
  end
end

--- Returns the next candidate in a direction, passing over the points that are not candidates.
---@param from kiln.Candidate
---@param direction table<integer, integer> maps the index of an axis to 1 or -1
---@return kiln.Candidate?
function Set:step(from, direction)
  local family = from.entrant
  local ray = parameters.ray(family.axes, from.point, direction)
  if not self.list then return self:stream(family, ray)(1)[1] end
  for index in ray do
    local found = self.made[self.offsets[family] + index]
    if found and found.position then return found end
  end
  return nil
end

--- Finds a candidate by its name, even one that `only`, `except` or `cap` has left out.
---@param name string
---@return kiln.Candidate?
function Set:find(name)
  if self.by_name[name] then return self.by_name[name] end
  for _, family in ipairs(self.spec.families) do
    local index = parameters.index_named(family, name)
    if index and self:apply_where(family, { index })[1] then
      return self:get(self.offsets[family] + index)
    end
  end
  return nil
end

--- Returns the number under which a stored winner lists a candidate that was tried.
---@param candidate kiln.Candidate
---@return integer
function Set:number_of(candidate)
  return self.list and candidate.position or candidate.order
end

--- Undoes `number_of`, in a set with the same digest.
---@param number integer
---@return kiln.Candidate
function Set:numbered(number)
  return self.list and self.list[number] or self:get(number)
end

--- Raises the error for a set that has no candidate.
function Set:raise_empty()
  local cause = self.has_passed_where and "`only` and `except` leave" or "`where` leaves"
  errors.raise("usage", "%s: %s no candidate", self.spec.name, cause)
end

--- Tests every point, and applies `cap`, which takes candidates evenly from the whole list.
---@return kiln.Candidate[]? candidates nil if there are too many for a list
function Set:list_all()
  local cap = math.floor(self.spec.cap or math.huge)
  local passed = {}
  for _, family in ipairs(self.spec.families) do
    local sequence = ascending(1, parameters.size(family.axes))
    repeat
      local has_more = self:test(passed, family, sequence, CHUNK_MAX)
      if math.min(cap, #passed) > LISTED_MAX then return nil end
    until not has_more
  end
  local count = math.min(cap, #passed)
  local list = {}
  for i = 1, count do
    list[i] = self:get(passed[1 + math.floor((i - 1) * (#passed - 1) / math.max(count - 1, 1))])
  end
  return list
end

--- Gives the set its `list`.
function Set:make_list()
  local list = self:list_all()
  if not list then
    local format = "%s has more than %d candidates: give it a `budget`, or narrow it with `where`"
    return errors.raise("limit", format, self.spec.name, LISTED_MAX)
  end
  if not list[1] then self:raise_empty() end
  local names = {}
  for i, candidate in ipairs(list) do
    candidate.position = i
    names[i] = candidate.name
  end
  self.list = list
  self.size = #list
  self.digest = plain.hash { names, self.spec.search_options }
end

--- A large set's candidates are not known, so its digest is of all that decides them.
---@param spec kiln.CheckedSpec
---@return string
local function large_digest(spec)
  local parts = { spec.search_options, spec.only or false, spec.except or false }
  for _, family in ipairs(spec.families) do
    local where = pickle.digest(family.where, family.where)
    table.insert(parts, { family.name, family.axes, family.parameters, where })
  end
  return LARGE_PREFIX .. pickle.digest(parts)
end

--- Tells whether a stored winner was chosen from a list.
---@param digest string? the digest of its set, if the winner has one
---@return boolean
function M.was_listed(digest)
  return digest ~= nil and digest:sub(1, #LARGE_PREFIX) ~= LARGE_PREFIX
end

---@param spec table a kiln.CheckedSpec, or at least its `name` and `families`
---@param arguments table<string, any>
---@return kiln.CandidateSet
local function number_points(spec, arguments)
  local self =
    { spec = spec, arguments = arguments, offsets = {}, size = 0, made = {}, by_name = {} }
  for _, family in ipairs(spec.families) do
    self.offsets[family] = self.size
    self.size = self.size + parameters.size(family.axes)
  end
  return setmetatable(self, Set)
end

--- Makes the set of a spec's candidates.
---@param spec kiln.CheckedSpec
---@param arguments table<string, any> what `where` is given as the arguments
---@param must_list? boolean whether to test every point, however many there are
---@return kiln.CandidateSet
function M.new(spec, arguments, must_list)
  local self = number_points(spec, arguments)
  local tries_few = next(spec.budget) ~= nil or spec.winner ~= nil
  local is_large = self.size > LISTED_MAX and tries_few and not spec.cap
  if is_large and not must_list then
    self.digest = large_digest(spec)
  else
    self:make_list()
  end
  return self
end

--- Returns the first candidate of a family that is no part of a set, as the reference is.
---@param family kiln.CandidateFamily
---@param arguments table<string, any> what `where` is given as the arguments
---@return kiln.Candidate?
function M.first_of(family, arguments)
  return number_points({ name = family.name, families = { family } }, arguments):in_order()(1)[1]
end

return M
