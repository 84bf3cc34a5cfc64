-- A lease queue holds the remote helper's jobs that the remote cache did not have, and chooses
-- which to lease next. A node leases only enough jobs to keep its runner busy. That leaves the rest
-- to other nodes, so a cluster that is given one batch divides the work.
local core = require "kiln.base.core"
local plain = require "kiln.base.plain"

local M = {}

-- After this many nodes have leased a key and shared nothing, this node builds the key itself.
local HOLDERS_MAX = 2
local LEASES_PER_SLOT = 2
-- The runner can group only the jobs that it is given, so one that may be grouped takes this
-- fraction of a lease's room.
local GROUPED_WEIGHT = 1 / 16

---@class kiln.LeaseQueue
---@field width integer how many jobs the runner does at once
---@field waiting kiln.RemoteRequest[] the most urgent is last, so `choose` need not walk them all
---@field running table<kiln.RemoteRequest, true>
local Queue = {}
Queue.__index = Queue

---@return kiln.LeaseQueue
function M.new()
  return setmetatable({ width = 1, waiting = {}, running = {} }, Queue)
end

--- Call this after adding to `waiting`.
function Queue:sort()
  table.sort(self.waiting, function(a, b)
    if a.priority ~= b.priority then return a.priority < b.priority end
    return a.order > b.order
  end)
end

--- A request that has closed or started stays in the list until `choose` next comes across it.
---@param request kiln.RemoteRequest
---@return boolean
local function is_waiting(request)
  return not (request.is_closed or request.future)
end

--- Says whether a request should stop waiting for other nodes, and be built without a lease.
---@param request kiln.RemoteRequest
---@return boolean
local function has_waited_enough(request)
  if not request.held_since then return false end
  local former_holders = #plain.sorted_keys(request.holders)
  if request.holder then former_holders = former_holders - 1 end
  return former_holders >= HOLDERS_MAX or core.now() - request.held_since > request.wait_limit
end

---@param request kiln.RemoteRequest
---@return number
local function weight_of(request)
  return request.may_group and GROUPED_WEIGHT or 1
end

--- Returns how many more leases may be taken for requests as urgent as this one. Running jobs of a
--- lower priority do not count, because the runner will put this request before them.
---@param request kiln.RemoteRequest
---@return number
function Queue:room_for(request)
  local room = LEASES_PER_SLOT * self.width
  for other in pairs(self.running) do
    if other.priority >= request.priority then room = room - weight_of(other) end
  end
  return room
end

--- Chooses what to start next, from the most urgent requests.
---@param can_lease boolean whether the remote can be written to
---@return kiln.RemoteRequest[] to_build at once, with no lease; these leave the queue
---@return kiln.RemoteRequest[] to_lease these stay in the queue until they start
function Queue:choose(can_lease)
  local to_build, to_lease, staying = {}, {}, {}
  local taken = 0
  while self.waiting[1] do
    local request = table.remove(self.waiting)
    if is_waiting(request) and (not can_lease or has_waited_enough(request)) then
      table.insert(to_build, request)
    elseif is_waiting(request) then
      table.insert(staying, request)
      if not request.holder then
        if taken >= self:room_for(request) then break end
        taken = taken + weight_of(request)
        table.insert(to_lease, request)
      end
    end
  end
  for i = #staying, 1, -1 do
    table.insert(self.waiting, staying[i])
  end
  return to_build, to_lease
end

--- Appends the most urgent of the waiting requests to a list.
---@param count integer the most to append
---@param list kiln.RemoteRequest[]
function Queue:list_most_urgent(count, list)
  for i = #self.waiting, math.max(1, #self.waiting - count + 1), -1 do
    if is_waiting(self.waiting[i]) then table.insert(list, self.waiting[i]) end
  end
end

return M
