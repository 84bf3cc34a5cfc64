-- A docket: the courier's jobs for one kind of slot, which the remote did not have. It says which
-- to lease next. That is only as many as keep the runner fed, which leaves the rest to other nodes.
local core = require "kiln.base.core"
local plain = require "kiln.base.plain"

local M = {}

local HOLDERS_MAX = 2 -- After so many have shared nothing, a key is built here.
local LEASES_A_SLOT = 2

---@class kiln.Docket
---@field width integer how many jobs the runner does at once
---@field waiting kiln.Errand[] the most urgent last, so that a turn need not walk them all
---@field running table<kiln.Errand, true>
local Docket = {}
Docket.__index = Docket

---@return kiln.Docket
function M.new()
  return setmetatable({ width = 1, waiting = {}, running = {} }, Docket)
end

--- To be called after adding to `waiting`.
function Docket:sort()
  table.sort(self.waiting, function(a, b)
    return a.priority < b.priority or a.priority == b.priority and a.order > b.order
  end)
end

---@param errand kiln.Errand
---@return boolean
local function is_waiting(errand)
  return not (errand.is_closed or errand.future)
end

---@param errand kiln.Errand
---@return boolean
local function has_waited_enough(errand)
  if not errand.held_since then return false end
  local former_holders = #plain.sorted_keys(errand.holders) - (errand.holder and 1 or 0)
  return former_holders >= HOLDERS_MAX or core.now() - errand.held_since > errand.patience
end

--- Jobs of a lower priority take no room, as the runner will put this one before them.
---@param errand kiln.Errand
---@return integer
function Docket:room_for(errand)
  local room = LEASES_A_SLOT * self.width
  for other in pairs(self.running) do
    if other.priority >= errand.priority then room = room - 1 end
  end
  return room
end

--- Those to build now with no lease, and those to lease. The latter stay until they are built.
---@param can_lease boolean
---@return kiln.Errand[] unleased
---@return kiln.Errand[] claims
function Docket:choose(can_lease)
  local unleased, claims, staying, is_full = {}, {}, {}, false
  while self.waiting[1] and not is_full do
    local errand = table.remove(self.waiting)
    if is_waiting(errand) and (not can_lease or has_waited_enough(errand)) then
      table.insert(unleased, errand)
    elseif is_waiting(errand) then
      table.insert(staying, errand)
      is_full = not errand.holder and #claims >= self:room_for(errand)
      if not (errand.holder or is_full) then table.insert(claims, errand) end
    end
  end
  for i = #staying, 1, -1 do
    table.insert(self.waiting, staying[i])
  end
  return unleased, claims
end

--- Adds the most urgent of those that wait to a list.
---@param count integer
---@param list kiln.Errand[]
function Docket:list_foremost(count, list)
  for i = #self.waiting, math.max(1, #self.waiting - count + 1), -1 do
    if is_waiting(self.waiting[i]) then table.insert(list, self.waiting[i]) end
  end
end

return M
