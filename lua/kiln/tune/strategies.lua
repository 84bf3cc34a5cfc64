-- The built-in ways to search. Each is what a user could write: a function of a kiln.Search.
local M = {}

local GAIN = 1.01 -- Less than this is noise.
local RANDOM_BATCH = 16

---@param search kiln.Search
function M.exhaustive(search)
  search.measure(search.candidates)
end

---@param search kiln.Search
function M.random(search)
  local deck = {}
  for i, candidate in ipairs(search.candidates) do
    local place = math.ceil(search.random() * i)
    deck[i] = deck[place]
    deck[place] = candidate
  end
  for first = 1, #deck, RANDOM_BATCH do
    search.measure { unpack(deck, first, math.min(first + RANDOM_BATCH - 1, #deck)) }
  end
end

--- Each entrant's candidate that is nearest the middle of its space.
---@param search kiln.Search
---@return kiln.Candidate[]
local function middles(search)
  local list, places, distances = {}, {}, {}
  for _, candidate in ipairs(search.candidates) do
    local distance, entrant = 0, candidate.entrant
    for i, axis in ipairs(entrant.axes) do
      distance = distance + math.abs(candidate.point[i] - (#axis.values + 1) / 2)
    end
    places[entrant] = places[entrant] or #list + 1
    if distance < (distances[entrant] or math.huge) then
      list[places[entrant]], distances[entrant] = candidate, distance
    end
  end
  return list
end

--- The fastest of some others, if it beats `best`.
---@param search kiln.Search
---@param best kiln.Candidate
---@param others kiln.Candidate[]
---@return kiln.Candidate?
local function improve(search, best, others)
  local least, found = search.measure({ best })[1] / GAIN, nil
  for i, seconds in ipairs(search.measure(others)) do
    if seconds < least then
      least, found = seconds, others[i]
    end
  end
  return found
end

--- The way on from a loser cannot be seen, so it starts from the nearest candidate that works.
---@param search kiln.Search
---@param start kiln.Candidate
---@return kiln.Candidate?
local function find_foothold(search, start)
  if search.measure({ start })[1] < math.huge then return start end
  local found = improve(search, start, search.neighbours(start))
  for _, candidate in ipairs(search.candidates) do
    found = found
      or candidate.entrant == start.entrant and improve(search, start, { candidate })
      or nil
  end
  return found
end

--- One parameter at a time. Where that is stuck, two at once: tile sizes trade off along a ridge.
---@param search kiln.Search
function M.descent(search)
  local starts = middles(search)
  search.measure(starts)
  for _, start in ipairs(starts) do
    local best = find_foothold(search, start)
    while best do
      local before = best
      for _, axis in ipairs(start.entrant.axes) do
        repeat
          local better = improve(search, best, search.neighbours(best, axis.name))
          best = better or best
        until not better
      end
      if best == before then best = improve(search, best, search.trades(best)) end
    end
  end
end

return M
