-- Lets a host with an event loop of its own run kiln's: the host waits until one descriptor is
-- readable, and then calls `poll`. The descriptor is readable whenever kiln's loop has work to do.
local core = require "kiln.base.core"
local errors = require "kiln.base.errors"
local loop = require "kiln.async.loop"

local M = {}

local poller ---@type kiln.Poller?
local owner ---@type integer? the process that made the poller
local is_due = false -- whether the descriptor is sure to be readable

--- A fork needs a poller of its own, because it shares the inherited one with its parent.
---@return kiln.Poller
local function own_poller()
  if poller and owner == core.pid() then return poller end
  local opened, reason = core.open_poller()
  poller = opened or errors.raise("system", "cannot make a descriptor to poll: %s", reason)
  owner = core.pid()
  return poller
end

--- Makes the descriptor readable after a delay, or as soon as any of some others is.
---@param seconds number
---@param ... integer
local function arm(seconds, ...)
  local ok, reason = own_poller():arm(seconds, ...)
  if not ok then errors.raise("system", "cannot watch kiln's descriptors: %s", reason) end
  is_due = seconds <= 0
end

local function wake()
  if not is_due then arm(0) end
end

--- Returns a descriptor that is readable whenever `kiln.poll` should be called.
---@return integer
function M.fd()
  if not poller then loop.on_work(wake) end
  if owner ~= core.pid() then arm(0) end -- There may be work already.
  return own_poller():descriptor()
end

--- Does whatever can be done without waiting.
---@return boolean is_busy whether any work is unfinished
function M.poll()
  if poller then
    arm(loop.step())
  else
    loop.step()
  end
  return not loop.is_idle()
end

return M
