-- Looking a batch's keys up together. A transaction costs more than the rest of a lookup, and a
-- request needs to know at once only if it has no entry, so that its build can start.
local M = {}

---@class kiln.Lookups
---@field store kiln.Store
---@field askers { record: string|false? }[]
---@field questions any[] as `choose_each` takes them
local Lookups = {}
Lookups.__index = Lookups

---@param store kiln.Store
---@return kiln.Lookups
function M.new(store)
  return setmetatable({ store = store, askers = {}, questions = {} }, Lookups)
end

--- False if a key has no entry. Otherwise, once the batch has begun, `asker.record` is that of the
--- entry that stands, or false.
---@param asker { record: string|false? }
---@param key string
---@param search_path string
---@param takes_declared boolean
---@return boolean
function Lookups:ask(asker, key, search_path, takes_declared)
  local store, askers, questions = self.store, self.askers, self.questions
  if not store:listed(key) and store:records(key) == "" then return false end
  local at = #questions
  askers[#askers + 1] = asker
  questions[at + 1] = key
  questions[at + 2] = search_path
  questions[at + 3] = takes_declared
  return true
end

function Lookups:begin_batch()
  local askers, questions = self.askers, self.questions
  if not askers[1] then return end
  self.askers, self.questions = {}, {}
  local records = self.store:choose_each(questions)
  for i = 1, #askers do
    askers[i].record = records[i] or false
  end
end

return M
