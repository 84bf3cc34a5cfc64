-- Explaining a cache miss means finding the earlier request that is most like it, and saying how
-- the two differ. The cache compares summaries of plans, and a bundle compares options. This file
-- has what they share: a list of changes with a total weight, the search for the lightest such
-- list, and the comparison of two texts of which only digests of the lines were kept.
local plain = require "kiln.base.plain"

local M = {}

local LINE_DIGEST_SIZE = 4

--- How two requests differ.
---@class kiln.Difference
---@field lines string[] a sentence for each change
---@field distance number the sum of the changes' weights
local Difference = {}
Difference.__index = Difference

---@return kiln.Difference
function M.new_difference()
  return setmetatable({ lines = {}, distance = 0 }, Difference)
end

--- Adds one change.
---@param weight number 1 for a small change, such as one flag, and more for a larger one
---@param format string its sentence, as for string.format
function Difference:add(weight, format, ...)
  table.insert(self.lines, format:format(...))
  self.distance = self.distance + weight
end

--- Finds the candidate at the least distance. Of several, the first is taken.
---@generic T
---@param candidates T[]
---@param compare fun(candidate: T): kiln.Difference? returns nil to skip a candidate
---@return T?
---@return kiln.Difference?
function M.find(candidates, compare)
  local best, best_difference
  for _, candidate in ipairs(candidates) do
    local difference = compare(candidate)
    if difference and (not best_difference or difference.distance < best_difference.distance) then
      best, best_difference = candidate, difference
    end
  end
  return best, best_difference
end

--- Lists the keys that either of two tables has, in order.
---@param old table<string, any>
---@param new table<string, any>
---@return string[]
function M.names_in(old, new)
  local both = plain.copy(old)
  for name in pairs(new) do
    both[name] = true
  end
  return plain.sorted_keys(both)
end

--- The lines of a new text that lie between the start and the end that it shares with an old text.
---@class kiln.TextEdit
---@field first integer the first line that differs
---@field last integer the last line that differs; it is less than `first` if lines were only
---removed
---@field share number the fraction of the longer text that differs

---@param digests string
---@param line integer
---@return string
local function digest_at(digests, line)
  return digests:sub((line - 1) * LINE_DIGEST_SIZE + 1, line * LINE_DIGEST_SIZE)
end

--- Finds where two texts differ.
---@param old string a digest of four bytes for each line of the old text
---@param new string the same for the new text
---@return kiln.TextEdit
function M.find_edit(old, new)
  local old_count = math.ceil(#old / LINE_DIGEST_SIZE)
  local new_count = math.ceil(#new / LINE_DIGEST_SIZE)
  local shorter = math.min(old_count, new_count)
  local head = 0
  while head < shorter and digest_at(old, head + 1) == digest_at(new, head + 1) do
    head = head + 1
  end
  local tail = 0
  while
    head + tail < shorter and digest_at(old, old_count - tail) == digest_at(new, new_count - tail)
  do
    tail = tail + 1
  end
  local longer = math.max(old_count, new_count, 1)
  return { first = head + 1, last = new_count - tail, share = 1 - (head + tail) / longer }
end

return M
