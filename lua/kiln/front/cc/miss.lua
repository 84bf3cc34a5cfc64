-- Handles a cache miss of kiln-cc. It needs no runner, since the build system that calls it does
-- the queueing. This process takes a slot and the build lock, and runs the command itself.
local checkouts = require "kiln.front.cc.checkouts"
local config = require "kiln.base.config"
local counters = require "kiln.store.counters"
local hits = require "kiln.front.cc.hits"
local invocations = require "kiln.front.cc.invocations"
local native = require "kiln.front.cc.native"
local outcomes = require "kiln.front.cc.outcomes"
local remotes = require "kiln.front.cc.remotes"
local runs = require "kiln.front.cc.runs"
local shortcuts = require "kiln.front.cc.shortcuts"

local M = {}

--- Runs the command and stores its result. This is in the child of `native.start_proxy`.
---@param invocation kiln.Invocation
---@param cache kiln.Cache
---@param remote kiln.DirectRemote?
---@param search kiln.CommandSearch?
local function build(invocation, cache, remote, search)
  local store = cache.store
  if native.wait_for_slot(store, config.values.jobs, invocations.key(invocation, "quiet")) then
    store:clear_snapshot() -- Another process may have built it meanwhile.
    if hits.serve(invocation, cache) then return end
  end
  if search and search.checkout.proof and checkouts.serve(search) then return end
  local spec = runs.spec(invocation)
  spec.checkout = search and search.checkout.folder
  local run = shortcuts.run(invocation, cache, spec)
  local record, reason = runs.publish(invocation, cache, run)
  if record then
    outcomes.miss(invocation, cache, record, remote and remote.trouble)
    if remote then remotes.share(remote, record) end
    if search and (not search.checkout.allows or search.checkout.allows(run)) then
      checkouts.offer(search, record, remote)
    end
  else
    outcomes.uncached(invocation, cache, runs.name_of(invocation, run), assert(reason))
  end
  run.native:finish()
end

--- Tries the remote cache, then other checkouts, and then runs the command.
---@param invocation kiln.Invocation
---@param cache kiln.Cache a writable cache, which receives the entry
function M.handle(invocation, cache)
  local remote = remotes.select(invocation, cache)
  local search = checkouts.search(invocation, cache)
  if remote and search then remote.upcoming = search.portable_keys end
  local is_served = remote and remotes.serve(invocation, remote)
  if remote and search and not is_served then checkouts.fetch(search, remote) end
  if remote then remote:close() end
  if is_served then return end
  if search and not search.checkout.proof and checkouts.serve(search) then return end
  if config.values.compile == "never" then
    counters.miss(cache)
    local reasons = require("kiln.front.cc.explain").miss(invocation)
    table.insert(reasons, remote and remote.trouble)
    outcomes.refuse(reasons)
  elseif not config.values.watch then
    local program = invocation.argv[1]:match "[^/]*$"
    outcomes.uncached(invocation, cache, program, "the setting watch is false")
  elseif native.start_proxy() then
    build(invocation, cache, remote, search)
  end
end

return M
