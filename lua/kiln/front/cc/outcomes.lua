-- Reports how a call of kiln-cc ended if it was no hit: to the counters, to `kiln explain`, and
-- with the setting verbose, to the user.
local caches = require "kiln.store"
local config = require "kiln.base.config"
local core = require "kiln.base.core"
local counters = require "kiln.store.counters"
local explain = require "kiln.front.cc.explain"
local invocations = require "kiln.front.cc.invocations"
local native = require "kiln.front.cc.native"
local secrets = require "kiln.front.cc.secrets"

local M = {}

--- Reports a run whose result has been stored.
---@param invocation kiln.Invocation
---@param cache kiln.Cache
---@param record string
---@param trouble? string what went wrong with the remote cache
function M.miss(invocation, cache, record, trouble)
  counters.miss(cache)
  explain.remember(invocation, cache, record)
  if not config.values.verbose then return end
  local reasons = require("kiln.engine.explain").entry(cache.store, record)
  local text = table.concat(core.flatten { reasons, trouble }, "; ")
  invocations.tell(cache.store:describe(record).name, "miss: " .. text)
end

--- Reports a run whose result is not stored.
---@param invocation kiln.Invocation
---@param cache kiln.Cache
---@param name string what its entry would have been called
---@param reason string
function M.uncached(invocation, cache, name, reason)
  name, reason = unpack(secrets.masked(invocation, { name, reason }))
  counters.uncached(cache, reason)
  -- Any eviction removes such notes, as they have no folder, so it comes first.
  caches.evict(cache.store)
  cache.store:note_uncached(invocations.key(invocation, "quiet"), invocations.BACKEND, name, reason)
  invocations.tell(name, "not cached: " .. reason)
end

--- Fails a command that has missed while the setting compile is never.
---@param reasons string[] why it missed
function M.refuse(reasons)
  local message = "kiln-cc: the command is not in the cache, and the setting compile is never:"
  io.stderr:write(table.concat(core.flatten { message, reasons }, "\n  "), "\n")
  native.fail()
end

return M
