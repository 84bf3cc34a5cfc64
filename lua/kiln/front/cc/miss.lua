-- Handles a cache miss of kiln-cc. It needs no runner, since the build system that calls it does
-- the queueing. This process takes a slot and the build lock, and runs the command itself.
local config = require "kiln.base.config"
local counters = require "kiln.store.counters"
local hits = require "kiln.front.cc.hits"
local invocations = require "kiln.front.cc.invocations"
local native = require "kiln.front.cc.native"
local runs = require "kiln.front.cc.runs"
local shortcuts = require "kiln.front.cc.shortcuts"

local M = {}

--- Runs in the proxy's child.
---@param invocation kiln.Invocation
---@param cache kiln.Cache
local function build(invocation, cache)
  local store = cache.store
  if native.wait_for_slot(store, config.values.jobs, invocations.key(invocation, "quiet")) then
    store:clear_snapshot() -- Another process may have built it meanwhile.
    if hits.serve(invocation, cache) then return end
  end
  local run = shortcuts.run(invocation, cache, runs.spec(invocation))
  local record, reason = runs.publish(invocation, cache, run)
  if record then
    counters.miss(cache)
  else
    counters.uncached(cache, assert(reason))
  end
  run.native:finish()
end

---@param invocation kiln.Invocation
---@param cache kiln.Cache a writable cache, which receives the entry
function M.handle(invocation, cache)
  if not config.values.watch then return counters.uncached(cache, "the setting watch is false") end
  if native.start_proxy() then build(invocation, cache) end
end

return M
